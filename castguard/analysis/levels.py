"""Find the level that a tensor's values sit on, and how much they vary around it."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.dtypes import Array
from castguard.graph import edit, ops, walk
from castguard.graph.weights import weight_of

# A mean over fewer values is no level.
FEWEST_VALUES = 4
# How many nodes before a tensor a level may be added.
_REACH = 8


def without_last_layers(graph: gs.Graph, name: str, least: float = 0.0) -> gs.Graph | None:
    """Return a graph of what a tensor would be if the layers before it gave only their biases.

    That is its level, such as the position that a path starts from. There is none unless a part
    of the input, or a constant that reaches `least`, comes in after those layers.
    """
    learned = set[gs.Tensor]()
    for node in graph.nodes:
        if ops.has_heavy_op(node) or not learned.isdisjoint(node.inputs):
            learned.update(tensor for tensor in node.outputs if tensor.dtype in dtypes.FLOATS)
    # The inputs to zero, as a node's name and an index, and the other operands on the way.
    cuts, terms = dict[tuple[str, int], None](), list[gs.Tensor]()
    nodes = [t.inputs[0] for t in learned if t.name == name and _is_transparent(t.inputs[0])]
    for depth in range(_REACH):
        reads = [(n, i, t) for n in dict.fromkeys(nodes) for i, t in enumerate(n.inputs)]
        nodes = []
        for node, index, tensor in reads:
            if node.op in ops.PRODUCTS and index < 2:
                cuts[node.name, 0] = None
            elif tensor not in learned:
                terms += [tensor] if tensor.dtype in dtypes.FLOATS else []
            elif depth + 1 < _REACH and _is_transparent(tensor.inputs[0]):
                nodes.append(tensor.inputs[0])
            else:
                cuts[node.name, index] = None
    sizes = (weight_of(t).extent() if isinstance(t, gs.Constant) else (0, math.inf) for t in terms)
    if not any(max(-low, high) > least for low, high in sizes):
        return None
    graph = edit.clone(graph)
    editor, named = edit.Editor(graph), {node.name: node for node in graph.nodes}
    graph.outputs = [t for node in graph.nodes for t in node.outputs if t.name == name]
    for node, index in ((named[each], index) for each, index in cuts):
        tensor = node.inputs[index]
        zero = editor.constant("zero", 0, tensor.dtype)
        node.inputs[index] = editor.compute(graph, "Mul", [tensor, zero], "zeroed", tensor.dtype)
    editor.finish()
    return graph


def _is_transparent(node: gs.Node) -> bool:
    return walk.op_of(node) in ops.PRODUCTS or not (ops.has_heavy_op(node) or walk.bodies(node))


def variations(arrays: Iterable[Array]) -> Iterator[float]:
    """Yield how much each float array varies along each long axis, as a share of its size."""
    for values in (finite(each) for each in arrays if each.dtype in dtypes.FLOATS):
        for axis in (a for a, length in enumerate(values.shape) if length >= FEWEST_VALUES):
            if left := float(values.var(axis, float).mean()) if values.size else 0:
                yield math.sqrt(left / np.square(values, dtype=float).mean())


def finite(values: Array) -> Array:
    """Return the values with zeros in place of NaN and Inf."""
    return np.asarray(np.nan_to_num(values, posinf=0, neginf=0))
