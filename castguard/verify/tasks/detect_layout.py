"""Find the boxes, scores and labels among a detector's outputs, and read them as one table."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from castguard.base import dtypes
from castguard.base.dtypes import Array
from castguard.verify.meters import Outputs
from castguard.verify.tasks.base import Evidence, sigmoid, softmax

# A row is a detection from this score on, as in most detectors' own post-processing.
THRESHOLD = 0.25
_FEWEST_ROWS, FEWEST_FOUND = 16, 3
# Objects fill less than these shares of a detector's rows, and of a heat map.
_MOST_ROWS_FOUND, _MOST_CELLS_FOUND = 0.5, 0.1
# The side of the box that stands for a heat map's cell, so that an NMS leaves one for each peak.
_PEAK_CELLS = 10
_MASK_PIXELS = 64


class Rows(NamedTuple):
    """One image's candidates."""

    boxes: Array
    # For each class.
    scores: Array
    labels: Array
    # Keypoints, mask coefficients and the like.
    others: Array

    @property
    def best(self) -> Array:
        return np.asarray(self.scores.max(1, initial=0))


@dataclass(frozen=True)
class Layout:
    # By output: the axis of its fields, or None if it is one field.
    axes: Mapping[str, int | None]
    is_batched: bool
    # Columns of the outputs' fields, side by side. A head that is not decoded has no boxes.
    boxes: Sequence[int] = ()
    scores: Sequence[int] = ()
    labels: Sequence[int] = ()
    others: Sequence[int] = ()
    # It turns the scores into probabilities, if they are logits.
    activation: Callable[[Array], Array] = np.asarray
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
        scores = self.activation(table[..., self.scores])
        if self.background is not None:
            scores = np.delete(scores, self.background, -1)
        if self.has_objectness:
            scores = scores[..., :1] * scores[..., 1:]
        boxes = table[..., self.boxes] if self.boxes else [self._cells(outputs)] * len(table)
        fields = boxes, scores, table[..., self.labels], table[..., self.others]
        return [Rows(*image) for image in zip(*fields, strict=True)]

    def _cells(self, outputs: Outputs) -> Array:
        name, axis = next(iter(self.axes.items()))
        grid = [1, *_grid(outputs[name], axis)[self.is_batched :]]
        corners = np.indices(grid)[-2:].reshape(2, -1).T
        return np.hstack([corners, corners + _PEAK_CELLS])


def find_layout(name: str, evidence: Evidence, stated: bool) -> Layout | None:
    """Return the layout in which the output `name` contains the boxes, if there is one."""
    first = evidence.arrays(name)[0]
    if first.dtype not in dtypes.FLOATS or first.ndim < 2:
        return None
    is_boxes = evidence.width(name, -1) == 4
    layout = _separate_outputs(name, evidence, stated) if is_boxes else None
    if (layout := layout or _single_output(name, evidence, stated)) is None:
        return _undecoded(name, evidence, stated)
    layout = _with_classes(layout, _stacked(layout, evidence)[:, layout.scores])
    if stated or name in evidence.selections.names:
        return layout
    scores = np.vstack([rows.scores for each in evidence.examples for rows in layout.images(each)])
    is_sparse = (scores >= THRESHOLD).any(1).sum() <= _MOST_ROWS_FOUND * len(scores)
    return layout if evidence.takes_maps and (is_sparse or layout.background is not None) else None


def _undecoded(name: str, evidence: Evidence, stated: bool) -> Layout | None:
    """Return the layout of scores and of what is read where they are high, in any outputs."""
    first = evidence.arrays(name)[0]
    if name in evidence.selections.names or not (stated or evidence.takes_maps):
        return None
    is_last = {3: first.shape[2:] <= first.shape[1:2], 4: evidence.has_channels_last(first)}
    axes = _same_rows(name, -1 if is_last.get(first.ndim, True) else 1, evidence)
    axes = max(axes, _same_rows(name, None, evidence) if first.ndim < 4 else {}, key=len)
    axes = {other: axis for other, axis in axes.items() if not _is_whole(other, evidence)}
    if name not in axes:
        return None
    layout = Layout(axes, first.ndim > 2 or axes[name] is None)
    is_score = np.concatenate([_is_probability(n, axis, evidence) for n, axis in axes.items()])
    if not (stated or _may_be_a_heat_map(layout, is_score, evidence)):
        return None
    if not len(fields := _stacked(layout, evidence)):
        return None
    if not is_score.any():
        is_score = (fields.min(0) >= 0) & (fields.max(0) <= 1)
    if is_raw := not is_score.any():
        layout, fields, is_score = replace(layout, activation=sigmoid), sigmoid(fields), ~is_score
    is_rare = is_score & ((fields >= THRESHOLD).mean(0) <= _MOST_CELLS_FOUND)
    is_score = is_rare if is_rare.any() or is_raw or not stated else is_score
    found = fields[:, is_score][fields[:, is_score] >= THRESHOLD]
    # The regions of a mask are large and white.
    is_mask = (found > 0.9).sum() > max(found.size / 2, _MASK_PIXELS * len(evidence.examples))
    if not is_score.any() or (not stated and (is_mask or found.size < FEWEST_FOUND)):
        return None
    scores, others = (np.flatnonzero(marks).tolist() for marks in (is_score, ~is_score))
    return replace(layout, scores=scores, others=others)


def _may_be_a_heat_map(layout: Layout, is_score: Array, evidence: Evidence) -> bool:
    """Whether the graph shows scores for many places, and other values beside them."""
    name, axis = next(iter(layout.axes.items()))
    places = np.prod(_grid(first := evidence.arrays(name)[0], axis)[layout.is_batched :])
    # The rows of a matrix may be a batch.
    is_many = places >= _FEWEST_ROWS**2 and axis if first.ndim == 2 else places >= _FEWEST_ROWS
    is_choice = any("distribution" in evidence.maps.meanings[other].kinds for other in layout.axes)
    return bool(is_many and is_score.any() and not (is_score.all() or is_choice))


def _grid(values: Array, axis: int | None) -> list[int]:
    """Return a shape without the axis of its fields."""
    return list(values.shape if axis is None else np.delete(values.shape, axis))


def _same_rows(name: str, axis: int | None, evidence: Evidence) -> dict[str, int | None]:
    """Return the outputs with the same rows as `name`, itself first, and their fields' axes."""
    axes: dict[str, int | None] = {}
    for other in (name, *evidence.free):
        ndim = min(each[other].ndim for each in evidence.examples)
        for own in (axis,) if other == name else (None, -1, 1)[: min(ndim, 2) + 1]:
            grids = ((_grid(x[name], axis), _grid(x[other], own)) for x in evidence.examples)
            if all(ours == theirs for ours, theirs in grids) and evidence.width(other, own):
                axes.setdefault(other, own)
    return axes


def _is_probability(name: str, axis: int | None, evidence: Evidence) -> Array:
    """Return which of an output's fields the graph shows to be probabilities."""
    meaning, numbers = evidence.maps.meanings[name], evidence.numbers(name)
    if axis is None or numbers is None or not numbers.size:
        return np.full(evidence.width(name, axis), meaning.is_probability)
    return np.isin(np.array(meaning.kinds)[_line(numbers, axis)], ["probability", "distribution"])


def _single_output(name: str, evidence: Evidence, stated: bool) -> Layout | None:
    """Return the layout of one output that has all fields along one axis."""
    first, numbers = evidence.arrays(name)[0], evidence.numbers(name)
    is_selected = name in evidence.selections.names
    kinds = np.array(evidence.maps.meanings[name].kinds)
    if numbers is not None and numbers.size:
        if (axis := _field_axis(numbers, kinds)) is None:
            return None
        parts = _line(numbers, axis)
    elif (stated and first.ndim <= 3) or is_selected:
        axis, parts = -1 if is_selected or first.shape[-1] <= first.shape[-2] else -2, None
    else:
        return None
    if evidence.width(name, axis) < 5:
        return None
    is_score, is_label = np.zeros((2, first.shape[axis]), bool)
    if parts is not None:
        is_score, is_label = _is_probability(name, axis, evidence), kinds[parts] == "whole"
        # Boxes that are shares of the image come from a Sigmoid too.
        if is_score[:4].all() and _starts_with_a_box(parts) and is_score[4]:
            is_score[:4] = False
    if stated or is_selected:
        # Rows that were picked from mixed fields hide their kinds from the graph, but not the data.
        fields = _stacked(Layout({name: axis}, first.ndim > 2), evidence)
        is_whole = (fields == np.rint(fields)).all(0) & ~is_score
        start = int(is_label[0] or (is_whole[0] and not is_whole[1:5].any()))
        is_after = np.arange(len(is_whole)) >= start + 4
        is_label |= is_whole & (is_after | (np.arange(len(is_whole)) < start))
        if not is_score.any():
            is_score = ((fields >= 0) & (fields <= 1)).all(0) & ~is_label & is_after
        if not stated and parts is None:
            # Only pairs of corners, in pixels, can be told from other fields.
            boxes = fields[:, start : start + 4]
            if not (boxes.max(initial=0) > 2 and (boxes[:, 2:] >= boxes[:, :2]).mean() > 0.95):
                return None
    # Later probabilities belong to keypoints and the like.
    is_score &= np.cumsum(np.diff(is_score, prepend=False)) < 2
    rest = np.flatnonzero(~is_score & ~is_label).tolist()
    is_long = first.size >= _FEWEST_ROWS * first.shape[axis] or is_selected
    if len(rest) < 4 or rest[3] - rest[0] != 3 or not is_score.any() or not (is_long or stated):
        return None
    scores, labels = (np.flatnonzero(marks).tolist() for marks in (is_score, is_label))
    return Layout({name: axis}, first.ndim > 2, rest[:4], scores, labels, rest[4:])


def _field_axis(numbers: Array, kinds: Array) -> int | None:
    """Return the axis of the fields. With several heads, the parts change along the rows too."""
    axes = _varying_axes(kinds[numbers]) or _varying_axes(numbers)
    if len(axes) > 1:
        axes = [axis for axis in axes if _starts_with_a_box(_line(numbers, axis))]
    return axes[0] if len(axes) == 1 else None


def _line(numbers: Array, axis: int) -> Array:
    return np.asarray(np.moveaxis(numbers, axis, -1)[(0,) * (numbers.ndim - 1)])


def _starts_with_a_box(parts: Array) -> bool:
    return bool(len(parts) > 4 and (parts[:4] == parts[0]).all() and parts[0] not in parts[4:])


def _varying_axes(values: Array) -> list[int]:
    return [axis for axis in range(values.ndim) if (values != values.take([0], axis)).any()]


def _separate_outputs(name: str, evidence: Evidence, stated: bool) -> Layout | None:
    """Return the layout of boxes of [..., rows, 4] whose scores and labels are other outputs."""
    example = evidence.examples[0]
    rows, is_selected = example[name].shape[:-1], name in evidence.selections.names
    if not (stated or is_selected or (len(rows) == 2 and rows[1] >= _FEWEST_ROWS)):
        return None
    free = [n for n in evidence.free if not is_selected or n in evidence.selections.names]
    axes = _same_rows(name, -1, replace(evidence, free=free))
    del axes[name]
    floats = [other for other in axes if not _is_whole(other, evidence)]
    scoring = (
        [other for other in floats if evidence.maps.meanings[other].is_probability]
        or [n for n in floats if all(((a >= 0) & (a <= 1)).all() for a in evidence.arrays(n))]
        or floats
    )
    # Beside one score for each row, wider probabilities belong to masks or keypoints.
    scoring = [other for other in scoring if is_selected and axes[other] is None] or scoring
    if not scoring or (len(scoring) > 1 and not stated):
        return None
    labelling = [other for other, axis in axes.items() if other not in floats and axis is None]
    # Selected rows take their other outputs along, whatever the shapes of those.
    others = [] if is_selected else [other for other in floats if other != scoring[0]]
    members = {name: -1} | {n: axes[n] for n in (*labelling, scoring[0], *others)}
    fields, start = _stacked(Layout(members, len(rows) > 1), evidence), 4 + len(labelling)
    end = start + evidence.width(scoring[0], axes[scoring[0]])
    columns = range(4), range(start, end), range(4, start), range(end, fields.shape[1])
    layout, scores = Layout(members, len(rows) > 1, *columns), fields[:, start:end]
    if not scores.size or (scores.min() >= 0 and scores.max() <= 1):
        return layout
    if _background(scores) is not None:
        return replace(layout, activation=softmax)
    # Few rows are objects, so logits for a Sigmoid are nearly all negative.
    return replace(layout, activation=sigmoid) if stated or (scores < 0).mean() > 0.9 else None


def _is_whole(name: str, evidence: Evidence) -> bool:
    arrays = evidence.arrays(name)
    if arrays[0].dtype not in dtypes.FLOATS or evidence.maps.meanings[name].kinds == ["whole"]:
        return True
    is_whole = all(values.size and (values == np.rint(values)).all() for values in arrays)
    return is_whole and not evidence.maps.meanings[name].is_probability


def _with_classes(layout: Layout, scores: Array) -> Layout:
    if scores.shape[1] < 2 or not scores.size or layout.activation is sigmoid:
        return layout
    if layout.activation is softmax or np.allclose(scores.sum(1), 1, atol=0.01):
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


def _stacked(layout: Layout, evidence: Evidence) -> Array:
    """Return the rows of all examples, as [row, field]."""
    return np.concatenate([image for each in evidence.examples for image in layout.table(each)])
