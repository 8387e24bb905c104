"""Whole-graph runs. Weights are fed like inputs, so that no session copies them."""

import contextlib
import re
import zlib
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx.parser
import onnx_graphsurgeon as gs
import onnxruntime as ort

from castguard.base import dtypes
from castguard.base.dtypes import Array
from castguard.base.errors import GraphError, InputError, LoadError
from castguard.base.text import one_line
from castguard.graph import edit, ir, ops, walk
from castguard.graph.exporter import export_weights_as_inputs
from castguard.graph.weights import packed, read_all, scalar_of, weight_of

# Arrays, or lists of them where a model has sequences.
Values: TypeAlias = dict[str, Any]

# ONNX Runtime refuses IR versions newer than itself, even when nothing new is used.
_NEWEST_IR_VERSION = 10
_FATAL_ONLY = 4
_GROW_AS_NEEDED = {"arena_extend_strategy": 1}
_IDLE = """<ir_version: 9, opset_import: ["": 19]>
idle () => (float y) { y = Constant<value_float=0.0>() }"""


@cache
def _register_shared_arena() -> None:
    """Register one arena for all sessions: new pages for each tensor cost more than most ops."""
    memory = ort.OrtMemoryInfo(
        "Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT
    )
    # It is an error if the application has registered one already, and that one will do.
    with contextlib.suppress(Exception):
        ort.create_and_register_allocator(memory, ort.OrtArenaCfg(_GROW_AS_NEEDED))


def release_memory() -> None:
    """Give the arena's free memory back to the system."""
    options = ort.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    open_session(onnx.parser.parse_model(_IDLE), threads=1).run(None, {}, options)


def open_session(model: onnx.ModelProto, threads: int = 0, libraries: Iterable[Path] = ()) -> Any:
    """Open a CPU session that runs the nodes as they are written, in their order."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    # The default order widens every low-precision weight before it uses the first.
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = threads
    _register_shared_arena()
    options.add_session_config_entry("session.use_env_allocators", "1")
    # Planning which buffers to reuse is quadratic in the nodes, and the arena reuses them anyway.
    options.enable_mem_reuse = False
    options.enable_mem_pattern = False
    # A packed weight is summed in another order than a fed one, and some models amplify that.
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_session_config_entry("session.force_spinning_stop", "1")
    for path in libraries:
        try:
            options.register_custom_ops_library(str(path.absolute()))
        except Exception as error:
            cause = f"the custom-op library {path} does not load: {runtime_message(error)}"
            raise InputError(cause, "Build it for the installed ONNX Runtime.") from error
    model.ir_version = min(model.ir_version, _NEWEST_IR_VERSION)
    try:
        return ort.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
        )
    except Exception as error:  # ONNX Runtime's errors share no other base.
        raise LoadError(f"ONNX Runtime cannot load the graph: {runtime_message(error)}") from error


def runtime_message(error: Exception) -> str:
    return one_line(re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error)))


def feedable(values: Array) -> Any:
    """Return the values as a session takes them. BF16 and the narrow types need an OrtValue."""
    dtype = values.dtype
    if dtype != dtypes.BF16 and not dtypes.is_narrow(dtype):
        return values
    if dtypes.bits(dtype) < 8:
        # ONNX Runtime takes the shape from the array, and reads packed values from its start.
        raw, values = packed(values), np.empty(values.shape, np.uint8)
        values.reshape(-1)[: raw.size] = raw
    unsigned = values.view(f"u{dtype.itemsize}")
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(unsigned, dtypes.to_onnx(dtype))


def ort_values(feed: Mapping[str, Any]) -> Values:
    """Return the feed with each array wrapped in an OrtValue."""
    return {
        name: ort.OrtValue.ortvalue_from_numpy(value) if isinstance(value, np.ndarray) else value
        for name, value in feed.items()
    }


def is_random(node: gs.Node) -> bool:
    op = walk.op_of(node)
    if op == "Dropout":
        training = walk.operand(node, 2)
        return training is not None and scalar_of(training) != 0
    return op in ops.RANDOM


def seeded(graph: gs.Graph) -> gs.Graph:
    """Return a copy whose random ops are seeded by name, so that all copies draw alike."""
    graph = edit.clone(graph)
    for node in filter(is_random, walk.all_nodes(graph)):
        seed = zlib.crc32(node.name.encode()) % 2**23
        node.attrs.setdefault("seed", seed if node.op == "Dropout" else float(seed))
    return graph


def has_stand_ins(graph: gs.Graph) -> bool:
    return any(ir.notes_of(node).stand_in for node in walk.all_nodes(graph))


class Session:
    """Runs a graph that has no low-precision arithmetic."""

    def __init__(self, graph: gs.Graph) -> None:
        self._stepper = None
        if has_stand_ins(graph):
            # No session takes such a graph whole. The stepper is built on this module.
            from castguard.runtime.stepper import Stepper

            self._stepper = Stepper(graph)
            return
        self._random = any(map(is_random, walk.all_nodes(graph)))
        weightless = export_weights_as_inputs(seeded(graph) if self._random else graph)
        self._model = weightless.model
        self._session = open_session(self._model)
        values = read_all(map(weight_of, weightless.set_aside.values()))
        self._weights = {n: feedable(values[weight_of(c)]) for n, c in weightless.set_aside.items()}
        self._input_types = {tensor.name: tensor.dtype for tensor in graph.inputs}
        self._output_names = [tensor.name for tensor in graph.outputs]

    def run(self, feed: Mapping[str, Any]) -> Values:
        if self._stepper is not None:
            return self._stepper.run(feed)
        inputs = {name: as_type(feed[name], dtype) for name, dtype in self._input_types.items()}
        # A generator's state lives in its session; a new one makes runs independent of order.
        session = open_session(self._model) if self._random else self._session
        try:
            outputs = session.run(self._output_names, self._weights | inputs)
        except Exception as error:
            raise GraphError(f"ONNX Runtime failed: {runtime_message(error)}") from error
        return dict(zip(self._output_names, outputs, strict=True))


def as_type(value: Any, dtype: dtypes.DType | None) -> Any:
    return value if dtype is None else dtypes.convert(value, dtype)
