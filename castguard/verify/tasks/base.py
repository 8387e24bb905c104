"""The base of the tasks, which judge outputs by what they are used for, such as detections."""

import contextlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Self

import numpy as np
import onnx_graphsurgeon as gs

from castguard.analysis.meaning import Meaning
from castguard.base import dtypes
from castguard.base.dtypes import Array
from castguard.base.text import counted
from castguard.verify.meters import Meter, Mismatch, Outputs, OutputVerdict, Tolerances, comparable
from castguard.verify.selections import Selections

SMALLEST_IMAGE = 16


@dataclass(frozen=True)
class Evidence:
    """What a task is chosen from. It contains nothing of the validation data."""

    graph: gs.Graph
    meanings: Mapping[str, Meaning]
    # The reference's outputs for some calibration samples, and the inputs of the first.
    examples: Sequence[Outputs]
    feed: Mapping[str, Array]
    # An output's part map in the first example.
    numbers: Callable[[str], Array | None]
    selections: Selections
    tolerances: Tolerances

    def arrays(self, name: str) -> list[Array]:
        """Return an output's examples, without the empty ones unless all are empty."""
        arrays = [example[name] for example in self.examples]
        return [values for values in arrays if values.size] or arrays

    @property
    def image(self) -> Array | None:
        """The first input that has the shape of an image, or of a batch of them."""
        for values in self.feed.values():
            is_batch = values.ndim >= 4 and min(values.shape[1:]) <= 4
            is_alone = values.ndim == 3 and len(values) == 3
            if (is_batch or is_alone) and sorted(values.shape)[-2] >= SMALLEST_IMAGE:
                return values
        return None

    @property
    def takes_images(self) -> bool:
        return self.image is not None

    @property
    def takes_maps(self) -> bool:
        """Whether an input is an image, or the feature maps of one."""
        return self.takes_images or any(values.ndim >= 4 for values in self.feed.values())

    def has_channels_last(self, values: Array) -> bool:
        if values.ndim < 4:
            return False
        is_like_the_image = self.image is not None and self.image.shape[-1] <= 4
        height, width, channels = values.shape[-3:]
        return bool(is_like_the_image or channels < min(height, width, SMALLEST_IMAGE))

    @property
    def takes_ids(self) -> bool:
        return any(dtypes.is_integer(values.dtype) and values.ndim for values in self.feed.values())


class TooLittleData(Exception):
    """The output suits the task, but the data gives it too little to judge."""


@dataclass
class Score:
    """The result of one sample or many: `counts` add up, and `worst` keeps the largest figures."""

    ratio: float = 0.0
    counts: Counter[str] = field(default_factory=Counter)
    worst: dict[str, float] = field(default_factory=dict)

    def add(self, other: "Score") -> None:
        self.ratio = max(self.ratio, other.ratio)
        self.counts.update(other.counts)
        self.worst |= {key: max(x, self.worst.get(key, 0)) for key, x in other.worst.items()}

    def agreeing(self, noun: str) -> str:
        """Return a text such as "31 of 32 lines (1 near-tie)" from the counts."""
        text = f"{self.counts['same']:,} of {counted(self.counts['all'], noun)}"
        return f"{text} ({counted(ties, 'near-tie')})" if (ties := self.counts["ties"]) else text


@dataclass(frozen=True)
class Task(ABC):
    name: ClassVar[str]

    outputs: tuple[str, ...]
    tolerances: Tolerances
    # Unless the task is stated or beyond doubt, its outputs must pass as tensors too, at this many
    # times their budget.
    tensor_factor: float | None = field(default=None, kw_only=True)

    @classmethod
    @abstractmethod
    def fit(cls, name: str, free: Sequence[str], evidence: Evidence, stated: bool) -> Self | None:
        """Return the task of the output `name`, and of any others of `free` that belong with it.

        Returns None if it does not fit, or is doubtful and was not `stated`. Raises TooLittleData.
        """

    @abstractmethod
    def score(self, reference: Outputs, candidate: Outputs) -> Score:
        """Return the score of one sample. Raises Mismatch."""

    @abstractmethod
    def describe(self, total: Score) -> str:
        """Return the result in the task's own terms, such as matching detections."""

    @property
    def has_labels(self) -> bool:
        """Whether its outputs hold labels, whose near-ties it is not to count as errors."""
        return False

    @property
    def followers(self) -> Sequence[str]:
        """The outputs whose rows this task matches with the reference's, in any order."""
        return ()

    def passes(self, reference: Outputs, candidate: Outputs) -> bool:
        try:
            return self.overall_ratio(self.score(reference, candidate)) <= 1
        except Mismatch:
            return False

    def aligned(self, reference: Outputs, candidate: Outputs) -> Outputs:
        """Return other outputs of the candidate in the reference's order, if the task knows it."""
        return {}

    def overall_ratio(self, total: Score) -> float:
        return total.ratio

    def pair(self, reference: Outputs, candidate: Outputs) -> tuple[Array, Array]:
        """Return both sides' first output in FP32. Raises Mismatch."""
        return comparable(reference[self.outputs[0]], candidate[self.outputs[0]], dtypes.FP32)


class TaskMeter(Meter):
    def __init__(self, task: Task, unit: str) -> None:
        super().__init__(task.outputs, unit)
        self._task, self._total, self._last = task, Score(), Score()
        self._worst_sample: int | None = None

    def _measure(self, sample: int, reference: Outputs, candidate: Outputs) -> float:
        if not any(np.size(side[name]) for side in (reference, candidate) for name in self.names):
            return 0.0
        score = self._task.score(reference, candidate)
        if self._worst_sample is None or score.ratio > self._total.ratio:
            self._worst_sample = sample
        self._total.add(score)
        self._last = score
        return score.ratio

    def _recount(self, reference: Outputs, candidate: Outputs) -> None:
        # A list with more or fewer rows has no count but that of the matched ones.
        with contextlib.suppress(Mismatch):
            self._total.counts += self._task.score(reference, candidate).counts
            self._total.counts -= self._last.counts

    def _verdict(self, name: str) -> OutputVerdict:
        task, sample = self._task, self._worst_sample or 0
        figure, ratio = task.describe(self._total), task.overall_ratio(self._total)
        detail = figure if ratio <= 1 else f"{figure}, worst in {self.unit} {sample}"
        return OutputVerdict(name, 0.0, ratio, sample, detail, task.name, figure)


def softmax(logits: Array, axis: int = -1) -> Array:
    shares: Array = logits - logits.max(axis, keepdims=True)
    np.exp(shares, out=shares)
    shares /= shares.sum(axis, keepdims=True)
    return shares


def sigmoid(logits: Array) -> Array:
    shares: Array = 0.5 + 0.5 * np.tanh(logits / 2)
    return shares


def within(what: str, figure: float, limit: float, unit: str = "") -> str:
    """Return a text such as "boxes within 0.6 px" or "boxes off by 12 px (limit 3.2)"."""
    if figure <= limit:
        return f"{what} within {figure:.2g}{unit}"
    return f"{what} off by {figure:.3g}{unit} (limit {limit:.2g})"
