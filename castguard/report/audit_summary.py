"""The short summaries that end a scan and a check in the terminal."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from castguard.base.formats.audit import CheckReport, Fault, ScanReport
from castguard.base.formats.probes import Probes
from castguard.base.text import counted, error_text, number
from castguard.report import wording
from castguard.report.decode_summary import decode_lines
from castguard.report.summary import print_line

_MOST_CASTS = 20
_MOST_OF_A_ROLE = {"cause": 12, "follower": 3, "harmless": 3}
_LABELS = {"cause": "Also", "follower": "Follows", "harmless": "Harmless"}
_STYLES = {"fault": "bold red", "risk": "bold yellow"}


def print_scan(report: ScanReport, folders: Sequence[Path], console: Console) -> None:
    print_verdict(console, report.passed, report.verdict)
    print_line(console, "Data", report.data.description if report.data else "none; proofs only")
    listed = [cast for cast in report.casts if cast.level != "safe"]
    for cast in listed[:_MOST_CASTS]:
        title = f"{cast.op} {cast.node!r}, {cast.source} -> {cast.target}: {cast.risk}"
        print_line(console, cast.level.capitalize(), title, _STYLES.get(cast.level, "bold"))
        for text in filter(None, (cast.detail, cast.advice)):
            print_line(console, "", text)
    _print_rest(len(listed) - _MOST_CASTS, console)
    if safe := Counter[str](cast.evidence for cast in report.casts if cast.level == "safe"):
        kinds = {"proved": "by proof", "observed": "on this data", "unknown": "for ordinary values"}
        print_line(console, "Safe", ", ".join(f"{safe[k]:,} {kinds[k]}" for k in kinds if safe[k]))
    print_line(
        console, "Not checked", "The results. `castguard check FP32 CONVERTED` compares them."
    )
    _print_ending(report, folders, console)


def print_check(report: CheckReport, folders: Sequence[Path], console: Console) -> None:
    print_verdict(console, report.passed, report.verdict)
    for alert in report.alerts:
        print_line(console, "Warning", alert)
    print_line(console, "Data", "; ".join([report.data.description, *report.data.also]))
    saved = [f"The outputs in {report.reference_outputs}."] if report.reference_outputs else []
    for text in (*saved, *report.reference_differences):
        print_line(console, "Reference", text)
    for place, text in enumerate(wording.task_lines(report.checks)):
        print_line(console, "" if place else "Task", text)
    for check in report.checks:
        detail = f"error {error_text(check.error)}" if check.status == "ran" else check.detail
        print_line(console, "Backend", f"{check.backend} {wording.result_text(check)}: {detail}")
        if check.pessimistic_error is not None:
            print_line(console, "", wording.pessimistic_text(check))
    if report.holds:
        print_line(console, "Holds", report.holds)
    for label, text in decode_lines(report.checks):
        print_line(console, label, text)
    if (culprit := report.culprit) is not None:
        print_line(console, "Cause", f"{_title(culprit)}, {culprit.sample}", "bold red")
        for text in filter(None, (culprit.detail, culprit.effect)):
            print_line(console, "", text)
        print_line(console, "To do", culprit.advice)
    for role, most in _MOST_OF_A_ROLE.items():
        faults = [fault for fault in report.faults if fault.role == role and fault is not culprit]
        for place, fault in enumerate(faults[:most]):
            print_line(console, "" if place else _LABELS[role], _brief(fault))
        _print_rest(len(faults) - most, console)
    if report.probes is not None:
        print_line(console, "Probed", _probed(report.probes))
        for note in report.probes.notes:
            print_line(console, "", note)
    if (reproducer := report.reproducer) is not None:
        size = counted(len(reproducer.nodes), "node")
        print_line(console, "Reproducer", f"{size}: {reproducer.command}")
    _print_ending(report, folders, console)


def _title(fault: Fault) -> str:
    place = f"{fault.op} {fault.node!r}" if fault.node else f"tensor {fault.tensor!r}"
    alias = f" (in the reference, {fault.reference_node!r})" if fault.reference_node else ""
    return f"{fault.kind} at {place}{alias}" + "".join(f" in {each}" for each in fault.inside[::-1])


def _brief(fault: Fault) -> str:
    text = _title(fault)
    if fault.got is not None and fault.role != "follower":
        text += f": {number(fault.expected)} becomes {number(fault.got)}"
    if fault.role == "follower":
        return f"{text}, from {fault.follows!r}" if fault.follows else text
    return f"{text}. {fault.effect}" if fault.role == "harmless" else text


def _probed(probes: Probes) -> str:
    parts = [counted(len(probes.errors.tensors), "tensor"), counted(len(probes.casts), "Cast")]
    if probes.scales:
        fitting = sum(scale.fit == "fits" for scale in probes.scales)
        parts.append(f"{counted(len(probes.scales), 'Q/DQ pair')}, of which {fitting:,} fit")
    return f"{probes.sample}: {', '.join(parts)}"


def print_verdict(console: Console, passed: bool, verdict: str) -> None:
    label, colour = ("PASSED", "green") if passed else ("FAILED", "red")
    print_line(console, label, verdict, f"bold {colour}")


def _print_rest(count: int, console: Console) -> None:
    if count > 0:
        print_line(console, "", f"and {count:,} more; see --json, or the report that -o writes")


def _print_ending(
    report: ScanReport | CheckReport, folders: Sequence[Path], console: Console
) -> None:
    alerts = report.alerts if isinstance(report, CheckReport) else []
    for warning in report.warnings:
        if warning not in alerts:
            print_line(console, "Warning", warning)
    for folder in folders:
        print_line(console, "Wrote", str(folder / "report.html"))
