"""The Q/DQ pairs that a model arrives with."""

from collections.abc import Sequence

import onnx_graphsurgeon as gs

from castguard.graph import ops, walk
from castguard.graph.schemas import is_planned


def is_quantizer(node: gs.Node) -> bool:
    return walk.op_of(node) in ops.QUANTIZING


def tied_groups(nodes: Sequence[gs.Node]) -> list[list[gs.Node]]:
    """Return the sets of nodes that must share a type: a Q, its DQs, and what reads those.

    A Cast among them would hide the quantized layer from TensorRT.
    """

    def tied(node: gs.Node) -> list[gs.Node]:
        consumers = walk.consumers(node) if is_quantizer(node) else []
        return [*filter(is_quantizer, walk.producers(node)), *filter(is_planned, consumers)]

    groups: list[list[gs.Node]] = []
    seen: set[gs.Node] = set()
    for node in filter(is_quantizer, nodes):
        if node not in seen:
            groups.append(walk.reachable([node], tied))
            seen.update(groups[-1])
    return groups
