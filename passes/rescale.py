"""Scale by powers of two what would overflow or underflow. FP32 results do not change."""

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_graphsurgeon as gs

from castguard.analysis.ranges import Ranges
from castguard.base.findings import Finding
from castguard.base.options import OLDEST_OPSET
from castguard.base.text import counted
from castguard.graph import edit, ops, walk
from castguard.pipeline.base import Pass, warning
from castguard.pipeline.context import Context, Scales
from castguard.transforms.guards import Guards
from castguard.transforms.masks import find_masks
from castguard.transforms.qdq import tied_groups
from castguard.transforms.rescale import Rescaler, Windows, choose_scales


@dataclass(frozen=True)
class Rescale(Pass):
    name = "rescale"
    provides = (Scales, Guards)
    preserves = (Ranges,)

    def run(self, graph: gs.Graph, context: Context) -> Iterator[Finding]:
        if graph.opset < OLDEST_OPSET:
            yield warning(f"Nothing is rescaled below opset {OLDEST_OPSET}; run `prepare` first.")
            return
        ranges, limits = context.stressed_ranges(graph), context.limits
        windows, state = Windows(ranges, limits), context.options.state
        if context.replayed_plan is not None:
            scales = context.replayed_plan.scales
        else:
            bare = context.guards.stripped(graph) if context.guards.items else graph
            masks = find_masks(bare, ranges, limits.dtype, limits.largest)
            fixed, every_stream = {*state, *state.values()}, not context.target.computes_fp32
            scales = choose_scales(bare, windows, masks.tensors, fixed, every_stream)
        # A Mul after a DQ would hide the quantized layer from TensorRT.
        quantized = {node.name for group in tied_groups(walk.all_nodes(graph)) for node in group}
        # A guard may no longer be needed afterwards.
        if is_guarded := bool(scales and context.guards.items):
            edit.replace_contents(graph, context.guards.stripped(graph))
        rescaler = Rescaler(graph, scales, windows, quantized)
        if multiplications := rescaler.run():
            context.target.adapt_constants(graph)
        if is_guarded:
            context.give(context.guard_policy.apply(graph, ranges)[0])
        earlier = context.get(Scales) or Scales()
        context.give(Scales(earlier.exponents | scales, earlier.nodes | set(rescaler.changed)))
        for node in walk.all_nodes(graph):
            if ops.is_bilinear(node) and (exponent := rescaler.changed.get(node.name)):
                yield Finding(f"Its result is scaled by 2^{exponent}.", node.name)
        if rescaler.changed:
            changed = counted(len(rescaler.changed), "node")
            added = counted(multiplications, "added Mul")
            yield Finding(f"Scaled values pass through {changed}, with {added}.")
