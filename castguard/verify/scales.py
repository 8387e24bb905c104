"""Learn from the reference what an output's error is measured against: its size and variation.

The variation is what is left once the output's level, such as its mean, is taken off.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial

import numpy as np
import onnx_graphsurgeon as gs

from castguard.analysis.meaning import PartMaps, as_array
from castguard.base import dtypes
from castguard.base.dtypes import Array
from castguard.base.errors import GraphError
from castguard.graph import edit, ops, walk
from castguard.graph.weights import weight_of
from castguard.runtime.session import Session
from castguard.verify.error import energy, in_chunks
from castguard.verify.eval_set import EvalSet

# A typical figure is this quantile over the samples. Blank samples may be many, and outliers few.
_TYPICAL = 0.75
# Larger inputs are images or sound, whose samples may be alike, as the frames of a video are.
_MOST_FEATURES = 4096
# So few probabilities side by side are events of their own, each as rare as it is.
_MOST_EVENTS = 16
# FP16 has few bits left this close to 0, and to 1.
_LEAST_PROBABILITIES = (1e-5, 4e-3)
# A variation below this share of the values is FP32's own rounding.
_ROUNDING = 1e-6
# A variation is credible from this share of the output's size on, or from the inputs' own variation
# over _SMOOTHING if that is less. The inputs are measured on _FEEDS feeds.
_LEAST_VARIATION, _SMOOTHING, _FEEDS = 1 / 32, 10, 8

# Returns what a sample's values vary around, or None if that is unknown for them.
Level = Callable[[Array, EvalSet, int], Array | None]
# By part: its mean square in each sample.
_Powers = dict[int, list[float]]
# A mean over fewer values is no level.
_FEWEST_VALUES = 4
# How many nodes before a tensor a level may be added.
_REACH = 8


@dataclass(frozen=True)
class Scale:
    """One output's typical sizes. A smaller sample is measured against these."""

    # By part: the mean square of its values.
    powers: Mapping[int, float] = field(default_factory=dict)
    # The highest probability and the highest complement, for each column or for all as one.
    tops: Array = field(default_factory=lambda: np.ones((2, 1)))
    level: Level = lambda values, data, sample: None
    # The mean square around the level.
    variation: float = 0.0
    # False for stress inputs, whose channels may shrink by any factor.
    is_calibrated: bool = True

    def log_odds_floors(self, values: Array) -> Array:
        """Return the floors of a probability and of its complement, by column or for all.

        Beside a probability that gets high, a low one only means no.
        """
        tops = self.tops if self.tops.shape[1:] == values.shape[-1:] else self.tops.max(1)
        return np.asarray(np.maximum(tops.T**4 / 4, _LEAST_PROBABILITIES).T, np.float32)


class Scales:
    """The scale of each output in each set. The first set is the calibration data."""

    def __init__(self, maps: PartMaps, eval_sets: Sequence[EvalSet]) -> None:
        self._maps, self._data = maps, eval_sets[0]
        (usual, tops), others = self._measure(self._data), eval_sets[1:]
        self._usual = {name: Scale(_sizes(usual[name]), _highest(tops[name])) for name in usual}
        self._powers = {each.expected: self._measure(each)[0] for each in others}
        for powers, name in itertools.product(self._powers.values(), usual):
            for key, more in usual[name].items():
                powers[name][key] += more
        # All outputs ask about the same feeds.
        self._inputs = cache(partial(_about_inputs, self._data))

    def of(self, data: EvalSet, name: str) -> Scale:
        scale = self._usual[name]
        if data.least_size:
            powers = {key: power * data.least_size**2 for key, power in scale.powers.items()}
            return Scale(powers, is_calibrated=False)
        if name in data.state:
            # Over many steps, the variation of one step is no measure of a state.
            scale = Scale(scale.powers, scale.tops)
        own = self._powers.get(data.expected)
        return replace(scale, powers=_sizes(own[name])) if own else scale

    def add_level(self, graph: gs.Graph, name: str, examples: Mapping[int, Array]) -> None:
        """Find the level that leaves the least variation in an output's `examples`, by sample.

        That is the mean along an axis, the mean of the samples, or what is added past the layers.
        """
        arrays = {sample: finite(values) for sample, values in examples.items() if values.size}
        shapes, data = {values.shape for values in arrays.values()}, self._data
        scale, best = self._usual[name], math.inf
        if not (size := max(scale.powers.values(), default=0)):
            return
        least, is_small = self._inputs(tuple(arrays)[:_FEEDS])
        axes = range(max(map(len, shapes), default=0))
        levels: list[tuple[Level, float]] = [(partial(_mean_along, axis), least) for axis in axes]
        if len(shapes) == 1 and len(arrays) >= _FEWEST_VALUES and is_small:
            mean = np.mean(list(arrays.values()), 0, float)
            levels.append((lambda values, *_: mean if mean.shape == values.shape else None, 0))

        def variation(level: Level, samples: Iterable[int]) -> float:
            found = ((arrays[i], level(arrays[i], data, i)) for i in samples)
            pieces = ((in_chunks(x, mean), x.size) for x, mean in found if mean is not None)
            powers = [sum(energy(a - b) for a, b in each) / size for each, size in pieces]
            return _typical(list(filter(None, powers)))

        if (baseline := without_last_layers(graph, name, math.sqrt(size) / 2)) is not None:
            computed = partial(_computed, cache(partial(Session, baseline)), name)
            # It costs a run for each sample, so it has to show its worth on one.
            levels += [(computed, 0)] * (variation(computed, [*arrays][:1]) < size / 16)
        for level, least in levels:
            if max(least, _ROUNDING) ** 2 * size < (power := variation(level, arrays)) < best:
                self._usual[name], best = replace(scale, level=level, variation=power), power

    def _measure(self, data: EvalSet) -> tuple[dict[str, _Powers], dict[str, list[Array]]]:
        """Return each part's mean squares where it is not all zeros, and the top probabilities."""
        meanings = self._maps.meanings
        powers: dict[str, _Powers] = {name: defaultdict(list) for name in meanings}
        tops: dict[str, list[Array]] = {name: [] for name in meanings}
        for sample in data.indices if meanings else ():
            expected, feed = data.expected.get(sample), partial(data.feed, sample)
            for name in meanings:
                if (values := as_array(expected[name])).dtype not in dtypes.FLOATS:
                    continue
                for key, kind, index in self._maps.split(name, expected[name], values, feed):
                    if not math.isfinite(total := energy(part := values[index])):
                        total = energy(part := part[np.isfinite(part)])
                    if total:
                        powers[name][key].append(total / part.size)
                    if part.size and kind in ("probability", "distribution"):
                        is_few = part.ndim > 1 and part.shape[-1] <= _MOST_EVENTS
                        rows = part.reshape(-1, part.shape[-1] if is_few else 1)
                        # Once for each row, up to as many as `_highest` can ask for.
                        count = min(len(rows), _FEWEST_VALUES * _MOST_EVENTS)
                        tops[name] += [np.stack([rows.max(0), 1 - rows.min(0)])] * count
        return powers, tops


def _about_inputs(data: EvalSet, samples: Sequence[int]) -> tuple[float, bool]:
    """Return the least variation that these feeds make credible, and whether they are small."""
    inputs = [values for feed in data.read_feeds(samples) for values in feed.values()]
    # An output that varies along an axis far less than any input does only repeats its values.
    least = _LEAST_VARIATION
    for values in (finite(each) for each in inputs if each.dtype in dtypes.FLOATS and each.size):
        for axis in (a for a, length in enumerate(values.shape) if length >= _FEWEST_VALUES):
            if variance := float(values.var(axis, float).mean()):
                share = math.sqrt(variance / np.square(values, dtype=float).mean())
                least = min(least, share / _SMOOTHING)
    return least, all(values.size <= _MOST_FEATURES for values in inputs)


def _sizes(powers: _Powers) -> dict[int, float]:
    return {key: _typical(each) for key, each in powers.items()}


def _typical(figures: Sequence[float]) -> float:
    return float(np.quantile(figures, _TYPICAL, method="higher")) if figures else 0.0


def _highest(tops: list[Array]) -> Array:
    """Join samples' highest probabilities and complements: by column, if each has been seen."""
    if len({top.shape for top in tops}) == 1 and len(tops) >= _FEWEST_VALUES * tops[0].shape[1]:
        return np.asarray(np.max(tops, 0))
    return np.hstack(tops).max(1, keepdims=True) if tops else np.ones((2, 1))


def _mean_along(axis: int, values: Array, data: EvalSet, sample: int) -> Array | None:
    is_long = axis < values.ndim and values.shape[axis] >= _FEWEST_VALUES
    return values.mean(axis, keepdims=True) if is_long else None


def _computed(
    baseline: Callable[[], Session], name: str, values: Array, data: EvalSet, sample: int
) -> Array | None:
    if data.state:
        # A step's feed would have to be rebuilt from the first step on.
        return None
    if (key := f"{sample}-{hash(name)}") not in data.expected:
        try:
            data.expected.put(key, baseline().run(data.feed(sample)))
        except GraphError:
            return None
    level = data.expected.get(key)[name]
    return finite(level) if level.shape == values.shape else None


def without_last_layers(graph: gs.Graph, name: str, least: float = 0.0) -> gs.Graph | None:
    """Return a graph of what a tensor would be if the layers before it gave only their biases.

    That is its level, such as the position that a path starts from. There is none unless a part
    of the input, or a constant that reaches `least`, comes in after those layers.
    """
    learned = set[gs.Tensor]()
    for node in graph.nodes:
        if ops.has_heavy_op(node) or not learned.isdisjoint(node.inputs):
            learned.update(tensor for tensor in node.outputs if tensor.dtype in dtypes.FLOATS)
    # The inputs to zero, as a node's name and an index, and the other operands on the way.
    cuts, terms = dict[tuple[str, int], None](), list[gs.Tensor]()
    nodes = [t.inputs[0] for t in learned if t.name == name and _is_transparent(t.inputs[0])]
    for depth in range(_REACH):
        reads = [(n, i, t) for n in dict.fromkeys(nodes) for i, t in enumerate(n.inputs)]
        nodes = []
        for node, index, tensor in reads:
            if node.op in ops.PRODUCTS and index < 2:
                cuts[node.name, 0] = None
            elif tensor not in learned:
                terms += [tensor] if tensor.dtype in dtypes.FLOATS else []
            elif depth + 1 < _REACH and _is_transparent(tensor.inputs[0]):
                nodes.append(tensor.inputs[0])
            else:
                cuts[node.name, index] = None
    sizes = (weight_of(t).extent() if isinstance(t, gs.Constant) else (0, math.inf) for t in terms)
    if not any(max(-low, high) > least for low, high in sizes):
        return None
    graph = edit.clone(graph)
    editor, named = edit.Editor(graph), {node.name: node for node in graph.nodes}
    graph.outputs = [t for node in graph.nodes for t in node.outputs if t.name == name]
    for node, index in ((named[each], index) for each, index in cuts):
        tensor = node.inputs[index]
        zero = editor.constant("zero", 0, tensor.dtype)
        node.inputs[index] = editor.compute(graph, "Mul", [tensor, zero], "zeroed", tensor.dtype)
    editor.finish()
    return graph


def _is_transparent(node: gs.Node) -> bool:
    return walk.op_of(node) in ops.PRODUCTS or not (ops.has_heavy_op(node) or walk.bodies(node))


def finite(values: Array) -> Array:
    """Return the values with zeros in place of NaN and Inf."""
    return values if (kept := np.isfinite(values)).all() else np.where(kept, values, 0)
