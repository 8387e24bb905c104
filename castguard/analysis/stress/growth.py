"""From runs at two sizes to any size: the power with which each tensor grows."""

import math

import onnx_graphsurgeon as gs

from castguard.analysis.stress.gauge import NODE_WORK, Reading
from castguard.base import dtypes
from castguard.graph import ops, walk
from castguard.graph.attention import find_attentions
from castguard.graph.control_flow import loop_of

_SINGULAR = ("Log", "Reciprocal", "Pow", "Sqrt", "Sign", "LpNormalization", "ReduceLogSum")


def power_between(before: float, after: float, factor: float) -> float:
    """The power of `factor` that takes one magnitude to the other, to the nearest half."""
    ratio = after / before if before else 0.0
    return (
        max(round(2 * math.log(ratio, factor)) / 2, 0)
        if 0 < ratio < math.inf and factor > 1
        else 0.0
    )


def powers_of_length(graph: gs.Graph, short: Reading, doubled: Reading) -> dict[str, float]:
    """The tensors that grow with the length.

    Growth starts at a size or at a sum of more terms. Anywhere else a larger value is chance,
    which extrapolation would magnify.
    """
    powers: dict[str, float] = {}
    nodes = walk.all_nodes(graph)
    # What a loop carries may be a sum over its iterations.
    looped = {n for node in nodes if (loop := loop_of(node)) for n in walk.all_nodes(loop.body)}
    means = {attention.weighted_sum for attention in find_attentions(nodes)}
    for node in nodes:
        op, fed = walk.op_of(node), node.inputs
        if walk.bodies(node):
            fed = [tensor for body in walk.bodies(node) for tensor in body.outputs]
        elif node.outputs[0].dtype in dtypes.FLOATS and op not in ops.CASTS:
            # A shape or an index does not make values larger.
            fed = [tensor for tensor in fed if tensor.dtype in dtypes.FLOATS]
        is_sum = op in ops.SUMMING or (ops.is_bilinear(node) and node not in means)
        has_more_terms = is_sum and doubled.terms.get(node.name, 0) > short.terms.get(node.name, 0)
        follows = op in ops.SHAPE_READERS or any(t.name in powers for t in fed)
        for name in (tensor.name for tensor in node.outputs):
            power = power_between(short.magnitude(name), doubled.magnitude(name), 2)
            if (has_more_terms or follows or node in looped) and power:
                powers[name] = power
    return powers


def work_at(short: Reading, doubled: Reading, factor: float) -> float:
    """The work at `factor` times the short length. Each node's grows with a power of its own."""
    work = 0.0
    for name, after in doubled.work_by_node.items():
        before = short.work_by_node[name] or after
        work += NODE_WORK + before * factor ** power_between(before, after, 2)
    return work


def magnified(graph: gs.Graph, faint: set[str]) -> set[str]:
    """Those of the `faint` tensors that reach a logarithm, a divisor or a norm through the rest."""

    def magnifies(node: gs.Node, tensor: gs.Tensor) -> bool:
        op = walk.op_of(node)
        if op == "Div":
            return tensor is node.inputs[1]
        is_norm = ops.traits_of(node).normalization and op != "BatchNormalization"
        return bool(op in _SINGULAR or is_norm)

    found: set[str] = set()
    for node in reversed(walk.all_nodes(graph)):
        passes_on = any(tensor.name in found for tensor in node.outputs)
        found.update(
            t.name for t in node.inputs if t.name in faint and (passes_on or magnifies(node, t))
        )
    return found
