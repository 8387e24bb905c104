"""Convert FP32 ONNX models to strongly typed FP16 or BF16, and check the result."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from castguard.base.errors import BuildError, CastguardError, InputError

if TYPE_CHECKING:
    from castguard.base.findings import Finding, Section
    from castguard.base.formats.audit import CheckReport, ScanReport, load_check, load_scan
    from castguard.base.formats.report import Report, load_report
    from castguard.base.options import ShapeProfile
    from castguard.commands.build import BuildRequest, build
    from castguard.commands.check import check
    from castguard.commands.convert import NotPassedError, convert
    from castguard.commands.engines.bundle import Bundle, BundleWriter, read_bundle
    from castguard.commands.record import RecordedModel, record
    from castguard.commands.run import Result, run
    from castguard.commands.scan import scan
    from castguard.pipeline.base import Hook, Pass
    from castguard.pipeline.context import Context
    from castguard.pipeline.manager import PassManager
    from castguard.verify.criteria import Cosine, Custom, MaxError, Tolerance, TopK
    from castguard.verify.simulated_session import SimulatedSession

__all__ = [
    "BuildError",
    "BuildRequest",
    "Bundle",
    "BundleWriter",
    "CastguardError",
    "CheckReport",
    "Context",
    "Cosine",
    "Custom",
    "Finding",
    "Hook",
    "InputError",
    "MaxError",
    "NotPassedError",
    "Pass",
    "PassManager",
    "RecordedModel",
    "Report",
    "Result",
    "ScanReport",
    "Section",
    "ShapeProfile",
    "SimulatedSession",
    "Tolerance",
    "TopK",
    "build",
    "check",
    "convert",
    "load_check",
    "load_report",
    "load_scan",
    "read_bundle",
    "record",
    "run",
    "scan",
]

# Imported on first use, so that `castguard --help` does not wait for ONNX and NumPy.
_HOMES = {
    **dict.fromkeys(("Bundle", "BundleWriter", "read_bundle"), "commands.engines.bundle"),
    "ShapeProfile": "base.options",
    "SimulatedSession": "verify.simulated_session",
    "check": "commands.check",
    **dict.fromkeys(("RecordedModel", "record"), "commands.record"),
    **dict.fromkeys(("NotPassedError", "convert"), "commands.convert"),
    "scan": "commands.scan",
    **dict.fromkeys(("CheckReport", "ScanReport", "load_check", "load_scan"), "base.formats.audit"),
    **dict.fromkeys(("BuildRequest", "build"), "commands.build"),
    **dict.fromkeys(("Cosine", "Custom", "MaxError", "Tolerance", "TopK"), "verify.criteria"),
    **dict.fromkeys(("Finding", "Section"), "base.findings"),
    **dict.fromkeys(("Hook", "Pass"), "pipeline.base"),
    "Context": "pipeline.context",
    "PassManager": "pipeline.manager",
    **dict.fromkeys(("Result", "run"), "commands.run"),
    **dict.fromkeys(("Report", "load_report"), "base.formats.report"),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'castguard' has no attribute {name!r}")
    # Otherwise ONNX Runtime leaves files in the home and temporary folders as it is imported.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return getattr(importlib.import_module(f"castguard.{_HOMES[name]}"), name)
