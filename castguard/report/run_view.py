"""The content of the report of `castguard run`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from operator import itemgetter

from castguard.base.formats.plan import Decision
from castguard.base.formats.report import Check, Report, SpanRow, Stage, last_checks
from castguard.base.options import SHAPE_OPTIONS
from castguard.base.schemes import explained
from castguard.base.text import counted, error_text, latency_text, number, percent, size_text, where
from castguard.report import probe_view, target_view
from castguard.report import shared_view as shared
from castguard.report.view import Facts, Form, Marked, View, warned

_MOST_SHAPES = 4
_STUBS = {
    "nan": "A value outside these turns the outputs into NaN, or an integer type's least value",
    "assert": "At a value outside these, ONNX Runtime's CPU stops; elsewhere, expect NaN",
    "flag": "An extra output counts the values outside these",
    "saturate": "A Clip that only saturates is silent, and can give a wrong value",
}


def run_view(report: Report) -> View:
    checks, seconds = report.final_checks, sum(stage.seconds for stage in report.stages)
    view = shared.start_view("run", report.input, report, seconds)
    view.gained, view.alerts = report.gained, report.alerts
    view.cases += shared.check_cases(checks)
    shared.add_results(view, checks)
    _add_answers(view.summary, report, checks)
    _add_figures(view, report, checks)
    _add_summary(view, report, checks or report.stages[-1].checks)
    _add_passes(view, report.stages, checks)
    if report.speed:
        target_view.add_speed(view, report.speed)
    if report.probes:
        probe_view.add_heat_map(view, report.probes)
    probe_view.add_ranges(view, report)
    _add_decisions(view, report)
    if report.quantization:
        target_view.add_quantization(view, report.quantization)
    if report.probes:
        probe_view.add_scales(view, report.probes)
    if report.dla:
        target_view.add_dla(view, report.dla)
    _add_casts(view, report)
    probe_view.add_kernels(view, report.probes, checks)
    _add_findings(view, report.stages)
    options = ", ".join(f"{k}={v!r}" for k, v in report.options.items() if v not in (None, [], {}))
    about = shared.add_about(view, report.versions, {"Options": options, **report.commands})
    about.add("Input", shared.model_text(report.input))
    about.add("Output", shared.model_text(report.output))
    if not report.reference_differences:
        about.add("Reference", "The model as given, in FP32 on ONNX Runtime.")
    return view


def _add_answers(facts: Facts, report: Report, checks: Sequence[Check]) -> None:
    """Say what the verdict rests on, and the gain and the next step, or a failure's remedy."""
    checked = shared.checked_text(checks, report.data)
    if report.passed:
        facts.add("Checked", checked)
        _add_gains(facts, report, checks)
    facts.add(Marked("Cause", "bad"), report.cause)
    facts.add("Next", report.next_step)
    facts.add("Checked", None if report.passed else checked)
    facts.add("Shapes", report.build_command and _shapes_text(report))
    facts.add("Build", report.build_command)


def _add_gains(facts: Facts, report: Report, checks: Sequence[Check]) -> None:
    if report.output is not None:
        sizes = f"{size_text(report.input.bytes)} -> {size_text(report.output.bytes)}"
        facts.add("Result", f"{shared.share_text(report)}; {sizes}")
    if report.dla:
        facts.add("DLA", f"predicted: {target_view.totals_text(report.dla.totals)}")
        return
    timed = []
    for check in checks:
        ours, fp32 = (latency_text(cost.latency_ms) for cost in check.costs)
        if ours and fp32:
            timed.append(f"measured {ours} against {fp32} in FP32, on {check.backend}")
    facts.add("Speed", target_view.gain_text(report) or "; ".join(timed))


def _add_summary(view: View, report: Report, checks: Sequence[Check]) -> None:
    facts = view.section("Summary").facts(Form.ALL)
    _add_answers(facts, report, checks)
    if not report.passed:
        _add_gains(facts, report, checks)
    shared.add_basis(facts, report, checks)
    facts.add("Caches", report.cache_advice)
    facts.add("Unseen", report.unseen)
    if report.speed:
        target_view.add_engine(facts, report.speed)


def _shapes_text(report: Report) -> str:
    """Return the shapes that the engine takes. Inputs with the same range share an entry."""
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


def _add_figures(view: View, report: Report, checks: Sequence[Check]) -> None:
    # After a failed pass there is no result for figures to describe.
    if report.output is None:
        return
    shared.add_error_figure(view, report.error, checks)
    note = "of the heavy FLOPs"
    view.figure(f"{report.precision.upper()} share", percent(report.low_precision_share), note)
    if done := report.quantization:
        view.figure(f"{done.format.upper()} share", percent(done.quantized_share), note)
    if report.dla:
        view.figure("Predicted DLA share", percent(report.dla.totals.dla_share))
    for check in checks:
        ours, fp32 = (latency_text(cost.latency_ms) for cost in check.costs)
        view.figure("Latency", ours, where(check.backend) + (f"; {fp32} in FP32" if fp32 else ""))
    if (speed := report.speed) and not speed.latency_ms:
        note = f"over {target_view.baseline_text(speed)}"
        view.figure("Estimated speed-up", target_view.gain_figure(speed.estimated_gain), note)
    view.figure("Size", size_text(report.output.bytes), f"from {size_text(report.input.bytes)}")
    view.figure("Casts", f"{report.output.casts:,}", counted(len(report.guards), "Clip"))
    shared.add_samples_figure(view, report.data)


def _add_passes(view: View, stages: Sequence[Stage], checks: Sequence[Check]) -> None:
    note = "Relative L2 error against the reference, after each pass that changed the graph."
    section = view.section("Error by pass and backend", note)
    # A pass that changed nothing and took no time gets no row.
    idle = [s for s in stages[:-1] if not (s.changed or s.checks or s.seconds >= 1)]
    active = [stage for stage in stages if all(stage is not each for each in idle)]
    table = section.table(list(_pass_rows(active)), forms=Form.ALL)
    for index, title in enumerate(("Pass", "Nodes", "Time", "Backend", "Error")):
        table.column(title, "number" if title in ("Time", "Error") else "text", itemgetter(index))
    table.column("Result", "text", lambda row: shared.status(row[-1]))
    failures = section.facts(Form.BRIEF)
    for stage in stages:
        faults = [stage.failure, *(check.detail for check in stage.checks if check.is_failure)]
        failures.add(Marked(stage.name, "bad"), "; ".join(filter(None, faults)))
    section.facts().add("Left the graph as it was", ", ".join(stage.name for stage in idle))
    shared.add_backend_tables(section, checks, last_checks(stages))


def _pass_rows(stages: Sequence[Stage]) -> Iterator[list[str]]:
    shown: list[list[str]] = []
    for stage in stages:
        counts = [f"{count} {kind}" for kind, count in stage.changes if count]
        changes = ", ".join(counts) or ("changed" if stage.changed else "")
        first = [stage.name, changes, f"{stage.seconds:.1f} s"]
        results = [[c.backend, error_text(c.error), shared.result_text(c)] for c in stage.checks]
        # The last stage repeats the checks of the one that made the graph.
        new, shown = [row for row in results if stage.changed or row not in shown], results or shown
        for result in new or [["", "", "failed" if stage.failure else ""]]:
            yield first + result
            first = ["", "", ""]


def _add_decisions(view: View, report: Report) -> None:
    section = view.section("Decisions")
    facts = section.facts(Form.ALL)
    if report.conversion is not None:
        facts.add("Converter", f"{report.conversion.converter}: {report.conversion.reason}")
    if (plan := report.plan) is None:
        return
    if plan.scales:
        facts.add("Rescaled", f"{counted(len(plan.scales), 'tensor')}, by exact powers of two")
    if plan.wide_sums:
        count = counted(len(plan.wide_sums), "node")
        fusion = "TensorRT can fuse such a node with its Casts; ONNX Runtime computes it in FP32."
        facts.add("Sums", f"{count} with an FP32 accumulator, counted as FP16. {fusion}")
    nodes, low = plan.nodes, plan.low_precision_nodes
    kept = [
        shared.NodeReason(name, explained(decision.reason), decision.evidence)
        for name, decision in nodes.items()
        if name not in low
    ]
    count = f"{len(kept):,} of {counted(len(nodes), 'float node')}"
    facts.add("In FP32", count, *shared.reason_lines(kept))
    table = section.table(sorted(nodes, key=lambda name: name in low), "Every node")
    table.column("Node", "name", lambda name: name)
    table.column("Op", "label", lambda name: nodes[name].op)
    table.column("Type", "label", lambda name: _scheme_text(nodes[name]))
    table.column("Reason", "label", lambda name: nodes[name].reason)
    table.column("Evidence", "text", lambda name: nodes[name].evidence)


def _scheme_text(decision: Decision) -> str:
    """Return the node's type with its accumulator or its quantized operands."""
    if decision.type == "fp32":
        return decision.type
    if decision.accumulator:
        return f"{decision.type}, {decision.accumulator} accumulator"
    operands = (f"{spec.scheme} operand {index}" for index, spec in decision.quantized.items())
    return ", ".join([decision.type, *operands])


def _add_casts(view: View, report: Report) -> None:
    section = view.section("Casts and guards")
    if stubs := {guard.stub for guard in report.guards}:
        text = ". ".join(text for stub, text in _STUBS.items() if stub in stubs)
        flag = f": {report.flag_output!r}" if report.flag_output else ""
        section.facts(Form.ALL).add("Clips", f"{len(report.guards)}. {text}{flag}.")
    clips = section.table(report.guards, "Clips", Form.BRIEF)
    clips.column("Before the Cast", "name", lambda guard: guard.cast)
    clips.column("From", "number", lambda guard: number(guard.bounds[0]))
    clips.column("To", "number", lambda guard: number(guard.bounds[1]))
    clips.column("Stub", "label", lambda guard: guard.stub)
    clips.column("Flag row", "number", lambda guard: number(guard.row))
    casts = sorted(report.casts, key=lambda c: (not c.seen, c.action == "removed", not c.possible))
    table = probe_view.add_scanned_casts(section, casts, "Casts")
    table.column("Origin", "label", lambda cast: "added" if cast.added else "the model's")
    table.column("Action", "label", lambda cast: cast.action)
    probe_view.add_cast_values(section, report.probes.casts if report.probes else ())


def _add_findings(view: View, stages: Sequence[Stage]) -> None:
    """Add the sections of the passes, and then one with all their findings."""
    for added in (each for stage in stages for each in stage.sections):
        section = view.section(added.title)
        section.facts(Form.ALL).add(added.title, added.summary)
        own = section.table(added.rows, forms=Form.BRIEF)
        for index, title in enumerate(added.columns):
            own.column(title, "text", itemgetter(index))
    findings = [
        (stage.name, each.node, warned(each.message, each.severity == "warning"))
        for stage in stages
        for each in stage.findings
    ]
    table = view.section("Findings").table(findings)
    table.column("Pass", "label", itemgetter(0))
    table.column("Node", "name", itemgetter(1))
    table.column("Finding", "text", itemgetter(2))
