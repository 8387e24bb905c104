"""Run the stress inputs that the work budget allows, and add their extremes to the ranges."""

import itertools
import logging
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

from castguard.analysis import effort
from castguard.analysis.ranges import RangeObserver, Ranges, Reading
from castguard.analysis.stress import inputs
from castguard.analysis.stress.results import Kind, StressCase, StressRange, StressTest
from castguard.base import dtypes
from castguard.base.options import Options
from castguard.data.samples import Samples
from castguard.graph import ops, walk
from castguard.graph.products import find_attentions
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
        self._nodes, self._observer = walk.all_nodes(graph), RangeObserver(graph)
        self._inputs = roles = inputs.classify(graph, samples)
        each = ranges.work / len(samples) + 1
        count = int(effort.FREE_WORK / effort.USUAL_INPUTS / each)
        self._largest, self._count = inputs.joined_seed(samples, roles.by_magnitude, count)
        # The work of one stress input, that at which a run is stopped, and what is left for all.
        self._work = each * self._count + effort.NODE_WORK * len(self._nodes)
        self._most_work = effort.FREE_WORK + effort.RUNAWAY * self._work
        paid_samples = min(effort.SHARE_OF_DATA * len(samples), effort.MOST_SAMPLES)
        self._work_left = effort.FREE_WORK + each * paid_samples
        self._result = StressTest(signals=roles.signals)
        self._readings: list[tuple[StressCase, Reading]] = []
        self._stress_ranges: dict[str, list[StressRange]] = defaultdict(list)

    def run(self) -> StressTest:
        smallest, _ = inputs.joined_seed(self._samples, self._inputs.by_magnitude[::-1], 1)
        made_from = self._inputs, self._largest, smallest, self._options.headroom
        # The first two run whatever they cost.
        for case in inputs.first_inputs(*made_from):
            self._try(case, is_required=len(self._readings) < 2)
        if any(map(inputs.reads_a_table, self._nodes)):
            case = StressCase("rows", "the largest rows of tables", self._largest)
            self._try(case, is_required=not self._inputs.signals)
        self._lengthen()
        for case in inputs.further_inputs(*made_from):
            self._try(case)
        self._reach_branches()
        self._record()
        loading = effort.LOADING_RUNS * effort.NODE_WORK * len(self._nodes)
        loading += effort.ELEMENT_WORK * weight_bytes(self._graph) // 2
        self._result.work_of_simulating = loading + self._work * len(self._result.cases)
        return self._result

    def _read(self, label: str, feed: Feed, intervene: Observer | None = None) -> Reading | None:
        """Run a feed for its extremes. If that fails, note why the input is left out."""
        reading = self._observer.run_min_max(feed, self._most_work, intervene)
        self._work_left -= reading.work
        for name, values in reading.outputs.items():
            known = self._ranges.tensors.get(name)
            is_float = getattr(values, "dtype", None) in dtypes.FLOATS
            if is_float and np.isnan(values).any() and not (known and known.nans):
                reading.failure = f"{name!r} is NaN in FP32 too"
        log.info("stress input, %s: %s", label, reading.failure or f"work {reading.work:.3g}")
        if reading.failure:
            self._result.dropped[label] = reading.failure
        return None if reading.failure else reading

    def _try(self, case: StressCase, is_required: bool = False) -> Reading | None:
        """Run a stress input if it is required or affordable. Return its reading if it ran."""
        found, intervene = self._result, inputs.pick_largest_rows if case.kind == "rows" else None
        if not is_required and self._work > self._work_left:
            found.dropped[case.label] = _OVER_BUDGET
            return None
        if reading := self._read(case.label, case.feed, intervene):
            found.dropped.pop(case.label, None)
            found.kinds[case.label] = case.kind
            self._readings.append((case, reading))
            if intervene is None:
                found.cases.append(case._replace(expected=reading.outputs))
        return reading

    def _first_of(self, kind: Kind) -> Reading:
        return next((reading for case, reading in self._readings if case.kind == kind), Reading())

    def _lengths_of(self, seed: Feed) -> inputs.Lengths:
        is_batched = bool(self._samples.batching.inputs or self._options.batch_size)
        largest = {**self._options.shape, **self._options.max_shapes}
        return inputs.Lengths(self._graph, seed, self._inputs, is_batched, largest)

    def _lengthen(self) -> None:
        """Grow all dynamic axes together or, if the model refuses that, each alone."""
        seed, _ = inputs.joined_seed(self._samples, self._inputs.by_magnitude, 1)
        lengths = self._lengths_of(seed)
        axes = lengths.growing
        if axes and not self._grow(lengths, axes) and len(axes) > 1:
            for axis in axes[:_MOST_AXES_APART]:
                self._grow(lengths, [axis])

    def _grow(self, lengths: inputs.Lengths, axes: list[inputs.Axis]) -> bool:
        """Measure two short lengths, and extrapolate to the longest. Return whether they ran."""
        found, longest = self._result, max(axis.longest for axis in axes)
        label = f"a length of {longest:,}"
        is_required = bool(self._options.max_shapes) or not self._inputs.signals
        if not is_required and self._work / 2 > self._work_left:
            found.dropped[label] = _OVER_BUDGET
            return False
        sizes = {axis: axis.size for axis in axes}
        if effort.RUNAWAY * self._work > self._work_left:
            # A part of the sample tells the same. A power of two suits most strides.
            sizes = {axis: 2 ** (max(axis.size // 3, 2).bit_length() - 1) for axis in axes}
        short = self._read(label, lengths.resized(sizes, sizes))
        twice = {axis: 2 * size for axis, size in sizes.items()}
        if not (short and (doubled := self._read(label, lengths.resized(twice, sizes)))):
            return False
        powers = _length_powers(self._nodes, short, doubled)
        for node in self._nodes:
            if doubled.terms.get(node.name, 0) > short.terms.get(node.name, 0):
                found.longer_sums[node.name] = node.outputs[0].name in powers
        factor, ran = max(axis.longest / axis.size for axis in axes), max(twice.values())
        gains = {name: factor**power for name, power in powers.items()}
        stretch = max(axis.longest / size for axis, size in sizes.items())
        if effort.RUNS_OF_A_CASE * _work_at(short, doubled, stretch) <= self._work_left:
            feed = lengths.resized({axis: axis.longest for axis in axes})
            # It fails where the model itself stops short, as with a table of positions.
            if full := self._try(StressCase("longer", label, feed)):
                gains = {n: min(gains[n], full.magnitude(n) / short.magnitude(n)) for n in gains}
                ran = longest
        # The longest input may be scaled up too.
        scaled_up = self._first_of("scaled up").extremes
        for name, gain in gains.items():
            if (stats := self._ranges.tensors.get(name)) is not None and stats.count:
                ends = [gain * x for x in (stats.minimum, stats.maximum, *scaled_up.get(name, ()))]
                widest = StressRange(min(ends), max(ends), "longer", label, powers[name])
                self._stress_ranges[name].append(widest)
        found.kinds[label] = "longer"
        found.dropped.pop(label, None)
        found.longest, found.longest_run = max((found.longest, found.longest_run), (longest, ran))
        return True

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
        for forms in itertools.islice(zip(*options, strict=True), _MOST_SWITCHINGS):
            if self._unreached() and any(map(self._try, forms)):
                self._observe(self._readings[-1:])
        for node, branch in self._unreached()[:_MOST_SWITCHINGS]:
            inside = {each.name: each for each in walk.all_nodes(node.attrs[branch])}
            if any(map(ops.has_heavy_op, inside.values())):
                force = inputs.forcing(node.inputs[0].name, branch == "then_branch")
                reading = self._observer.run_min_max(self._largest, self._most_work, force)
                self._count_flops({n: f for n, f in reading.flops.items() if n in inside})

    def _unreached(self) -> list[tuple[gs.Node, str]]:
        """Return the branches that never ran, in the Ifs that did."""
        seen = self._ranges.tensors
        return [
            (node, branch)
            for node in self._nodes
            if walk.op_of(node) == "If" and node.inputs[0].name in seen
            for branch in walk.BRANCHES
            if (made := [t.name for each in node.attrs[branch].nodes for t in each.outputs])
            and seen.keys().isdisjoint(made)
        ]

    def _observe(self, readings: Iterable[tuple[StressCase, Reading]]) -> None:
        """Take full statistics of the tensors that only these stress inputs reach."""
        ranges, new, feeds = self._ranges, set[str](), []
        # A shape that an upgrade of the opset added has no range, and is no sign of a branch.
        shapes = {node.outputs[0].name for node in self._nodes if node.op in ops.SHAPE_READERS}
        for case, reading in readings:
            if unknown := reading.extremes.keys() - ranges.tensors.keys() - shapes:
                new |= unknown
                makers = {node.name for node in self._nodes if node.outputs[0].name in unknown}
                self._result.reached[case.label] = makers
                feeds.append(case.feed)
                self._count_flops(reading.flops)
        if not feeds:
            return
        nodes = [node for node in self._nodes if node.outputs[0].name not in ranges.tensors]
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
        """Add each tensor's stress ranges to its statistics."""
        tensors, shrunk = self._ranges.tensors, self._first_of("scaled down").magnitude
        for case, reading in self._readings:
            factor = self._options.headroom if case.kind == "scaled up" else 1
            for name in reading.extremes.keys() & tensors.keys():
                power = _power_between(tensors[name].magnitude, reading.magnitude(name), factor)
                seen = StressRange(*reading.extremes[name], case.kind, case.label, power)
                self._stress_ranges[name].append(seen)
        tiny = {name for name in tensors if 0 < shrunk(name) < _TINY * tensors[name].magnitude}
        amplified = _amplified(self._nodes, tiny)
        for name, found in self._stress_ranges.items():
            stats = tensors[name]
            rms = shrunk(name) * stats.typical / stats.magnitude if name in amplified else 0.0
            tensors[name] = replace(stats, stress_ranges=tuple(found), scaled_down_rms=rms)


def _amplified(nodes: list[gs.Node], tiny: set[str]) -> set[str]:
    """Return the `tiny` tensors that reach a logarithm, a divisor or a norm through tiny ones."""
    found: set[str] = set()
    for node in reversed(nodes):
        op = walk.op_of(node)
        is_norm = ops.traits_of(node).normalization and op != "BatchNormalization"
        if op in _AMPLIFYING or is_norm or any(tensor.name in found for tensor in node.outputs):
            found |= tiny.intersection(tensor.name for tensor in node.inputs)
        elif op == "Div":
            found |= tiny & {node.inputs[1].name}
    return found


def _power_between(before: float, after: float, factor: float) -> float:
    """Return the power of `factor` that takes one magnitude to the other, to the nearest half."""
    ratio = after / before if before else 0.0
    if not (0 < ratio < math.inf and factor > 1):
        return 0.0
    return max(round(2 * math.log(ratio, factor)) / 2, 0)


def _length_powers(nodes: list[gs.Node], short: Reading, doubled: Reading) -> dict[str, float]:
    """Return, for each tensor that grows with the input's length, the power that it grows with.

    Growth starts at a size or at a sum of more terms. Anywhere else a larger value is chance,
    which extrapolation would magnify.
    """
    powers: dict[str, float] = {}
    # What a loop carries may be a sum over its iterations.
    looped = {n for x in nodes if (loop := walk.loop_of(x)) for n in walk.all_nodes(loop.body)}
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
        work += effort.NODE_WORK + before * factor ** _power_between(before, after, 2)
    return work
