"""Judge a detector by its detections: the rows that reach the threshold on either side."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from castguard.base import dtypes
from castguard.base.dtypes import Array
from castguard.base.text import counted
from castguard.runtime.batching import Feed
from castguard.verify.error import energy
from castguard.verify.meters import Mismatch, Outputs
from castguard.verify.tasks.base import FEWEST_POOLED, Evidence, PooledTask, Score, TooLittleData
from castguard.verify.tasks.detect_layout import FEWEST_FOUND, THRESHOLD, Layout, Rows, find_layout

# More rows than this, and as many on both sides, are taken for a TopK whose k is computed.
_FEW_ROWS = 8
# Boxes may move by this share of the image, but by no fewer and no more pixels than these.
_BOX_SHARE, _PIXELS = 0.01, (1.5, 5.0)
# Smaller coordinates are not pixels.
_SMALLEST_IMAGE = 32
# A head with this many rows has anchors, and is counted after an NMS of this overlap.
_ANCHORS, _NMS_OVERLAP, _MOST_COUNTED = 1000, 0.45, 1000
# After the graph's own NMS, this share of boxes may be replaced by one with this much overlap.
_RIVAL_OVERLAP, _RIVAL_SHARE = 0.3, 0.1
# What comes with a box, such as a mask's coefficients, may have this many times a tensor's error.
_OTHERS_FACTOR = 3
# Heads beside a heat map may be read elsewhere too, so there they keep this many of its budgets.
_ELSEWHERE_FACTOR = 10
# A quantized model's least AP. That does not see all scores sink together, as a threshold does.
_AP, _SCORE_ERROR = 0.95, 0.05
# The overlaps that COCO's AP averages over, and the least score of a row that is ranked.
_OVERLAPS, _LEAST_SCORE = np.linspace(0.5, 0.95, 10), 0.05


@dataclass(frozen=True)
class Selection:
    """A detector's own TopK or NMS: its limits, and the outputs that follow its rows."""

    # The least score that the graph lets through, and the most rows.
    threshold: float
    caps: Collection[float | None]
    # Other outputs: those with something for each row, such as a mask, and counts of the rows.
    beside: Sequence[str]
    counts: Sequence[str]


def _allowed(found: Array, every: Array, evidence: Evidence) -> float:
    """Return the error that some fields may have, from their values in detections and anywhere."""
    limits, size = evidence.tolerances, math.sqrt(energy(found) / found.size) or 1.0
    variation = max(float(found.std()), float(np.nan_to_num(every).std())) or size
    return min(_OTHERS_FACTOR * limits.error * size, limits.variation * variation)


def _selection_of(layout: Layout, evidence: Evidence, lowest_score: float) -> Selection | None:
    """Return the selection that a detector's rows pass, or None if they keep their places."""
    selections, (name, *_) = evidence.selections, layout.axes
    if name not in selections.names:
        return None
    shapes = [layout.table(each).shape[:2] for each in evidence.examples]
    has_rows, start = any(rows > 1 for _, rows in shapes), 0 if layout.is_batched else 1
    beside, counts = [], []
    for other in selections.names:
        if other in layout.axes or not isinstance(evidence.examples[0].get(other), np.ndarray):
            continue
        pairs = [(each[other], rows) for each, rows in zip(evidence.examples, shapes, strict=True)]
        if has_rows and all(values.shape[: 2 - start] == rows[start:] for values, rows in pairs):
            beside.append(other)
        elif all(v.size == rows[0] and v.dtype in dtypes.NUMBERS for v, rows in pairs):
            counts.append(other)
    threshold = max((level for level in selections.thresholds if level <= lowest_score), default=0)
    return Selection(threshold, selections.caps, beside, counts)


@dataclass(frozen=True, eq=False)
class Detect(PooledTask):
    name, enough = "detect", ("detection", round(1 / (1 - _AP)))

    layout: Layout
    box_limit: float
    is_in_pixels: bool
    has_corners: bool
    # For each other field, its limit if it is a position or a probability, and else Inf.
    field_limits: Array
    # The other fields by their output, each with its limit on the root mean square.
    groups: Sequence[tuple[Array, float]]
    selection: Selection | None

    @classmethod
    def fit(cls, name: str, evidence: Evidence, stated: bool) -> Self | None:
        if (layout := find_layout(name, evidence, stated)) is None:
            return None
        images = [image for each in evidence.examples for image in layout.images(each)]
        every = Rows(*map(np.concatenate, zip(*images, strict=True)))
        scores = every.best
        boxes, others = every.boxes[scores >= THRESHOLD], every.others[scores >= THRESHOLD]
        if len(boxes) < FEWEST_FOUND or not np.isfinite(boxes).all():
            raise TooLittleData(f"fewer than {FEWEST_FOUND} rows score {THRESHOLD} on this data")
        extent = float(np.abs(boxes).max())
        is_in_pixels = extent >= _SMALLEST_IMAGE
        # Offsets from anchors, and distances in strides, can be well over 1.
        limit = _BOX_SHARE * max(extent / 2, 1)
        if is_in_pixels:
            limit = float(np.clip(_BOX_SHARE * extent, *_PIXELS))
        limit *= evidence.tolerances.slack
        is_share = ((every.others >= 0) & (every.others <= 1)).all(0)
        limits = np.where(is_share, evidence.tolerances.probability, np.inf)
        limits[is_in_pixels & (others.mean(0) >= _SMALLEST_IMAGE)] = limit
        widths = [evidence.width(other, axis) for other, axis in layout.axes.items()]
        owners = np.repeat(range(len(widths)), widths)[list(layout.others)]
        groups = [np.isinf(limits) & (owners == n) for n in np.unique(owners[np.isinf(limits)])]
        # Overlaps, and so an AP, mean something only if the boxes are decoded.
        is_pooled = evidence.tolerances.is_pooled and layout.boxes and (boxes[:, 2:] > 0).all()
        return cls(
            tuple(layout.axes),
            replace(evidence.tolerances, is_pooled=bool(is_pooled)),
            layout,
            limit,
            is_in_pixels,
            has_corners=bool((boxes[:, 2:] >= boxes[:, :2]).all()),
            field_limits=limits,
            groups=[(g, _allowed(others[:, g], every.others[:, g], evidence)) for g in groups],
            selection=_selection_of(layout, evidence, float(scores[scores > 0].min())),
            tensor_factor=None if stated or layout.boxes else _ELSEWHERE_FACTOR,
            has_labels=bool(layout.labels),
        )

    def pairs(self, reference: Outputs, candidate: Outputs) -> list[tuple[Rows, Rows]]:
        for name in self.outputs:
            expected, got = reference[name], candidate[name]
            is_fixed = self.selection is None
            if expected.ndim != got.ndim or (is_fixed and expected.shape != got.shape):
                raise Mismatch.of_shape(expected, got)
            if np.isfinite(expected).all() and (wrong := np.count_nonzero(~np.isfinite(got))):
                raise Mismatch.of(wrong, got.size, "values turned NaN or Inf", is_finite=False)
        try:
            return list(zip(*map(self.layout.images, (reference, candidate)), strict=True))
        except (ValueError, IndexError) as error:
            raise Mismatch("its boxes and scores do not have the reference's shapes") from error

    def passes(self, reference: Outputs, candidate: Outputs) -> bool:
        try:
            return self.result(self.score(reference, candidate))[0] <= 1
        except Mismatch:
            return False

    @property
    def followers(self) -> Sequence[str]:
        """The outputs whose rows this task matches with the reference's, in any order."""
        rows = self.selection
        return (*self.outputs, *rows.beside, *rows.counts) if rows else ()

    def aligned(self, reference: Outputs, candidate: Outputs) -> Outputs:
        """Return the outputs that follow the candidate's rows, in the reference's order."""
        if self.selection is None or not (self.selection.beside or self.selection.counts):
            return {}
        # Only the rows that both sides detect are taken from the candidate.
        aligned = {name: reference[name].copy() for name in self.selection.beside}
        try:
            pairs = list(zip(*map(self.layout.images, (reference, candidate)), strict=True))
            for image, (first, second) in enumerate(pairs):
                batch = (image,) if self.layout.is_batched else ()
                for row in np.flatnonzero(first.best >= THRESHOLD):
                    distances = self._distances(first, second, [row], ...)
                    if distances.min(initial=np.inf) <= 1:
                        for name, ours in aligned.items():
                            ours[*batch, row] = candidate[name][*batch, distances.argmin()]
            filled = [[(rows.scores > 0).any(1).sum() for rows in pair] for pair in pairs]
            gained = np.array([new - old for old, new in filled])
            for name in self.selection.counts:
                if np.array_equal(np.ravel(candidate[name]), reference[name].ravel() + gained):
                    aligned[name] = reference[name]
        except (ValueError, IndexError):
            # Each output's own meter reports its shape.
            return {}
        return aligned

    def _score(self, first: Rows, second: Rows) -> Score:
        if self.selection is not None:
            return self._as_sets(first, second, self.selection)
        old, new = first.best, second.best
        judged = np.flatnonzero(np.maximum(old, new) >= THRESHOLD)
        score = self._differences(first, second, judged, judged)
        # The reference's detections come first, so that only the candidate's new ones are added.
        ranks = np.where(old[judged] >= THRESHOLD, 1 + old[judged], new[judged])
        peaks = judged[np.argsort(-ranks, kind="stable")]
        if len(old) >= _ANCHORS or not self.layout.boxes:
            peaks = self._suppress(first.boxes, peaks[:_MOST_COUNTED])
        is_found = old[peaks] >= THRESHOLD
        is_close = self._distances(first, second, peaks, peaks) <= 1
        is_same = is_found & (new[peaks] >= THRESHOLD) & is_close
        score.counts.update(all=int(is_found.sum()), same=int(is_same.sum()))
        score.counts.update(ties=int((is_close & ~is_same).sum()))
        return score

    def _as_sets(self, first: Rows, second: Rows, selection: Selection) -> Score:
        """Score rows that were selected by their scores, and so may come, go or change places."""
        score, limit = Score(), self.tolerances.probability
        for ours, theirs in ((first, second), (second, first)):
            best, rivals = ours.best, theirs.best
            # The score that a row needs to be among the other side's rows.
            cutoff, count = max(THRESHOLD, selection.threshold), len(best)
            if count == len(rivals) > 0 and (count in selection.caps or count > _FEW_ROWS):
                cutoff = max(cutoff, float(rivals.min()))
            for row in np.flatnonzero(best >= THRESHOLD):
                distances = self._distances(ours, theirs, [row], ...)
                is_matched = distances.min(initial=np.inf) <= 1
                score.counts.update(all=int(ours is first), same=int(ours is first and is_matched))
                overlaps = self._overlaps(ours.boxes[row], theirs.boxes) >= _RIVAL_OVERLAP
                # A class with well over half of the score has no rival.
                if best[row] > 0.5 + limit:
                    overlaps &= (ours.labels[row] == theirs.labels).all(1)
                if not is_matched and best[row] <= cutoff + limit:
                    score.add(Score(0, {"ties": 1}, rival=2))
                elif not is_matched and (overlaps & (rivals >= best[row] - limit)).any():
                    counts = {"ties": int(ours is first), "rivals": 1}
                    score.add(Score(0, counts, rival=distances.min()))
                elif len(rivals):
                    nearest = distances.argmin(0, keepdims=True)
                    score.add(self._differences(ours, theirs, [row], nearest))
                else:
                    score.add(Score(float(best[row]) / limit, scores=best[row]))
        return score

    def _distances(self, first: Rows, second: Rows, ours: Any, theirs: Any) -> Array:
        """Return the budget ratio between each pair of the rows at these indices."""
        boxes = np.abs(first.boxes[ours] - second.boxes[theirs]).max(1) / self.box_limit
        scores = np.abs(first.scores[ours] - second.scores[theirs]).max(1)
        is_relabelled = (first.labels[ours] != second.labels[theirs]).any(1)
        distances: Array = np.maximum(boxes, scores / self.tolerances.probability)
        distances[is_relabelled] += 2
        return distances

    def _differences(self, first: Rows, second: Rows, ours: Any, theirs: Any) -> Score:
        boxes, scores, _, others = (
            np.abs(old[ours] - new[theirs]) for old, new in zip(first, second, strict=True)
        )
        shares = [
            math.sqrt(energy(others[:, g]) / (others[:, g].size or 1)) / most
            for g, most in self.groups
        ]
        share = max([*shares, float((others / self.field_limits).max(initial=0))])
        ratio = max(float(self._distances(first, second, ours, theirs).max(initial=0)), share)
        return Score(ratio, boxes=boxes.max(initial=0), scores=scores.max(initial=0), others=share)

    def _detections(self, rows: Rows, least_score: float) -> tuple[Array, Array]:
        """Return the rows that an NMS within each class leaves, best first, and their classes."""
        best = rows.best
        order = np.argsort(-best, kind="stable")[: min((best >= least_score).sum(), _MOST_COUNTED)]
        classes = rows.labels[:, 0] if self.layout.labels else rows.scores.argmax(1)
        if len(best) >= _ANCHORS:
            alike = (order[classes[order] == label] for label in np.unique(classes[order]))
            kept = [row for each in alike for row in self._suppress(rows.boxes, each)]
            order = order[np.isin(order, kept)]
        return order, classes[order]

    def _suppress(self, boxes: Array, order: Array) -> Array:
        kept = []
        while len(order):
            kept.append(order[0])
            order = order[1:][self._overlaps(boxes[order[0]], boxes[order[1:]]) < _NMS_OVERLAP]
        return np.array(kept, int)

    def _overlaps(self, box: Array, others: Array) -> Array:
        """Return the intersection over union of a box with each of the others."""
        both = np.vstack([box, others]).astype(float)
        low, high = both[:, :2], both[:, 2:]
        if not self.has_corners:
            low, high = low - high / 2, low + high / 2
        areas = (high - low).prod(1)
        common = (np.minimum(high[0], high[1:]) - np.maximum(low[0], low[1:])).clip(0).prod(1)
        return np.asarray(common / np.maximum(areas[0] + areas[1:] - common, 1e-12))

    def result(self, total: Score) -> tuple[float, str]:
        count, same = total.counts["all"], total.counts["same"]
        # A change of places shows on both sides.
        is_rare = total.counts["rivals"] <= 2 * _RIVAL_SHARE * count
        # Where all scores are alike, every row is close to the cut. Most must stay all the same.
        is_kept = count - same <= max(same, FEWEST_FOUND)
        if not (is_rare and is_kept) and (ratio := total.worst("rival")) > total.ratio:
            return ratio, f"{same:,} of {counted(count, 'detection')}; the others have moved"
        parts = [total.agreeing("detection")]
        if self.layout.boxes:
            parts.append(total.within("boxes", self.box_limit, " px" if self.is_in_pixels else ""))
        parts.append(total.within("scores", self.tolerances.probability))
        if self.layout.others:
            parts.append(f"other fields at {total.worst('others'):.0%} of their limit")
        return total.ratio, ", ".join(parts)

    def tally(self, reference: Outputs, candidate: Outputs, feed: Callable[[], Feed]) -> Score:
        """Match the candidate's detections, with the reference's for labels."""
        total = Score(others=self.score(reference, candidate).worst("others"))
        errors: list[tuple[float, float]] = []
        for first, second in self.pairs(reference, candidate):
            total.add(self._matches(first, second))
            errors += self._errors(first, second)
        shares = np.reshape(errors, (-1, 2)) / (2 * _SCORE_ERROR, 1 - _AP)
        total.ratio = math.sqrt(energy(shares) / max(len(errors), FEWEST_POOLED))
        return total

    def _matches(self, first: Rows, second: Rows) -> Score:
        """Note each of the candidate's detections: its score, and at which overlaps it is right."""
        truth, classes = self._detections(first, THRESHOLD)
        score = Score(0, {"evidence": len(truth)})
        is_free = np.ones((len(_OVERLAPS), len(truth)), bool)
        for row, label in zip(*self._detections(second, _LEAST_SCORE), strict=True):
            overlaps = self._overlaps(second.boxes[row], first.boxes[truth])
            offers = np.where(is_free & (classes == label), overlaps, 0)
            hits, new = offers.max(1, initial=0) >= _OVERLAPS, second.scores[row].max()
            if hits.any():
                is_free[hits, offers[hits].argmax(1)] = False
            if hits[0]:
                old = first.scores[truth[offers[0].argmax()]].max()
                score.figures["off"].append(abs(float(new - old)))
            score.figures["hits"].append(np.append(new, hits))
        return score

    def _errors(self, first: Rows, second: Rows) -> Iterator[tuple[float, float]]:
        """Yield how far the score and the box of each confident row have moved, before NMS."""
        old, new = first.best, second.best
        if self.selection is None and len(old) >= _ANCHORS:
            for row in np.flatnonzero(np.maximum(old, new) >= THRESHOLD):
                overlap = self._overlaps(first.boxes[row], second.boxes[[row]])[0]
                yield float(new[row] - old[row]), float(1 - overlap)
        elif len(new):
            # Rows that were selected, and a set of queries, may change places.
            for row in np.flatnonzero(old >= THRESHOLD):
                overlaps = self._overlaps(first.boxes[row], second.boxes)
                twin = (overlaps - np.abs(new - old[row])).argmax()
                yield float(new[twin] - old[row]), float(1 - overlaps[twin])

    def pooled_result(self, total: Score) -> tuple[float, str]:
        count, figures = total.counts["evidence"], total.figures
        rows = np.reshape(figures["hits"], (-1, 1 + len(_OVERLAPS)))
        hits = rows[np.argsort(-rows[:, 0], kind="stable"), 1:]
        precision = hits.cumsum(0) / np.arange(1, len(hits) + 1)[:, None]
        area = (np.maximum.accumulate(precision[::-1])[::-1] * hits).sum() / len(_OVERLAPS)
        found = area / count if count else 1.0
        off, others = (float(np.mean(figures[key] or 0)) for key in ("off", "others"))
        figure = f"AP {found:.3f} on {counted(count, 'detection')} (at least {_AP})"
        figure += f", scores off by {off:.2g} on average (limit {_SCORE_ERROR})"
        figure += f", other fields at {others:.0%} of their limit" * bool(self.layout.others)
        return max((1 - found) / (1 - _AP), off / _SCORE_ERROR, others), figure
