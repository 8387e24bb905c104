"""Feeds of other lengths, in which masks, caches, positions and counts still agree."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_graphsurgeon as gs

from castguard.analysis.stress.inputs import Inputs
from castguard.base.declare import Shapes
from castguard.base.dtypes import Array
from castguard.data.fit import is_dynamic
from castguard.runtime.batching import Feed

# Without a profile, an axis grows to the larger of a size, and a multiple of the data's size.
_SEQUENCE = (4096, 16)
_IMAGE_SIDE = (1024, 4)
_IMAGE_RANK = 4


@dataclass(eq=False)
class Axis:
    """The free axes of inputs that must have one size."""

    size: int
    places: list[tuple[str, int]] = field(default_factory=list)
    longest: int = 0
    # As for the mask over a cache and new tokens: it is longer by as much as these are.
    spans: list["Axis"] = field(default_factory=list)


class Lengths:
    """The free axes of one feed. One of size 0 or 1 stays, as does the batch axis."""

    def __init__(
        self, graph: gs.Graph, seed: Feed, inputs: Inputs, is_batched: bool, largest: Shapes
    ) -> None:
        self._seed, self._inputs = seed, inputs
        axes: dict[tuple[str, int], Axis] = {}
        given: dict[Axis, int] = {}
        for tensor in graph.inputs:
            shape = seed[tensor.name].shape
            declared = [None] * len(shape) if tensor.shape is None else tensor.shape
            free = [i for i, size in enumerate(declared) if is_dynamic(size) and i >= is_batched]
            is_image = len(shape) >= _IMAGE_RANK and sum(shape[i] > 1 for i in free) > 1
            least, times = _IMAGE_SIDE if is_image else _SEQUENCE
            for index in free:
                size, symbol = shape[index], declared[index]
                axis = axes.setdefault(
                    (symbol if isinstance(symbol, str) else "", size), Axis(size)
                )
                axis.places.append((tensor.name, index))
                axis.longest = max(least, times * size)
                if len(largest.get(tensor.name, ())) == len(shape):
                    given[axis] = largest[tensor.name][index]
        self._axes = list(axes.values())
        for axis in self._axes:
            axis.longest = given.get(axis, axis.longest)
            axis.spans = self._spanned_by(axis)
        self.growing = [a for a in self._axes if 1 < a.size < a.longest and not a.spans]

    def resized(self, sizes: Mapping[Axis, int], periods: Mapping[Axis, int] = {}) -> Feed:
        """The seed, cut or repeated to these sizes. With `periods`, only its start is repeated."""
        sizes = dict(sizes)
        for axis in (each for each in self._axes if each.spans):
            sizes[axis] = axis.size + sum(sizes.get(a, a.size) - a.size for a in axis.spans)
        moved = {axis.size: size for axis, size in sizes.items() if size != axis.size}
        counting = {*self._inputs.integers, *self._inputs.switches}
        along = {name for axis in sizes for name, _ in axis.places}
        feed = self._seed | {name: _recounted(self._seed[name], moved) for name in counting - along}
        for axis, size in sizes.items():
            for name, index in axis.places:
                start = feed[name].take(range(periods.get(axis, axis.size)), index)
                feed[name] = _stretched(start, index, size, name in counting, moved)
        return feed

    def _spanned_by(self, axis: Axis) -> list[Axis]:
        if any(name not in self._inputs.masks for name, _ in axis.places):
            return []
        others = [each for each in self._axes if each is not axis and each.size]
        for pair in itertools.combinations(others, 2):
            if pair[0].size + pair[1].size == axis.size:
                return list(pair)
        return [each for each in others if axis.size - each.size in (0, 1)][:1]


def _recounted(values: Array, moved: Mapping[int, int]) -> Array:
    """A length, a shape or one position for each row follows the axis whose size it holds."""
    if values.dtype.kind == "b" or (values.ndim > 1 and values.size > len(values)):
        return values
    result = values.copy()
    for old, new in moved.items():
        if new <= np.iinfo(values.dtype).max:
            result[values == old] = new
    return result


def _stretched(
    values: Array, index: int, size: int, may_count: bool, moved: Mapping[int, int]
) -> Array:
    """Positions go on counting, from the new end of a cache if they began at its old end."""
    if may_count and values.shape[index] > 1 and (np.diff(values, axis=index) == 1).all():
        first = start = values.take([0], index)
        for old, new in moved.items():
            start = np.where(first == old, new, start)
        steps = np.arange(size).reshape(-1, *(1,) * (values.ndim - index - 1))
        counted: Array = (start + steps).astype(values.dtype)
        return counted
    return values.take(np.arange(size), index, mode="wrap")
