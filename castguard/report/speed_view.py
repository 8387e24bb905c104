"""The part of a run's report on the engine and its speed."""

from collections.abc import Iterator

from castguard.base.formats.report import Report
from castguard.base.formats.speed import EngineFigures, Gain, Speed
from castguard.base.text import counted, latency_text, percent, size_text
from castguard.report import shared_view as shared
from castguard.report.view import Block, Facts, Form, Line, Row, Table, ViewSection

_VERDICTS = {True: "passed", False: "missed", None: "not run"}


def gain_range(gain: Gain) -> str:
    return " to ".join(dict.fromkeys(f"{end:.1f}x" for end in gain))


def gain_text(report: Report) -> str | None:
    """Return the measured latency if there is one, else the estimate."""
    if (speed := report.speed) is None:
        return None
    baseline = "FP32 with TF32" if speed.tf32 else "FP32 without TF32"
    if speed.latency_ms and speed.fp32_latency_ms:
        ours, fp32 = latency_text(speed.latency_ms), latency_text(speed.fp32_latency_ms)
        gain = speed.fp32_latency_ms / speed.latency_ms
        return f"measured {gain:.1f}x as fast as {baseline}: {ours} against {fp32}"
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
        heavy = counted(ours.heavy_kernels, "heavy kernel")
        parts.append(f"{ours.fp32_heavy_kernels} of {heavy} in FP32")
    if (share := percent(speed.compiled_share)) and share != percent(report.low_precision_share):
        parts.append(f"{share} of its FLOPs in low precision")
    parts.append(f"{size_text(ours.moved_bytes)} moved ({other}: {size_text(fp32.moved_bytes)})")
    yield "Engine", f"{ours.source}: {', '.join(parts)}"
    if speed.unfused:
        first, more = speed.unfused[0], len(speed.unfused) - 1
        rest = f"; and {more} more in the report" if more else ""
        yield "", f"      not fused: {first.softmax!r}, since {first.why}{rest}"


def speed_section(speed: Speed) -> ViewSection:
    shapes = ", ".join(f"{name}: {'x'.join(map(str, dims))}" for name, dims in speed.shapes.items())
    facts = [("Shapes", shapes)]
    if speed.quantization_gain:
        is_measured = speed.latency_ms and len(set(speed.quantization_gain)) == 1
        how = "measured" if is_measured else "estimated"
        facts.append(("Quantization", f"{gain_range(speed.quantization_gain)} over FP16, {how}"))
    choices: list[Row] = [
        [
            ("Plan", "text", each.name),
            ("Verdict", "text", shared.status(_VERDICTS[each.passed])),
            ("Estimated speed-up", "number", gain_range(each.estimated_gain)),
            ("Selected by", "name", each.flag or "(this run)"),
            ("Evidence", "text", each.detail),
        ]
        for each in speed.choices
    ]
    engines = {
        "This engine": _figures(speed.engine),
        "FP32": _figures(speed.fp32_engine),
    }
    unfused = [[each.softmax, each.why] for each in speed.unfused]
    blocks: list[Block] = [
        Facts(facts, Form.BRIEF),
        Table.of(choices, "The choice", Form.BRIEF),
        shared.comparison("Figure", engines, "The engine"),
        Table({"Softmax": "name", "Why": "text"}, unfused, "Attention that is not fused"),
    ]
    note = "For one inference. An estimate is a roofline over the kernels, and no measurement."
    return ViewSection("Engine and speed", blocks, note)


def _figures(engine: EngineFigures) -> dict[str, str]:
    sizes = {
        "Bytes moved": engine.moved_bytes,
        "Weights": engine.weight_bytes,
        "Activation memory": engine.activation_bytes,
        "Engine file": engine.engine_bytes,
    }
    return {
        "Kernel list": engine.source,
        "Kernels": f"{engine.kernels:,}",
        "Attentions fused": f"{engine.fused_attentions} of {engine.attentions}",
        "Heavy kernels in FP32": f"{engine.fp32_heavy_kernels} of {engine.heavy_kernels}",
        **{name: "" if size is None else size_text(size) for name, size in sizes.items()},
    }
