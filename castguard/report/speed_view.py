"""The part of a run's report on the engine and its speed."""

from collections.abc import Callable, Iterator

from castguard.base.formats.report import Report
from castguard.base.formats.speed import EngineFigures, Gain, Speed
from castguard.base.text import counted, latency_text, percent, size_text
from castguard.report import shared_view as shared
from castguard.report.view import (
    Cell,
    Facts,
    Figure,
    Form,
    Line,
    Table,
    ViewSection,
    section,
    styled,
)

_VERDICTS = {True: "passed", False: "missed", None: "not run"}


def gain_range(gain: Gain) -> str:
    return " to ".join(dict.fromkeys(f"{end:.1f}x" for end in gain))


def gain_text(report: Report) -> str | None:
    """Return the measured latency if there is one, else the estimate."""
    if (speed := report.speed) is None:
        return None
    baseline = "FP32 with TF32" if speed.tf32 else "FP32 without TF32"
    if speed.latency_ms and speed.fp32_latency_ms:
        latencies = (
            f"{latency_text(speed.latency_ms)} against {latency_text(speed.fp32_latency_ms)}"
        )
        gain = speed.fp32_latency_ms / speed.latency_ms
        return f"measured {gain:.1f}x as fast as {baseline}: {latencies}"
    where = f"on {speed.gpu}" if speed.gpu else "depending on the GPU (--gpu names one)"
    return f"an estimated {gain_range(speed.estimated_gain)} as fast as {baseline}, {where}"


def speed_lines(report: Report) -> Iterator[Line]:
    """Yield the speed-up, the engine's figures beside FP32's, and its first unfused attention."""
    if (speed := report.speed) is None:
        return
    yield "Speed", gain_text(report)
    ours, fp32 = speed.engine, speed.fp32_engine
    other = "FP32" if fp32.source == ours.source else f"FP32, {fp32.source}"
    parts = [f"{counted(ours.kernels, 'kernel')} ({other}: {fp32.kernels:,})"]
    if ours.attentions:
        parts.append(f"{ours.fused_attentions} of {counted(ours.attentions, 'attention')} fused")
    if ours.fp32_heavy_kernels:
        parts.append(
            f"{ours.fp32_heavy_kernels} of {counted(ours.heavy_kernels, 'heavy kernel')} in FP32"
        )
    if speed.compiled_share is not None and percent(speed.compiled_share) != percent(
        report.low_precision_share
    ):
        parts.append(f"{percent(speed.compiled_share)} of its FLOPs in low precision")
    parts.append(f"{size_text(ours.moved_bytes)} moved ({other}: {size_text(fp32.moved_bytes)})")
    yield "Engine", f"{ours.source}: {', '.join(parts)}"
    if speed.unfused:
        first, more = speed.unfused[0], len(speed.unfused) - 1
        rest = f"; and {more} more in the report" if more else ""
        yield "", f"      not fused: {first.softmax!r}, since {first.why}{rest}"


def speed_figures(report: Report) -> list[Figure]:
    """Return the estimated speed-up, unless a latency was measured."""
    if (speed := report.speed) is None or speed.latency_ms:
        return []
    note = f"over FP32, on {speed.gpu or 'common GPUs'}"
    return [Figure("Estimated speed-up", gain_range(speed.estimated_gain), note)]


def speed_section(speed: Speed) -> ViewSection:
    shapes = ", ".join(f"{name}: {'x'.join(map(str, dims))}" for name, dims in speed.shapes.items())
    facts = [("Shapes", shapes)]
    if speed.quantization_gain:
        is_measured = speed.latency_ms and len(set(speed.quantization_gain)) == 1
        how = "measured" if is_measured else "estimated"
        facts.append(("Quantization", f"{gain_range(speed.quantization_gain)} over FP16, {how}"))
    choices: list[list[Cell]] = [
        [
            each.name,
            shared.status(_VERDICTS[each.passed]),
            gain_range(each.estimated_gain),
            each.flag or "(this run)",
            each.detail,
        ]
        for each in speed.choices
    ]
    columns = styled("text", "Plan", "Verdict") | styled("number", "Estimated speed-up")
    return section(
        "Engine and speed",
        "For one inference. An estimate is a roofline over the kernels, and no measurement.",
        Facts(facts, Form.BRIEF),
        Table(
            columns | styled("name", "Selected by") | styled("text", "Evidence"),
            choices,
            "The choice",
            Form.BRIEF,
        ),
        Table(
            styled("text", "Figure") | styled("number", "This engine", "FP32"),
            _rows(speed),
            "The engine",
        ),
        Table(
            styled("name", "Softmax") | styled("text", "Why"),
            [[each.softmax, each.why] for each in speed.unfused],
            "Attention that is not fused",
        ),
    )


def _rows(speed: Speed) -> list[list[str]]:
    def size(count: int | None) -> str:
        return "" if count is None else size_text(count)

    cells: dict[str, Callable[[EngineFigures], str]] = {
        "Kernel list": lambda each: each.source,
        "Kernels": lambda each: f"{each.kernels:,}",
        "Attentions fused": lambda each: f"{each.fused_attentions} of {each.attentions}",
        "Heavy kernels in FP32": lambda each: f"{each.fp32_heavy_kernels} of {each.heavy_kernels}",
        "Bytes moved": lambda each: size(each.moved_bytes),
        "Weights": lambda each: size(each.weight_bytes),
        "Activation memory": lambda each: size(each.activation_bytes),
        "Engine file": lambda each: size(each.engine_bytes),
    }
    rows = [[name, cell(speed.engine), cell(speed.fp32_engine)] for name, cell in cells.items()]
    return [row for row in rows if any(row[1:])]
