"""The arithmetic of kernels that accumulate a MatMul, Gemm or convolution in FP16.

Such a kernel rounds each product and each partial sum. That takes far too long to repeat for every
element of a large result. There it is repeated for a sample, and the other elements get its drift,
and seeded noise in proportion to how large their own sums were on the way.
"""

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.dtypes import FP16, FP32, Array
from castguard.graph import ir, ops, walk
from castguard.graph.products import find_attentions, folded_scale
from castguard.runtime.kernels import Kernels
from castguard.runtime.simulate.simulator import Accumulator, Arithmetic

# In products: up to the first, all are repeated; beyond it, about the second.
_ALL_TERMS, _SAMPLED_TERMS = 2**18, 2**15
_LEAST_SAMPLED, _LARGEST_TRIED = 48, 4
# In elements. Temporaries as large as a result would multiply the memory that a run needs.
_BLOCK = 2**17
# A drift counts when it is this many standard errors from none.
_CLEAR_DRIFT = 4


class _Repeated(NamedTuple):
    """For each element: its exact sum, its error, and the mean square of its partial sums."""

    sums: Array
    errors: Array
    powers: Array
    # The largest term or partial sum of all.
    peak: float


@dataclass(frozen=True)
class Fp16Accumulation(Arithmetic):
    """Sequential FP16 sums. With `is_compiled`, two scalings follow the sum, as in TensorRT.

    One is a scalar on an operand, which becomes the GEMM's `alpha`. The other is the division by
    the softmax sum in a fused attention, whose weights until then are 1 at their largest.
    """

    name = "FP16 accumulation"
    is_compiled: bool = False

    def accumulators(self, graph: gs.Graph) -> Mapping[str, Accumulator]:
        nodes = list(filter(_may_accumulate_in_fp16, walk.all_nodes(graph)))
        if not self.is_compiled:
            return {node.name: accumulate_in_fp16 for node in nodes}
        attentions = find_attentions(walk.all_nodes(graph))
        fused = {each.weighted_sum for each in attentions if each.is_p_times_v}
        return {n.name: partial(_scale_after_the_sum, folded_scale(n), n in fused) for n in nodes}


def _may_accumulate_in_fp16(node: gs.Node) -> bool:
    """Whether a node is an FP16 product. Kernels for BF16 or quantized operands sum in 32 bits."""
    return (
        walk.op_of(node) in ops.PRODUCTS
        and node.inputs[0].dtype in {FP16}
        and not any(producer.op == "DequantizeLinear" for producer in walk.producers(node))
    )


def _scale_after_the_sum(
    alpha: float,
    is_attention: bool,
    node: gs.Node,
    operands: Sequence[Array],
    result: Array,
    kernels: Kernels,
) -> float:
    """Accumulate with a factor left out of the first operand, and apply it to the sum."""
    (left, right, *bias), scale = operands, np.array(alpha, FP32)
    if is_attention and left.size:
        largest = left.max(axis=-1, keepdims=True)
        scale = np.where(largest > 0, largest, 1) * scale
    elif scale == 1 or not np.isfinite(scale):
        return accumulate_in_fp16(node, operands, result, kernels)
    with np.errstate(all="ignore"):
        result /= scale
        unscaled = [left / scale, right, *(each / scale for each in bias)]
        peak = accumulate_in_fp16(node, unscaled, result, kernels)
        # A sum that was not repeated exactly overflows all the same.
        if not bias:
            result[np.abs(result) > dtypes.limits(FP16)[1]] *= np.inf
        result *= scale
    return peak


def accumulate_in_fp16(
    node: gs.Node, operands: Sequence[Array], result: Array, kernels: Kernels
) -> float:
    """Add the error of FP16 sums to `result` in place, and return the largest partial sum."""
    left, right, *bias = operands
    if not (left.size and right.size and result.size):
        return 0.0
    flat = result.reshape(-1)
    with np.errstate(all="ignore"):
        length = terms_of(node, left, right, result.shape, np.zeros(1, int)).size
        if flat.size * length <= _ALL_TERMS:
            repeated = _repeat(node, left, right, result.shape, np.arange(flat.size))
            flat += repeated.errors
            return repeated.peak
        generator = np.random.default_rng(zlib.crc32(node.name.encode()))
        count = max(_SAMPLED_TERMS // length, _LEAST_SAMPLED)
        halfway = halfway_sums(node, left, right, kernels).reshape(-1)
        places = np.r_[generator.integers(flat.size, size=count), _largest(flat), _largest(halfway)]
        repeated = _repeat(node, left, right, result.shape, places)
        exactly = flat[places] + repeated.errors
        drift, variance = _fit(*(each[:count] for each in repeated[:3]))
        _add_bias(node, result, bias, -1)
        _disturb(flat, halfway, drift, variance, generator)
        _add_bias(node, result, bias, 1)
        flat[places] = exactly
        return repeated.peak


def _largest(flat: Array) -> list[int]:
    """Return the index of the largest magnitude in each of a few parts."""
    size = -(-flat.size // _LARGEST_TRIED)
    places = []
    for start in range(0, flat.size, size):
        part = flat[start : start + size]
        low, high = int(part.argmin()), int(part.argmax())
        places.append(start + (low if -part[low] > part[high] else high))
    return places


def _add_bias(node: gs.Node, result: Array, biases: Sequence[Array], sign: int) -> None:
    """Add or subtract the finite bias, which a kernel adds after the sum."""
    for bias in biases:
        bias = bias.reshape(-1, *[1] * (result.ndim - 2)) if node.op.startswith("Conv") else bias
        result += np.where(np.isfinite(bias), bias, 0) * (sign * node.attrs.get("beta", 1.0))


def _disturb(
    sums: Array, halfway: Array, drift: float, variance: float, generator: np.random.Generator
) -> None:
    for start in range(0, sums.size, _BLOCK):
        part, noise = sums[start : start + _BLOCK], np.square(2 * halfway[start : start + _BLOCK])
        # Simpson's rule gives the mean square of the partial sums as a sixth of this.
        noise += np.square(part)
        # Uniform noise is the quickest to draw. Its variance is a twelfth of its width's square.
        noise *= 12 * variance / 6
        np.sqrt(noise, out=noise)
        noise *= generator.random(noise.size, np.float32) - 0.5
        if drift:
            noise += part * drift
        part += noise if np.isfinite(noise.sum()) else np.nan_to_num(noise, posinf=0, neginf=0)


def _repeat(
    node: gs.Node, left: Array, right: Array, shape: tuple[int, ...], places: Array
) -> _Repeated:
    terms = terms_of(node, left, right, shape, places)
    exact = np.cumsum(terms, axis=1, dtype=np.float64)
    rounded = np.add.accumulate(dtypes.convert(terms, FP16), axis=1)[:, -1]
    alpha, is_sound = node.attrs.get("alpha", 1.0), np.isfinite(exact[:, -1])
    return _Repeated(
        exact[:, -1] * alpha,
        np.where(is_sound, (rounded - exact[:, -1]) * alpha, 0).astype(FP32),
        np.einsum("ij,ij->i", exact, exact) * (alpha**2 / exact.shape[1]),
        float(max(np.abs(each[is_sound]).max(initial=0) for each in (exact, terms))),
    )


def _fit(sums: Array, errors: Array, powers: Array) -> tuple[float, float]:
    """Return the drift as a share of a sum, and the noise's variance as a share of its power.

    A sum of like signs drifts down once it has grown so large that its terms round away.
    Each element has one vote, so that no single large one decides.
    """
    usable = np.isfinite(errors) & np.isfinite(powers) & (powers > 0)
    if not usable.any():
        return 0.0, 0.0
    # Among subnormals a rounding no longer shrinks with the value, as a dead channel would show.
    sizes = np.sqrt(powers[usable]) + dtypes.smallest_normal(FP16)
    sums, errors = sums[usable] / sizes, errors[usable] / sizes
    votes = errors * sums
    is_clear = abs(votes.mean()) * len(votes) ** 0.5 > _CLEAR_DRIFT * votes.std()
    drift = float(votes.sum() / (sums @ sums)) if is_clear else 0.0
    return drift, float(np.mean(np.square(errors - drift * sums)))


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
