"""Judge an output over the samples of a set: by stated budgets, or by default as a tensor."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np

from castguard.analysis.masks import masks_in
from castguard.analysis.meaning import SUPPRESSED, PartMaps, as_array
from castguard.base import dtypes
from castguard.base.dtypes import FP32, Array
from castguard.base.options import DEFAULT_MAX_ERROR
from castguard.verify.criteria import REFUSED, Criterion, MaxError
from castguard.verify.error import ChannelPool, energy, in_chunks, relative_error
from castguard.verify.eval_set import EvalSet
from castguard.verify.scales import Scale

# The root mean square of a probability's error may be this share of its worst.
_MEAN_SHARE = 1 / 6
# Up to so many channels are quantities with units of their own, each on its own level.
_FEW_CHANNELS = 16
# Sums in another order differ by this share.
_ROUNDING = 1e-5

Outputs = Mapping[str, Any]


@dataclass(frozen=True)
class Tolerances:
    """The default limits. All follow from the format's limit on the relative error."""

    error: float
    # Whether tasks are judged over the whole set, as a quantized model's are.
    is_pooled: bool = False

    @property
    def slack(self) -> float:
        """The factor on FP16's limits. It grows slowly, so that real damage still fails."""
        return math.sqrt(self.error / DEFAULT_MAX_ERROR["fp16"])

    @property
    def probability(self) -> float:
        return 0.03 * self.slack

    @property
    def log_odds(self) -> float:
        """The same limit as `probability` where that is one half."""
        return 4 * self.probability

    @property
    def variation(self) -> float:
        """The limit on an error against an output's variation, with its level taken off."""
        return 0.05 * self.slack


@dataclass(frozen=True)
class OutputVerdict:
    """The result for one output. `error` is relative L2. A `budget_ratio` above 1 fails."""

    name: str
    error: float
    budget_ratio: float
    worst_sample: int
    detail: str
    # The task that judged it, and the result in that task's words.
    task: str | None = None
    figure: str = ""
    # False if NaN or Inf appeared or vanished.
    is_finite: bool = True
    # The figure of each criterion that was stated for it, over all samples.
    measured: tuple[float, ...] = ()
    # What the data has too few of for a pooled figure to be trusted.
    too_few: str = ""

    @property
    def passed(self) -> bool:
        return self.budget_ratio <= 1

    @property
    def text(self) -> str:
        return self.detail if self.task == "metric" else f"output {self.name!r}: {self.detail}"


class Mismatch(Exception):
    """The candidate is wrong in a way that no tolerance covers, in this share of its values."""

    def __init__(self, detail: str, share: float = 1.0, is_finite: bool = True) -> None:
        super().__init__(detail)
        self.share, self.is_finite = share, is_finite

    @classmethod
    def of(cls, wrong: Any, size: int, what: str, is_finite: bool = True) -> Self:
        return cls(f"{wrong:,} of {size:,} {what}", float(wrong / size), is_finite)

    @classmethod
    def of_shape(cls, expected: Array, got: Array) -> Self:
        return cls(f"shape {list(got.shape)} where the reference has {list(expected.shape)}")


class Meter(ABC):
    """Judges some outputs over the samples of one set."""

    def __init__(self, names: tuple[str, ...], data: EvalSet) -> None:
        self.names, self._data = names, data
        self._fault: tuple[float, int, str] | None = None
        self._is_finite = True

    def add(self, sample: int, reference: Outputs, got: Outputs, seen: Outputs) -> float:
        """Measure a sample, and return its budget ratio. `got` is `seen` without its near-ties."""
        try:
            return self._measure(sample, reference, got, seen)
        except Mismatch as mismatch:
            self._is_finite &= mismatch.is_finite
            ratio = REFUSED * (1 + mismatch.share)
            if self._fault is None or ratio > self._fault[0]:
                self._fault = ratio, sample, f"{mismatch} in {self._data.unit} {sample}"
            return ratio

    def verdicts(self) -> list[OutputVerdict]:
        if self._fault is None:
            return list(map(self._verdict, self.names))
        is_finite = self._is_finite
        return [OutputVerdict(n, math.inf, *self._fault, is_finite=is_finite) for n in self.names]

    @abstractmethod
    def _measure(self, sample: int, reference: Outputs, got: Outputs, seen: Outputs) -> float:
        """Return the sample's budget ratio. Raises Mismatch."""

    @abstractmethod
    def _verdict(self, name: str) -> OutputVerdict: ...


def comparable(reference: Any, candidate: Any, dtype: dtypes.DType | None) -> tuple[Array, Array]:
    """Return both in `dtype`, with zeros for the NaNs and Infs that they share. Raises Mismatch.

    Without a `dtype`, they must be equal, and come back empty.
    """
    reference, candidate = as_array(reference), as_array(candidate)
    if reference.shape != candidate.shape:
        raise Mismatch.of_shape(reference, candidate)
    if dtype is None or reference.dtype not in dtypes.NUMBERS:
        if wrong := int(np.count_nonzero(reference != candidate)):
            raise Mismatch.of(wrong, reference.size, "values differ")
        return np.zeros(0), np.zeros(0)
    first, second = dtypes.convert(reference, dtype), dtypes.convert(candidate, dtype)
    if math.isfinite(energy(first) + energy(second)):
        return first, second
    special = ~(np.isfinite(first) & np.isfinite(second))
    same = (first == second) | (np.isnan(first) & np.isnan(second))
    if wrong := int(np.count_nonzero(special & ~same)):
        is_new = (special & np.isfinite(first)).any()
        what = "are NaN or Inf" if is_new else "differ where the reference has NaN or Inf"
        raise Mismatch.of(wrong, first.size, f"values {what}", is_finite=False)
    return np.where(special, 0, first), np.where(special, 0, second)


class StatedMeter(Meter):
    """Judges an output by the criteria that the user stated for it."""

    def __init__(self, name: str, criteria: list[Criterion], data: EvalSet) -> None:
        super().__init__((name,), data)
        self._criteria = criteria
        # By sample: the figure of each criterion.
        self._figures: dict[int, list[float]] = {}
        self._error = 0.0
        self._pool = ChannelPool()

    def _measure(self, sample: int, reference: Outputs, got: Outputs, seen: Outputs) -> float:
        (name,) = self.names
        expected = as_array(reference[name])
        # A relative error is summed in FP64 as it is. Other criteria are promised FP64 arrays.
        is_plain = expected.dtype == FP32 and {*map(type, self._criteria)} == {MaxError}
        first, second = comparable(expected, got[name], FP32 if is_plain else dtypes.FP64)
        if expected.dtype not in dtypes.NUMBERS:
            return 0.0
        error = relative_error(first, second, masks=masks_in(first))
        self._error = max(self._error, error)
        self._pool.add(first, second)
        self._figures[sample] = figures = [
            error if isinstance(c, MaxError) else c.measure(first, second) for c in self._criteria
        ]
        return max(c.result(x)[0] for c, x in zip(self._criteria, figures, strict=True))

    def _verdict(self, name: str) -> OutputVerdict:
        if not (samples := list(self._figures)):
            return OutputVerdict(name, 0.0, 0.0, 0, "equal")
        (group_error, channels), results, measured = self._pool.worst(), [], []
        for criterion, *figures in zip(self._criteria, *self._figures.values(), strict=True):
            sample = samples[int(np.argmax([criterion.result(f)[0] for f in figures]))]
            figure, place = criterion.combine(figures), f"{self._data.unit} {sample}"
            measured.append(figure)
            if isinstance(criterion, MaxError) and group_error > figure * (1 + _ROUNDING):
                figure, place = group_error, channels
            ratio, text = criterion.result(figure)
            results.append((ratio, sample, f"{text}, worst in {place}"))
        error, detail = max(self._error, group_error), "; ".join(text for *_, text in results)
        return OutputVerdict(name, error, *max(results)[:2], detail, measured=tuple(measured))


class TensorMeter(Meter):
    """Judges each part of an output by its kind. Without a `limit`, only NaN or Inf fails."""

    def __init__(
        self, name: str, data: EvalSet, maps: PartMaps, scale: Scale, limit: float | None
    ) -> None:
        super().__init__((name,), data)
        self._maps, self._scale = maps, scale
        self._decides, self._limits = limit is not None, Tolerances(limit or 1.0)
        self._values = MaxError(self._limits.error).result
        # The largest budget ratio, its sample and its description.
        self._worst = -1.0, 0, "equal"
        self._error, self._pools = 0.0, (ChannelPool(), ChannelPool(_FEW_CHANNELS))

    def _measure(self, sample: int, reference: Outputs, got: Outputs, seen: Outputs) -> float:
        (name,) = self.names
        expected, actual = as_array(reference[name]), as_array(got[name])
        is_float = expected.dtype in dtypes.FLOATS
        if not self._decides and (not is_float or expected.shape != actual.shape):
            return 0.0
        wide = np.promote_types(expected.dtype, FP32) if is_float else None
        first, second = comparable(expected, actual, wide)
        if not first.size:
            return 0.0
        # `plain` has the index of each part that is plain values.
        figures, plain = [], dict[int, Any]()
        feed = partial(self._data.feed, sample)
        for key, kind, index in self._maps.split(name, reference[name], first, feed):
            ours, theirs = first[index], second[index]
            error = relative_error(ours, theirs, self._scale.powers.get(key, 0))
            self._error = max(self._error, error)
            plain |= {key: index} if kind == "values" else {}
            if not self._decides:
                continue
            if kind == "whole" and (wrong := np.count_nonzero(ours != theirs)):
                raise Mismatch.of(wrong, ours.size, "whole numbers differ")
            if kind in ("values", "whole"):
                figures.append(self._values(error))
            else:
                floors = self._scale.log_odds_floors(first)
                if index is not ... and floors.ndim > 1:
                    floors = np.stack([np.broadcast_to(x, first.shape)[index] for x in floors])
                figures += self._probabilities(kind, ours, theirs, floors)
        if self._decides and self._scale.is_calibrated and plain:
            figures += self._beyond_parts(sample, first, second, plain)
        ratio, text = max(figures, default=(0.0, "equal"))
        if ratio > self._worst[0]:
            self._worst = ratio, sample, f"{text}, worst in {self._data.unit} {sample}"
        return ratio

    def _beyond_parts(
        self, sample: int, first: Array, second: Array, parts: Mapping[int, Any]
    ) -> list[tuple[float, str]]:
        """Pool the values by channel, and return their error with any level taken off."""
        # The steps of a stream are so alike that a channel may be small by chance in all.
        pools = not self._data.state
        if pools:
            # Where the graph tells nothing of a part's inside, channels of unlike scale may.
            shown = [index for key, index in parts.items() if key != SUPPRESSED]
            self._pools[0].add(_only(first, shown), _only(second, shown))
        if (level := self._scale.level(first, self._data, sample)) is None:
            return []
        # What is only handed through, as the past in a cache is, has no signal to lose.
        first, second = (_only(side - level, [*parts.values()]) for side in (first, second))
        second *= first != 0
        if pools:
            self._pools[1].add(first, second)
        return [self._variation(relative_error(first, second, self._scale.variation))]

    def _variation(self, error: float) -> tuple[float, str]:
        limit = self._limits.variation
        return error / limit, f"an error of {error:.2g} of its variation (limit {limit:.2g})"

    def _probabilities(
        self, kind: str, first: Array, second: Array, floors: Array
    ) -> list[tuple[float, str]]:
        """Return the budget ratio and the description of each limit on some probabilities."""
        peak = squares = moved = weight = 0.0
        for ours, theirs in in_chunks(first, second):
            off = np.abs(ours - theirs)
            peak, squares = max(peak, float(off.max())), squares + energy(off)
            moved, weight = moved + float(off.sum()), weight + float(ours.sum())
        limit = self._limits.probability
        # A few values together may be as far off as one alone.
        mean_limit = limit * max(_MEAN_SHARE, first.size**-0.5)
        mean = math.sqrt(squares / first.size)
        figures = [("at most", peak, limit), ("on average", mean, mean_limit)]
        if kind == "distribution":
            # Among many classes, each probability is too small for the other limits to see.
            figures.append(("in all", moved / max(weight, 1) / 2, limit / 2))
        for end, floor in enumerate(floors):
            # With a higher floor, the first limit is the stricter one.
            if floor.min() < 1 / 5:
                chunks = in_chunks(first, second, floor)
                factors = ((abs(b - end) + c) / (abs(a - end) + c) for a, b, c in chunks)
                worst = math.log(max(max(each.max(), 1 / each.min()) for each in factors))
                figures.append(("in log-odds", worst, self._limits.log_odds))
        return [
            (figure / most, f"probabilities off by {figure:.2g} {how} (limit {most:.2g})")
            for how, figure, most in figures
        ]

    def _verdict(self, name: str) -> OutputVerdict:
        (ratio, sample, text), groups = self._worst, [pool.worst() for pool in self._pools]
        for (error, channels), judged in zip(groups, (self._values, self._variation), strict=True):
            if judged(error)[0] > max(ratio, 0):
                ratio, text = judged(error)
                text += f", worst in {channels} and in {self._data.unit} {sample}"
        error = max(self._error, groups[0][0])
        return OutputVerdict(name, error, max(ratio, 0.0), sample, text if self._decides else "")


def _only(values: Array, parts: list[Any]) -> Array:
    """Return the values with zeros outside the parts that have these indices."""
    is_all = any(index is ... for index in parts)
    return values if is_all else values * np.any(parts, 0)
