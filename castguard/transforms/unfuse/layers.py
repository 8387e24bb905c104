"""Activations, norms and products, also with channels last or with quantized weights."""

import math
from collections.abc import Sequence

import ml_dtypes
import numpy as np
import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.graph import walk
from castguard.graph.weights import Weight, weight_of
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
# DequantizeLinear has blocks and INT4 from this opset on.
BLOCKS_OPSET = 21
_SIGNED = {4: np.dtype(ml_dtypes.int4), 8: np.dtype(np.int8)}


def gelu(e: Expansion) -> Results:
    return [_gelu(e, e.plus(e.input(0), e.optional(1)), by_tanh=e.node.op == "FastGelu")]


def gemm_fast_gelu(e: Expansion) -> Results:
    return [_gelu(e, e.plus(e.op("MatMul", e.input(0), e.input(1)), e.optional(2)), by_tanh=True)]


def _gelu(e: Expansion, x: gs.Tensor, by_tanh: bool = False) -> gs.Tensor:
    if e.opset >= _GELU_OPSET:
        return e.op("Gelu", x, approximate="tanh") if by_tanh else e.op("Gelu", x)
    if by_tanh:
        cubic = e.op("Add", x, e.op("Mul", e.op("Pow", x, 3.0), 0.044715))
        gate = e.op("Tanh", e.op("Mul", cubic, math.sqrt(2 / math.pi)))
    else:
        gate = e.op("Erf", e.op("Div", x, math.sqrt(2)))
    return e.op("Mul", e.op("Mul", x, e.op("Add", gate, 1.0)), 0.5)


def quick_gelu(e: Expansion) -> Results:
    x = e.input(0)
    return [e.op("Mul", x, e.op("Sigmoid", e.times(x, e.attribute("alpha", 1.702))))]


def fused_conv(e: Expansion) -> Results:
    y = e.op("Conv", e.input(0), e.input(1), e.optional(2), **e.attributes(*_CONV_ATTRIBUTES))
    return [_activated(e, e.plus(y, e.optional(3)), e.attribute("activation_params", []))]


def fused_gemm(e: Expansion) -> Results:
    attributes = e.attributes("alpha", "beta", "transA", "transB")
    y = e.op("Gemm", e.input(0), e.input(1), e.optional(2), **attributes)
    return [_activated(e, y, [*e.attributes("activation_alpha", "activation_beta").values()])]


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
    # The bias comes first, so that it fuses into the MatMul that it was taken from.
    total = e.plus(e.input(0), e.optional(4), e.input(1))
    return [_layer_norm(e, total, e.input(2), e.optional(3)), None, None, total]


def skip_rms_norm(e: Expansion) -> Results:
    total = e.plus(e.input(0), e.optional(3), e.input(1))
    normed = _over_rms(e, total, [-1], e.attribute("epsilon", _FUSED_EPSILON))
    return [e.op("Mul", normed, e.input(2)), None, None, total]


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
        return e.op("LayerNormalization", x, scale, bias, axis=-1, epsilon=epsilon)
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
    total = e.plus(e.input(0), e.optional(4), skip)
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
    y = e.op("Conv", x, weight, e.optional(2), **e.attributes(*_CONV_ATTRIBUTES))
    return [e.op("Transpose", y, perm=_CHANNELS_LAST)]


def bias_split_gelu(e: Expansion) -> Results:
    value, gate = e.parts(e.op("Add", e.input(0), e.input(1)), [e.size(1, 0) // 2] * 2)
    return [e.op("Mul", value, _gelu(e, gate))]


def bias_add(e: Expansion) -> Results:
    return [e.plus(e.input(0), e.input(1), e.input(2))]


def is_refused_constant(node: gs.Node) -> bool:
    """Whether a DequantizeLinear reads a constant that is INT32, or ends in a partial block."""
    if not isinstance(source := walk.source(node.inputs[0], ["Identity"]), gs.Constant):
        return False
    if block := node.attrs.get("block_size"):
        return bool(weight_of(source).shape[node.attrs.get("axis", 1)] % block)
    return bool(source.dtype == dtypes.INT32)


def dequantized_constant(e: Expansion) -> Results:
    """Fold the DequantizeLinear of an INT32 constant. TensorRT takes a bias only as floats."""
    if e.attribute("block_size", 0):
        return _whole_blocks(e)
    steps, axis = e.weight(0).read(), e.attribute("axis", 1)
    scale, zero = e.weight(1).read(), e.weight(2).read() if e.optional(2) else np.int32(0)
    shape = () if scale.size == 1 else (-1, *[1] * (steps.ndim - 1 - axis % steps.ndim))
    values = (steps - zero.reshape(shape)).astype(dtypes.FP32) * scale.reshape(shape)
    return [e.constant(values, e.dtype)]


def _whole_blocks(e: Expansion) -> Results:
    """Fill the last block of a weight with zeros, and cut them off after the DequantizeLinear."""
    stored, axis, block = e.weight(0), e.attribute("axis", 1), e.attribute("block_size")
    shape = list(stored.shape)
    shape[axis] += -shape[axis] % block
    pads = [(0, new - old) for new, old in zip(shape, stored.shape, strict=True)]
    weight = e.constant(Weight(stored.dtype, tuple(shape), lambda: np.pad(stored.read(), pads)))
    whole = e.op(e.node.op, weight, e.input(1), e.optional(2), **e.attributes(*e.node.attrs))
    return [e.op("Slice", whole, [0], [stored.shape[axis]], [axis])]


def matmul_n_bits(e: Expansion) -> Results:
    """Rewrite MatMulNBits as a MatMul of signed weights behind a DequantizeLinear.

    TensorRT takes no zero points. Each adds the same offset to a whole block of weights, so their
    part of the result is a small product of the input's sums over blocks.
    """
    rows, columns, block = (e.attribute(name) for name in ("K", "N", "block_size"))
    # A level only allows the kernel to round its input.
    e.attributes("accuracy_level")
    if (bits := e.attribute("bits", 4)) not in _SIGNED:
        raise Inexact(f"its weights have {bits} bits")
    if e.opset < BLOCKS_OPSET:
        raise Inexact(f"DequantizeLinear has no blocks before opset {BLOCKS_OPSET}")
    blocks, middle, stored = -(-rows // block), 2 ** (bits - 1), e.weight(1)

    def unpacked(values: dtypes.Array) -> dtypes.Array:
        """Return a column for each output. Of two 4-bit values in a byte, the low one is first."""
        if bits == 4 and values.dtype == np.uint8:
            values = np.stack([values & 15, values >> 4], axis=-1)
        return values.reshape(columns, -1).T

    scales = unpacked(e.weight(2).read()).astype(dtypes.FP32)
    zeros = unpacked(e.weight(3).read())[:blocks].astype(dtypes.FP32) if e.optional(3) else middle
    # Only INT4 may have negative scales. For a step q, q * s == ~q * -s - s.
    is_flipped = (scales < 0) & (bits == 8)
    offsets = (middle - zeros - is_flipped) * scales

    def signed() -> dtypes.Array:
        steps = (unpacked(stored.read()) - np.uint8(middle)).view(np.int8)
        return np.where(is_flipped.repeat(block, 0), ~steps, steps).astype(_SIGNED[bits])

    weight = e.constant(Weight(_SIGNED[bits], (blocks * block, columns), signed))
    scale = e.constant(np.where(is_flipped, -scales, scales), e.dtype)
    x = e.input(0)
    if padding := blocks * block - rows:
        # TensorRT takes only whole blocks.
        x = e.op("Pad", x, [0, padding], 0.0, [-1])
    y = e.op("MatMul", x, e.op("DequantizeLinear", weight, scale, axis=0, block_size=block))
    if offsets.any():
        blocked = e.op("Reshape", x, [*[0] * (len(e.shape(0)) - 1), blocks, block])
        sums = e.op("ReduceSum", blocked, [-1], keepdims=0)
        y = e.op("Add", y, e.op("MatMul", sums, e.constant(offsets, e.dtype)))
    return [e.plus(y, e.optional(5))]
