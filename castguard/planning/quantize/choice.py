"""Take the fastest quantized candidate whose graph passes as it would ship, or else FP16."""

import logging
from collections.abc import Collection, Mapping

from castguard.analysis.cost.roofline import WORTHWHILE, planned_gpu
from castguard.analysis.cost.work import Sizes
from castguard.analysis.ranges import Limits
from castguard.base.formats.target import Quantization, QuantizedFormat
from castguard.base.schemes import QUANTIZATION_SCHEMES
from castguard.base.text import counted
from castguard.planning.planner import Planner
from castguard.planning.quantize.calibration import CalibratedGraph
from castguard.planning.quantize.placement import Method
from castguard.planning.quantize.search import ABOUT_AS_FAST, Candidate, FormatSearch
from castguard.planning.tuner import Tuner
from castguard.transforms.lowering import draft
from castguard.verify.evaluator import Evaluation, Evaluator, default_limits

log = logging.getLogger(__name__)

# FP16 alone may use this share of a quantized model's budget before it is tuned too.
_SHARE_FOR_FP16 = 0.3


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
        planner.quantized = best.specs if best.speedup >= least else {}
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
            current[best.scheme] = next(offers[best.scheme])
    formats = list(map(_row, current.values()))
    if options.quantize == "auto" and not planner.quantized:
        return Quantization(format="fp16", quantizer="castguard", calibration="", formats=formats)
    planner.promote(best.floors)
    return _record(best, calibrated).model_copy(update={"formats": formats})


def _record(chosen: Candidate, calibrated: CalibratedGraph) -> Quantization:
    cache, samples = calibrated.cached, len(set(calibrated.evaluator.reference.samples.digests))
    tensors = dict.fromkeys(each.like.name for site in chosen.methods for each in site.operands)
    plain = [site for site, method in chosen.methods.items() if method == Method.PLAIN]
    cached = sum(site.operands[0].like.name in cache for site in plain)
    centred = {each[0] for each in chosen.specs.values() if 0 in each and each[0].centres}
    how = f"{counted(cached, 'scale')} from the cache, and " * bool(cache) + "max calibration"
    how += f", with {counted(len(centred), 'tensor')} centred and smoothed," * bool(centred)
    result = Quantization(
        format=chosen.scheme,
        quantizer="castguard",
        calibration=f"{how} on {counted(samples, 'sample')}",
        full_error=chosen.at_first.error if chosen.at_first else None,
        trials=chosen.trials if chosen.held_out is not chosen.at_first else 0,
        not_in_cache=[name for name in tensors if cache and name not in cache],
    )
    if (found := chosen.held_out) and found.worst and len(calibrated.folds) > 1:
        result.held_out, result.held_out_ratio = found.worst.text, found.budget_ratio
        result.too_few = [each.too_few for each in found.verdicts[0].outputs if each.too_few]
    return result


def _best(candidates: Collection[Candidate]) -> Candidate:
    """Return the fastest, or of those that are about as fast, the most accurate."""
    fastest = max(candidates, key=lambda each: each.speedup if each.specs else 0)
    alike = (c for c in candidates if c.specs and c.speedup * ABOUT_AS_FAST >= fastest.speedup)
    return min(alike, key=lambda c: c.held_out.budget_ratio if c.held_out else 0, default=fastest)


def _fp16_is_to_blame(planner: Planner, evaluator: Evaluator, missed: Evaluation) -> bool:
    """Whether the plan without pairs already has a large error on the worst sample."""
    data = evaluator.reference.eval_sets[0]
    ratios = missed.verdicts[0].sample_ratios if missed.verdicts else [0.0]
    sets = [data.subset([ratios.index(max(ratios))]), *evaluator.reference.tuning_sets[1:]]
    comparator = evaluator.comparator_with(default_limits("fp16", is_quantized=True))
    found = evaluator.evaluate(draft(planner.fp32, planner.plan()), sets, None, comparator)
    return found.budget_ratio > _SHARE_FOR_FP16


def _row(candidate: Candidate) -> QuantizedFormat:
    passed, detail = None, "not run, since it is no faster than FP16"
    if found := candidate.held_out:
        layers = counted(sum(1 in each for each in candidate.specs.values()), "layer")
        passed = found.budget_ratio <= 1
        detail = f"{layers}; simulated: {(found.worst or found).detail}"
    elif candidate.is_tried:
        passed, detail = False, "no layer both gains and meets the budget"
    name, speedup = candidate.scheme, candidate.speedup
    return QuantizedFormat(format=name, passed=passed, detail=detail, speedup=speedup)
