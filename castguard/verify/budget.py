"""The default error budget of a graph, which `run` and `check` both read from the graph itself."""

import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.options import DEFAULT_MAX_ERROR
from castguard.base.schemes import QUANTIZATION_SCHEMES
from castguard.graph import ops, walk
from castguard.graph.products import dequantized_from

COMPUTING_IN_INTEGERS = ("QLinear", "QGemm", "MatMulInteger", "ConvInteger", "MatMulNBits")


def quantized_layers(graph: gs.Graph) -> list[str]:
    """Return the scheme of each compute-heavy op that has a quantized factor."""
    by_type = {scheme.dtype: name for name, scheme in QUANTIZATION_SCHEMES.items()}
    schemes = []
    for node in walk.all_nodes(graph):
        if node.op.startswith(COMPUTING_IN_INTEGERS):
            schemes.append("int8")
        elif walk.op_of(node) in ops.HEAVY:
            factors = (dequantized_from(t, ops.CASTS | ops.REARRANGING) for t in node.inputs[:2])
            if stored := next(filter(None, factors), None):
                nearest = "fp8" if dtypes.is_float(stored.dtype) else "int8"
                schemes.append(by_type.get(str(stored.dtype), nearest))
    return schemes


def low_precision_of(graph: gs.Graph) -> str:
    """Return "bf16" if a graph computes in BF16, or has BF16 and no FP16, and else "fp16"."""
    types = {tensor.dtype for tensor in walk.all_tensors(graph)}
    computing = (node for node in walk.all_nodes(graph) if not ops.is_float_cast(node))
    computed = {tensor.dtype for node in computing for tensor in node.outputs}
    return "bf16" if dtypes.BF16 in (computed if dtypes.FP16 in types else types) else "fp16"


def default_max_error(graph: gs.Graph, precision: str, layers_in_reference: int) -> float:
    """Return the budget of `precision`, or a wider one if more layers are quantized than were."""
    if len(schemes := quantized_layers(graph)) > layers_in_reference:
        return max(QUANTIZATION_SCHEMES[name].max_error for name in schemes)
    return DEFAULT_MAX_ERROR[precision]
