"""Round and widen every tensor of a run. NumPy does FP16 in software, slower than most ops run."""

from functools import cache
from typing import Any

import numpy as np
import onnx.parser
import onnx_graphsurgeon as gs

from castguard import dtypes
from castguard.dtypes import FP16, FP32, Array
from castguard.graph import ops, walk
from castguard.probes.gaps import is_numeric
from castguard.runtime.session import open_session

_WORTH_A_SESSION = 2**11
_HEADER = '<ir_version: 9, opset_import: ["": 19]>'
_ROUND = "round (float[N] x) => (float[N] y) { h = Cast<to=10>(x) y = Cast<to=1>(h) }"
_WIDEN = "widen (float16[N] x) => (float[N] y) { y = Cast<to=1>(x) }"


def rounded(values: Any, tensor: gs.Tensor) -> Any:
    """What `tensor` holds of these exact FP32 values, in FP32 again."""
    if tensor.dtype is None or tensor.dtype not in dtypes.LOW or not is_numeric(values):
        return values
    maker = walk.producer(tensor)
    if maker is not None and ops.carried_inputs(maker):
        return values
    if tensor.dtype == FP16 and values.size >= _WORTH_A_SESSION:
        return _through(_ROUND, values)
    return widened(dtypes.convert(values, tensor.dtype))


def widened(values: Any) -> Any:
    if not isinstance(values, np.ndarray) or values.dtype not in dtypes.LOW:
        return values
    if values.dtype == FP16 and values.size >= _WORTH_A_SESSION:
        return _through(_WIDEN, values)
    return dtypes.convert(values, FP32)


def _through(graph: str, values: Array) -> Array:
    result: Array = _session(graph).run(None, {"x": values.reshape(-1)})[0]
    return result.reshape(values.shape)


@cache
def _session(graph: str) -> Any:
    return open_session(onnx.parser.parse_model(f"{_HEADER} {graph}"), threads=1)
