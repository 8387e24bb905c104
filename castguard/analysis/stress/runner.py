"""Run the stress inputs that the work budget allows, and add their extremes to the ranges."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

from castguard.analysis import effort
from castguard.analysis.effort import ELEMENT_WORK, NODE_WORK
from castguard.analysis.ranges import RangeObserver, Ranges, Reading
from castguard.analysis.stress import inputs
from castguard.analysis.stress.inputs import Axis, Lengths
from castguard.analysis.stress.results import Kind, StressCase, StressInput, StressRange, StressTest
from castguard.base import dtypes
from castguard.base.options import Options
from castguard.data.samples import Samples
from castguard.graph import ops, walk
from castguard.graph.products import find_attentions
from castguard.graph.walk import BRANCHES, loop_of
from castguard.graph.weights import weight_bytes
from castguard.runtime.batching import Feed
from castguard.runtime.session import Observer

log = logging.getLogger(__name__)

_MOST_AXES_APART = 3
_MOST_SWITCHINGS = 8
# A tensor counts as tiny if a scaled-down input shrinks it by this much.
_TINY = 2**-4
_AMPLIFYING = ("Log", "Reciprocal", "Pow", "Sqrt", "Sign", "LpNormalization", "ReduceLogSum")
_OVER_BUDGET = "there was no time for it"


def run_stress_test(
    graph: gs.Graph, samples: Samples, ranges: Ranges, options: Options
) -> StressTest:
    """Run stress inputs made from `samples` on an FP32 graph, and add to its `ranges`."""
    return _StressRunner(graph, samples, ranges, options).run()


class _StressRunner:
    def __init__(self, graph: gs.Graph, samples: Samples, ranges: Ranges, options: Options) -> None:
        self._graph, self._samples, self._ranges, self._options = graph, samples, ranges, options
        self._inputs = roles = inputs.classify(graph, samples)
        each = (ranges.flops.total() + ELEMENT_WORK * ranges.elements.total()) / len(samples) + 1
        count = int(effort.FREE_WORK / effort.USUAL_INPUTS / each)
        self._largest, self._count = inputs.joined_seed(samples, roles.by_magnitude, count)
        self._smallest, _ = inputs.joined_seed(samples, roles.by_magnitude[::-1], 1)
        self._work = each * self._count + NODE_WORK * len(walk.all_nodes(graph))
        paid_samples = min(effort.SHARE_OF_DATA * len(samples), effort.MOST_SAMPLES)
        self._budget = effort.FREE_WORK + each * paid_samples
        self._observer, self._spent = RangeObserver(graph), 0
        self._result = StressTest(signals=roles.signals)
        self._readings: list[tuple[StressInput, Reading]] = []
        self._stress_ranges: dict[str, list[StressRange]] = defaultdict(list)

    def run(self) -> StressTest:
        graph, found = self._graph, self._result
        made_from = self._inputs, self._largest, self._smallest, self._options.headroom
        # The first two run whatever they cost.
        for stress in inputs.first_inputs(*made_from):
            self._try(stress, is_required=len(self._readings) < 2)
        if any(map(inputs.reads_a_table, walk.all_nodes(graph))):
            stress = StressInput("rows", "the largest rows of tables", self._largest)
            is_required = not self._inputs.signals
            self._try(stress, is_required, inputs.pick_largest_rows)
        self._lengthen()
        for stress in inputs.further_inputs(*made_from):
            self._try(stress)
        self._reach_branches()
        self._record()
        loading = effort.LOADING_RUNS * NODE_WORK * len(walk.all_nodes(graph))
        loading += ELEMENT_WORK * weight_bytes(graph) // 2
        found.work_of_simulating = loading + self._work * len(found.cases)
        return found

    def _affords(self, work: float) -> bool:
        return self._spent + work <= self._budget

    def _run_min_max(self, feed: Feed, intervene: Observer | None) -> Reading:
        most_work = effort.FREE_WORK + effort.RUNAWAY * self._work
        reading = self._observer.run_min_max(feed, most_work, intervene)
        self._spent += reading.work
        return reading

    def _read(self, label: str, feed: Feed, intervene: Observer | None = None) -> Reading:
        reading = self._run_min_max(feed, intervene)
        for name, values in reading.outputs.items():
            known = self._ranges.tensors.get(name)
            is_float = getattr(values, "dtype", None) in dtypes.FLOATS
            if is_float and np.isnan(values).any() and not (known and known.nans):
                reading.failure = f"{name!r} is NaN in FP32 too"
        log.info("stress input, %s: %s", label, reading.failure or f"work {reading.work:.3g}")
        return reading

    def _try(
        self, stress: StressInput, is_required: bool = False, intervene: Observer | None = None
    ) -> bool:
        """Run a stress input if it is required or affordable. Return whether it ran."""
        found, (kind, label, feed) = self._result, stress
        if not (is_required or self._affords(self._work)):
            found.dropped[label] = _OVER_BUDGET
            return False
        if (reading := self._read(label, feed, intervene)).failure:
            found.dropped[label] = reading.failure
            return False
        found.dropped.pop(label, None)
        found.kinds[label] = kind
        self._readings.append((stress, reading))
        if intervene is None:
            found.cases.append(StressCase(*stress, reading.outputs))
        return True

    def _lengths_of(self, seed: Feed) -> Lengths:
        options = self._options
        is_batched = bool(self._samples.batching.inputs or options.batch_size)
        largest = {**options.shape, **options.max_shapes}
        return Lengths(self._graph, seed, self._inputs, is_batched, largest)

    def _lengthen(self) -> None:
        """Grow all dynamic axes together or, if the model refuses that, each alone."""
        seed, _ = inputs.joined_seed(self._samples, self._inputs.by_magnitude, 1)
        lengths = self._lengths_of(seed)
        axes = lengths.growing
        if axes and not self._grow(lengths, axes) and len(axes) > 1:
            for axis in axes[:_MOST_AXES_APART]:
                self._grow(lengths, [axis])

    def _grow(self, lengths: Lengths, axes: list[Axis]) -> bool:
        found, longest = self._result, max(axis.longest for axis in axes)
        label = f"a length of {longest:,}"
        is_required = bool(self._options.max_shapes) or not self._inputs.signals
        if not (is_required or self._affords(self._work / 2)):
            found.dropped[label] = _OVER_BUDGET
            return False
        sizes = {axis: axis.size for axis in axes}
        if not self._affords(effort.RUNAWAY * self._work):
            # A part of the sample tells the same. A power of two suits most strides.
            sizes = {axis: 2 ** (max(axis.size // 3, 2).bit_length() - 1) for axis in axes}
        readings = []
        for times in (1, 2):
            feed = lengths.resized({axis: times * size for axis, size in sizes.items()}, sizes)
            readings.append(reading := self._read(label, feed))
            if reading.failure:
                found.dropped[label] = reading.failure
                return False
        short, doubled = readings
        powers = _length_powers(self._graph, short, doubled)
        for node in walk.all_nodes(self._graph):
            if doubled.terms.get(node.name, 0) > short.terms.get(node.name, 0):
                found.longer_sums[node.name] = node.outputs[0].name in powers
        factor = max(axis.longest / axis.size for axis in axes)
        gains = {name: factor**power for name, power in powers.items()}
        ran = 2 * max(sizes.values())
        stretch = max(axis.longest / size for axis, size in sizes.items())
        if self._affords(effort.RUNS_OF_A_CASE * _work_at(short, doubled, stretch)):
            feed = lengths.resized({axis: axis.longest for axis in axes})
            # It fails where the model itself stops short, as with a table of positions.
            if self._try(StressInput("longer", label, feed)):
                full, ran = self._readings[-1][1], longest
                gains = {n: min(gains[n], full.magnitude(n) / short.magnitude(n)) for n in gains}
        for name, gain in gains.items():
            self._extrapolate(name, gain, StressRange(0, 0, "longer", label, powers[name]))
        found.kinds[label] = "longer"
        found.dropped.pop(label, None)
        found.longest, found.longest_run = max((found.longest, found.longest_run), (longest, ran))
        return True

    def _extrapolate(self, name: str, gain: float, blank: StressRange) -> None:
        """Add a tensor's range at the longest length, for an input that is scaled up too."""
        if (stats := self._ranges.tensors.get(name)) is not None and stats.count:
            scaled_up = [r.extremes[name] for r in self._of_kind("scaled up") if name in r.extremes]
            lows, highs = zip((stats.minimum, stats.maximum), *scaled_up, strict=True)
            widest = blank._replace(low=min(lows), high=max(highs))
            self._stress_ranges[name].append(widest.times(gain))

    def _of_kind(self, kind: Kind) -> list[Reading]:
        return [reading for stress, reading in self._readings if stress.kind == kind]

    def _reach_branches(self) -> None:
        """Try to reach each branch for its ranges. Force any other, to count its FLOPs."""
        if not self._unreached():
            return
        # Zeros say nothing of the values that a branch usually gets.
        self._observe(pair for pair in self._readings if pair[0].kind not in ("silent", "rows"))
        lengths = self._lengths_of(self._largest)
        # Another branch may be for another rate, and take another length.
        halved = lengths.resized({axis: axis.size // 2 for axis in lengths.growing})
        seeds = [self._largest, halved] if lengths.growing else [self._largest]
        options = (inputs.switched_inputs(self._graph, self._inputs, seed) for seed in seeds)
        for _, forms in zip(range(_MOST_SWITCHINGS), zip(*options, strict=True), strict=False):
            if self._unreached() and any(self._try(stress) for stress in forms):
                self._observe(self._readings[-1:])
        for node, side in self._unreached()[:_MOST_SWITCHINGS]:
            inside = {each.name: each for each in walk.all_nodes(node.attrs[BRANCHES[side]])}
            if any(walk.op_of(each) in ops.HEAVY for each in inside.values()):
                force = inputs.forcing({node.inputs[0].name: not side})
                reading = self._run_min_max(self._largest, force)
                self._count_flops({n: f for n, f in reading.flops.items() if n in inside})

    def _unreached(self) -> list[tuple[gs.Node, int]]:
        """Return the branches that never ran, in the Ifs that did."""
        seen = self._ranges.tensors
        return [
            (node, side)
            for node in walk.all_nodes(self._graph)
            if walk.op_of(node) == "If" and node.inputs[0].name in seen
            for side, name in enumerate(BRANCHES)
            if (made := [t.name for each in node.attrs[name].nodes for t in each.outputs])
            and not any(tensor in seen for tensor in made)
        ]

    def _observe(self, readings: Iterable[tuple[StressInput, Reading]]) -> None:
        """Take full statistics of the tensors that only these stress inputs reach."""
        ranges, new, feeds = self._ranges, set[str](), []
        for stress, reading in readings:
            if unknown := reading.extremes.keys() - ranges.tensors.keys():
                new |= unknown
                makers = (n for n in walk.all_nodes(self._graph) if n.outputs[0].name in unknown)
                self._result.reached[stress.label] = {node.name for node in makers}
                feeds.append(stress.feed)
                self._count_flops(reading.flops)
        if not feeds:
            return
        nodes = [n for n in walk.all_nodes(self._graph) if n.outputs[0].name not in ranges.tensors]
        new.update(tensor.name for node in nodes for tensor in node.outputs)
        observer = RangeObserver(self._graph, only=new)
        for feed in feeds:
            observer.run(feed)
        more, times = observer.close(), len(self._samples) / self._count / len(feeds)
        for name in more.tensors.keys() - ranges.tensors.keys():
            ranges.tensors[name] = more.tensors[name]
            ranges.elements[name] = round(more.elements[name] * times)
        ranges.reduced_length = more.reduced_length | ranges.reduced_length

    def _count_flops(self, flops: dict[str, int]) -> None:
        """Add the FLOPs of a new branch, as if every sample had taken it."""
        for name in flops.keys() - self._ranges.flops.keys():
            self._ranges.flops[name] = flops[name] * len(self._samples) // self._count

    def _record(self) -> None:
        tensors, headroom = self._ranges.tensors, self._options.headroom
        for (kind, label, _), reading in self._readings:
            for name in reading.extremes.keys() & tensors.keys():
                power = 0.0
                if kind == "scaled up":
                    before = tensors[name].magnitude
                    power = _power_between(before, reading.magnitude(name), headroom)
                low, high = reading.extremes[name]
                self._stress_ranges[name].append(StressRange(low, high, kind, label, power))
        tiny: dict[str, float] = {}
        for reading in self._of_kind("scaled down")[:1]:
            for name in reading.extremes.keys() & tensors.keys():
                stats, peak = tensors[name], reading.magnitude(name)
                if 0 < peak < _TINY * stats.magnitude:
                    tiny[name] = peak * stats.typical / stats.magnitude
        amplified = _amplified(self._graph, set(tiny))
        for name, found in self._stress_ranges.items():
            rms = tiny[name] if name in amplified else 0.0
            tensors[name] = replace(tensors[name], stress_ranges=tuple(found), scaled_down_rms=rms)


def _amplified(graph: gs.Graph, tiny: set[str]) -> set[str]:
    """Return the `tiny` tensors that reach a logarithm, a divisor or a norm through tiny ones."""

    def amplifies(node: gs.Node, tensor: gs.Tensor) -> bool:
        op = walk.op_of(node)
        if op == "Div":
            return tensor is node.inputs[1]
        is_norm = ops.traits_of(node).normalization and op != "BatchNormalization"
        return bool(op in _AMPLIFYING or is_norm)

    found: set[str] = set()
    for node in reversed(walk.all_nodes(graph)):
        passes_on = any(tensor.name in found for tensor in node.outputs)
        fed = (tensor for tensor in node.inputs if tensor.name in tiny)
        found.update(tensor.name for tensor in fed if passes_on or amplifies(node, tensor))
    return found


def _power_between(before: float, after: float, factor: float) -> float:
    """Return the power of `factor` that takes one magnitude to the other, to the nearest half."""
    ratio = after / before if before else 0.0
    if not (0 < ratio < math.inf and factor > 1):
        return 0.0
    return max(round(2 * math.log(ratio, factor)) / 2, 0)


def _length_powers(graph: gs.Graph, short: Reading, doubled: Reading) -> dict[str, float]:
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
        is_sum = op in ops.SUMMING or (op in (*ops.PRODUCTS, "Einsum") and node not in means)
        has_more_terms = is_sum and doubled.terms.get(node.name, 0) > short.terms.get(node.name, 0)
        follows = op in ops.SHAPE_READERS or any(t.name in powers for t in fed)
        for name in (tensor.name for tensor in node.outputs):
            power = _power_between(short.magnitude(name), doubled.magnitude(name), 2)
            if (has_more_terms or follows or node in looped) and power:
                powers[name] = power
    return powers


def _work_at(short: Reading, doubled: Reading, factor: float) -> float:
    """Extrapolate the work to `factor` times the short length, node by node."""
    work = 0.0
    for name, after in doubled.work_by_node.items():
        before = short.work_by_node[name] or after
        work += NODE_WORK + before * factor ** _power_between(before, after, 2)
    return work
