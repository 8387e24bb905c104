"""Decide each node's precision. The graph does not change."""

from collections.abc import Collection, Generator, Iterator
from dataclasses import replace
from pathlib import Path

import onnx_graphsurgeon as gs

from castguard.analysis.coverage import Coverage, blank_tensors
from castguard.base import dtypes
from castguard.base.errors import InputError
from castguard.base.findings import Finding
from castguard.base.formats.plan import Plan
from castguard.base.formats.report import Fit
from castguard.base.formats.target import Quantization
from castguard.base.options import PlanOptions
from castguard.base.schemes import Reason
from castguard.base.text import counted, listed, peak_text
from castguard.data.calibration_cache import read_ranges
from castguard.graph import ops, walk
from castguard.graph.schemas import is_planned, unsupported_reason
from castguard.pipeline.base import Context, Pass, Planned, Scales, warning
from castguard.planning.dla_policy import placement_of, side_by_side, stranded
from castguard.planning.overrides import Overrides, resolve_overrides
from castguard.planning.planner import Planner, Promotion
from castguard.planning.quantize.choice import quantize_plan
from castguard.planning.rules.ranges import Rules
from castguard.planning.search.stress import StressRepair
from castguard.planning.tuner import Tuner
from castguard.targets.base import Target
from castguard.targets.tensorrt.target import TensorRTTarget
from castguard.transforms.fp32_graph import Fp32Graph, strip_precision
from castguard.transforms.lowering import Lowering
from castguard.transforms.masks import find_masks
from castguard.transforms.qdq import Storage, misfit, tied_groups


class PlanPrecision(Pass):
    name = "plan"
    provides = (Fit, Planned)
    only_reads = True

    def run(self, graph: gs.Graph, context: Context) -> Iterator[Finding]:
        ranges, options, limits = context.stressed_ranges(graph), context.options, context.limits
        fp32 = strip_precision(context.guards.stripped(graph), context.own_casts.widened)
        # Nothing documents that a DLA takes weights that are quantized already.
        storage: Storage = "paired" if context.target.is_dla else "narrow"
        lowering = Lowering(fp32, ranges, context.guard_policy, storage)
        blank_ones = blank_tensors(fp32.graph, ranges)
        unchecked = Coverage(fp32.graph, blank_ones, context.reference.exercise).unchecked()
        if (plan := context.replayed_plan) is not None:
            _check_replay(plan, fp32, context)
            context.give(planned := Planned(plan, lowering, unchecked), until_change=True)
            if options.quantize not in (None, plan.quantize):
                planner = Planner(lowering, plan.unquantized(), Overrides())
                planned.quantization = _quantize(planner, context)
                planned.plan = planner.plan()
            yield Finding(f"Replayed {options.plan}.")
            return
        masks = find_masks(fp32.graph, ranges, limits.dtype, limits.largest)
        overrides, scales = _overrides(graph, fp32, context), context.get(Scales) or Scales()
        blank = Plan(
            precision=options.precision,
            nodes={},
            scales=scales.exponents,
            masks=sorted(masks.tensors),
            mask_floor=masks.floor,
        )
        rules = Rules(fp32, ranges, masks, limits)

        def by_the_rules(target: Target, on_dla: Collection[str] = ()) -> Planner:
            tied = context.target.tied_nodes(fp32.graph)
            planner = Planner(lowering, blank, overrides, on_dla, tied)
            planner.promote(rules.promotions(planner.candidates, target))
            kept = (node for node in planner.nodes if node.name in unchecked)
            planner.promote(Promotion(n, Reason.NOT_CHECKED, unchecked[n.name]) for n in kept)
            if options.converter == "autocast":
                why = "AutoCast cannot lower nested graphs; builtin can"
                nested = (n for g, n in walk.scoped_nodes(fp32.graph) if g is not fp32.graph)
                planner.promote(Promotion(node, Reason.NOT_SUPPORTED, why) for node in nested)
            return planner

        if (dla := context.target.dla_settings(graph)) is None:
            planned = yield from _tune(planner := by_the_rules(context.target), unchecked, context)
            planned.plain = planner.plain()
        else:
            # FP32 might push these nodes off the DLA, so none is promoted to save a Cast.
            rows = placement_of(lowering, Planner(lowering, blank, overrides).plain(), dla).rows
            on_dla = {row.node for row in rows.values() if row.device != "GPU"}
            planner = by_the_rules(context.target, on_dla)
            planner.promote(stranded(planner, dla))
            # Without GPU fallback, a node that is promoted for the search's margin fails the run.
            planned = yield from _tune(planner, unchecked, context, needs_margin=dla.gpu_fallback)
            promoted = [floor for floor in planner.floors.values() if floor.reason == Reason.BUDGET]
            gpu = TensorRTTarget(replace(options, target="tensorrt", dla_core=0, gpu_fallback=None))
            for_gpu = by_the_rules(gpu).plan(promoted)
            planned.dla = side_by_side(lowering, planned.plan, for_gpu, dla)
        context.give(planned, until_change=True)


def _tune(
    planner: Planner, unchecked: dict[str, str], context: Context, needs_margin: bool = True
) -> Generator[Finding, None, Planned]:
    options, tuner = context.options, Tuner(planner, context.evaluator)
    searches = bool(options.search_time) and not options.plain
    if not options.plain:
        tuner.prepare()
        if searches and not options.quantize:
            tuner.tune(context.limits, needs_margin)
        if judge := context.stress_judge(planner.lowering.ranges):
            StressRepair(tuner.driver, judge).run()
    how = _quantize(planner, context) if options.quantize else None
    # Only a model that stays in FP16 has to meet FP16's budget.
    if searches and how and not planner.quantized:
        tuner.tune(context.limits, needs_margin)
    if (seconds := options.search_time) and tuner.driver.effort.ran_out_of_time:
        yield warning(f"The search used up its {seconds:g} s. More --search-time may do better.")
    context.give(tuner.driver.fit(tuner.first_miss))
    plan = planner.plan()
    if options.plain:
        pairs = planner.plain().with_pairs(plan.quantized)
        plan = pairs.model_copy(update={"quantize": plan.quantize})
    planned = Planned(plan, planner.lowering, unchecked, quantization=how)
    lowered = f"{len(plan.low_precision_nodes):,} of {counted(len(plan.nodes), 'float node')}"
    trials = counted(tuner.driver.trials, "trial")
    yield Finding(f"{lowered} go to {plan.precision}, after {trials}.")
    yield from map(warning, (*planner.warnings, *_plan_warnings(planned, context)))
    return planned


def _quantize(planner: Planner, context: Context) -> Quantization:
    ranges, cache = planner.lowering.ranges, {}
    if (path := context.options.calibration_cache) is not None:
        # A tensor that is rescaled no longer has the range that the cache knows.
        scaled = (context.get(Scales) or Scales()).nodes
        stale = {t.name for n in planner.nodes if n.name in scaled for t in n.outputs}
        cache = {name: top for name, top in read_ranges(Path(path)).items() if name not in stale}
    return quantize_plan(planner, context.evaluator, context.sizes(ranges), context.limits, cache)


def _overrides(graph: gs.Graph, fp32: Fp32Graph, context: Context) -> Overrides:
    overrides = resolve_overrides(graph, context.options)
    included = overrides.included
    for name in context.reference.trusted_casts & fp32.narrowing_casts:
        included[name] = f"--trust {name}"
    for group in tied_groups(walk.all_nodes(fp32.graph)):
        if option := next((included[node.name] for node in group if node.name in included), None):
            included.update({n.name: option for n in group if n.name not in overrides.excluded})
    return overrides


def _plan_warnings(planned: Planned, context: Context) -> Iterator[str]:
    plan, fp32, ranges = planned.plan, planned.lowering.fp32, planned.lowering.ranges
    lowered, unchecked = plan.low_precision_nodes, planned.unchecked
    quantized = {node.name for group in tied_groups(fp32.graph.nodes) for node in group}
    gains = (lowered | quantized) & ranges.flops.keys() if ranges.flops else lowered
    heavy = (name for name, decision in plan.nodes.items() if decision.op in ops.HEAVY)
    if kept := [name for name in heavy if name in unchecked and name not in lowered]:
        yield f"Kept in FP32, since {unchecked[kept[0]]}: {listed(kept, 3)}. More data would help."
    reasons = {plan.nodes[name].reason for name in ranges.flops.keys() & plan.nodes.keys()}
    missed = context.need(Fit).missed
    if (missed or Reason.BUDGET in reasons) and gains and context.options.validation is None:
        samples = counted(missed, "held-out sample")
        seen = f", and an earlier plan missed {samples}" if missed else ""
        yield (
            f"This model is sensitive to rounding{seen}. "
            "Other data may miss the budget: check with --validation."
        )
    for name, kind in plan.io_types.items():
        peak = stats.magnitude if (stats := ranges.tensors.get(name)) else 0
        if peak > dtypes.limits(dtypes.BY_NAME[kind])[1]:
            yield f"{name!r} reaches {peak_text(peak)}, beyond {kind}. Make it fp32 with --io-type."
    types = {name: dtypes.name_of(dtype) for name, dtype in fp32.interface.items()} | plan.io_types
    if stuck := [name for name in context.options.state if types[name] == "fp32"]:
        yield f"The state {listed(stuck, 3)} is FP32, since a node that reads or writes it is FP32."


def _check_replay(plan: Plan, fp32: Fp32Graph, context: Context) -> None:
    options = context.options
    for option in PlanOptions.declared.values():
        if getattr(options, option.name):
            cause = f"--plan already decides what {option.flag} would"
            raise InputError(cause, "Leave one out, or edit the plan.")
    if plan.precision != options.precision:
        cause = f"the plan is for {plan.precision}, not {options.precision}"
        raise InputError(cause, "Leave --precision out.")
    nodes = {node.name: node for node in walk.all_nodes(fp32.graph) if is_planned(node)}
    planned = {(name, decision.op) for name, decision in plan.nodes.items()}
    differing = {name for name, _ in planned ^ {(name, node.op) for name, node in nodes.items()}}
    if differing := differing | (plan.io_types.keys() - fp32.interface.keys()):
        names = listed(sorted(differing), 3)
        cause = f"the plan {options.plan} is for another model: they differ in {names}"
        raise InputError(cause, "Run without --plan to make a new one.")
    for name in sorted(plan.low_precision_nodes):
        if why := unsupported_reason(nodes[name], plan.dtype, fp32.graph.opset):
            raise InputError(f"the plan lowers {name!r}, but {why}", 'Set its type to "fp32".')
    for name, specs in plan.quantized.items():
        for index, spec in specs.items():
            if why := misfit(fp32.graph, nodes[name], index, spec):
                cause = f"the plan quantizes operand {index} of {name!r}, but {why}"
                raise InputError(cause, "Run without --plan to make a new one.")
