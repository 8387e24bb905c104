"""Take the fastest pairs that meet the budget on held-out samples and as they ship, or else FP16.

No step reads a clock, so a busy machine gives the same plan.
"""

import logging
from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from castguard.analysis.cost.roofline import WORTHWHILE, planned_gpu
from castguard.analysis.cost.work import Sizes
from castguard.analysis.effort import ranking_runs
from castguard.analysis.ranges import Limits
from castguard.base.formats.target import Quantization, QuantizedFormat
from castguard.base.schemes import QUANTIZATION_SCHEMES, Reason
from castguard.base.text import counted
from castguard.graph import ops, walk
from castguard.planning.planner import Planner, Promotion
from castguard.planning.quantize.calibration import ALL_SAMPLES, CalibratedGraph, Specs, left_out
from castguard.planning.quantize.placement import Method, Methods, Site
from castguard.planning.quantize.trials import Gains, HeldOutTrials, Ranking
from castguard.planning.search.driver import GOOD_ENOUGH
from castguard.planning.search.tier_search import MARGIN
from castguard.planning.tuner import Tuner
from castguard.transforms.lowering import draft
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
