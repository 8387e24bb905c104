"""Element types and their limits."""

from functools import cache
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from onnx import helper

Array: TypeAlias = np.ndarray[Any, Any]
DType: TypeAlias = np.dtype[Any]

FP64: DType = np.dtype(np.float64)
FP32: DType = np.dtype(np.float32)
FP16: DType = np.dtype(np.float16)
BF16: DType = np.dtype(ml_dtypes.bfloat16)
INT64: DType = np.dtype(np.int64)
INT32: DType = np.dtype(np.int32)
BOOL: DType = np.dtype(np.bool_)

BY_NAME = {"fp64": FP64, "fp32": FP32, "fp16": FP16, "bf16": BF16}
# Sets, because NumPy reads `dtype == None` as `dtype == float64`.
LOW_PRECISION = frozenset({FP16, BF16})
PLANNED = frozenset({FP32, FP16, BF16})
FLOATS = frozenset(BY_NAME.values())
INTEGERS = frozenset(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))
# The types that NumPy and ONNX Runtime both compute on. See also `is_narrow`.
NUMBERS = FLOATS | INTEGERS | {BOOL}

_NAMES = {dtype: name for name, dtype in BY_NAME.items()}


def name_of(dtype: DType | None) -> str:
    if dtype is None:
        return "unknown"
    return "string" if dtype.kind in "OUS" else _NAMES.get(dtype) or dtype.name


@cache
def to_onnx(dtype: DType) -> int:
    return int(helper.np_dtype_to_tensor_dtype(dtype))


@cache
def from_onnx(code: int) -> DType:
    return np.dtype(helper.tensor_dtype_to_np_dtype(code))


def is_integer(dtype: DType | None) -> bool:
    """Whether this is any integer type, the 4-bit ones included."""
    return dtype is not None and "int" in dtype.name


def is_float(dtype: DType | None) -> bool:
    """Whether this is any floating-point type, the 8-bit ones included."""
    return dtype is not None and "float" in dtype.name


@cache
def is_narrow(dtype: DType) -> bool:
    """Whether this is a storage type of 8 bits or fewer that NumPy lacks, such as FP8 or INT4."""
    return dtype not in NUMBERS and (is_integer(dtype) or is_float(dtype)) and dtype.itemsize == 1


@cache
def bits(dtype: DType) -> int:
    """Return the bits that one element takes in a file or an engine. NumPy gives INT4 a byte."""
    if not is_narrow(dtype):
        return 8 * dtype.itemsize
    return int((ml_dtypes.iinfo(dtype) if is_integer(dtype) else ml_dtypes.finfo(dtype)).bits)


def stored_bytes(dtype: DType, count: int) -> int:
    """Return the bytes that `count` elements take when they are packed."""
    return (count * bits(dtype) + 7) // 8


@cache
def limits(dtype: DType) -> tuple[float, float]:
    """Return the least and greatest finite values. Integer limits are exact Python integers."""
    if dtype.kind == "b":
        return 0, 1
    if is_integer(dtype):
        whole = ml_dtypes.iinfo(dtype)
        return int(whole.min), int(whole.max)
    real = ml_dtypes.finfo(dtype)
    return float(real.min), float(real.max)


@cache
def smallest_normal(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype).smallest_normal)


@cache
def epsilon(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype).eps)


def exact_limits(source: DType, target: DType) -> tuple[float, float]:
    """Return the widest interval that fits `target` and whose ends are exact in `source`.

    2147483647 is not an FP32 number: it rounds up to 2**31, which overflows INT32.
    """
    (source_low, source_high), (target_low, target_high) = limits(source), limits(target)
    low, high = max(source_low, target_low), min(source_high, target_high)
    return _toward_zero(low, source), _toward_zero(high, source)


def _toward_zero(value: float, dtype: DType) -> float:
    if not is_float(dtype):
        return int(value)
    whole = abs(int(value))
    spare_bits = max(whole.bit_length() - ml_dtypes.finfo(dtype).nmant - 1, 0)
    return float(whole >> spare_bits << spare_bits) * (-1 if value < 0 else 1)


def convert(values: Array, dtype: DType) -> Array:
    """Round to nearest, keeping signs. Overflow gives Inf, as a Cast does."""
    with np.errstate(over="ignore", invalid="ignore"):
        return values.astype(dtype, copy=False)
