"""What a job's own process does: it hashes one model's inputs, and converts it."""

import contextlib
import faulthandler
import hashlib
import platform
import traceback
from collections.abc import Iterable
from importlib import import_module, metadata
from pathlib import Path

from castguard.base.errors import CastguardError, InputError
from castguard.base.files import checksum
from castguard.base.formats.nightly import JobOutcome, Measurement, Provenance
from castguard.base.formats.report import Report, Stage
from castguard.base.options import DEFAULT_PASSES
from castguard.base.text import one_line
from castguard.commands.nightly.config import Entry
from castguard.commands.nightly.job import PAGE, REPORT, JobResult, without_verdict
from castguard.commands.run import run
from castguard.data.sources import data_files
from castguard.graph.model_file import ModelFile
from castguard.pipeline.base import Hook
from castguard.pipeline.manager import PassManager
from castguard.report.html import render_html
from castguard.report.shared_view import task_lines

_TOOLS = ("ml_dtypes", "numpy", "nvidia-modelopt", "onnx", "onnx-graphsurgeon", "polygraphy")
_RUNTIMES = ("onnxruntime", "onnxruntime-ep-webgpu", "onnxruntime-gpu", "tensorrt", "tensorrt-rtx")


class _Log(Hook):
    """Logs each pass, so that after a crash or a time-out the last line says where it happened."""

    def before(self, stage: Stage) -> None:
        print(f"pass {stage.name}", flush=True)

    def failed(self, stage: Stage, error: Exception) -> None:
        traceback.print_exception(error)


def convert(entry: Entry) -> JobResult:
    faulthandler.enable()
    try:
        arguments = entry.arguments()
        passes = PassManager(arguments.pop("passes", DEFAULT_PASSES), [_Log()])
        report = run(**arguments, passes=passes).report
    except CastguardError as error:
        print(error, flush=True)
        return without_verdict("error", one_line(error))
    except Exception:
        traceback.print_exc()
        raise
    files = {REPORT: report.model_dump_json().encode(), PAGE: render_html(report).encode()}
    return JobResult(_outcome_of(report), files)


def _outcome_of(report: Report) -> JobOutcome:
    checks = report.final_checks
    outcome = JobOutcome(
        status="passed" if report.passed else "failed",
        detail=report.verdict,
        precision=report.precision,
        error=report.error if checks else None,
        low_precision_share=report.low_precision_share if checks else None,
    )
    for check in checks:
        if check.backend in report.versions and check.backend != "simulate":
            outcome.backend_versions[check.backend] = report.versions[check.backend]
        if check.error is not None:
            has_task = any(output.task for output in check.outputs)
            ratios = (output.budget_ratio or 0 for output in check.outputs)
            outcome.backends[check.backend] = Measurement(
                error=check.error,
                latency_ms=check.cost.latency_ms if check.cost else None,
                task_ratio=max(ratios) if has_task else None,
                figure="; ".join(task_lines([check])),
            )
    return outcome


def provenance_of(entry: Entry) -> Provenance:
    hashes = {}
    for key, paths in entry.inputs().items():
        # The run itself says what is wrong with a file that cannot be read.
        with contextlib.suppress(InputError, OSError):
            files_of = _model_files if key == "model" else data_files
            hashes[key] = _digest(file for path in paths for file in files_of(path))
    return Provenance(hashes=hashes, settings=entry.settings, versions=_versions())


def _model_files(path: Path) -> list[Path]:
    try:
        return [path, *sorted(ModelFile(path).files - {path})]
    except InputError:
        return [path]


def _digest(files: Iterable[Path]) -> str:
    """Return one file's SHA-256, or for several files the SHA-256 of their digests."""
    digests = list(map(checksum, files))
    joined = "".join(digests)
    return joined if len(digests) == 1 else hashlib.sha256(joined.encode()).hexdigest()


def _versions() -> dict[str, str]:
    # Every commit between two releases has one version number, so the source is hashed too.
    folders = [import_module(name).__path__[0] for name in ("castguard", "castguard.passes")]
    sources = sorted({file for folder in folders for file in Path(folder).rglob("*.py")})
    versions = {
        "castguard": f"{metadata.version('castguard')}+{_digest(sources)[:8]}",
        "python": platform.python_version(),
    }
    for name in sorted(_TOOLS + _RUNTIMES):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
