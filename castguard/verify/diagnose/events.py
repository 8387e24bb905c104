"""The events that make tensors wrong, and the state of each tensor in a diagnosis."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from castguard.analysis.masks import is_mask_constant
from castguard.base import dtypes
from castguard.base.dtypes import Array
from castguard.base.formats.audit import Fault, Kind
from castguard.base.text import counted, listed, number, rounded
from castguard.graph import walk
from castguard.runtime.session import IterationPath
from castguard.verify.diagnose.lockstep import Lockstep, Step, StepOutput, as_input
from castguard.verify.diagnose.pairing import QUANTIZE, keeps_values
from castguard.verify.error import energy, error_between, is_numeric

_MOST_CAUSES = 64
_LONGEST_ROUTE = 8
# Of an element's magnitude, for it to count among those affected.
_NOTICEABLE = 0.01


@dataclass(eq=False)
class Event:
    """Something that went wrong. It counts as harmless until it reaches a failed output."""

    fault: Fault
    # Too common to mention unless it does harm, like a probability that rounds to zero.
    is_minor: bool = False
    # Where and when its effect first showed. Until it `has_shown`, where it was noticed.
    shown_in: str = ""
    shown_at: IterationPath = ()
    has_shown: bool = False
    # Whether the affected values are all one huge number.
    is_mask: bool = False
    # The error of the tensor at which it happened, and the error that it brings to a failed output.
    error: float = 0.0
    harm: float = 0.0
    # The nodes that its effect passed before it showed, and the one at which it ended.
    route: list[str] = field(default_factory=list)
    absorbed_by: str | None = None

    def pass_through(self, node: gs.Node | None) -> None:
        is_open = not self.has_shown and len(self.route) < _LONGEST_ROUTE
        if is_open and node and node.name not in (self.fault.node, *self.route):
            self.route.append(node.name)

    def row(self) -> Fault:
        """Return the fault as a report shows it, with what became of its effect."""
        fault = self.fault.model_copy()
        if fault.role == "harmless":
            absorbed = self.absorbed_by and f"{self.absorbed_by} absorbs it."
            fault.effect, fault.advice = absorbed or "No failed output shows it.", ""
        elif fault.role == "follower":
            fault.effect = fault.advice = ""
        elif fault.effect and (passed := self.route[:-1]):
            fault.effect = f"Its values go on through {listed(passed, 8)}. {fault.effect}"
        return fault


@dataclass
class LatentFaults:
    """Earlier events that have affected a tensor which is still within the budget."""

    # Huge values that became Inf or were cut short.
    saturated: tuple[Event, ...] = ()
    # Small values that became zero.
    vanished: Event | None = None
    # Whole numbers that lost their last bits.
    coarse: Event | None = None
    # The node that added the most error on the way here, and how much of that is left.
    largest: Event | None = None
    largest_share: float = 0.0
    # A factor that is a power of two, which something has to undo.
    rescaled: Event | None = None


class InsertedNode(NamedTuple):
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
    latent: LatentFaults = field(default_factory=LatentFaults)
    # False where a fault could not be patched, as when an id does not fit the tensor's type.
    is_sound: bool = True
    # Whether patching has left values in it that its type cannot represent.
    is_wide: bool = False
    # For the result of a QuantizeLinear: its step.
    quantizer: Step | None = None
    # For a tensor that the reference lacks: where its route left the reference's.
    inserted: InsertedNode | None = None

    def rejoin(self, sources: Collection["State"]) -> None:
        """Reset the patched value to the candidate's own, keeping the source of the error left."""
        drift = [event for each in sources for event in each.causes if event.is_minor]
        if drift and (left := self.error - self.patched_error) > self.latent.largest_share:
            self.latent.largest, self.latent.largest_share = drift[0], left
        self.patched, self.patched_error, self.is_wide = self.value, self.error, False

    def inherit(self, step: Step, sources: Collection["State"]) -> None:
        """Copy the sources' errors to a sequence or quantized tensor, which cannot be compared."""
        worst = max(sources, key=lambda each: each.patched_error, default=self)
        saturated = tuple(event for each in sources for event in each.latent.saturated)
        self.error = max((each.error for each in sources), default=0.0)
        self.causes = merged(each.causes for each in sources)
        self.patched_error = worst.patched_error
        self.latent = replace(worst.latent, saturated=saturated)
        self.is_sound &= step.kernel is not None or not self.causes
        self.quantizer = step if step.node and step.node.op == QUANTIZE else None


class Sources(dict[str, State]):
    """The states of the tensors that a result is made from, by name."""

    def patched(self) -> dict[str, Any]:
        """Return the values that differ in the patched run."""
        return {name: each.patched for name, each in self.items() if each.patched is not each.value}

    def ideal(self) -> dict[str, Any]:
        """Return the reference's values, or else the patched ones."""
        return self.patched() | {
            name: state.expected
            for name, state in self.items()
            if state.expected is not None and can_stand_in(state.expected, state.value)
        }

    def inserted_node(self, node: gs.Node | None, output: StepOutput) -> InsertedNode | None:
        """Return the node behind this output that the reference lacks, if there is one."""
        if output.counterpart is not None or node is None or len(self) != 1:
            return None
        (source,) = self.values()
        before = source.expected
        if not is_numeric(output.value) or before is None or before.size != output.value.size:
            return None
        if source.inserted is not None or keeps_values(node):
            return source.inserted
        return InsertedNode(node, before) if before.dtype in dtypes.FLOATS else None


@dataclass(frozen=True)
class Result:
    """One result of a node in the patched run. It can be rerun, and events are recorded at it."""

    lockstep: Lockstep
    # The sample's events so far, by tensor, kind and `is_minor`.
    events: dict[tuple[str, str, bool], Event]
    step: Step
    index: int
    sources: Sources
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

    def error_with(self, changed: Mapping[str, Array]) -> float:
        """Return the error before rounding, with these inputs changed."""
        results = self.step.rerun(self.sources.patched() | dict(changed))
        if results is None:
            return math.inf
        return error_between(self.expected, results[self.index]).error

    def is_helped_by(self, changed: Mapping[str, Array]) -> bool:
        """Whether these other inputs would halve the error before rounding."""
        before = error_between(self.expected, self.exact).error
        return bool(changed) and self.error_with(changed) < before / 2

    def record(
        self,
        kind: Kind,
        text: str,
        advice: str,
        marks: Array | None = None,
        expected: Array | None = None,
        got: Array | None = None,
        at: gs.Tensor | None = None,
        is_minor: bool = False,
        **fields: Any,
    ) -> Event:
        """Record an event at this result or at `at`, unless an earlier iteration has. Return it."""
        tensor, iterations = at or self.tensor, self.step.iterations
        if (key := (tensor.name, kind, is_minor)) in self.events:
            return self.events[key]
        expected = self.expected if expected is None else expected
        got = self.got if got is None else got
        fields = {"role": "harmless", **fields, **_worst_of(text, expected, got, marks)}
        fault = fault_at(tensor, kind, advice=advice, size=got.size, **fields)
        for node, index in zip(self.lockstep.places[tensor.name].owners, iterations, strict=False):
            which = walk.BRANCHES[index] if node.op == "If" else f"iteration {index}"
            fault.inside.append(f"{node.op} {node.name!r}, {which}")
        # For an added node, the reference's is that whose result it converts.
        pairing = self.lockstep.pairing
        paired = pairing.tensors.get(tensor.name)
        counterpart = pairing.nodes.get(fault.node or "") or (paired and walk.producer(paired))
        if counterpart and counterpart.name != fault.node:
            fault.reference_node = counterpart.name
        self.events[key] = event = Event(fault, is_minor, self.tensor.name, iterations)
        if kind in ("overflow", "saturation") and marks is not None:
            event.is_mask = is_mask_constant(expected[marks])
        return event

    def show(self, event: Event) -> None:
        """Record this result as the place where an event passes the budget, if it is the first."""
        if not event.has_shown and event.shown_in != self.tensor.name:
            event.pass_through(self.node)
            where = f"{self.node.op} {self.node.name!r}" if self.node else repr(self.tensor.name)
            detail = _worst_of("there", self.expected, self.got)["detail"].replace(":", "", 1)
            event.fault.effect = f"It shows at {where}; {detail[0].lower()}{detail[1:]}"
            event.shown_in, event.shown_at = self.tensor.name, self.step.iterations
        event.has_shown = True


def fault_at(tensor: gs.Tensor, kind: Kind, detail: str, advice: str, **fields: Any) -> Fault:
    """Return a fault of a tensor and of its node: a cause, unless `fields` say otherwise."""
    node = walk.producer(tensor)
    fields = {"role": "cause", "sample": "", "type": dtypes.name_of(tensor.dtype)} | fields
    fields |= {"node": node.name, "op": node.op} if node else {"node": None, "op": None}
    return Fault(kind=kind, tensor=tensor.name, detail=detail, advice=advice, **fields)


def _worst_of(text: str, expected: Array, got: Array, marks: Array | None = None) -> dict[str, Any]:
    """Return a fault's fields on the worst marked element. In `detail`, it follows `text`."""
    if expected.shape != got.shape or not got.size:
        shapes = f"{list(got.shape)} where the reference has {list(expected.shape)}"
        return {"detail": f"Its shape is {shapes}."}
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
    index, affected = list(map(int, np.unravel_index(worst, got.shape))), int(marks.sum())
    # The product turns a bool into a number.
    exact = expected.item(worst) * 1, got.item(worst) * 1
    old, new = map(rounded, exact)
    change = f"becomes {number(new)}"
    if old == new:
        change = f"is off by {number(rounded(exact[1] - exact[0]))}"
    place = f" at {index} ({affected:,} of {counted(got.size, 'value')})" if got.size > 1 else ""
    detail = f"{text}: about {number(old)} {change}{place}."
    return {"detail": detail, "index": index, "expected": old, "got": new, "affected": affected}


def merged(causes: Iterable[dict[Event, float]]) -> dict[Event, float]:
    """Return the union of several tensors' causes, each with its largest error."""
    merged: dict[Event, float] = {}
    for each in causes:
        for event, error in each.items():
            if event in merged or len(merged) < _MOST_CAUSES:
                merged[event] = max(error, merged.get(event, 0.0))
    return merged


def can_stand_in(expected: Array, like: Array) -> bool:
    """Whether the reference's values can stand in for the candidate's."""
    return like.dtype in dtypes.FLOATS or np.array_equal(as_input(expected, like), expected)
