"""Tell whether two graphs compute the same thing in the same way, whatever their names."""

from collections.abc import Hashable
from typing import Any

import onnx_graphsurgeon as gs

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
                return self._number(weight.dtype, weight.shape, content)
            return (
                known.get(value, -1) if isinstance(value, gs.Tensor) else self._number(repr(value))
            )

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
