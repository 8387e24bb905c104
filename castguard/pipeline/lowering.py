"""Write the plan into the graph, and guard the boundaries that this makes."""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

import onnx_graphsurgeon as gs

from castguard.analysis.ranges import Ranges
from castguard.base import dtypes
from castguard.base.errors import ConversionError, GraphError
from castguard.base.findings import Finding
from castguard.base.formats.plan import Plan
from castguard.base.formats.report import Conversion
from castguard.base.text import counted, number
from castguard.graph import edit, walk
from castguard.graph.schemas import slots_of
from castguard.pipeline.base import Context, Lowered, Pass, Planned, warning
from castguard.transforms import modelopt
from castguard.transforms.guards import Guards
from castguard.transforms.lowering import LoweredGraph, Lowering


class LoweringPass(Pass):
    """Lowers the graph as planned. The passes `autocast` and `quantize` share this."""

    requires = (Planned,)
    provides: ClassVar[tuple[type, ...]] = (Lowered, Guards)
    preserves = (Ranges,)

    def run(self, graph: gs.Graph, context: Context) -> Iterator[Finding]:
        planned, ranges = context.need(Planned), context.stressed_ranges(graph)
        plan, lowering = planned.plan, replace(planned.lowering, ranges=ranges)
        yield from _changed_weights(lowering.fp32.graph, plan, ranges)
        lowered, conversion = _lower(lowering, plan, context)
        edit.replace_contents(graph, lowered.graph)
        context.give(Lowered(planned, conversion))
        context.give(lowered.guards)
        for mask in lowered.saturated_masks:
            floor = number(plan.mask_floor)
            yield Finding(f"The mask {mask!r} saturates at {floor} on its way to a Softmax.")
        own = {scan.node.name for scan in context.own_casts.scans}
        clipped = {guard.cast for guard in lowered.guards.items}
        for scan in lowered.risky_casts:
            if scan.node.name not in own and scan.threshold:
                clip = f"a Clip to [{', '.join(map(number, scan.threshold))}]"
                verb = "Added" if scan.node.name in clipped else "Suggested"
                yield Finding(f"{verb} {clip} for this new Cast.", scan.node.name)


def _lower(lowering: Lowering, plan: Plan, context: Context) -> tuple[LoweredGraph, Conversion]:
    asked = context.options.converter
    reason = modelopt.objection(lowering.fp32.graph, asked, plan.quantize, plan.low_precision_nodes)
    if reason is None:
        context.progress("running ModelOpt AutoCast")
        used = Conversion(converter="autocast", reason=f"ModelOpt {modelopt.installed_version()}")
        try:
            return lowering.apply(plan, modelopt.lower), used
        except (ConversionError, GraphError) as error:
            reason = f"ModelOpt AutoCast failed: {error}"
    if asked == "autocast":
        raise ConversionError(f"{reason}. Try --converter builtin")
    return lowering.apply(plan), Conversion(converter="builtin", reason=reason)


def _changed_weights(graph: gs.Graph, plan: Plan, ranges: Ranges) -> Iterator[Finding]:
    """Report each constant that loses more than its last bits."""
    lowered, masks = plan.low_precision_nodes, set(plan.masks)
    constants = {
        tensor: None
        for node in walk.all_nodes(graph)
        if node.name in lowered
        for tensor in slots_of(node, plan.dtype, graph.opset).tensors(node)
        if isinstance(tensor, gs.Constant) and tensor.name not in masks
    }
    vanishing = dtypes.smallest_normal(plan.dtype) * dtypes.epsilon(plan.dtype) / 2
    for constant in constants:
        if (stats := ranges.of(constant)) is None:
            continue
        if stats.magnitude > dtypes.limits(plan.dtype)[1]:
            reach = f"reaches {number(stats.magnitude)}, beyond {plan.precision}"
            yield warning(f"The constant {constant.name!r} {reach}.")
        if lost := sum(n for exponent, n in stats.histogram().items() if 2.0**exponent < vanishing):
            values = counted(stats.count, "value")
            yield Finding(f"{lost:,} of {values} in {constant.name!r} round to zero.")
