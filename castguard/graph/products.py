"""What TensorRT's compiler folds into a product or fuses into one attention kernel.

This follows what was observed in TensorRT-RTX 1.7.
"""

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.formats.plan import WIDE_SUM_OPS
from castguard.graph import ops, walk
from castguard.graph.weights import round_through, scalar_of, weight_of

CONVOLUTIONS = ("Conv", "ConvTranspose")
_FOLDED = ops.CASTS | ops.QUANTIZING | ops.REARRANGING
# From the Softmax to either product, an attention has at most this many nodes.
_REACH = 10


def fused_operands(node: gs.Node) -> list[gs.Tensor]:
    """Return what the node's kernel reads, looking through the Casts of an FP32 accumulator.

    With a bias or an `alpha`, or any reader but a Cast down, the Casts give an FP32 kernel.
    """
    if walk.op_of(node) not in WIDE_SUM_OPS or not is_bare(node):
        return node.inputs
    casts = [producer for producer in walk.producers(node) if ops.is_float_cast(producer)]
    narrow = [cast.inputs[0] for cast in casts if cast.inputs[0].dtype in dtypes.LOW_PRECISION]
    return narrow if len(narrow) == 2 and leads_to_a_cast_down(node) else node.inputs


def stored_as(tensor: gs.Tensor) -> gs.Tensor:
    """Return the constant that `tensor` is a converted or rearranged copy of, or else `tensor`."""
    source = walk.source(tensor, _FOLDED)
    return source if isinstance(source, gs.Constant) else tensor


def dequantized_from(tensor: gs.Tensor, through: frozenset[str]) -> gs.Tensor | None:
    """Return the input of the DequantizeLinear that `tensor` comes from through these ops."""
    node = walk.producer(walk.source(tensor, through))
    return node.inputs[0] if node and node.op == "DequantizeLinear" else None


def stored_bits(weight: gs.Tensor) -> int:
    """Return the bits of one element of a weight in the engine. The compiler folds its Q."""
    quantized = dequantized_from(weight, ops.CASTS | ops.REARRANGING)
    return dtypes.bits(np.dtype((quantized or stored_as(weight)).dtype))


def is_folded_copy(node: gs.Node) -> bool:
    """Whether a node only converts or rearranges a constant, and so runs at build time."""
    return walk.op_of(node) in _FOLDED and _is_weight(node.inputs[0])


def is_bare(node: gs.Node) -> bool:
    return walk.operand(node, 2) is None and node.attrs.get("alpha", 1.0) == 1


def leads_to_a_cast_down(node: gs.Node, through: Collection[str] = ()) -> bool:
    """Whether the result's only reader is a Cast to FP16 or BF16, perhaps behind these ops."""
    reader = only_reader(node.outputs[0])
    while reader and walk.op_of(reader) in through:
        reader = only_reader(reader.outputs[0])
    return bool(reader and reader.op == "Cast" and reader.outputs[0].dtype in dtypes.LOW_PRECISION)


def loses_in(node: gs.Node, dtype: dtypes.DType) -> bool:
    """Whether an FP32 product would lose its accumulator or round its weights in a `dtype` kernel.

    A MatMul keeps its FP32 accumulator there, and nothing shows that a Conv does.
    """
    if walk.op_of(node) in CONVOLUTIONS:
        return True
    operands = node.inputs[:2] if ops.is_bilinear(node) else ()
    return any(not _fits(each, dtype) and _is_made_of_constants(each) for each in operands)


def _is_made_of_constants(tensor: gs.Tensor) -> bool:
    ancestors = walk.reachable([tensor], lambda t: (a for n in t.inputs for a in walk.reads(n)))
    return all(isinstance(each, gs.Constant) or each.inputs for each in ancestors)


def _fits(operand: gs.Tensor, dtype: dtypes.DType) -> bool:
    """Whether an operand is known to have only values that `dtype` represents."""
    source = walk.source(operand, _FOLDED - ops.QUANTIZING, lambda n: n.outputs[0].dtype != dtype)
    if isinstance(source, gs.Constant) and source.dtype == dtypes.FP32:
        values = weight_of(source).read()
        return np.array_equal(round_through(values, dtype), values)
    return source.dtype == dtype


def folded_scale(node: gs.Node) -> float:
    """Return the product of the operands' scalar factors, which become the GEMM's `alpha`."""
    scale = 1.0
    for tensor in node.inputs[:2] if walk.op_of(node) in WIDE_SUM_OPS else ():
        while (producer := walk.producer(tensor)) and only_reader(tensor):
            op, values = walk.op_of(producer), [scalar_of(each) for each in producer.inputs]
            if op in ops.REARRANGING:
                tensor = producer.inputs[0]
            elif op in ("Mul", "Div") and values[1]:
                scale, tensor = scale * values[1] ** (1 if op == "Mul" else -1), producer.inputs[0]
            elif op == "Mul" and values[0]:
                scale, tensor = scale * values[0], producer.inputs[1]
            else:
                break
    return scale


def only_reader(tensor: gs.Tensor) -> gs.Node | None:
    """Return the node that reads the tensor's values, or None unless there is exactly one."""
    readers = {n for n in tensor.outputs if walk.op_of(n) not in ops.SHAPE_READERS}
    return readers.pop() if len(readers) == 1 else None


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
            is_float = node.outputs[0].dtype in dtypes.PLANNED or node.op == "QuantizeLinear"
            if node in seen or not is_float:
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
