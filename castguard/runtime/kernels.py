"""Open sessions on ONNX Runtime's CPU, and run single nodes. Alike nodes share a session."""

import contextlib
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx.parser
import onnx_graphsurgeon as gs
import onnxruntime as ort
from onnx import helper

from castguard.base import dtypes
from castguard.base.dtypes import Array
from castguard.base.errors import GraphError, InputError, LoadError
from castguard.base.process import trim_heap
from castguard.base.text import one_line
from castguard.graph import edit, ir, ops, walk
from castguard.graph.protobuf import export_without_weights, tensor_proto
from castguard.graph.weights import packed, scalar_of, weight_of

# Arrays, or lists of them where a model has sequences.
Values: TypeAlias = dict[str, Any]

# ONNX Runtime refuses IR versions newer than itself, even when nothing new is used.
_NEWEST_IR_VERSION = 10
_FATAL_ONLY = 4
_GROW_AS_NEEDED = {"arena_extend_strategy": 1}
_IDLE = """<ir_version: 9, opset_import: ["": 19]>
idle () => (float y) { y = Constant<value_float=0.0>() }"""

Kernel = Callable[[list[Any]], list[Any]]

_shared: ContextVar[dict[Hashable, Kernel]] = ContextVar("kernels")

_WORTH_THREADS = 2**19
_NUMPY_TYPES = {
    f"tensor({onnx.TensorProto.DataType.Name(dtypes.to_onnx(dtype)).lower()})"
    for dtype in (dtypes.NUMBERS - {dtypes.BF16}) | {np.dtype(object)}
}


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
    """Give the free memory of the arena and the heap back to the system."""
    options = ort.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    open_session(onnx.parser.parse_model(_IDLE), threads=1).run(None, {}, options)
    trim_heap()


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
    # A thread that spins takes its core from the builder, and from the simulator's own loops.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    for path in libraries:
        try:
            options.register_custom_ops_library(str(path.absolute()))
        except Exception as error:
            cause = f"the custom-op library {path} does not load: {runtime_message(error)}"
            raise InputError(cause, "Build it for the installed ONNX Runtime.") from error
    if any(entry.domain == "com.microsoft" for entry in model.opset_import):
        _drop_accuracy_levels(model.graph)
    model.ir_version = min(model.ir_version, _NEWEST_IR_VERSION)
    try:
        return ort.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
        )
    except Exception as error:  # ONNX Runtime's errors share no other base.
        raise LoadError(f"ONNX Runtime cannot load the graph: {runtime_message(error)}") from error


def _drop_accuracy_levels(graph: onnx.GraphProto) -> None:
    """Keep MatMulNBits from rounding its input to 8 bits, which would swamp what is measured."""
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _drop_accuracy_levels(attribute.g)
            elif (node.op_type, attribute.name) == ("MatMulNBits", "accuracy_level"):
                attribute.i = 0


def runtime_message(error: Exception) -> str:
    """Return ONNX Runtime's message, without its code and the place in its source of a check."""
    noise = r"^\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(?:h|cc):\d+ .*? was false\. (?=\S)"
    return one_line(re.sub(noise, "", str(error)))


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


def as_type(value: Any, dtype: dtypes.DType | None) -> Any:
    return value if dtype is None else dtypes.convert(value, dtype)


def fed_tensors(node: gs.Node) -> list[gs.Tensor]:
    """Return the inputs of a node's kernel. Constants of types that NumPy lacks are built in."""
    return [
        tensor
        for tensor in dict.fromkeys(walk.reads(node))
        if not isinstance(tensor, gs.Constant) or tensor.dtype in dtypes.NUMBERS
    ]


@contextlib.contextmanager
def sharing_kernels() -> Iterator[None]:
    """Let all the graphs that run in the block share their kernels, and then free the memory."""
    token = _shared.set({})
    try:
        yield
    finally:
        _shared.reset(token)
        release_memory()


class Kernels:
    def __init__(self, graph: gs.Graph) -> None:
        self._graph = graph
        self._own: dict[Hashable, Kernel] = {}
        self._opsets = graph.opset, *((e.domain, e.version) for e in graph.import_domains or ())

    def kernel_for(self, node: gs.Node, values: list[Any]) -> Kernel:
        """Return a function from the values of `fed_tensors(node)` to the node's named outputs."""
        fed = fed_tensors(node)
        types = [
            value.dtype if isinstance(value, np.ndarray) and not ir.container_type_of(t) else None
            for t, value in zip(fed, values, strict=True)
        ]
        # A thread pool for each of many small sessions would cost more than it saves.
        op = walk.op_of(node)
        is_large = op in ops.HEAVY or any(getattr(v, "size", 0) >= _WORTH_THREADS for v in values)
        threads = 0 if is_large else 1
        if is_random(node):
            return self._build(node, types, threads)
        key: Hashable = node
        known = self._own
        places = {tensor: index for index, tensor in enumerate(fed)}
        wiring = tuple([places.get(t) if t.name else -1 for t in node.inputs])
        if not (None in wiring or any(t is None for t in types) or walk.bodies(node)):
            attributes = tuple([(name, _content(value)) for name, value in node.attrs.items()])
            named = tuple([bool(t.name) for t in node.outputs])
            key = (op, self._opsets, attributes, wiring, named, threads, *types)
            known = known if ir.notes_of(node).stand_in else _shared.get(known)
        if key not in known:
            known[key] = self._build(node, types, threads)
        return known[key]

    def _build(self, node: gs.Node, types: list[dtypes.DType | None], threads: int) -> Kernel:
        model = model_of_node(node, self._graph, types)
        if (stand_in := ir.notes_of(node).stand_in) is not None:
            kernel: Kernel = stand_in.kernel(node, model)
            return kernel
        return kernel_of(model, threads)


def _content(attribute: Any) -> Hashable:
    if isinstance(attribute, gs.Constant):
        values = weight_of(attribute).read()
        return values.dtype, values.shape, values.tobytes()
    return repr(attribute)


def model_of_node(
    node: gs.Node, graph: gs.Graph, types: Sequence[dtypes.DType | None]
) -> onnx.ModelProto:
    """Return a model of this node alone, taking `fed_tensors(node)` in `types` and any shapes."""
    outputs = [tensor for tensor in node.outputs if tensor.name]
    alone = edit.extract_subgraph(graph, [node], fed_tensors(node), outputs)
    for index, (tensor, dtype) in enumerate(zip(list(alone.inputs), types, strict=True)):
        bare = ir.Variable(tensor.name, tensor.dtype if dtype is None else dtype)
        ir.annotate(bare, container_type=ir.container_type_of(tensor))
        edit.redirect(tensor, bare)
        alone.inputs[index] = bare
    if node.op == "MatMulNBits" and (bias := walk.operand(alone.nodes[0], 5)):
        # ONNX Runtime does not load it without this shape.
        bias.shape = [node.attrs.get("N")]
    model, set_aside = export_without_weights(alone)
    model.graph.initializer.extend(map(tensor_proto, set_aside.values()))
    del model.graph.output[:]
    model.graph.output.extend(helper.make_empty_tensor_value_info(t.name) for t in outputs)
    return model


def kernel_of(model: onnx.ModelProto, threads: int = 0, libraries: Sequence[Path] = ()) -> Kernel:
    """Return a function from a model's inputs to its outputs, both in order."""
    session = open_session(model, threads, libraries)
    inputs = [each.name for each in model.graph.input]
    outputs = [each.name for each in model.graph.output]
    types = [output.type for output in session.get_outputs()]
    opaque = [kind.startswith("tensor") and kind not in _NUMPY_TYPES for kind in types]
    is_plain = not any(opaque)

    def run(values: list[Any]) -> list[Any]:
        feed = dict(zip(inputs, values, strict=True))
        try:
            if is_plain:
                return list(session.run(outputs, feed))
            # FP8 and 4-bit results stay inside ONNX Runtime's own values.
            results = session.run_with_ort_values(outputs, ort_values(feed))
        except Exception as error:
            raise GraphError(runtime_message(error)) from error
        return [v if hidden else v.numpy() for v, hidden in zip(results, opaque, strict=True)]

    return run
