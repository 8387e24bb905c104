"""The parts of a run's report on DLA placement and on quantization."""

from castguard.base.formats.dla import Dla, Totals
from castguard.base.formats.quantization import Quantization
from castguard.base.text import error_text, percent
from castguard.report.view import Cell, Facts, Marked, Section, Table, section, styled


def dla_section(dla: Dla | None) -> list[Section]:
    if dla is None:
        return []
    plans = {"This plan": dla.totals, "Without the DLA policy": dla.without_policy}
    figures = {title: _figures(totals) for title, totals in plans.items() if totals is not None}
    totals = [[name, *(plan[name] for plan in figures.values())] for name in figures["This plan"]]
    nodes: list[list[Cell]] = [
        [
            node.node,
            node.op,
            Marked(node.device, "" if node.device == "DLA" else "warn"),
            "" if node.subgraph is None else str(node.subgraph),
            node.reason,
            node.evidence,
            node.source,
        ]
        for node in sorted(dla.nodes, key=lambda node: node.device == "DLA")
    ]
    loadables = [
        [str(index), part.first, part.last, f"{part.nodes:,}", percent(part.flops_share)]
        for index, part in enumerate(dla.subgraphs)
    ]
    transitions = [
        [
            each.tensor,
            f"{each.source} → {each.destination}",
            "" if each.bytes is None else f"{each.bytes:,}",
        ]
        for each in dla.transitions
    ]
    return section(
        "DLA placement (prediction)",
        "Predicted from the documented limits, not measured on a DLA. TensorRT may differ.",
        Facts(_dla_facts(dla), is_brief=True),
        Table(styled("text", "Predicted") | styled("number", *figures), totals, is_brief=True),
        Table(
            styled("name", "Node")
            | styled("label", "Op", "Device")
            | styled("number", "Loadable")
            | styled("text", "Reason", "Evidence", "Source"),
            nodes,
            "Nodes",
        ),
        Table(
            styled("number", "Loadable")
            | styled("name", "First node", "Last node")
            | styled("number", "Nodes", "FLOPs"),
            loadables,
            "Loadables",
        ),
        Table({"Tensor": "name", "Move": "label", "Bytes": "number"}, transitions, "Transitions"),
        Table(
            {"Node": "name", "Change": "text"},
            list(dla.policy_changes.items()),
            "What the DLA policy changed",
        ),
    )


def _dla_facts(dla: Dla) -> list[tuple[str, str]]:
    fallback = "with" if dla.gpu_fallback else "without"
    shapes = (f"{name}: {'×'.join(map(str, shape))}" for name, shape in dla.shapes.items())
    engine = ["none was built"] if dla.engine_differences is None else dla.engine_differences
    facts = [
        ("Target", f"{dla.target}, core {dla.core}, {fallback} GPU fallback"),
        ("Input shapes", ", ".join(shapes)),
        ("trtexec flags", " ".join(dla.trtexec_flags)),
        *(("Real engine", text) for text in engine or ["agrees with the prediction"]),
    ]
    return [(label, text) for label, text in facts if text]


def _figures(totals: Totals) -> dict[str, str]:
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


def quantization_section(done: Quantization | None) -> list[Section]:
    if done is None:
        return []
    agreements = (f"{name}: {percent(share)}" for name, share in done.top1_agreement.items())
    facts = [
        ("Format", f"{done.format.upper()}, by {done.quantizer}; {done.pairs:,} Q/DQ pairs"),
        ("Calibration", done.calibration),
        ("FLOPs quantized", percent(done.quantized_share)),
        ("Error with every layer", error_text(done.full_error)),
        (f"Top-1 agreement on {done.top1_data}", ", ".join(agreements)),
        ("Search trials", f"{done.trials:,}" if done.trials else ""),
    ]
    layers: list[list[Cell]] = [
        [
            layer.node,
            layer.op,
            "yes" if layer.quantized else Marked("no", "warn"),
            percent(layer.flops_share),
            layer.reason,
            layer.evidence,
        ]
        for layer in sorted(done.layers, key=lambda layer: layer.quantized)
    ]
    columns = (
        styled("name", "Layer")
        | styled("label", "Op", "Quantized")
        | styled("number", "FLOPs")
        | styled("text", "Reason", "Evidence")
    )
    return section(
        "Quantization",
        "",
        Facts([(label, text) for label, text in facts if text], is_brief=True),
        Table(columns, layers),
    )
