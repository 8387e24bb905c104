"""Convert FP32 ONNX models to strongly typed FP16 or BF16, and check the result."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from castguard.base.errors import BuildError as BuildError
from castguard.base.errors import CastguardError as CastguardError
from castguard.base.errors import InputError as InputError

if TYPE_CHECKING:
    from castguard.base.findings import Finding as Finding
    from castguard.base.findings import Section as Section
    from castguard.base.formats.audit import CheckReport as CheckReport
    from castguard.base.formats.audit import ScanReport as ScanReport
    from castguard.base.formats.audit import load_check as load_check
    from castguard.base.formats.audit import load_scan as load_scan
    from castguard.base.formats.report import Report as Report
    from castguard.base.formats.report import load_report as load_report
    from castguard.base.options import ShapeProfile as ShapeProfile
    from castguard.commands.build import BuildRequest as BuildRequest
    from castguard.commands.build import build as build
    from castguard.commands.check import check as check
    from castguard.commands.convert import NotPassedError as NotPassedError
    from castguard.commands.convert import convert as convert
    from castguard.commands.engines.bundle import Bundle as Bundle
    from castguard.commands.engines.bundle import BundleWriter as BundleWriter
    from castguard.commands.engines.bundle import read_bundle as read_bundle
    from castguard.commands.record import RecordedModel as RecordedModel
    from castguard.commands.record import record as record
    from castguard.commands.run import Result as Result
    from castguard.commands.run import run as run
    from castguard.commands.scan import scan as scan
    from castguard.pipeline.base import Context as Context
    from castguard.pipeline.base import Hook as Hook
    from castguard.pipeline.base import Pass as Pass
    from castguard.pipeline.manager import PassManager as PassManager
    from castguard.verify.criteria import Cosine as Cosine
    from castguard.verify.criteria import Custom as Custom
    from castguard.verify.criteria import MaxError as MaxError
    from castguard.verify.criteria import Tolerance as Tolerance
    from castguard.verify.criteria import TopK as TopK
    from castguard.verify.simulated_session import SimulatedSession as SimulatedSession

# Imported on first use, so that `castguard --help` does not wait for ONNX and NumPy.
_MODULES = {
    "base.findings": ["Finding", "Section"],
    "base.formats.audit": ["CheckReport", "ScanReport", "load_check", "load_scan"],
    "base.formats.report": ["Report", "load_report"],
    "base.options": ["ShapeProfile"],
    "commands.build": ["BuildRequest", "build"],
    "commands.check": ["check"],
    "commands.convert": ["NotPassedError", "convert"],
    "commands.engines.bundle": ["Bundle", "BundleWriter", "read_bundle"],
    "commands.record": ["RecordedModel", "record"],
    "commands.run": ["Result", "run"],
    "commands.scan": ["scan"],
    "pipeline.base": ["Context", "Hook", "Pass"],
    "pipeline.manager": ["PassManager"],
    "verify.criteria": ["Cosine", "Custom", "MaxError", "Tolerance", "TopK"],
    "verify.simulated_session": ["SimulatedSession"],
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
__all__ = ["BuildError", "CastguardError", "InputError", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'castguard' has no attribute {name!r}")
    # Otherwise ONNX Runtime leaves files in the home and temporary folders as it is imported.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return getattr(importlib.import_module(f"castguard.{_HOMES[name]}"), name)
