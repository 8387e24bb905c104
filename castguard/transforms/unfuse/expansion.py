"""Build the standard ops that take one fused node's place."""

from collections.abc import Sequence
from functools import partial, reduce
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.graph import edit, ir, walk
from castguard.graph.weights import Weight, weight_of

Shape: TypeAlias = Sequence[int | str | None]
# For each output of the fused node, what takes its place. None if nothing does.
Results: TypeAlias = Sequence[gs.Tensor | None]
# A float becomes a constant of the node's float type; an int, or a list of them, one of INT64.
Operand: TypeAlias = gs.Tensor | float | Sequence[int]

_FUSED_NODE, _FUSED_OP = "castguard.fused_node", "castguard.fused_op"
_AXES_AS_INPUT_OPSET = 18


class Inexact(Exception):
    """This form of an op has no exact rewrite. The message says which part is in the way."""


def origin_of(node: gs.Node) -> tuple[str, str] | None:
    """Return the name and op type of the fused node that `node` came from, or None."""
    metadata = dict(ir.notes_of(node).metadata)
    return (metadata[_FUSED_NODE], metadata.get(_FUSED_OP, "")) if _FUSED_NODE in metadata else None


class Expansion:
    """Reads a fused node and adds others. What a rewrite does not read makes it Inexact.

    So an input or attribute that a later ONNX Runtime adds is never dropped in silence.
    """

    def __init__(
        self, editor: edit.Editor, node: gs.Node, seen: Sequence[Shape | None] | None
    ) -> None:
        """`seen` has the shapes of the node's inputs in one run, if the data ran it."""
        self._editor, self.node, self.opset = editor, node, editor.graph.opset
        self._shapes = seen or [tensor.shape for tensor in node.inputs]
        given = ((index, tensor.name) for index, tensor in enumerate(node.inputs) if tensor.name)
        self._unread: dict[int | str, str] = {i: f"its input {name!r}" for i, name in given}
        self._unread |= {name: f"its attribute {name}" for name in node.attrs}
        self._added: set[gs.Node] = set()
        if node.outputs[0].dtype not in dtypes.FLOATS:
            raise Inexact("the type of its result is not a known float")
        self.dtype: dtypes.DType = np.dtype(node.outputs[0].dtype)

    def optional(self, index: int) -> gs.Tensor | None:
        self._unread.pop(index, None)
        return walk.operand(self.node, index)

    def input(self, index: int) -> gs.Tensor:
        if (tensor := self.optional(index)) is None:
            raise Inexact(f"it lacks its input {index}")
        return tensor

    def attribute(self, name: str, default: Any = None) -> Any:
        """Return an attribute. Without a default, it is required."""
        self._unread.pop(name, None)
        if default is None and name not in self.node.attrs:
            raise Inexact(f"it lacks the attribute {name}")
        return self.node.attrs.get(name, default)

    def attributes(self, *names: str) -> dict[str, Any]:
        """Return those of these attributes that the node has."""
        return {name: self.attribute(name) for name in names if name in self.node.attrs}

    def require(self, **values: Any) -> None:
        """Raise Inexact unless these attributes are absent or have these values."""
        for name, value in values.items():
            if (given := self.attribute(name, value)) != value:
                raise Inexact(f"its attribute {name} is {given}")

    def shape(self, index: int) -> Shape:
        if (shape := self._shapes[index]) is None:
            raise self._unknown(index)
        return shape

    def size(self, index: int, axis: int) -> int:
        if not isinstance(size := self.shape(index)[axis], int) or size < 0:
            raise self._unknown(index)
        return size

    def weight(self, index: int) -> Weight:
        if not isinstance(tensor := walk.source(self.input(index), ["Identity"]), gs.Constant):
            raise Inexact(f"its input {tensor.name!r} is not constant")
        return weight_of(tensor)

    def _unknown(self, index: int) -> Inexact:
        name = self.node.inputs[index].name
        return Inexact(f"the data never runs it, and the shape of {name!r} is not declared")

    def uses_output(self, index: int) -> bool:
        outputs = self.node.outputs[index : index + 1]
        return any(t.name and (t.outputs or t in self._editor.interface) for t in outputs)

    def constant(self, values: Any, dtype: dtypes.DType | None = None) -> gs.Tensor:
        return self._editor.constant(f"{self.node.name}/constant", values, dtype)

    def op(self, op: str, *operands: Operand | None, **attributes: Any) -> gs.Tensor:
        """Add a node, and return its output. None stands for a last input that is left out."""
        inputs = [self._tensor(operand) for operand in operands if operand is not None]
        name = self._editor.names.fresh(f"{self.node.name}/{op}")
        output = self._editor.variable(f"{name}_output", None)
        node = self._editor.connect(self.node, op, inputs, output, **attributes)
        node.name = name
        ir.annotate(node, metadata=((_FUSED_NODE, self.node.name), (_FUSED_OP, self.node.op)))
        self._added.add(node)
        return output

    def _tensor(self, operand: Operand) -> gs.Tensor:
        if isinstance(operand, gs.Tensor):
            return operand
        if not isinstance(operand, float):
            return self.constant(operand, dtypes.INT64)
        # A mask's value is -Inf or is given in FP32, and saturates in the type of the scores.
        return self.constant(np.clip(operand, *dtypes.limits(self.dtype)), self.dtype)

    def cast(self, tensor: gs.Tensor, dtype: dtypes.DType) -> gs.Tensor:
        return self.op("Cast", tensor, to=dtypes.to_onnx(dtype))

    def plus(self, tensor: gs.Tensor, *others: gs.Tensor | None) -> gs.Tensor:
        """Add those of the `others` that are there, in order."""
        return reduce(partial(self.op, "Add"), filter(None, others), tensor)

    def times(self, tensor: gs.Tensor, factor: float) -> gs.Tensor:
        return tensor if factor == 1 else self.op("Mul", tensor, float(factor))

    def mean(self, tensor: gs.Tensor, axes: list[int]) -> gs.Tensor:
        if self.opset >= _AXES_AS_INPUT_OPSET:
            return self.op("ReduceMean", tensor, axes)
        return self.op("ReduceMean", tensor, axes=axes)

    def length(self, tensor: gs.Tensor, axis: int) -> gs.Tensor:
        """Return the length of an axis, as a scalar tensor."""
        return self.op("Gather", self.op("Shape", tensor), axis)

    def count_to(self, length: gs.Tensor) -> gs.Tensor:
        return self.op("Range", 0, length, 1)

    def transposed(self, tensor: gs.Tensor, axes: list[int]) -> gs.Tensor:
        """Return `tensor` transposed. A constant stays a constant."""
        if not isinstance(tensor, gs.Constant):
            return self.op("Transpose", tensor, perm=axes)
        weight = weight_of(tensor).transposed(axes)
        return self._editor.constant(f"{tensor.name}_transposed", weight)

    def parts(self, tensor: gs.Tensor, sizes: Sequence[int]) -> list[gs.Tensor]:
        """Split `tensor` along its last axis. A constant's parts are constants."""
        return [self._part(tensor, *ends) for ends in pairwise(accumulate(sizes, initial=0))]

    def _part(self, tensor: gs.Tensor, start: int, end: int) -> gs.Tensor:
        if not isinstance(tensor, gs.Constant):
            return self.op("Slice", tensor, [start], [end], [-1])
        whole = weight_of(tensor)
        shape = (*whole.shape[:-1], end - start)
        part = Weight(whole.dtype, shape, lambda: whole.read()[..., start:end].copy())
        return self._editor.constant(f"{tensor.name}_{start}", part)

    def replace_node(self, results: Results) -> None:
        """Hand the node's outputs, with their names, to the producers of `results`."""
        if self._unread:
            raise Inexact(f"{next(iter(self._unread.values()))} has no rewrite")
        pairs = []
        for index, output in enumerate(self.node.outputs):
            if self.uses_output(index):
                if index >= len(results) or (result := results[index]) is None:
                    raise Inexact(f"its output {output.name!r} has no rewrite")
                if isinstance(result, gs.Constant) and output not in self._editor.interface:
                    edit.redirect(output, result)
                    continue
                is_new = walk.producer(result) in self._added
                pairs.append((output, result if is_new else self.op("Identity", result)))
        self._editor.remove(self.node)
        for output, result in pairs:
            result.inputs[0].outputs[0] = output
            edit.redirect(result, output)
