"""What a kernel that also adds in FP16 makes of a MatMul, Gemm or convolution.

Such a kernel rounds each product and each partial sum. That takes far too long to repeat for every
element of a large result. There it is repeated for a sample, and the other elements get seeded
noise of the size that the sample showed, and its drift.
"""

import zlib
from collections.abc import Sequence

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
_ROWS_TO_TELL_CHANNELS = 8
# The root mean square of one rounding to FP16, relative to the value.
_ROUNDING = 2.1e-4


def adds_in_fp16(node: gs.Node) -> bool:
    """Kernels for BF16 and for quantized operands always add in a wider type."""
    return (
        walk.op_of(node) in ops.PRODUCTS
        and node.inputs[0].dtype in {FP16}
        and not any(maker.op == "DequantizeLinear" for maker in walk.producers(node))
    )


def add_in_fp16(node: gs.Node, operands: Sequence[Array], result: Array) -> float:
    """Change the FP32 `result` in place. Returns the largest partial sum that was met."""
    left, right, *bias = operands
    if not (left.size and right.size and result.size):
        return 0.0
    flat = result.reshape(-1)
    length = terms_of(node, left, right, result.shape, np.zeros(1, int)).size
    with np.errstate(all="ignore"):
        if flat.size * length <= _ALL_TERMS:
            errors, peak = _repeat(node, left, right, result.shape, np.arange(flat.size))
            flat += errors
            return peak
        sums = np.atleast_1d(result)
        if bias and node.op.startswith("Conv"):
            sums = sums - bias[0].reshape(-1, *[1] * (result.ndim - 2))
        elif bias:
            sums = sums - bias[0] * node.attrs.get("beta", 1.0)
        if not np.isfinite(sums.sum()):
            sums = np.nan_to_num(sums, nan=0, posinf=0, neginf=0)
        return _imitate(node, left, right, result, sums, length)


def _imitate(
    node: gs.Node, left: Array, right: Array, result: Array, sums: Array, length: int
) -> float:
    flat, squares = result.reshape(-1), np.square(sums)
    steps = _powers_of_steps(squares, 1 if node.op.startswith("Conv") else -1).ravel()
    sums, squares = sums.ravel(), squares.ravel()
    generator = np.random.default_rng(zlib.crc32(node.name.encode()))
    sampled = generator.integers(flat.size, size=max(_SAMPLED_TERMS // length, _LEAST_SAMPLED))
    part = -(-flat.size // _LARGEST_TRIED)
    largest = [at + squares[at : at + part].argmax() for at in range(0, flat.size, part)]
    places = np.concatenate([sampled, largest])
    errors, peak = _repeat(node, left, right, result.shape, places)
    repeated, errors = flat[places] + errors, errors[: len(sampled)]
    drift, of_square, of_steps = _fit(errors, sums[sampled], steps[sampled], length)
    if drift:
        flat += sums * drift
    # Uniform noise is the quickest to draw. Its variance is a twelfth of its width's square.
    squares *= 12 * of_square
    squares += steps * (12 * of_steps)
    flat += np.sqrt(squares, out=squares) * (generator.random(flat.size, np.float32) - 0.5)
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


def _powers_of_steps(squares: Array, channel_axis: int) -> Array:
    """In proportion, how widely each sum wanders on its way: its row and its channel set that."""
    rows = squares.mean(channel_axis, keepdims=True)
    if rows.size < _ROWS_TO_TELL_CHANNELS:
        return np.broadcast_to(rows, squares.shape)
    others = tuple(np.delete(np.arange(squares.ndim), channel_axis))
    channels = squares.mean(others, keepdims=True)
    powers: Array = rows * (channels / (channels.mean() or 1))
    return powers


def _fit(errors: Array, sums: Array, steps: Array, length: int) -> tuple[float, float, float]:
    """The drift as a share of a sum; the noise's variance as shares of its square and its steps.

    A sum of like signs drifts down once it has grown so large that its terms round away.
    """
    usable = np.isfinite(errors) & (steps > 0)
    errors, sums, steps = (each[usable].astype(np.float64) for each in (errors, sums, steps))
    if not (total := float(sums @ sums)):
        return 0.0, 0.0, 0.0
    # Each element votes with its own drift, so that no single large one decides.
    votes = errors * sums / (np.square(sums) + steps)
    is_clear = abs(votes.mean()) * len(votes) ** 0.5 > _CLEAR_DRIFT * votes.std()
    drift = float(errors @ sums) / total if is_clear else 0.0
    variance = float(np.square(errors - drift * sums).sum())
    # A sum that grows evenly has a third of its square on average. Terms of zero round nothing.
    of_square = min(_ROUNDING**2 * length / 3, variance / total * 2 / 3)
    return drift, of_square, (variance - of_square * total) / float(steps.sum())
