"""Find each input's role, and make the stress inputs: other values, and other lengths."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from castguard.analysis.masks import masks_in
from castguard.analysis.stress.results import StressCase
from castguard.base import dtypes
from castguard.base.declare import Shapes
from castguard.base.dtypes import Array
from castguard.data.fit import is_dynamic, stated_size
from castguard.data.samples import MOST_SETTINGS, Samples
from castguard.graph import ops, walk
from castguard.graph.weights import scalar_of
from castguard.runtime.batching import Feed
from castguard.runtime.session import Live, Observer

# A shift moves the values by this many standard deviations, or else by their magnitude.
_SHIFT = 6
SMALLEST_SCALE_EXPONENT = -10
# With its own magnitude, a signal that is shifted so many times stays inside the usual headroom.
_FAR_SHIFT = 3
_MOST_SIGNALS_APART = 4

# Without a profile, an axis grows to the larger of a size, and a multiple of the data's size.
_SEQUENCE = (4096, 16)
_IMAGE_SIDE = (1024, 4)
_IMAGE_RANK = 4


@dataclass
class Inputs:
    """Inputs by role. Any other is passed on as it is."""

    # The data, each with the amount to shift it by.
    signals: dict[str, float] = field(default_factory=dict)
    # Each with its two values, the lower first.
    masks: dict[str, tuple[float, float]] = field(default_factory=dict)
    # Integer tensors, such as tokens and lengths.
    integers: list[str] = field(default_factory=list)
    # Single booleans and integers.
    switches: list[str] = field(default_factory=list)
    # Indices of samples, from the largest magnitude to the smallest.
    by_magnitude: list[int] = field(default_factory=list)


class _Summary(NamedTuple):
    low: float
    high: float
    spread: float
    # Whether its only values are `low` and `high`.
    is_binary: bool
    size: int

    @classmethod
    def of(cls, values: Array) -> "_Summary":
        if not values.size:
            return cls(0, 0, 0, True, 0)
        values = values.astype(np.float32, copy=False)
        low, high = float(values.min()), float(values.max())
        if ((values == low) | (values == high)).all():
            return cls(low, high, 0, True, values.size)
        if not (math.isfinite(low) and math.isfinite(high)):
            return cls.of(values[np.isfinite(values)])
        return cls(low, high, float(values.std(dtype=np.float64)), False, values.size)

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)


def classify(graph: gs.Graph, samples: Samples) -> Inputs:
    """Sort the graph's inputs by role, and rank the samples. Each sample is read once."""
    numeric = [t for t in graph.inputs if t.dtype in dtypes.NUMBERS]
    summaries = [{t.name: _Summary.of(feed[t.name]) for t in numeric} for feed in samples]
    roles = Inputs()
    has_large_input = any(_fixed_size(tensor) > MOST_SETTINGS for tensor in numeric)
    for tensor in numeric:
        name, is_float = tensor.name, tensor.dtype in dtypes.FLOATS
        if not (seen := [each[name] for each in summaries if each[name].size]):
            continue
        if not is_float and _fixed_size(tensor) == 1:
            roles.switches.append(name)
        elif is_float and has_large_input and _fixed_size(tensor) <= MOST_SETTINGS:
            continue
        elif values := _mask_values(seen):
            roles.masks[name] = values
        elif is_float or _is_quantity(tensor, numeric):
            magnitude = max(summary.magnitude for summary in seen)
            spread = max(summary.spread for summary in seen) or magnitude
            roles.signals[name] = min(magnitude, _SHIFT * spread)
        else:
            roles.integers.append(name)
    peaks = {name: max(each[name].magnitude for each in summaries) or 1 for name in roles.signals}

    def relative_magnitude(index: int) -> tuple[float, int]:
        sample = summaries[index]
        shares = (sample[name].magnitude / peak for name, peak in peaks.items())
        return sum(shares), sum(summary.size for summary in sample.values())

    order = sorted(range(len(summaries)), key=relative_magnitude, reverse=True)
    # A sample of zeros cannot be scaled down.
    roles.by_magnitude = [index for index in order if relative_magnitude(index)[0]] or order
    return roles


def joined_seed(samples: Samples, ranked: list[int], count: int) -> tuple[Feed, int]:
    """Join up to `count` of the ranked samples, from the first on. Return the feed and its size."""
    count = max(min(count, samples.batching.size, len(ranked)), 1)
    chosen = [ranked[step * len(ranked) // count] for step in range(count)]
    return next(samples.batching.joined(samples.subset(chosen)))


def _is_quantity(integers: gs.Tensor, inputs: list[gs.Tensor]) -> bool:
    """Whether an integer input is a signal such as pixels or PCM, which is only cast to floats.

    Wide integers beside other inputs are counts, and those that index a table are tokens.
    """
    if np.dtype(integers.dtype).itemsize > 2 and len(inputs) > 1:
        return False
    for node in walk.readers(integers, ops.SELECTING):
        op = walk.op_of(node)
        is_copy = op in ops.SELECTING and not isinstance(node.inputs[0], gs.Constant)
        is_to_float = op in ops.CASTS and node.outputs[0].dtype in dtypes.FLOATS
        if not (is_copy or is_to_float or op in ops.SHAPE_READERS):
            return False
    return True


def _fixed_size(tensor: gs.Tensor) -> float:
    """Return the elements of a scalar or a fixed vector, or infinity for any other tensor."""
    shape = tensor.shape
    if shape is None or len(shape) > 1 or any(map(is_dynamic, shape)):
        return math.inf
    return math.prod(int(size or 0) for size in shape)


def _mask_values(summaries: list[_Summary]) -> tuple[float, float] | None:
    if not all(summary.is_binary for summary in summaries):
        return None
    values = {end for summary in summaries for end in (summary.low, summary.high)}
    if values <= {0, 1}:
        return 0, 1
    is_additive = len(values) == 2 and max(values) >= 0 and masks_in(np.array([*values]))
    return (min(values), 0) if is_additive else None


def scaled(feed: Feed, names: Iterable[str], factor: float) -> Feed:
    return _changed(feed, names, lambda _, x: np.where(np.isinf(x), x, x * factor))


def _scaled_down(feed: Feed, names: Iterable[str], exponent: int) -> StressCase:
    label = f"inputs 2^{exponent} times as large"
    return StressCase("scaled down", label, scaled(feed, names, 2.0**exponent))


def first_inputs(
    inputs: Inputs, largest: Feed, smallest: Feed, headroom: float
) -> Iterator[StressCase]:
    """Yield the most telling stress inputs, made from the largest and the smallest sample."""
    if signals := inputs.signals:
        if headroom > 1:
            label = f"inputs {headroom:g} times as large"
            yield StressCase("scaled up", label, scaled(largest, signals, headroom))
        yield _scaled_down(smallest, signals, SMALLEST_SCALE_EXPONENT)
    # Either value may be the one that masks.
    for end in (0, 1):
        fills = {name: values[end] for name, values in inputs.masks.items()}
        if any((largest[name] != value).any() for name, value in fills.items()):
            values = " or ".join(dict.fromkeys(f"{value:g}" for value in fills.values()))
            yield StressCase("masked", f"masks that are all {values}", _filled(largest, fills))


def further_inputs(
    inputs: Inputs, largest: Feed, smallest: Feed, headroom: float
) -> Iterator[StressCase]:
    """Yield the other stress inputs, the most telling first."""
    signals = inputs.signals

    def shifted(times: float) -> Feed:
        return _changed(largest, signals, lambda name, values: values + times * signals[name])

    if signals:
        yield StressCase("silent", "silent inputs", scaled(largest, signals, 0))
        if headroom > 1:
            yield StressCase("shifted", "inputs shifted down", shifted(-min(headroom - 1, 1)))
            yield StressCase("shifted", "inputs shifted up", shifted(min(headroom - 1, 1)))
    if inputs.integers and not inputs.masks:
        # Tokens that are all padding, and lengths of zero.
        feed = _filled(largest, dict.fromkeys(inputs.integers, 0))
        yield StressCase("zeroed", "integer inputs that are all zero", feed)
    if not signals:
        return
    yield _scaled_down(smallest, signals, SMALLEST_SCALE_EXPONENT // 2)
    if headroom > _FAR_SHIFT:
        yield StressCase("extreme", "inputs shifted far down", shifted(-_FAR_SHIFT))
        yield StressCase("extreme", "inputs shifted far up", shifted(_FAR_SHIFT))
    for name in signals if 1 < len(signals) <= _MOST_SIGNALS_APART else ():
        label = f"{name!r} alone 2^{SMALLEST_SCALE_EXPONENT} times as large"
        yield StressCase("extreme", label, scaled(largest, [name], 2.0**SMALLEST_SCALE_EXPONENT))


def switched_inputs(graph: gs.Graph, inputs: Inputs, seed: Feed) -> Iterator[StressCase]:
    """Yield inputs that may take another branch: with a switch changed, or all of one sign."""
    for tensor in (each for each in graph.inputs if each.name in inputs.switches):
        name, now = tensor.name, seed[tensor.name].item()
        near = (n for limit in _compared_with(tensor) for n in (limit, limit // 2, limit + 1))
        least, most = dtypes.limits(seed[name].dtype)
        for value in dict.fromkeys([not now] if isinstance(now, bool) else [*near, int(not now)]):
            if value != now and least <= value <= most:
                yield StressCase("switched", f"{name!r} = {value}", _filled(seed, {name: value}))
    for sign, word in ((1, "positive"), (-1, "negative")) if inputs.signals else ():
        feed = scaled(_changed(seed, inputs.signals, lambda _, v: abs(v)), inputs.signals, sign)
        yield StressCase("switched", f"inputs that are all {word}", feed)


def _compared_with(switch: gs.Tensor) -> Iterator[int]:
    """Yield the constants that a switch is compared with."""
    for node in walk.readers(switch, ops.CASTS | ops.REARRANGING):
        for value in map(scalar_of, node.inputs if ops.traits_of(node).compares else ()):
            if value is not None and math.isfinite(value):
                yield int(value)


def _filled(feed: Feed, fills: dict[str, float]) -> Feed:
    return feed | {name: np.full_like(feed[name], value) for name, value in fills.items()}


def _changed(feed: Feed, names: Iterable[str], change: Callable[[str, Array], Array]) -> Feed:
    """Return the feed with `change` applied to these inputs, clipped to their types' limits."""
    result = dict(feed)
    for name in names:
        dtype = feed[name].dtype
        with np.errstate(invalid="ignore"):
            wanted = change(name, feed[name].astype(np.float64))
        values = np.clip(wanted, *dtypes.limits(dtype))
        if dtypes.is_float(dtype):
            # An infinity, as in a mask, would become a huge number that no real input has.
            values = np.where(np.isinf(wanted), wanted, values)
        result[name] = np.asarray(np.rint(values) if dtypes.is_integer(dtype) else values, dtype)
    return result


def reads_a_table(node: gs.Node) -> bool:
    """Whether a node picks rows of a float constant by indices that the data decides."""
    if walk.op_of(node) != "Gather":
        return False
    table, indices = node.inputs
    is_table = isinstance(table, gs.Constant) and table.dtype in dtypes.FLOATS
    return is_table and isinstance(indices, gs.Variable)


def pick_largest_rows(node: gs.Node | None, outputs: list[gs.Tensor], live: Live) -> None:
    """Replace a lookup's result by its table's largest rows, whatever its indices were."""
    if node is None or not reads_a_table(node):
        return
    (table, indices), axis = (live[tensor] for tensor in node.inputs), node.attrs.get("axis", 0)
    if table.size:
        others = tuple(each for each in range(table.ndim) if each != axis % table.ndim)
        order = np.argsort(np.minimum(table.min(others), -table.max(others)), kind="stable")
        live[outputs[0]] = np.asarray(table.take(np.resize(order, indices.shape), axis))


def forcing(condition: str, value: bool) -> Observer:
    """Return an observer that sets a condition, so that its If takes a chosen branch."""

    def intervene(node: gs.Node | None, outputs: list[gs.Tensor], live: Live) -> None:
        for tensor in (each for each in outputs if each.name == condition):
            live[tensor] = np.full_like(live[tensor], value)

    return intervene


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
            free = [i for i in free if stated_size(declared[i]) != shape[i]]
            is_image = len(shape) >= _IMAGE_RANK and sum(shape[i] > 1 for i in free) > 1
            least, times = _IMAGE_SIDE if is_image else _SEQUENCE
            for index in free:
                size, symbol = shape[index], declared[index]
                key = symbol if isinstance(symbol, str) else "", size
                axis = axes.setdefault(key, Axis(size))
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
        return np.asarray(start + steps, values.dtype)
    return values.take(np.arange(size), index, mode="wrap")
