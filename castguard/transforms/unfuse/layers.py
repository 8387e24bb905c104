"""Activations, products and norms, including those of diffusion models, with channels last."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.transforms.unfuse.expansion import Expansion, Inexact, Results

_CONV_ATTRIBUTES = ("auto_pad", "dilations", "group", "kernel_shape", "pads", "strides")
_GELU_OPSET = 20
# The attributes of each activation, in the order in which a fused node gives them.
_ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
}
LAYER_NORM_OPSET = 17
_FUSED_EPSILON = 1e-12
_CHANNELS_FIRST, _CHANNELS_LAST = [0, 3, 1, 2], [0, 2, 3, 1]


def gelu(e: Expansion) -> Results:
    return [_erf_gelu(e, e.plus(e.input(0), e.optional(1)))]


def fast_gelu(e: Expansion) -> Results:
    return [_tanh_gelu(e, e.plus(e.input(0), e.optional(1)))]


def gemm_fast_gelu(e: Expansion) -> Results:
    return [_tanh_gelu(e, e.plus(e.op("MatMul", e.input(0), e.input(1)), e.optional(2)))]


def _erf_gelu(e: Expansion, x: gs.Tensor) -> gs.Tensor:
    if e.opset >= _GELU_OPSET:
        return e.op("Gelu", x)
    return _gated(e, x, e.op("Erf", e.op("Div", x, math.sqrt(2))))


def _tanh_gelu(e: Expansion, x: gs.Tensor) -> gs.Tensor:
    if e.opset >= _GELU_OPSET:
        return e.op("Gelu", x, approximate="tanh")
    cubic = e.op("Add", x, e.op("Mul", e.op("Pow", x, 3.0), 0.044715))
    return _gated(e, x, e.op("Tanh", e.op("Mul", cubic, math.sqrt(2 / math.pi))))


def _gated(e: Expansion, x: gs.Tensor, gate: gs.Tensor) -> gs.Tensor:
    return e.op("Mul", e.op("Mul", x, e.op("Add", gate, 1.0)), 0.5)


def quick_gelu(e: Expansion) -> Results:
    x = e.input(0)
    return [e.op("Mul", x, e.op("Sigmoid", e.times(x, e.attribute("alpha", 1.702))))]


def fused_conv(e: Expansion) -> Results:
    operands = filter(None, (e.input(0), e.input(1), e.optional(2)))
    y = e.plus(e.op("Conv", *operands, **e.attributes(*_CONV_ATTRIBUTES)), e.optional(3))
    return [_activated(e, y, e.attribute("activation_params", []))]


def fused_gemm(e: Expansion) -> Results:
    operands = filter(None, (e.input(0), e.input(1), e.optional(2)))
    y = e.op("Gemm", *operands, **e.attributes("alpha", "beta", "transA", "transB"))
    given = e.attributes("activation_alpha", "activation_beta")
    return [_activated(e, y, list(given.values()))]


def _activated(e: Expansion, x: gs.Tensor, parameters: Sequence[float]) -> gs.Tensor:
    if not (op := e.attribute("activation", "")):
        return x
    if op == "Clip" and len(parameters) == 2:
        return e.op("Clip", x, *map(float, parameters))
    if op not in _ACTIVATIONS or len(parameters) != len(_ACTIVATIONS[op]):
        raise Inexact(f"its activation {op} with {len(parameters)} parameters has no rewrite")
    if op == "HardSwish":
        # That op came with opset 14.
        return e.op("Mul", x, e.op("HardSigmoid", x, alpha=1 / 6, beta=0.5))
    return e.op(op, x, **dict(zip(_ACTIVATIONS[op], parameters, strict=True)))


def fused_matmul(e: Expansion) -> Results:
    product = e.op("MatMul", _transposed(e, 0, "A"), _transposed(e, 1, "B"))
    return [e.times(product, e.attribute("alpha", 1.0))]


def _transposed(e: Expansion, index: int, letter: str) -> gs.Tensor:
    swaps, rolls = e.attribute(f"trans{letter}", 0), e.attribute(f"transBatch{letter}", 0)
    if not (swaps or rolls) or len(e.shape(index)) < 2:
        return e.input(index)
    axes = list(range(len(e.shape(index))))
    if rolls:
        axes = [*axes[1:-1], 0, axes[-1]]
    if swaps:
        axes[-2:] = axes[-1], axes[-2]
    return e.transposed(e.input(index), axes)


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


def group_norm(e: Expansion) -> Results:
    return [_group_norm(e, e.input(0))]


def skip_group_norm(e: Expansion) -> Results:
    e.require(channels_last=1)
    skip = e.input(3)
    if len(e.shape(3)) == 2:
        skip = e.op("Unsqueeze", skip, [1, 2])
    total = e.op("Add", e.plus(e.input(0), e.optional(4)), skip)
    return [_group_norm(e, total), total]


def _group_norm(e: Expansion, x: gs.Tensor) -> gs.Tensor:
    groups, is_last = e.attribute("groups"), e.attribute("channels_last", 1)
    if is_last:
        x = e.op("Transpose", x, perm=_CHANNELS_FIRST)
    neutral = (e.constant(np.full(groups, value), e.dtype) for value in (1, 0))
    grouped = e.op("Reshape", x, [0, groups, -1])
    normed = e.op("InstanceNormalization", grouped, *neutral, epsilon=e.attribute("epsilon", 1e-5))
    # These may be FP32 beside an FP16 image.
    scale, bias = (
        e.op("Reshape", each if each.dtype == e.dtype else e.cast(each, e.dtype), [-1, 1, 1])
        for each in (e.input(1), e.input(2))
    )
    y = e.op("Add", e.op("Mul", e.op("Reshape", normed, e.op("Shape", x)), scale), bias)
    if e.attribute("activation"):
        y = e.op("Mul", y, e.op("Sigmoid", y))
    return e.op("Transpose", y, perm=_CHANNELS_LAST) if is_last else y


def nhwc_conv(e: Expansion) -> Results:
    x, weight = (e.transposed(e.input(index), _CHANNELS_FIRST) for index in (0, 1))
    y = e.op("Conv", *filter(None, (x, weight, e.optional(2))), **e.attributes(*_CONV_ATTRIBUTES))
    return [e.op("Transpose", y, perm=_CHANNELS_LAST)]


def bias_split_gelu(e: Expansion) -> Results:
    value, gate = e.parts(e.op("Add", e.input(0), e.input(1)), [e.size(1, 0) // 2] * 2)
    return [e.op("Mul", value, _erf_gelu(e, gate))]


def bias_add(e: Expansion) -> Results:
    return [e.op("Add", e.op("Add", e.input(0), e.input(1)), e.input(2))]
