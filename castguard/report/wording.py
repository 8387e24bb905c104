"""Phrases that the terminal summary and the HTML page share."""

from collections import defaultdict
from collections.abc import Sequence

from castguard.base.formats.plan import Decision
from castguard.base.formats.report import Check, Cost, Report, Stage
from castguard.base.text import counted, error_text, latency_text, percent, size_text

QUANTIZED_REASONS = ("already quantized", "scale beyond fp16")
_PLAIN_REASONS = {
    "breaks on unseen inputs": "a louder, quieter or longer input would go wrong here",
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
CLIP_CAUTION = (
    "A Clip guards against inputs that calibration did not see. "
    "It turns a loud Inf or a wrap into a quiet wrong value"
)


def change_text(stage: Stage) -> str:
    counts = stage.changes.model_dump()
    parts = [f"{count} {kind}" for kind, count in counts.items() if count]
    return ", ".join(parts) or ("changed" if stage.changed else "")


def result_text(check: Check) -> str:
    if check.status != "ran":
        return check.status
    return "passed" if check.passed else "missed"


def pessimistic_text(check: Check) -> str:
    error = error_text(check.pessimistic_error)
    return f"{error} if kernels also accumulate in FP16 (simulated; not part of the verdict)"


def wide_sums_text(count: int) -> str:
    return (
        f"{counted(count, 'node')} with an FP32 accumulator, counted as FP16. "
        "TensorRT can fuse such a node with its Casts; ONNX Runtime computes it in FP32."
    )


def cost_text(cost: Cost, fp32: Cost) -> str:
    parts = []
    if cost.latency_ms is not None and fp32.latency_ms is not None:
        parts.append(
            f"{latency_text(cost.latency_ms)} against {latency_text(fp32.latency_ms)} in FP32"
        )
    if cost.engine_bytes is not None and fp32.engine_bytes is not None:
        parts.append(
            f"engine {size_text(cost.engine_bytes)} against {size_text(fp32.engine_bytes)}"
        )
    return "; ".join(parts)


def share_text(report: Report) -> str:
    if report.low_precision_share is None:
        return "no MatMul, Gemm or Conv ran"
    quantized = report.options.get("quantize")
    types = " or ".join(kind.upper() for kind in (report.precision, quantized) if kind)
    return f"{percent(report.low_precision_share)} of FLOPs in {types}"


def clip_text(report: Report) -> str:
    stubs = {guard.stub for guard in report.guards}
    if report.flag_output:
        return f"{CLIP_CAUTION}; the output {report.flag_output!r} counts such values."
    if "assert" in stubs:
        return "With an assertion, ONNX Runtime stops at a value outside these; TensorRT does not."
    return f"{CLIP_CAUTION}; --overflow flag counts such values."


def kept_in_fp32(report: Report) -> dict[str, list[tuple[str, Decision]]]:
    """The FP32 nodes by reason, the commonest reason first."""
    if report.plan is None:
        return {}
    groups = defaultdict(list)
    for name, decision in report.plan.nodes.items():
        if decision.type == "fp32":
            groups[decision.reason].append((name, decision))
    return dict(sorted(groups.items(), key=lambda group: -len(group[1])))


def kept_text(report: Report) -> str:
    kept = sum(map(len, kept_in_fp32(report).values()))
    return f"{kept:,} of {counted(len(report.plan.nodes) if report.plan else 0, 'float node')}"


def plain_reason(reason: str) -> str:
    """A plan's short reason, explained for someone who has not read the manual."""
    return f"{reason}: {_PLAIN_REASONS[reason]}" if reason in _PLAIN_REASONS else reason


def task_lines(checks: Sequence[Check]) -> list[str]:
    """Each task's figure on each set of data, from the last backend that ran."""
    ran = [check for check in checks if check.sets][-1:]
    return [
        f"{figure}, on {counted(row.samples, row.unit)}"
        for check in ran
        for row in check.sets
        for figure in row.figures
    ]
