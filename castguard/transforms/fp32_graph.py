"""The all-FP32 form of a graph, on which plans are made and from which they are lowered."""

from collections.abc import Collection
from dataclasses import dataclass

import onnx_graphsurgeon as gs

from castguard.analysis.islands import find_islands
from castguard.base.dtypes import FP32, DType
from castguard.graph import ops, retype, walk
from castguard.graph.edit import Editor, retarget_cast


@dataclass(frozen=True)
class Fp32Graph:
    graph: gs.Graph
    # The types that the inputs and outputs had.
    interface: dict[str, DType]
    # The author's Casts to low precision. Each stands in the graph as an Identity of its name,
    # which a plan lowers like any node.
    narrowing_casts: frozenset[str]
    # The nodes of the author's FP32 islands, each with the Cast that opens its island.
    islands: dict[str, str]


def strip_precision(graph: gs.Graph, widened_casts: Collection[str]) -> Fp32Graph:
    """Convert `graph`, which must have no guards, to all FP32. Widened Casts open no island."""
    interface, islands = retype.interface_types(graph), find_islands(graph, widened_casts)
    between_floats = list(filter(ops.is_float_cast, walk.all_nodes(graph)))
    narrowing = frozenset(
        node.name
        for node in between_floats
        if node.inputs[0].dtype == FP32 and node.outputs[0].dtype != FP32
    )
    for node in walk.all_nodes(graph):
        if walk.op_of(node) == "CastLike" and (target := node.outputs[0].dtype) is not None:
            retarget_cast(node, target)
    retype.widen_floats(graph)
    editor = Editor(graph)
    for node in between_floats:
        if node.name in narrowing:
            node.op, node.attrs = "Identity", {}
        else:
            editor.bypass(node)
    editor.finish()
    return Fp32Graph(graph, interface, narrowing, islands)
