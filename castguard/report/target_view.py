"""The parts of a run's report on its target: speed, DLA placement and quantization."""

from collections.abc import Mapping

from castguard.base.formats.report import Report
from castguard.base.formats.target import Dla, EngineFigures, Gain, Quantization, Speed, Totals
from castguard.base.text import counted, latency_text, number, percent, size_text
from castguard.report.shared_view import RESULTS, reason_lines, status
from castguard.report.view import Facts, Form, Table, View, ViewSection, warned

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


def add_engine(facts: Facts, speed: Speed) -> None:
    """Add the gain over FP16, the engine beside FP32's, and its first unfused attention."""
    facts.add("Over FP16", _gain_over_fp16(speed))
    ours, fp32 = speed.engine, speed.fp32_engine
    other = "FP32" if fp32.source == ours.source else f"FP32, {fp32.source}"
    parts = [f"{counted(ours.kernels, 'kernel')} ({other}: {fp32.kernels:,})"]
    if ours.attentions:
        parts.append(f"{ours.fused_attentions} of {counted(ours.attentions, 'attention')} fused")
    if ours.fp32_heavy_kernels:
        heavy = counted(ours.heavy_kernels, "heavy kernel")
        parts.append(f"{ours.fp32_heavy_kernels} of {heavy} in FP32")
    parts.append(f"{size_text(ours.moved_bytes)} moved ({other}: {size_text(fp32.moved_bytes)})")
    facts.add("Engine", f"{ours.source}: {', '.join(parts)}")
    if speed.unfused:
        first, more = speed.unfused[0], len(speed.unfused) - 1
        rest = f"; and {more} more in the report" if more else ""
        facts.add("", f"      not fused: {first.softmax!r}, since {first.why}{rest}")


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


def add_speed(view: View, speed: Speed) -> None:
    note = (
        "For one inference. An estimate is a roofline over the kernels, and no measurement. "
        "The tolerance is that of a speed-up: an estimated latency can be off by a factor of two."
    )
    section = view.section("Engine and speed", note)
    facts = section.facts(Form.BRIEF)
    shapes = (f"{name}: {'x'.join(map(str, dims))}" for name, dims in speed.shapes.items())
    facts.add("At the shapes", ", ".join(shapes))
    if ours := speed.estimated_latency_ms:
        fp32 = latency_text(speed.estimated_fp32_latency_ms)
        facts.add("Estimate", f"{latency_text(ours)} against {fp32} for {baseline_text(speed)}")
    choices = section.table(speed.choices, "The choice", Form.BRIEF)
    choices.column("Plan", "text", lambda choice: choice.name)
    choices.column("Verdict", "text", lambda choice: status(RESULTS[choice.passed]))
    choices.column("Estimated speed-up", "number", lambda each: gain_figure(each.estimated_gain))
    choices.column("Selected by", "name", lambda choice: choice.flag or "(this run)")
    choices.column("Evidence", "text", lambda choice: choice.detail)
    engines = {"This engine": _figures_of(speed.engine), "FP32": _figures_of(speed.fp32_engine)}
    _add_comparison(section, "Figure", engines).caption = "The engine"
    unfused = section.table(speed.unfused, "Attention that is not fused")
    unfused.column("Softmax", "name", lambda attention: attention.softmax)
    unfused.column("Why", "text", lambda attention: attention.why)


def _add_comparison(
    section: ViewSection, title: str, columns: Mapping[str, Mapping[str, str]]
) -> Table[str]:
    """Add a table with a row for each figure that one of the `columns` has a value for."""
    names = dict.fromkeys(name for each in columns.values() for name in each if each[name])
    table = section.table(list(names))
    table.column(title, "text", lambda name: name)
    for heading, figures in columns.items():
        table.column(heading, "number", figures.get)
    return table


def _figures_of(engine: EngineFigures) -> dict[str, str]:
    return {
        "Kernel list": engine.source,
        "Kernels": f"{engine.kernels:,}",
        "Attentions fused": f"{engine.fused_attentions} of {engine.attentions}",
        "Heavy kernels in FP32": f"{engine.fp32_heavy_kernels} of {engine.heavy_kernels}",
        "Bytes moved": size_text(engine.moved_bytes),
        "Weights": size_text(engine.weight_bytes),
        "Activation memory": size_text(engine.activation_bytes),
        "Engine file": size_text(engine.engine_bytes),
    }


def add_dla(view: View, dla: Dla) -> None:
    note = "Predicted from the documented limits, not measured on a DLA. TensorRT may differ."
    section = view.section("DLA placement (prediction)", note)
    shapes = ",".join(f"{name}:{'x'.join(map(str, dims))}" for name, dims in dla.shapes.items())
    fallback = "with" if dla.gpu_fallback else "without"
    setting = f"{dla.target}, core {dla.core}, {fallback} GPU fallback; {shapes}"
    section.facts(Form.ALL).add("DLA", setting)
    section.facts(Form.BRIEF).add("trtexec flags", " ".join(dla.trtexec_flags))
    plans = {"This plan": dla.totals, "Without the DLA policy": dla.without_policy}
    figures = {title: _dla_figures(totals) for title, totals in plans.items() if totals is not None}
    _add_comparison(section, "Predicted", figures).forms = Form.ALL
    facts, off = section.facts(Form.ALL), "On the GPU" if dla.gpu_fallback else "Cannot run"
    for device, label in (("GPU", off), ("unknown", "Unknown")):
        if rows := [row for row in dla.nodes if row.device == device]:
            facts.add(label, counted(len(rows), "node"), *reason_lines(rows, _MOST_CAUSES))
    if (differences := dla.engine_differences) is None:
        facts.add("Engine", "none was built on a DLA, so the placement is only a prediction")
    else:
        facts.add("Engine", f"{counted(len(differences), 'difference')} from the prediction")
        section.facts(Form.ALL).add("", *(f"      {text}" for text in differences))
    _add_placement_tables(section, dla)


def _add_placement_tables(section: ViewSection, dla: Dla) -> None:
    nodes = section.table(sorted(dla.nodes, key=lambda node: node.device == "DLA"), "Nodes")
    nodes.column("Node", "name", lambda node: node.node)
    nodes.column("Op", "label", lambda node: node.op)
    nodes.column("Device", "label", lambda node: warned(node.device, node.device != "DLA"))
    nodes.column("Loadable", "number", lambda node: number(node.subgraph))
    nodes.column("Reason", "text", lambda node: node.reason)
    nodes.column("Evidence", "text", lambda node: node.evidence)
    nodes.column("Source", "text", lambda node: node.source)

    parts = dla.subgraphs
    loadables = section.table(range(len(parts)), "Loadables")
    loadables.column("Loadable", "number", str)
    loadables.column("First node", "name", lambda index: parts[index].first)
    loadables.column("Last node", "name", lambda index: parts[index].last)
    loadables.column("Nodes", "number", lambda index: f"{parts[index].nodes:,}")
    loadables.column("FLOPs", "number", lambda index: percent(parts[index].flops_share))

    moves = section.table(dla.transitions, "Transitions")
    moves.column("Tensor", "name", lambda move: move.tensor)
    moves.column("Move", "label", lambda move: f"{move.source} → {move.destination}")
    moves.column("Bytes", "number", lambda move: "" if move.bytes is None else f"{move.bytes:,}")

    changes = section.table(list(dla.policy_changes), "What the DLA policy changed")
    changes.column("Node", "name", lambda name: name)
    changes.column("Change", "text", dla.policy_changes.get)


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


def add_quantization(view: View, done: Quantization) -> None:
    section = view.section("Quantization")
    facts = section.facts(Form.ALL)
    if done.format == "fp16":
        others = ", ".join(f"{each.format.upper()} {each.speedup:.2f}x" for each in done.formats)
        facts.add("Quantized", f"nothing: no format that passes is estimated faster ({others})")
    else:
        left = [layer for layer in done.layers if not layer.quantized]
        count = f"{len(done.layers) - len(left)} of {counted(len(done.layers), 'heavy layer')}"
        text = (
            f"{count} in {done.format.upper()}; {percent(done.quantized_share or 0)} of FLOPs; "
            f"{counted(done.pairs, 'Q/DQ pair')}; {done.quantizer}: {done.calibration}"
        )
        facts.add("Quantized", text, *reason_lines(left, _MOST_CAUSES))
        for name, share in done.top1_agreement.items():
            facts.add("Top-1", f"{name!r} agrees with FP32 on {percent(share)} of {done.top1_data}")
    section.facts(Form.BRIEF).add("Search trials", f"{done.trials:,}" if done.trials else None)
    table = section.table(sorted(done.layers, key=lambda layer: layer.quantized))
    table.column("Layer", "name", lambda layer: layer.node)
    table.column("Op", "label", lambda layer: layer.op)
    table.column("Quantized", "label", lambda layer: "yes" if layer.quantized else warned("no"))
    table.column("FLOPs", "number", lambda layer: percent(layer.flops_share))
    table.column("Reason", "text", lambda layer: layer.reason)
    table.column("Evidence", "text", lambda layer: layer.evidence)
