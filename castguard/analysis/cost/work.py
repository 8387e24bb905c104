"""What one kernel does in one inference."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import onnx_graphsurgeon as gs

from castguard.analysis.ranges import Ranges
from castguard.graph import ops, walk
from castguard.graph.products import is_folded_copy, stored_as, stored_bits
from castguard.graph.weights import weight_of

_MOST_NEIGHBOURS = 16
# A bias, a scale or a guard on the way keeps the size too.
_SAME_SIZE = (
    ops.CASTS
    | ops.QUANTIZING
    | ops.REARRANGING
    | {"Clip", "Add", "Sub", "Mul", "Min", "Where", "Pad"}
)


@dataclass
class Work:
    nodes: list[gs.Node]
    # Bytes: its inputs and outputs, and apart from those the constants that it reads.
    moved: float = 0.0
    weights: float = 0.0
    # Its heavy ops, their FLOPs, and the type of their operands.
    heavy: list[gs.Node] = field(default_factory=list)
    flops: float = 0.0
    type: str = ""


class Sizes:
    """The elements and FLOPs of one inference, for a graph that may be retyped since `observed`."""

    def __init__(self, observed: Sequence[Ranges], inferences: float) -> None:
        """Each of `observed` has totals over `inferences`. The first that knows a name is used."""
        self._observed, self.inferences = observed, inferences

    def flops(self, nodes: Iterable[gs.Node]) -> float:
        counts = (
            next((r.flops[n.name] for r in self._observed if n.name in r.flops), 0) for n in nodes
        )
        return sum(counts) / self.inferences

    def terms(self, product: gs.Node) -> float:
        """Return the number of terms in each of a product's sums."""
        return round(self.flops([product]) / 2 / (self.elements(product.outputs[0]) or 1), 6)

    def runs(self, body: gs.Graph) -> float:
        """Return how often a branch, or a Loop's body, runs in one inference."""
        counts = (
            max((r.runs[node.name] for node in body.nodes), default=0) / max(r.feeds, 1)
            for r in self._observed
        )
        return next(filter(None, counts), 0.0)

    def elements(self, tensor: gs.Tensor) -> float:
        if isinstance(tensor, gs.Constant):
            return weight_of(tensor).size
        return self.total(tensor) / self.inferences

    def total(self, tensor: gs.Tensor) -> int:
        """Return the elements over all inferences. A new tensor has its neighbours' size."""
        pending, seen = [tensor], {tensor}
        for each in itertools.islice(pending, _MOST_NEIGHBOURS):
            for ranges in self._observed:
                if each.name in ranges.elements:
                    return ranges.elements[each.name]
            before = [n.inputs[0] for n in each.inputs if walk.op_of(n) in _SAME_SIZE]
            readers = itertools.islice(each.outputs, _MOST_NEIGHBOURS)
            after = [n.outputs[0] for n in readers if walk.op_of(n) in _SAME_SIZE]
            pending += [t for t in (*before, *after) if t not in seen and t.inputs]
            seen.update(before, after)
        return 0


def weights_read(nodes: Iterable[gs.Node], sizes: Sizes) -> float:
    """Return the bytes of weights that these nodes read. Of a table, only the picked rows count."""
    total = 0.0
    for node in itertools.filterfalse(is_folded_copy, nodes):
        for index, tensor in enumerate(node.inputs):
            if isinstance(stored := stored_as(tensor), gs.Constant):
                weight, is_table = weight_of(stored), node.op == "Gather" and index == 0
                count = sizes.elements(node.outputs[0]) if is_table else weight.size
                total += count * stored_bits(tensor) / 8
    return total


def engine_weight_bytes(graph: gs.Graph) -> int:
    """Predict the bytes of an engine's weights. One with a Q/DQ pair is stored quantized."""
    widest: dict[gs.Tensor, int] = {}
    for node in walk.all_nodes(graph):
        for tensor in node.inputs[1:] if is_folded_copy(node) else node.inputs:
            if isinstance(stored := stored_as(tensor), gs.Constant):
                widest[stored] = max(widest.get(stored, 0), stored_bits(tensor))
    return sum(
        math.ceil(weight_of(each).size * widest.get(each, stored_bits(each)) / 8)
        for each in walk.all_constants(graph)
    )
