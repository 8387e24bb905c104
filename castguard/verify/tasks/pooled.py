"""Judge a quantized model as its users do: over the whole set, after NMS or pooling.

Counts move in jumps, so each meter also returns a smooth measure of every sample's noise, by
which a search can rank layers.
"""

import difflib
import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from castguard.base.dtypes import Array
from castguard.base.text import counted
from castguard.verify.error import energy
from castguard.verify.eval_set import EvalSet
from castguard.verify.meters import Meter, Outputs, OutputVerdict
from castguard.verify.tasks.base import Task, TaskMeter, sigmoid
from castguard.verify.tasks.choices import Choice, Ctc, gaps_of
from castguard.verify.tasks.detect import ANCHORS, Detect
from castguard.verify.tasks.detect_layout import THRESHOLD, Rows
from castguard.verify.tasks.segment import SMALL_AREA, Segment
from castguard.verify.tasks.signals import Embed

# The share of labels that may change, and the least cosine, AP and IoU.
CHANGED_LABELS, COSINE, AP, IOU = 0.01, 0.99, 0.95, 0.95
# A mean over tokens can be right while the tokens are not.
_TOKEN_COSINE = 0.97
# AP does not see all scores sink together, which an application's threshold does.
_SCORE_ERROR = 0.05
# A winner is clear if it leads by this probability, or is twice as likely as the second.
_CLEAR_LEAD, _CLEAR_LOGITS = 0.1, math.log(2)
# Fewer labels than this are judged by their noise too, as if one of them led by only so much.
_ENOUGH_LABELS, _CLOSE_CALL = 300, 0.5
_RIVALS, _CLASSES, _FEWEST_MARGINS = 4, 64, 16
# The overlaps that COCO's AP averages over, and the least score of a row that is ranked.
_OVERLAPS, _LEAST_SCORE = np.linspace(0.5, 0.95, 10), 0.05

T = TypeVar("T", bound=Task)
C = TypeVar("C", bound=Choice)


class Pooled(NamedTuple):
    ratio: float
    figure: str
    # How many of the meter's `noun` the figure rests on.
    evidence: int


class PooledMeter(Meter, Generic[T]):
    # With fewer than `enough` of `noun`, one of them can decide the verdict.
    noun: str
    enough: int

    def __init__(self, task: T, data: EvalSet) -> None:
        super().__init__(task.outputs, data.unit)
        self._task, self._data, self._worst = task, data, (0.0, 0)
        # For each label, detection or embedding: what `_pooled` needs of it.
        self._rows: list[Array] = []
        self._counts = Counter[object]()

    def _measure(self, sample: int, reference: Outputs, candidate: Outputs) -> float:
        if not any(np.size(side[name]) for side in (reference, candidate) for name in self.names):
            return 0.0
        noise = self._add(sample, reference, candidate)
        self._worst = max(self._worst, (noise, sample))
        return noise

    @abstractmethod
    def _add(self, sample: int, reference: Outputs, candidate: Outputs) -> float:
        """Count a sample, and return its noise as a rough share of the budget. Raises Mismatch."""

    @abstractmethod
    def _pooled(self) -> Pooled: ...

    def _verdict(self, name: str) -> OutputVerdict:
        ratio, figure, count = self._pooled() if self._rows or self._counts else (0, "equal", 0)
        few = f"{counted(count, self.noun)}, where it takes {self.enough}" * (count < self.enough)
        sample, task = self._worst[1], self._task.name
        return OutputVerdict(name, 0.0, ratio, sample, figure, task, figure, too_few=few)


class LabelMeter(PooledMeter[C]):
    noun, enough = "clear label", round(1 / CHANGED_LABELS)

    def _add(self, sample: int, reference: Outputs, candidate: Outputs) -> float:
        noises = [self._count(*pair) for pair in self._task.probabilities(reference, candidate)]
        return math.sqrt(np.concatenate(noises).mean()) / _CLOSE_CALL

    def _count(self, first: Array, second: Array) -> Array:
        best, errors = _best_classes(first, second)
        margins = np.log(best[:, 0] / best[:, 1])
        noise = np.square(errors[:, :1] - errors[:, 1 : _RIVALS + 1]).mean(1)
        is_clear = (best[:, 0] - best[:, 1] > _CLEAR_LEAD) | (margins > _CLEAR_LOGITS)
        is_changed = first.argmax(1) != second.argmax(1)
        self._rows.append(np.column_stack([is_clear, is_changed, margins, noise]))
        # Many classes give a steadier measure than the leads over a few.
        return np.asarray(2 * errors.var(1) if errors.shape[1] > _RIVALS else noise)

    def _pooled(self) -> Pooled:
        rows, noun = np.vstack(self._rows), self._task.noun.replace("line", "frame")
        (_, changed, margins, _), noise = rows[rows[:, 0] > 0].T, math.sqrt(rows[:, 3].mean())
        ratio = math.sqrt(changed.sum() / max(len(changed), 1) / CHANGED_LABELS)
        figure = f"{len(rows) - int(rows[:, 1].sum()):,} of {counted(len(rows), noun)}"
        figure += f", {int(changed.sum()):,} of {len(changed):,} clear ones changed"
        figure += f" (limit {CHANGED_LABELS:.0%})"
        if len(changed) < _ENOUGH_LABELS:
            limit = _noise_limit(margins)
            ratio = max(ratio, noise / limit)
            figure += f", leads off by {noise:.2g} logits (limit {limit:.2g})"
        return Pooled(ratio, figure, len(changed))


def _best_classes(first: Array, second: Array) -> tuple[Array, Array]:
    """Return each row's largest probabilities in order, and the errors of their logarithms."""
    top = np.argpartition(-first, min(_CLASSES, first.shape[1]) - 1)[:, :_CLASSES]
    top = np.take_along_axis(top, np.argsort(-np.take_along_axis(first, top, 1)), 1)
    best, got = (np.take_along_axis(side, top, 1).clip(1e-7) for side in (first, second))
    return best, np.log(got / best)


def _noise_limit(margins: Array) -> float:
    """Return the noise that would overturn the allowed share of leads such as these."""
    noises, leads = np.geomspace(0.02, 1, 200), np.append(margins, _CLOSE_CALL)
    # A logistic distribution stands in for the normal one, whose tails are too thin.
    expected = sigmoid(-1.7 * leads / noises[:, None]).sum(1) / max(len(leads), _FEWEST_MARGINS)
    return float(noises[expected <= CHANGED_LABELS].max(initial=noises[0]))


class LineMeter(LabelMeter[Ctc]):
    """The characters of CTC's lines. Unless the task is stated, each frame's class counts too."""

    def _count(self, first: Array, second: Array) -> Array:
        task, best = self._task, first.argmax(-1)
        chosen = np.where(gaps_of(first, second) <= task.tie, best, second.argmax(-1))
        old, new = task.text(best), task.text(chosen)
        blocks = difflib.SequenceMatcher(None, old, new, autojunk=False).get_matching_blocks()
        edits = max(len(old), len(new)) - sum(block.size for block in blocks)
        self._counts.update(all=len(old), edits=edits)
        return super()._count(first, second)

    def _pooled(self) -> Pooled:
        count, edits = self._counts["all"], self._counts["edits"]
        ratio = math.sqrt(edits / max(count, 1) / CHANGED_LABELS)
        figure = f"{edits:,} of {counted(count, 'character')} changed (limit {CHANGED_LABELS:.0%})"
        if self._task.keeps_time and (frames := super()._pooled()).ratio > ratio:
            ratio, figure = frames.ratio, f"{figure}; {frames.figure}"
        return Pooled(ratio, figure, count)


class MaskMeter(PooledMeter[Segment]):
    noun, enough = "mask", 8

    def _add(self, sample: int, reference: Outputs, candidate: Outputs) -> float:
        for old, new in self._task.label_pairs(reference, candidate):
            self._counts["masks"] += int(np.count_nonzero(old) >= SMALL_AREA)
            for side, labels in (("old", old), ("new", new), ("both", old[old == new])):
                found = zip(*np.unique(labels[labels != 0], return_counts=True), strict=True)
                self._counts.update({(side, label): int(count) for label, count in found})
        return self._task.score(reference, candidate).worst["moved"] / (1 - IOU)

    def _pooled(self) -> Pooled:
        counts = self._counts
        labels = {key[1] for key in counts if isinstance(key, tuple)}
        sums = [(counts["old", n] + counts["new", n], counts["both", n]) for n in labels]
        # A class of a few pixels may fray, and must not count as much as a large one.
        unions = [(total - 2 * both, max(total - both, SMALL_AREA)) for total, both in sums]
        loss = sum(wrong / union for wrong, union in unions) / max(len(unions), 1)
        figure = f"masks overlap {1 - loss:.3f} (IoU, at least {IOU})"
        return Pooled(loss / (1 - IOU), figure, counts["masks"])


class BoxMeter(PooledMeter[Detect]):
    """Average precision, with the reference's detections for labels."""

    noun, enough = "detection", round(1 / (1 - AP))

    def __init__(self, task: Detect, data: EvalSet) -> None:
        super().__init__(task, data)
        self._score_errors: list[float] = []
        self._other_fields: list[float] = []

    def _add(self, sample: int, reference: Outputs, candidate: Outputs) -> float:
        task, errors = self._task, list[tuple[float, float]]()
        self._other_fields.append(task.score(reference, candidate).worst.get("others", 0))
        for first, second in zip(*map(task.layout.images, (reference, candidate)), strict=True):
            self._match(first, second)
            errors += self._errors(first, second)
        shares = np.reshape(errors, (-1, 2)) / (2 * _SCORE_ERROR, 1 - AP)
        return math.sqrt(energy(shares) / max(len(errors), _FEWEST_MARGINS))

    def _match(self, first: Rows, second: Rows) -> None:
        """Note each of the candidate's detections: its score, and at which overlaps it is right."""
        truth, classes = self._task.detections(first, THRESHOLD)
        self._counts["all"] += len(truth)
        is_free = np.ones((len(_OVERLAPS), len(truth)), bool)
        for row, label in zip(*self._task.detections(second, _LEAST_SCORE), strict=True):
            overlaps = self._task.overlaps(second.boxes[row], first.boxes[truth])
            offers = np.where(is_free & (classes == label), overlaps, 0)
            hits = offers.max(1, initial=0) >= _OVERLAPS
            if hits.any():
                is_free[hits, offers[hits].argmax(1)] = False
            if hits[0]:
                old = first.scores[truth[offers[0].argmax()]].max()
                self._score_errors.append(abs(float(second.scores[row].max() - old)))
            self._rows.append(np.append(second.scores[row].max(), hits))

    def _errors(self, first: Rows, second: Rows) -> Iterator[tuple[float, float]]:
        """Yield how far the score and the box of each confident row have moved, before NMS."""
        task, old, new = self._task, *(rows.scores.max(1, initial=0) for rows in (first, second))
        if task.selection is None and len(old) >= ANCHORS:
            for row in np.flatnonzero(np.maximum(old, new) >= THRESHOLD):
                overlap = task.overlaps(first.boxes[row], second.boxes[[row]])[0]
                yield float(new[row] - old[row]), float(1 - overlap)
        elif len(new):
            # Rows that were selected, and a set of queries, may change places.
            for row in np.flatnonzero(old >= THRESHOLD):
                overlaps = task.overlaps(first.boxes[row], second.boxes)
                twin = (overlaps - np.abs(new - old[row])).argmax()
                yield float(new[twin] - old[row]), float(1 - overlaps[twin])

    def _pooled(self) -> Pooled:
        count, rows = self._counts["all"], np.reshape(self._rows, (-1, 1 + len(_OVERLAPS)))
        hits = rows[np.argsort(-rows[:, 0], kind="stable"), 1:]
        precision = hits.cumsum(0) / np.arange(1, len(hits) + 1)[:, None]
        area = (np.maximum.accumulate(precision[::-1])[::-1] * hits).sum() / len(_OVERLAPS)
        found = area / count if count else 1.0
        off = sum(self._score_errors) / max(len(self._score_errors), 1)
        others = float(np.mean(self._other_fields))
        figure = f"AP {found:.3f} on {counted(count, 'detection')} (at least {AP})"
        figure += f", scores off by {off:.2g} on average (limit {_SCORE_ERROR})"
        figure += f", other fields at {others:.0%} of their limit" * bool(self._task.layout.others)
        return Pooled(max((1 - found) / (1 - AP), off / _SCORE_ERROR, others), figure, count)


class CosineMeter(PooledMeter[Embed]):
    """Embeddings, or tokens that are pooled into one: by their mean, or by taking the first."""

    noun, enough = "embedding", 8

    def _add(self, sample: int, reference: Outputs, candidate: Outputs) -> float:
        first, second = self._task.pair(reference, candidate)
        is_live = self._live_tokens(sample, first) if first.ndim == 3 else None
        count = len(first) if first.ndim == 3 else first.size // first.shape[-1]
        first, second = (x.reshape(count, -1, x.shape[-1]) for x in (first, second))
        for row, (old, new) in enumerate(zip(first, second, strict=True)):
            if is_live is not None and is_live[row].any():
                old, new = old[is_live[row]], new[is_live[row]]
            # Without a mask, the first token may be the class token.
            pools = [(old.mean(0), new.mean(0)), *[(old[0], new[0])] * (is_live is None)]
            # As a cosine would be, if the lengths were right.
            tokens = energy(old - new) / (2 * energy(old) or 1) if len(old) > 1 else 0
            self._rows.append(np.array([max(_distance(*pair) for pair in pools), tokens]))
        return self._ratio(np.mean(self._rows[-count:], 0))

    def _live_tokens(self, sample: int, tokens: Array) -> Array | None:
        """Return the input that marks the tokens which are not padding, if there is one."""
        marks = (x for x in self._data.feed(sample).values() if np.shape(x) == tokens.shape[:2])
        # Token types are zeros and ones too, but start at zero and leave out more.
        masks = [x > 0 for x in marks if np.isin(x, (0, 1)).all() and x.any()]
        return max(masks, key=lambda mask: (mask[:, 0].sum(), mask.sum()), default=None)

    @staticmethod
    def _ratio(distances: Array) -> float:
        return math.sqrt(max(0, *distances / (1 - COSINE, 1 - _TOKEN_COSINE)))

    def _pooled(self) -> Pooled:
        pooled, tokens = distances = np.mean(self._rows, 0)
        figure = f"{counted(len(self._rows), 'embedding')}, mean cosine {1 - pooled:.4f}"
        figure += f" (at least {COSINE})"
        figure += f", of single tokens {1 - tokens:.3f} (at least {_TOKEN_COSINE})" * bool(tokens)
        return Pooled(self._ratio(distances), figure, len(self._rows))


def _distance(first: Array, second: Array) -> float:
    lengths = math.sqrt(energy(first) * energy(second))
    return 1 - float(first @ second) / lengths if lengths else float(first.any() or second.any())


def pooled_meter(task: Task, data: EvalSet) -> Meter:
    """Return the meter of a quantized model's task. One without a pooled figure keeps its own."""
    match task:
        case Ctc():
            return LineMeter(task, data)
        case Choice():
            return LabelMeter(task, data)
        case Segment():
            return MaskMeter(task, data)
        case Detect(has_real_boxes=True):
            return BoxMeter(task, data)
        case Embed():
            return CosineMeter(task, data)
    return TaskMeter(task, data.unit)
