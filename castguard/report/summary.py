"""The short summary that ends a run in the terminal."""

from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from castguard.errors import counted
from castguard.report import wording
from castguard.report.schema import Report

_MOST_CLIPS = 5
_COLOURS = {"passed": "green", "missed": "red", "failed": "red", "unavailable": "yellow"}


def print_summary(report: Report, folder: Path | None, console: Console) -> None:
    """Everything goes through Text, so that a node's name is never read as markup."""

    def line(label: str, text: str, style: str = "bold") -> None:
        console.print(Text.assemble((f"{label:<11}", style), printable(text)), soft_wrap=True)

    line(
        "PASSED" if report.passed else "FAILED",
        report.verdict,
        "bold green" if report.passed else "bold red",
    )
    line("Data", "; ".join([report.data.description, *report.data.also]))
    for difference in report.reference_differences:
        line("Reference", difference)
    console.print(_stage_table(report))
    for check in next((stage.checks for stage in reversed(report.stages) if stage.checks), ()):
        if check.detail and check.backend != "simulate":
            line("Backend", f"{check.backend} {check.status}: {check.detail}")
    if report.output is not None:
        sizes = (
            f"{wording.size_text(report.input.bytes)} -> {wording.size_text(report.output.bytes)}"
        )
        line(
            "Result",
            f"{wording.share_text(report)}; {sizes}; {counted(report.output.casts, 'Cast')}",
        )
    if report.conversion is not None:
        line("Converter", f"{report.conversion.converter}: {report.conversion.reason}")
    if report.plan is not None and report.plan.scales:
        line("Rescaled", f"{counted(len(report.plan.scales), 'tensor')}, by exact powers of two")
    if report.plan is not None:
        line("In FP32", wording.kept_text(report))
    for reason, members in wording.kept_in_fp32(report).items():
        name, decision = members[0]
        example = f"{name!r}" + (f": {decision.evidence}" if decision.evidence else "")
        line("", f"{len(members):>5} {reason} ({'e.g. ' * (len(members) > 1)}{example})")
    if report.guards:
        line("Clips", f"{len(report.guards)}. {wording.clip_text(report)}")
    for guard in report.guards[:_MOST_CLIPS]:
        low, high = map(wording.number, guard.bounds)
        line("", f"      [{low}, {high}] before {guard.cast!r}")
    if len(report.guards) > _MOST_CLIPS:
        line("", f"      and {len(report.guards) - _MOST_CLIPS} more in the report")
    for warning in report.warnings:
        line("Warning", warning, "bold yellow")
    if folder is not None:
        names = [name for name in report.files if "/" not in name]
        line("Wrote", f"{folder}: {', '.join(names)}")


def printable(text: str) -> str:
    """A name may hold a terminal's escape codes."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _stage_table(report: Report) -> Table:
    table = Table("pass", "nodes", "time", "backend", "error", "result", box=box.SIMPLE_HEAD)
    for stage in report.stages:
        first = [stage.name, wording.change_text(stage), f"{stage.seconds:.1f} s"]
        rows = [
            [c.backend, wording.error_text(c.error), wording.result_text(c)] for c in stage.checks
        ]
        for row in rows or [["", "", "failed" if stage.failure else ""]]:
            cells = [Text(printable(cell)) for cell in (*first, *row[:2])]
            table.add_row(*cells, Text(row[2], _COLOURS.get(row[2], "")))
            first = ["", "", ""]
    return table
