"""The view of each kind of report. That of `run` is long enough for a module of its own."""

from collections import Counter
from collections.abc import Iterator, Sequence

from castguard.base.formats.audit import AuditedCast, CheckReport, Fault, ScanReport
from castguard.base.formats.report import Report
from castguard.base.text import counted, error_text, number
from castguard.report import probe_view, view
from castguard.report import shared_view as shared
from castguard.report.run_view import run_view
from castguard.report.view import Facts, Figure, Form, Line, Marked, Row, Table, Tone, ViewSection

Document = Report | ScanReport | CheckReport | view.View

_LEVELS: dict[str, tuple[Tone, str]] = {
    "fault": ("bad", "go wrong"),
    "risk": ("bad", "may go wrong"),
    "note": ("warn", "worth a look"),
    "safe": ("good", "proved, or seen with room"),
}
_ROLES: dict[str, Tone] = {"cause": "bad", "follower": "warn", "harmless": ""}
_EVIDENCE = {"proved": "by proof", "observed": "on this data", "unknown": "for ordinary values"}
# The terminal lists this many Casts, and under each label this many faults of a role.
_MOST_CASTS = 20
_MOST_CAUSES = 3
_FAULT_LISTS = (("cause", "Also", 12), ("follower", "Follows", 3), ("harmless", "Harmless", 3))


def view_of(document: Document) -> view.View:
    """Return the content of a report of any kind."""
    if isinstance(document, Report):
        return run_view(document)
    if isinstance(document, ScanReport):
        return scan_view(document)
    if isinstance(document, CheckReport):
        return check_view(document)
    return document


def scan_view(report: ScanReport) -> view.View:
    def level(cast: AuditedCast) -> Marked:
        return Marked(cast.level, _LEVELS[cast.level][0])

    counts = Counter[str](cast.level for cast in report.casts)
    unsafe = [cast for cast in report.casts if cast.level != "safe"]
    findings = Table(
        {"Cast": "name", "Level": "label", "What happens": "text", "What to do": "text"},
        [[c.node, level(c), c.detail, c.advice] for c in unsafe],
        forms=Form.BRIEF,
    )
    casts: list[Row] = [
        [*probe_view.cast_cells(c), ("Level", "label", level(c)), ("Detail", "text", c.detail)]
        for c in report.casts
    ]
    data = shared.data_text(report.data) if report.data else "none; proofs only"
    safe = Counter[str](cast.evidence for cast in report.casts if cast.level == "safe")
    coverage = [
        ("Safe", ", ".join(f"{safe[key]:,} {how}" for key, how in _EVIDENCE.items() if safe[key])),
        ("Not checked", "The results. `castguard check FP32 CONVERTED` compares them."),
    ]
    # A pass has only notes, which --verbose lists.
    failing = [cast for cast in unsafe if cast.level != "note"]
    notes = f"{counted(len(unsafe) - len(failing), 'Cast')} worth a look: --verbose lists them"
    short = [("Data", data), *_cast_lines(failing), ("Note", notes if unsafe != failing else None)]
    summary = [
        Facts([("Data", data)], Form.ALL),
        Facts(list(_cast_lines(unsafe)), Form.TERMINAL),
        Facts(coverage, Form.ALL),
    ]
    model = [("Model", shared.model_text(report.model))]
    cases = [shared.verdict_case(report)]
    for cast in report.casts:
        outcome = shared.outcome(cast.level not in ("fault", "risk"))
        cases.append(view.Case("casts", cast.node, outcome, _sentences(cast.detail, cast.advice)))
    return view.View(
        command="scan",
        subject=report.model.path or "model",
        passed=report.passed,
        verdict=report.verdict,
        warnings=report.warnings,
        figures=[Figure(k.title(), f"{counts[k]:,}", note) for k, (_, note) in _LEVELS.items()],
        sections=[
            ViewSection("Summary", summary),
            ViewSection("Findings", [findings]),
            ViewSection("Every Cast", [Table.of(casts)]),
            shared.about_section("About this scan", model, report.versions, {}),
        ],
        cases=cases,
        summary=[*short, *coverage],
    )


def _cast_lines(casts: Sequence[AuditedCast]) -> Iterator[Line]:
    tones: dict[str, Tone] = {"fault": "bad", "risk": "warn"}
    for cast in casts[:_MOST_CASTS]:
        title = f"{cast.op} {cast.node!r}, {cast.source} -> {cast.target}: {cast.risk}"
        yield Marked(cast.level.capitalize(), tones.get(cast.level, "")), title
        yield from view.labelled("", [cast.detail, cast.advice])
    yield "", _rest(len(casts) - _MOST_CASTS)


def check_view(report: CheckReport) -> view.View:
    causes = [fault for fault in report.faults if fault.role == "cause"]
    figures = [
        *shared.error_figure(report.error, report.checks),
        Figure("Precision", report.precision.upper()),
        shared.samples_figure(report.data),
    ]
    if report.total_tensors:
        paired = f"of {report.total_tensors:,}"
        figures.append(Figure("Tensors compared", f"{report.paired_tensors:,}", paired))
    if causes:
        followers = sum(fault.role == "follower" for fault in report.faults)
        figures.append(Figure("Causes", f"{len(causes):,}", counted(followers, "follower")))
    cases = [shared.verdict_case(report)]
    for fault in [] if report.passed else causes:
        text = _sentences(fault.detail, fault.advice)
        cases.append(view.Case("nodes", fault.node or fault.tensor, "failure", text))
    return view.View(
        command="check",
        subject=report.candidate.path or "model",
        passed=report.passed,
        verdict=report.verdict,
        warnings=report.warnings,
        alerts=report.alerts,
        summary=list(_short_check(report)),
        figures=figures,
        sections=list(_check_sections(report)),
        cases=[*cases, *shared.check_cases(report.checks)],
    )


def _short_check(report: CheckReport) -> Iterator[Line]:
    """Yield the few lines that the terminal shows: the first fault, and the evidence."""
    if report.culprit:
        yield from _story(report.culprit)
        others = [fault for fault in report.faults if fault.role == "cause"][1:]
        yield from view.labelled("Also", [_fault_text(fault) for fault in others[:_MOST_CAUSES]])
        yield "", _rest(len(others) - _MOST_CAUSES)
    yield from shared.result_lines(report, report.checks)
    yield "Checked", shared.checked_text(report.checks, report.data)
    yield "Reproducer", report.reproducer.command if report.reproducer else None


def _check_sections(report: CheckReport) -> Iterator[ViewSection]:
    checks, probes = report.checks, report.probes
    yield _check_summary(report)
    if report.culprit:
        yield _culprit(report.culprit)
    tables = [shared.backend_table(checks), shared.output_table(checks)]
    yield ViewSection("Error by backend", tables)
    yield _faults(report)
    if probes:
        yield probe_view.heat_section(probes, Form.TERMINAL | Form.PAGE)
        yield ViewSection("Casts", list(probe_view.cast_tables(probes.casts)))
        yield probe_view.scales_section(probes)
    if reproducer := report.reproducer:
        text = f"{counted(len(reproducer.nodes), 'node')}: {reproducer.command}"
        yield ViewSection("Reproducer", [Facts([("Reproducer", text)], Form.ALL, "name")])
    yield probe_view.kernels_section(probes, checks)
    models = {"Candidate": report.candidate, "Reference": report.reference}
    facts = [(label, shared.model_text(model)) for label, model in models.items() if model]
    yield shared.about_section("About this check", facts, report.versions, report.commands)


def _check_summary(report: CheckReport) -> ViewSection:
    saved = report.reference_outputs
    lines: list[Line] = [
        ("Data", shared.data_text(report.data)),
        ("Reference", f"The outputs in {saved}." if saved else None),
        *(("Reference", difference) for difference in report.reference_differences),
        *view.labelled("Task", shared.task_lines(report.checks)),
    ]
    for check in report.checks:
        detail = f"error {error_text(check.error)}" if check.status == "ran" else check.detail
        lines.append(("Backend", f"{check.backend} {shared.result_text(check)}: {detail}"))
        lines.append(("", check.arithmetic))
    lines += [("Holds", report.holds), *shared.decode_lines(report.checks)]
    return ViewSection("Summary", [Facts(lines, Form.ALL)])


def _story(fault: Fault) -> list[Line]:
    return [
        (Marked("Cause", "bad"), f"{_fault_title(fault)}, {fault.sample}"),
        ("", fault.detail),
        ("", fault.effect),
        ("To do", fault.advice),
    ]


def _culprit(fault: Fault) -> ViewSection:
    names = [("Tensor", f"{fault.tensor} ({fault.type})"), ("Backend", fault.backend)]
    blocks = [Facts(_story(fault), Form.ALL), Facts(names, Form.BRIEF, "name")]
    return ViewSection("First fault", blocks)


def _fault_title(fault: Fault) -> str:
    alias = f" (in the reference, {fault.reference_node!r})" if fault.reference_node else ""
    inside = "".join(f" in {each}" for each in fault.inside[::-1])
    return f"{fault.kind} at {fault.place}{alias}{inside}"


def _fault_text(fault: Fault) -> str:
    text = _fault_title(fault)
    if fault.role == "follower":
        return f"{text}, from {fault.follows!r}" if fault.follows else text
    if fault.got != fault.expected:
        text += f": about {number(fault.expected)} becomes {number(fault.got)}"
    return f"{text}. {fault.effect}" if fault.role == "harmless" else text


def _faults(report: CheckReport) -> ViewSection:
    faults, culprit = report.faults, report.culprit
    lines: list[Line] = []
    for role, label, most in _FAULT_LISTS:
        others = [fault for fault in faults if fault.role == role and fault is not culprit]
        lines += view.labelled(label, [_fault_text(fault) for fault in others[:most]])
        lines.append(("", _rest(len(others) - most)))
    rows: list[Row] = [
        [
            ("Node", "name", fault.node or fault.tensor),
            ("Op", "label", fault.op or "input"),
            ("Role", "label", Marked(fault.role, _ROLES[fault.role])),
            ("Kind", "label", fault.kind),
            ("What happens", "text", fault.detail),
            ("Effect and remedy", "aside", _sentences(fault.effect, fault.advice)),
            ("Follows", "name", fault.follows or ""),
            ("Seen in", "number", fault.sample),
        ]
        for fault in faults
    ]
    note = (
        "A cause goes wrong even on the reference's inputs. A follower goes wrong only because "
        "its inputs have. No failed output shows a harmless event."
    )
    many_causes = sum(fault.role == "cause" for fault in faults) > 1
    table = Table.of(rows, forms=Form.BRIEF if many_causes else Form.PAGE)
    return ViewSection("All events", [Facts(lines, Form.TERMINAL), table], note)


def _rest(count: int) -> str | None:
    return f"and {count:,} more; see --json, or the report that -o writes" if count > 0 else None


def _sentences(*texts: str) -> str:
    return " ".join(f"{text.rstrip('.')}." for text in texts if text)
