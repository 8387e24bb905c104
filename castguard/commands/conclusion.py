"""Conclude a run's report: whether the model can ship, why not, and what to try next."""

import math
import re
import statistics
from collections import Counter
from collections.abc import Sequence

import onnx_graphsurgeon as gs

from castguard.analysis.ranges import Ranges
from castguard.base.formats.plan import Plan
from castguard.base.formats.report import Check, Report
from castguard.base.options import DEFAULTS, Options
from castguard.base.schemes import Reason, explained
from castguard.base.text import command_line, counted, joined
from castguard.pipeline.base import Context
from castguard.verify.checks import INHERITED
from castguard.verify.diagnose.explain import Explanation
from castguard.verify.reference import VALIDATION_UNIT

# Fewer held-out samples cannot rule out a miss rate of one half.
_FEWEST_HELD_OUT = 5
_CONFIDENCE = 0.95
_LEAST_GAIN = 0.01
# The options that put nodes or ends in low precision, whatever the rules and the search find.
_FORCING = ("plain", "plan", "include", "include_op", "low_precision_io", "io_type")
_SAY_WHAT_MATTERS = (
    "If that error is harmless, say what matters with --task, --max-error, --metric or "
    "--ignore-output."
)


def conclude(report: Report, graph: gs.Graph, refusals: Sequence[str], context: Context) -> None:
    """Complete the report's verdict. `refusals` are other reasons why the model cannot ship."""
    checks, ranges, reference = report.final_checks, context.get(Ranges), context.reference
    if reference.refusals or (report.passed and refusals):
        report.passed, report.verdict = False, "; ".join(reference.refusals or refusals)
    elif report.passed:
        report.unseen = _held_out_text(report, reference.new_validation_samples)
        if why := _why_nothing_was_gained(report, list(ranges.flops if ranges else ())):
            step = f"{_SAY_WHAT_MATTERS} --min-share makes this result a failure."
            _deny_gain(report, why, step if report.fit and report.fit.first_miss else None)
    elif checks:
        report.cause = _first_fault(graph, checks, context)
        # The target's tables know a better remedy than a builder's log does.
        is_refused = any(check.refused_node for check in checks if check.is_failure)
        fault = next(context.target.parse_faults(graph), None) if is_refused else None
        report.next_step = f"{fault}." if fault else _to_pass(report, checks, context.options)
        report.warnings = [text for text in report.warnings if text != report.next_step]
    else:
        report.next_step = "Run it again with --debug, which shows where the pass stopped."


def deny_false_gains(report: Report) -> None:
    """Say that nothing was gained by a quantization that did not happen, or by a slower engine."""
    done, speed = report.quantization, report.speed
    if not (report.passed and report.gained and report.conversion):
        return
    if done and done.format != report.precision and not done.quantized_share:
        step = "Leave --quantize out. The report gives each layer's reason."
        _deny_gain(report, f"no MatMul, Gemm or Conv is in {done.format.upper()}", step)
    elif speed:
        gain, how = statistics.fmean(speed.estimated_gain), "estimated"
        if speed.latency_ms and speed.fp32_latency_ms:
            gain, how = speed.fp32_latency_ms / speed.latency_ms, "measured"
        if round(gain, 1) < 1:
            step = "Build the FP32 model, or give --optShapes for larger inputs."
            _deny_gain(report, f"it is {how} to be slower than in FP32", step)


def _deny_gain(report: Report, why: str, next_step: str | None) -> None:
    report.gained, report.next_step = False, next_step
    report.verdict = f"Nothing was gained: {why}. {report.verdict}"


def _held_out_text(report: Report, count: int) -> str | None:
    """Return what the samples that no search has seen say. `count` are for validation."""
    options = report.options
    has_budget = options["max_error"] is not None or options["criteria"] or options["task"]
    # Under a metric alone, a sample has no limit that it could miss.
    if report.data.random or report.plan is None or (options["metric"] and not has_budget):
        return None
    if (done := report.quantization) and done.held_out:
        return f"with each sample run on scales from others, {done.held_out}"
    # Quantization's scales, and a plan from elsewhere, may rest on any calibration sample.
    if report.fit is not None and not report.plan.quantize:
        count += report.fit.unseen
    passed = f"{counted(count, 'sample')} that no search has seen passed"
    if count < _FEWEST_HELD_OUT:
        return f"{passed}: too few to tell how other data will do. Add some with --validation"
    rate = 1 - (1 - _CONFIDENCE) ** (1 / count)
    return f"{passed}, which rules out a miss rate above {rate:.0%} on such data (95% confidence)"


def _why_nothing_was_gained(report: Report, heavy_nodes: Sequence[str]) -> str | None:
    plan, share = report.plan, report.low_precision_share
    if plan is None or report.conversion is None:
        return None
    if plan.low_precision_nodes if share is None else share >= _LEAST_GAIN:
        return None
    decisions = [plan.nodes[name] for name in heavy_nodes if name in plan.nodes]
    reasons = Counter(d.reason for d in decisions or plan.nodes.values() if d.type == "fp32")
    if not reasons:
        return "the model has no float arithmetic"
    reason = reasons.most_common(1)[0][0]
    if reason in (Reason.ALREADY_QUANTIZED, Reason.SCALE_BEYOND_FP16):
        return None
    if report.fit is not None and report.fit.first_miss:
        return f"{plan.precision.upper()} misses the budget at {report.fit.first_miss}"
    return f"its work stays in FP32 ({explained(reason)})"


def _first_fault(graph: gs.Graph, checks: Sequence[Check], context: Context) -> str | None:
    """Return the first node that goes wrong in the simulator and how, as `check` finds it."""
    if not (context.options.probes and checks[0].is_failure):
        return None
    explanation = Explanation(graph, context.evaluator, checks)
    explanation.add_faults()
    return next((f"{cause.place}: {cause.detail}" for cause in explanation.causes), None)


def _to_pass(report: Report, checks: Sequence[Check], options: Options) -> str:
    failed = [check for check in checks if check.is_failure]
    refusing = [check.backend for check in failed if check.status != "ran"]
    if refusing and "simulate" not in refusing:
        step = _to_build(next(check for check in failed if check.status != "ran"), report.plan)
        if [check.backend for check in failed] == ["tensorrt-rtx"]:
            step += " If TensorRT itself builds it, give --backend tensorrt or --backend simulate."
        return step
    rows = [row for check in failed for row in check.sets]
    if not refusing and all(row.passed or row.unit == VALIDATION_UNIT for row in rows):
        report.verdict += ". Only the validation data misses"
        return "Move samples like that one into --calib, so that the plan is fitted to them."
    step, is_broken = to_keep_fp32(options), refusing or report.error == math.inf
    return step if is_broken else f"{step} {_SAY_WHAT_MATTERS}"


def _to_build(refused: Check, plan: Plan | None) -> str:
    name = refused.refused_node
    if name is None or refused.detail.startswith(INHERITED):
        what = "what is refused" if name is None else f"{name!r}, or with another form of it"
        return f"Export the model without {what}. For ONNX Runtime, give --target onnxruntime."
    if plan and name in plan.low_precision_nodes:
        return f"Keep it in FP32 with {command_line(['--exclude', f'^{re.escape(name)}$'])}."
    return f"Keep the nodes next to {name!r} in FP32 with --exclude."


def to_keep_fp32(options: Options) -> str:
    """Return how to get the nodes that go wrong into FP32, given the options that were used."""
    declared = Options.declared
    flags = [declared[name].flag for name in _FORCING if getattr(options, name)]
    if options.search_time < DEFAULTS.search_time:
        flags.append(declared["search_time"].flag)
    if flags:
        return f"Leave out {joined(flags)}, so that castguard can keep in FP32 what needs it."
    if options.quantize:
        return "Keep the node at fault in FP16 with --no-quantize NODE, or leave out --quantize."
    return "Keep the node at fault in FP32 with --exclude NODE."
