"""Families of ops that several analyses treat alike."""

import onnx_graphsurgeon as gs

from castguard import dtypes
from castguard.graph.walk import op_of


def _ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


CASTS = _ops("Cast CastLike")
# They read a shape, never a value, so the type of their input does not matter.
SHAPE_READERS = _ops("Shape Size")
# The output holds exactly the first input's elements.
REARRANGING = _ops("Identity Reshape Flatten Squeeze Unsqueeze Transpose DepthToSpace SpaceToDepth")
# Each element of the first output (of each output, for Split) is one of the first input's.
SELECTING = REARRANGING | _ops(
    "Gather GatherElements GatherND Slice Split Expand Tile Compress ReverseSequence"
    " MaxPool GlobalMaxPool TopK"
)
PRODUCTS = _ops("MatMul Gemm Conv ConvTranspose")
RECURRENT = _ops("LSTM GRU RNN")
# Where the FLOPs are.
HEAVY = (
    PRODUCTS
    | RECURRENT
    | _ops("Einsum Attention com.microsoft::FusedMatMul com.microsoft::FusedGemm")
    | _ops("com.microsoft::FusedConv com.microsoft::Attention")
)
SUMMING = _ops(
    "ReduceSum ReduceMean ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSum ReduceLogSumExp"
    " ReduceProd CumSum GlobalAveragePool"
)
RANDOM = _ops("RandomNormal RandomUniform RandomNormalLike RandomUniformLike Bernoulli Multinomial")
QUANTIZING = _ops("QuantizeLinear DequantizeLinear DynamicQuantizeLinear")
# By op: the inputs whose values decide a shape.
SHAPING = {
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Expand": (1,),
    "Tile": (1,),
    "Pad": (1,),
    "Slice": (1, 2),
    "Split": (1,),
    "Resize": (2, 3),
    "ConstantOfShape": (0,),
    "Loop": (0,),
}


def is_bilinear(node: gs.Node) -> bool:
    """Whether a heavy op is linear in each of its first two inputs."""
    return op_of(node) in PRODUCTS or (op_of(node) == "Einsum" and len(node.inputs) == 2)


def is_float_cast(node: gs.Node) -> bool:
    """Whether a node is a Cast among FP32, FP16 and BF16."""
    return op_of(node) in CASTS and {node.inputs[0].dtype, node.outputs[0].dtype} <= dtypes.PLANNED


def carried_inputs(node: gs.Node) -> list[int]:
    """The inputs whose elements the first output copies; none if the op computes new values."""
    op = op_of(node)
    if op in SELECTING:
        return [0]
    if op in ("Concat", "Min", "Max"):
        return list(range(len(node.inputs)))
    if op == "Where":
        return [1, 2]
    if op in ("ScatterND", "ScatterElements") and node.attrs.get("reduction", "none") == "none":
        return [0, 2]
    return []
