"""Estimate what pairs gain, try them on held-out samples, and rank the sites by noise and time.

Each sample runs with the scales from the other half of the calibration data. So all of them count,
and the model that ships can still be calibrated on both halves.
"""

import math
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_graphsurgeon as gs

from castguard.analysis.cost.fusion import predicted_work
from castguard.analysis.cost.roofline import FITTED, Roofline, demands_of, planned_gpu
from castguard.analysis.cost.work import Work
from castguard.base.formats.plan import Plan
from castguard.graph import edit, walk
from castguard.planning.quantize.calibration import CalibratedGraph
from castguard.planning.quantize.placement import Methods, Site
from castguard.planning.search.segments import Segments, digest_of
from castguard.runtime.batching import Batching, Feed, Run
from castguard.runtime.kernels import Values
from castguard.runtime.simulate.simulator import Simulator
from castguard.transforms.fp32_graph import Fp32Graph
from castguard.transforms.lowering import draft
from castguard.transforms.qdq import insert_pairs
from castguard.verify.evaluator import Evaluation, default_limits

# The number of noisy samples that sites are compared on, and the size of their first groups.
_SAMPLES, _GROUP = 3, 4
# A sample with this many times their noise has it from other sites.
_OTHER_CAUSE = 1.5
# The careful method costs about this share of the time that leaving a site in FP16 does.
_COST_OF_CARE = 0.15
# Beyond this, noise says only that something broke.
_BROKEN = 1e6
# The estimate is too rough to leave out a layer that it finds slower by less than this factor.
_SLOWER_LAYER = 1.1


class Gains:
    """Estimates what quantizing gains over the FP16 plan, as a whole and for each site."""

    def __init__(self, calibrated: CalibratedGraph, scheme: str) -> None:
        self._calibrated, self._scheme, options = calibrated, scheme, calibrated.evaluator.options
        gpu, tf32 = planned_gpu(options.gpu, scheme), options.tf32
        self._sizes, self._roofline = calibrated.sizes, Roofline(gpu, tf32)
        # A launch takes as long at any size, and less in a CUDA graph. Counted for each layer, it
        # would keep a small model out of 8 bits altogether, which is for --quantize auto to say.
        self._without_launches = Roofline(gpu, tf32, FITTED._replace(launch_microseconds=0))
        self._before = self._kernels({})

    def _kernels(self, methods: Methods) -> list[Work]:
        plan = self._calibrated.plan.with_pairs(self._calibrated.specs(self._scheme, 0, methods))
        return predicted_work(draft(self._calibrated.fp32, plan), self._sizes)

    def speedup(self, methods: Methods) -> float:
        before, after = (demands_of(x, self._sizes) for x in (self._before, self._kernels(methods)))
        return self._roofline.seconds(before) / (self._roofline.seconds(after) or 1) or 1

    def gaining(self, methods: Methods) -> Methods:
        """Return the sites whose conversions do not cost more than they gain."""
        before, after = self.by_site(methods), self.by_site(methods, self._kernels(methods))
        return {s: m for s, m in methods.items() if not after[s] > _SLOWER_LAYER * before[s] > 0}

    def by_site(
        self, sites: Collection[Site], kernels: Sequence[Work] | None = None
    ) -> dict[Site, float]:
        """Return each site's seconds, by default in FP16, with kernels that only convert for it."""
        site_of = {node.name: site for site in sites for node in site.heavy}
        own = {node.name for node in self._calibrated.fp32.graph.nodes}
        seconds = dict.fromkeys(sites, 0.0)
        for kernel in self._before if kernels is None else kernels:
            served = kernel.heavy
            if own.isdisjoint(node.name for node in kernel.nodes):
                served = walk.reachable(
                    kernel.nodes, lambda node: () if node.name in own else walk.consumers(node)
                )
            if site := next((site_of[n.name] for n in served if n.name in site_of), None):
                seconds[site] += self._without_launches.seconds(demands_of([kernel], self._sizes))
        return seconds


class HeldOutTrials:
    """Runs the FP32 graph with the pairs of some sites. FP16's rounding is small beside theirs."""

    def __init__(self, calibrated: CalibratedGraph, scheme: str) -> None:
        self._calibrated, self._scheme = calibrated, scheme
        fp32, evaluator = calibrated.fp32, calibrated.evaluator
        # A session with pairs has weights of its own, so few are kept.
        self._segments = [Segments(fp32, Simulator(), _with_pairs, 2) for _ in calibrated.folds]
        self._comparator = evaluator.comparator_with(default_limits("fp16", is_quantized=True))
        data, *self._steps = evaluator.reference.tuning_sets
        self._data = replace(data, batching=Batching())
        self.samples = len(data.indices)
        self.found: dict[Hashable, Evaluation] = {}

    def run(self, methods: Methods, samples: Sequence[int] = ()) -> Evaluation:
        """Judge these sites' pairs on some calibration samples, or else on all the data."""
        calibrated, runs = self._calibrated, dict[int, Run]()

        def run(feed: Feed) -> Values:
            # A metric's own data, and a stream's steps, are in no fold.
            if (fold := calibrated.fold_of.get(digest_of(feed), 0)) not in runs:
                specs = calibrated.specs(self._scheme, fold, methods)
                runs[fold] = self._segments[fold].runner(calibrated.plan.with_pairs(specs))
            return runs[fold](feed)

        if (key := (frozenset(methods.items()), *samples)) not in self.found:
            evaluator, graph = calibrated.evaluator, calibrated.fp32.graph
            evaluator.progress(f"trying pairs on held-out samples, trial {len(self.found) + 1}")
            sets = [self._data.subset(samples)] if samples else [self._data, *self._steps]
            self.found[key] = evaluator.evaluate(graph, sets, None, self._comparator, run)
        return self.found[key]

    def noise(self, methods: Methods, samples: Sequence[int] = ()) -> float:
        """Return a measure of the error that, unlike a count, grows smoothly with it."""
        if not (verdicts := self.run(methods, samples).verdicts):
            return math.inf
        # Nor can a criterion such as top-k, or a user's metric, rank small errors.
        if any(each.measured or each.task == "metric" for each in verdicts[0].outputs):
            return verdicts[0].error
        return math.sqrt(np.square(verdicts[0].sample_ratios).mean())


def _with_pairs(part: Fp32Graph, plan: Plan) -> gs.Graph:
    insert_pairs(graph := edit.clone(part.graph), plan.quantized, "folded")
    return graph


@dataclass(eq=False)
class _Group:
    """Sites that move together: from the plain method to the careful one, and then to FP16."""

    methods: Methods
    # With only these quantized.
    noise: float
    # Their time in FP16, which stands for what they can gain.
    seconds: float
    # The same sites by the careful method, unless that has been tried or is no option.
    careful: Methods

    @property
    def urgency(self) -> float:
        return self.noise**2 / (self.seconds * (_COST_OF_CARE if self.careful else 1))


class Ranking:
    """Decides which sites give up speed first: those with the most noise for their time."""

    def __init__(
        self, trials: HeldOutTrials, careful: Methods, seconds: Mapping[Site, float], runs: int
    ) -> None:
        """After `runs` runs of a sample, groups are no longer cut into single sites."""
        self._trials, self._careful = trials, careful
        self._seconds, self._most_trials = seconds, max(runs // _SAMPLES, 2)
        self._samples: list[int] = []
        # For each site that has moved.
        self.evidence: dict[Site, str] = {}

    def follow(self, methods: Methods) -> None:
        """Rank these sites anew, unless the samples of the last ranking still show their noise."""
        verdicts = self._trials.run(methods).verdicts
        noises = np.array(verdicts[0].sample_ratios if verdicts else [0] * self._trials.samples)
        if self._samples and noises.max() <= _OTHER_CAUSE * noises[self._samples].max():
            return
        # Neighbours are often alike, and each kind of sample may have a culprit of its own.
        parts = filter(len, np.array_split(np.arange(len(noises)), _SAMPLES))
        self._samples = [int(part[noises[part].argmax()]) for part in parts]
        self._trials_left = self._most_trials
        # Each later ranking may take half as much.
        self._most_trials = max(self._most_trials // 2, 2)
        items, size = [*methods.items()], math.ceil(2 * len(methods) / self._trials_left)
        size = max(size, _GROUP)
        self._groups = [self._group(dict(items[i : i + size])) for i in range(0, len(items), size)]

    def moves(self, times: float) -> Iterator[Methods]:
        """Move sites until the noise should have fallen by the factor `times`. Yield each plan."""
        groups, times = self._groups, min(times, _BROKEN)
        while groups and times >= 1:
            group, before = max(groups, key=lambda each: each.urgency), self._total()
            if len(group.methods) > 1 and self._trials_left > 0:
                place = groups.index(group)
                groups[place : place + 1] = [self._group(dict([x])) for x in group.methods.items()]
                continue
            why = f"it made {(group.noise / (before or 1)) ** 2:.0%} of the squared error left"
            self.evidence |= dict.fromkeys(group.methods, why)
            if not group.careful:
                groups.remove(group)
            elif (noise := self._noise(group.careful)) < group.noise:
                group.methods, group.noise = group.careful, noise
            group.careful = {}
            # Where these samples show no noise at all, each step takes out one group.
            times *= self._total() / before if before else 0
            yield {site: method for group in groups for site, method in group.methods.items()}

    def _total(self) -> float:
        """Return the noise of all groups together. Independent errors add in squares."""
        return math.hypot(*(group.noise for group in self._groups))

    def _group(self, methods: Methods) -> _Group:
        careful = {site: self._careful[site] for site in methods if site in self._careful}
        # A site without a layer has no time of its own.
        least = sum(self._seconds.values()) / len(self._seconds) / 10 or 1
        seconds = sum(least + self._seconds[site] for site in methods)
        return _Group(methods, self._noise(methods), seconds, {} if careful == methods else careful)

    def _noise(self, methods: Methods) -> float:
        self._trials_left -= 1
        return min(self._trials.noise(methods, self._samples), _BROKEN)
