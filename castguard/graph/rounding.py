"""Convert large arrays quickly. NumPy does FP16 in software, slower than most ops run."""

from functools import cache
from typing import Any

import numpy as np
import onnx.parser
import onnxruntime as ort

from castguard.base import dtypes
from castguard.base.dtypes import FP16, FP32, Array, DType

_WORTH_A_SESSION = 2**11
# In elements: enough to hide the cost of a call, and few enough to stay in the cache.
_CHUNK = 2**17


def convert_quickly(values: Array, dtype: DType) -> Array:
    """Return the same as `dtypes.convert`, using ONNX Runtime's Cast between FP16 and FP32."""
    if {values.dtype, dtype} != {FP16, FP32} or values.size < _WORTH_A_SESSION:
        return dtypes.convert(values, dtype)
    result = np.empty(values.shape, dtype)
    session, source, target = _cast(values.dtype, dtype), values.reshape(-1), result.reshape(-1)
    for start in range(0, values.size, _CHUNK):
        chunk = slice(start, start + _CHUNK)
        (target[chunk],) = session.run(None, {"x": source[chunk]})
    return result


def round_through(values: Array, dtype: DType) -> Array:
    """Round the values to `dtype`, and return them in FP32."""
    result = np.empty(values.shape, FP32)
    source, target = values.reshape(-1), result.reshape(-1)
    for start in range(0, values.size, _CHUNK):
        chunk = slice(start, start + _CHUNK)
        target[chunk] = convert_quickly(convert_quickly(source[chunk], dtype), FP32)
    return result


@cache
def _cast(source: DType, target: DType) -> Any:
    names = {FP16: "float16", FP32: "float"}
    model = onnx.parser.parse_model(
        f"""<ir_version: 9, opset_import: ["": 19]>
        cast ({names[source]}[N] x) => ({names[target]}[N] y)
        {{ y = Cast<to={dtypes.to_onnx(target)}>(x) }}"""
    )
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
