"""Convert FP32 ONNX models to strongly typed FP16 or BF16, and check the result."""

import importlib
from typing import TYPE_CHECKING, Any

from castguard.errors import BuildError, CastguardError, InputError

if TYPE_CHECKING:
    from castguard.audit.check import check
    from castguard.audit.scan import scan
    from castguard.engines.bundle import Bundle, BundleWriter, read_bundle
    from castguard.engines.request import BuildRequest, ShapeProfile
    from castguard.judge.criteria import Cosine, Custom, MaxError, Tolerance, TopK
    from castguard.pipeline.base import Finding, Pass
    from castguard.pipeline.build import build
    from castguard.pipeline.context import Context
    from castguard.pipeline.manager import Hook, PassManager
    from castguard.pipeline.run import Result, run
    from castguard.report.audit_schema import CheckReport, ScanReport, load_check, load_scan
    from castguard.report.schema import Report, load_report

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
    "Pass",
    "PassManager",
    "Report",
    "Result",
    "ScanReport",
    "ShapeProfile",
    "Tolerance",
    "TopK",
    "build",
    "check",
    "load_check",
    "load_report",
    "load_scan",
    "read_bundle",
    "run",
    "scan",
]

# Imported on first use, so that `castguard --help` does not wait for ONNX and NumPy.
_HOMES = {
    **dict.fromkeys(("Bundle", "BundleWriter", "read_bundle"), "engines.bundle"),
    **dict.fromkeys(("BuildRequest", "ShapeProfile"), "engines.request"),
    "check": "audit.check",
    "scan": "audit.scan",
    **dict.fromkeys(
        ("CheckReport", "ScanReport", "load_check", "load_scan"), "report.audit_schema"
    ),
    "build": "pipeline.build",
    **dict.fromkeys(("Cosine", "Custom", "MaxError", "Tolerance", "TopK"), "judge.criteria"),
    **dict.fromkeys(("Finding", "Pass"), "pipeline.base"),
    "Context": "pipeline.context",
    **dict.fromkeys(("Hook", "PassManager"), "pipeline.manager"),
    **dict.fromkeys(("Result", "run"), "pipeline.run"),
    **dict.fromkeys(("Report", "load_report"), "report.schema"),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'castguard' has no attribute {name!r}")
    return getattr(importlib.import_module(f"castguard.{_HOMES[name]}"), name)
