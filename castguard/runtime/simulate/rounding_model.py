"""How the simulator rounds, in every arithmetic: each low-precision result, once.

ONNX Runtime's CPU provider computes FP16 nodes in FP32 and drops the Casts between them, so it
hides overflow. `simulated` makes a graph FP32 throughout, with a Cast down and up after each
low-precision tensor. The diagnosis applies the same rules to arrays, node by node.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import onnx.parser
import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.dtypes import BOOL, FP16, FP32, INT64, Array, DType
from castguard.base.errors import GraphError
from castguard.base.limits import MAX_ITERATIONS
from castguard.graph import edit, ir, ops, protobuf, retype, walk
from castguard.graph.canonicalize import canonicalize
from castguard.graph.edit import Editor
from castguard.graph.weights import Weight, round_through, scalar_of, weight_of
from castguard.runtime.session import Session
from castguard.runtime.simulate.block_sums import round_to_fp16


class WidenedGraph(NamedTuple):
    graph: gs.Graph
    # The tensors of `graph` that were in low precision, with their former types.
    types: dict[gs.Tensor, DType]
    # The large ones among the constants, as they are stored. They are widened only when read.
    narrow_weights: dict[gs.Tensor, Weight]
    # The Loops that are stopped after MAX_ITERATIONS.
    limited_loops: list[gs.Node]


def widened(typed: gs.Graph) -> WidenedGraph:
    """Return an FP32 copy of a graph that rounds nothing yet, and the types to round to."""
    graph = edit.clone(typed)
    types = {
        t: t.dtype
        for t in walk.all_tensors(graph)
        if t.dtype is not None and t.dtype in dtypes.LOW_PRECISION
    }
    if not types:
        return WidenedGraph(graph, {}, {}, [])
    narrow: dict[gs.Tensor, Weight] = {
        t: weight_of(t) for t in types if isinstance(t, gs.Constant) and weight_of(t).is_large
    }
    retype.widen_floats(graph)
    return WidenedGraph(graph, types, narrow, list(filter(_may_never_end, walk.all_nodes(graph))))


def needs_rounding(tensor: gs.Tensor) -> bool:
    """Whether a low-precision variable can be given values that its type cannot represent."""
    producer = walk.producer(tensor)
    return producer is None or not (ops.traits_of(producer).exact or ops.carried_inputs(producer))


def rounded(values: Any, tensor: gs.Tensor, overwrites: bool = False) -> Any:
    """Return these FP32 values rounded to the type of `tensor`, in FP32 again."""
    if tensor.dtype not in dtypes.LOW_PRECISION or not isinstance(values, np.ndarray):
        return values
    node = walk.producer(tensor) if overwrites else None
    return round_result(values, tensor.dtype, node) if needs_rounding(tensor) else values


def round_result(values: Array, dtype: DType, node: gs.Node | None) -> Array:
    """Round to `dtype`, in place where the array is `node`'s own result."""
    # An input, or what a plugin's reference returns, is somebody else's array.
    if node and ir.notes_of(node).stand_in is None and dtype == FP16 and values.flags.carray:
        round_to_fp16(values.reshape(-1))
        return values
    return round_through(values, dtype)


def reads_rows(consumer: gs.Node) -> bool:
    """Whether a node takes a weight narrow, so that only the rows that it picks are widened."""
    return walk.op_of(consumer) == "Gather"


def endless_loop_message(loop: gs.Node) -> str:
    return f"the Loop {loop.name} has not ended after {MAX_ITERATIONS:,} iterations"


def _may_never_end(node: gs.Node) -> bool:
    """Whether a node is a `while` loop, which rounding can keep from meeting its condition."""
    if walk.op_of(node) != "Loop" or walk.operand(node, 1) is None:
        return False
    count = walk.operand(node, 0)
    return count is None or (scalar_of(count) or 0) >= dtypes.limits(dtypes.INT32)[1]


def unrounded(typed: gs.Graph) -> tuple[gs.Graph, dict[gs.Tensor, DType]]:
    """Return an FP32 graph that is ready to run, and the type to round each of its tensors to."""
    graph, types, narrow_weights, limited_loops = widened(typed)
    if not types:
        return graph, {}
    roundings = {
        tensor: dtype
        for tensor, dtype in types.items()
        if tensor in graph.inputs or (walk.producer(tensor) and needs_rounding(tensor))
    }
    editor = Editor(graph)
    for tensor, weight in narrow_weights.items():
        _widen_when_read(editor, tensor, editor.constant(tensor.name, weight))
    for loop in limited_loops:
        _limit_iterations(editor, loop)
    walk.sort(graph)
    return graph, roundings


def simulated(typed: gs.Graph) -> gs.Graph:
    """Return an FP32 graph that computes what `typed` does if each tensor is rounded once."""
    graph, roundings = unrounded(typed)
    editor = Editor(graph)
    for tensor, dtype in roundings.items():
        if producer := walk.producer(tensor):
            _round_output(editor, producer, tensor, dtype)
        else:
            rounded = editor.variable(f"{tensor.name}_rounded", FP32)
            edit.redirect(tensor, rounded)
            editor.cast(graph, editor.converted(graph, tensor, dtype), rounded)
    walk.sort(graph)
    return graph


def _limit_iterations(editor: Editor, loop: gs.Node) -> None:
    """Make a Loop fail past the limit, by a Gather out of bounds whose name is the message."""
    body, name = loop.attrs["body"], f"{loop.name}_limit"
    limit, table = editor.constant(name, MAX_ITERATIONS, INT64), editor.constant(name, [True], BOOL)
    is_past = editor.compute(body, "Greater", [body.inputs[0], limit], name, BOOL)
    index = editor.compute(body, "Cast", [is_past], name, INT64, to=dtypes.to_onnx(INT64))
    is_within = editor.compute(body, "Gather", [table, index], name, BOOL)
    editor.added[-1].name = endless_loop_message(loop)
    body.outputs[0] = editor.compute(body, "And", [body.outputs[0], is_within], name, BOOL)


def _round_output(editor: Editor, node: gs.Node, tensor: gs.Tensor, dtype: DType) -> None:
    scope, index = editor.scope_of[node], node.outputs.index(tensor)
    if walk.op_of(node) == "Cast":
        narrow = editor.replace_output(node, index, f"{tensor.name}_narrow", dtype)
        edit.retarget_cast(node, dtype)
    else:
        exact = editor.replace_output(node, index, f"{tensor.name}_exact", FP32)
        narrow = editor.converted(scope, exact, dtype)
    editor.cast(scope, narrow, tensor)


def _widen_when_read(editor: Editor, wide: gs.Tensor, stored: gs.Constant) -> None:
    """Cast a stored weight to FP32 where it is read; of a table, only the rows in use."""
    copies: dict[gs.Graph, gs.Tensor] = {}
    for consumer in list(wide.outputs):
        scope = editor.scope_of[consumer]
        if reads_rows(consumer):
            consumer.inputs[0], rows = stored, consumer.outputs[0]
            narrow = editor.replace_output(consumer, 0, f"{rows.name}_narrow", stored.dtype)
            editor.cast(scope, narrow, rows)
        else:
            if scope not in copies:
                copies[scope] = editor.variable(f"{stored.name}_wide", FP32)
                editor.cast(scope, stored, copies[scope])
            consumer.inputs[consumer.inputs.index(wide)] = copies[scope]


_PROBE = """<ir_version: 9, opset_import: ["": 19]>
probe (float[2] x, bool c) => (float[2] y) {{
    a = Cast<to={code}>(x)  b = Mul(a, a)
    r = If(c) <then_branch = t () => ({name}[2] u) {{ d = Add(b, a)  u = Sqrt(d) }},
               else_branch = e () => ({name}[2] v) {{ v = Neg(b) }}>
    y = Cast<to=1>(r) }}"""


@cache
def prove_roundings_survive() -> None:
    """Raise GraphError if this ONNX Runtime optimizes the simulator's Casts away."""
    for dtype in (dtypes.FP16, dtypes.BF16):
        text = _PROBE.format(code=dtypes.to_onnx(dtype), name=dtype.name)
        graph = canonicalize(protobuf.import_model(onnx.parser.parse_model(text)))
        x = np.array([1.2345678, 300], np.float32)
        got = Session(simulated(graph)).run({"x": x, "c": np.array(True)})["y"]
        with np.errstate(over="ignore"):
            a = x.astype(dtype)
            expected = np.sqrt(a * a + a).astype(np.float32)
        if not np.array_equal(got, expected):
            name = dtypes.name_of(dtype)
            raise GraphError(f"this ONNX Runtime drops the simulator's roundings to {name}")
