"""Run an engine with Polygraphy, in a worker.

Polygraphy picks TensorRT or TensorRT-RTX from the environment when it is imported.
"""

import contextlib
import ctypes
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from polygraphy import cuda
from polygraphy.backend.trt import TrtRunner
from polygraphy.common import FormattedArray
from polygraphy.exception import PolygraphyException

from castguard.analysis.cost.layout import Kernel, kernels_of
from castguard.base import dtypes
from castguard.base.errors import NoCudaRuntime
from castguard.base.text import one_line
from castguard.targets.dla.building import DlaSettings
from castguard.targets.latency import median_milliseconds
from castguard.targets.tensorrt.builder import Builder, declared_name, type_name


class EngineRunner(Builder):
    def load(self, engine: Path, dla: DlaSettings | None) -> None:
        try:
            self._cuda = cuda.wrapper()
        except (OSError, PolygraphyException) as error:
            cause = "the CUDA runtime library, which runs engines, is missing"
            raise NoCudaRuntime(cause) from error
        self._runtime = self.trt.Runtime(self._logger)
        if dla is not None:
            self._runtime.DLA_core = dla.core
        self._engine = self._runtime.deserialize_cuda_engine(engine.read_bytes())
        if self._engine is None:
            raise self.refusal("the engine does not load")
        if (context := self._context()) is None:
            raise self.refusal("the engine does not start")
        self._runner = TrtRunner(context)
        with self._explained():
            self._runner.activate()

    def _context(self) -> Any:
        """Return a context with its final kernels. TensorRT-RTX would start on fallback ones."""
        if not self._is_rtx:
            return self._engine.create_execution_context()
        self._eager = self._engine.create_runtime_config()
        eager = self.trt.DynamicShapesKernelSpecializationStrategy.EAGER
        self._eager.dynamic_shapes_kernel_specialization_strategy = eager
        return self._engine.create_execution_context(self._eager)

    def run(self, feed: dict[str, Any]) -> dict[str, Any]:
        """Run the engine. Values pass as bytes, since Polygraphy has no NumPy type for BF16."""
        return {
            name: from_bytes(buffer.array, self._dtype(name), tuple(buffer.shape))
            for name, buffer in self._infer(self._as_bytes(feed)).items()
        }

    def latency(self, feed: dict[str, Any]) -> float:
        """Time an inference on the GPU's clock, without transfers, as trtexec does."""
        # This leaves the inputs on the GPU. A shape input stays in `buffers`, on the host.
        self._infer(buffers := self._as_bytes(feed))
        api, check, stream = self._cuda.handle, self._cuda.check, self._runner.stream.ptr
        start, end, milliseconds = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_float()

        def timed() -> float:
            check(api.cudaEventRecord(start, ctypes.c_void_p(stream)))
            if not self._runner.context.execute_async_v3(stream):
                raise self.refusal("the engine does not run")
            check(api.cudaEventRecord(end, ctypes.c_void_p(stream)))
            check(api.cudaEventSynchronize(end))
            check(api.cudaEventElapsedTime(ctypes.byref(milliseconds), start, end))
            return milliseconds.value / 1000

        with self._explained():
            for event in (start, end):
                check(api.cudaEventCreate(ctypes.byref(event)))
            median = median_milliseconds(timed)
        del buffers
        return median

    def kernels(self) -> list[Kernel]:
        inspector = self._engine.create_engine_inspector()
        text = inspector.get_engine_information(self.trt.LayerInformationFormat.JSON)
        return kernels_of(json.loads(text, strict=False)["Layers"])

    def _infer(self, buffers: dict[str, Any]) -> Any:
        with self._explained():
            if self._engine.num_optimization_profiles > 1:
                profiles = range(self._engine.num_optimization_profiles)
                self._runner.set_profile(max(profiles, key=lambda i: self._takes(i, buffers)))
            return self._runner.infer(buffers, check_inputs=False, return_raw_buffers=True)

    def _takes(self, profile: int, buffers: dict[str, Any]) -> bool:
        return all(
            least <= size <= most
            for name, buffer in buffers.items()
            for low, _, high in [self._engine.get_tensor_profile_shape(name, profile)]
            for least, size, most in zip(low, buffer.shape, high, strict=True)
        )

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        """Add the reason from TensorRT's log, which the user cannot see, to Polygraphy's errors."""
        try:
            yield
        except PolygraphyException as error:
            raise self.refusal(one_line(error).split(". ")[0]) from error

    def _as_bytes(self, feed: dict[str, Any]) -> dict[str, Any]:
        # The engine's own types, since it reads FP64 as FP32.
        engine, buffers = self._engine, {}
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            if engine.get_tensor_mode(name) == self.trt.TensorIOMode.INPUT:
                values = feed[name if name in feed else declared_name(name)]
                typed = np.ascontiguousarray(dtypes.convert(values, self._dtype(name)))
                buffers[name] = FormattedArray(typed.reshape(-1).view(np.uint8), values.shape)
        return buffers

    def _dtype(self, name: str) -> dtypes.DType:
        kind = type_name(self._engine.get_tensor_dtype(name))
        return dtypes.BY_NAME[kind] if kind in dtypes.BY_NAME else np.dtype(kind)


def from_bytes(buffer: dtypes.Array, dtype: dtypes.DType, shape: tuple[int, ...]) -> dtypes.Array:
    """Copy the values out of one of the runner's buffers, which may be longer and is reused."""
    return buffer.reshape(-1)[: math.prod(shape) * dtype.itemsize].view(dtype).reshape(shape).copy()
