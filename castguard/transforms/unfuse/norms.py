"""Layer and RMS norms, with a fused residual or embedding."""

import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.transforms.unfuse.expansion import Expansion, Results

LAYER_NORM_OPSET = 17
_FUSED_EPSILON = 1e-12


def skip_layer_norm(e: Expansion) -> Results:
    total = _residual(e, bias=e.optional(4))
    return [_layer_norm(e, total, e.input(2), e.optional(3)), None, None, total]


def skip_rms_norm(e: Expansion) -> Results:
    total = _residual(e, bias=e.optional(3))
    normed = _over_rms(e, total, [-1], e.attribute("epsilon", _FUSED_EPSILON))
    return [e.op("Mul", normed, e.input(2)), None, None, total]


def _residual(e: Expansion, bias: gs.Tensor | None) -> gs.Tensor:
    # The bias comes first, so that it fuses into the MatMul that it was taken from.
    return e.op("Add", e.plus(e.input(0), bias), e.input(1))


def rms_norm(e: Expansion) -> Results:
    e.require(stash_type=1)
    axis = e.attribute("axis", -1)
    axes = list(range(axis, 0 if axis < 0 else len(e.shape(0))))
    normed = _over_rms(e, e.input(0), axes, e.attribute("epsilon", 1e-5))
    return [e.op("Mul", normed, e.input(1))]


def embed_layer_norm(e: Expansion) -> Results:
    ids, segments, mask = e.input(0), e.optional(1), e.optional(7)
    positions = e.optional(8) or e.count_to(e.length(ids, 1))
    total = e.op("Add", e.op("Gather", e.input(2), ids), e.op("Gather", e.input(3), positions))
    if segments is not None:
        total = e.op("Add", total, e.op("Gather", e.input(4), segments))
    lengths = None
    if e.attribute("mask_index_type", 1) and mask is not None:
        is_token = e.op("Equal", mask, e.constant(1, dtypes.INT32))
        lengths = e.op("ReduceSum", e.cast(is_token, dtypes.INT32), [1], keepdims=0)
    return [_layer_norm(e, total, e.input(5), e.optional(6)), lengths, total]


def _layer_norm(e: Expansion, x: gs.Tensor, scale: gs.Tensor, bias: gs.Tensor | None) -> gs.Tensor:
    epsilon = e.attribute("epsilon", _FUSED_EPSILON)
    if e.opset >= LAYER_NORM_OPSET:
        operands = filter(None, (x, scale, bias))
        return e.op("LayerNormalization", *operands, axis=-1, epsilon=epsilon)
    normed = _over_rms(e, x, [-1], epsilon, centres=True)
    return e.plus(e.op("Mul", normed, scale), bias)


def _over_rms(
    e: Expansion, x: gs.Tensor, axes: list[int], epsilon: float, centres: bool = False
) -> gs.Tensor:
    """Divide `x` by its root mean square. As in the kernels, FP16 and BF16 do this in FP32."""
    is_low_precision = e.dtype in dtypes.LOW_PRECISION
    wide = dtypes.FP32 if is_low_precision else e.dtype
    if is_low_precision:
        x = e.cast(x, wide)
    if centres:
        x = e.op("Sub", x, e.mean(x, axes))
    variance = e.mean(e.op("Pow", x, e.constant(2, wide)), axes)
    normed = e.op("Div", x, e.op("Sqrt", e.op("Add", variance, e.constant(epsilon, wide))))
    return e.cast(normed, e.dtype) if is_low_precision else normed
