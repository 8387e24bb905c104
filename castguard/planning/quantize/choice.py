"""Take the fastest pairs that meet the budget on held-out samples and as they ship, or else FP16.

Each sample runs with the scales from the other half of the calibration data. So all of them count,
and the model that ships can still be calibrated on both halves. No step reads a clock, so a busy
machine gives the same plan.
"""

import logging
import math
from bisect import bisect_left
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from castguard.analysis.cost.fusion import predicted_work
from castguard.analysis.cost.roofline import FITTED, WORTHWHILE, Roofline, demands_of, planned_gpu
from castguard.analysis.cost.work import Sizes, Work
from castguard.analysis.effort import ranking_runs
from castguard.analysis.ranges import Limits
from castguard.base.formats.plan import Plan
from castguard.base.formats.target import Quantization, QuantizedFormat
from castguard.base.schemes import QUANTIZATION_SCHEMES, Reason
from castguard.base.text import counted
from castguard.graph import edit, ops, walk
from castguard.planning.planner import Planner, Promotion
from castguard.planning.quantize.calibration import ALL_SAMPLES, CalibratedGraph, Specs, left_out
from castguard.planning.quantize.placement import Method, Methods, Site
from castguard.planning.search.driver import GOOD_ENOUGH
from castguard.planning.search.segments import Segments, digest_of
from castguard.planning.search.tier_search import MARGIN
from castguard.planning.tuner import Tuner
from castguard.runtime.batching import Batching, Feed, Run
from castguard.runtime.kernels import Values
from castguard.runtime.simulate.simulator import Simulator
from castguard.transforms.fp32_graph import Fp32Graph
from castguard.transforms.lowering import draft
from castguard.transforms.qdq import insert_pairs
from castguard.verify.evaluator import Evaluation, Evaluator, default_limits

log = logging.getLogger(__name__)

# FP16 alone may use this share of a quantized model's budget before it is tuned too.
_SHARE_FOR_FP16 = 0.3
# The estimate cannot tell times apart that differ by less, so the more accurate plan wins.
_ABOUT_AS_FAST = 1.03
# Where the data is too little, the search aims at MARGIN, and for labels and detections lower:
# the next set's closest calls are not among a few.
_AIMS_WITH_LITTLE_DATA = {"classify": 0.5, "tokens": 0.5, "detect": 0.5}
# The least factor by which a step cuts the noise, and the greatest that a count alone justifies.
_SHORTEST_STEP, _LONGEST_STEP = 1.15, 1.6
# A step went too far if it ends below this share of the aim.
_OVERSHOT = 0.8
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


class Candidate(NamedTuple):
    """A quantized plan. It has no `specs` if no layer gains, or none can meet the budget."""

    specs: Specs
    # Why the other layers are not quantized.
    floors: list[Promotion]
    # For the report: its row in the table of formats, and its record if it is chosen.
    row: QuantizedFormat
    record: Quantization
    # On held-out samples.
    budget_ratio: float = 0


class FormatSearch:
    def __init__(self, calibrated: CalibratedGraph, scheme: str) -> None:
        self._calibrated, self._scheme = calibrated, scheme
        self._options = calibrated.evaluator.options
        self._gains = Gains(calibrated, scheme)
        self._trials = HeldOutTrials(calibrated, scheme)
        # Where the search starts, and the sites that may go on to the careful method.
        self._start: Methods = dict.fromkeys(calibrated.sites, Method.PLAIN)
        self._careful: Methods = {}
        # A DLA gains on every layer, and would run a Sub and a Mul as layers of their own.
        if not calibrated.evaluator.target.is_dla:
            self._choose_by_time()

    def _choose_by_time(self) -> None:
        """Start each site with the plain method only where that is faster, or is the cache's."""
        calibrated, sites = self._calibrated, self._calibrated.sites
        layered = {site: Method.CAREFUL for site in sites if site.layers}
        self._careful = careful = self._gains.gaining(layered)
        # Without a Pad or a residual, the careful method costs nothing.
        free = {s: careful[s] for s in careful if not (s.others or any(x.pads for x in s.layers))}
        plain = self._gains.gaining({**self._start, **({} if calibrated.cached else free)})
        speedups = [self._gains.speedup(each) for each in (plain, careful)]
        log.info("%s: %.2fx with the plain method, %.2fx without", self._scheme, *speedups)
        is_faster = speedups[0] > _ABOUT_AS_FAST * speedups[1] and self._options.search_time
        self._start = plain if is_faster or calibrated.cached else careful

    def candidates(self, least_speedup: float) -> Iterator[Candidate]:
        """Yield the fastest candidate, then ever more cautious ones, and last one without pairs.

        Nothing is tried if even the best case is estimated to gain less than `least_speedup`.
        """
        detail, best = "not run, since it is no faster than FP16", self._gains.speedup(self._start)
        row = QuantizedFormat(format=self._scheme, passed=None, detail=detail, speedup=best)
        if best >= least_speedup:
            yield from self._passing() if any(site.heavy for site in self._start) else ()
            detail = "no layer both gains and meets the budget"
            row = QuantizedFormat(format=self._scheme, passed=False, detail=detail, speedup=1)
        floors = self._reasons({}, dict.fromkeys(self._start, "no choice of layers passed"))
        yield Candidate({}, floors, row, self._record({}, {}))

    def _passing(self) -> Iterator[Candidate]:
        trials, methods, without_margin = self._trials, self._start, None
        ranges, samples = self._calibrated.ranges, sum(map(len, self._calibrated.folds))
        totals = ranges.flops.total(), ranges.elements.total(), samples
        runs = ranking_runs(*totals, self._options.search_time)
        ranking = Ranking(trials, self._careful, self._gains.by_site(methods), runs)
        # The plans that the last step passed over.
        skipped: list[Methods] = []
        while any(site.heavy for site in methods):
            found = trials.run(methods)
            log.info("%d sites: budget ratio %.3g", len(methods), found.budget_ratio)
            aim, step = _aim(found), 1 / MARGIN
            if found.budget_ratio <= aim or not self._options.search_time:
                # The caller asks for more if one misses as it would ship.
                sooner = self._sooner(skipped, aim) if found.budget_ratio < _OVERSHOT * aim else []
                yield from (self._candidate(each, ranking.evidence) for each in (*sooner, methods))
                without_margin = None
            else:
                longest = max(trials.noise(methods) / aim, _LONGEST_STEP)
                step = min(max(found.budget_ratio / aim, _SHORTEST_STEP), longest)
                without_margin = without_margin or (methods if found.budget_ratio <= 1 else None)
            ranking.follow(methods)
            *skipped, methods = ranking.moves(step)
        # Some gain inside the budget is better than none inside the margin.
        if without_margin:
            yield self._candidate(without_margin, ranking.evidence)

    def _sooner(self, skipped: list[Methods], aim: float) -> list[Methods]:
        """Return the first of these plans that meets the aim, if bisection finds one."""
        first = bisect_left(skipped, True, key=lambda x: self._trials.run(x).budget_ratio <= aim)
        return skipped[first : first + 1]

    def _candidate(self, methods: Methods, taken_out: Mapping[Site, str]) -> Candidate:
        specs = self._calibrated.specs(self._scheme, ALL_SAMPLES, methods)
        found, at_first = self._trials.run(methods), self._trials.run(self._start)
        record, ratio = self._record(methods, specs), found.budget_ratio
        record.full_error = at_first.error
        record.trials = 0 if found is at_first else len(self._trials.found)
        if found.worst and len(self._calibrated.folds) > 1:
            record.held_out, record.held_out_ratio = found.worst.text, ratio
            record.too_few = [each.too_few for each in found.verdicts[0].outputs if each.too_few]
        layers = counted(sum(1 in each for each in specs.values()), "layer")
        detail = f"{layers}; simulated: {(found.worst or found).detail}"
        gain = self._gains.speedup(methods)
        row = QuantizedFormat(format=self._scheme, passed=ratio <= 1, detail=detail, speedup=gain)
        return Candidate(specs, self._reasons(methods, taken_out), row, record, ratio)

    def _record(self, methods: Methods, specs: Specs) -> Quantization:
        """Say how the scales were set."""
        cache, digests = self._calibrated.cached, self._calibrated.digests
        tensors = dict.fromkeys(each.like.name for site in methods for each in site.operands)
        plain = [site for site, method in methods.items() if method == Method.PLAIN]
        cached = sum(site.operands[0].like.name in cache for site in plain)
        centred = {each[0] for each in specs.values() if 0 in each and each[0].centres}
        how = f"{counted(cached, 'scale')} from the cache, and " * bool(cache) + "max calibration"
        how += f", with {counted(len(centred), 'tensor')} centred and smoothed," * bool(centred)
        return Quantization(
            format=self._scheme,
            quantizer="castguard",
            calibration=f"{how} on {counted(len(set(digests)), 'sample')}",
            not_in_cache=[name for name in tensors if cache and name not in cache],
        )

    def _reasons(self, methods: Methods, taken_out: Mapping[Site, str]) -> list[Promotion]:
        """Return why each heavy op is not quantized. Of two reasons, the first counts."""
        calibrated, floors = self._calibrated, list(self._calibrated.floors)
        for site in (each for each in calibrated.sites if each not in methods):
            reason = Reason.TAKEN_OUT if site in self._start else Reason.NO_FASTER
            floors += left_out(site.heavy, reason, taken_out.get(site, "with its conversions"))
        heavy = (n for n in calibrated.fp32.graph.nodes if walk.op_of(n) in ops.HEAVY)
        return floors + left_out(heavy, Reason.NO_KERNEL)


def _aim(found: Evaluation) -> float:
    doubtful = (each for verdict in found.verdicts[:1] for each in verdict.outputs if each.too_few)
    aims = (_AIMS_WITH_LITTLE_DATA.get(each.task or "", MARGIN) for each in doubtful)
    return min(aims, default=GOOD_ENOUGH)


def quantize_plan(
    planner: Planner, evaluator: Evaluator, sizes: Sizes, limits: Limits, cache: Mapping[str, float]
) -> Quantization:
    """Give the planner its pairs, if any gain and pass, and return how they were chosen."""
    options, tuner = evaluator.options, Tuner(planner, evaluator)
    calibrated = CalibratedGraph(planner, evaluator, sizes, cache)
    schemes, least = [str(options.quantize)], 0.0
    if options.quantize == "auto":
        schemes = [each for each in QUANTIZATION_SCHEMES if each in planned_gpu(options.gpu).peak]
        least = WORTHWHILE
    offers = {scheme: FormatSearch(calibrated, scheme).candidates(least) for scheme in schemes}
    current = {scheme: next(each) for scheme, each in offers.items()}
    # A replayed plan's FP16 part stays as it is.
    may_tune = not (planner.start.nodes or options.plain)
    while True:
        best = _best(current.values())
        planner.quantized = best.specs if best.row.speedup >= least else {}
        if not (planner.quantized and options.search_time):
            break
        if (found := tuner.trial_without_overflows(limits)).budget_ratio <= 1:
            break
        log.info("as it would ship, it misses: %s", (found.worst or found).detail)
        planner.quantized = {}
        if may_tune and _fp16_is_to_blame(planner, evaluator, found):
            tuner.tune(limits)
            may_tune = False
        else:
            current[best.row.format] = next(offers[best.row.format])
    formats = [each.row for each in current.values()]
    if options.quantize == "auto" and not planner.quantized:
        return Quantization(format="fp16", quantizer="castguard", calibration="", formats=formats)
    planner.promote(best.floors)
    return best.record.model_copy(update={"formats": formats})


def _best(candidates: Collection[Candidate]) -> Candidate:
    """Return the fastest, or of those that are about as fast, the most accurate."""
    fastest = max(candidates, key=lambda each: each.row.speedup if each.specs else 0)
    alike = (c for c in candidates if c.row.speedup * _ABOUT_AS_FAST >= fastest.row.speedup)
    return min((c for c in alike if c.specs), key=lambda c: c.budget_ratio, default=fastest)


def _fp16_is_to_blame(planner: Planner, evaluator: Evaluator, missed: Evaluation) -> bool:
    """Whether the plan without pairs already has a large error on the worst sample."""
    data = evaluator.reference.eval_sets[0]
    ratios = missed.verdicts[0].sample_ratios if missed.verdicts else [0.0]
    sets = [data.subset([ratios.index(max(ratios))]), *evaluator.reference.tuning_sets[1:]]
    comparator = evaluator.comparator_with(default_limits("fp16", is_quantized=True))
    found = evaluator.evaluate(draft(planner.fp32, planner.plan()), sets, None, comparator)
    return found.budget_ratio > _SHARE_FOR_FP16
