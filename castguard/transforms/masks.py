"""Attention masks: huge negative numbers whose only job is to become zeros in a Softmax.

Any large negative number does that job, so a mask is built in FP32, where 0 * -1e12 is 0, and
saturates where it meets the scores. The attention itself can then stay in low precision.
"""

from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from castguard.analysis.ranges import Ranges
from castguard.base import dtypes
from castguard.base.dtypes import FP32, DType
from castguard.base.formats.plan import Plan
from castguard.graph import ops, walk
from castguard.graph.edit import Editor
from castguard.graph.weights import weight_of

# The rest of the range is for the scores that are added to the mask.
_SHARE_OF_RANGE = 0.75
_MASK_ARITHMETIC = ("Mul", "Div", "Sub", "Neg")


@dataclass(frozen=True)
class Masks:
    tensors: frozenset[str]
    builders: frozenset[str]
    # The nodes from where a mask meets the scores to the Softmax.
    consumers: frozenset[str]
    floor: float


def find_masks(graph: gs.Graph, ranges: Ranges, precision: DType, limit: float) -> Masks:
    """Find the masks. `limit` is the largest magnitude of an ordinary low-precision tensor."""
    if not (possible_consumers := ending_in_softmax(graph)):
        return Masks(frozenset(), frozenset(), frozenset(), 0.0)
    # For each tensor that contains a mask: how many saturated masks can add up in it.
    depth = {t: 1 for t in graph.inputs if _is_huge(t, ranges, limit) or _is_idle(t, ranges)}
    scores: set[gs.Tensor] = set()
    builders, consumers = set(), set()
    for node in walk.all_nodes(graph):
        op = walk.op_of(node)
        if op in ops.HEAVY or not scores.isdisjoint(node.inputs):
            scores.update(t for t in node.outputs if t.dtype in dtypes.PLANNED)
        if op == "ConstantOfShape" and _is_huge(node.attrs.get("value"), ranges, limit):
            depth[node.outputs[0]] = 1
        operands = node.inputs if op in _MASK_ARITHMETIC else _passed_on(node)
        for tensor in operands:
            if isinstance(tensor, gs.Constant) and _is_huge(tensor, ranges, limit):
                depth[tensor] = 1
        if not (masks := [tensor for tensor in operands if tensor in depth]):
            continue
        if node.outputs[0] not in scores:
            if not _has_softmax(node):
                builders.add(node)
                depth.update(dict.fromkeys(node.outputs, 1))
        elif node in possible_consumers and set(masks) <= set(_passed_on(node)):
            consumers.add(node)
            if not _has_softmax(node):
                depths = [depth[tensor] for tensor in masks]
                depth |= dict.fromkeys(node.outputs, sum(depths) if op == "Add" else max(depths))
    tensors = {t for node in consumers for t in _passed_on(node) if t in depth}
    used = walk.reachable(consumers, lambda n: (p for p in walk.producers(n) if p in builders))
    deepest = max((depth[tensor] for tensor in tensors), default=1)
    floor = _SHARE_OF_RANGE * dtypes.limits(precision)[0] / deepest
    return Masks(
        frozenset(tensor.name for tensor in tensors),
        frozenset(node.name for node in used if node in builders),
        frozenset(node.name for node in consumers),
        float(np.array(floor, precision)),
    )


def _is_huge(tensor: gs.Tensor | None, ranges: Ranges, limit: float) -> bool:
    if tensor is None or tensor.dtype not in dtypes.PLANNED or not (stats := ranges.of(tensor)):
        return False
    is_scalar = isinstance(tensor, gs.Constant) and stats.count == 1
    return stats.magnitude > limit if is_scalar else stats.minimum < -limit <= -stats.maximum


def _is_idle(tensor: gs.Tensor, ranges: Ranges) -> bool:
    """Whether a float tensor was all zeros, as an additive mask is in data without padding."""
    stats = ranges.of(tensor) if tensor.dtype in dtypes.PLANNED else None
    return stats is not None and stats.count > 0 and not stats.magnitude


def _has_softmax(node: gs.Node) -> bool:
    return ops.traits_of(node).mask_input is not None


def _passed_on(node: gs.Node) -> list[gs.Tensor]:
    """Return the inputs in which a very negative value leaves the output very negative."""
    if (index := ops.traits_of(node).mask_input) is not None:
        return node.inputs[index : index + 1]
    op = walk.op_of(node)
    if op in ("Sub", "Trilu") or ops.is_float_cast(node):
        return node.inputs[:1]
    return list(node.inputs) if op == "Add" else [node.inputs[i] for i in ops.carried_inputs(node)]


def ending_in_softmax(graph: gs.Graph) -> set[gs.Node]:
    """Return the Softmax nodes, and the nodes whose results go nowhere else."""
    outputs = walk.all_outputs(graph)
    found: set[gs.Node] = set()

    def is_absorbed(tensor: gs.Tensor) -> bool:
        users = (n for n in tensor.outputs if walk.op_of(n) not in ops.SHAPE_READERS)
        return tensor not in outputs and all(n in found and tensor in _passed_on(n) for n in users)

    for node in reversed(walk.all_nodes(graph)):
        is_on_the_way = found and _passed_on(node) and all(map(is_absorbed, node.outputs))
        if is_on_the_way or _has_softmax(node):
            found.add(node)
    return found


def saturate_masks(graph: gs.Graph, plan: Plan) -> list[str]:
    """Clip each FP32 mask that a low-precision node reads. Return the names of those masks."""
    if not (names := set(plan.masks)):
        return []
    editor, lowered = Editor(graph), plan.low_precision_nodes
    floor, ceiling = plan.mask_floor, dtypes.limits(plan.dtype)[1]
    saturated: dict[gs.Tensor, gs.Tensor] = {}
    for node in (each for each in walk.all_nodes(graph) if each.name in lowered):
        for index, tensor in enumerate(list(node.inputs)):
            producer = walk.producer(tensor)
            if tensor.name not in names or (producer and producer.name in lowered):
                continue
            name = f"{tensor.name}_saturated"
            if tensor not in saturated and isinstance(tensor, gs.Constant):
                values = weight_of(tensor).read()
                saturated[tensor] = editor.constant(name, values.clip(floor, ceiling), FP32)
            elif tensor not in saturated:
                scope = producer or graph
                ends = [editor.constant(f"{name}_bound", end, FP32) for end in (floor, ceiling)]
                saturated[tensor] = editor.compute(scope, "Clip", [tensor, *ends], name, FP32)
            node.inputs[index] = saturated[tensor]
    editor.finish()
    return [mask.name for mask in saturated]
