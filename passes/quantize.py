"""Write a plan with INT8 or FP8 Q/DQ pairs into the graph, and say what it quantizes."""

from collections.abc import Iterator

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.findings import Finding
from castguard.base.formats.plan import Plan
from castguard.base.formats.target import Quantization, QuantizedLayer
from castguard.base.options import Options
from castguard.base.schemes import Reason, Rung
from castguard.base.text import counted, listed
from castguard.graph import ops, walk
from castguard.pipeline.base import Context, Planned, warning
from castguard.pipeline.lowering import LoweringPass
from castguard.runtime.simulate.simulator import Simulator
from castguard.verify.criteria import TopK
from castguard.verify.meters import Tolerances


class Quantize(LoweringPass):
    """Takes the place of `autocast`, since an FP16 graph on the way would be checked in vain."""

    name = "quantize"
    provides = (*LoweringPass.provides, Quantization)
    needed_by = "--quantize"

    def applies_to(self, options: Options) -> bool:
        return options.quantize is not None

    def run(self, graph: gs.Graph, context: Context) -> Iterator[Finding]:
        planned, options = context.need(Planned), context.options
        yield from super().run(graph, context)
        result = planned.quantization or Quantization(
            format=str(planned.plan.quantize),
            quantizer=f"the plan {options.plan}",
            calibration="its stored scales",
        )
        context.give(result)
        if result.format != options.precision:
            _describe(result, graph, planned.plan, context)
        taken_out = sum(each.reason == Reason.TAKEN_OUT for each in result.layers)
        done = counted(sum(each.quantized for each in result.layers), "layer")
        yield Finding(f"Quantized {done}, and took {taken_out:,} out for the budget.")
        if result.quantized_share and planned.quantization:
            yield from map(warning, _doubts(result, context))


def _describe(result: Quantization, graph: gs.Graph, plan: Plan, context: Context) -> None:
    """Add each compute-heavy op of the quantized graph to `result`, and the top-1 agreement."""
    flops, total = context.ranges(graph).flops, context.ranges(graph).flops.total()
    for node in walk.all_nodes(graph):
        if walk.op_of(node) in ops.HEAVY and (decision := plan.nodes.get(node.name)):
            share, has_pairs = flops[node.name] / (total or 1), decision.rung == Rung.QUANTIZED
            row = QuantizedLayer(node=node.name, op=node.op, quantized=has_pairs, flops_share=share)
            if decision.rung == Rung.FP32:
                row.reason, row.evidence = "FP32 in the plan", decision.reason
            elif not has_pairs:
                row.reason, row.evidence = decision.reason, decision.evidence
            result.layers.append(row)
    result.pairs = sum(node.op == "DequantizeLinear" for node in graph.nodes)
    result.quantized_share = sum(flops[name] for name in plan.quantized) / total if total else None
    # Only validation data set no scale. It comes after the calibration data.
    sets = [eval_set for eval_set in context.reference.eval_sets if not eval_set.state]
    expected, outputs = sets[-1].expected.get(0), context.evaluator.original.outputs
    floats = [t.name for t in outputs if t.dtype in dtypes.FLOATS and len(t.shape or ()) == 2]
    if sets[1:] and (scores := [name for name in floats if np.shape(expected[name])[-1] > 1]):
        others = [t.name for t in outputs if t.name not in scores]
        options = Options(criteria=[TopK(1)], ignore_output=others)
        comparator = context.evaluator.new_comparator(options, Tolerances(1), sets)
        result.top1_data = counted(len(sets[-1].indices), sets[-1].unit)
        (found,) = context.evaluator.simulate(graph, sets[-1:], comparator, Simulator())
        for verdict in found.verdicts:
            result.top1_agreement = {o.name: max(o.measured, default=0) for o in verdict.outputs}


def _doubts(result: Quantization, context: Context) -> Iterator[str]:
    reference = context.reference
    if names := result.not_in_cache:
        lacked = f"{counted(len(names), 'tensor')}, whose scales are from the data"
        yield f"The calibration cache lacks {lacked}: {listed(names, 3)}."
    if reference.samples.is_random:
        yield "The scales were calibrated on random inputs, so they will not suit real ones."
    elif result.held_out is None and not reference.new_validation_samples:
        yield "The data is too little to tell: its one sample set the scales. Give more to --calib."
    elif result.too_few and context.options.validation is None:
        yield (
            f"The data is too little to tell this closely: it has {result.too_few[0]}. "
            "Give more to --calib or --validation."
        )
