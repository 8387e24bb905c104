"""The error budgets that a user can state for an output."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from castguard.analysis.masks import masks_in
from castguard.base.dtypes import Array
from castguard.base.errors import InputError
from castguard.base.text import one_line
from castguard.verify.error import relative_error

# The budget_ratio of a criterion that only says yes or no, when it says no.
REFUSED = 1e3


@dataclass(frozen=True)
class Criterion(ABC):
    """A test of each sample. `output` is an output's name or a pattern; None means all."""

    output: str | None = field(default=None, kw_only=True)

    @abstractmethod
    def measure(self, reference: Array, candidate: Array) -> float:
        """Return one sample's figure, from two FP64 arrays of one shape."""

    @abstractmethod
    def result(self, figure: float) -> tuple[float, str]:
        """Return the share of the budget that a figure uses up, and the figure in words."""

    def combine(self, figures: list[float]) -> float:
        """Return the figure of the whole data set: by default, its worst sample's."""
        return max(figures, key=lambda figure: self.result(figure)[0])


def _require(is_valid: bool, cause: str) -> None:
    if not is_valid:
        raise InputError(cause, "Give a value in that range.")


@dataclass(frozen=True)
class MaxError(Criterion):
    """Relative L2 error, for each sample and for each group of channels of like scale."""

    limit: float

    def __post_init__(self) -> None:
        _require(0 < self.limit < math.inf, f"--max-error must be above 0, not {self.limit}")

    def measure(self, reference: Array, candidate: Array) -> float:
        return relative_error(reference, candidate, masks=masks_in(reference))

    def result(self, figure: float) -> tuple[float, str]:
        return figure / self.limit, f"relative error {figure:.2g} (limit {self.limit:g})"


@dataclass(frozen=True)
class Tolerance(Criterion):
    """|candidate - reference| <= atol + rtol * |reference| for every element."""

    rtol: float = 0.0
    atol: float = 0.0

    def __post_init__(self) -> None:
        _require(self.rtol >= 0 and self.atol >= 0, "--rtol and --atol must be 0 or more")

    def measure(self, reference: Array, candidate: Array) -> float:
        excess, allowed = np.abs(reference - candidate), self.atol + self.rtol * np.abs(reference)
        with np.errstate(divide="ignore", invalid="ignore"):
            return float(np.where(excess > 0, excess / allowed, 0).max(initial=0))

    def result(self, figure: float) -> tuple[float, str]:
        return figure, f"worst element at {figure:.2g} times rtol {self.rtol:g}, atol {self.atol:g}"


@dataclass(frozen=True)
class Cosine(Criterion):
    """Cosine similarity of each vector along the last axis."""

    minimum: float

    def __post_init__(self) -> None:
        is_valid = -1 <= self.minimum < 1
        _require(is_valid, f"--min-cosine must be from -1 to below 1, not {self.minimum}")

    def measure(self, reference: Array, candidate: Array) -> float:
        first, second = np.atleast_1d(reference, candidate)
        lengths = np.linalg.norm(first, axis=-1) * np.linalg.norm(second, axis=-1)
        same = (first == second).all(axis=-1)
        cosines = (first * second).sum(axis=-1) / np.where(lengths > 0, lengths, 1)
        return float(np.where(same, 1.0, cosines).min(initial=1.0))

    def result(self, figure: float) -> tuple[float, str]:
        # The root makes it grow in proportion to the error, like the other ratios.
        ratio = math.sqrt(max(1 - figure, 0) / (1 - self.minimum))
        return ratio, f"cosine {figure:.7g} (at least {self.minimum:g})"


@dataclass(frozen=True)
class TopK(Criterion):
    """The share of the `k` largest along the last axis on which both agree."""

    k: int
    agreement: float = 1.0

    def __post_init__(self) -> None:
        is_valid = self.k >= 1 and 0 < self.agreement <= 1
        _require(is_valid, "--top-k needs K from 1 and a share in (0, 1]")

    def measure(self, reference: Array, candidate: Array) -> float:
        first, second = np.atleast_1d(reference, candidate)
        if not first.size:
            return 1.0
        k = min(self.k, first.shape[-1])
        picked = np.argsort(-second, axis=-1, kind="stable")[..., :k]
        # An exact tie in the reference makes either pick right.
        least_right = np.partition(first, -k, axis=-1)[..., [-k]]
        return float((np.take_along_axis(first, picked, axis=-1) >= least_right).mean())

    def combine(self, figures: list[float]) -> float:
        return math.fsum(figures) / len(figures)

    def result(self, figure: float) -> tuple[float, str]:
        # Top-k is discrete, so a pass returns 0.
        ratio = 0.0 if figure >= self.agreement - 1e-12 else 2 + REFUSED * (self.agreement - figure)
        return ratio, f"top-{self.k} agreement {figure:.2%} (at least {self.agreement:.0%})"


@dataclass(frozen=True)
class Custom(Criterion):
    """`function(reference, candidate)` returns a bool, or a number that passes up to 1."""

    function: Callable[[Array, Array], bool | float]

    def measure(self, reference: Array, candidate: Array) -> float:
        try:
            answer = self.function(reference.copy(), candidate.copy())
            if isinstance(answer, bool | np.bool_):
                return 0.0 if answer else REFUSED
            return REFUSED if math.isnan(answer) else float(answer)
        except Exception as error:  # The user's code may raise anything.
            cause = f"the criterion {self._name} failed: {type(error).__name__}: {one_line(error)}"
            step = "It must take two arrays and return a bool or a number."
            raise InputError(cause, step) from error

    @property
    def _name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    def result(self, figure: float) -> tuple[float, str]:
        answer = "said no" if figure == REFUSED else f"gave {figure:.3g} (limit 1)"
        return figure, f"{self._name} {answer}"
