"""Sum up an engine's kernels."""

from dataclasses import dataclass

import onnx_graphsurgeon as gs

from castguard.analysis.cost.compiled import compiled_work
from castguard.analysis.cost.fusion import predicted_work
from castguard.analysis.cost.layout import EngineLayout
from castguard.analysis.cost.work import Sizes, Work, engine_weight_bytes
from castguard.base.formats.speed import EngineFigures
from castguard.graph import walk
from castguard.graph.products import Attention, find_attentions


@dataclass(frozen=True)
class Engine:
    kernels: list[Work]
    unfused: list[Attention]
    figures: EngineFigures


def engine_of(
    graph: gs.Graph, sizes: Sizes, layout: EngineLayout | None = None, size: int | None = None
) -> Engine:
    """Return the kernels and their totals, from the compiler's `layout` or else predicted."""
    kernels = compiled_work(graph, layout, sizes) if layout else predicted_work(graph, sizes)
    kernel_of = {node: index for index, each in enumerate(kernels) for node in each.heavy}
    attentions = find_attentions(walk.all_nodes(graph))
    unfused = [
        each
        for each in attentions
        if kernel_of.get(each.scores, -1) != kernel_of.get(each.weighted_sum)
    ]
    figures = EngineFigures(
        source="compiled" if layout else "predicted",
        kernels=len(kernels),
        attentions=len(attentions),
        fused_attentions=len(attentions) - len(unfused),
        heavy_kernels=sum(bool(each.heavy) for each in kernels),
        fp32_heavy_kernels=sum(each.type == "fp32" for each in kernels),
        moved_bytes=round(sum(each.moved for each in kernels)),
        weight_bytes=(layout and layout.weight_bytes) or engine_weight_bytes(graph),
        activation_bytes=layout.activation_bytes if layout else None,
        engine_bytes=size,
    )
    return Engine(kernels, unfused, figures)
