"""Find each input's role, and the samples that the stress inputs are made from."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from castguard.analysis.masks import masks_in
from castguard.base import dtypes
from castguard.base.dtypes import Array
from castguard.data.fit import is_dynamic
from castguard.data.samples import Samples
from castguard.graph import ops, walk
from castguard.runtime.batching import Feed

# A fixed vector of so few numbers, beside larger inputs, is a setting such as a temperature.
_MOST_SETTINGS = 4
# A shift moves the values by this many standard deviations, or else by their magnitude.
_SHIFT = 6


@dataclass(frozen=True)
class Inputs:
    """Inputs by role. Any other is passed on as it is."""

    # The data, each with the amount to shift it by.
    signals: dict[str, float]
    # Each with its two values, the lower first.
    masks: dict[str, tuple[float, float]]
    # Integer tensors, such as tokens and lengths.
    integers: list[str]
    # Single booleans and integers.
    switches: list[str]
    # Indices of samples, from the largest magnitude to the smallest.
    by_loudness: list[int]


class _Summary(NamedTuple):
    low: float
    high: float
    spread: float
    # Whether its only values are `low` and `high`.
    is_binary: bool
    size: int

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)


def classify(graph: gs.Graph, samples: Samples) -> Inputs:
    """Sort the graph's inputs by role, and rank the samples. Each sample is read once."""
    numeric = [t for t in graph.inputs if t.dtype in dtypes.NUMBERS]
    summaries = [{t.name: _summary(feed[t.name]) for t in numeric} for feed in samples]
    signals, masks, integers, switches = {}, {}, [], []
    has_large_input = any(_fixed_size(tensor) > _MOST_SETTINGS for tensor in numeric)
    for tensor in numeric:
        name, is_float = tensor.name, tensor.dtype in dtypes.FLOATS
        if not (seen := [each[name] for each in summaries if each[name].size]):
            continue
        if not is_float and _fixed_size(tensor) == 1:
            switches.append(name)
        elif is_float and has_large_input and _fixed_size(tensor) <= _MOST_SETTINGS:
            continue
        elif values := _mask_values(seen):
            masks[name] = values
        elif is_float or _is_quantity(tensor, numeric):
            magnitude = max(summary.magnitude for summary in seen)
            spread = max(summary.spread for summary in seen) or magnitude
            signals[name] = min(magnitude, _SHIFT * spread)
        else:
            integers.append(name)
    peaks = {name: max(each[name].magnitude for each in summaries) or 1 for name in signals}

    def relative_magnitude(index: int) -> tuple[float, int]:
        sample = summaries[index]
        shares = (sample[name].magnitude / peak for name, peak in peaks.items())
        return sum(shares), sum(summary.size for summary in sample.values())

    order = sorted(range(len(summaries)), key=relative_magnitude, reverse=True)
    # A sample of zeros cannot be scaled down.
    nonzero = [index for index in order if relative_magnitude(index)[0]]
    return Inputs(signals, masks, integers, switches, nonzero or order)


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


def _summary(values: Array) -> _Summary:
    if not values.size:
        return _Summary(0, 0, 0, True, 0)
    values = values.astype(np.float32, copy=False)
    low, high = float(values.min()), float(values.max())
    is_binary = bool(((values == low) | (values == high)).all())
    if not is_binary and not (math.isfinite(low) and math.isfinite(high)):
        return _summary(values[np.isfinite(values)])
    spread = 0.0 if is_binary else float(values.std(dtype=np.float64))
    return _Summary(low, high, spread, is_binary, values.size)


def _mask_values(summaries: Iterable[_Summary]) -> tuple[float, float] | None:
    values = set()
    for summary in summaries:
        if not summary.is_binary:
            return None
        values |= {summary.low, summary.high}
    if values <= {0, 1}:
        return 0, 1
    is_additive = len(values) == 2 and max(values) >= 0 and masks_in(np.array([*values]))
    return (min(values), 0) if is_additive else None
