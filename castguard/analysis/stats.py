"""Running statistics of a tensor, in constant memory."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from castguard.analysis.stress.results import StressRange
from castguard.analysis.sweep import Sweep, sweep
from castguard.base import dtypes
from castguard.base.dtypes import Array
from castguard.base.formats.probes import Distribution
from castguard.base.text import outward
from castguard.base.threads import in_parts

# It bounds the copies that other types, NaN and Inf need.
_CHUNK = 2**20
_WORTH_A_THREAD = 2**18
_EXPONENT_BIAS = 127
_NOT_FINITE = 255
_EXACT_IN_FP32 = 2**24


@dataclass
class Stats:
    """A tensor's statistics, of its finite values but for `nans` and `infs`. Integers are exact."""

    count: int = 0
    minimum: float = math.inf
    maximum: float = -math.inf
    smallest_nonzero: float = math.inf
    mean: float = 0.0
    squared_deviation: float = 0.0
    zeros: int = 0
    nans: int = 0
    infs: int = 0
    # Non-zero values, by their FP32 exponent field.
    exponents: Array = field(default_factory=lambda: np.zeros(_NOT_FINITE + 1, np.int64))
    # The ranges on stress inputs. They are not part of the figures above.
    stress_ranges: tuple[StressRange, ...] = ()
    # The typical value on the most scaled-down stress input, if a later node amplifies it.
    scaled_down_rms: float = 0.0

    @classmethod
    def of(cls, values: Array) -> "Stats":
        stats = cls()
        stats.add(values)
        return stats

    @property
    def magnitude(self) -> float:
        return max(-self.minimum, self.maximum, 0)

    @property
    def spread(self) -> float:
        """The standard deviation."""
        return math.sqrt(self.squared_deviation / self.count) if self.count else 0.0

    @property
    def typical(self) -> float:
        """The root mean square of the non-zero values, or 0 if there are none."""
        nonzero = self.count - self.zeros
        energy = self.squared_deviation + self.count * self.mean * self.mean
        return math.sqrt(energy / nonzero) if nonzero else 0.0

    def histogram(self) -> dict[int, int]:
        """Return how many magnitudes lie in [2**e, 2**(e + 1)), for each e that has any."""
        used = np.flatnonzero(self.exponents)
        return {int(index) - _EXPONENT_BIAS: int(self.exponents[index]) for index in used}

    def distribution(self) -> Distribution:
        """Return what a report shows of the values. The extremes are rounded outward."""
        low, high = outward(self.minimum, self.maximum) if self.count else (None, None)
        return Distribution(
            count=self.count,
            minimum=low,
            maximum=high,
            zeros=self.zeros,
            nans=self.nans,
            infs=self.infs,
            exponents=self.histogram(),
        )

    def scaled(self, exponent: int) -> "Stats":
        """Return the statistics of the same values times 2**exponent."""
        factor = 2.0**exponent
        shifted = np.zeros_like(self.exponents)
        places = np.clip(np.arange(len(shifted)) + exponent, 0, _NOT_FINITE - 1)
        np.add.at(shifted, places, self.exponents)
        return replace(
            self,
            minimum=self.minimum * factor,
            maximum=self.maximum * factor,
            smallest_nonzero=self.smallest_nonzero * factor,
            mean=self.mean * factor,
            squared_deviation=self.squared_deviation * factor * factor,
            exponents=shifted,
            stress_ranges=tuple(each.times(factor) for each in self.stress_ranges),
            scaled_down_rms=self.scaled_down_rms * factor,
        )

    def add(self, values: Array) -> None:
        flat = values.ravel()

        def sweep_part(part: slice) -> list[tuple[Array, Sweep]]:
            starts = range(part.start, part.stop, _CHUNK)
            chunks = (flat[start : min(start + _CHUNK, part.stop)] for start in starts)
            return [(chunk, sweep(_nearest_fp32(chunk))) for chunk in chunks]

        for part in in_parts(sweep_part, flat.size, flat.size // _WORTH_A_THREAD):
            for chunk, found in part:
                self._add_chunk(chunk, found)

    def _add_chunk(self, chunk: Array, found: Sweep) -> None:
        if found.exponents[_NOT_FINITE]:
            finite, nans = chunk[np.isfinite(chunk)], int(np.isnan(chunk).sum())
            self.nans += nans
            self.infs += chunk.size - finite.size - nans
            self.add(finite)
            return
        low, high, offset = found.minimum, found.maximum, found.total / chunk.size
        mean, squares = float(chunk[0]) + offset, max(found.squares - offset * found.total, 0)
        if chunk.dtype.kind in "iu" or chunk.dtype == dtypes.FP64:
            low, high = chunk.min().item(), chunk.max().item()
            if max(-low, high) > _EXACT_IN_FP32 or chunk.dtype == dtypes.FP64:
                with np.errstate(over="ignore"):
                    mean, squares = float(chunk.mean()), float(chunk.var()) * chunk.size
        self.minimum, self.maximum = min(self.minimum, low), max(self.maximum, high)
        self.smallest_nonzero = min(self.smallest_nonzero, found.smallest_nonzero)
        self.exponents += found.exponents
        self.exponents[0] -= int(found.zeros)
        self.zeros += int(found.zeros)
        total, shift = self.count + chunk.size, mean - self.mean
        self.squared_deviation += squares + shift * shift * self.count * chunk.size / total
        self.mean += shift * chunk.size / total
        self.count = total


def _nearest_fp32(values: Array) -> Array:
    """Convert to FP32. What is finite stays so."""
    if values.dtype == dtypes.FP64:
        values = np.where(np.isinf(values), values, values.clip(*dtypes.limits(dtypes.FP32)))
    return values.astype(np.float32, copy=False)
