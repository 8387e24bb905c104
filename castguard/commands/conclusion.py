"""Conclude from a report's measurements: can it ship, what was gained, and what to try next."""

from collections import Counter
from collections.abc import Sequence

from castguard.base.formats.report import Check, Report, SetRow
from castguard.base.reasons import Reason, explained
from castguard.base.text import counted, percent
from castguard.report.shared_view import final_checks
from castguard.verify.reference import VALIDATION_UNIT

# Fewer held-out samples cannot rule out a miss rate of one half.
_FEWEST_HELD_OUT = 5
_CONFIDENCE = 0.95
_LEAST_GAIN = 0.01


def conclude(report: Report, refusals: Sequence[str], heavy_nodes: Sequence[str]) -> None:
    """Complete the report's verdict. `refusals` are other reasons why the model cannot ship."""
    checks = final_checks(report)
    if report.passed and refusals:
        report.passed, report.verdict = False, "; ".join(refusals)
    elif report.passed:
        report.unseen = _held_out_text(report, checks)
        if why := _why_nothing_was_gained(report, heavy_nodes):
            report.gained, report.verdict = False, f"Nothing was gained: {why}. {report.verdict}"
            report.next_step = _to_gain(report)
    elif checks:
        report.next_step = _to_pass(report, checks)


def _sets(checks: Sequence[Check]) -> list[SetRow]:
    return [row for check in checks for row in check.sets]


def _held_out_text(report: Report, checks: Sequence[Check]) -> str | None:
    """Return what the samples that no search has seen say about new data."""
    options = report.options
    has_budget = options["max_error"] is not None or options["criteria"] or options["task"]
    # Under a metric alone, a sample has no limit that it could miss.
    if report.data.random or report.plan is None or (options["metric"] and not has_budget):
        return None
    count = max((row.samples for row in _sets(checks) if row.unit == VALIDATION_UNIT), default=0)
    # Quantization's scales, and a plan from elsewhere, may rest on any calibration sample.
    if report.fit is not None and report.quantization is None:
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


def _to_gain(report: Report) -> str | None:
    if report.fit is None or not report.fit.first_miss:
        return None
    return (
        "If that error is harmless, say what matters with --task, --max-error, --metric or "
        "--ignore-output. --min-share makes this result a failure."
    )


def _to_pass(report: Report, checks: Sequence[Check]) -> str | None:
    failed = [check for check in checks if check.is_failure]
    if any(check.status != "ran" for check in failed):
        return None
    if all(row.passed or row.unit == VALIDATION_UNIT for row in _sets(failed)):
        report.verdict += ". Only the validation data misses"
        return "Move samples like that one into --calib, so that the plan is fitted to them."
    return (
        "The report shows where the error starts. Allow more with --max-error, or leave out "
        "the options that force nodes or ends into low precision."
    )


def share_refusal(share: float | None, least: float | str | None, precision: str) -> str | None:
    if least is None or (share or 0) >= float(least):
        return None
    reached = f"{percent(share or 0)} of the FLOPs are in {precision.upper()}"
    return f"Too little was gained: {reached}, and --min-share asks for {percent(float(least))}"
