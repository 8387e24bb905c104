"""Phrases that both the reports and the commands use."""

from collections.abc import Sequence

from castguard.base.formats.report import Check, Report
from castguard.base.text import counted, percent


def result_text(check: Check) -> str:
    if check.status != "ran":
        return check.status
    return "passed" if check.passed else "missed"


def share_text(report: Report) -> str:
    if report.low_precision_share is None:
        return "no MatMul, Gemm or Conv ran"
    quantized = report.options.get("quantize")
    types = " or ".join(kind.upper() for kind in (report.precision, quantized) if kind)
    return f"{percent(report.low_precision_share)} of FLOPs in {types}"


def task_lines(checks: Sequence[Check]) -> list[str]:
    """Return each task's result on each set of data, from the last backend that ran."""
    sets = next((check.sets for check in reversed(checks) if check.sets), [])
    return [f"{text}, on {counted(row.samples, row.unit)}" for row in sets for text in row.figures]
