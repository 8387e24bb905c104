"""The products that a MatMul, Gemm or convolution adds up for chosen elements of its result."""

import math

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base.dtypes import FP32, Array
from castguard.graph import ir
from castguard.runtime.kernels import Kernels


def terms_of(
    node: gs.Node, left: Array, right: Array, result_shape: tuple[int, ...], places: Array
) -> Array:
    """Return a row of products for each flat index in `places`, without alpha or a bias."""
    if node.op.startswith("Conv"):
        return _window_terms(node, left, right, result_shape, places)
    left = left.T if node.attrs.get("transA") else np.atleast_2d(left)
    columns = right if node.attrs.get("transB") or right.ndim == 1 else right.swapaxes(-1, -2)
    columns = np.atleast_2d(columns)
    batch = np.broadcast_shapes(left.shape[:-2], columns.shape[:-2])
    *outer, row, column = np.unravel_index(places, (*batch, left.shape[-2], columns.shape[-2]))
    left, columns = (np.broadcast_to(each, (*batch, *each.shape[-2:])) for each in (left, columns))
    terms: Array = left[(*outer, row)] * columns[(*outer, column)]
    return terms


def halfway_sums(node: gs.Node, left: Array, right: Array, kernels: Kernels) -> Array:
    """Return the node's result after the first half of its terms, without a bias."""
    if node.op.startswith("Conv"):
        window, groups = right.shape[2:], node.attrs.get("group", 1)
        depth = left.shape[1] // groups
        taps = np.arange(math.prod(window)).reshape(window)
        channels = np.arange(depth if node.op == "Conv" else left.shape[1]) % depth
        order = taps * depth + channels.reshape(-1, *[1] * (right.ndim - 1 - (node.op == "Conv")))
        is_early = order < taps.size * depth / 2
    else:
        axis = -1 if node.attrs.get("transB") or right.ndim == 1 else -2
        is_early = (np.arange(right.shape[axis]) < right.shape[axis] / 2).reshape(-1, *[1] * ~axis)
    operands = [left, right * is_early]
    a, b, y = (ir.Variable(name, FP32) for name in "aby")
    alone = gs.Node(node.op, node.name, dict(node.attrs), [a, b], [y])
    sums: Array = kernels.kernel_for(alone, operands)(operands)[0]
    return sums


def _window_terms(
    node: gs.Node, image: Array, weights: Array, result_shape: tuple[int, ...], places: Array
) -> Array:
    """Return a convolution's products, with channels running fastest as in an NHWC kernel."""
    sample, channel, *position = np.unravel_index(places, result_shape)
    groups = node.attrs.get("group", 1)
    depth, outputs = image.shape[1] // groups, result_shape[1] // groups
    sources = (channel // outputs * depth)[:, None] + np.arange(depth)
    pixels, is_inside = _pixels(node, image, weights, result_shape, np.stack(position, -1))
    seen = image[(sample[:, None, None], sources[:, None], *np.moveaxis(pixels, -1, 0)[..., None])]
    taps = weights[channel] if node.op == "Conv" else weights[sources, (channel % outputs)[:, None]]
    taps = taps.reshape(len(places), depth, -1).swapaxes(1, 2)
    return np.where(is_inside[..., None], seen * taps, 0).reshape(len(places), -1)


def _pixels(
    node: gs.Node, image: Array, weights: Array, result_shape: tuple[int, ...], position: Array
) -> tuple[Array, Array]:
    """Return the pixel that each position and tap reads, and whether that is inside the image."""
    size, window, result = (np.array(s[2:]) for s in (image.shape, weights.shape, result_shape))
    stride, dilation = (np.array(node.attrs.get(name, 1)) for name in ("strides", "dilations"))
    is_forward = node.op == "Conv"
    padding, mode = np.array(node.attrs.get("pads", [0]))[: len(size)], node.attrs.get("auto_pad")
    if mode in ("SAME_UPPER", "SAME_LOWER") or "output_shape" in node.attrs:
        coarse, fine = (result, size) if is_forward else (size, result)
        total = (coarse - 1) * stride + (window - 1) * dilation + 1 - fine
        total = np.maximum(total + np.array(node.attrs.get("output_padding", 0)), 0)
        padding = total // 2 if mode == "SAME_UPPER" else total - total // 2
    offsets = np.indices(tuple(window)).reshape(len(size), -1).T * dilation - padding
    if is_forward:
        pixels, rest = (position * stride)[:, None] + offsets, np.zeros(1, int)
    else:
        pixels, rest = np.divmod(position[:, None] - offsets, stride)
    return np.clip(pixels, 0, size - 1), ((pixels >= 0) & (pixels < size) & (rest == 0)).all(-1)
