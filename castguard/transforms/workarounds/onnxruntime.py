"""Hide two patterns from ONNX Runtime's faulty fusions (seen in 1.30). No value changes."""

from collections.abc import Iterator

import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.graph import ops, walk
from castguard.graph.edit import editing
from castguard.graph.weights import Weight, weight_of


def match_ranks_beside_transposes(graph: gs.Graph) -> Iterator[gs.Node]:
    """Add leading axes to a MatMul's operand of lower rank, and yield each node that changed.

    MatmulTransposeFusion crashes on an FP16 MatMul behind a Transpose of its batch axes if the
    operands differ in rank, as after PyTorch's batch-first LSTM.
    """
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


def unfuse_mixed_norms(graph: gs.Graph) -> None:
    """Put an Abs after the Sqrt of each decomposed LayerNorm of mixed types.

    The fusion swallows the Casts in and before the norm. If the input's type then differs from the
    scale's, the model does not load on any provider.
    """
    mixed = [pair for pair in walk.scoped_nodes(graph) if _ends_a_mixed_norm(pair[1])]
    for editor, (scope, node) in editing(graph, mixed):
        spread = node.inputs[1]
        node.inputs[1] = editor.compute(scope, "Abs", [spread], f"{spread.name}_abs", spread.dtype)


def _ends_a_mixed_norm(node: gs.Node) -> bool:
    if walk.op_of(node) != "Div" or not walk.producer_if(node.inputs[1], "Sqrt"):
        return False
    if (centring := walk.producer_if(_before_cast(node.inputs[0]), "Sub")) is None:
        return False
    source = centring.inputs[0]
    # A Cast that feeds nothing but the mean and the Sub is swallowed too.
    source = _before_cast(source) if len(source.outputs) == 2 else source
    consumers = walk.consumers(node)
    casts = list(filter(ops.is_float_cast, consumers))
    consumers += [after for cast in casts for after in walk.consumers(cast)]
    return any(walk.op_of(n) == "Mul" and n.outputs[0].dtype != source.dtype for n in consumers)


def _before_cast(tensor: gs.Tensor) -> gs.Tensor:
    return cast.inputs[0] if (cast := walk.producer_if(tensor, "Cast")) else tensor
