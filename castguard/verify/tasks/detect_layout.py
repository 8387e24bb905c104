"""Find the boxes, scores and labels among a detector's outputs, and read them as one table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from castguard.base import dtypes
from castguard.base.dtypes import Array
from castguard.verify.meters import Outputs
from castguard.verify.tasks.base import Evidence, sigmoid, softmax

# A row is a detection from this score on, as in most detectors' own post-processing.
THRESHOLD = 0.25
_FEWEST_ROWS = 16


class Rows(NamedTuple):
    """One image's candidates."""

    boxes: Array
    # For each class.
    scores: Array
    labels: Array
    # Keypoints, mask coefficients and the like.
    others: Array


@dataclass(frozen=True)
class DetectorLayout:
    # By output: the axis of its fields, or None if it is one field.
    axes: Mapping[str, int | None]
    is_batched: bool
    # Columns of the outputs' fields, side by side.
    boxes: Sequence[int] = ()
    scores: Sequence[int] = ()
    labels: Sequence[int] = ()
    others: Sequence[int] = ()
    activation: Literal["none", "softmax", "sigmoid"] = "none"
    # Among the scores: the class that means no object, or the score that all others are times.
    background: int | None = None
    has_objectness: bool = False

    def table(self, outputs: Outputs) -> Array:
        """Return the outputs side by side, as [image, row, field]."""
        parts = []
        for name, axis in self.axes.items():
            values = outputs[name]
            values = values[..., None] if axis is None else np.moveaxis(values, axis, -1)
            values = values if self.is_batched else values[None]
            rows = int(np.prod(values.shape[1:-1]))
            parts.append(values.reshape(len(values), rows, values.shape[-1]).astype(np.float32))
        return np.concatenate(parts, -1)

    def images(self, outputs: Outputs) -> list[Rows]:
        table = self.table(outputs)
        scores = table[..., self.scores]
        if self.activation != "none":
            scores = (softmax if self.activation == "softmax" else sigmoid)(scores)
        if self.background is not None:
            scores = np.delete(scores, self.background, -1)
        if self.has_objectness:
            scores = scores[..., :1] * scores[..., 1:]
        fields = table[..., self.boxes], scores, table[..., self.labels], table[..., self.others]
        return [Rows(*image) for image in zip(*fields, strict=True)]


def find_layout(
    name: str, free: Sequence[str], evidence: Evidence, stated: bool
) -> DetectorLayout | None:
    """Return the layout in which the output `name` contains the boxes, if there is one."""
    first = evidence.arrays(name)[0]
    if first.dtype not in dtypes.FLOATS or first.ndim < 2:
        return None
    is_boxes = _width(name, -1, evidence) == 4
    layout = _apart(name, free, evidence, stated) if is_boxes else None
    if (layout := layout or _together(name, evidence, stated)) is None:
        return None
    fields = _stacked(layout, evidence)
    # Sizes and far corners are positive. Offsets from anchors are not, but come from an image.
    has_sizes = not fields.size or (fields[:, layout.boxes[2:]] >= 0).mean() > 0.95
    is_clear = has_sizes or evidence.takes_images or name in evidence.selections.names
    return _with_classes(layout, fields[:, layout.scores]) if stated or is_clear else None


def _together(name: str, evidence: Evidence, stated: bool) -> DetectorLayout | None:
    """Return the layout of one output that has all fields along one axis."""
    first, numbers = evidence.arrays(name)[0], evidence.numbers(name)
    is_selected, kinds = name in evidence.selections.names, np.array(evidence.meanings[name].kinds)
    if numbers is not None and numbers.size:
        if (axis := _field_axis(numbers, kinds)) is None:
            return None
        parts = _line(numbers, axis)
    elif stated or is_selected:
        axis, parts = -1 if is_selected or first.shape[-1] <= first.shape[-2] else -2, None
    else:
        return None
    if _width(name, axis, evidence) < 5:
        return None
    is_score, is_label = np.zeros((2, first.shape[axis]), bool)
    if parts is not None:
        is_score = np.isin(kinds[parts], ["probability", "distribution"])
        is_label = kinds[parts] == "whole"
        # Boxes that are shares of the image come from a Sigmoid too.
        if is_score[:4].all() and _starts_with_a_box(parts) and is_score[4]:
            is_score[:4] = False
    if stated or is_selected:
        # Rows that were picked from mixed fields hide their kinds from the graph, but not the data.
        fields = _stacked(DetectorLayout({name: axis}, first.ndim > 2), evidence)
        is_whole = (fields == np.rint(fields)).all(0) & ~is_score
        start = int(is_label[0] or (is_whole[0] and not is_whole[1:5].any()))
        is_after = np.arange(len(is_whole)) >= start + 4
        is_label |= is_whole & (is_after | (np.arange(len(is_whole)) < start))
        if not is_score.any():
            is_score = ((fields >= 0) & (fields <= 1)).all(0) & ~is_label & is_after
        if not stated and parts is None and not _are_corners(fields[:, start : start + 4]):
            return None
    # Later probabilities belong to keypoints and the like.
    is_score &= np.cumsum(np.diff(is_score, prepend=False)) < 2
    rest = np.flatnonzero(~is_score & ~is_label).tolist()
    is_long = first.size >= _FEWEST_ROWS * first.shape[axis] or is_selected
    if len(rest) < 4 or rest[3] - rest[0] != 3 or not is_score.any() or not (is_long or stated):
        return None
    scores, labels = (np.flatnonzero(marks).tolist() for marks in (is_score, is_label))
    return DetectorLayout({name: axis}, first.ndim > 2, rest[:4], scores, labels, rest[4:])


def _field_axis(numbers: Array, kinds: Array) -> int | None:
    """Return the axis of the fields. With several heads, the parts change along the rows too."""
    axes = [a for a in range(numbers.ndim) if _varies(kinds[numbers], a)]
    axes = axes or [a for a in range(numbers.ndim) if _varies(numbers, a)]
    if len(axes) > 1:
        axes = [axis for axis in axes if _starts_with_a_box(_line(numbers, axis))]
    return axes[0] if len(axes) == 1 else None


def _width(name: str, axis: int | None, evidence: Evidence) -> int:
    """Return the number of fields on an axis, or 0 if that varies."""
    shapes = [example[name].shape for example in evidence.examples]
    if len(set(map(len, shapes))) > 1:
        return 0
    widths = {1 if axis is None else shape[axis] for shape in shapes}
    return widths.pop() if len(widths) == 1 else 0


def _line(numbers: Array, axis: int) -> Array:
    line: Array = np.moveaxis(numbers, axis, -1)[(0,) * (numbers.ndim - 1)]
    return line


def _starts_with_a_box(parts: Array) -> bool:
    return bool(len(parts) > 4 and (parts[:4] == parts[0]).all() and parts[0] not in parts[4:])


def _are_corners(boxes: Array) -> bool:
    """Whether boxes are pairs of corners, in pixels."""
    return bool(boxes.max(initial=0) > 2 and (boxes[:, 2:] >= boxes[:, :2]).mean() > 0.95)


def _varies(values: Array, axis: int) -> bool:
    return bool((values != values.take([0], axis)).any())


def _apart(
    name: str, free: Sequence[str], evidence: Evidence, stated: bool
) -> DetectorLayout | None:
    """Return the layout of boxes of [..., rows, 4] whose scores and labels are other outputs."""
    example = evidence.examples[0]
    rows, is_selected = example[name].shape[:-1], name in evidence.selections.names
    if not (stated or is_selected or (len(rows) == 2 and rows[1] >= _FEWEST_ROWS)):
        return None
    axes: dict[str, int | None] = {}
    for other in free:
        if other == name or (is_selected and other not in evidence.selections.names):
            continue
        shapes = [(each[name].shape[:-1], each[other].shape) for each in evidence.examples]
        for axis, of_rows in ((None, np.s_[:]), (-1, np.s_[:-1]), (1, np.s_[::2])):
            if all(ours == theirs[of_rows] for ours, theirs in shapes):
                axes.setdefault(other, axis)
    axes = {other: axis for other, axis in axes.items() if _width(other, axis, evidence)}
    floats = [other for other in axes if not _is_whole(other, evidence)]
    scoring = (
        [other for other in floats if evidence.meanings[other].is_probability]
        or [n for n in floats if all(((a >= 0) & (a <= 1)).all() for a in evidence.arrays(n))]
        or floats
    )
    # Beside one score for each row, wider probabilities belong to masks or keypoints.
    scoring = [other for other in scoring if is_selected and axes[other] is None] or scoring
    if not scoring or (len(scoring) > 1 and not stated):
        return None
    labelling = [other for other, axis in axes.items() if other not in floats and axis is None]
    layout = DetectorLayout(
        {name: -1} | {n: axes[n] for n in (*labelling, scoring[0])}, len(rows) > 1
    )
    start, fields = 4 + len(labelling), _stacked(layout, evidence)
    layout = replace(
        layout, boxes=range(4), labels=range(4, start), scores=range(start, fields.shape[1])
    )
    scores = fields[:, start:]
    if not scores.size or (scores.min() >= 0 and scores.max() <= 1):
        return layout
    if _background(scores) is not None:
        return replace(layout, activation="softmax")
    # Few rows are objects, so logits for a Sigmoid are nearly all negative.
    return replace(layout, activation="sigmoid") if stated or (scores < 0).mean() > 0.9 else None


def _is_whole(name: str, evidence: Evidence) -> bool:
    arrays = evidence.arrays(name)
    if arrays[0].dtype not in dtypes.FLOATS or evidence.meanings[name].kinds == ["whole"]:
        return True
    is_whole = all(values.size and (values == np.rint(values)).all() for values in arrays)
    return is_whole and not evidence.meanings[name].is_probability


def _with_classes(layout: DetectorLayout, scores: Array) -> DetectorLayout:
    if scores.shape[1] < 2 or not scores.size or layout.activation == "sigmoid":
        return layout
    if layout.activation == "softmax" or np.allclose(scores.sum(1), 1, atol=0.01):
        return replace(layout, background=_background(scores))
    # Classes that are likely on many rows, beside a first score that is not, rest on that one.
    objects, likely = scores[:, 0] >= THRESHOLD, scores[:, 1:].max(1) >= THRESHOLD
    have_classes = (objects & likely).sum() >= 0.8 * objects.sum()
    is_common = likely.mean() > max(0.1, 5 * objects.mean())
    return replace(layout, has_objectness=bool(is_common and have_classes))


def _background(scores: Array) -> int | None:
    """Return the first or the last class, if it wins most rows."""
    last, best = scores.shape[1] - 1, scores.argmax(1)
    return next((index for index in (last, 0) if last and (best == index).mean() > 0.5), None)


def _stacked(layout: DetectorLayout, evidence: Evidence) -> Array:
    """Return the rows of all examples, as [row, field]."""
    return np.concatenate([image for each in evidence.examples for image in layout.table(each)])
