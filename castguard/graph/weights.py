"""Constant values that are read and converted on demand, and shared between copies of a graph."""

import math
import weakref
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import onnx
import onnx.parser
import onnx_graphsurgeon as gs
import onnxruntime as ort
from onnx import numpy_helper
from onnx_graphsurgeon.ir.tensor import LazyValues

from castguard.base import dtypes
from castguard.base.dtypes import FP16, FP32, Array, DType
from castguard.base.threads import in_parts
from castguard.graph import walk

# Shape inference reads small constants (axes, shapes, scales), so those stay in the protobuf.
LARGE_BYTES = 1024
_WORTH_A_THREAD_BYTES, _MOST_READERS = 2**20, 4
# Larger models are read again for each step that needs them, to save memory and not time.
WORTH_HOLDING_BYTES = 2**30

_WORTH_A_SESSION = 2**11
# In elements: enough to hide the cost of a call, and few enough to stay in the cache.
_CHUNK = 2**17


class Weight(LazyValues):
    """An immutable array. It is in memory only while the result of `read` is referenced."""

    def __init__(self, dtype: DType, shape: tuple[int, ...], fetch: Callable[[], Array]) -> None:
        self.dtype = dtype
        self.shape = shape
        self.size = math.prod(shape)
        self.nbytes = dtypes.stored_bytes(dtype, self.size)
        self._fetch = fetch
        self._alive: Callable[[], Array | None] = lambda: None
        # The weight that this one is a multiple of.
        self._unscaled: Weight | None = None
        self._extent: tuple[float, float] | None = None
        self._converted: dict[DType, Weight] = {}

    @classmethod
    def of(cls, values: Array) -> "Weight":
        return cls(values.dtype, values.shape, lambda: values)

    @property
    def is_large(self) -> bool:
        """Whether it is kept out of the protobuf when a graph is exported."""
        return self.nbytes >= LARGE_BYTES and is_raw(self.dtype)

    def read(self) -> Array:
        """Return the values. They are shared with other readers, so never write to them."""
        values = self._alive()
        if values is None:
            values = np.asarray(self._fetch(), order="C")
            self._alive = weakref.ref(values)
        return values

    def load(self) -> Array:
        """Return a private copy that a pass may edit, for GraphSurgeon's `Constant.values`."""
        return self.read().copy()

    def astype(self, dtype: DType) -> "Weight":
        """Return this weight in another type. A narrowed copy stays in memory while this does."""
        if dtype == self.dtype:
            return self
        if dtype not in self._converted:
            kept: list[Array] = []

            def fetch() -> Array:
                held = (self._unscaled or self)._alive()
                # A copy of the list, since another thread may clear it.
                values, *_ = kept.copy() or [convert_quickly(self.read(), dtype)]
                if held is not None and not kept and dtype.itemsize < self.dtype.itemsize:
                    kept.append(values)
                    weakref.finalize(held, kept.clear)
                return values

            converted = self._converted[dtype] = Weight(dtype, self.shape, fetch)
            if self._extent is not None and dtype in dtypes.FLOATS:
                low, high = dtypes.convert(np.array(self._extent), dtype).astype(float).tolist()
                converted._extent = (low, high)
            if dtype.itemsize > self.dtype.itemsize:
                converted._converted[self.dtype] = self
        return self._converted[dtype]

    def scaled(self, exponent: int) -> "Weight":
        """Return this weight times 2**exponent."""
        factor = 2.0**exponent
        scaled = Weight(self.dtype, self.shape, lambda: self.read() * factor)
        scaled._unscaled = self._unscaled or self
        if self._extent is not None:
            scaled._extent = (self._extent[0] * factor, self._extent[1] * factor)
        return scaled

    def transposed(self, order: Sequence[int]) -> "Weight":
        shape = tuple(self.shape[axis] for axis in order)
        return Weight(self.dtype, shape, lambda: self.read().transpose(order))

    def extent(self) -> tuple[float, float]:
        """Return the least and greatest value."""
        if self._extent is None:
            values = self.read()
            if values.dtype in dtypes.LOW_PRECISION:
                values = values.astype(np.float32)
            self._extent = (values.min().item(), values.max().item()) if self.size else (0, 0)
        return self._extent


def is_raw(dtype: DType) -> bool:
    """Whether weights of this type can be read and written as plain bytes."""
    return dtype in dtypes.NUMBERS or dtypes.is_narrow(dtype)


def packed(values: Array) -> Array:
    """Return the bytes that ONNX stores for these values. Two INT4 values share a byte."""
    if dtypes.bits(values.dtype) < 8:
        return np.frombuffer(numpy_helper.from_array(values).raw_data, np.uint8)
    return values.reshape(-1).view(np.uint8)


def weight_of(constant: gs.Constant) -> Weight:
    """Return a constant's weight, without the copy that `constant.values` makes."""
    weight = constant._values
    if not isinstance(weight, Weight):
        weight = constant._values = Weight.of(constant.values)
    return weight


def weight_bytes(graph: gs.Graph) -> int:
    return sum(weight_of(constant).nbytes for constant in walk.all_constants(graph))


def read_all(weights: Iterable[Weight]) -> dict[Weight, Array]:
    """Read these weights, in threads if they are big: reading and converting release the GIL."""
    distinct = list(dict.fromkeys(weights))
    threads = min(sum(each.nbytes for each in distinct) // _WORTH_A_THREAD_BYTES, _MOST_READERS)
    parts = in_parts(lambda part: {w: w.read() for w in distinct[part]}, len(distinct), threads)
    return dict(ChainMap(*parts))


@contextmanager
def weights_in_memory(graph: gs.Graph) -> Iterator[None]:
    """Keep the weights in memory, so that each session or trial need not read them again."""
    constants = walk.all_constants(graph) if weight_bytes(graph) <= WORTH_HOLDING_BYTES else []
    held = read_all(map(weight_of, constants))
    yield
    held.clear()


def scalar_of(tensor: gs.Tensor | None) -> float | None:
    """Return the value of a numeric constant with one element, or None for any other tensor."""
    if not isinstance(tensor, gs.Constant):
        return None
    weight = weight_of(tensor)
    return weight.read().item() if weight.size == 1 and weight.dtype in dtypes.NUMBERS else None


def convert_quickly(values: Array, dtype: DType) -> Array:
    """Do what `dtypes.convert` does, with ONNX Runtime's Cast, since NumPy's FP16 is slow."""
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
