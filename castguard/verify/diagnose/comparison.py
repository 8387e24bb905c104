"""The state of each tensor in a diagnosis, and what a node's result would be on other inputs."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base import dtypes, text
from castguard.base.dtypes import Array
from castguard.base.formats.audit import Fault, Kind
from castguard.graph import ops, walk
from castguard.graph.weights import weight_of
from castguard.runtime.session import IterationPath
from castguard.verify.diagnose.lockstep import Step, as_input
from castguard.verify.diagnose.pairing import DEQUANTIZE, QUANTIZE, Pairing, keeps_values
from castguard.verify.error import energy, error_between, fit_scale, is_numeric, scaled

_MOST_CAUSES = 64
# Of an element's magnitude, for it to count among those affected.
_NOTICEABLE = 0.01
_QUANTIZED = {np.dtype(name) for name in ("int8", "uint8", "int16", "uint16")}


@dataclass(eq=False)
class Event:
    """Something that went wrong. It counts as harmless until it reaches a failed output."""

    fault: Fault
    # Too common to mention unless it does harm, like a probability that rounds to zero.
    is_minor: bool = False
    # Whether the affected values are all one huge number.
    is_mask: bool = False
    # The error of the tensor at which it happened.
    error: float = 0.0
    # The nodes that its effect passed before it showed, and where and when it did.
    route: list[str] = field(default_factory=list)
    has_shown: bool = False
    shown_in: str | None = None
    shown_at: IterationPath = ()
    absorbed_by: str | None = None


@dataclass(frozen=True)
class LatentFaults:
    """Earlier events that have affected a tensor which is still within the budget."""

    # Huge values that became Inf or were cut short.
    saturated: tuple[Event, ...] = ()
    # Small values that became zero.
    vanished: Event | None = None
    # Whole numbers that lost their last bits.
    coarse: Event | None = None
    # A factor that is a power of two, which something has to undo.
    rescaled: Event | None = None
    # The node that added the most error on the way here, and how much of that is left.
    largest: Event | None = None
    largest_share: float = 0.0


@dataclass(frozen=True)
class InsertedNode:
    """A node that the reference lacks, and the reference's value before it."""

    node: gs.Node
    before: Array


@dataclass
class State:
    """A tensor in two runs: the candidate's own, and one in which each fault is patched at once.

    What goes wrong in the patched run is a fault of its own. The rest only follows.
    """

    value: Any
    patched: Any
    # The reference's value, at the candidate's scale.
    expected: Array | None = None
    error: float = 0.0
    patched_error: float = 0.0
    # The events that made `value` wrong, each with how much error it still accounts for.
    causes: dict[Event, float] = field(default_factory=dict)
    latent: LatentFaults = LatentFaults()
    # False where a fault could not be patched, as when an id does not fit the tensor's type.
    is_sound: bool = True
    # Whether patching has left values in it that its type cannot represent.
    is_wide: bool = False
    # For the result of a QuantizeLinear: its step.
    quantizer: Step | None = None
    # For a tensor that the reference lacks: where its route left the reference's.
    inserted: InsertedNode | None = None

    def rejoin(self, sources: Collection["State"]) -> None:
        """Make the two runs one again. Error that has only shrunk still counts."""
        drift = [event for each in sources for event in each.causes if event.is_minor]
        if drift and (left := self.error - self.patched_error) > self.latent.largest_share:
            self.latent = replace(self.latent, largest=drift[0], largest_share=left)
        self.patched, self.patched_error, self.is_wide = self.value, self.error, False

    def inherit(self, step: Step, sources: Collection["State"]) -> None:
        """Take a sequence or a quantized tensor to be as right or wrong as its sources."""
        worst = max(sources, key=lambda each: each.patched_error, default=self)
        saturated = tuple(event for each in sources for event in each.latent.saturated)
        self.error = max((each.error for each in sources), default=0.0)
        self.causes = merged([each.causes for each in sources])
        self.patched_error = worst.patched_error
        self.latent = replace(worst.latent, saturated=saturated)
        self.is_sound &= step.kernel is not None or not self.causes
        self.quantizer = step if step.node and step.node.op == QUANTIZE else None


def fault_at(tensor: gs.Tensor, kind: Kind, detail: str, advice: str, **fields: Any) -> Fault:
    """Return a fault of a tensor and of its node: a cause, unless `fields` say otherwise."""
    node = walk.producer(tensor)
    fields = {"role": "cause", "sample": "", "type": dtypes.name_of(tensor.dtype)} | fields
    fields |= {"node": node.name, "op": node.op} if node else {"node": None, "op": None}
    return Fault(kind=kind, tensor=tensor.name, detail=detail, advice=advice, **fields)


def add_worst_element(fault: Fault, expected: Array, got: Array, marks: Array | None) -> str:
    """Record in `fault` the worst of the marked elements, and return it in words."""
    with np.errstate(all="ignore"):
        wanted, came = expected.astype(float), got.astype(float)
        distance = np.nan_to_num(np.abs(came - wanted), nan=math.inf, posinf=math.inf)
        differs = (expected != got) & ~(np.isnan(wanted) & np.isnan(came))
        if marks is None:
            slack = _NOTICEABLE * np.abs(wanted) if got.dtype in dtypes.FLOATS else -1
            marks = differs & ~(distance <= slack)
        if not marks.any():
            marks = differs
        # Among infinite distances, the largest value says the most.
        farthest = marks & (distance == np.where(marks, distance, 0).max())
        worst = int(np.where(farthest, np.nan_to_num(np.abs(wanted)), -1).argmax())
    fault.index = [int(index) for index in np.unravel_index(worst, got.shape)]
    # The product turns a bool into a number.
    exact = expected.item(worst) * 1, got.item(worst) * 1
    fault.expected, fault.got = map(text.rounded, exact)
    fault.affected = int(np.count_nonzero(marks))
    change = f"becomes {text.number(fault.got)}"
    if fault.expected == fault.got:
        change = f"is off by {text.number(text.rounded(exact[1] - exact[0]))}"
    values = f"about {text.number(fault.expected)} {change}"
    share = f"{fault.affected:,} of {text.counted(got.size, 'value')}"
    return f"{values} at {fault.index} ({share})" if got.size > 1 else values


def merged(causes: list[dict[Event, float]]) -> dict[Event, float]:
    """Return the union of several tensors' causes, each with its largest error."""
    merged: dict[Event, float] = {}
    for each in causes:
        for event, error in each.items():
            if event in merged or len(merged) < _MOST_CAUSES:
                merged[event] = max(error, merged.get(event, 0.0))
    return merged


@dataclass(frozen=True)
class ConstantOperand:
    """A constant input of a node, and what the reference has in its place."""

    tensor: gs.Tensor
    got: Array
    expected: Array


@dataclass(frozen=True)
class NodeComparison:
    """One result of one node in the patched run, beside the reference's."""

    step: Step
    index: int
    # Of the tensors that the result is made from, by name.
    sources: Mapping[str, State]
    pairing: Pairing
    expected: Array
    # The result in FP32, and as the simulator has it.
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
        """Return an input's error. In a sum, it is weighted by that term's share."""
        is_sum = self.node is not None and self.node.op in ("Add", "Sub", "Sum")
        if not (is_sum and source.patched_error and source.expected is not None):
            return source.patched_error
        with np.errstate(all="ignore"):
            term, total = (energy(x) / max(x.size, 1) for x in (source.expected, self.expected))
        return source.patched_error * (math.sqrt(term / total) if term < total < math.inf else 1)

    @property
    def is_low_precision(self) -> bool:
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
        """Return the error before rounding, with these inputs changed."""
        results = self.step.rerun(patched_inputs(self.sources) | dict(changed))
        if results is None:
            return math.inf
        return error_between(self.expected, results[self.index]).error

    def is_helped_by(self, changed: Mapping[str, Array]) -> bool:
        """Whether these other inputs would halve the error before rounding."""
        before = error_between(self.expected, self.exact).error
        return bool(changed) and self.error_with(changed) < before / 2

    def constants(self, most: float = math.inf) -> Iterator[ConstantOperand]:
        """Yield the float constants among the inputs that have at most `most` elements."""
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
                yield ConstantOperand(tensor, got, scaled(expected, fit_scale(expected, got)[0]))


def can_stand_in(expected: Array, like: Array) -> bool:
    """Whether the reference's values can stand in for the candidate's."""
    return like.dtype in dtypes.FLOATS or np.array_equal(as_input(expected, like), expected)


def patched_inputs(sources: Mapping[str, State]) -> dict[str, Any]:
    return {name: each.patched for name, each in sources.items() if each.patched is not each.value}


def ideal_inputs(sources: Mapping[str, State]) -> dict[str, Any]:
    """Return the reference's values of the inputs, or else their patched ones."""
    return patched_inputs(sources) | {
        name: state.expected
        for name, state in sources.items()
        if state.expected is not None and can_stand_in(state.expected, state.value)
    }


def counterpart_of(step: Step, index: int, sources: Mapping[str, State]) -> Array | None:
    """Return a tensor's right value: the reference's, or its node's result on right inputs."""
    output, node = step.outputs[index], step.node
    if not is_numeric(output.value):
        return None
    if output.counterpart is not None:
        was_float, is_float = (x.dtype in dtypes.FLOATS for x in (output.counterpart, output.value))
        return None if was_float and not is_float else output.counterpart
    if node is None or step.kernel is None or output.value.dtype in _QUANTIZED:
        return None
    if any(state.expected is None for state in sources.values()) and node.op != DEQUANTIZE:
        return None
    if walk.op_of(node) in ops.CASTS and keeps_values(node):
        source = sources.get(node.inputs[0].name)
        given = source.expected if source else step.inputs.get(node.inputs[0].name)
        return given if is_numeric(given) else None
    ideal = step.rerun(ideal_inputs(sources))
    return ideal[index] if ideal else None


def inserted_node_of(step: Step, index: int, sources: Mapping[str, State]) -> InsertedNode | None:
    """Return the node behind this output that the reference lacks, if there is one."""
    if step.outputs[index].counterpart is not None or step.node is None or len(sources) != 1:
        return None
    (source,) = sources.values()
    value = step.outputs[index].value
    if not is_numeric(value) or source.expected is None or source.expected.size != value.size:
        return None
    if source.inserted is not None or keeps_values(step.node):
        return source.inserted
    is_float = source.expected.dtype in dtypes.FLOATS
    return InsertedNode(step.node, source.expected) if is_float else None


def exceeds_type(values: Any, tensor: gs.Tensor) -> bool:
    """Whether finite values are too large for a low-precision tensor."""
    if tensor.dtype is None or tensor.dtype not in dtypes.LOW_PRECISION or not is_numeric(values):
        return False
    return bool(dtypes.limits(tensor.dtype)[1] < np.abs(values).max(initial=0) < math.inf)
