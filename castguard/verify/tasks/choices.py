"""Tasks that pick the best of many classes along the last axis: classify, tokens and ctc."""

import difflib
import itertools
import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Self

import numpy as np

from castguard.analysis.meaning import as_array
from castguard.base import dtypes
from castguard.base.dtypes import Array
from castguard.base.text import counted
from castguard.graph import ops, walk
from castguard.runtime.batching import Feed
from castguard.verify.error import CHUNK
from castguard.verify.meters import Outputs
from castguard.verify.tasks.base import (
    FEWEST_POOLED,
    Evidence,
    PooledTask,
    Score,
    TooLittleData,
    sigmoid,
    softmax,
)

# Larger values are no logits of a classifier, but coordinates or the like.
_LARGEST_LOGIT = 50
_SMALLEST_VOCABULARY, _MANY_CLASSES = 256, 10
# Raw scores that look like CTC may be a regression, so they keep this many of a tensor's budgets.
_RAW_LINES_FACTOR = 3
# CTC gives a letter a frame or two. What lasts longer on average is an event.
_LONGEST_LETTER = 4
# Where the best class has less than this on average, every choice is a near-tie.
_LEAST_CONFIDENCE = 0.1

# The share of a quantized model's labels that may change.
_CHANGED = 0.01
# A winner is clear if it leads by this probability, or is twice as likely as the second.
_CLEAR_LEAD, _CLEAR_LOGITS = 0.1, math.log(2)
# Fewer labels than this are judged by their noise too, as if one of them led by only so much.
_ENOUGH_LABELS, _CLOSE_CALL = 300, 0.5
_RIVALS, _CLASSES = 4, 64


@dataclass(frozen=True)
class Choice(PooledTask):
    """Judges the best class, which may change only to one within `tie` of its probability."""

    # What is chosen, and what `limit` bounds.
    noun: ClassVar[str]
    bounded: ClassVar[str] = "probabilities"
    tie: ClassVar[float]
    limit: ClassVar[float]
    enough = "clear label", round(1 / _CHANGED)

    form: Literal["probabilities", "logarithms", "logits"]

    @classmethod
    def fit(cls, name: str, evidence: Evidence, stated: bool) -> Self | None:
        arrays, meaning = evidence.arrays(name), evidence.maps.meanings[name]
        first = arrays[0]
        if first.dtype not in dtypes.FLOATS or not first.ndim or first.shape[-1] < 2:
            return None
        if len({values.shape[-1] for values in arrays}) > 1 or not all(a.size for a in arrays):
            return None
        sums_to_one = first.min() >= 0 and np.allclose(first.sum(-1), 1, atol=1e-2)
        task = cls((name,), evidence.tolerances, "logits")
        if sums_to_one or meaning.is_probability:
            task = replace(task, form="probabilities")
        elif first.max() <= 0 and np.allclose(np.exp(first).sum(-1), 1, atol=1e-2):
            task = replace(task, form="logarithms")
        head = meaning.head
        if head is not None and head.op == "Add":
            head = next((node for node in walk.producers(head) if node.op in ops.HEAVY), None)
        is_raw = head is not None and walk.op_of(head) in ops.HEAVY
        is_sound = is_raw if task.form == "logits" else sums_to_one or task.form != "probabilities"
        if not stated and not (is_sound and task._is_clear(evidence, arrays)):
            return None
        blocks = (block for values in arrays for block in task._blocks(values))
        best = np.concatenate([task._probabilities(block).max(-1) for block in blocks])
        if not best.mean() >= _LEAST_CONFIDENCE:
            raise TooLittleData("no class stands out on this data")
        return task if stated or cls is not Classify else replace(task, tensor_factor=1)

    @abstractmethod
    def _is_clear(self, evidence: Evidence, arrays: list[Array]) -> bool:
        """Whether scores of these shapes, in this model, can only serve this task."""

    def _probabilities(self, values: Array) -> Array:
        if self.form == "logits":
            return softmax(values)
        return np.exp(values.clip(max=1)) if self.form == "logarithms" else values

    def _blocks(self, values: Array) -> Iterable[Array]:
        """Split an output into blocks of [row, class], each of which is scored on its own."""
        rows = values.reshape(-1, values.shape[-1])
        # They stay in the CPU's cache.
        return np.array_split(rows, min(len(rows), 1 + rows.size // (2 * CHUNK)))

    def pairs(self, reference: Outputs, candidate: Outputs) -> Iterator[tuple[Array, Array]]:
        """Yield both sides' probabilities by block. A logit of -Inf rules its class out."""
        super().pairs(reference, candidate)
        sides = (self._blocks(as_array(side[self.outputs[0]])) for side in (reference, candidate))
        for first, second in zip(*sides, strict=True):
            yield self._probabilities(_finite(first)), self._probabilities(_finite(second))

    def _score(self, first: Array, second: Array) -> Score:
        (best, chosen, gaps), slack = _choices(first, second), self.tolerances.slack
        off = float(np.abs(first - second).max())
        ties = int(((best != chosen) & (gaps <= self.tie * slack)).sum())
        counts = {"all": gaps.size, "same": int((best == chosen).sum()), "ties": ties}
        ratio = max(off / self.limit, float(gaps.max()) / self.tie) / slack
        return Score(ratio, counts, probabilities=off)

    def result(self, total: Score) -> tuple[float, str]:
        off = total.within(self.bounded, self.limit * self.tolerances.slack)
        return total.ratio, f"{total.agreeing(self.noun)}, {off}"

    def tally(self, reference: Outputs, candidate: Outputs, feed: Callable[[], Feed]) -> Score:
        total = Score().add(*itertools.starmap(self._tally, self.pairs(reference, candidate)))
        total.ratio = math.sqrt(np.hstack(total.figures.pop("steady")).mean()) / _CLOSE_CALL
        return total

    def _tally(self, first: Array, second: Array) -> Score:
        top = np.argpartition(-first, min(_CLASSES, first.shape[1]) - 1)[:, :_CLASSES]
        top = np.take_along_axis(top, np.argsort(-np.take_along_axis(first, top, 1)), 1)
        best, got = (np.take_along_axis(side, top, 1).clip(1e-7) for side in (first, second))
        errors, margins = np.log(got / best), np.log(best[:, 0] / best[:, 1])
        noise = np.square(errors[:, :1] - errors[:, 1 : _RIVALS + 1]).mean(1)
        is_clear = (best[:, 0] - best[:, 1] > _CLEAR_LEAD) | (margins > _CLEAR_LOGITS)
        is_same = first.argmax(1) == second.argmax(1)
        counts = {"all": len(first), "same": int(is_same.sum()), "evidence": int(is_clear.sum())}
        counts["changed"] = int((is_clear & ~is_same).sum())
        # Many classes give a steadier measure than the leads over a few.
        steady = 2 * errors.var(1) if errors.shape[1] > _RIVALS else noise
        return Score(0, counts, margins=margins[is_clear], noise=noise, steady=steady)

    def pooled_result(self, total: Score) -> tuple[float, str]:
        changed, margins = total.counts["changed"], np.hstack(total.figures["margins"])
        ratio = math.sqrt(changed / max(len(margins), 1) / _CHANGED)
        figure = total.agreeing(self.noun.replace("line", "frame"))
        figure += f", {changed:,} of {len(margins):,} clear ones changed (limit {_CHANGED:.0%})"
        if len(margins) < _ENOUGH_LABELS:
            noise = math.sqrt(np.hstack(total.figures["noise"]).mean())
            ratio = max(ratio, noise / (limit := _noise_limit(margins)))
            figure += f", leads off by {noise:.2g} logits (limit {limit:.2g})"
        return ratio, figure


def _noise_limit(margins: Array) -> float:
    """Return the noise that would overturn the allowed share of leads such as these."""
    noises, leads = np.geomspace(0.02, 1, 200), np.append(margins, _CLOSE_CALL)
    # A logistic distribution stands in for the normal one, whose tails are too thin.
    expected = sigmoid(-1.7 * leads / noises[:, None]).sum(1) / max(len(leads), FEWEST_POOLED)
    return float(noises[expected <= _CHANGED].max(initial=noises[0]))


def _finite(scores: Array) -> Array:
    scores = dtypes.convert(scores, dtypes.FP32)
    return scores if np.isfinite(scores).all() else np.nan_to_num(scores, neginf=-1e30)


def _choices(first: Array, second: Array) -> tuple[Array, Array, Array]:
    """Return both sides' best classes, and how far the candidate's is behind in the reference."""
    best, chosen, rows = first.argmax(1), second.argmax(1), np.arange(len(first))
    return best, chosen, first[rows, best] - first[rows, chosen]


class Classify(Choice):
    name, noun, tie, limit = "classify", "top-1 label", 0.1, 0.05

    def _is_clear(self, evidence: Evidence, arrays: list[Array]) -> bool:
        if arrays[0].ndim != 2 or self.form != "logits":
            return arrays[0].ndim == 2
        is_small = all(np.abs(values).max() <= _LARGEST_LOGIT for values in arrays)
        # An embedding has the same shape, but no value that stands out.
        stands_out = np.mean([softmax(values).max(-1).mean() for values in arrays]) > 0.25
        # A few numbers from an image may as well be a pose or a position.
        is_many = evidence.image is not None and arrays[0].shape[1] >= _MANY_CLASSES
        return bool(is_small and stands_out and (is_many or evidence.takes_ids))


class Tokens(Choice):
    name, noun, tie, limit = "tokens", "token", 0.1, 0.1

    def _is_clear(self, evidence: Evidence, arrays: list[Array]) -> bool:
        """Whether the model scores the very vocabulary that it looks its input up in."""
        vocabulary = arrays[0].shape[-1]
        tables = (n.inputs[0] for n in walk.all_nodes(evidence.graph) if n.op == "Gather")
        is_known = any(table.shape and table.shape[0] == vocabulary for table in tables)
        return evidence.takes_ids and is_known and vocabulary >= _SMALLEST_VOCABULARY


@dataclass(frozen=True)
class Ctc(Choice):
    """Judges the text that CTC decodes from frames, which are along the last axis but one."""

    name, noun, tie, limit = "ctc", "line", 0.3, 0.03
    bounded = "confidence"

    blank: int = 0
    is_time_major: bool = False
    # Unless the task is stated, time may matter, so a class may move by only one frame.
    keeps_time: bool = True

    @classmethod
    def fit(cls, name: str, evidence: Evidence, stated: bool) -> Self | None:
        arrays = evidence.arrays(name)
        if arrays[0].ndim < 2 or (task := super().fit(name, evidence, stated)) is None:
            return None
        votes = _votes(arrays)
        blank = max((0, len(votes) - 1), key=votes.__getitem__)
        if votes[blank] == votes.sum():
            raise TooLittleData("every line is empty on this data")
        # PyTorch's CTC puts the frames first.
        batches = [len(values) for values in evidence.feed.values() if values.ndim > 1]
        first, second = arrays[0].shape[:2]
        is_batch_second = second < min(first, 8) or (second in batches and first not in batches)
        is_time_major = arrays[0].ndim == 3 and is_batch_second
        task = replace(task, blank=blank, is_time_major=is_time_major, keeps_time=not stated)
        if stated:
            return task
        letters = sum(len(task.text(line.argmax(-1))) for a in arrays for line in task._blocks(a))
        if votes.sum() - votes[blank] > _LONGEST_LETTER * letters:
            return None
        return replace(task, tensor_factor=_RAW_LINES_FACTOR) if task.form == "logits" else task

    def _is_clear(self, evidence: Evidence, arrays: list[Array]) -> bool:
        """Whether these are many frames of a signal, often of the first or the last class."""
        if arrays[0].ndim != 3 or evidence.takes_ids or arrays[0].shape[-1] < _MANY_CLASSES:
            return False
        frames, votes = max(arrays[0].shape[:2]), _votes(arrays)
        if self.form == "logits" and np.mean([softmax(a).max(-1).mean() for a in arrays]) < 0.8:
            return False
        shapes = [getattr(other, "shape", ()) for other in evidence.examples[0].values()]
        # A detector's queries are mostly background too, but come with boxes.
        has_boxes = any(
            4 in shape[1:] and frames in shape and shape != arrays[0].shape for shape in shapes
        )
        return bool(frames >= 8 and not has_boxes and max(votes[[0, -1]]) >= votes.sum() / 4)

    def _blocks(self, values: Array) -> Iterable[Array]:
        """Return the lines, each as [frame, class]."""
        values = values.swapaxes(0, 1) if self.is_time_major else values
        return values.reshape(-1, *values.shape[-2:])

    def _score(self, first: Array, second: Array) -> Score:
        best, chosen, gaps = _choices(first, second)
        text, gap, slack = self.text(best), 0.0, self.tolerances.slack
        if is_changed := self.text(chosen) != text:
            is_tie = gaps <= self.tie * slack
            is_clear = self.text(np.where(is_tie, best, chosen)) != text
            gap = float(gaps.max() if is_clear else gaps[is_tie].max() / 2)
        far = gaps[(chosen != np.roll(best, 1)) & (chosen != np.roll(best, -1))].max(initial=0)
        if self.keeps_time and far > self.tie * slack:
            gap, is_changed = max(gap, float(far)), True
        off = abs(float(first.max(-1).mean() - second.max(-1).mean()))
        # This never fails a line, but lets a search rank the nodes by their error.
        noise = min(2 * float(np.abs(first - second).max()), 0.6)
        is_tied = is_changed and gap <= self.tie * slack
        ratio = max(off / self.limit / slack, gap / self.tie / slack, noise)
        counts = {"all": 1, "same": int(not is_changed), "ties": int(is_tied)}
        return Score(ratio, counts, confidence=off)

    def _tally(self, first: Array, second: Array) -> Score:
        score, (best, chosen, gaps) = super()._tally(first, second), _choices(first, second)
        old, new = self.text(best), self.text(np.where(gaps <= self.tie, best, chosen))
        blocks = difflib.SequenceMatcher(None, old, new, autojunk=False).get_matching_blocks()
        score.counts["edits"] = max(len(old), len(new)) - sum(block.size for block in blocks)
        score.counts["evidence"] = len(old)
        return score

    def pooled_result(self, total: Score) -> tuple[float, str]:
        """Count the characters. Unless the task is stated, each frame's class counts too."""
        count, edits = total.counts["evidence"], total.counts["edits"]
        ratio = math.sqrt(edits / max(count, 1) / _CHANGED)
        figure = f"{edits:,} of {counted(count, 'character')} changed (limit {_CHANGED:.0%})"
        if self.keeps_time and (frames := super().pooled_result(total))[0] > ratio:
            return frames[0], f"{figure}; {frames[1]}"
        return ratio, figure

    def text(self, frames: Array) -> list[int]:
        return [label for label, _ in itertools.groupby(frames.tolist()) if label != self.blank]


def _votes(arrays: list[Array]) -> Array:
    """Return how many frames each class wins."""
    best = np.concatenate([values.argmax(-1).reshape(-1) for values in arrays])
    return np.bincount(best, minlength=arrays[0].shape[-1])
