"""Find attention that is written in plain ops, which a compiler can fuse into one kernel."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.graph import ops, walk
from castguard.graph.products import stored_as

# From the Softmax to either product, an attention has at most this many nodes.
_REACH = 10


class Attention(NamedTuple):
    # Queries times keys.
    scores: gs.Node
    softmax: gs.Node
    # Probabilities times values.
    weighted_sum: gs.Node
    # The memory-bound nodes between the two products, including the Softmax.
    between: tuple[gs.Node, ...]

    @property
    def products(self) -> tuple[gs.Node, gs.Node]:
        return self.scores, self.weighted_sum

    @property
    def is_p_times_v(self) -> bool:
        """Whether the probabilities are the first operand of a MatMul."""
        is_first = walk.producer(self.weighted_sum.inputs[0]) in self.between
        return self.weighted_sum.op == "MatMul" and is_first


def find_attentions(nodes: Iterable[gs.Node]) -> list[Attention]:
    """Return an Attention for each Softmax that lies between two products of activations."""
    found = []
    for node in nodes:
        if walk.op_of(node) == "Softmax":
            before, after = (_path_to_product(node, s) for s in (walk.producers, walk.consumers))
            if before and after:
                between = (*before[-2:0:-1], *after[:-1])
                found.append(Attention(before[-1], node, after[-1], between))
    return found


def _path_to_product(start: gs.Node, step: Callable[[gs.Node], Iterable[gs.Node]]) -> list[gs.Node]:
    """Return the shortest path to such a product that passes no other heavy op, or []."""
    paths, seen = [[start]], {start}
    for path in paths:
        for node in step(path[-1]):
            if node in seen or node.outputs[0].dtype not in dtypes.PLANNED:
                continue
            seen.add(node)
            if walk.op_of(node) not in ops.HEAVY:
                if len(path) < _REACH:
                    paths.append([*path, node])
            elif walk.op_of(node) in ("MatMul", "Einsum") and not any(map(_is_weight, node.inputs)):
                return [*path, node]
    return []


def _is_weight(tensor: gs.Tensor) -> bool:
    return isinstance(stored_as(tensor), gs.Constant)
