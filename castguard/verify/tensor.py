"""The default for an output that no task claims: each of its parts, in the terms that suit it."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from castguard.base import dtypes
from castguard.base.dtypes import Array
from castguard.verify.channels import ChannelPool
from castguard.verify.criteria import energy, ratio_of_energies
from castguard.verify.meters import (
    MASK_GAP,
    SMALLEST_MASK,
    Meter,
    Mismatch,
    Outputs,
    OutputVerdict,
    as_array,
    comparable,
)
from castguard.verify.parts import Meaning
from castguard.verify.tasks.base import Tolerances

# The key of the suppressed logits, beside the numbers of the sources.
_SUPPRESSED = -1
# A part's scale is this quantile over the samples. Blank samples may be many, and outliers few.
_TYPICAL = 0.75
# The root mean square of a probability's error may be this share of its worst.
_MEAN_SHARE = 1 / 6

# By part: the mean square of its values in a typical sample.
Scales = Mapping[int, float]


def split(values: Array, meaning: Meaning, numbers: Array | None) -> Iterator[tuple[int, Any]]:
    """Each part's key, and the index that selects its elements."""
    suppressed = _suppressed(values, meaning.mask_level)
    if suppressed is not None:
        numbers = np.where(suppressed, _SUPPRESSED, 0 if numbers is None else numbers)
    if numbers is None:
        yield 0, ...
    else:
        yield from ((key, numbers == key) for key in np.unique(numbers).tolist())


def _suppressed(values: Array, level: float) -> Array | None:
    """Where the graph shows no mask, values far below all the others are taken for one."""
    if values.min(initial=0) > max(level, -SMALLEST_MASK):
        return None
    if (marks := values < level).any():
        return marks
    marks = values <= -SMALLEST_MASK
    is_apart = np.abs(values[~marks]).max(initial=0) * MASK_GAP <= -values[marks].max(
        initial=-np.inf
    )
    return marks if marks.any() and is_apart else None


class ScaleSurvey:
    """Gathers the scales of one output's parts."""

    def __init__(self, meaning: Meaning) -> None:
        self._meaning = meaning
        self.powers: dict[int, list[float]] = defaultdict(list)

    def add(self, values: Array, numbers: Array | None) -> None:
        for key, index in split(values, self._meaning, numbers):
            part = values[index]
            if not math.isfinite(total := energy(part)):
                total = energy(part[np.isfinite(part)])
            if total:
                self.powers[key].append(total / part.size)

    def scales(self, others: "ScaleSurvey") -> Scales:
        """Over the samples of both."""
        return {
            key: float(
                np.quantile(self.powers[key] + others.powers[key], _TYPICAL, method="higher")
            )
            for key in {*self.powers, *others.powers}
        }


class _Figure(NamedTuple):
    ratio: float
    sample: int
    text: str


class TensorMeter(Meter):
    """Unless it `decides`, it measures the error for the report, and only NaN or Inf fails."""

    def __init__(
        self,
        name: str,
        unit: str,
        meaning: Meaning,
        numbers: Callable[[int, Any], Array | None],
        scales: Scales,
        tolerances: Tolerances,
        decides: bool = True,
    ) -> None:
        super().__init__((name,), unit)
        self._meaning, self._numbers, self._scales = meaning, numbers, scales
        self._tolerances, self._decides = tolerances, decides
        self._error, self._worst = 0.0, _Figure(-1, 0, "equal")
        self._pool = ChannelPool()

    def _measure(self, sample: int, reference: Outputs, candidate: Outputs) -> float:
        expected, got = as_array(reference[self.names[0]]), as_array(candidate[self.names[0]])
        is_float = expected.dtype in dtypes.FLOATS
        if not self._decides and (not is_float or expected.shape != got.shape):
            return 0.0
        wide = np.promote_types(expected.dtype, dtypes.FP32) if is_float else None
        first, second = comparable(expected, got, wide)
        if not first.size:
            return 0.0
        # The elements of a sequence are numbered too, but share one source.
        kinds = self._meaning.kinds
        figures, pooled = [], np.zeros(first.shape, bool)
        numbers = self._numbers(sample, reference[self.names[0]])
        for key, index in split(first, self._meaning, numbers):
            kind = "values" if key == _SUPPRESSED else kinds[min(key, len(kinds) - 1)]
            figures += self._figures(key, kind, first[index], second[index])
            pooled[index] = kind == "values" and key != _SUPPRESSED
        if not self._decides:
            return 0.0
        if pooled.any():
            # Where the graph tells nothing of a part's inside, channels of unlike scale may.
            self._pool.add(*(x if pooled.all() else x * pooled for x in (first, second)))
        ratio, text = max(figures, default=(0.0, "equal"))
        if ratio > self._worst.ratio:
            self._worst = _Figure(ratio, sample, f"{text}, worst in {self.unit} {sample}")
        return ratio

    def _figures(self, key: int, kind: str, first: Array, second: Array) -> list[tuple[float, str]]:
        allowed, difference = self._tolerances, first - second
        squares = energy(difference)
        error = ratio_of_energies(
            squares, max(energy(first), self._scales.get(key, 0) * first.size)
        )
        self._error = max(self._error, error)
        if kind == "whole" and self._decides and (wrong := np.count_nonzero(difference)):
            raise Mismatch(f"{wrong:,} of {first.size:,} whole numbers differ", wrong / first.size)
        if kind in ("values", "whole"):
            return [
                (error / allowed.error, f"relative error {error:.2g} (limit {allowed.error:g})")
            ]
        off, limit = np.abs(difference), allowed.probability
        # Few values are no average. Together they may be as far off as one alone.
        mean_limit = limit * max(_MEAN_SHARE, first.size**-0.5)
        figures = [
            ("at most", float(off.max()), limit),
            ("on average", math.sqrt(squares / first.size), mean_limit),
        ]
        if kind == "distribution":
            # Among many classes, each probability is too small for the other limits to see.
            moved = float(off.sum() / max(first.sum(), 1)) / 2
            figures.append(("in all", moved, limit / 2))
        return [
            (figure / most, f"probabilities off by {figure:.2g} {how} (limit {most:.2g})")
            for how, figure, most in figures
        ]

    def _verdict(self, name: str) -> OutputVerdict:
        (ratio, sample, text), limit = self._worst, self._tolerances.error
        group = self._pool.worst()
        if group and group.error / limit > ratio:
            ratio = group.error / limit
            text = f"relative error {group.error:.2g} (limit {limit:g}), worst in {group.place}"
            text += f" and in {self.unit} {sample}"
        error = max(self._error, group.error if group else 0.0)
        return OutputVerdict(name, error, max(ratio, 0.0), sample, text if self._decides else "")
