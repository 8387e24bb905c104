"""Gather what a run learned into its report, and conclude: can it ship, and what to try next."""

import dataclasses
import math
import os
import re
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from importlib import metadata
from typing import Any

import onnx
import onnx_graphsurgeon as gs

from castguard.analysis.bounds import Bounds, Interval
from castguard.analysis.casts import CastScan, cast_nodes, scan_casts
from castguard.analysis.ranges import Ranges
from castguard.analysis.stats import Stats
from castguard.base import dtypes
from castguard.base.declare import declarations
from castguard.base.formats import report as schema
from castguard.base.formats.report import Check, Report
from castguard.base.formats.target import Dla, Quantization
from castguard.base.options import Options
from castguard.base.schemes import Reason, explained
from castguard.base.text import counted, listed, outward, rounded
from castguard.graph import plugins, walk
from castguard.graph.canonicalize import optional_inputs
from castguard.graph.model_file import ModelFile
from castguard.graph.products import fused_operands
from castguard.pipeline.context import Context, Lowered, Scales
from castguard.report.shared_view import final_checks
from castguard.verify.checks import verdict_of_stages
from castguard.verify.reference import VALIDATION_UNIT, Reference

# Fewer held-out samples cannot rule out a miss rate of one half.
_FEWEST_HELD_OUT = 5
_CONFIDENCE = 0.95
_LEAST_GAIN = 0.01


def model_row(graph: gs.Graph, path: str | None, size: int) -> schema.ModelRow:
    graph = plugins.as_shipped(graph)
    nodes, casts = len(walk.all_nodes(graph)), len(cast_nodes(graph))
    return schema.ModelRow(path=path, bytes=size, opset=graph.opset, nodes=nodes, casts=casts)


def source_row(model: ModelFile) -> schema.ModelRow:
    return model_row(model.graph, str(model.path), model.size)


def assemble(
    source: ModelFile,
    graph: gs.Graph,
    stages: list[schema.Stage],
    context: Context,
    output: schema.ModelRow | None,
) -> Report:
    """Return the report of a run that turned `source` into `graph`."""
    original, reference, ranges = source.graph, context.reference, context.get(Ranges)
    lowered, planned = context.get(Lowered), context.planned
    passed, verdict = verdict_of_stages(stages)
    errors = [check.error for check in schema.last_checks(stages) if check.error is not None]
    warnings = []
    if names := listed(optional_inputs(original), 3):
        warnings.append(f"Inputs with defaults that the data does not feed are constants: {names}.")
    found = [
        finding.message if finding.node is None else f"{finding.node!r}: {finding.message}"
        for stage in stages
        for finding in stage.findings
        if finding.severity == "warning"
    ]
    return Report(
        passed=passed,
        verdict=verdict,
        error=max(errors, default=None),
        precision=context.options.precision,
        low_precision_share=low_precision_share_of(graph, ranges),
        warnings=list(dict.fromkeys([*warnings, *reference.warnings, *found])),
        input=source_row(source),
        output=output,
        data=data_row(reference),
        reference_differences=reference.differences,
        conversion=lowered.conversion if lowered else None,
        dla=context.get(Dla) or (planned.dla if planned else None),
        quantization=context.get(Quantization),
        fit=context.get(schema.Fit),
        stages=stages,
        casts=_cast_rows(original, graph, context),
        guards=[
            schema.GuardRow.model_validate(guard, from_attributes=True)
            for guard in context.guards.items
        ],
        flag_output=context.guards.flag_output,
        plan=planned.plan if planned else None,
        autocast_exclusions=_autocast_exclusions(original, context),
        ranges=_range_rows(original, ranges) if ranges else {},
        options={name: _plain(getattr(context.options, name)) for name in declarations(Options)},
        versions=tool_versions(context.evaluator.backends.versions),
    )


def data_row(reference: Reference) -> schema.DataRow:
    samples = reference.samples
    return schema.DataRow(
        description=samples.description,
        samples=len(samples),
        random=samples.is_random,
        also=reference.other_data,
    )


def tool_versions(others: Mapping[str, str]) -> dict[str, str]:
    return {"castguard": metadata.version("castguard"), "onnx": onnx.__version__, **others}


def low_precision_share_of(graph: gs.Graph, ranges: Ranges | None) -> float | None:
    """Return the share of the compute-heavy ops' FLOPs that has low-precision operands."""
    if ranges is None or not (total := sum(ranges.flops.values())):
        return None
    heavy = (node for node in walk.all_nodes(graph) if node.name in ranges.flops)
    lowered = {node.name for node in heavy if fused_operands(node)[0].dtype in dtypes.LOW_PRECISION}
    return sum(ranges.flops[name] for name in lowered) / total


def _cast_rows(original: gs.Graph, graph: gs.Graph, context: Context) -> list[schema.CastRow]:
    own = {node.name for node in cast_nodes(original)}
    unguarded = context.guards.stripped(graph) if context.guards.items else graph
    final = scan_casts(unguarded, context.get(Ranges))
    remaining = {scan.node.name for scan in final}
    actions = {
        **dict.fromkeys(own - remaining, "removed"),
        **dict.fromkeys((guard.cast for guard in context.guards.items), "clipped"),
        **dict.fromkeys(context.own_casts.widened, "widened"),
        **dict.fromkeys(context.reference.trusted_casts, "trusted"),
    }
    added = [scan for scan in final if scan.node.name not in own]
    return [
        cast_row(scan, scan.node.name not in own, actions.get(scan.node.name, "none"))
        for scan in (*(s for s in context.own_casts.scans if s.node.name in own), *added)
    ]


def cast_row(scan: CastScan, added: bool, action: Any) -> schema.CastRow:
    stats = scan.stats
    low, high = outward(stats.minimum, stats.maximum) if stats and stats.count else scan.bounds
    return schema.CastRow(
        node=scan.node.name,
        op=scan.node.op,
        source=dtypes.name_of(scan.source),
        target=dtypes.name_of(scan.target),
        added=added,
        risk=scan.risk,
        possible=list(scan.possible),
        seen=list(scan.seen),
        evidence=scan.evidence,
        minimum=_finite(low),
        maximum=_finite(high),
        threshold=scan.threshold,
        action=action,
    )


def _range_rows(original: gs.Graph, ranges: Ranges) -> dict[str, schema.RangeRow]:
    bounds = Bounds(original)
    return {
        tensor.name: _range_row(stats, bounds.of(tensor))
        for tensor in walk.all_tensors(original)
        if (stats := ranges.tensors.get(tensor.name)) is not None
    }


def _range_row(stats: Stats, proved: Interval) -> schema.RangeRow:
    low, high = outward(stats.minimum, stats.maximum)
    return schema.RangeRow(
        count=stats.count,
        minimum=_finite(low),
        maximum=_finite(high),
        smallest_nonzero=_finite(outward(stats.smallest_nonzero, math.inf)[0]),
        spread=rounded(stats.spread),
        nans=stats.nans,
        infs=stats.infs,
        exponents=stats.histogram(),
        proved=proved if math.isfinite(proved.magnitude) else None,
    )


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _autocast_exclusions(original: gs.Graph, context: Context) -> list[str]:
    """Return patterns for the nodes that plain AutoCast has to keep in FP32.

    It neither rescales nor saturates masks, so those nodes are among them.
    """
    if context.planned is None:
        return []
    plan, scales = context.planned.plan, context.get(Scales) or Scales()
    kept = (plan.nodes.keys() - plan.low_precision_nodes) | scales.nodes | set(plan.wide_sums)
    masks = set(plan.masks)
    return [
        f"^{re.escape(node.name)}$"
        for node in original.nodes
        if node.name in kept or any(tensor.name in masks for tensor in node.inputs)
    ]


def _plain(value: Any) -> Any:
    """Return an option's value for JSON. Data given as arrays is only mentioned."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping) and all(isinstance(item, str | tuple) for item in value.values()):
        return {name: _plain(item) for name, item in value.items()}
    return repr(value) if dataclasses.is_dataclass(value) else f"<{type(value).__name__}>"


def conclude(report: Report, refusals: Sequence[str], context: Context) -> None:
    """Complete the report's verdict. `refusals` are other reasons why the model cannot ship."""
    checks, ranges, reference = final_checks(report), context.get(Ranges), context.reference
    if reference.refusals or (report.passed and refusals):
        report.passed, report.verdict = False, "; ".join(reference.refusals or refusals)
    elif report.passed:
        report.unseen = _held_out_text(report, reference.new_validation_samples)
        if why := _why_nothing_was_gained(report, list(ranges.flops if ranges else ())):
            _deny_gain(report, why, _to_gain(report))
    elif checks:
        report.next_step = _to_pass(report, checks)


def deny_false_gains(report: Report) -> None:
    """Say that nothing was gained by a quantization that did not happen, or by a slower engine."""
    done, speed = report.quantization, report.speed
    if not (report.passed and report.gained and report.conversion):
        return
    if done and done.format != report.precision and not done.quantized_share:
        step = "Leave --quantize out. The report gives each layer's reason."
        _deny_gain(report, f"no MatMul, Gemm or Conv is in {done.format.upper()}", step)
    elif speed:
        gain, how = statistics.fmean(speed.estimated_gain), "estimated"
        if speed.latency_ms and speed.fp32_latency_ms:
            gain, how = speed.fp32_latency_ms / speed.latency_ms, "measured"
        if round(gain, 1) < 1:
            step = "Build the FP32 model, or give --optShapes for larger inputs."
            _deny_gain(report, f"it is {how} to be slower than in FP32", step)


def _deny_gain(report: Report, why: str, next_step: str | None) -> None:
    report.gained, report.next_step = False, next_step
    report.verdict = f"Nothing was gained: {why}. {report.verdict}"


def _sets(checks: Sequence[Check]) -> list[schema.SetRow]:
    return [row for check in checks for row in check.sets]


def _held_out_text(report: Report, count: int) -> str | None:
    """Return what the samples that no search has seen say. `count` are for validation."""
    options = report.options
    has_budget = options["max_error"] is not None or options["criteria"] or options["task"]
    # Under a metric alone, a sample has no limit that it could miss.
    if report.data.random or report.plan is None or (options["metric"] and not has_budget):
        return None
    if (done := report.quantization) and done.held_out:
        return f"with each sample run on scales from others, {done.held_out}"
    # Quantization's scales, and a plan from elsewhere, may rest on any calibration sample.
    if report.fit is not None and not report.plan.quantize:
        count += report.fit.unseen
    passed = f"{counted(count, 'sample')} that no search has seen passed"
    if count < _FEWEST_HELD_OUT:
        return f"{passed}: too few to tell how other data will do. Add some with --validation"
    rate = 1 - (1 - _CONFIDENCE) ** (1 / count)
    return f"{passed}, which rules out a miss rate above {rate:.0%} on such data (95% confidence)"


def _why_nothing_was_gained(report: Report, heavy_nodes: Sequence[str]) -> str | None:
    plan, share = report.plan, report.low_precision_share
    if plan is None or report.conversion is None:
        return None
    if plan.low_precision_nodes if share is None else share >= _LEAST_GAIN:
        return None
    decisions = [plan.nodes[name] for name in heavy_nodes if name in plan.nodes]
    reasons = Counter(d.reason for d in decisions or plan.nodes.values() if d.type == "fp32")
    if not reasons:
        return "the model has no float arithmetic"
    reason = reasons.most_common(1)[0][0]
    if reason in (Reason.ALREADY_QUANTIZED, Reason.SCALE_BEYOND_FP16):
        return None
    if report.fit is not None and report.fit.first_miss:
        return f"{plan.precision.upper()} misses the budget at {report.fit.first_miss}"
    return f"its work stays in FP32 ({explained(reason)})"


def _to_gain(report: Report) -> str | None:
    if report.fit is None or not report.fit.first_miss:
        return None
    return (
        "If that error is harmless, say what matters with --task, --max-error, --metric or "
        "--ignore-output. --min-share makes this result a failure."
    )


def _to_pass(report: Report, checks: Sequence[Check]) -> str | None:
    failed = [check for check in checks if check.is_failure]
    if any(check.status != "ran" for check in failed):
        is_of_rtx = [check.backend for check in failed] == ["tensorrt-rtx"]
        step = "If you ship on TensorRT itself, which builds more, give --backend simulate."
        return step if is_of_rtx else None
    if all(row.passed or row.unit == VALIDATION_UNIT for row in _sets(failed)):
        report.verdict += ". Only the validation data misses"
        return "Move samples like that one into --calib, so that the plan is fitted to them."
    return (
        "The report shows where the error starts. Allow more with --max-error, or leave out "
        "the options that force nodes or ends into low precision."
    )
