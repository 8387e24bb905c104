"""The output folder of `run`, `scan` and `check`, and the files in it."""

import contextlib
import hashlib
import json
import re
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from castguard.base.dtypes import Array
from castguard.base.files import StagedFolder, checksum
from castguard.base.formats.audit import CheckReport, ScanReport
from castguard.base.formats.report import Report
from castguard.report.html import render_html

MODEL, REJECTED_MODEL = "model.onnx", "rejected.onnx"
REPORT, PAGE, PLAN = "report.json", "report.html", "plan.json"
BUILD_SCRIPT = "build-engine.sh"
BUNDLE = "bundle"
REPRODUCER = ("reproducer.onnx", "reproducer-inputs.npz", "reproducer-outputs.npz")
_IN_SUBFOLDER = re.compile(rf"(passes/\d+-|{BUNDLE}/\w)[\w.-]+")
# What only a run that passed writes. It has no checksum in the report, so it is always kept.
_SHIPPED = (MODEL, f"{BUNDLE}/")
# A report that differs from the earlier one in none of these says the same again.
_RESULT = {"verdict", "error", "input", "model", "reference", "candidate", "data"}


class OutputFolder(StagedFolder):
    """A run's folder. Its report.json lists the files that the next run may replace."""

    # The formats whose list of files is believed, and the names that the list may contain.
    FORMATS: tuple[str, ...] = ("castguard-report",)
    NAMES: tuple[str, ...] = (MODEL, REJECTED_MODEL, REPORT, PAGE, PLAN, BUILD_SCRIPT)

    def __init__(self, path: Path, inputs: Collection[Path]) -> None:
        super().__init__(path, inputs)
        weights = (f"{name}.data" for name in self.NAMES if name.endswith(".onnx"))
        self._names = (*self.NAMES, *weights)
        self.require_free(self.earlier_files(), self._names)

    def earlier_files(self) -> set[str]:
        """Return the files that the report in the folder says were written with it."""
        report = _report_in(self.path)
        try:
            files = report["files"] if report["format"] in self.FORMATS else []
            return {name for name in files if name in self._names or _IN_SUBFOLDER.fullmatch(name)}
        except (LookupError, TypeError):
            return set()

    def _disposable(self, new: Mapping[str, Any]) -> set[str]:
        """Return the earlier files that nobody has edited, but for the report of another pass."""
        report, unedited = _report_in(self.path), set()
        for name in self.earlier_files():
            with contextlib.suppress(OSError, LookupError, TypeError):
                if report["checksums"][name] == _checksum(self.path / name, report):
                    unedited.add(name)
        is_repeated = all(report.get(key) == new[key] for key in new)
        return unedited - {REPORT} if report.get("passed") and not is_repeated else unedited

    def publish(self, report: Report | ScanReport | CheckReport) -> None:
        """Add report.json and report.html to the staged files, and publish them all."""
        report.files = sorted([*self.staged(), REPORT, PAGE])
        result = json.loads(report.model_dump_json(include=_RESULT))
        self.keep(self.earlier_files(), self._disposable(result))
        report.kept = str(self.kept) if self.kept else None
        (self.staging / PAGE).write_text(render_html(report), "utf-8")
        content = json.loads(report.model_dump_json())
        names = (name for name in report.files if not name.startswith(_SHIPPED))
        report.checksums = {name: _checksum(self.staging / name, content) for name in names}
        (self.staging / REPORT).write_text(report.model_dump_json(indent=1), "utf-8")
        # The old model goes first and the new one comes last, and a report lists the files that are
        # there. So even a kill among these few renames leaves no model beside another's report.
        self.replace_files(
            sorted(self.earlier_files(), key=lambda name: (name != MODEL, name == REPORT)),
            sorted(report.files, key=lambda name: (name != REPORT, name == MODEL)),
        )


class AuditFolder(OutputFolder):
    """The folder of a scan or a check. Neither replaces the results of a run."""

    FORMATS = ("castguard-scan", "castguard-check")
    NAMES = (REPORT, PAGE, *REPRODUCER)


def default_folder(model: Path, suffix: str) -> Path:
    """Return the model's name plus `suffix`, after enough of its folders' names to be its own."""
    parts = (*model.parent.resolve().parts[1:], model.stem)
    folders = [Path("-".join(parts[-n:]) + suffix) for n in range(1, len(parts) + 1)]
    # The plain name belongs to a model in the working folder, and else to the first that took it.
    owners = {folder: _model_of(folder) for folder in folders}
    if Path(model.name).exists():
        owners[folders[0]] = Path(model.name).resolve()
    own = (folder for folder in folders if owners[folder] == model.resolve())
    return next(own, next((folder for folder in folders if not owners[folder]), folders[-1]))


def _model_of(folder: Path) -> Path | None:
    """Return the model whose results the folder has, if that file still exists."""
    report = _report_in(folder)
    try:
        return Path((report.get("input") or report["candidate"])["path"]).resolve(strict=True)
    except (OSError, LookupError, TypeError):
        return None


def _report_in(folder: Path) -> dict[str, Any]:
    """Return the JSON of the folder's report, or nothing if it has none that can be read."""
    try:
        return {**json.loads((folder / REPORT).read_bytes())}
    except (OSError, ValueError, TypeError, RecursionError):
        return {}


def _checksum(path: Path, report: dict[str, Any]) -> str:
    """Return a file's checksum. The report's own is of its content without the checksums."""
    if path.name != REPORT:
        return checksum(path)
    return hashlib.sha256(json.dumps(report | {"checksums": {}}).encode()).hexdigest()


def write_npz(path: Path, arrays: Mapping[str, Array]) -> None:
    # Not numpy.savez, which would take an array named "file" for its own argument.
    with zipfile.ZipFile(path, "w") as archive:
        for name, values in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, values, allow_pickle=False)
