"""The short summary that ends a run in the terminal."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from castguard.base.formats.report import Check, Report
from castguard.base.text import counted, error_text, number, printable, size_text
from castguard.report import wording
from castguard.report.decode_summary import decode_lines
from castguard.report.speed_view import speed_lines
from castguard.report.target_summary import target_lines

Lines = Iterator[tuple[str, str]]

_MOST_CLIPS = 5
_COLOURS = {"passed": "green", "missed": "red", "failed": "red", "unavailable": "yellow"}


def print_summary(report: Report, folder: Path | None, console: Console) -> None:
    """First the answers: can it ship, what was gained, and what to type next. Then the evidence."""
    label, colour = ("PASSED", "green") if report.gained else ("NO GAIN", "yellow")
    label, colour = (label, colour) if report.passed else ("FAILED", "red")
    print_line(console, label, report.verdict, f"bold {colour}")
    checks = next((stage.checks for stage in reversed(report.stages) if stage.checks), [])
    for line in (*_answers(report, checks), *_data_lines(report)):
        print_line(console, *line)
    console.print(_stage_table(report))
    for line in (*_backend_lines(checks), *_plan_lines(report)):
        print_line(console, *line)
    for warning in report.warnings:
        if warning not in report.alerts:
            print_line(console, "Warning", warning)
    if folder is not None:
        names = dict.fromkeys(re.sub("/.*", "/", name) for name in report.files)
        print_line(console, "Wrote", f"{folder}: {', '.join(names)}")


def _answers(report: Report, checks: Sequence[Check]) -> Lines:
    yield from (("Warning", alert) for alert in report.alerts)
    if report.output is not None:
        sizes = f"{size_text(report.input.bytes)} -> {size_text(report.output.bytes)}"
        yield "Result", f"{wording.share_text(report)}; {sizes}"
    for check in checks:
        if check.cost is not None and check.fp32_cost is not None:
            yield "Cost", f"{check.backend}: {wording.cost_text(check.cost, check.fp32_cost)}"
    speed = list(speed_lines(report))
    yield from speed[:1]
    if report.next_step:
        yield "Next", report.next_step
    if report.build_command:
        yield "Build", report.build_command
    for place, text in enumerate(wording.task_lines(checks)):
        yield "" if place else "Task", text
    yield from decode_lines(checks, report.cache_advice)
    if report.unseen:
        yield "Unseen", report.unseen
    yield from speed[1:]


def _data_lines(report: Report) -> Lines:
    yield "Data", "; ".join([report.data.description, *report.data.also])
    yield from (("Reference", difference) for difference in report.reference_differences)


def _backend_lines(checks: Sequence[Check]) -> Lines:
    for check in checks:
        if check.detail and check.backend != "simulate":
            yield "Backend", f"{check.backend} {check.status}: {check.detail}"
        if check.pessimistic_error is not None:
            yield "Pessimistic", wording.pessimistic_text(check)


def _plan_lines(report: Report) -> Lines:
    if report.conversion is not None:
        yield "Converter", f"{report.conversion.converter}: {report.conversion.reason}"
    if (plan := report.plan) is not None:
        if plan.scales:
            yield "Rescaled", f"{counted(len(plan.scales), 'tensor')}, by exact powers of two"
        if plan.wide_sums:
            yield "Sums", wording.wide_sums_text(len(plan.wide_sums))
        yield "In FP32", wording.kept_text(report)
    for reason, members in wording.kept_in_fp32(report).items():
        name, decision = members[0]
        example = f"{name!r}" + (f": {decision.evidence}" if decision.evidence else "")
        example = f"e.g. {example}" if len(members) > 1 else example
        yield "", f"{len(members):>5} {wording.plain_reason(reason)} ({example})"
    yield from target_lines(report)
    if report.guards:
        yield "Clips", f"{len(report.guards)}. {wording.clip_text(report)}"
    for guard in report.guards[:_MOST_CLIPS]:
        low, high = map(number, guard.bounds)
        yield "", f"      [{low}, {high}] before {guard.cast!r}"
    if len(report.guards) > _MOST_CLIPS:
        yield "", f"      and {len(report.guards) - _MOST_CLIPS} more in the report"
    for added in (each for stage in report.stages for each in stage.sections if each.summary):
        yield f"{added.title} ", added.summary


def print_line(console: Console, label: str, text: str, style: str = "bold") -> None:
    """Everything goes through Text, so that a node's name is never read as markup."""
    style = "bold yellow" if label == "Warning" else style
    console.print(
        Text.assemble((f"{printable(label):<12}", style), printable(text)), soft_wrap=True
    )


def _stage_table(report: Report) -> Table:
    table = Table("pass", "nodes", "time", "backend", "error", "result", box=box.SIMPLE_HEAD)
    shown: list[list[str]] = []
    # A pass that changed nothing and took no time is left to the report.
    idle = [s for s in report.stages[:-1] if not (s.changed or s.checks or s.seconds >= 1)]
    for stage in (stage for stage in report.stages if all(stage is not s for s in idle)):
        first = [stage.name, wording.change_text(stage), f"{stage.seconds:.1f} s"]
        rows = [[c.backend, error_text(c.error), wording.result_text(c)] for c in stage.checks]
        # The last stage repeats the checks of the one that made the graph.
        rows, shown = [row for row in rows if stage.changed or row not in shown], rows or shown
        for row in rows or [["", "", "failed" if stage.failure else ""]]:
            cells = [Text(printable(cell)) for cell in (*first, *row[:2])]
            table.add_row(*cells, Text(row[2], _COLOURS.get(row[2], "")))
            first = ["", "", ""]
    return table
