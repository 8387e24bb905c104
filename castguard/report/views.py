"""The view of each kind of report. That of `run` is long enough for a module of its own."""

from collections import Counter
from collections.abc import Sequence

from castguard.base.formats.audit import AuditedCast, CheckReport, Fault, ScanReport
from castguard.base.formats.report import Report
from castguard.base.text import counted, number
from castguard.report import probe_view
from castguard.report import shared_view as shared
from castguard.report.run_view import run_view
from castguard.report.view import Case, Facts, Form, Marked, Tone, View

Document = Report | ScanReport | CheckReport | View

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


def view_of(document: Document) -> View:
    """Return the content of a report of any kind."""
    if isinstance(document, Report):
        return run_view(document)
    if isinstance(document, ScanReport):
        return scan_view(document)
    if isinstance(document, CheckReport):
        return check_view(document)
    return document


def scan_view(report: ScanReport) -> View:
    def level(cast: AuditedCast) -> Marked:
        return Marked(cast.level, _LEVELS[cast.level][0])

    view = shared.start_view("scan", report.model, report)
    for name, (_, note) in _LEVELS.items():
        view.figure(name.title(), f"{sum(cast.level == name for cast in report.casts):,}", note)
    for cast in report.casts:
        outcome = shared.outcome(cast.level not in ("fault", "risk"))
        view.cases.append(Case("casts", cast.node, outcome, _sentences(cast.detail, cast.advice)))
    unsafe = [cast for cast in report.casts if cast.level != "safe"]
    _add_scan_summary(view, report, unsafe)
    findings = view.section("Findings").table(unsafe, forms=Form.BRIEF)
    findings.column("Cast", "name", lambda cast: cast.node)
    findings.column("Level", "label", level)
    findings.column("What happens", "text", lambda cast: cast.detail)
    findings.column("What to do", "text", lambda cast: cast.advice)
    casts = probe_view.add_scanned_casts(view.section("Every Cast"), report.casts, "")
    casts.column("Level", "label", level)
    casts.column("Detail", "text", lambda cast: cast.detail)
    shared.add_about(view, report.versions, {}).add("Model", shared.model_text(report.model))
    return view


def _add_scan_summary(view: View, report: ScanReport, unsafe: Sequence[AuditedCast]) -> None:
    section = view.section("Summary")
    for facts in (view.summary, section.facts(Form.ALL)):
        facts.add("Data", shared.data_text(report.data) if report.data else "none; proofs only")
    _add_cast_lines(section.facts(Form.TERMINAL), unsafe)
    _add_cast_lines(view.summary, [cast for cast in unsafe if cast.level != "note"])
    if notes := sum(cast.level == "note" for cast in unsafe):
        view.summary.add("Note", f"{counted(notes, 'Cast')} worth a look: --verbose lists them")
    safe = Counter[str](cast.evidence for cast in report.casts if cast.level == "safe")
    evidence = [f"{safe[key]:,} {how}" for key, how in _EVIDENCE.items() if safe[key]]
    for facts in (view.summary, section.facts(Form.ALL)):
        facts.add("Safe", ", ".join(evidence))
        facts.add("Not checked", "The results. `castguard check FP32 CONVERTED` compares them.")


def _add_cast_lines(facts: Facts, casts: Sequence[AuditedCast]) -> None:
    for cast in casts[:_MOST_CASTS]:
        label = Marked(cast.level.capitalize(), _LEVELS[cast.level][0])
        title = f"{cast.op} {cast.node!r}, {cast.source} -> {cast.target}: {cast.risk}"
        facts.add(label, title, cast.detail, cast.advice)
    facts.add("", _rest(len(casts) - _MOST_CASTS))


def check_view(report: CheckReport) -> View:
    checks, probes = report.checks, report.probes
    causes = [fault for fault in report.faults if fault.role == "cause"]
    view = shared.start_view("check", report.candidate, report)
    view.alerts = report.alerts
    for fault in [] if report.passed else causes:
        text = _sentences(fault.detail, fault.advice)
        view.cases.append(Case("nodes", fault.node or fault.tensor, "failure", text))
    view.cases += shared.check_cases(checks)
    shared.add_error_figure(view, report.error, checks)
    view.figure("Precision", report.precision.upper())
    shared.add_samples_figure(view, report.data)
    if total := report.total_tensors:
        view.figure("Tensors compared", f"{report.paired_tensors:,}", f"of {total:,}")
    facts, saved = view.section("Summary").facts(Form.ALL), report.reference_outputs
    shared.add_basis(facts, report, checks)
    facts.add("Reference", saved and f"The outputs in {saved}.")
    facts.add("Holds", report.holds)
    if causes:
        followers = sum(fault.role == "follower" for fault in report.faults)
        view.figure("Causes", f"{len(causes):,}", counted(followers, "follower"))
        _add_culprit(view, causes[0])
        _add_fault_lines(view.summary, "Also", causes[1:], _MOST_CAUSES)
    shared.add_results(view, checks)
    view.summary.add("Checked", shared.checked_text(checks, report.data))
    shared.add_backend_tables(view.section("Error by backend"), checks, checks)
    _add_faults(view, report, Form.BRIEF if len(causes) > 1 else Form.PAGE)
    if probes:
        probe_view.add_heat_map(view, probes, Form.TERMINAL | Form.PAGE)
        probe_view.add_cast_values(view.section("Casts"), probes.casts)
        probe_view.add_scales(view, probes)
    if reproducer := report.reproducer:
        view.summary.add("Reproducer", reproducer.command)
        text = f"{counted(len(reproducer.nodes), 'node')}: {reproducer.command}"
        view.section("Reproducer").facts(Form.ALL, "name").add("Reproducer", text)
    probe_view.add_kernels(view, probes, checks)
    about = shared.add_about(view, report.versions, report.commands)
    about.add("Candidate", shared.model_text(report.candidate))
    about.add("Reference", shared.model_text(report.reference))
    return view


def _add_culprit(view: View, fault: Fault) -> None:
    section, title = view.section("First fault"), f"{_fault_title(fault)}, {fault.sample}"
    for facts in (view.summary, section.facts(Form.ALL)):
        facts.add(Marked("Cause", "bad"), title, fault.detail, fault.effect)
        facts.add("To do", fault.advice)
    names = section.facts(Form.BRIEF, "name")
    names.add("Tensor", f"{fault.tensor} ({fault.type})")
    names.add("Backend", fault.backend)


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


def _add_fault_lines(facts: Facts, label: str, faults: Sequence[Fault], most: int) -> None:
    facts.add(label, *map(_fault_text, faults[:most]), _rest(len(faults) - most))


def _add_faults(view: View, report: CheckReport, forms: Form) -> None:
    note = (
        "A cause goes wrong even on the reference's inputs. A follower goes wrong only because "
        "its inputs have. No failed output shows a harmless event."
    )
    section, culprit = view.section("All events", note), report.culprit
    facts = section.facts(Form.TERMINAL)
    for role, label, most in _FAULT_LISTS:
        others = [fault for fault in report.faults if fault.role == role and fault is not culprit]
        _add_fault_lines(facts, label, others, most)
    table = section.table(report.faults, forms=forms)
    table.column("Node", "name", lambda fault: fault.node or fault.tensor)
    table.column("Op", "label", lambda fault: fault.op or "input")
    table.column("Role", "label", lambda fault: Marked(fault.role, _ROLES[fault.role]))
    table.column("Kind", "label", lambda fault: fault.kind)
    table.column("What happens", "text", lambda fault: fault.detail)
    table.column("Effect and remedy", "aside", lambda fault: _sentences(fault.effect, fault.advice))
    table.column("Follows", "name", lambda fault: fault.follows)
    table.column("Seen in", "number", lambda fault: fault.sample)


def _rest(count: int) -> str | None:
    return f"and {count:,} more; see --json, or the report that -o writes" if count > 0 else None


def _sentences(*texts: str) -> str:
    return " ".join(f"{text.rstrip('.')}." for text in texts if text)
