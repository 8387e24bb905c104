"""Make feeds of other lengths, and find how the graph's values grow with the length."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_graphsurgeon as gs

from castguard.analysis.effort import NODE_WORK
from castguard.analysis.ranges import Reading
from castguard.analysis.stress.inputs import Inputs
from castguard.base import dtypes
from castguard.base.declare import Shapes
from castguard.base.dtypes import Array
from castguard.data.fit import is_dynamic
from castguard.graph import ops, walk
from castguard.graph.products import find_attentions
from castguard.graph.walk import loop_of
from castguard.runtime.batching import Feed

# Without a profile, an axis grows to the larger of a size, and a multiple of the data's size.
_SEQUENCE = (4096, 16)
_IMAGE_SIDE = (1024, 4)
_IMAGE_RANK = 4


@dataclass(eq=False)
class Axis:
    """The dynamic axes of inputs that must have one size."""

    size: int
    places: list[tuple[str, int]] = field(default_factory=list)
    longest: int = 0
    # The axes whose sizes add up to this one's, as a cache and new tokens do for their mask.
    spans: list["Axis"] = field(default_factory=list)


class Lengths:
    """Resizes one feed, keeping its masks, caches, positions and counts consistent.

    The batch axis, and any of size 0 or 1, stays as it is.
    """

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
        """Cut or repeat the seed to these sizes. With `periods`, only its start is repeated."""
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
    """Update the lengths, shapes or positions in `values` that equal a resized axis's size."""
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
    """Repeat `values` along an axis. Positions count on instead, from a cache's new end."""
    if may_count and values.shape[index] > 1 and (np.diff(values, axis=index) == 1).all():
        first = start = values.take([0], index)
        for old, new in moved.items():
            start = np.where(first == old, new, start)
        steps = np.arange(size).reshape(-1, *(1,) * (values.ndim - index - 1))
        counted: Array = (start + steps).astype(values.dtype)
        return counted
    return values.take(np.arange(size), index, mode="wrap")


def power_between(before: float, after: float, factor: float) -> float:
    """Return the power of `factor` that takes one magnitude to the other, to the nearest half."""
    ratio = after / before if before else 0.0
    if not (0 < ratio < math.inf and factor > 1):
        return 0.0
    return max(round(2 * math.log(ratio, factor)) / 2, 0)


def length_powers(graph: gs.Graph, short: Reading, doubled: Reading) -> dict[str, float]:
    """Return, for each tensor that grows with the input's length, the power that it grows with.

    Growth starts at a size or at a sum of more terms. Anywhere else a larger value is chance,
    which extrapolation would magnify.
    """
    powers: dict[str, float] = {}
    nodes = walk.all_nodes(graph)
    # What a loop carries may be a sum over its iterations.
    looped = {n for node in nodes if (loop := loop_of(node)) for n in walk.all_nodes(loop.body)}
    means = {attention.weighted_sum for attention in find_attentions(nodes)}
    for node in nodes:
        op, fed = walk.op_of(node), node.inputs
        if walk.bodies(node):
            fed = [tensor for body in walk.bodies(node) for tensor in body.outputs]
        elif node.outputs[0].dtype in dtypes.FLOATS and op not in ops.CASTS:
            # A shape or an index does not make values larger.
            fed = [tensor for tensor in fed if tensor.dtype in dtypes.FLOATS]
        is_sum = op in ops.SUMMING or (ops.is_bilinear(node) and node not in means)
        has_more_terms = is_sum and doubled.terms.get(node.name, 0) > short.terms.get(node.name, 0)
        follows = op in ops.SHAPE_READERS or any(t.name in powers for t in fed)
        for name in (tensor.name for tensor in node.outputs):
            power = power_between(short.magnitude(name), doubled.magnitude(name), 2)
            if (has_more_terms or follows or node in looped) and power:
                powers[name] = power
    return powers


def work_at(short: Reading, doubled: Reading, factor: float) -> float:
    """Extrapolate the work to `factor` times the short length, node by node."""
    work = 0.0
    for name, after in doubled.work_by_node.items():
        before = short.work_by_node[name] or after
        work += NODE_WORK + before * factor ** power_between(before, after, 2)
    return work
