"""Convert large weights quickly."""

from functools import cache
from typing import Any

import onnx.parser
import onnxruntime as ort

from castguard import dtypes
from castguard.dtypes import Array, DType

_WORTH_A_SESSION = 2**16
_TO_FP16 = """<ir_version: 9, opset_import: ["": 19]>
round (float[N] x) => (float16[N] y) { y = Cast<to=10>(x) }"""


def convert_weight(values: Array, dtype: DType) -> Array:
    """The same result as NumPy's, which rounds to FP16 in software and is many times slower."""
    if (values.dtype, dtype) != (dtypes.FP32, dtypes.FP16) or values.size < _WORTH_A_SESSION:
        return dtypes.convert(values, dtype)
    rounded: Array = _session().run(None, {"x": values.reshape(-1)})[0]
    return rounded.reshape(values.shape)


@cache
def _session() -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.enable_cpu_mem_arena = 1, False
    model = onnx.parser.parse_model(_TO_FP16).SerializeToString()
    return ort.InferenceSession(model, options, ["CPUExecutionProvider"])
