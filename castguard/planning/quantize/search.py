"""Find the fastest pairs in one format that meet the budget on held-out samples.

No step reads a clock, so a busy machine gives the same plan.
"""

import logging
from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from castguard.analysis.cost.fusion import predicted_work
from castguard.analysis.cost.roofline import FITTED, Roofline, demands_of, planned_gpu
from castguard.analysis.cost.work import Work
from castguard.analysis.effort import ranking_runs
from castguard.base.schemes import Reason
from castguard.graph import ops, walk
from castguard.planning.planner import Promotion
from castguard.planning.quantize.calibration import ALL_SAMPLES, CalibratedGraph, Specs, left_out
from castguard.planning.quantize.placement import Method, Methods, Site
from castguard.planning.quantize.trials import HeldOutTrials, Ranking
from castguard.planning.search.driver import GOOD_ENOUGH
from castguard.planning.search.tier_search import MARGIN
from castguard.transforms.lowering import draft
from castguard.verify.evaluator import Evaluation

log = logging.getLogger(__name__)

# The estimate cannot tell times apart that differ by less. Within the first, a layer gets the
# format that was asked for. Within the second, the more accurate plan wins.
_SLOWER_LAYER, ABOUT_AS_FAST = 1.1, 1.03
# Where the data is too little, the search aims at MARGIN, and for labels and detections lower:
# the next set's closest calls are not among a few.
_AIMS_WITH_LITTLE_DATA = {"classify": 0.5, "tokens": 0.5, "detect": 0.5}
# The least factor by which a step cuts the noise, and the greatest that a count alone justifies.
_SHORTEST_STEP, _LONGEST_STEP = 1.15, 1.6
# A step went too far if it ends below this share of the aim.
_OVERSHOT = 0.8


class Candidate(NamedTuple):
    """A quantized plan. It has no `specs` if no layer gains, or none can meet the budget."""

    scheme: str
    methods: Methods
    specs: Specs
    # Why the other layers are not quantized.
    floors: list[Promotion]
    # The estimate over FP16.
    speedup: float
    # Its trial on held-out samples, and that of the first candidate.
    held_out: Evaluation | None = None
    at_first: Evaluation | None = None
    trials: int = 0
    # False if it was not tried, since even its best case is too slow.
    is_tried: bool = True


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
        self._careful = careful = self._gains.gaining(
            {s: Method.CAREFUL for s in sites if s.layers}
        )
        # Without a Pad or a residual, the careful method costs nothing.
        free = {s: careful[s] for s in careful if not (s.others or any(x.pads for x in s.layers))}
        plain = self._gains.gaining({**self._start, **({} if calibrated.cached else free)})
        speedups = [self._gains.speedup(each) for each in (plain, careful)]
        log.info("%s: %.2fx with the plain method, %.2fx without", self._scheme, *speedups)
        is_faster = speedups[0] > ABOUT_AS_FAST * speedups[1] and self._options.search_time
        self._start = plain if is_faster or calibrated.cached else careful

    def candidates(self, least_speedup: float) -> Iterator[Candidate]:
        """Yield the fastest candidate, then ever more cautious ones, and last one without pairs.

        Nothing is tried if even the best case is estimated to gain less than `least_speedup`.
        """
        is_tried = (best := self._gains.speedup(self._start)) >= least_speedup
        if is_tried and any(site.heavy for site in self._start):
            yield from self._passing()
        floors = self._reasons({}, dict.fromkeys(self._start, "no choice of layers passed"))
        yield Candidate(self._scheme, {}, {}, floors, 1 if is_tried else best, is_tried=is_tried)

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
        specs, trials = self._calibrated.specs(self._scheme, ALL_SAMPLES, methods), self._trials
        found = trials.run(methods), trials.run(self._start), len(trials.found)
        floors = self._reasons(methods, taken_out)
        return Candidate(self._scheme, methods, specs, floors, self._gains.speedup(methods), *found)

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
