"""The content of the report of `castguard run`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from castguard.base.formats.plan import Decision, Plan
from castguard.base.formats.report import Check, Report, SectionRow, SpanRow, Stage, last_checks
from castguard.base.options import SHAPE_OPTIONS
from castguard.base.schemes import explained
from castguard.base.text import counted, error_text, latency_text, number, percent, size_text, where
from castguard.report import probe_view, target_view, view
from castguard.report import shared_view as shared
from castguard.report.view import Facts, Figure, Form, Line, Marked, Row, Style, Table, ViewSection

_MOST_SHAPES = 4
_STUBS = {
    "nan": "A value outside these turns the outputs into NaN, or an integer type's least value",
    "assert": "At a value outside these, ONNX Runtime's CPU stops; elsewhere, expect NaN",
    "flag": "An extra output counts the values outside these",
    "saturate": "A Clip that only saturates is silent, and can give a wrong value",
}


def run_view(report: Report) -> view.View:
    checks = shared.final_checks(report)
    seconds = sum(stage.seconds for stage in report.stages)
    return view.View(
        command="run",
        subject=report.input.path or "model",
        passed=report.passed,
        gained=report.gained,
        verdict=report.verdict,
        warnings=report.warnings,
        alerts=report.alerts,
        summary=[*shared.result_lines(report, checks), *_answers(report, checks)],
        figures=_figures(report, checks),
        sections=list(_sections(report, checks)),
        cases=[shared.verdict_case(report, seconds), *shared.check_cases(checks)],
    )


def _sections(report: Report, checks: Sequence[Check]) -> Iterator[ViewSection]:
    yield _summary(report, checks or report.stages[-1].checks)
    yield _passes(report.stages, checks)
    if report.speed:
        yield target_view.speed_section(report.speed)
    if report.probes:
        yield probe_view.heat_section(report.probes)
    yield probe_view.ranges_section(report)
    yield _decisions(report)
    if report.quantization:
        yield target_view.quantization_section(report.quantization)
    if report.probes:
        yield probe_view.scales_section(report.probes)
    if report.dla:
        yield target_view.dla_section(report.dla)
    yield _casts(report)
    yield probe_view.kernels_section(report.probes, checks)
    yield from (_added_section(each) for stage in report.stages for each in stage.sections)
    yield _findings(report.stages)
    yield _about(report)


def _answers(report: Report, checks: Sequence[Check]) -> list[Line]:
    """Return what the verdict rests on, and the gain and the next step, or a failure's remedy."""
    checked = ("Checked", shared.checked_text(checks, report.data))
    advice: list[Line] = [(Marked("Cause", "bad"), report.cause), ("Next", report.next_step)]
    lines = [checked, *_gains(report, checks), *advice] if report.passed else [*advice, checked]
    return [*lines, ("Shapes", _shapes_text(report)), ("Build", report.build_command)]


def _gains(report: Report, checks: Sequence[Check]) -> Iterator[Line]:
    if report.output is not None:
        sizes = f"{size_text(report.input.bytes)} -> {size_text(report.output.bytes)}"
        yield "Result", f"{shared.share_text(report)}; {sizes}"
    if report.dla:
        yield "DLA", f"predicted: {target_view.totals_text(report.dla.totals)}"
    else:
        timed = filter(None, map(_latency_text, checks))
        yield "Speed", target_view.gain_text(report) or "; ".join(timed)


def _latency_text(check: Check) -> str | None:
    if not (check.cost and check.cost.latency_ms and check.fp32_cost):
        return None
    ours, fp32 = latency_text(check.cost.latency_ms), latency_text(check.fp32_cost.latency_ms)
    return f"measured {ours} against {fp32} in FP32, on {check.backend}"


def _summary(report: Report, checks: Sequence[Check]) -> ViewSection:
    lines: list[Line] = [
        *_answers(report, checks),
        *(() if report.passed else _gains(report, checks)),
        *view.labelled("Task", shared.task_lines(checks)),
        *shared.decode_lines(checks),
        ("Caches", report.cache_advice),
        ("Unseen", report.unseen),
        *target_view.engine_lines(report.speed),
        ("Data", shared.data_text(report.data)),
        *(("Reference", difference) for difference in report.reference_differences),
    ]
    return ViewSection("Summary", [Facts(lines, Form.ALL)])


def _shapes_text(report: Report) -> str | None:
    """Return the shapes that the engine takes. Inputs with the same range share an entry."""
    if report.build_command is None:
        return None
    target = report.speed or report.dla
    fixed = {n: SpanRow(min=d, opt=d, max=d) for n, d in (target.shapes if target else {}).items()}
    groups = defaultdict(list)
    for name, span in (report.profile or fixed).items():
        ends = dict.fromkeys("x".join(map(str, end)) or "scalar" for end in (span.min, span.max))
        groups[("values " if span.by_value else "") + " to ".join(ends)].append(name)
    entries = [
        f"{names[0]} and {len(names) - 1} more: {text}"
        if len(names) > 3
        else f"{', '.join(names)}: {text}"
        for text, names in groups.items()
    ]
    if len(entries) > _MOST_SHAPES:
        entries[_MOST_SHAPES:] = ["the report has the others"]
    is_given = any(report.options.get(name) for name in (*SHAPE_OPTIONS, "max_length"))
    hint = " (--minShapes and --maxShapes set others)" if report.profile and not is_given else ""
    return "; ".join(entries) + hint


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
            note = where(check.backend) + (f"; {before} in FP32" if before else "")
            figures.append(Figure("Latency", latency_text(check.cost.latency_ms), note))
    if (speed := report.speed) and not speed.latency_ms:
        note = f"over {target_view.baseline_text(speed)}"
        figures.append(
            Figure("Estimated speed-up", target_view.gain_figure(speed.estimated_gain), note)
        )
    return [
        *figures,
        Figure("Size", size_text(report.output.bytes), f"from {size_text(report.input.bytes)}"),
        Figure("Casts", f"{report.output.casts:,}", counted(len(report.guards), "Clip")),
        shared.samples_figure(report.data),
    ]


def _passes(stages: Sequence[Stage], checks: Sequence[Check]) -> ViewSection:
    # A pass that changed nothing and took no time gets no row.
    idle = [s for s in stages[:-1] if not (s.changed or s.checks or s.seconds >= 1)]
    active = [stage for stage in stages if all(stage is not each for each in idle)]
    failures: list[Line] = []
    for stage in stages:
        faults = [stage.failure, *(check.detail for check in stage.checks if check.is_failure)]
        failures.append((Marked(stage.name, "bad"), "; ".join(filter(None, faults))))
    blocks: list[view.Block] = [
        _pass_table(active),
        Facts(failures, Form.BRIEF),
        Facts([("Left the graph as it was", ", ".join(stage.name for stage in idle))]),
        Facts(list(_backend_lines(last_checks(stages))), Form.TERMINAL),
        shared.backend_table(checks),
        shared.output_table(checks),
    ]
    note = "Relative L2 error against the reference, after each pass that changed the graph."
    return ViewSection("Error by pass and backend", blocks, note)


def _pass_table(stages: Sequence[Stage]) -> Table:
    rows: list[list[view.Cell]] = []
    shown: list[list[str]] = []
    for stage in stages:
        counts = [f"{count} {kind}" for kind, count in stage.changes if count]
        changes = ", ".join(counts) or ("changed" if stage.changed else "")
        first = [stage.name, changes, f"{stage.seconds:.1f} s"]
        results = [[c.backend, error_text(c.error), shared.result_text(c)] for c in stage.checks]
        # The last stage repeats the checks of the one that made the graph.
        new, shown = [row for row in results if stage.changed or row not in shown], results or shown
        for backend, error, result in new or [["", "", "failed" if stage.failure else ""]]:
            rows.append([*first, backend, error, shared.status(result)])
            first = ["", "", ""]
    styles: list[Style] = ["text", "text", "number", "text", "number", "text"]
    columns = zip(("Pass", "Nodes", "Time", "Backend", "Error", "Result"), styles, strict=True)
    return Table(dict(columns), rows, forms=Form.ALL)


def _backend_lines(checks: Sequence[Check]) -> Iterator[Line]:
    for check in checks:
        if check.detail and check.backend != "simulate":
            yield "Backend", f"{check.backend} {check.status}: {check.detail}"
        yield "Simulated", check.arithmetic


def _decisions(report: Report) -> ViewSection:
    lines: list[Line] = []
    if report.conversion is not None:
        lines.append(("Converter", f"{report.conversion.converter}: {report.conversion.reason}"))
    if report.plan is not None:
        lines += _plan_lines(report.plan)
    nodes = report.plan.nodes if report.plan else {}
    table = Table(
        {"Node": "name", "Op": "label", "Type": "label", "Reason": "label", "Evidence": "text"},
        [
            [name, each.op, _scheme_text(each), each.reason, each.evidence]
            for name, each in sorted(nodes.items(), key=lambda item: item[1].type != "fp32")
        ],
        "Every node",
    )
    return ViewSection("Decisions", [Facts(lines, Form.ALL), table])


def _scheme_text(decision: Decision) -> str:
    """Return the node's type with its accumulator or its quantized operands."""
    if decision.type == "fp32":
        return decision.type
    if decision.accumulator:
        return f"{decision.type}, {decision.accumulator} accumulator"
    operands = (f"{spec.scheme} operand {index}" for index, spec in decision.quantized.items())
    return ", ".join([decision.type, *operands])


def _plan_lines(plan: Plan) -> Iterator[Line]:
    if plan.scales:
        yield "Rescaled", f"{counted(len(plan.scales), 'tensor')}, by exact powers of two"
    if plan.wide_sums:
        count = counted(len(plan.wide_sums), "node")
        fusion = "TensorRT can fuse such a node with its Casts; ONNX Runtime computes it in FP32."
        yield "Sums", f"{count} with an FP32 accumulator, counted as FP16. {fusion}"
    kept = [
        shared.NodeReason(name, explained(decision.reason), decision.evidence)
        for name, decision in plan.nodes.items()
        if decision.type == "fp32"
    ]
    yield "In FP32", f"{len(kept):,} of {counted(len(plan.nodes), 'float node')}"
    yield from shared.reason_lines(kept)


def _casts(report: Report) -> ViewSection:
    guards = report.guards
    clips = [[each.cast, *map(number, each.bounds), each.stub, number(each.row)] for each in guards]
    casts: list[Row] = [
        [
            *probe_view.cast_cells(cast),
            ("Origin", "label", "added" if cast.added else "the model's"),
            ("Action", "label", cast.action),
        ]
        for cast in sorted(
            report.casts, key=lambda c: (not c.seen, c.action == "removed", not c.possible)
        )
    ]
    columns: dict[str, Style] = {"Before the Cast": "name", "From": "number", "To": "number"}
    blocks: list[view.Block] = [
        Facts([("Clips", f"{len(guards)}. {_clip_text(report)}" if guards else None)], Form.ALL),
        Table(columns | {"Stub": "label", "Flag row": "number"}, clips, "Clips", Form.BRIEF),
        Table.of(casts, "Casts"),
        *probe_view.cast_tables(report.probes.casts if report.probes else ()),
    ]
    return ViewSection("Casts and guards", blocks)


def _clip_text(report: Report) -> str:
    stubs = {guard.stub for guard in report.guards}
    text = ". ".join(text for stub, text in _STUBS.items() if stub in stubs)
    return f"{text}: {report.flag_output!r}." if report.flag_output else f"{text}."


def _added_section(added: SectionRow) -> ViewSection:
    columns: dict[str, Style] = dict.fromkeys(added.columns, "text")
    rows = [row for row in added.rows if len(row) == len(columns)]
    summary = Facts([(added.title, added.summary)], Form.ALL)
    return ViewSection(added.title, [summary, Table(columns, rows, forms=Form.BRIEF)])


def _findings(stages: Sequence[Stage]) -> ViewSection:
    rows: list[Row] = [
        [
            ("Pass", "label", stage.name),
            ("Node", "name", each.node or ""),
            ("Finding", "text", Marked(each.message, "" if each.severity == "info" else "warn")),
        ]
        for stage in stages
        for each in stage.findings
    ]
    return ViewSection("Findings", [Table.of(rows)])


def _about(report: Report) -> ViewSection:
    as_given = "The model as given, in FP32 on ONNX Runtime."
    facts = [
        ("Input", shared.model_text(report.input)),
        ("Output", shared.model_text(report.output) if report.output else None),
        ("Reference", None if report.reference_differences else as_given),
    ]
    options = (f"{k}={v!r}" for k, v in report.options.items() if v not in (None, [], {}))
    settings = {"Options": ", ".join(options), **report.commands}
    return shared.about_section("About this run", facts, report.versions, settings)
