"""Add INT8 or FP8 Q/DQ pairs to the plan and to the FP16 graph, as far as the budget allows."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx_graphsurgeon as gs

from castguard.analysis.ranges import Ranges
from castguard.base import dtypes
from castguard.base.errors import InputError
from castguard.base.findings import Finding
from castguard.base.formats.plan import Plan
from castguard.base.formats.target import Quantization, QuantizedLayer
from castguard.base.options import Options
from castguard.base.schemes import QUANTIZATION_SCHEMES, Reason, Rung
from castguard.base.text import counted
from castguard.graph import ops, walk
from castguard.pipeline.base import Pass, warning
from castguard.pipeline.context import Context, Lowered
from castguard.planning import quantization
from castguard.planning.overrides import Overrides, chosen_nodes
from castguard.planning.planner import Planner, Promotion
from castguard.planning.search.driver import SearchDriver
from castguard.targets.dla.building import DEVICES
from castguard.transforms.qdq import insert_pairs
from castguard.verify.criteria import TopK


@dataclass(frozen=True)
class Quantize(Pass):
    """Takes the lowered plan one rung down, where a calibrator or a replayed plan has scales."""

    name = "quantize"
    requires = (Lowered,)
    provides = (Lowered, Quantization)
    preserves = (Ranges,)

    def applies_to(self, options: Options) -> bool:
        return options.quantize is not None

    def demanded_by(self, options: Options) -> str | None:
        return "--quantize" if options.quantize else None

    def run(self, graph: gs.Graph, context: Context) -> Iterator[Finding]:
        options, lowered = context.options, context.need(Lowered)
        scheme, plan = str(options.quantize), lowered.planned.plan
        if graph.opset < (opset := QUANTIZATION_SCHEMES[scheme].opset):
            cause = f"--quantize works on an FP16 graph of opset {opset} or later"
            raise InputError(cause, "Put `prepare` before `quantize` in --passes.")
        planner = Planner(lowered.planned.lowering, plan, Overrides())
        patterns = options.no_quantize, options.no_quantize_op
        excluded = chosen_nodes(walk.all_nodes(graph), "--no-quantize", *patterns)
        planner.promote(
            Promotion(node, Reason.NO_QUANTIZE, excluded[node.name], Rung.LOW_PRECISION)
            for node in planner.nodes
            if node.name in excluded
        )
        result = Quantization(
            format=scheme,
            quantizer=f"the plan {options.plan}",
            calibration="its stored scales",
            pairs=0,
            quantized_share=None,
            layers=[],
        )
        if plan.quantize == scheme:
            planner.quantizable = plan.quantized
        else:
            yield from _calibrate(planner, graph, result, context)
        plan = quantization.finished_plan(planner).model_copy(update={"quantize": scheme})
        insert_pairs(graph, plan.quantized)
        context.give(replace(lowered, planned=replace(lowered.planned, plan=plan)))
        _describe(result, graph, plan, context)
        context.give(result)
        taken_out = sum(decision.reason == Reason.TAKEN_OUT for decision in plan.nodes.values())
        done = f"Quantized the inputs of {counted(len(plan.quantized), 'node')}"
        yield Finding(f"{done}, and took {taken_out:,} out for the budget.")
        if doubt := _doubt(result, context):
            yield warning(doubt)


def _calibrate(
    planner: Planner, graph: gs.Graph, result: Quantization, context: Context
) -> Iterator[Finding]:
    """Find scales and search for the layers to quantize. `result` is told how."""
    options, samples = context.options, context.reference.samples
    name = QUANTIZATION_SCHEMES[result.format].calibrator
    context.progress(f"calibrating with {name}")
    calibrate, for_dla = quantization.CALIBRATORS[name], options.target in DEVICES
    found = calibrate(context.fp32(graph), samples, result.format, for_dla)
    quantization.propose(planner, graph, found, result.format)
    driver = SearchDriver(planner, context.evaluator)
    result.full_error = quantization.take_out_for_the_budget(driver)
    result.trials = driver.trials if driver.trials > 1 else 0
    result.quantizer = found.quantizer
    result.calibration = f"{found.method} on {counted(len(samples), 'sample')}"
    if driver.effort.ran_out_of_time:
        step = "More --search-time may quantize more."
        yield warning(f"The search for harmful layers ran out of time. {step}")


def _describe(result: Quantization, graph: gs.Graph, plan: Plan, context: Context) -> None:
    """Add each compute-heavy op of the quantized graph to `result`, and the top-1 agreement."""
    flops, total = context.ranges(graph).flops, context.ranges(graph).flops.total()
    for node in walk.all_nodes(graph):
        if walk.op_of(node) in ops.HEAVY and (decision := plan.nodes.get(node.name)):
            reason, evidence = decision.reason, decision.evidence
            if decision.rung == Rung.FP32:
                reason, evidence = "FP32 in the plan", reason
            is_quantized = decision.rung == Rung.QUANTIZED
            layer = QuantizedLayer(
                node=node.name,
                op=node.op,
                quantized=is_quantized,
                flops_share=flops[node.name] / (total or 1),
                reason="" if is_quantized else reason,
                evidence="" if is_quantized else evidence,
            )
            result.layers.append(layer)
    result.pairs = sum(node.op == "QuantizeLinear" for node in graph.nodes)
    result.quantized_share = sum(flops[name] for name in plan.quantized) / total if total else None
    # Validation data, if there is any, comes after the calibration data.
    sets = [eval_set for eval_set in context.reference.eval_sets if not eval_set.state]
    result.top1_data = counted(len(sets[-1].indices), sets[-1].unit)
    expected = sets[-1].expected.get(0)
    outputs = context.evaluator.original.outputs
    floats = [t.name for t in outputs if t.dtype in dtypes.FLOATS and len(t.shape or ()) == 2]
    if scores := [name for name in floats if np.shape(expected[name])[-1] > 1]:
        others = [t.name for t in outputs if t.name not in scores]
        options = Options(criteria=[TopK(1)], ignore_output=others)
        comparator = context.evaluator.new_comparator(options, 1.0, sets)
        for verdict in context.evaluator.simulate(graph, sets[-1:], comparator)[0].verdicts:
            result.top1_agreement = {o.name: max(o.measured, default=0) for o in verdict.outputs}


def _doubt(result: Quantization, context: Context) -> str | None:
    if not result.quantized_share or result.full_error is None:
        return None
    if context.reference.samples.is_random:
        return "The scales were calibrated on random inputs, so they will not suit real ones."
    if context.options.validation is None:
        return (
            "The error was measured on the samples that set the scales. Other data may be "
            "clipped and miss the budget: check with --validation."
        )
    return None
