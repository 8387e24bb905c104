"""Run the variants that a budget of work allows, and add what they show to the ranges."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

from castguard.analysis.ranges import RangeObserver, Ranges
from castguard.analysis.stress import growth, variants
from castguard.analysis.stress.gauge import ELEMENT_WORK, NODE_WORK, Gauge, Intervention, Reading
from castguard.analysis.stress.inputs import classify, joined_seed
from castguard.analysis.stress.interventions import forcing, pick_largest_rows, reads_a_table
from castguard.analysis.stress.lengths import Axis, Lengths
from castguard.analysis.stress.results import Kind, StressCase, StressInput, StressRange, StressTest
from castguard.base import dtypes
from castguard.base.options import Options
from castguard.data.samples import Samples
from castguard.graph import ops, walk
from castguard.graph.control_flow import BRANCHES
from castguard.graph.weights import weight_bytes
from castguard.runtime.batching import Feed

log = logging.getLogger(__name__)

# The variants may take this share of the work of one run over the calibration data,
_SHARE = 0.5
# but no more than that of so many samples,
_MOST_SAMPLES = 16
# and always this much, which is a few tenths of a second.
_FREE_WORK = 10**10
# Loading a node into the simulator takes as long as this many runs of it.
_LOADING_RUNS = 8
_USUAL_VARIANTS = 16
# A run is stopped at this many times a sample's work.
_RUNAWAY = 8
# The simulator runs a trial again, more slowly, and perhaps for a repair too.
_RUNS_OF_A_TRIAL = 4
_MOST_AXES_APART = 3
_MOST_SWITCHINGS = 8
# A tensor is faint if a quieter input shrinks it by this much.
_FAINT = 2**-4
_OVER_BUDGET = "there was no time for it"


def run_stress_test(
    graph: gs.Graph, samples: Samples, ranges: Ranges, options: Options
) -> StressTest:
    """Try variants of `samples` on an FP32 graph. `ranges` are its own, and are added to."""
    return _Surveyor(graph, samples, ranges, options).run()


class _Surveyor:
    def __init__(self, graph: gs.Graph, samples: Samples, ranges: Ranges, options: Options) -> None:
        self._graph, self._samples, self._ranges, self._options = graph, samples, ranges, options
        self._inputs = inputs = classify(graph, samples)
        each = (ranges.flops.total() + ELEMENT_WORK * ranges.elements.total()) / len(samples) + 1
        count = int(_FREE_WORK / _USUAL_VARIANTS / each)
        self._loud, self._count = joined_seed(samples, inputs.by_loudness, count)
        self._quiet, _ = joined_seed(samples, inputs.by_loudness[::-1], 1)
        self._work = each * self._count + NODE_WORK * len(walk.all_nodes(graph))
        self._budget = _FREE_WORK + each * min(_SHARE * len(samples), _MOST_SAMPLES)
        self._gauge = Gauge(graph, _FREE_WORK + _RUNAWAY * self._work)
        self._survey = StressTest(seed=self._loud)
        self._readings: list[tuple[StressInput, Reading]] = []
        self._extents: dict[str, list[StressRange]] = defaultdict(list)

    def run(self) -> StressTest:
        graph, found = self._graph, self._survey
        made_from = self._inputs, self._loud, self._quiet, self._options.headroom
        # The first two run whatever they cost.
        for variant in variants.first_variants(*made_from):
            self._try(variant, is_owed=len(self._readings) < 2)
        if any(map(reads_a_table, walk.all_nodes(graph))):
            variant = StressInput("rows", "the largest rows of tables", self._loud)
            self._try(variant, is_owed=not self._inputs.signals, intervene=pick_largest_rows)
        self._lengthen()
        for variant in variants.further_variants(*made_from):
            self._try(variant)
        self._reach_branches()
        self._record()
        loading = _LOADING_RUNS * NODE_WORK * len(walk.all_nodes(graph))
        loading += ELEMENT_WORK * weight_bytes(graph) // 2
        found.work_of_simulating = loading + self._work * len(found.trials)
        outputs = (self._ranges.tensors.get(tensor.name) for tensor in graph.outputs)
        found.usual = {t.name: s.rms for t, s in zip(graph.outputs, outputs, strict=True) if s}
        return found

    def _affords(self, work: float) -> bool:
        return self._gauge.spent + work <= self._budget

    def _read(self, label: str, feed: Feed, intervene: Intervention | None = None) -> Reading:
        reading = self._gauge.read(feed, intervene)
        for name, values in reading.outputs.items():
            known = self._ranges.tensors.get(name)
            is_float = getattr(values, "dtype", None) in dtypes.FLOATS
            if is_float and np.isnan(values).any() and not (known and known.nans):
                reading.failure = f"{name!r} is NaN in FP32 too"
        log.info("variant, %s: %s", label, reading.failure or f"work {reading.work:.3g}")
        return reading

    def _try(
        self, variant: StressInput, is_owed: bool = False, intervene: Intervention | None = None
    ) -> bool:
        """Returns whether the variant ran."""
        found, (kind, label, feed) = self._survey, variant
        if not (is_owed or self._affords(self._work)):
            found.dropped[label] = _OVER_BUDGET
            return False
        if (reading := self._read(label, feed, intervene)).failure:
            found.dropped[label] = reading.failure
            return False
        found.dropped.pop(label, None)
        found.kinds[label] = kind
        self._readings.append((variant, reading))
        if intervene is None:
            found.trials.append(StressCase(variant, reading.outputs))
        return True

    def _lengths_of(self, seed: Feed) -> Lengths:
        options = self._options
        is_batched = bool(self._samples.batching.inputs or options.batch_size)
        largest = {**options.shape, **options.max_shapes}
        return Lengths(self._graph, seed, self._inputs, is_batched, largest)

    def _lengthen(self) -> None:
        """All free axes grow together or, if the model refuses that, each alone."""
        lengths = self._lengths_of(joined_seed(self._samples, self._inputs.by_loudness, 1)[0])
        axes = lengths.growing
        if axes and not self._grow(lengths, axes) and len(axes) > 1:
            for axis in axes[:_MOST_AXES_APART]:
                self._grow(lengths, [axis])

    def _grow(self, lengths: Lengths, axes: list[Axis]) -> bool:
        found, longest = self._survey, max(axis.longest for axis in axes)
        label = f"a length of {longest:,}"
        is_owed = bool(self._options.max_shapes) or not self._inputs.signals
        if not (is_owed or self._affords(self._work / 2)):
            found.dropped[label] = _OVER_BUDGET
            return False
        sizes = {axis: axis.size for axis in axes}
        if not self._affords(_RUNAWAY * self._work):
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
        powers = growth.powers_of_length(self._graph, short, doubled)
        factor = max(axis.longest / axis.size for axis in axes)
        gains, ran = (
            {name: factor**power for name, power in powers.items()},
            2 * max(sizes.values()),
        )
        stretch = max(axis.longest / size for axis, size in sizes.items())
        if self._affords(_RUNS_OF_A_TRIAL * growth.work_at(short, doubled, stretch)):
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
        """The longest input may be the loudest too."""
        if (stats := self._ranges.tensors.get(name)) is not None and stats.count:
            louder = [r.ends[name] for r in self._of_kind("scaled up") if name in r.ends]
            lows, highs = zip((stats.minimum, stats.maximum), *louder, strict=True)
            self._extents[name].append(blank._replace(low=min(lows), high=max(highs)).times(gain))

    def _of_kind(self, kind: Kind) -> list[Reading]:
        return [reading for variant, reading in self._readings if variant.kind == kind]

    def _reach_branches(self) -> None:
        """A branch that an input reaches gets ranges. Any other is forced, for its FLOPs alone."""
        if not self._unreached():
            return
        # Silence says nothing of the values that a branch is for.
        self._observe(pair for pair in self._readings if pair[0].kind not in ("silent", "rows"))
        lengths = self._lengths_of(self._loud)
        # Another branch may be for another rate, and take another length.
        halved = lengths.resized({axis: axis.size // 2 for axis in lengths.growing})
        seeds = [self._loud, halved] if lengths.growing else [self._loud]
        options = (variants.switched_variants(self._graph, self._inputs, seed) for seed in seeds)
        for _, forms in zip(range(_MOST_SWITCHINGS), zip(*options, strict=True), strict=False):
            if self._unreached() and any(self._try(variant) for variant in forms):
                self._observe(self._readings[-1:])
        for node, side in self._unreached()[:_MOST_SWITCHINGS]:
            inside = {each.name for each in walk.all_nodes(node.attrs[BRANCHES[side]])}
            if any(map(_is_heavy, walk.all_nodes(node.attrs[BRANCHES[side]]))):
                reading = self._gauge.read(self._loud, forcing({node.inputs[0].name: not side}))
                self._count_flops({n: f for n, f in reading.flops.items() if n in inside})

    def _unreached(self) -> list[tuple[gs.Node, int]]:
        """The branches of which nothing was seen, in the Ifs that ran."""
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
        """Take full statistics of the tensors that only these variants reach."""
        ranges, new, feeds = self._ranges, set[str](), []
        for variant, reading in readings:
            if unknown := reading.ends.keys() - ranges.tensors.keys():
                new |= unknown
                feeds.append(variant.feed)
                self._count_flops(reading.flops)
        if not feeds:
            return
        nodes = [n for n in walk.all_nodes(self._graph) if n.outputs[0].name not in ranges.tensors]
        meter = RangeObserver(
            self._graph, only={t.name for node in nodes for t in node.outputs} | new
        )
        for feed in feeds:
            meter.run(feed)
        more, times = meter.close(), len(self._samples) / self._count / len(feeds)
        for name in more.tensors.keys() - ranges.tensors.keys():
            ranges.tensors[name] = more.tensors[name]
            ranges.elements[name] = round(more.elements[name] * times)
        ranges.reduced_length = more.reduced_length | ranges.reduced_length
        self._survey.reached += [n.name for n in nodes if n.outputs[0].name in more.tensors]

    def _count_flops(self, flops: dict[str, int]) -> None:
        """A branch counts as if every sample had taken it."""
        for name in flops.keys() - self._ranges.flops.keys():
            self._ranges.flops[name] = flops[name] * len(self._samples) // self._count

    def _record(self) -> None:
        tensors, headroom = self._ranges.tensors, self._options.headroom
        for (kind, label, _), reading in self._readings:
            for name in reading.ends.keys() & tensors.keys():
                power = 0.0
                if kind == "scaled up":
                    before = tensors[name].magnitude
                    power = growth.power_between(before, reading.magnitude(name), headroom)
                self._extents[name].append(StressRange(*reading.ends[name], kind, label, power))
        faint: dict[str, float] = {}
        for reading in self._of_kind("scaled down")[:1]:
            for name in reading.ends.keys() & tensors.keys():
                stats, peak = tensors[name], reading.magnitude(name)
                if 0 < peak < _FAINT * stats.magnitude:
                    faint[name] = peak * stats.typical / stats.magnitude
        magnified = growth.magnified(self._graph, set(faint))
        for name, extents in self._extents.items():
            quiet = faint[name] if name in magnified else 0.0
            tensors[name] = replace(
                tensors[name], stress_ranges=tuple(extents), scaled_down_rms=quiet
            )


def _is_heavy(node: gs.Node) -> bool:
    return walk.op_of(node) in ops.HEAVY
