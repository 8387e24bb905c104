"""What a kernel that also adds in FP16 makes of a MatMul, Gemm or convolution.

Such a kernel rounds each product and each partial sum. That takes far too long to repeat for every
element of a large result. There it is repeated for a sample, and the other elements get seeded
noise of the size that the sample showed, and its drift.
"""

import zlib

import numpy as np
import onnx_graphsurgeon as gs

from castguard import dtypes
from castguard.dtypes import FP16, FP32, Array
from castguard.graph import ops, walk
from castguard.precision.terms import terms_of

# In products: up to the first, all are repeated; beyond it, about the second.
_ALL_TERMS, _SAMPLED_TERMS = 2**18, 2**15
_LEAST_SAMPLED, _LARGEST_TRIED = 48, 4
# A drift counts when it is this many standard errors from none.
_CLEAR_DRIFT = 4


def adds_in_fp16(node: gs.Node) -> bool:
    """Kernels for BF16 and for quantized operands always add in a wider type."""
    return (
        walk.op_of(node) in ops.PRODUCTS
        and node.inputs[0].dtype in {FP16}
        and not any(maker.op == "DequantizeLinear" for maker in walk.producers(node))
    )


def add_in_fp16(node: gs.Node, left: Array, right: Array, result: Array) -> float:
    """Change the FP32 `result` in place. Returns the largest partial sum that was met."""
    if not (left.size and right.size and result.size):
        return 0.0
    flat = result.reshape(-1)
    length = terms_of(node, left, right, result.shape, np.zeros(1, int)).size
    with np.errstate(all="ignore"):
        if flat.size * length <= _ALL_TERMS:
            errors, peak = _repeat(node, left, right, result.shape, np.arange(flat.size))
            flat += errors
            return peak
        generator = np.random.default_rng(zlib.crc32(node.name.encode()))
        sampled = generator.integers(flat.size, size=max(_SAMPLED_TERMS // length, _LEAST_SAMPLED))
        sizes = _sizes_of_sums(result, 1 if node.op.startswith("Conv") else -1).reshape(-1)
        largest = [part.argmax() for part in np.array_split(sizes, min(_LARGEST_TRIED, flat.size))]
        starts = np.cumsum([0, *map(len, np.array_split(sizes, len(largest)))])[:-1]
        places = np.concatenate([sampled, starts + largest])
        errors, peak = _repeat(node, left, right, result.shape, places)
        repeated = flat[places] + errors
        drift, noise = _fit(errors[: len(sampled)], flat[sampled], sizes[sampled])
        sizes *= generator.random(flat.size, np.float32) - 0.5
        flat += sizes * (noise * 12**0.5) + flat * drift
        flat[places] = repeated
    return peak


def _repeat(
    node: gs.Node, left: Array, right: Array, shape: tuple[int, ...], places: Array
) -> tuple[Array, float]:
    """How far each of these elements moves, and the largest term or partial sum among them."""
    terms = terms_of(node, left, right, shape, places)
    exact = np.cumsum(terms, axis=1, dtype=np.float64)
    rounded = np.add.accumulate(dtypes.convert(terms, FP16), axis=1)[:, -1]
    errors = (rounded - exact[:, -1]) * node.attrs.get("alpha", 1.0)
    is_sound = np.isfinite(exact[:, -1])
    peak = max(np.abs(each[is_sound]).max(initial=0) for each in (exact, terms))
    return np.where(is_sound, errors, 0).astype(FP32), float(peak)


def _sizes_of_sums(result: Array, channel_axis: int) -> Array:
    """The likely size of each element's partial sums, which is that of their rounding errors.

    A sum walks at random from zero to its result, in steps that its row and its channel set.
    """
    squares = np.square(np.nan_to_num(np.atleast_1d(result), nan=0, posinf=0, neginf=0))
    others = tuple(np.delete(np.arange(squares.ndim), channel_axis))
    rows, channels = squares.mean(channel_axis, keepdims=True), squares.mean(others, keepdims=True)
    squares += rows * (channels / (2 * channels.mean() or 1))
    sizes: Array = np.sqrt(squares, out=squares)
    return sizes


def _fit(errors: Array, results: Array, sizes: Array) -> tuple[float, float]:
    """The drift as a share of each result, and the noise as a share of each size.

    A sum of like signs drifts down once it has grown so large that its terms round away.
    """
    usable = np.isfinite(errors + results) & (sizes > 0)
    if not usable.any():
        return 0.0, 0.0
    errors, results = errors[usable] / sizes[usable], results[usable] / sizes[usable]
    weight = float(results @ results)
    drift = float(errors @ results) / (weight or 1)
    noise = float(np.sqrt(np.mean(np.square(errors - drift * results))))
    if abs(drift) * weight**0.5 > _CLEAR_DRIFT * noise:
        return drift, noise
    return 0.0, float(np.sqrt(np.mean(np.square(errors))))
