"""The low-precision kernels that ONNX Runtime's CUDA provider has, from its registry in 1.30.

An op without an FP16 kernel moves to the CPU, and one without a BF16 kernel stops the model from
loading. What the WebGPU provider lacks is found by running it.
"""

from collections.abc import Iterable, Iterator

import onnx_graphsurgeon as gs

from castguard.graph import walk
from castguard.options import Options
from castguard.precision.protection import Protection

# They have FP32 kernels only, below this opset.
_NO_FP16 = {"CumSum": 14, "RoiAlign": 16, "IsInf": 20, "EyeLike": 99, "GridSample": 99, "Range": 99}
_ONNX_BF16 = (
    "Abs Add Attention AveragePool Compress Concat Conv Cos DeformConv Div Dropout Erf Exp Expand"
    " Flatten Gather GatherElements GatherND Gelu Gemm HardSigmoid HardSwish Identity IsInf IsNaN"
    " LayerNormalization LpNormalization MatMul Max Min Mod Mul Neg Pow ReduceMean ReduceSum Relu"
    " Reshape ReverseSequence RMSNormalization RoiAlign RotaryEmbedding ScatterElements ScatterND"
    " Sigmoid Sign Sin Slice Softmax Softplus Softsign Split Sqrt Squeeze Sub Sum Tanh"
    " TensorScatter Tile Transpose Trilu Unsqueeze Where"
)
_MICROSOFT_BF16 = (
    "Attention BiasGelu FastGelu FusedMatMul Gelu GroupQueryAttention MatMulNBits"
    " MultiHeadAttention QuickGelu RotaryEmbedding SkipLayerNormalization"
    " SkipSimplifiedLayerNormalization"
)
_BF16 = {*_ONNX_BF16.split(), *(f"com.microsoft::{op}" for op in _MICROSOFT_BF16.split())}


def missing_kernels(nodes: Iterable[gs.Node], opset: int, options: Options) -> Iterator[Protection]:
    is_for_cuda = "ort-cuda" in options.backends or (
        options.target == "onnxruntime" and "ort-webgpu" not in options.backends
    )
    for node in nodes if is_for_cuda else ():
        op = walk.op_of(node)
        if op not in _BF16 if options.precision == "bf16" else opset < _NO_FP16.get(op, 0):
            evidence = f"ONNX Runtime's CUDA provider has no {options.precision.upper()} {op}"
            yield Protection(node, "not supported", evidence)
