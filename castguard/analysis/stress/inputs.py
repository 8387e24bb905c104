"""What each input is for, and which samples the variants are made from."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.dtypes import Array
from castguard.data.fit import is_dynamic
from castguard.data.samples import Samples
from castguard.graph import ops, walk
from castguard.runtime.batching import Feed

# An additive mask holds zeros and one value below this.
_MASKED_OUT = -1000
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
    # Indices of samples, from the loudest to the quietest.
    by_loudness: list[int]


class _Level(NamedTuple):
    low: float
    high: float
    spread: float
    # Whether it holds nothing but `low` and `high`.
    is_binary: bool
    size: int

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)


def classify(graph: gs.Graph, samples: Samples) -> Inputs:
    """Reads each sample once, and keeps a few numbers of it."""
    numeric = [t for t in graph.inputs if t.dtype in dtypes.NUMBERS]
    levels = [{t.name: _level(feed[t.name]) for t in numeric} for feed in samples]
    signals, masks, integers, switches = {}, {}, [], []
    has_large_input = any(_fixed_size(tensor) > _MOST_SETTINGS for tensor in numeric)
    for tensor in numeric:
        name, is_float = tensor.name, tensor.dtype in dtypes.FLOATS
        if not (seen := [each[name] for each in levels if each[name].size]):
            continue
        if not is_float and _fixed_size(tensor) == 1:
            switches.append(name)
        elif is_float and has_large_input and _fixed_size(tensor) <= _MOST_SETTINGS:
            continue
        elif values := _mask_values(seen):
            masks[name] = values
        elif is_float or _is_quantity(tensor, numeric):
            magnitude = max(level.magnitude for level in seen)
            spread = max(level.spread for level in seen) or magnitude
            signals[name] = min(magnitude, _SHIFT * spread)
        else:
            integers.append(name)
    peaks = {name: max(each[name].magnitude for each in levels) or 1 for name in signals}

    def loudness(index: int) -> tuple[float, int]:
        sample = levels[index]
        shares = (sample[name].magnitude / peak for name, peak in peaks.items())
        return sum(shares), sum(level.size for level in sample.values())

    order = sorted(range(len(levels)), key=loudness, reverse=True)
    # A sample that is silent already cannot be made quieter.
    audible = [index for index in order if loudness(index)[0]]
    return Inputs(signals, masks, integers, switches, audible or order)


def joined_seed(samples: Samples, ranked: list[int], count: int) -> tuple[Feed, int]:
    """A feed of the first sample and up to `count` in all, and the number of samples in it."""
    count = max(min(count, samples.batching.size, len(ranked)), 1)
    chosen = [ranked[step * len(ranked) // count] for step in range(count)]
    return next(samples.batching.joined(samples.subset(chosen)))


def _is_quantity(integers: gs.Tensor, inputs: list[gs.Tensor]) -> bool:
    """Pixels and PCM are only ever made floats. Wide integers beside float data are counts."""

    def only_moves(node: gs.Node) -> bool:
        return walk.op_of(node) in ops.SELECTING

    route = walk.reachable(integers.outputs, lambda n: walk.consumers(n) if only_moves(n) else ())
    ends = [n for n in route if not only_moves(n) and walk.op_of(n) not in ops.SHAPE_READERS]
    is_narrow = np.dtype(integers.dtype).itemsize <= 2
    return (
        (is_narrow or len(inputs) == 1)
        and all(walk.op_of(n) in ops.CASTS and n.outputs[0].dtype in dtypes.FLOATS for n in ends)
        and not any(only_moves(n) and isinstance(n.inputs[0], gs.Constant) for n in route)
    )


def _fixed_size(tensor: gs.Tensor) -> float:
    """The number of elements of a scalar or a fixed vector; infinite for anything else."""
    shape = tensor.shape
    if shape is None or len(shape) > 1 or any(map(is_dynamic, shape)):
        return math.inf
    return math.prod(int(size or 0) for size in shape)


def _level(values: Array) -> _Level:
    if not values.size:
        return _Level(0, 0, 0, True, 0)
    values = values.astype(np.float32, copy=False)
    low, high = float(values.min()), float(values.max())
    is_binary = bool(((values == low) | (values == high)).all())
    if not is_binary and not (math.isfinite(low) and math.isfinite(high)):
        return _level(values[np.isfinite(values)])
    spread = 0.0 if is_binary else float(values.std(dtype=np.float64))
    return _Level(low, high, spread, is_binary, values.size)


def _mask_values(levels: Iterable[_Level]) -> tuple[float, float] | None:
    values = set()
    for level in levels:
        if not level.is_binary:
            return None
        values |= {level.low, level.high}
    if values <= {0, 1}:
        return 0, 1
    return (
        (min(values), 0)
        if len(values) == 2 and min(values) <= _MASKED_OUT <= -max(values) <= 0
        else None
    )
