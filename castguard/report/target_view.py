"""The parts of a run's report on its target: speed, DLA placement and quantization."""

from collections.abc import Iterator

from castguard.base.formats.report import Report
from castguard.base.formats.target import Dla, EngineFigures, Gain, Quantization, Speed, Totals
from castguard.base.text import counted, latency_text, number, percent, size_text
from castguard.report import shared_view as shared
from castguard.report.view import Block, Facts, Form, Line, Marked, Row, Table, ViewSection

_VERDICTS = {True: "passed", False: "missed", None: "not run"}
_MOST_CAUSES = 6


def gain_figure(gain: Gain) -> str:
    """Return a speed-up and its tolerance, as in "2.3x (±25%)"."""
    least, most = gain
    tolerance = f" (±{(most - least) / (most + least):.0%})" if most > least else ""
    return f"{(least + most) / 2:.1f}x{tolerance}"


def gain_text(report: Report) -> str | None:
    """Return the measured latency if there is one, else the estimate."""
    if (speed := report.speed) is None:
        return None
    if speed.latency_ms and speed.fp32_latency_ms:
        ours, fp32 = latency_text(speed.latency_ms), latency_text(speed.fp32_latency_ms)
        gain = speed.fp32_latency_ms / speed.latency_ms
        fp32_kind = "FP32 with TF32" if speed.tf32 else "FP32 without TF32"
        text = f"measured {gain:.1f}x as fast as {fp32_kind}: {ours} against {fp32}"
        is_flattering = speed.baseline_tf32 and not speed.tf32
        return f"{text} (--tf32 compares with TensorRT's default)" if is_flattering else text
    text = f"an estimated {gain_figure(speed.estimated_gain)} as fast as {baseline_text(speed)}"
    if speed.quantization_gain:
        return f"{text}, and {gain_figure(speed.quantization_gain)} as fast as FP16"
    return text if report.options.get("gpu") else f"{text} (--gpu names another)"


def baseline_text(speed: Speed) -> str:
    """Return what the estimates are against, as in "FP32 with TF32, on L4"."""
    return f"{'FP32 with TF32' if speed.baseline_tf32 else 'FP32'}, on {speed.gpu}"


def engine_lines(speed: Speed | None) -> Iterator[Line]:
    """Yield the gain over FP16, the engine beside FP32's, and its first unfused attention."""
    if speed is None:
        return
    yield "Over FP16", _gain_over_fp16(speed)
    ours, fp32 = speed.engine, speed.fp32_engine
    other = "FP32" if fp32.source == ours.source else f"FP32, {fp32.source}"
    parts = [f"{counted(ours.kernels, 'kernel')} ({other}: {fp32.kernels:,})"]
    if ours.attentions:
        parts.append(f"{ours.fused_attentions} of {counted(ours.attentions, 'attention')} fused")
    if ours.fp32_heavy_kernels:
        heavy = counted(ours.heavy_kernels, "heavy kernel")
        parts.append(f"{ours.fp32_heavy_kernels} of {heavy} in FP32")
    parts.append(f"{size_text(ours.moved_bytes)} moved ({other}: {size_text(fp32.moved_bytes)})")
    yield "Engine", f"{ours.source}: {', '.join(parts)}"
    if speed.unfused:
        first, more = speed.unfused[0], len(speed.unfused) - 1
        rest = f"; and {more} more in the report" if more else ""
        yield "", f"      not fused: {first.softmax!r}, since {first.why}{rest}"


def _gain_over_fp16(speed: Speed) -> str | None:
    """Return a quantized engine's gain, and whose kernels that rests on."""
    if not (gain := speed.quantization_gain):
        return None
    # Only older reports have a measured gain. An estimate of equal times has equal ends too.
    if speed.latency_ms and gain[0] == gain[1] != 1:
        return f"measured {gain_figure(gain)}"
    rtx, text = speed.rtx_quantization_gain, f"an estimated {gain_figure(gain)}"
    if speed.engine.source == "compiled" and not rtx:
        return f"{text}, from the kernels that were compiled"
    text += " if Q/DQ fuse as TensorRT documents"
    return f"{text}; {gain_figure(rtx)} from TensorRT-RTX's own kernels" if rtx else text


def speed_section(speed: Speed) -> ViewSection:
    shapes = ", ".join(f"{name}: {'x'.join(map(str, dims))}" for name, dims in speed.shapes.items())
    facts = [("At the shapes", shapes)]
    if speed.estimated_latency_ms:
        ours, fp32 = map(
            latency_text, (speed.estimated_latency_ms, speed.estimated_fp32_latency_ms)
        )
        facts.append(("Estimate", f"{ours} against {fp32} for {baseline_text(speed)}"))
    choices: list[Row] = [
        [
            ("Plan", "text", each.name),
            ("Verdict", "text", shared.status(_VERDICTS[each.passed])),
            ("Estimated speed-up", "number", gain_figure(each.estimated_gain)),
            ("Selected by", "name", each.flag or "(this run)"),
            ("Evidence", "text", each.detail),
        ]
        for each in speed.choices
    ]
    engines = {
        "This engine": _figures_of(speed.engine),
        "FP32": _figures_of(speed.fp32_engine),
    }
    unfused = [[each.softmax, each.why] for each in speed.unfused]
    blocks: list[Block] = [
        Facts(facts, Form.BRIEF),
        Table.of(choices, "The choice", Form.BRIEF),
        shared.comparison("Figure", engines, "The engine"),
        Table({"Softmax": "name", "Why": "text"}, unfused, "Attention that is not fused"),
    ]
    note = (
        "For one inference. An estimate is a roofline over the kernels, and no measurement. "
        "The tolerance is that of a speed-up: an estimated latency can be off by a factor of two."
    )
    return ViewSection("Engine and speed", blocks, note)


def _figures_of(engine: EngineFigures) -> dict[str, str]:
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


def dla_section(dla: Dla) -> ViewSection:
    shapes = ",".join(f"{name}:{'x'.join(map(str, dims))}" for name, dims in dla.shapes.items())
    fallback = "with" if dla.gpu_fallback else "without"
    setting = f"{dla.target}, core {dla.core}, {fallback} GPU fallback; {shapes}"
    differences = [("", f"      {text}") for text in dla.engine_differences or ()]
    blocks: list[Block] = [
        Facts([("DLA", setting)], Form.ALL),
        Facts([("trtexec flags", " ".join(dla.trtexec_flags))], Form.BRIEF),
        _totals_table(dla),
        Facts(list(_placement_lines(dla)), Form.ALL),
        Facts(differences, Form.ALL),
        *_placement_tables(dla),
    ]
    note = "Predicted from the documented limits, not measured on a DLA. TensorRT may differ."
    return ViewSection("DLA placement (prediction)", blocks, note)


def _placement_tables(dla: Dla) -> Iterator[Table]:
    nodes: list[Row] = [
        [
            ("Node", "name", node.node),
            ("Op", "label", node.op),
            ("Device", "label", Marked(node.device, "" if node.device == "DLA" else "warn")),
            ("Loadable", "number", number(node.subgraph)),
            ("Reason", "text", node.reason),
            ("Evidence", "text", node.evidence),
            ("Source", "text", node.source),
        ]
        for node in sorted(dla.nodes, key=lambda node: node.device == "DLA")
    ]
    yield Table.of(nodes, "Nodes")
    loadables: list[Row] = [
        [
            ("Loadable", "number", str(index)),
            ("First node", "name", part.first),
            ("Last node", "name", part.last),
            ("Nodes", "number", f"{part.nodes:,}"),
            ("FLOPs", "number", percent(part.flops_share)),
        ]
        for index, part in enumerate(dla.subgraphs)
    ]
    yield Table.of(loadables, "Loadables")
    transitions: list[Row] = [
        [
            ("Tensor", "name", each.tensor),
            ("Move", "label", f"{each.source} → {each.destination}"),
            ("Bytes", "number", "" if each.bytes is None else f"{each.bytes:,}"),
        ]
        for each in dla.transitions
    ]
    yield Table.of(transitions, "Transitions")
    changes = list(dla.policy_changes.items())
    yield Table({"Node": "name", "Change": "text"}, changes, "What the DLA policy changed")


def _placement_lines(dla: Dla) -> Iterator[Line]:
    off = "On the GPU" if dla.gpu_fallback else "Cannot run"
    for device, label in (("GPU", off), ("unknown", "Unknown")):
        if rows := [row for row in dla.nodes if row.device == device]:
            yield label, counted(len(rows), "node")
            yield from shared.reason_lines(rows, _MOST_CAUSES)
    if dla.engine_differences is None:
        yield "Engine", "none was built on a DLA, so the placement is only a prediction"
    else:
        yield "Engine", f"{counted(len(dla.engine_differences), 'difference')} from the prediction"


def totals_text(totals: Totals) -> str:
    parts = [
        f"{counted(totals.dla_nodes, 'node')} on the DLA, {totals.gpu_nodes:,} off it, "
        f"{totals.unknown_nodes:,} unknown",
        f"{counted(totals.loadables, 'loadable')}, {counted(totals.transitions, 'transition')}",
    ]
    if totals.dla_share is not None:
        unknown = f", {percent(totals.unknown_share)} unknown" if totals.unknown_share else ""
        parts.append(f"{percent(totals.dla_share)} of FLOPs on the DLA{unknown}")
    return "; ".join(parts)


def _totals_table(dla: Dla) -> Table:
    plans = {"This plan": dla.totals, "Without the DLA policy": dla.without_policy}
    figures = {title: _dla_figures(totals) for title, totals in plans.items() if totals is not None}
    return shared.comparison("Predicted", figures, forms=Form.ALL)


def _dla_figures(totals: Totals) -> dict[str, str]:
    return {
        "FLOPs on the DLA": percent(totals.dla_share),
        "FLOPs of unknown place": percent(totals.unknown_share),
        "Nodes on the DLA": f"{totals.dla_nodes:,}",
        "Nodes off the DLA": f"{totals.gpu_nodes:,}",
        "Nodes of unknown place": f"{totals.unknown_nodes:,}",
        "Nodes in FP32": f"{totals.fp32_nodes:,}",
        "Clips": f"{totals.clips:,}",
        "Loadables": f"{totals.loadables:,}",
        "Transitions": f"{totals.transitions:,}",
    }


def quantization_section(done: Quantization) -> ViewSection:
    layers: list[Row] = [
        [
            ("Layer", "name", layer.node),
            ("Op", "label", layer.op),
            ("Quantized", "label", "yes" if layer.quantized else Marked("no", "warn")),
            ("FLOPs", "number", percent(layer.flops_share)),
            ("Reason", "text", layer.reason),
            ("Evidence", "text", layer.evidence),
        ]
        for layer in sorted(done.layers, key=lambda layer: layer.quantized)
    ]
    summary = Facts(list(_quantization_lines(done)), Form.ALL)
    trials = Facts([("Search trials", f"{done.trials:,}" if done.trials else None)], Form.BRIEF)
    return ViewSection("Quantization", [summary, trials, Table.of(layers)])


def _quantization_lines(done: Quantization) -> Iterator[Line]:
    if done.format == "fp16":
        others = (f"{x.format.upper()} {x.speedup:.2f}x" for x in done.formats)
        yield (
            "Quantized",
            f"nothing: no format that passes is estimated faster ({', '.join(others)})",
        )
        return
    left = [layer for layer in done.layers if not layer.quantized]
    parts = [
        f"{len(done.layers) - len(left)} of {counted(len(done.layers), 'heavy layer')} "
        f"in {done.format.upper()}",
        f"{percent(done.quantized_share or 0)} of FLOPs",
        counted(done.pairs, "Q/DQ pair"),
        f"{done.quantizer}: {done.calibration}",
    ]
    yield "Quantized", "; ".join(parts)
    yield from shared.reason_lines(left, _MOST_CAUSES)
    for name, share in done.top1_agreement.items():
        yield "Top-1", f"{name!r} agrees with FP32 on {percent(share)} of {done.top1_data}"
