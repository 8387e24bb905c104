"""What the report of `castguard run` says."""

from collections.abc import Sequence, Set

from castguard.base.formats.report import Check, Report, SectionRow, Stage
from castguard.base.text import counted, error_text, latency_text, number, percent, size_text
from castguard.report import shared_view as shared
from castguard.report import wording
from castguard.report.probe_view import heat_section, kernels_section, scales_section
from castguard.report.ranges_view import cast_tables, ranges_section
from castguard.report.speed_view import speed_figures, speed_section
from castguard.report.target_view import dla_section, quantization_section
from castguard.report.view import Cell, Facts, Figure, Marked, Section, Table, View, section, styled


def run_view(report: Report) -> View:
    checks = shared.final_checks(report)
    active, idle = _split_stages(report.stages)
    idle_text = ", ".join(f"{stage.name} ({stage.seconds:.1f} s)" for stage in idle)
    answers = [("Task", text) for text in wording.task_lines(checks)]
    answers += [("Unseen data", report.unseen or ""), ("Next", report.next_step or "")]
    sections = [
        *section("Verdict", "", Facts([each for each in answers if each[1]], is_brief=True)),
        *section(
            "Error by pass and backend",
            "Relative L2 error against the reference, after each pass that changed the graph.",
            _pass_table(active),
            Facts([("Left the graph as it was", idle_text)] if idle else []),
            shared.backend_table(checks),
            shared.output_table(checks),
        ),
        *speed_section(report),
        *heat_section(report.probes),
        *ranges_section(report),
        *_decisions(report),
        *_casts(report),
        *quantization_section(report.quantization),
        *scales_section(report.probes),
        *dla_section(report.dla),
        *kernels_section(report.probes, checks),
        *(_added_section(each) for stage in report.stages for each in stage.sections),
        *_findings(report.stages),
        *_about(report),
    ]
    seconds = sum(stage.seconds for stage in report.stages)
    return View(
        command="run",
        subject=report.input.path or "model",
        passed=report.passed,
        gained=report.gained,
        verdict=report.verdict,
        warnings=report.warnings,
        figures=_figures(report, checks),
        sections=sections,
        cases=[
            shared.verdict_case(report.passed, report.verdict, seconds),
            *shared.check_cases(checks),
        ],
    )


def _figures(report: Report, checks: Sequence[Check]) -> list[Figure]:
    # After a failed pass there is no result for figures to describe.
    if report.output is None:
        return []
    figures = shared.error_figure(report.error, checks)
    if report.low_precision_share is not None:
        share = percent(report.low_precision_share)
        figures.append(Figure(f"{report.precision.upper()} share", share, "of the heavy FLOPs"))
    if (done := report.quantization) and done.quantized_share is not None:
        share = percent(done.quantized_share)
        figures.append(Figure(f"{done.format.upper()} share", share, "of the heavy FLOPs"))
    if report.dla and report.dla.totals.dla_share is not None:
        figures.append(Figure("Predicted DLA share", percent(report.dla.totals.dla_share)))
    for check in checks:
        if check.cost and check.cost.latency_ms is not None:
            before = latency_text(check.fp32_cost.latency_ms if check.fp32_cost else None)
            note = f"on {check.backend}" + (f"; {before} in FP32" if before else "")
            figures.append(Figure("Latency", latency_text(check.cost.latency_ms), note))
    sizes = [size_text(model.bytes) for model in (report.output, report.input)]
    return [
        *figures,
        *speed_figures(report),
        Figure("Size", sizes[0], f"from {sizes[1]}"),
        Figure("Casts", f"{report.output.casts:,}", counted(len(report.guards), "Clip")),
        Figure("Samples", f"{report.data.samples:,}", "random" if report.data.random else ""),
    ]


def _split_stages(stages: Sequence[Stage]) -> tuple[list[Stage], list[Stage]]:
    """The passes with something to show, and the idle ones."""
    active: list[Stage] = []
    idle: list[Stage] = []
    shown: Set[object] = set()
    for stage in stages:
        results = {(check.backend, check.status, check.error) for check in stage.checks}
        # The last stage repeats the checks of the one that made the graph.
        (active if stage.changed or stage.failure or results - shown else idle).append(stage)
        shown = results or shown
    return active, idle


def _pass_table(stages: Sequence[Stage]) -> Table:
    def cell(check: Check | None) -> Cell:
        if check is None:
            return ""
        word = wording.result_text(check)
        error = "exact" if check.error == 0 else error_text(check.error)
        return shared.status(word)._replace(text=f"{error} ({word})" if error else word)

    backends = dict.fromkeys(check.backend for stage in stages for check in stage.checks)
    rows = []
    for stage in stages:
        checks = {check.backend: check for check in stage.checks}
        faults = [stage.failure, *(check.detail for check in stage.checks if check.is_failure)]
        rows.append(
            [
                stage.name,
                wording.change_text(stage),
                f"{stage.seconds:.1f} s",
                *(cell(checks.get(backend)) for backend in backends),
                "; ".join(filter(None, faults)),
            ]
        )
    columns = styled("text", "Pass", "Nodes") | styled("number", "Time", *backends)
    return Table(columns | styled("text", "Failure"), rows, is_brief=True)


def _decisions(report: Report) -> list[Section]:
    if report.plan is None:
        return []
    reasons = [
        [
            wording.plain_reason(reason),
            f"{len(members):,}",
            members[0][0],
            members[0][1].evidence,
        ]
        for reason, members in wording.kept_in_fp32(report).items()
    ]
    wide = len(report.plan.wide_sums)
    nodes = sorted(report.plan.nodes.items(), key=lambda item: item[1].type != "fp32")
    return section(
        "Decisions",
        f"In FP32: {wording.kept_text(report)}."
        + (f" In low precision with FP32 accumulation: {wide:,}." if wide else ""),
        Table(
            {"Reason": "text", "Nodes": "number", "For example": "name", "Evidence": "text"},
            reasons,
            "Why nodes stay in FP32",
            is_brief=True,
        ),
        Table(
            {"Node": "name", **styled("label", "Op", "Type", "Reason"), "Evidence": "text"},
            [[name, each.op, each.type, each.reason, each.evidence] for name, each in nodes],
            "Every node",
        ),
    )


def _casts(report: Report) -> list[Section]:
    clips = [
        [guard.cast, *map(number, guard.bounds), guard.stub, number(guard.row)]
        for guard in report.guards
    ]
    casts = [
        [*shared.cast_cells(cast), "added" if cast.added else "the model's", cast.action]
        for cast in sorted(
            report.casts, key=lambda c: (not c.seen, c.action == "removed", not c.possible)
        )
    ]
    columns = styled("name", "Before the Cast") | styled("number", "From", "To")
    return section(
        "Casts and guards",
        wording.clip_text(report) if report.guards else "",
        Table(columns | {"Stub": "label", "Flag row": "number"}, clips, "Clips", is_brief=True),
        Table(shared.CAST_COLUMNS | styled("label", "Origin", "Action"), casts, "Casts"),
        *cast_tables(report.probes.casts if report.probes else ()),
    )


def _added_section(added: SectionRow) -> Section:
    columns = styled("text", *added.columns)
    rows = [row for row in added.rows if len(row) == len(columns)]
    return Section(
        added.title, added.summary, [Table(columns, rows, is_brief=True)] if rows else []
    )


def _findings(stages: Sequence[Stage]) -> list[Section]:
    rows: list[list[Cell]] = [
        [
            stage.name,
            each.node or "",
            Marked(each.message, "" if each.severity == "info" else "warn"),
        ]
        for stage in stages
        for each in stage.findings
    ]
    columns = styled("label", "Pass") | styled("name", "Node") | styled("text", "Finding")
    return section("Findings", "", Table(columns, rows))


def _about(report: Report) -> list[Section]:
    differences = report.reference_differences or ["The model as given, in FP32 on ONNX Runtime."]
    facts = [
        ("Input", shared.model_text(report.input)),
        *([("Output", shared.model_text(report.output))] if report.output else []),
        ("Data", shared.data_text(report.data)),
        *(("Reference", difference) for difference in differences),
    ]
    if report.conversion is not None:
        facts.append(("Converter", f"{report.conversion.converter}: {report.conversion.reason}"))
    options = (f"{k}={v!r}" for k, v in report.options.items() if v not in (None, [], {}))
    return section(
        "About this run",
        "",
        Facts(facts, is_brief=True),
        Facts([("Versions", shared.versions_text(report.versions))]),
        Facts([("Options", ", ".join(options)), *report.commands.items()], "name"),
    )
