"""Judge segmentation masks: edges may shift, but no region may appear or vanish."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.dtypes import Array
from castguard.base.text import counted, percent
from castguard.graph import ops, walk
from castguard.runtime.batching import Feed
from castguard.verify.meters import Outputs
from castguard.verify.tasks.base import (
    SMALLEST_IMAGE,
    Evidence,
    PooledTask,
    Score,
    TooLittleData,
    sigmoid,
    softmax,
)

_FEWEST_PIXELS = 64
# The side of a patch, and how much of one may change: about what a small object covers.
_PATCH, _PATCH_LIMIT = 8, 0.5
# A class counts as having at least this many pixels, so that a speck may fray.
_SPECK = 256
# The least overlap of a quantized model's masks.
_IOU = 0.95
_DECIDING = ("ArgMax", "ArgMin", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")


@dataclass(frozen=True)
class Segment(PooledTask):
    """Judges masks of [..., height, width], with any classes on the axis before or after those."""

    name, enough = "segment", ("mask", 8)

    has_logits: bool
    # Whether the classes exclude each other.
    is_exclusive: bool
    has_channels_last: bool
    # The foreground of a typical image, in pixels. A blank one is judged against that.
    typical_area: float = 0.0

    @classmethod
    def fit(cls, name: str, evidence: Evidence, stated: bool) -> Self | None:
        arrays, meaning = evidence.arrays(name), evidence.maps.meanings[name]
        shape = arrays[0].shape
        if is_last := evidence.has_channels_last(arrays[0]) and shape[-1] < min(shape[-3:-1]):
            arrays = [np.moveaxis(values, -1, -3) for values in arrays]
        arrays = [
            a for a in arrays if a.ndim > 1 and a.size and min(a.shape[-2:]) >= SMALLEST_IMAGE
        ]
        if not arrays:
            return None
        first = arrays[0]
        decides = meaning.head is not None and _ends_in_a_decision(meaning.head)
        has_labels = first.dtype not in dtypes.FLOATS or meaning.kinds == ["whole"] or decides
        has_logits = not (has_labels or all(a.min() >= 0 and a.max() <= 1 for a in arrays))
        has_classes = not has_labels and first.ndim > 3 and first.shape[-3] > 1
        is_exclusive = has_classes and (has_logits or np.allclose(first.sum(-3), 1, atol=0.01))
        if not stated:
            is_mask = meaning.is_probability and (
                is_exclusive or ("distribution" not in meaning.kinds and _are_masks(arrays))
            )
            if not (evidence.image is not None and first.ndim > 2 and (is_mask or decides)):
                return None
        limits = evidence.tolerances
        task = cls((name,), limits, has_logits, is_exclusive, is_last, has_labels=has_labels)
        labels = (task._labels(task._probabilities(image)) for a in arrays for image in _images(a))
        areas = [int(np.count_nonzero(each)) for each in labels]
        if max(areas) < _FEWEST_PIXELS:
            raise TooLittleData("its masks are empty on this data")
        typical = float(np.median([area for area in areas if area >= _FEWEST_PIXELS]))
        return replace(task, typical_area=typical)

    def _probabilities(self, values: Array) -> Array:
        if not self.has_logits:
            return values
        return softmax(values, -3) if self.is_exclusive else sigmoid(values)

    def _labels(self, shares: Array) -> Array:
        """Return each pixel's class. Zero is the background."""
        if self.has_labels:
            return shares
        return shares.argmax(-3) if self.is_exclusive else shares > 0.5

    def pairs(self, reference: Outputs, candidate: Outputs) -> Iterator[tuple[Array, Array]]:
        (sides,) = super().pairs(reference, candidate)
        images = (_images(np.moveaxis(s, -1, -3) if self.has_channels_last else s) for s in sides)
        return zip(*(map(self._probabilities, side) for side in images), strict=True)

    def _score(self, first: Array, second: Array) -> Score:
        old, new = self._labels(first), self._labels(second)
        off = old != new if self.has_labels else np.abs(first - second)
        # Each class counts against its own area too, so that a thin one cannot vanish.
        shares = [each.sum() / max(each.size, _SPECK) for each in self._by_class(old, new, off)]
        area = int(np.count_nonzero(old))
        if self.is_exclusive:
            off, area = off.sum(-3) / 2, old.size
        moved = float(max([off.sum() / max(area, self.typical_area), *shares]))
        counts = {"all": int(np.count_nonzero((old != 0) | (new != 0)))}
        counts["same"] = counts["all"] - int(np.count_nonzero(old != new))
        ratio = max(moved / self.tolerances.probability, _worst_patch(off) / _PATCH_LIMIT)
        return Score(ratio, counts, moved=moved)

    def _by_class(self, old: Array, new: Array, off: Array) -> Iterator[Array]:
        """Yield the errors on each class's own pixels."""
        if self.has_labels or self.is_exclusive:
            for label in np.union1d(old[old != new], new[old != new]):
                yield (off[label] if self.is_exclusive else off)[(old == label) | (new == label)]
        else:
            yield from (off[i][(old | new)[i]] for i in np.ndindex(old.shape[:-2]))

    def result(self, total: Score) -> tuple[float, str]:
        counts, limit = total.counts, self.tolerances.probability
        overlap = percent(counts["same"] / counts["all"] if counts["all"] else 1)
        changed = counted(counts["all"] - counts["same"], "pixel")
        text = f"masks overlap {overlap} (IoU), {changed} changed"
        if (moved := total.worst("moved")) > limit:
            text += f", {moved:.1%} of a mask's weight moved (limit {limit:.0%})"
        elif total.ratio > 1:
            text += ", among them a whole patch"
        return total.ratio, text

    def tally(self, reference: Outputs, candidate: Outputs, feed: Callable[[], Feed]) -> Score:
        total = Score()
        for first, second in self.pairs(reference, candidate):
            old, new = self._labels(first), self._labels(second)
            if old.ndim == 3 and not self.has_labels:
                # Masks that may overlap get a number each.
                old, new = (np.arange(1, len(old) + 1)[:, None, None] * x for x in (old, new))
            counts: dict[Any, int] = {"evidence": int(np.count_nonzero(old) >= _SPECK)}
            for side, labels in (("old", old), ("new", new), ("both", old[old == new])):
                found = zip(*np.unique(labels[labels != 0], return_counts=True), strict=True)
                counts |= {(side, label): int(count) for label, count in found}
            total.add(Score(self._score(first, second).worst("moved") / (1 - _IOU), counts))
        return total

    def pooled_result(self, total: Score) -> tuple[float, str]:
        counts = total.counts
        labels = {key[1] for key in counts if isinstance(key, tuple)}
        sums = [(counts["old", n] + counts["new", n], counts["both", n]) for n in labels]
        # A class of a few pixels may fray, and must not count as much as a large one.
        losses = [(area - 2 * both) / max(area - both, _SPECK) for area, both in sums]
        loss = sum(losses) / max(len(losses), 1)
        return loss / (1 - _IOU), f"masks overlap {1 - loss:.3f} (IoU, at least {_IOU})"


def _images(values: Array) -> Array:
    return values if values.ndim > 2 else values[None]


def _are_masks(arrays: list[Array]) -> bool:
    """Whether maps are black and white, unlike an image, and have regions, unlike a heat map."""
    is_two_tone = np.mean([(np.abs(values - 0.5) > 0.4).mean() for values in arrays]) > 0.9
    masks = [values > 0.5 for values in arrays]
    inner = sum((m[..., 1:, 1:] & m[..., :-1, 1:] & m[..., 1:, :-1]).sum() for m in masks)
    return bool(is_two_tone and inner >= sum(mask.sum() for mask in masks) / 2)


def _ends_in_a_decision(head: gs.Node) -> bool:
    """Whether a node's result is that of an ArgMax or a comparison, or a copy of one."""

    def is_copy(node: gs.Node) -> bool:
        return node.op != "Resize" or node.attrs.get("mode", "nearest") == "nearest"

    source = walk.source(head.outputs[0], ops.REARRANGING | {"Cast", "Resize"}, is_copy)
    return any(node.op in _DECIDING for node in source.inputs)


def _worst_patch(off: Array) -> float:
    """Return the largest mean over a square of pixels."""
    rows, columns = (size // _PATCH for size in off.shape[-2:])
    cropped = off[..., : rows * _PATCH, : columns * _PATCH]
    patches = cropped.reshape(*off.shape[:-2], rows, _PATCH, columns, _PATCH)
    return float(patches.mean((-3, -1)).max(initial=0))
