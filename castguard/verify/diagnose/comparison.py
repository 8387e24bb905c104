"""The state of each tensor in a diagnosis, and the events that made it wrong."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.dtypes import Array
from castguard.base.formats.audit import Fault, Kind
from castguard.graph import walk
from castguard.runtime.session import IterationPath
from castguard.verify.diagnose.lockstep import Step, as_input
from castguard.verify.diagnose.pairing import QUANTIZE

_MOST_CAUSES = 64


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
        """Reset the patched value to the candidate's own, keeping the source of the error left."""
        drift = [event for each in sources for event in each.causes if event.is_minor]
        if drift and (left := self.error - self.patched_error) > self.latent.largest_share:
            self.latent = replace(self.latent, largest=drift[0], largest_share=left)
        self.patched, self.patched_error, self.is_wide = self.value, self.error, False

    def inherit(self, step: Step, sources: Collection["State"]) -> None:
        """Copy the sources' errors to a sequence or quantized tensor, which cannot be compared."""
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


def merged(causes: list[dict[Event, float]]) -> dict[Event, float]:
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


def patched_inputs(sources: Mapping[str, State]) -> dict[str, Any]:
    return {name: each.patched for name, each in sources.items() if each.patched is not each.value}


def ideal_inputs(sources: Mapping[str, State]) -> dict[str, Any]:
    """Return the reference's values of the inputs, or else their patched ones."""
    return patched_inputs(sources) | {
        name: state.expected
        for name, state in sources.items()
        if state.expected is not None and can_stand_in(state.expected, state.value)
    }
