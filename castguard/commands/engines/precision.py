"""The precisions that a graph carries. A strongly typed engine has these and no others."""

import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.graph import ops, walk
from castguard.graph.products import fused_operands


def carried_precisions(graph: gs.Graph) -> list[str]:
    """The narrowest first. Only the heavy ops count, where there are any."""
    nodes = walk.all_nodes(graph)
    quantized = {
        "fp8" if "float8" in name else name.removeprefix("u")
        for node in nodes
        if node.op.endswith("DequantizeLinear")
        and (name := dtypes.name_of(node.inputs[0].dtype)) not in ("int32", "unknown")
    }
    working = [node for node in nodes if walk.op_of(node) in ops.HEAVY] or nodes
    floats = {tensor.dtype for node in working for tensor in (*fused_operands(node), *node.outputs)}
    low = sorted(map(dtypes.name_of, floats & dtypes.LOW_PRECISION))
    return [*sorted(quantized), *low] or ["fp32"]
