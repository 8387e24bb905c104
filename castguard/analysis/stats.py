"""Running statistics of a tensor, in constant memory."""

import math
import threading
from dataclasses import dataclass, field, replace

import numpy as np

from castguard.analysis.stress.results import StressRange
from castguard.base import dtypes
from castguard.base.dtypes import Array
from castguard.base.threads import in_parts

# Small enough that the several sweeps over a chunk stay in the processor's cache.
_CHUNK = 2**17
_WORTH_A_THREAD = 2**17
_WORTH_PAIRS = 2**15
_EXPONENT_BIAS = 127
_NOT_FINITE = 255
# Squares of magnitudes in this interval neither overflow nor vanish in an FP32 sum.
_SAFE_TO_SQUARE = (1e-12, 1e15)


class _Scratch(threading.local):
    """Reused buffers. New ones of this size cost more in page faults than the arithmetic."""

    def __init__(self) -> None:
        self.words = np.empty(_CHUNK, np.uint32)
        self.fields = np.empty(_CHUNK, np.uint8)


_SCRATCH = _Scratch()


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
        flat = values.reshape(-1)
        if flat.size < 2 * _WORTH_A_THREAD:
            self._add_flat(flat)
            return

        def of_part(part: slice) -> Stats:
            (stats := Stats())._add_flat(flat[part])
            return stats

        for other in in_parts(of_part, flat.size, flat.size // _WORTH_A_THREAD):
            self._merge(other)

    def _add_flat(self, flat: Array) -> None:
        for start in range(0, flat.size, _CHUNK):
            self._add_chunk(flat[start : start + _CHUNK])

    def _merge(self, other: "Stats") -> None:
        self.minimum = min(self.minimum, other.minimum)
        self.maximum = max(self.maximum, other.maximum)
        self.smallest_nonzero = min(self.smallest_nonzero, other.smallest_nonzero)
        self.zeros += other.zeros
        self.nans += other.nans
        self.infs += other.infs
        self.exponents += other.exponents
        if other.count:
            self._add_moments(other.count, other.mean, other.squared_deviation)

    def _add_chunk(self, chunk: Array) -> None:
        if chunk.dtype in dtypes.LOW_PRECISION or chunk.dtype.kind == "b":
            chunk = chunk.astype(np.float32)
        low, high = chunk.min().item(), chunk.max().item()
        if not (math.isfinite(low) and math.isfinite(high)):
            finite, nans = chunk[np.isfinite(chunk)], int(np.isnan(chunk).sum())
            self.nans += nans
            self.infs += chunk.size - finite.size - nans
            self._add_flat(finite)
            return
        self.minimum, self.maximum = min(self.minimum, low), max(self.maximum, high)
        if chunk.dtype == dtypes.FP32:
            self._add_magnitudes(chunk)
        else:
            limit = dtypes.limits(dtypes.FP32)[1]
            self._add_magnitudes(chunk.astype(np.float64).clip(-limit, limit).astype(np.float32))
        is_safe = _SAFE_TO_SQUARE[0] < max(-low, high) < _SAFE_TO_SQUARE[1]
        exact = chunk if is_safe and chunk.dtype == dtypes.FP32 else chunk.astype(float)
        mean = float(np.einsum("i->", exact)) / chunk.size
        room = _SCRATCH.words[: chunk.size].view(np.float32) if exact is chunk else exact
        deviations = np.subtract(exact, mean, out=room)
        self._add_moments(chunk.size, mean, float(np.einsum("i,i->", deviations, deviations)))

    def _add_magnitudes(self, chunk: Array) -> None:
        bits, fields = _SCRATCH.words[: chunk.size], _SCRATCH.fields[: chunk.size]
        np.bitwise_and(chunk.view(np.uint32), np.uint32(0x7FFFFFFF), out=bits)
        np.right_shift(bits, np.uint32(23), out=fields, casting="unsafe")
        zeros = bits.size - int(np.count_nonzero(bits))
        self.exponents += _count_bytes(fields)
        self.exponents[0] -= zeros
        self.zeros += zeros
        if zeros < bits.size:
            # Subtracting one wraps zero to the top, out of the minimum's way.
            bits -= np.uint32(1)
            least = np.uint32(bits.min() + 1).view(np.float32)
            self.smallest_nonzero = min(self.smallest_nonzero, float(least))

    def _add_moments(self, count: int, mean: float, squared_deviation: float) -> None:
        total, shift = self.count + count, mean - self.mean
        self.squared_deviation += squared_deviation + shift * shift * self.count * count / total
        self.mean += shift * count / total
        self.count = total


def _count_bytes(values: Array) -> Array:
    """Count how often each byte occurs. This is the slowest step, so it counts pairs."""
    if values.size < _WORTH_PAIRS or values.size % 2:
        return np.bincount(values, minlength=256)
    highest = int(values.max())
    pairs = np.bincount(values.view(np.uint16), minlength=256 * (highest + 1)).reshape(-1, 256)
    by_row = np.einsum("ij->i", pairs[:, : highest + 1])
    counts: Array = pairs[np.flatnonzero(by_row)].sum(0)
    counts[: highest + 1] += by_row
    return counts
