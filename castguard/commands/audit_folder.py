"""The output folder of a scan or a check."""

import shlex

from castguard.base.formats.audit import CheckReport, Reproducer, ScanReport
from castguard.commands import output
from castguard.commands.save_outputs import write_npz
from castguard.graph.save import save_model
from castguard.verify.diagnose.reproducer import Cut

_MODEL, _INPUTS, _EXPECTED = "reproducer.onnx", "reproducer-inputs.npz", "reproducer-outputs.npz"


class AuditFolder(output.AuditFolder):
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
        self.publish(report)
