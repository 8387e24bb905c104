"""What a kernel that also adds in FP16 makes of a MatMul, Gemm or convolution.

Such a kernel rounds each product and each partial sum. That takes far too long to repeat for every
element of a large result. There it is repeated for a sample, and the other elements get seeded
noise of the size that the sample showed, and its drift.
"""

import itertools
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from castguard import dtypes
from castguard.dtypes import FP16, FP32, Array
from castguard.graph import ops, walk
from castguard.precision.terms import terms_of

# In products: up to the first, all are repeated; beyond it, about the second.
_ALL_TERMS, _SAMPLED_TERMS = 2**18, 2**15
_LEAST_SAMPLED, _LARGEST_TRIED = 48, 4
# In elements. Temporaries as large as a result would multiply the memory that a run needs.
_BLOCK = 2**17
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
    length = terms_of(node, left, right, result.shape, np.zeros(1, int)).size
    with np.errstate(all="ignore"):
        if result.size * length > _ALL_TERMS:
            return _imitate(node, left, right, result, _Sums(node, result, bias), length)
        errors, peak = _repeat(node, left, right, result.shape, np.arange(result.size))
        result += errors.reshape(result.shape)
        return peak


class _Sums:
    """A result without its bias, laid out as (outer, channel, inner) and worked on in blocks."""

    def __init__(self, node: gs.Node, result: Array, biases: Sequence[Array]) -> None:
        is_conv = node.op.startswith("Conv")
        shape = (*result.shape[:2], -1) if is_conv else (-1, *(result.shape[-1:] or (1,)), 1)
        self.result = result.reshape(shape)
        self._bias: Array | None = None
        for bias in biases:
            bias = bias[:, None] if is_conv else np.asarray(bias)[..., None]
            self._bias = np.broadcast_to(bias * node.attrs.get("beta", 1.0), self.result.shape)

    def __getitem__(self, where: Any) -> Array:
        sums: Array = self.result[where]
        if self._bias is not None:
            sums = sums - self._bias[where]
        return sums if np.isfinite(sums.sum()) else np.nan_to_num(sums, nan=0, posinf=0, neginf=0)

    def blocks(self) -> Iterator[tuple[slice, slice, slice]]:
        """Each has whole rows, that is all channels. There are several even in a small result."""
        outer, channels, inner = self.result.shape
        rows = max(min(_BLOCK // channels, outer * inner // _LARGEST_TRIED), 1)
        across = max(rows // inner, 1)
        for first, start in itertools.product(range(0, outer, across), range(0, inner, rows)):
            yield slice(first, first + across), slice(0, channels), slice(start, start + rows)


def _survey(sums: _Sums) -> tuple[Array, Array, Array]:
    """How widely the sums wander on their way, as a factor for each row and for each channel.

    Also the flat places of the largest sums.
    """
    outer, count, inner = shape = sums.result.shape
    rows, channels, largest = np.empty((outer, inner), FP32), np.zeros(count), []
    for block in sums.blocks():
        squares = np.square(sums[block])
        rows[block[0], block[2]] = squares.mean(1)
        channels += squares.sum((0, 2))
        within = np.unravel_index(squares.argmax(), squares.shape)
        place = [part.start + index for part, index in zip(block, within, strict=True)]
        largest.append((squares[within], np.ravel_multi_index(place, shape)))
    if rows.size < _ROWS_TO_TELL_CHANNELS:
        channels[:] = 1
    places = [place for _, place in sorted(largest)[-_LARGEST_TRIED:]]
    return rows, (channels / (channels.mean() or 1)).astype(FP32), np.array(places)


def _imitate(
    node: gs.Node, left: Array, right: Array, result: Array, sums: _Sums, length: int
) -> float:
    rows, channels, largest = _survey(sums)
    generator = np.random.default_rng(zlib.crc32(node.name.encode()))
    sampled = generator.integers(result.size, size=max(_SAMPLED_TERMS // length, _LEAST_SAMPLED))
    places = np.concatenate([sampled, largest])
    errors, peak = _repeat(node, left, right, result.shape, places)
    repeated = result.flat[places] + errors
    outer, channel, inner = where = np.unravel_index(sampled, sums.result.shape)
    drift, of_square, of_steps = _fit(
        errors[: len(sampled)], sums[where], rows[outer, inner] * channels[channel], length
    )
    # Uniform noise is the quickest to draw. Its variance is a twelfth of its width's square.
    of_channel = channels[:, None] * FP32.type(12 * of_steps)
    for block in sums.blocks():
        part = sums[block]
        noise = np.square(part)
        noise *= 12 * of_square
        noise += rows[block[0], None, block[2]] * of_channel
        np.sqrt(noise, out=noise)
        noise *= generator.random(noise.shape, np.float32) - 0.5
        sums.result[block] += noise + part * drift if drift else noise
    result.flat[places] = repeated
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
