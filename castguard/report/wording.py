"""Phrases that both the reports and the commands use."""

from collections.abc import Sequence

from castguard.base.formats.report import Check, Report
from castguard.base.text import counted, percent

QUANTIZED_REASONS = ("already quantized", "scale beyond fp16")
_PLAIN_REASONS = {
    "breaks on unseen inputs": "a larger, smaller or longer input would go wrong here",
    "before an FP32 output": "they are cheap, and only an FP32 output follows",
    "not supported": "the op has no low-precision form here",
    "author's FP32 island": "the model's author Cast these to FP32 on purpose",
    "already quantized": "rounding would move the scales of their Q/DQ pairs",
    "too large": "their values could overflow",
    "too small": "their values would round to zero",
    "range unknown": "no sample reached them",
    "builds a mask": "they build an attention mask from a huge constant",
    "decides a length or shape": "rounding could change a length or shape",
    "feeds a rounding or index": "rounding could change an index or a whole number",
    "computes coordinates": "they compute positions that need every bit",
    "computes an angle": "they compute large angles, which need every bit",
    "counts in floats": "they work on lengths or positions, which can grow past exact values",
    "compares raw inputs": "they test inputs for exact values",
    "epsilon guard": "a tiny constant that prevents a division by zero would vanish",
    "exponential": "an exponential could overflow or vanish",
    "long reduction": "they add up very many values",
    "needed for the budget": "in low precision they add too much error",
    "saves Casts": "they are cheap, and lie between FP32 nodes",
    "saves DLA transitions": "on the DLA they would cost more than they save",
}


def result_text(check: Check) -> str:
    if check.status != "ran":
        return check.status
    return "passed" if check.passed else "missed"


def share_text(report: Report) -> str:
    if report.low_precision_share is None:
        return "no MatMul, Gemm or Conv ran"
    quantized = report.options.get("quantize")
    types = " or ".join(kind.upper() for kind in (report.precision, quantized) if kind)
    return f"{percent(report.low_precision_share)} of FLOPs in {types}"


def plain_reason(reason: str) -> str:
    """Return a plan's short reason, followed by its explanation."""
    return f"{reason}: {_PLAIN_REASONS[reason]}" if reason in _PLAIN_REASONS else reason


def task_lines(checks: Sequence[Check]) -> list[str]:
    """Return each task's result on each set of data, from the last backend that ran."""
    sets = next((check.sets for check in reversed(checks) if check.sets), [])
    return [f"{text}, on {counted(row.samples, row.unit)}" for row in sets for text in row.figures]
