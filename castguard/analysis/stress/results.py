"""What variants of the calibration data showed of the inputs that it does not hold."""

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
# A heavy op gives up its low precision to these only if an output is seen to suffer.
LENIENT: tuple[Kind, ...] = ("masked", "zeroed", "extreme")


class StressInput(NamedTuple):
    kind: Kind
    # It completes "on ...", as in "a silent input".
    label: str
    feed: Feed


class StressRange(NamedTuple):
    """The least and greatest finite value of a tensor on one variant."""

    low: float
    high: float
    kind: Kind
    label: str
    # Beyond the variant, the values grow with this power of the loudness or the length.
    power: float = 0.0

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high, 0)

    def times(self, factor: float) -> "StressRange":
        return self._replace(low=self.low * factor, high=self.high * factor)


class StressCase(NamedTuple):
    """A variant that the FP32 model ran, with its float outputs."""

    variant: StressInput
    expected: dict[str, Any]


@dataclass
class StressTest:
    """The variants of one graph. Each tensor's extents are in its `Stats`."""

    trials: list[StressCase] = field(default_factory=list)
    # By label: the variants that gave ranges, with or without a trial.
    kinds: dict[str, Kind] = field(default_factory=dict)
    # By label: why the variant was left out.
    dropped: dict[str, str] = field(default_factory=dict)
    # The sample that most variants are made from.
    seed: Feed = field(default_factory=dict)
    # The root mean square of each float output on the calibration data.
    usual: dict[str, float] = field(default_factory=dict)
    # The greatest length that the ranges cover, and the greatest that ran.
    longest: int = 0
    longest_run: int = 0
    # For all the trials, once, in FLOPs.
    work_of_simulating: float = 0.0
    # The nodes that only a variant reached.
    reached: list[str] = field(default_factory=list)
