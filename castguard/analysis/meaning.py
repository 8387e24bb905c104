"""Find the tensors that another is put together from, and the kind of values in each."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import onnx_graphsurgeon as gs

from castguard.analysis.masks import masks_in
from castguard.base import dtypes
from castguard.base.dtypes import Array
from castguard.graph import ops, walk
from castguard.graph.weights import scalar_of, weight_of

# A `distribution` is a probability that sums to one along some axis.
Kind = Literal["values", "probability", "distribution", "whole"]

# Which of their inputs' elements these copy depends on the values.
_CHOOSING = ("Min", "Max", "MaxPool", "GlobalMaxPool", "TopK", "Where")
_KEEPING_PROBABILITY = ("Mul", "Sqrt", "Clip", "Resize", "ReduceMax", "ReduceMean", *_CHOOSING)
# A logit that is lowered by this much has no share left in a softmax.
_MASKING = -20
# How many nodes back a probability or a mask is looked for.
_REACH = 8
# The number of the part that consists of suppressed logits. The others are those of the sources.
SUPPRESSED = -1


@dataclass(frozen=True)
class Meaning:
    """The tensors that an output is put together from, and the kind of values in each."""

    sources: list[gs.Tensor]
    kinds: list[Kind]
    # Values below this are suppressed logits.
    mask_level: float = -np.inf

    @property
    def head(self) -> gs.Node | None:
        """The node that computes the output, if one does it all."""
        return walk.producer(self.sources[0]) if len(self.sources) == 1 else None

    @property
    def is_probability(self) -> bool:
        return all(kind in ("probability", "distribution") for kind in self.kinds)

    def kind_of(self, part: int) -> Kind:
        """Return a part's kind. The elements of a sequence are parts too, but share one source."""
        return "values" if part == SUPPRESSED else self.kinds[min(part, len(self.kinds) - 1)]

    def split(self, values: Array, numbers: Array | None) -> Iterator[tuple[int, Any]]:
        """Yield each part's number and the index of its elements, given each element's source."""
        suppressed = values < self.mask_level if self.mask_level > -np.inf else np.False_
        if not suppressed.any() and (masks := masks_in(values)):
            # The graph shows no mask, but the values do. Whole numbers must be equal all the same.
            is_whole = np.array(self.kinds) == "whole"
            suppressed = masks[0] & ~is_whole.take(0 if numbers is None else numbers, mode="clip")
        if suppressed.any():
            numbers = np.where(suppressed, SUPPRESSED, np.int8(0) if numbers is None else numbers)
        if numbers is None:
            yield 0, ...
        else:
            keys = range(SUPPRESSED, int(numbers.max(initial=0)) + 1)
            yield from ((key, index) for key in keys if (index := numbers == key).any())


def meaning_of(output: gs.Tensor) -> Meaning:
    """Trace an output back through copies and masks, and classify the tensors found there."""
    route = route_to(output)
    moved = {tensor for node in route for tensor in node.outputs}
    read = [node.inputs[index] for node in route for index in moved_inputs(node)]
    sources = [tensor for tensor in dict.fromkeys([output, *read]) if tensor not in moved]
    # The past in a cache that grows is no part of its own, which spares a run for each length.
    computed = [t for t in sources if t.inputs or isinstance(t, gs.Constant)]
    is_fixed = output.shape and all(isinstance(size, int) for size in output.shape[1:])
    if len(computed) == 1 and not is_fixed and _kind_of(computed[0]) == "values":
        sources = computed
    levels = [level for node in route for t in node.inputs if (level := _mask_value(t, _REACH))]
    meaning = Meaning(sources, list(map(_kind_of, sources)), max(levels, default=-np.inf) / 2)
    if (head := meaning.head) is not None and walk.op_of(head) == "If":
        index = head.outputs.index(sources[0])
        first, second = (meaning_of(body.outputs[index]) for body in walk.bodies(head))
        return first if first.head and first.kinds == second.kinds else meaning
    return meaning


def route_to(output: gs.Tensor) -> list[gs.Node]:
    """Return the nodes that only copy or mask values on their way to `output`."""

    def movers(tensors: list[gs.Tensor]) -> list[gs.Node]:
        return [node for tensor in tensors for node in tensor.inputs if moved_inputs(node)]

    return walk.reachable(
        movers([output]), lambda n: movers([n.inputs[i] for i in moved_inputs(n)])
    )


def moved_inputs(node: gs.Node) -> list[int]:
    """Return the indices of the inputs whose elements a node only copies or masks."""
    op = walk.op_of(node)
    if op in ops.CASTS and {node.inputs[0].dtype, node.outputs[0].dtype} <= dtypes.FLOATS:
        return [0]
    if op == "Where":
        kept = [i for i in (1, 2) if not isinstance(node.inputs[i], gs.Constant)]
        return kept if len(kept) == 1 else []
    if op == "Add":
        kept = [i for i in (0, 1) if not _mask_value(node.inputs[i], _REACH)]
        return kept if len(kept) == 1 else []
    return [] if op in _CHOOSING else ops.carried_inputs(node)


def _mask_value(tensor: gs.Tensor, reach: int) -> float:
    """Return the mildest mask value of a tensor of only zeros and mask values, or else 0."""
    if tensor.dtype not in dtypes.FLOATS or not reach:
        return 0
    if isinstance(tensor, gs.Constant):
        low, high = weight_of(tensor).extent()
        if not (low <= _MASKING and high <= 0):
            return 0
        values = weight_of(tensor).read()
        mildest = float(values[values < 0].max())
        return mildest if mildest <= _MASKING else 0
    node = walk.producer(tensor)
    if node is None or not (node.op == "Mul" or ops.carried_inputs(node) or node.op in ops.CASTS):
        return 0
    varying = [t for t in node.inputs if t.dtype in dtypes.FLOATS and isinstance(t, gs.Variable)]
    if node.op != "Mul" and len(varying) == 1:
        return _mask_value(varying[0], reach - 1)
    fixed = [_mask_value(t, 1) for t in node.inputs if isinstance(t, gs.Constant)]
    return min(fixed, default=0)


def _kind_of(source: gs.Tensor) -> Kind:
    node = walk.producer(source)
    if isinstance(source, gs.Constant):
        if source.dtype not in dtypes.FLOATS or not weight_of(source).size:
            return "values"
        values = weight_of(source).read().reshape(-1)
        # A table of learned values shows itself at once.
        is_whole = all((part == np.rint(part)).all() for part in (values[:64], values))
        return "whole" if is_whole and values.size > 1 else "values"
    if node is not None and node.op in ops.CASTS and not dtypes.is_float(node.inputs[0].dtype):
        return "whole"
    if node is not None and walk.op_of(node) == "Softmax":
        return "distribution"
    return "probability" if _is_probability(source, _REACH) else "values"


def _is_probability(tensor: gs.Tensor, reach: int) -> bool:
    if (node := walk.producer(tensor)) is None or not reach:
        return False
    op = walk.op_of(node)
    if op == "Exp":
        return any(source.op == "LogSoftmax" for source in walk.producers(node))
    if op not in _KEEPING_PROBABILITY and not moved_inputs(node):
        return op in ("Sigmoid", "HardSigmoid", "Softmax")
    read = moved_inputs(node) or ops.carried_inputs(node) or [0]
    operands = node.inputs if op == "Mul" else [node.inputs[index] for index in read]
    if op in _CHOOSING:
        operands = [t for t in operands if (value := scalar_of(t)) is None or not 0 <= value <= 1]
    return bool(operands) and all(_is_probability(operand, reach - 1) for operand in operands)
