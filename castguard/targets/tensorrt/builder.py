"""Build an engine. No other file but the runner imports TensorRT or TensorRT-RTX.

Each build has a worker of its own, unless a transform in the caller's process has to see the
network. So nothing heavy is imported here, not even NumPy.
"""

import ctypes
import importlib
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from castguard.analysis.cost.layout import LOGGED, EngineLayout, parse_log
from castguard.base.errors import GraphError, IncompleteProfile, Refusal
from castguard.base.options import BuilderOptions
from castguard.base.text import one_line
from castguard.targets.dla.building import DlaSettings
from castguard.targets.tensorrt import builder_flags
from castguard.targets.tensorrt.shapes import Profile, ShapeRange

Transform = Callable[[Any], object]

_TYPE_NAMES = {"FLOAT": "fp32", "HALF": "fp16"}
_HEAVY_LAYERS = ("MATRIX_MULTIPLY", "CONVOLUTION", "DECONVOLUTION")
_PLACE_IN_SOURCE = re.compile(r" In \w+ at \S+:\d+")
# A thread's default stack may be smaller than that of the main one, in which others build.
_STACK_BYTES = 2**26
_SEVERITIES = {0: "error", 1: "error", 2: "warning"}
_PARSING, _SERIALIZING = "Parsing node: ", re.compile(r"Adding \d+ engine\(s\) to plan file")
_NODE_OF_LAYER = re.compile(r"\[ONNX Layer: (.*)\]", re.S)


class Settings(NamedTuple):
    profiles: list[Profile]
    options: BuilderOptions
    dla: DlaSettings | None
    timing_cache: Path
    # TensorRT-RTX builds for every RTX GPU, unless it is told to build for this one.
    for_this_gpu: bool


class Port(NamedTuple):
    name: str
    type: str
    # -1 where a size is free.
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Built:
    """Facts about an engine that was built, and the network that it was built from."""

    # None if it was not serialized.
    bytes: int | None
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
    layout: EngineLayout | None
    # Whether the first range that was asked for had to be given up.
    is_narrowed: bool = False
    # Why it was built for one shape, and not for the range that was inferred.
    profile_warning: str | None = None


class Builder:
    """Loads TensorRT with its plugins, and reads its log. It serves a single build."""

    def __init__(self, name: str, plugins: tuple[str, ...]) -> None:
        self.trt, self._is_rtx = importlib.import_module(name.replace("-", "_")), "rtx" in name
        self._messages: list[str] = []
        self._layout_messages: list[str] = []
        # The "NAME [OP]" of each node that the parser has begun and not finished.
        self._open_nodes: list[str] = []
        self._compiled: threading.Event | None = None
        self._logger = _logger(self.trt)
        self._logger.record = self._record
        self.trt.init_libnvinfer_plugins(self._logger, "")
        for path in plugins:
            # An older library registers itself as it loads. A newer one lists its plugins.
            library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
            if hasattr(library, "getCreators") or hasattr(library, "getPluginCreators"):
                self.trt.get_plugin_registry().load_library(path)

    def _record(self, severity: Any, message: str) -> None:
        if kind := _SEVERITIES.get(int(severity)):
            self._messages.append(f"{kind}: {one_line(message, 400)}")
        elif message.startswith(LOGGED):
            self._layout_messages.append(message)
        elif message.startswith(_PARSING):
            self._open_nodes.append(message.removeprefix(_PARSING))
        elif self._open_nodes and message.startswith(f"{self._open_nodes[-1]} outputs:"):
            self._open_nodes.pop()
        elif self._compiled and _SERIALIZING.match(message):
            self._compiled.set()
            # No call cancels a build this late, so it waits here until the worker is ended.
            threading.Event().wait()

    def version(self) -> str:
        return str(self.trt.__version__)

    def dla_cores(self) -> int:
        return int(self._new_builder().num_DLA_cores)

    def messages(self) -> list[str]:
        """Return the errors and warnings so far, each once."""
        return list(dict.fromkeys(self._messages))

    def refusal(self, what: str) -> GraphError:
        """Return an error that says `what`, with the first reason that TensorRT logged."""
        errors = (text for text in self._messages if text.startswith("error: "))
        reason = next(errors, "no reason was logged").removeprefix("error: ")
        return GraphError(f"{what}: {_PLACE_IN_SOURCE.sub('', reason)}")

    def _new_builder(self) -> Any:
        try:
            return self.trt.Builder(self._logger)
        except TypeError as error:  # The bindings' answer to a null pointer.
            raise self.refusal("the builder does not start") from error

    def build(
        self, model: Path, engine: Path | None, settings: Settings, transform: Transform | None
    ) -> Built:
        """Write the engine. Without a path, which only a worker may give, it is only compiled."""
        trt = self.trt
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
            raise _parser_refusal(parser, self._open_nodes)
        if transform is not None:
            transform(network)
        profiles = [_add_profile(builder, config, network, each) for each in settings.profiles]
        serialized = self._compile(builder, network, config, stops_early=engine is None)
        if engine is not None:
            engine.write_bytes(serialized)
            if not self._is_rtx:
                settings.timing_cache.write_bytes(config.get_timing_cache().serialize())
        return Built(
            serialized.nbytes if engine else None,
            config.get_flag(trt.BuilderFlag.TF32),
            [_port(network.get_input(index)) for index in range(network.num_inputs)],
            [_port(network.get_output(index)) for index in range(network.num_outputs)],
            profiles,
            dict(Counter(_heavy_types(network))),
            frozenset(_elementwise_nodes(network)),
            self.messages(),
            parse_log(self._layout_messages),
        )

    def _compile(self, builder: Any, network: Any, config: Any, stops_early: bool) -> Any:
        """Return the serialized engine, or stop before that last copy of the weights is made."""
        if stops_early:
            self._compiled = compiled = threading.Event()
            threading.stack_size(_STACK_BYTES)
            job = ThreadPoolExecutor(1).submit(builder.build_serialized_network, network, config)
            job.add_done_callback(lambda _: compiled.set())
            compiled.wait()
            if not job.done():
                return None
            serialized = job.result()
        else:
            serialized = builder.build_serialized_network(network, config)
        if serialized is None:
            raise self.refusal("the build failed")
        return serialized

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
def _logger(trt: Any) -> Any:
    """Return the one logger, which calls its `record`. TensorRT keeps its first logger for good."""
    return type("Logger", (trt.ILogger,), {"log": lambda self, *entry: self.record(*entry)})()


def _parser_refusal(parser: Any, open_nodes: list[str]) -> Refusal:
    """Return the first complaint. If it has no node, that is the one begun last."""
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
            # A convolution with constant weights has None there, if its bias is a tensor.
            operands = map(layer.get_input, range(min(layer.num_inputs, 2)))
            fed = {origins.get(operand.name) for operand in operands if operand is not None}
            if fed in ({"int8"}, {"fp8"}):
                yield str(*fed)
            else:
                yield "fp16 with fp32 sums" if made == "fp32" and fed == {"fp16"} else made


def _elementwise_nodes(network: Any) -> Iterator[str]:
    for layer in network:
        if layer.type.name == "ELEMENTWISE" and (match := _NODE_OF_LAYER.match(layer.metadata)):
            yield match[1]
