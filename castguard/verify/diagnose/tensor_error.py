"""How far one of a candidate's tensors is from the reference's."""

import math
from typing import Any, NamedTuple

import numpy as np

from castguard.base import dtypes
from castguard.base.dtypes import FP32, Array
from castguard.verify.criteria import energy, ratio_of_energies, relative_error

# From here on a value may only stand for "very large", as in a mask; converters clamp to 1e4.
_HUGE = 1e4
_STILL_LARGE = 1e3
_CUT_SHORT = 1.5
_ONLY_A_MASK = 1e9
# An FP32 sum of squares below this has lost its smallest terms.
_LEAST_ENERGY = 1e-25
# Any power of two but 1 leaves an error of at least a half.
_PERHAPS_SCALED = 0.3
# Rescaling stops at 2**40, and a square doubles that.
_MOST_EXPONENT = 80
# A few values, or a mask's two, are near some power-of-two multiple by chance.
_MANY, _LOOSE_FIT, _CLOSE_FIT = 16, 0.25, 0.01
_CHUNK = 2**17


class TensorError(NamedTuple):
    """`error` is relative L2, and infinite where the shape differs or a value turned NaN or Inf.

    It leaves out the `saturated` elements: huge values that became Inf or were cut short. Whether
    those matter shows only later, since a Softmax, for one, cannot tell them from the real ones.
    """

    error: float
    saturated: Array | None = None


def is_numeric(values: Any) -> bool:
    return isinstance(values, np.ndarray) and values.dtype in dtypes.NUMBERS


def error_between(expected: Array, got: Array, carries_inf: bool = False) -> TensorError:
    """Compare two tensors. With `carries_inf`, any Inf of the right sign counts as saturated."""
    if expected.shape != got.shape:
        return TensorError(math.inf)
    if got.dtype not in dtypes.FLOATS:
        return TensorError(0.0 if np.array_equal(expected, got) else 1.0)
    with np.errstate(all="ignore"):
        if expected.dtype == got.dtype == FP32:
            error, signal = _energies(expected, got)
            is_plain = signal < _HUGE**2 or max(-expected.min(), expected.max()) < _HUGE
            if is_plain and signal > _LEAST_ENERGY and math.isfinite(error):
                return TensorError(ratio_of_energies(error, signal))
        return _careful_error(expected.astype(float), got.astype(float), carries_inf)


def _energies(expected: Array, got: Array) -> tuple[float, float]:
    """Of the difference and of `expected`, without a temporary of their size."""
    first, second = expected.reshape(-1), got.reshape(-1)
    chunks = [slice(start, start + _CHUNK) for start in range(0, first.size, _CHUNK)]
    error = sum(energy(second[chunk] - first[chunk]) for chunk in chunks)
    return error, sum(energy(first[chunk]) for chunk in chunks)


def _careful_error(expected: Array, got: Array, carries_inf: bool) -> TensorError:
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
    # A mask that both have would outweigh the scores beside it.
    beside_mask = counted & ~(is_large & (expected < 0))
    return TensorError(
        max(relative_error(expected[at], got[at]) for at in (counted, beside_mask)), marks
    )


def looks_like_a_mask(saturated: Array) -> bool:
    """Whether the values that should be in the saturated places only stand for "very large"."""
    least, most = float(saturated.min()), float(saturated.max())
    is_one_number = saturated.size > 1 and most - least <= _CLOSE_FIT * abs(least)
    return most <= -_ONLY_A_MASK or (is_one_number and (most < 0 or least >= _ONLY_A_MASK))


def scaled(values: Array, exponent: int) -> Array:
    if not exponent:
        return values
    with np.errstate(over="ignore"):
        return np.asarray(values * 2.0**exponent)


def fit_scale(expected: Array, got: Array) -> tuple[int, TensorError]:
    """The power of two that a converter has multiplied the tensor by, and the error left."""
    plain = error_between(expected, got)
    is_close = plain.error < _PERHAPS_SCALED and plain.saturated is None
    if is_close or expected.shape != got.shape or got.dtype not in dtypes.FLOATS:
        return 0, plain
    finite = np.isfinite(expected) & np.isfinite(got)
    ratio = ratio_of_energies(*(energy(each[finite].astype(float)) for each in (got, expected)))
    if (
        not 0 < ratio < math.inf
        or not 0 < abs(exponent := round(math.log2(ratio))) <= _MOST_EXPONENT
    ):
        return 0, plain
    fitted = error_between(scaled(expected, exponent), got)
    is_telling = got.size >= _MANY and plain.error >= _PERHAPS_SCALED
    fits = fitted.error < (_LOOSE_FIT if is_telling else _CLOSE_FIT)
    return (exponent, fitted) if fits else (0, plain)
