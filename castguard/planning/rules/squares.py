"""Keep in FP32 the squares that lack the square of the headroom.

Their overflow is silent where a Div follows. Scaling the inputs cannot expose it after a Gather or
a normalization.
"""

from collections.abc import Iterator

import onnx_graphsurgeon as gs

from castguard.analysis.limits import Limits
from castguard.analysis.ranges import Ranges
from castguard.base import dtypes
from castguard.base.reasons import Reason
from castguard.graph import ops, walk
from castguard.graph.weights import scalar_of
from castguard.planning.planner import Promotion


def protect_squares(nodes: list[gs.Node], ranges: Ranges, limits: Limits) -> Iterator[Promotion]:
    """Promote the memory-bound ops that make or read such a square, or a sum of squares."""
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
                yield Promotion(node, Reason.TOO_LARGE, evidence)


def _squares(node: gs.Node) -> bool:
    op = walk.op_of(node)
    return (
        op == "ReduceSumSquare"
        or (op == "Mul" and node.inputs[0] is node.inputs[1])
        or (op == "Pow" and scalar_of(node.inputs[1]) == 2)
    )
