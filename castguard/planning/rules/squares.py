"""A square grows by the square of the headroom, and its overflow is silent where a Div follows.

No louder input shows that behind a lookup or a norm, where its loudness ends.
"""

from collections.abc import Iterator

import onnx_graphsurgeon as gs

from castguard.analysis.limits import KeepFp32, Limits
from castguard.analysis.ranges import Ranges
from castguard.base import dtypes
from castguard.graph import ops, walk
from castguard.graph.weights import scalar_of


def protect_squares(nodes: list[gs.Node], ranges: Ranges, limits: Limits) -> Iterator[KeepFp32]:
    """The light nodes that make or read a square, or a sum of squares, that lacks the room."""
    top, squares = dtypes.limits(limits.dtype)[1], set[gs.Tensor]()
    for node in nodes:
        op = walk.op_of(node)
        fed = [t for t in node.inputs if isinstance(t, gs.Variable) and t.dtype in dtypes.PLANNED]
        is_linear = op in ops.SUMMING | ops.SELECTING or op in ("Add", "Sub", "Sum")
        is_scaling = op in ("Mul", "Div") and fed == node.inputs[:1]
        if _squares(node) or ((is_linear or is_scaling) and fed and squares.issuperset(fed)):
            squares.add(node.outputs[0])
        for tensor in (*node.inputs, *node.outputs) if op not in ops.HEAVY else ():
            stats = ranges.of(tensor) if tensor in squares else None
            if stats and (reach := stats.magnitude * limits.headroom**2) > top:
                evidence = f"the headroom, squared, can take {tensor.name!r} to {reach:.4g}"
                yield KeepFp32(node, "too large", evidence)


def _squares(node: gs.Node) -> bool:
    op = walk.op_of(node)
    return (
        op == "ReduceSumSquare"
        or (op == "Mul" and node.inputs[0] is node.inputs[1])
        or (op == "Pow" and scalar_of(node.inputs[1]) == 2)
    )
