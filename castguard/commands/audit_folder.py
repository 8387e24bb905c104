"""The output folder of a scan or a check."""

import shlex

from castguard.base.formats.audit import CheckReport, Reproducer, ScanReport
from castguard.commands.output import PAGE, REPORT, OutputFolder
from castguard.commands.save_outputs import write_npz
from castguard.graph.save import save_model
from castguard.report.html import render_html
from castguard.verify.diagnose.reproducer import Cut

_MODEL, _INPUTS, _EXPECTED = "reproducer.onnx", "reproducer-inputs.npz", "reproducer-outputs.npz"


class AuditFolder(OutputFolder):
    """It never replaces the results of a `run`, whose report it does not take for its own."""

    FORMATS = ("castguard-scan", "castguard-check")
    USUAL_NAMES = (REPORT, PAGE, _MODEL, f"{_MODEL}.data", _INPUTS, _EXPECTED)

    def add_reproducer(self, cut: Cut, max_error: float) -> Reproducer:
        save_model(cut.graph, self.staging / _MODEL)
        write_npz(self.staging / _INPUTS, cut.inputs)
        write_npz(self.staging / _EXPECTED, cut.expected)
        model, inputs, expected = (str(self.path / name) for name in (_MODEL, _INPUTS, _EXPECTED))
        flags = [
            "--calib",
            inputs,
            "--reference-outputs",
            expected,
            "--max-error",
            f"{max_error:g}",
        ]
        return Reproducer(
            folder=str(self.path),
            model=_MODEL,
            inputs=_INPUTS,
            expected=_EXPECTED,
            nodes=[node.name for node in cut.graph.nodes],
            command=shlex.join(["castguard", "check", model, *flags]),
        )

    def publish_report(self, report: ScanReport | CheckReport) -> None:
        report.files = sorted([*self.staged(), REPORT, PAGE])
        (self.staging / REPORT).write_text(report.model_dump_json(indent=1), "utf-8")
        (self.staging / PAGE).write_text(render_html(report), "utf-8")
        self.publish()
