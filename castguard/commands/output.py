"""The output folder of `run`, `scan` and `check`, and the files in it."""

import json
import re
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from castguard.base.dtypes import Array
from castguard.base.files import StagedFolder
from castguard.base.formats.audit import CheckReport, ScanReport
from castguard.base.formats.report import Report
from castguard.report.html import render_html

MODEL, REJECTED_MODEL = "model.onnx", "rejected.onnx"
REPORT, PAGE, PLAN = "report.json", "report.html", "plan.json"
BUILD_SCRIPT = "build-engine.sh"
BUNDLE = "bundle"
REPRODUCER = ("reproducer.onnx", "reproducer-inputs.npz", "reproducer-outputs.npz")
_IN_SUBFOLDER = re.compile(rf"(passes/\d+-|{BUNDLE}/\w)[\w.-]+")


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

    @property
    def has_a_model(self) -> bool:
        """Whether an earlier run, which passed, left its model here."""
        return MODEL in self.earlier_files() and (self.path / MODEL).exists()

    def earlier_files(self) -> set[str]:
        """Return the files that the report in the folder says were written with it."""
        try:
            report = json.loads((self.path / REPORT).read_bytes())
            files = report["files"] if report["format"] in self.FORMATS else []
            return {name for name in files if name in self._names or _IN_SUBFOLDER.fullmatch(name)}
        except (OSError, ValueError, LookupError, TypeError, RecursionError):
            return set()

    def publish(self, report: Report | ScanReport | CheckReport) -> None:
        """Add report.json and report.html to the staged files, and publish them all."""
        report.files = sorted([*self.staged(), REPORT, PAGE])
        (self.staging / REPORT).write_text(report.model_dump_json(indent=1), "utf-8")
        (self.staging / PAGE).write_text(render_html(report), "utf-8")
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


def write_npz(path: Path, arrays: Mapping[str, Array]) -> None:
    # Not numpy.savez, which would take an array named "file" for its own argument.
    with zipfile.ZipFile(path, "w") as archive:
        for name, values in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, values, allow_pickle=False)
