"""The base of the tasks, which judge outputs by what they are used for, such as detections.

A quantized model is judged as its users do: pooled over the whole set. Counts move in jumps, so
each sample then also gets a smooth measure of its noise, by which a search can rank layers.
"""

import contextlib
import itertools
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np
import onnx_graphsurgeon as gs

from castguard.analysis.meaning import PartMaps
from castguard.base import dtypes
from castguard.base.dtypes import Array
from castguard.base.text import counted
from castguard.runtime.batching import Feed
from castguard.verify.eval_set import EvalSet
from castguard.verify.meters import Meter, Mismatch, Outputs, OutputVerdict, Tolerances, comparable
from castguard.verify.selections import Selections

SMALLEST_IMAGE = 16
# A pooled measure of noise takes there to be at least so many labels or detections.
FEWEST_POOLED = 16


@dataclass(frozen=True)
class Evidence:
    """What a task is chosen from. It contains nothing of the validation data."""

    graph: gs.Graph
    maps: PartMaps
    # The reference's outputs for some calibration samples, and the inputs of the first.
    examples: Sequence[Outputs]
    feed: Feed
    selections: Selections
    tolerances: Tolerances
    # The outputs that have no task yet.
    free: Sequence[str] = ()

    def numbers(self, name: str) -> Array | None:
        """Return an output's part map in the first example."""
        return self.maps.numbers(name, self.examples[0][name], lambda: self.feed)

    def arrays(self, name: str) -> list[Array]:
        """Return an output's examples, without the empty ones unless all are empty."""
        arrays = [example[name] for example in self.examples]
        return [values for values in arrays if values.size] or arrays

    def width(self, name: str, axis: int | None) -> int:
        """Return the length of an output's axis, or 0 if that varies. Without an axis it is 1."""
        shapes = [example[name].shape for example in self.examples]
        if len(set(map(len, shapes))) > 1:
            return 0
        widths = {1 if axis is None else shape[axis] for shape in shapes}
        return widths.pop() if len(widths) == 1 else 0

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
    def takes_maps(self) -> bool:
        """Whether an input is an image, or the feature maps of one."""
        return self.image is not None or any(values.ndim >= 4 for values in self.feed.values())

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


class Score:
    """The result of one item or many: the largest budget ratio, counts, and each item's figures."""

    def __init__(self, ratio: float = 0.0, counts: Mapping[Any, int] = {}, **figures: Any) -> None:
        self.ratio, self.counts = ratio, Counter(counts)
        self.figures = defaultdict(list, {key: [figure] for key, figure in figures.items()})

    def add(self, *others: "Score") -> "Score":
        for other in others:
            self.ratio = max(self.ratio, other.ratio)
            self.counts.update(other.counts)
            for key, figures in other.figures.items():
                self.figures[key] += figures
        return self

    def worst(self, key: str) -> float:
        return float(max([0, *self.figures[key]]))

    def within(self, key: str, limit: float, unit: str = "") -> str:
        """Return a text such as "boxes within 0.6 px" or "boxes off by 12 px (limit 3.2)"."""
        if (figure := self.worst(key)) <= limit:
            return f"{key} within {figure:.2g}{unit}"
        return f"{key} off by {figure:.3g}{unit} (limit {limit:.2g})"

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
    # Whether its outputs hold labels, whose near-ties it is not to count as errors.
    has_labels: bool = field(default=False, kw_only=True)

    @classmethod
    @abstractmethod
    def fit(cls, name: str, evidence: Evidence, stated: bool) -> Self | None:
        """Return the task of the output `name`, and of any free ones that belong with it.

        Returns None if it does not fit, or is doubtful and was not `stated`. Raises TooLittleData.
        """

    def pairs(self, reference: Outputs, candidate: Outputs) -> Iterable[tuple[Any, Any]]:
        """Return both sides of each item in a sample, such as an image. Raises Mismatch."""
        return [comparable(reference[self.outputs[0]], candidate[self.outputs[0]], dtypes.FP32)]

    def score(self, reference: Outputs, candidate: Outputs) -> Score:
        """Return the score of one sample. Raises Mismatch."""
        return Score().add(*itertools.starmap(self._score, self.pairs(reference, candidate)))

    @abstractmethod
    def _score(self, first: Any, second: Any) -> Score: ...

    @abstractmethod
    def result(self, total: Score) -> tuple[float, str]:
        """Return the budget ratio, and the result in the task's own terms, such as detections."""


class PooledTask(Task):
    """A task that judges a quantized model over the whole set."""

    # What `tally` counts as "evidence", and how many it takes so that no one of them decides.
    enough: ClassVar[tuple[str, int]]

    @abstractmethod
    def tally(self, reference: Outputs, candidate: Outputs, feed: Callable[[], Feed]) -> Score:
        """Count a sample. Its ratio is its noise, as a rough share of the budget."""

    @abstractmethod
    def pooled_result(self, total: Score) -> tuple[float, str]: ...


class TaskMeter(Meter):
    def __init__(self, task: Task, data: EvalSet) -> None:
        super().__init__(task.outputs, data)
        self._task, self._total, self._worst_sample = task, Score(), 0
        is_pooled = task.tolerances.is_pooled
        self._pooled = task if isinstance(task, PooledTask) and is_pooled else None

    def _measure(self, sample: int, reference: Outputs, got: Outputs, seen: Outputs) -> float:
        if not any(np.size(side[name]) for side in (reference, got) for name in self.names):
            return 0.0
        if self._pooled:
            score = self._pooled.tally(reference, got, lambda: self._data.feed(sample))
        else:
            score = self._task.score(reference, got)
            # Count what the application sees. More or fewer rows have only the matched ones' count.
            with contextlib.suppress(Mismatch):
                if any(got[name] is not seen[name] for name in self.names):
                    score.counts = self._task.score(reference, seen).counts
        if score.ratio > self._total.ratio or not self._total.counts:
            self._worst_sample = sample
        self._total.add(score)
        return score.ratio

    def _verdict(self, name: str) -> OutputVerdict:
        total, sample, place, few = self._total, self._worst_sample, "", ""
        if self._pooled:
            ratio, figure = self._pooled.pooled_result(total) if total.counts else (0, "equal")
            noun, enough = self._pooled.enough
            if (count := total.counts["evidence"]) < enough:
                few = f"{counted(count, noun)}, where it takes {enough}"
        else:
            ratio, figure = self._task.result(total)
            place = f", worst in {self._data.unit} {sample}" if ratio > 1 else ""
        detail, task = figure + place, self._task.name
        return OutputVerdict(name, 0.0, ratio, sample, detail, task, figure, too_few=few)


def softmax(logits: Array, axis: int = -1) -> Array:
    shares: Array = logits - logits.max(axis, keepdims=True)
    np.exp(shares, out=shares)
    shares /= shares.sum(axis, keepdims=True)
    return shares


def sigmoid(logits: Array) -> Array:
    return np.asarray(0.5 + 0.5 * np.tanh(logits / 2))
