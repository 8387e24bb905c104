"""What the reports of `castguard scan` and `castguard check` say."""

from collections import Counter
from collections.abc import Sequence

from castguard.base.formats.audit import AuditedCast, CheckReport, Fault, ScanReport
from castguard.base.text import counted
from castguard.report import shared_view as shared
from castguard.report.probe_view import heat_section, kernels_section, scales_section
from castguard.report.ranges_view import cast_tables
from castguard.report.view import (
    Case,
    Cell,
    Facts,
    Figure,
    Marked,
    Section,
    Table,
    Tone,
    View,
    section,
    styled,
)

_LEVELS: dict[str, tuple[Tone, str]] = {
    "fault": ("bad", "go wrong"),
    "risk": ("bad", "may go wrong"),
    "note": ("warn", "worth a look"),
    "safe": ("good", "proved, or seen with room"),
}
_ROLES: dict[str, Tone] = {"cause": "bad", "follower": "warn", "harmless": ""}


def scan_view(report: ScanReport) -> View:
    def level(cast: AuditedCast) -> Marked:
        return Marked(cast.level, _LEVELS[cast.level][0])

    counts = Counter[str](cast.level for cast in report.casts)
    findings = Table(
        {"Cast": "name", "Level": "label", "What happens": "text", "What to do": "text"},
        [[c.node, level(c), c.detail, c.advice] for c in report.casts if c.level != "safe"],
        is_brief=True,
    )
    casts = Table(
        shared.CAST_COLUMNS | {"Level": "label", "Detail": "text"},
        [[*shared.cast_cells(cast), level(cast), cast.detail] for cast in report.casts],
    )
    facts = [("Model", shared.model_text(report.model)), ("Data", shared.data_text(report.data))]
    cases = [
        Case(
            "casts",
            cast.node,
            "failure" if cast.level in ("fault", "risk") else "passed",
            _sentences(cast.detail, cast.advice),
        )
        for cast in report.casts
    ]
    return View(
        command="scan",
        subject=report.model.path or "model",
        passed=report.passed,
        verdict=report.verdict,
        warnings=report.warnings,
        figures=[Figure(k.title(), f"{counts[k]:,}", note) for k, (_, note) in _LEVELS.items()],
        sections=[
            *section("Findings", "", findings),
            *section("Every Cast", "", casts),
            *_about("About this scan", facts, report),
        ],
        cases=[shared.verdict_case(report.passed, report.verdict), *cases],
    )


def check_view(report: CheckReport) -> View:
    checks, probes = report.checks, report.probes
    causes = [fault for fault in report.faults if fault.role == "cause"]
    figures = [
        *shared.error_figure(report.error, checks),
        Figure("Precision", report.precision.upper()),
        Figure("Samples", f"{report.data.samples:,}", "random" if report.data.random else ""),
    ]
    if report.total_tensors:
        paired = f"of {report.total_tensors:,}"
        figures.append(Figure("Tensors compared", f"{report.paired_tensors:,}", paired))
    if causes:
        followers = sum(fault.role == "follower" for fault in report.faults)
        figures.append(Figure("Causes", f"{len(causes):,}", counted(followers, "follower")))
    facts = [
        ("Candidate", shared.model_text(report.candidate)),
        *([("Reference", shared.model_text(report.reference))] if report.reference else []),
        *([("Saved outputs", report.reference_outputs)] if report.reference_outputs else []),
        *(("Reference", difference) for difference in report.reference_differences),
        ("Data", shared.data_text(report.data)),
        *([("Holds", report.holds)] if report.holds else []),
    ]
    cases = [
        Case("nodes", fault.node or fault.tensor, "failure", _sentences(fault.detail, fault.advice))
        for fault in causes
        if not report.passed
    ]
    return View(
        command="check",
        subject=report.candidate.path or "model",
        passed=report.passed,
        verdict=report.verdict,
        warnings=report.warnings,
        figures=figures,
        sections=[
            *_culprit(report),
            *section(
                "Error by backend", "", shared.backend_table(checks), shared.output_table(checks)
            ),
            *heat_section(probes),
            *_faults(report.faults),
            *section("Casts", "", *cast_tables(probes.casts if probes else ())),
            *scales_section(probes),
            *kernels_section(probes, checks),
            *_about("About this check", facts, report),
        ],
        cases=[
            shared.verdict_case(report.passed, report.verdict),
            *cases,
            *shared.check_cases(checks),
        ],
    )


def _culprit(report: CheckReport) -> list[Section]:
    if (fault := report.culprit) is None:
        return []
    names = [
        ("Node", f"{fault.node} ({fault.op})" if fault.node else ""),
        ("The reference's node", fault.reference_node or ""),
        ("Inside", " > ".join(fault.inside)),
        ("Tensor", f"{fault.tensor} ({fault.type})"),
    ]
    story = [
        (fault.kind.replace("-", " ").capitalize(), fault.detail),
        ("Seen in", f"{fault.sample}, on {fault.backend}"),
        ("Effect", fault.effect),
        ("What to do", fault.advice),
    ]
    commands = [("Reproducer", report.reproducer.command)] if report.reproducer else []
    return section(
        "First fault",
        "",
        Facts([(label, text) for label, text in names if text], "name", is_brief=True),
        Facts([(label, text) for label, text in story if text], is_brief=True),
        Facts(commands, "name", is_brief=True),
    )


def _faults(faults: Sequence[Fault]) -> list[Section]:
    rows: list[list[Cell]] = [
        [
            fault.node or fault.tensor,
            fault.op or "input",
            Marked(fault.role, _ROLES[fault.role]),
            fault.kind,
            fault.detail,
            _sentences(fault.effect, fault.advice),
            fault.follows or "",
            fault.sample,
        ]
        for fault in faults
    ]
    columns = (
        styled("name", "Node")
        | styled("label", "Op", "Role", "Kind")
        | styled("text", "What happens")
        | styled("aside", "Effect and remedy")
        | styled("name", "Follows")
        | styled("number", "Seen in")
    )
    note = (
        "A cause goes wrong even on the reference's inputs. A follower goes wrong only because "
        "its inputs have. No failed output shows a harmless event."
    )
    many_causes = sum(fault.role == "cause" for fault in faults) > 1
    return section("All events", note, Table(columns, rows, is_brief=many_causes))


def _about(
    title: str, facts: Sequence[tuple[str, str]], report: ScanReport | CheckReport
) -> list[Section]:
    versions = [("Versions", shared.versions_text(report.versions))] if report.versions else []
    commands = list(report.commands.items()) if isinstance(report, CheckReport) else []
    return section(title, "", Facts(facts, is_brief=True), Facts(versions), Facts(commands, "name"))


def _sentences(*texts: str) -> str:
    return " ".join(f"{text.rstrip('.')}." for text in texts if text)
