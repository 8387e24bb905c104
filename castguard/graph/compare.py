"""Tell whether two graphs compute the same, and what differs between them."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base.formats.report import Changes
from castguard.graph import ops, walk
from castguard.graph.weights import weight_of


class Fingerprints:
    """Gives equal graphs equal fingerprints. Nothing is hashed, so there are no collisions."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}

    def of(self, graph: gs.Graph) -> Hashable:
        names = tuple(tensor.name for tensor in (*graph.inputs, *graph.outputs))
        return graph.opset, names, self._outputs(graph, {}, 0)

    def _number(self, *description: Hashable) -> int:
        return self._numbers.setdefault(description, len(self._numbers))

    def _outputs(self, graph: gs.Graph, known: dict[gs.Tensor, int], depth: int) -> tuple[int, ...]:
        def number(value: Any) -> int:
            if isinstance(value, gs.Graph):
                return self._number(self._outputs(value, known, depth + 1))
            if isinstance(value, gs.Constant):
                weight = weight_of(value)
                content = weight if weight.is_large else weight.read().tobytes()
                # Converters differ on the type of an empty operand, such as Resize's `roi`.
                return self._number(weight.dtype if weight.size else None, weight.shape, content)
            if isinstance(value, gs.Tensor):
                return known.get(value, -1)
            return self._number(repr(value))

        for index, tensor in enumerate(graph.inputs):
            known[tensor] = self._number("input", depth, index, str(tensor.dtype))
        for node in graph.nodes:
            op = walk.op_of(node)
            # A random op's seed comes from its name.
            identity = node.name if op in ops.RANDOM or op == "Dropout" else None
            attributes = tuple((name, number(node.attrs[name])) for name in sorted(node.attrs))
            made = self._number(op, identity, attributes, tuple(map(number, node.inputs)))
            for index, tensor in enumerate(node.outputs):
                known[tensor] = self._number(made, index, len(node.outputs))
        return tuple(map(number, graph.outputs))


def changes_between(before: gs.Graph, after: gs.Graph) -> Changes | None:
    """Count the added, removed and modified nodes, or return None. `before` must be canonical."""
    nodes = walk.all_nodes(after)
    old, new = ({node.name: node for node in each} for each in (walk.all_nodes(before), nodes))
    kept = old.keys() & new.keys()
    modified = sum(not _same_node(old[name], new[name]) for name in kept)
    changes = Changes(added=len(nodes) - len(kept), removed=len(old) - len(kept), modified=modified)
    is_same = changes == Changes() and before.opset == after.opset
    return None if is_same and _interface(before) == _interface(after) else changes


def _interface(graph: gs.Graph) -> Hashable:
    return tuple((t.name, str(t.dtype), str(t.shape)) for t in (*graph.inputs, *graph.outputs))


def _same_node(*pair: gs.Node) -> bool:
    old, new = ((n.domain or "", n.op, len(n.inputs), len(n.outputs), *n.attrs) for n in pair)
    parts = ((*node.inputs, *node.outputs, *node.attrs.values()) for node in pair)
    return old == new and all(map(_same, *parts))


def _same(old: Any, new: Any) -> bool:
    if type(old) is not type(new):
        return False
    if isinstance(old, gs.Variable):
        return old.name == new.name and old.dtype is new.dtype
    if isinstance(old, gs.Graph):
        return _interface(old) == _interface(new)
    if isinstance(old, gs.Constant):
        first, second = weight_of(old), weight_of(new)
        if first is second or (first.dtype, first.shape) != (second.dtype, second.shape):
            return first is second
        return np.array_equal(first.read(), second.read())
    return old is new or repr(old) == repr(new)
