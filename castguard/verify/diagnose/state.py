"""What a diagnosis knows about each live tensor, and about each thing that went wrong."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import onnx_graphsurgeon as gs

from castguard.base.dtypes import Array
from castguard.base.formats.audit import Fault
from castguard.runtime.stepper import IterationPath
from castguard.verify.diagnose.lockstep import Step
from castguard.verify.diagnose.pairing import QUANTIZE

_MOST_CAUSES = 64


@dataclass(eq=False)
class Event:
    """It is harmless until its effect is seen to reach a failed output."""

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
    """Earlier events whose traces a tensor bears, though it is still within the budget."""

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


@dataclass(frozen=True)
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
    # Whether patching has left values in it that its type cannot hold.
    is_wide: bool = False
    # For the result of a QuantizeLinear: its step.
    quantizer: Step | None = None
    # For a tensor that the reference lacks: where its route left the reference's.
    inserted: InsertedNode | None = None


def merged(causes: list[dict[Event, float]]) -> dict[Event, float]:
    merged: dict[Event, float] = {}
    for each in causes:
        for event, error in each.items():
            if event in merged or len(merged) < _MOST_CAUSES:
                merged[event] = max(error, merged.get(event, 0.0))
    return merged


def rejoined(state: State, sources: Mapping[str, State]) -> State:
    """The state with its two runs made one again. Error that has only ebbed still counts."""
    latent, left = state.latent, state.error - state.patched_error
    drift = [event for each in sources.values() for event in each.causes if event.is_minor]
    if drift and left > latent.largest_share:
        latent = replace(latent, largest=drift[0], largest_share=left)
    return replace(
        state, patched=state.value, patched_error=state.error, latent=latent, is_wide=False
    )


def uncompared(step: Step, state: State, sources: Mapping[str, State]) -> State:
    """The state of a sequence or quantized tensor: as right or wrong as its sources."""
    states = list(sources.values())
    worst = max(states, key=lambda each: each.patched_error, default=state)
    causes = merged([each.causes for each in states])
    saturated = tuple(event for each in states for event in each.latent.saturated)
    return replace(
        state,
        error=max((each.error for each in states), default=0.0),
        patched_error=worst.patched_error,
        causes=causes,
        latent=replace(worst.latent, saturated=saturated),
        is_sound=state.is_sound and (step.kernel is not None or not causes),
        quantizer=step if step.node and step.node.op == QUANTIZE else None,
    )
