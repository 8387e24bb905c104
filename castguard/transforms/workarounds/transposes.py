"""Keep ONNX Runtime from crashing on a low-precision MatMul behind a Transpose of its batch axes.

Its MatmulTransposeFusion crashes when the operands then differ in rank (seen in 1.30), as after
the batch-first LSTM of PyTorch. Leading axes of size one on the other operand change no value.
"""

from collections.abc import Iterator

import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.graph import ops, walk
from castguard.graph.edit import editing
from castguard.graph.weights import Weight, weight_of


def match_ranks_beside_transposes(graph: gs.Graph) -> Iterator[gs.Node]:
    """Add leading axes to the operand of lower rank, and yield each MatMul that changed."""
    found = [
        (scope, node, 1 - side, rank)
        for scope, node in walk.scoped_nodes(graph)
        if walk.op_of(node) == "MatMul" and node.outputs[0].dtype in {dtypes.FP16}
        for side in (0, 1)
        if 2 <= len(node.inputs[1 - side].shape or ()) < (rank := _fused_rank(node.inputs[side]))
    ]
    for editor, (scope, node, index, rank) in editing(graph, found):
        other = node.inputs[index]
        name, added = f"{other.name}_{rank}d", rank - len(other.shape or ())
        if isinstance(other, gs.Constant):
            values = weight_of(other).read()
            shaped = Weight.of(values.reshape((1,) * added + values.shape))
            node.inputs[index] = editor.constant(name, shaped)
        else:
            axes = editor.constant(f"{name}_axes", range(added), dtypes.INT64)
            node.inputs[index] = editor.compute(
                scope, "Unsqueeze", [other, axes], name, other.dtype
            )
        yield node


def _fused_rank(operand: gs.Tensor) -> int:
    """Return the operand's rank if it is a Cast transposed in that way, or else 0."""
    transpose = _real_producer(operand)
    if transpose is None or walk.op_of(transpose) != "Transpose":
        return 0
    order, source = transpose.attrs.get("perm", ()), _real_producer(transpose.inputs[0])
    moves_batch = len(order) > 2 and list(order[:-2]) == list(range(1, len(order) - 1))
    return len(order) if moves_batch and (source is None or source.op in ops.CASTS) else 0


def _real_producer(tensor: gs.Tensor) -> gs.Node | None:
    """Return a tensor's producer after ONNX Runtime has removed the nodes that change nothing."""

    def keeps_rank(node: gs.Node) -> bool:
        return len(node.inputs[0].shape or ()) == len(node.outputs[0].shape or ())

    copies = ("Identity", "Dropout", "Reshape", "Expand")
    return walk.producer(walk.source(tensor, copies, keeps_rank))
