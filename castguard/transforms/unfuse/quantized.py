"""Quantized weights as ONNX Runtime's quantizers write them, in the forms that TensorRT takes."""

import ml_dtypes
import numpy as np
import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.graph import walk
from castguard.graph.weights import Weight, weight_of
from castguard.transforms.unfuse.expansion import Expansion, Inexact, Results

# DequantizeLinear has blocks and INT4 from this opset on.
BLOCKS_OPSET = 21
_SIGNED = {4: np.dtype(ml_dtypes.int4), 8: np.dtype(np.int8)}


def is_refused_constant(node: gs.Node) -> bool:
    """Whether a DequantizeLinear reads a constant that is INT32, or ends in a partial block."""
    if not isinstance(source := walk.source(node.inputs[0], ["Identity"]), gs.Constant):
        return False
    if block := node.attrs.get("block_size"):
        return bool(weight_of(source).shape[node.attrs.get("axis", 1)] % block)
    return bool(source.dtype == dtypes.INT32)


def dequantized_constant(e: Expansion) -> Results:
    return _whole_blocks(e) if e.attribute("block_size", 0) else _int32_bias(e)


def _whole_blocks(e: Expansion) -> Results:
    """Fill the last block of a weight with zeros, and cut them off after the DequantizeLinear."""
    stored, axis, block = e.weight(0), e.attribute("axis", 1), e.attribute("block_size")
    shape = list(stored.shape)
    shape[axis] += -shape[axis] % block
    pads = [(0, new - old) for new, old in zip(shape, stored.shape, strict=True)]
    weight = e.constant(Weight(stored.dtype, tuple(shape), lambda: np.pad(stored.read(), pads)))
    operands = [e.input(1), *([zero] if (zero := e.optional(2)) else [])]
    whole = e.op("DequantizeLinear", weight, *operands, **e.attributes(*e.node.attrs))
    return [e.op("Slice", whole, [0], [stored.shape[axis]], [axis])]


def _int32_bias(e: Expansion) -> Results:
    """Fold the DequantizeLinear of an INT32 constant. TensorRT takes a bias only as floats."""
    steps, axis = e.weight(0).read(), e.attribute("axis", 1)
    scale, zero = e.weight(1).read(), e.weight(2).read() if e.optional(2) else np.int32(0)
    shape = () if scale.size == 1 else (-1, *[1] * (steps.ndim - 1 - axis % steps.ndim))
    values = (steps - zero.reshape(shape)).astype(dtypes.FP32) * scale.reshape(shape)
    return [e.constant(values, e.dtype)]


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
