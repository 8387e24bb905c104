"""Measure relative L2 error: of two arrays, of an inner tensor, and of groups of channels."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from castguard.analysis.masks import masks_in
from castguard.base import dtypes
from castguard.base.dtypes import FP32, Array

# From here on a value may only stand for "very large", as in a mask; converters clamp to 1e4.
_HUGE = 1e4
_STILL_LARGE = 1e3
_CUT_SHORT = 1.5
# Any power of two but 1 leaves an error of at least a half.
_PERHAPS_SCALED = 0.3
# Rescaling stops at 2**40, and a square doubles that.
_MOST_EXPONENT = 80
# A few values, or a mask's two, are near some power-of-two multiple by chance.
_MANY, _LOOSE_FIT, _CLOSE_FIT = 16, 0.25, 0.01
# In elements. Temporaries of this size stay in the CPU's cache, and add nothing to peak memory.
CHUNK = 2**16
_ROW, _LEAST_FP32_ENERGY = 2**11, 1e-20

# Longer axes are time, pixels or a vocabulary.
_MOST_CHANNELS = 4096
# A step this large between neighbouring scales starts a new group.
_GAP = 8
# So does this distance from a group's largest channel, once scales are well measured.
_SPAN = 256
_WELL_MEASURED = 16
# With fewer non-zero values, a channel is small by chance and not by nature.
_FEWEST_DENSE, _FEWEST_SPARSE = 3, 16
# Training leaves some channels at 1e-7 or 1e-30. Beside ordinary ones, they mean zero.
_DEAD = 1e-6


def relative_error(
    reference: Array, candidate: Array, floor: float = 0.0, masks: Iterable[Array] = ()
) -> float:
    """Return the L2 norm of the difference over that of `reference`.

    The reference counts as having a mean square of at least `floor`. A mask would outweigh the
    values beside it, so those are measured alone too, and the largest error is returned.
    """
    squares = signal = 0.0
    for first, second in in_chunks(reference, candidate):
        squares, signal = squares + energy(second - first), signal + energy(first)
    error = _norm_ratio(squares, max(signal, floor * reference.size))
    return max([error, *(relative_error(reference[~m], candidate[~m], floor) for m in masks)])


def in_chunks(*arrays: Array) -> Iterator[Any]:
    """Yield flat pieces of some arrays side by side, after broadcasting them."""
    return np.nditer(arrays, ("external_loop", "buffered", "zerosize_ok"), buffersize=CHUNK)


def energy(values: Array) -> float:
    """Return the sum of squares, accumulated in FP64."""
    flat = values.reshape(-1)
    if flat.dtype == FP32 and flat.size > _ROW:
        # Short sums in FP32 are as good, and five times as quick, unless the squares leave it.
        rows, rest = flat[flat.size % _ROW :].reshape(-1, _ROW), flat[: flat.size % _ROW]
        with np.errstate(all="ignore"):
            total = float(np.vecdot(rows, rows).sum(dtype=float))
        if _LEAST_FP32_ENERGY < total < math.inf:
            return total + energy(rest) if rest.size else total
    return float(np.einsum("i,i->", flat, flat, dtype=float))


def _norm_ratio(error: float, signal: float) -> float:
    if not signal:
        return math.inf if error else 0.0
    return math.sqrt(error / signal)


class TensorError(NamedTuple):
    """`error` is relative L2, and infinite where the shape differs or a value turned NaN or Inf.

    It leaves out the `saturated` elements: huge values that became Inf or were cut short. Whether
    those matter shows only later, since a Softmax, for one, cannot tell them from the real ones.
    """

    error: float
    saturated: Array | None = None


def is_numeric(values: Any) -> bool:
    return isinstance(values, np.ndarray) and values.dtype in dtypes.NUMBERS


def is_float_array(values: Any) -> TypeGuard[Array]:
    return isinstance(values, np.ndarray) and values.dtype in dtypes.FLOATS


def error_between(expected: Array, got: Array, carries_inf: bool = False) -> TensorError:
    """Compare two tensors. With `carries_inf`, any Inf of the right sign counts as saturated."""
    if expected.shape != got.shape:
        return TensorError(math.inf)
    if got.dtype not in dtypes.FLOATS:
        return TensorError(0.0 if np.array_equal(expected, got) else 1.0)
    with np.errstate(all="ignore"):
        if not expected.dtype == got.dtype == FP32:
            expected, got = expected.astype(float), got.astype(float)
        elif (error := _ordinary_error(expected, got)) is not None:
            return TensorError(error)
        return _error_beside_saturated(expected, got, carries_inf)


def _ordinary_error(expected: Array, got: Array) -> float | None:
    """Return the error in one pass over FP32 values, or None if any is extreme or may be a mask."""
    squares = signal = 0.0
    for first, second in in_chunks(expected, got):
        difference, part = second - first, float(first @ first)
        if part >= _STILL_LARGE**2 and (first.min() <= -_STILL_LARGE or first.max() >= _HUGE):
            return None
        squares, signal = squares + float(difference @ difference), signal + part
    fits_fp32 = signal > _LEAST_FP32_ENERGY and math.isfinite(signal + squares)
    return _norm_ratio(squares, signal) if fits_fp32 else None


def _error_beside_saturated(expected: Array, got: Array, carries_inf: bool) -> TensorError:
    same = (expected == got) | (np.isnan(expected) & np.isnan(got))
    wanted, reached = np.abs(expected), got * np.sign(expected)
    is_large = (wanted >= _HUGE) & (reached >= _STILL_LARGE)
    saturated = is_large & ~same & (np.isinf(got) | (wanted >= _CUT_SHORT * reached))
    if carries_inf:
        saturated |= ~same & (reached == math.inf)
    counted = np.isfinite(expected) & np.isfinite(got) & ~saturated
    marks = np.asarray(saturated) if saturated.any() else None
    if not (counted | same | saturated).all():
        return TensorError(math.inf, marks)
    expected, got = expected[counted], got[counted]
    return TensorError(relative_error(expected, got, masks=masks_in(expected)), marks)


def scaled(values: Array, exponent: int) -> Array:
    if not exponent:
        return values
    with np.errstate(over="ignore"):
        return np.asarray(values * 2.0**exponent)


def fit_scale(expected: Array, got: Array) -> tuple[int, TensorError]:
    """Return the exponent of a power of two that `got` was scaled by, and the error left."""
    plain = error_between(expected, got)
    is_close = plain.error < _PERHAPS_SCALED and plain.saturated is None
    if is_close or expected.shape != got.shape or got.dtype not in dtypes.FLOATS:
        return 0, plain
    finite = np.isfinite(expected) & np.isfinite(got)
    ratio = _norm_ratio(*(energy(each[finite].astype(float)) for each in (got, expected)))
    exponent = round(math.log2(ratio)) if 0 < ratio < math.inf else 0
    if not 0 < abs(exponent) <= _MOST_EXPONENT:
        return 0, plain
    fitted = error_between(scaled(expected, exponent), got)
    is_telling = got.size >= _MANY and plain.error >= _PERHAPS_SCALED
    fits = fitted.error < (_LOOSE_FIT if is_telling else _CLOSE_FIT)
    return (exponent, fitted) if fits else (0, plain)


class ChannelPool:
    """Pools errors over samples by channel, so that small channels cannot hide behind large ones.

    Channels are looked for on axis 1 and on the last axis.
    """

    def __init__(self, most_channels: int = _MOST_CHANNELS) -> None:
        self._most = most_channels
        # Rows: signal energy, error energy, non-zero values, values. None once the length varies.
        self._sums: dict[int, Array | None] = {}

    def add(self, reference: Array, candidate: Array) -> None:
        if not reference.ndim:
            return
        error, zeros = candidate - reference, reference == 0
        for axis in (1, -1) if reference.ndim > 2 else (-1,):
            length = reference.shape[axis]
            sums = self._sums.setdefault(axis, np.zeros((4, min(length, self._most))))
            if sums is None or sums.shape[1] != length:
                self._sums[axis] = None
            elif reference.size:
                shape = math.prod(reference.shape[:axis]), length, -1
                for row, values in enumerate((reference.reshape(shape), error.reshape(shape))):
                    sums[row] += np.einsum("ijk,ijk->j", values, values, dtype=float)
                sums[2:] += reference.size // length
                if zeros.any():
                    sums[2] -= zeros.reshape(shape).sum((0, 2))

    def worst(self) -> tuple[float, str]:
        """Return the largest error of a group, and the names of its channels."""
        groups = [
            (_norm_ratio(sums[1, group].sum(), sums[0, group].sum()), axis, group)
            for axis, sums in self._sums.items()
            if sums is not None
            for group in _groups(sums)
        ]
        error, axis, channels = max(groups, key=lambda group: group[0], default=(0.0, 0, []))
        shown = ", ".join(map(str, channels[:4])) + (", ..." if len(channels) > 4 else "")
        return error, f"channel{'s' if len(channels) > 1 else ''} {shown} of axis {axis}"


def _groups(sums: Array) -> list[list[int]]:
    signal, _, nonzero, values = sums
    is_dense = (nonzero == values) & (nonzero >= _FEWEST_DENSE)
    scale = np.sqrt(signal / np.maximum(nonzero, 1))
    is_alive = scale > _DEAD * min(scale.max(initial=0), 1)
    measured = np.flatnonzero((is_dense | (nonzero >= _FEWEST_SPARSE)) & is_alive)
    groups: list[list[int]] = []
    for channel in measured[np.argsort(-scale[measured], kind="stable")].tolist():
        is_alike = bool(groups) and scale[groups[-1][-1]] < _GAP * scale[channel]
        if is_alike and nonzero[channel] >= _WELL_MEASURED:
            is_alike = scale[groups[-1][0]] < _SPAN * scale[channel]
        if not is_alike:
            groups.append([])
        groups[-1].append(channel)
    return [sorted(group) for group in groups]
