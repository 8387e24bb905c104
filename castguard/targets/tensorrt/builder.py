"""Build and run engines. No other file imports TensorRT, TensorRT-RTX or Polygraphy.

This runs in a worker, unless a transform in the caller's process has to see the network.
Polygraphy picks TensorRT or TensorRT-RTX from the environment when it is imported.
"""

import contextlib
import ctypes
import importlib
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from castguard.analysis.cost.layout import LOGGED, EngineLayout, Kernel, kernels_of, parse_log
from castguard.base import dtypes
from castguard.base.errors import GraphError, IncompleteProfile, NoCudaRuntime, Refusal
from castguard.base.options import BuilderOptions
from castguard.base.text import one_line
from castguard.targets.dla.building import DlaSettings
from castguard.targets.latency import median_milliseconds
from castguard.targets.tensorrt import builder_flags
from castguard.targets.tensorrt.profile import Profile, ShapeRange

Transform = Callable[[Any], object]

_TYPE_NAMES = {"FLOAT": "fp32", "HALF": "fp16"}
_HEAVY_LAYERS = ("MATRIX_MULTIPLY", "CONVOLUTION", "DECONVOLUTION")
_PLACE_IN_SOURCE = re.compile(r" In \w+ at \S+:\d+")
_PARSING = "Parsing node: "
_NODE_OF_LAYER = re.compile(r"\[ONNX Layer: (.*)\]", re.S)


@dataclass(frozen=True)
class Settings:
    profiles: list[Profile]
    options: BuilderOptions
    dla: DlaSettings | None
    timing_cache: Path
    # TensorRT-RTX builds for every RTX GPU, unless it is told to build for this one.
    for_this_gpu: bool = False


@dataclass(frozen=True)
class Port:
    name: str
    type: str
    # -1 where a size is free.
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Built:
    """Facts about an engine that was built, and the network that it was built from."""

    bytes: int
    tf32: bool
    inputs: list[Port]
    outputs: list[Port]
    profiles: list[Profile]
    heavy_layers: dict[str, int]
    # The nodes that became elementwise layers. A Clip among them was split into Max and Min.
    elementwise_nodes: frozenset[str]
    # The errors and warnings that TensorRT logged.
    messages: list[str]
    # The final kernels, if TensorRT logged them in a form that could be read.
    layout: EngineLayout | None = None
    # Why it was built for one shape, and not for the range that was inferred.
    profile_warning: str | None = None


class Builder:
    def __init__(self, name: str, plugins: tuple[str, ...]) -> None:
        self.trt, self._is_rtx = importlib.import_module(name.replace("-", "_")), "rtx" in name
        self._logger, self._log = _logger(self.trt)
        self.trt.init_libnvinfer_plugins(self._logger, "")
        for path in plugins:
            self._load_plugins(path)

    def _load_plugins(self, path: str) -> None:
        """Load a plugin library. An older one registers itself; a newer one lists its plugins."""
        library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
        if hasattr(library, "getCreators") or hasattr(library, "getPluginCreators"):
            self.trt.get_plugin_registry().load_library(path)

    def version(self) -> str:
        return str(self.trt.__version__)

    def dla_cores(self) -> int:
        return int(self._new_builder().num_DLA_cores)

    def messages(self) -> list[str]:
        """Return the errors and warnings since the last build began, each once."""
        return list(dict.fromkeys(f"{severity}: {text}" for severity, text in self._log))

    def refusal(self, what: str) -> GraphError:
        """Return an error that says `what`, with the first reason that TensorRT logged."""
        errors = (text for severity, text in self._log if severity == "error")
        return GraphError(
            f"{what}: {_PLACE_IN_SOURCE.sub('', next(errors, 'no reason was logged'))}"
        )

    def _new_builder(self) -> Any:
        try:
            return self.trt.Builder(self._logger)
        except TypeError as error:  # The bindings' answer to a null pointer.
            raise self.refusal("the builder does not start") from error

    def build(
        self, model: Path, engine: Path, settings: Settings, transform: Transform | None = None
    ) -> Built:
        trt = self.trt
        self._log.clear()
        self._logger.layout_messages.clear()
        self._logger.open_nodes.clear()
        builder = self._new_builder()
        # TensorRT 11 types every network strongly, and may drop the flag.
        strong = getattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
        network = builder.create_network(0 if strong is None else 1 << int(strong))
        config = self._configure(builder, settings)
        # The parser owns the weights, so it has to live until the engine is built.
        parser = trt.OnnxParser(network, self._logger)
        if settings.dla is not None:
            parser.set_builder_config(config)
            for flag in settings.dla.parser_flags():
                parser.set_flag(getattr(trt.OnnxParserFlag, flag))
        if not parser.parse_from_file(str(model)):
            raise _parser_refusal(parser, self._logger.open_nodes)
        if transform is not None:
            transform(network)
        profiles = [_add_profile(builder, config, network, each) for each in settings.profiles]
        serialized = builder.build_serialized_network(network, config)
        if serialized is None:
            raise self.refusal("the build failed")
        engine.write_bytes(serialized)
        if not self._is_rtx:
            settings.timing_cache.write_bytes(config.get_timing_cache().serialize())
        return Built(
            serialized.nbytes,
            config.get_flag(trt.BuilderFlag.TF32),
            [_port(network.get_input(index)) for index in range(network.num_inputs)],
            [_port(network.get_output(index)) for index in range(network.num_outputs)],
            profiles,
            dict(Counter(_heavy_types(network))),
            frozenset(_elementwise_nodes(network)),
            self.messages(),
            parse_log(self._logger.layout_messages),
        )

    def _configure(self, builder: Any, settings: Settings) -> Any:
        trt, config = self.trt, builder.create_builder_config()
        builder_flags.configure(config, trt, settings.options)
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
        if settings.dla is not None:
            settings.dla.configure(config, trt)
        if not self._is_rtx:
            earlier = settings.timing_cache.read_bytes() if settings.timing_cache.exists() else b""
            # The config only points at its cache.
            self._cache = config.create_timing_cache(earlier)
            config.set_timing_cache(self._cache, ignore_mismatch=False)
        elif settings.for_this_gpu:
            config.num_compute_capabilities = 1
            config.set_compute_capability(trt.ComputeCapability.CURRENT, 0)
        return config


def type_name(dtype: Any) -> str:
    return _TYPE_NAMES.get(dtype.name, str(dtype.name).lower())


@cache
def _logger(trt: Any) -> tuple[Any, list[tuple[str, str]]]:
    """Return the one logger and its entries. TensorRT keeps its first logger for good."""
    entries: list[tuple[str, str]] = []

    def log(self: Any, severity: Any, message: str) -> None:
        if int(severity) <= int(trt.ILogger.WARNING):
            kind = "warning" if severity == trt.ILogger.WARNING else "error"
            entries.append((kind, one_line(message, 400)))
        elif message.startswith(LOGGED):
            self.layout_messages.append(message)
        elif message.startswith(_PARSING):
            self.open_nodes.append(message.removeprefix(_PARSING))
        elif self.open_nodes and message.startswith(f"{self.open_nodes[-1]} outputs:"):
            self.open_nodes.pop()

    members = {"log": log, "layout_messages": [], "open_nodes": []}
    return type("Logger", (trt.ILogger,), members)(), entries


def _parser_refusal(parser: Any, open_nodes: list[str]) -> Refusal:
    """Return the first complaint. If it has no node, that is the "NAME [OP]" begun last."""
    if not parser.num_errors:
        return Refusal("the parser refused the model")
    error = parser.get_error(0)
    name, op = error.node_name(), error.node_operator()
    if open_nodes and not name:
        name, _, op = open_nodes[-1].removesuffix("]").rpartition(" [")
    where = f"node {name!r} ({op})" if name else "the model"
    # Where a check has no message, the description is its condition: "false".
    reasons = [error.code().name.lower().replace("_", " "), one_line(error.desc(), 300)]
    cause = ": ".join([where, *(reason for reason in reasons if reason != "false")])
    return Refusal(f"the parser refused {cause}", name or None)


def _add_profile(builder: Any, config: Any, network: Any, wanted: Profile) -> Profile:
    """Add a profile to the config, and return the part of `wanted` that the network needs."""
    profile, used = builder.create_optimization_profile(), Profile({}, {})
    for tensor in map(network.get_input, range(network.num_inputs)):
        if tensor.is_shape_tensor:
            used.values[tensor.name] = span = _span_of(tensor.name, wanted.values, "values")
            profile.set_shape_input(tensor.name, *map(list, span))
        elif -1 in tuple(tensor.shape):
            used.shapes[tensor.name] = span = _span_of(tensor.name, wanted.shapes, "shapes")
            profile.set_shape(tensor.name, *span)
    config.add_optimization_profile(profile)
    return used


def _span_of(name: str, spans: dict[str, ShapeRange], what: str) -> ShapeRange:
    if (span := spans.get(name) or spans.get(declared_name(name))) is None:
        raise IncompleteProfile(f"the profile needs the {what} of the input {name!r}")
    return span


def declared_name(name: str) -> str:
    """Return an input's name in the model. The parser renames one that is also an output."""
    return name.removeprefix("__")


def _port(tensor: Any) -> Port:
    return Port(tensor.name, type_name(tensor.dtype), tuple(tensor.shape))


def _heavy_types(network: Any) -> Iterator[str]:
    """Yield each heavy layer's type, looking through a fused Cast or DQ on its operands."""
    origins: dict[str, str] = {}
    for layer in network:
        kind = layer.type.name
        if kind in ("CAST", "DEQUANTIZE"):
            origins[layer.get_output(0).name] = type_name(layer.get_input(0).dtype)
        elif kind == "SHUFFLE" and (source := layer.get_input(0).name) in origins:
            origins[layer.get_output(0).name] = origins[source]
        elif kind in _HEAVY_LAYERS:
            made = type_name(layer.get_output(0).dtype)
            operands = map(layer.get_input, range(min(layer.num_inputs, 2)))
            fed = {origins.get(operand.name) for operand in operands}
            if fed in ({"int8"}, {"fp8"}):
                yield str(*fed)
            else:
                yield "fp16 with fp32 sums" if made == "fp32" and fed == {"fp16"} else made


def _elementwise_nodes(network: Any) -> Iterator[str]:
    for layer in network:
        if layer.type.name == "ELEMENTWISE" and (match := _NODE_OF_LAYER.match(layer.metadata)):
            yield match[1]


class EngineRunner(Builder):
    """A builder that also runs one engine, with Polygraphy."""

    def load(self, engine: Path, dla: DlaSettings | None) -> None:
        from polygraphy.backend.trt import TrtRunner

        self._cuda = _cuda_runtime()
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
        cuda, check, stream = self._cuda.handle, self._cuda.check, self._runner.stream.ptr
        start, end, milliseconds = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_float()

        def timed() -> float:
            check(cuda.cudaEventRecord(start, ctypes.c_void_p(stream)))
            if not self._runner.context.execute_async_v3(stream):
                raise self.refusal("the engine does not run")
            check(cuda.cudaEventRecord(end, ctypes.c_void_p(stream)))
            check(cuda.cudaEventSynchronize(end))
            check(cuda.cudaEventElapsedTime(ctypes.byref(milliseconds), start, end))
            return milliseconds.value / 1000

        with self._explained():
            for event in (start, end):
                check(cuda.cudaEventCreate(ctypes.byref(event)))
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
        from polygraphy.exception import PolygraphyException

        try:
            yield
        except PolygraphyException as error:
            raise self.refusal(one_line(error).split(". ")[0]) from error

    def _as_bytes(self, feed: dict[str, Any]) -> dict[str, Any]:
        from polygraphy.common import FormattedArray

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


def _cuda_runtime() -> Any:
    from polygraphy import cuda
    from polygraphy.exception import PolygraphyException

    try:
        return cuda.wrapper()
    except (OSError, PolygraphyException) as error:
        raise NoCudaRuntime("the CUDA runtime library, which runs engines, is missing") from error


def from_bytes(buffer: dtypes.Array, dtype: dtypes.DType, shape: tuple[int, ...]) -> dtypes.Array:
    """Copy the values out of one of the runner's buffers, which may be longer and is reused."""
    return buffer.reshape(-1)[: math.prod(shape) * dtype.itemsize].view(dtype).reshape(shape).copy()
