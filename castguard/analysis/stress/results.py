"""The stress test's records: its inputs, and what the FP32 model did on them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from castguard.runtime.batching import Feed

Kind = Literal[
    "scaled up",
    "scaled down",
    "silent",
    "shifted",
    "masked",
    "zeroed",
    "rows",
    "longer",
    "switched",
    "extreme",
]
MASKING: tuple[Kind, ...] = ("masked", "zeroed")
# For these, a compute-heavy op goes to FP32 only if an output is seen to break.
LENIENT: tuple[Kind, ...] = (*MASKING, "extreme")
# Users really send these: silence, an empty row in a batch, and another setting.
SENT: tuple[Kind, ...] = (*MASKING, "silent", "switched")


class StressCase(NamedTuple):
    """A stress input and, once the FP32 model has run it, its outputs."""

    kind: Kind
    # It completes "on ...", as in "a silent input".
    label: str
    feed: Feed
    expected: Mapping[str, Any] = {}


class StressRange(NamedTuple):
    """The least and greatest finite value of a tensor on one stress input."""

    low: float
    high: float
    kind: Kind
    label: str
    # Beyond that input, the values grow with this power of its magnitude or its length.
    power: float = 0.0

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high, 0)

    def times(self, factor: float) -> "StressRange":
        return self._replace(low=self.low * factor, high=self.high * factor)


@dataclass
class StressTest:
    """The stress test of one graph. Each tensor's stress ranges are in its `Stats`."""

    cases: list[StressCase] = field(default_factory=list)
    # By label: the stress inputs that gave ranges, with or without a case.
    kinds: dict[str, Kind] = field(default_factory=dict)
    # By label: why the input was left out.
    dropped: dict[str, str] = field(default_factory=dict)
    # The greatest length that the ranges cover, and the greatest that ran.
    longest: int = 0
    longest_run: int = 0
    # For all the cases, once, in FLOPs.
    work_of_simulating: float = 0.0
    # By label: the nodes that only this input reached.
    reached: dict[str, set[str]] = field(default_factory=dict)
    # The products that add more terms on a longer input, with whether their results then grow.
    longer_sums: dict[str, bool] = field(default_factory=dict)
    # The inputs that are scaled.
    signals: Collection[str] = ()
