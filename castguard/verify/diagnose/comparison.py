"""One result of one node in the patched run, and what it would be with other inputs."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.dtypes import Array
from castguard.base.errors import GraphError
from castguard.graph import ops, walk
from castguard.graph.weights import weight_of
from castguard.verify.diagnose.lockstep import Step
from castguard.verify.diagnose.pairing import DEQUANTIZE, Pairing, keeps_values
from castguard.verify.diagnose.state import InsertedNode, State
from castguard.verify.error import energy, error_between, fit_scale, is_numeric, scaled

_QUANTIZED = {np.dtype(name) for name in ("int8", "uint8", "int16", "uint16")}


@dataclass(frozen=True)
class Operand:
    """An input of a node, and what the reference has in its place."""

    tensor: gs.Tensor
    got: Array
    expected: Array


@dataclass(frozen=True)
class NodeComparison:
    step: Step
    index: int
    # Of the tensors that the result is made from, by name.
    sources: Mapping[str, State]
    pairing: Pairing
    expected: Array
    # The result before and after it is rounded to its type.
    exact: Array
    got: Array

    @property
    def node(self) -> gs.Node | None:
        return self.step.node

    @property
    def tensor(self) -> gs.Tensor:
        return self.step.outputs[self.index].tensor

    @property
    def input_error(self) -> float:
        return max(map(self.error_from, self.sources.values()), default=0.0)

    def error_from(self, source: State) -> float:
        """An input's error. In a sum, a small term's counts for little."""
        is_sum = self.node is not None and self.node.op in ("Add", "Sub", "Sum")
        if not (is_sum and source.patched_error and source.expected is not None):
            return source.patched_error
        with np.errstate(all="ignore"):
            term, total = (
                energy(each) / max(each.size, 1) for each in (source.expected, self.expected)
            )
        return source.patched_error * (math.sqrt(term / total) if term < total < math.inf else 1)

    @property
    def is_low(self) -> bool:
        tensors = (*self.node.inputs, self.tensor) if self.node else (self.tensor,)
        return any(tensor.dtype in dtypes.LOW_PRECISION for tensor in tensors)

    @property
    def is_quantized(self) -> bool:
        """Whether it reads quantized values that cannot be compared, or quantized weights."""
        producers = [n for tensor in self.node.inputs for n in tensor.inputs] if self.node else []
        return any(state.expected is None for state in self.sources.values()) or any(
            producer.op == DEQUANTIZE and isinstance(producer.inputs[0], gs.Constant)
            for producer in producers
        )

    def error_with(self, changed: Mapping[str, Array]) -> float:
        """The error before rounding, had these inputs been others."""
        results = rerun(self.step, patched_inputs(self.sources) | dict(changed))
        return (
            math.inf if results is None else error_between(self.expected, results[self.index]).error
        )

    def is_helped_by(self, changed: Mapping[str, Array]) -> bool:
        before = error_between(self.expected, self.exact).error
        return bool(changed) and self.error_with(changed) < before / 2

    def constants(self, most: float = math.inf) -> Iterator[Operand]:
        """The float constants among the inputs that have at most so many elements."""
        if (node := self.node) is None:
            return
        for index, tensor in enumerate(node.inputs):
            got = self.step.inputs.get(tensor.name)
            counterpart = self.pairing.constant_for(node, index)
            if counterpart is None or got is None or not is_numeric(got) or got.size > most:
                continue
            expected = weight_of(counterpart).read()
            if expected.size == got.size and got.dtype in dtypes.FLOATS:
                expected, got = expected.reshape(got.shape), got.astype(expected.dtype, copy=False)
                yield Operand(tensor, got, scaled(expected, fit_scale(expected, got)[0]))


def rerun(step: Step, changed: Mapping[str, Any]) -> list[Any] | None:
    """The node's exact results on these inputs, or None if it cannot run on them."""
    if not changed or step.kernel is None:
        return [output.exact for output in step.outputs]
    try:
        return step.rerun({name: as_input(changed[name], step.inputs[name]) for name in changed})
    except GraphError:
        return None


def as_input(values: Any, like: Any) -> Any:
    return dtypes.convert(values, like.dtype) if is_numeric(values) and is_numeric(like) else values


def fits(expected: Array, like: Array) -> bool:
    """Whether the reference's values can stand in for the candidate's."""
    return like.dtype in dtypes.FLOATS or np.array_equal(as_input(expected, like), expected)


def patched_inputs(sources: Mapping[str, State]) -> dict[str, Any]:
    return {
        name: state.patched for name, state in sources.items() if state.patched is not state.value
    }


def ideal_inputs(sources: Mapping[str, State]) -> dict[str, Any]:
    """The reference's values, where there are any."""
    return patched_inputs(sources) | {
        name: state.expected
        for name, state in sources.items()
        if state.expected is not None and fits(state.expected, state.value)
    }


def counterpart_of(step: Step, index: int, sources: Mapping[str, State]) -> Array | None:
    """What a tensor should hold: the reference's, or else what its node makes of right inputs."""
    output, node = step.outputs[index], step.node
    if not is_numeric(output.value):
        return None
    if output.counterpart is not None:
        is_quantized = (
            output.counterpart.dtype in dtypes.FLOATS and output.value.dtype not in dtypes.FLOATS
        )
        return None if is_quantized else output.counterpart
    if node is None or step.kernel is None or output.value.dtype in _QUANTIZED:
        return None
    if any(state.expected is None for state in sources.values()) and node.op != DEQUANTIZE:
        return None
    if walk.op_of(node) in ops.CASTS and keeps_values(node):
        source = sources.get(node.inputs[0].name)
        given = source.expected if source else step.inputs.get(node.inputs[0].name)
        return given if is_numeric(given) else None
    ideal = rerun(step, ideal_inputs(sources))
    return ideal[index] if ideal else None


def inserted_node_of(step: Step, index: int, sources: Mapping[str, State]) -> InsertedNode | None:
    """The node that the reference lacks behind this output, if any. Its harm shows later."""
    if step.outputs[index].counterpart is not None or step.node is None or len(sources) != 1:
        return None
    (source,) = sources.values()
    value = step.outputs[index].value
    if not is_numeric(value) or source.expected is None or source.expected.size != value.size:
        return None
    if source.inserted is not None or keeps_values(step.node):
        return source.inserted
    return (
        InsertedNode(step.node, source.expected) if source.expected.dtype in dtypes.FLOATS else None
    )


def exceeds_type(values: Any, tensor: gs.Tensor) -> bool:
    if tensor.dtype is None or tensor.dtype not in dtypes.LOW_PRECISION or not is_numeric(values):
        return False
    return bool(dtypes.limits(tensor.dtype)[1] < np.abs(values).max(initial=0) < math.inf)
