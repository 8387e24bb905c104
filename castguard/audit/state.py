"""What a diagnosis knows about each live tensor, and about each thing that went wrong."""

from dataclasses import dataclass, field
from typing import Any

from castguard.dtypes import Array
from castguard.probes.lockstep import Step
from castguard.report.audit_schema import Fault
from castguard.runtime.stepper import Turns


@dataclass(eq=False)
class Event:
    """It is harmless until its effect is seen to reach a failed output."""

    fault: Fault
    # Too common to mention unless it does harm, like a probability that rounds to zero.
    is_minor: bool = False
    # The error of the tensor at which it happened.
    error: float = 0.0
    # The nodes that its effect passed before it showed, and where and when it did.
    route: list[str] = field(default_factory=list)
    shown_in: str | None = None
    shown_at: Turns = ()
    absorbed_by: str | None = None


@dataclass(frozen=True)
class Suspects:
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
class State:
    """A tensor in two runs: the candidate's own, and one in which each fault is mended at once.

    What goes wrong in the mended run is a fault of its own. The rest only follows.
    """

    value: Any
    mended: Any
    # The reference's value, at the candidate's scale.
    expected: Array | None = None
    error: float = 0.0
    mended_error: float = 0.0
    # The events that made `value` wrong, each with how much error it still accounts for.
    causes: dict[Event, float] = field(default_factory=dict)
    suspects: Suspects = Suspects()
    # False where a fault could not be mended, as when an id does not fit the tensor's type.
    is_sound: bool = True
    # Whether mending has left values in it that its type cannot hold.
    is_wide: bool = False
    # For the result of a QuantizeLinear: its step.
    quantizer: Step | None = None
