"""What every way of judging an output shares, and the way of the budgets that a user states."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from castguard.base import dtypes
from castguard.base.dtypes import Array
from castguard.verify.channels import ChannelPool
from castguard.verify.criteria import REFUSED, Criterion, MaxError, relative_error

# Values at least this negative, and this many times beyond all others, are a mask.
SMALLEST_MASK, MASK_GAP = 1000, 16

Outputs = Mapping[str, Any]


@dataclass(frozen=True)
class OutputVerdict:
    """`error` is relative L2, whatever decided. A `budget_ratio` above 1 fails."""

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


class Meter(ABC):
    """Judges some outputs over the samples of one set."""

    def __init__(self, names: tuple[str, ...], unit: str) -> None:
        self.names, self.unit = names, unit
        self._fault: tuple[float, int, str] | None = None
        self._is_finite = True

    def add(self, sample: int, reference: Outputs, candidate: Outputs) -> float:
        """Returns this sample's budget ratio."""
        try:
            return self._measure(sample, reference, candidate)
        except Mismatch as mismatch:
            self._is_finite &= mismatch.is_finite
            ratio = REFUSED * (1 + float(mismatch.share))
            if self._fault is None or ratio > self._fault[0]:
                self._fault = ratio, sample, f"{mismatch} in {self.unit} {sample}"
            return ratio

    def verdicts(self) -> list[OutputVerdict]:
        if self._fault is None:
            return list(map(self._verdict, self.names))
        is_finite = self._is_finite
        return [OutputVerdict(n, math.inf, *self._fault, is_finite=is_finite) for n in self.names]

    @abstractmethod
    def _measure(self, sample: int, reference: Outputs, candidate: Outputs) -> float:
        """The sample's budget ratio. Raises Mismatch."""

    @abstractmethod
    def _verdict(self, name: str) -> OutputVerdict: ...


def comparable(reference: Any, candidate: Any, dtype: dtypes.DType | None) -> tuple[Array, Array]:
    """Both in `dtype`, with zeros for the NaNs and Infs that they share. Raises Mismatch.

    Without a `dtype`, they must be equal, and come back empty.
    """
    reference, candidate = as_array(reference), as_array(candidate)
    if reference.shape != candidate.shape:
        shapes = f"{list(candidate.shape)} where the reference has {list(reference.shape)}"
        raise Mismatch(f"shape {shapes}")
    if dtype is None or reference.dtype not in dtypes.NUMBERS:
        if wrong := int(np.count_nonzero(reference != candidate)):
            raise Mismatch(f"{wrong:,} of {reference.size:,} values differ", wrong / reference.size)
        return np.zeros(0), np.zeros(0)
    first, second = dtypes.convert(reference, dtype), dtypes.convert(candidate, dtype)
    special = ~(np.isfinite(first) & np.isfinite(second))
    if not special.any():
        return first, second
    same = (first == second) | (np.isnan(first) & np.isnan(second))
    if wrong := int(np.count_nonzero(special & ~same)):
        detail = f"{wrong:,} of {first.size:,} values turned NaN or Inf, or stopped being so"
        raise Mismatch(detail, wrong / first.size, is_finite=False)
    return np.where(special, 0, first), np.where(special, 0, second)


def as_array(value: Any) -> Array:
    """Sequences and maps are judged as the list of their elements."""
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value)]
    if value is None or isinstance(value, list):
        parts = [as_array(item).reshape(-1) for item in value or ()]
        return np.concatenate(parts) if parts else np.zeros(0)
    return np.asarray(value)


class StatedMeter(Meter):
    def __init__(self, name: str, criteria: list[Criterion], unit: str) -> None:
        super().__init__((name,), unit)
        self._criteria = criteria
        self._figures: list[list[float]] = [[] for _ in criteria]
        self._samples: list[int] = []
        self._error = 0.0
        self._pool = ChannelPool()

    def _measure(self, sample: int, reference: Outputs, candidate: Outputs) -> float:
        (name,) = self.names
        first, second = comparable(reference[name], candidate[name], dtypes.FP64)
        if as_array(reference[name]).dtype not in dtypes.NUMBERS:
            return 0.0
        error = max(relative_error(first, second), _error_beside_mask(first, second))
        self._error = max(self._error, error)
        self._pool.add(first, second)
        self._samples.append(sample)
        for criterion, figures in zip(self._criteria, self._figures, strict=True):
            is_error = isinstance(criterion, MaxError)
            figures.append(error if is_error else criterion.measure(first, second))
        pairs = zip(self._criteria, self._figures, strict=True)
        return max(criterion.budget_ratio(figures[-1]) for criterion, figures in pairs)

    def _verdict(self, name: str) -> OutputVerdict:
        if not self._samples:
            return OutputVerdict(name, 0.0, 0.0, 0, "equal")
        group, results = self._pool.worst(), []
        for criterion, figures in zip(self._criteria, self._figures, strict=True):
            sample = self._samples[int(np.argmax([criterion.budget_ratio(f) for f in figures]))]
            figure, place = criterion.combine(figures), f"{self.unit} {sample}"
            if isinstance(criterion, MaxError) and group and group.error > figure:
                figure, place = group.error, group.place
            text = f"{criterion.describe(figure)}, worst in {place}"
            results.append((criterion.budget_ratio(figure), sample, text))
        error = max(self._error, group.error if group else 0.0)
        detail = "; ".join(result[2] for result in results)
        measured = tuple(c.combine(x) for c, x in zip(self._criteria, self._figures, strict=True))
        return OutputVerdict(name, error, *max(results)[:2], detail, measured=measured)


def _error_beside_mask(reference: Array, candidate: Array) -> float:
    """A few logits suppressed with -1e4 would otherwise outweigh all the real ones."""
    lowest = reference.min(initial=0)
    if lowest > -SMALLEST_MASK:
        return 0.0
    real = reference > lowest / 2
    if np.abs(reference[real]).max(initial=0) * MASK_GAP > -lowest:
        return 0.0
    return relative_error(reference[real], candidate[real])
