"""The Q/DQ pairs that a model arrives with, and which of them may take low-precision scales."""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from castguard.analysis.limits import KeepFp32
from castguard.base import dtypes
from castguard.base.dtypes import DType
from castguard.graph import ops, walk
from castguard.graph.slots import is_planned
from castguard.graph.weights import weight_of

_INTACT = "already quantized"


def is_quantizer(node: gs.Node) -> bool:
    return walk.op_of(node) in ops.QUANTIZING


def tied_groups(nodes: Sequence[gs.Node]) -> list[list[gs.Node]]:
    """Sets of nodes that must share a type: a Q, its DQs, and what reads those.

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


def protect_pairs(nodes: Sequence[gs.Node], low: DType, may_round: bool) -> Iterator[KeepFp32]:
    """Keep a group in FP32, with the nodes that feed it, unless `low` holds its scales.

    A rounded scale moves the grid that the author calibrated or trained for. So the scales must be
    exact, unless `may_round`.
    """
    for group in tied_groups(nodes):
        quantizers = list(filter(is_quantizer, group))
        faults = [fault for node in quantizers if (fault := _scale_fault(node, low, may_round))]
        if faults:
            fault = min(faults, key=lambda fault: fault[0] == _INTACT)
            feeders = [producer for node in quantizers for producer in walk.producers(node)]
            yield from (KeepFp32(node, *fault) for node in (*group, *feeders))


def _scale_fault(node: gs.Node, low: DType, may_round: bool) -> tuple[str, str] | None:
    scale, kind = walk.operand(node, 1), dtypes.name_of(low)
    if not isinstance(scale, gs.Constant):
        return _INTACT, f"the scale of {node.name!r} is computed"
    exact = weight_of(scale).read().astype(np.float64).reshape(-1)
    shift = np.abs(dtypes.convert(exact, low).astype(np.float64) - exact)
    if (lost := exact[shift > dtypes.epsilon(low) * np.abs(exact)]).size:
        return (
            f"scale beyond {kind}",
            f"{node.name!r} has a scale of {lost[0]:.3g}, which {kind} cannot hold",
        )
    if shift.any() and not may_round:
        return _INTACT, f"{kind} would round the scale of {node.name!r}"
    return None
