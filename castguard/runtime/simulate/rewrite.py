"""Write the rounding of a typed graph into an FP32 graph that ONNX Runtime's CPU provider runs.

That provider computes FP16 nodes in FP32 and drops the Casts between them, so it hides overflow.
Here the graph becomes FP32 throughout, with a Cast down and up after each low-precision tensor.
"""

from functools import cache

import numpy as np
import onnx.parser
import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.dtypes import BOOL, FP32, INT64, DType
from castguard.base.errors import GraphError
from castguard.base.limits import MAX_ITERATIONS
from castguard.graph import edit, importer, walk
from castguard.graph.canonicalize import canonicalize
from castguard.graph.edit import Editor
from castguard.runtime.session import Session
from castguard.runtime.simulate.rounding_model import (
    endless_loop_message,
    needs_rounding,
    reads_rows,
    widened,
)


def simulated(typed: gs.Graph) -> gs.Graph:
    """Return an FP32 graph that computes what `typed` does if each tensor is rounded once."""
    graph, types, narrow_weights, limited_loops = widened(typed)
    if not types:
        return graph
    editor = Editor(graph)
    for tensor, dtype in types.items():
        producer = walk.producer(tensor)
        if tensor in narrow_weights:
            _widen_when_read(editor, tensor, editor.constant(tensor.name, narrow_weights[tensor]))
        elif producer is not None and needs_rounding(tensor):
            _round_output(editor, producer, tensor, dtype)
    for tensor in graph.inputs:
        if tensor in types:
            rounded = editor.variable(f"{tensor.name}_rounded", FP32)
            edit.redirect(tensor, rounded)
            editor.cast(graph, editor.converted(graph, tensor, types[tensor]), rounded)
    for loop in limited_loops:
        _limit_iterations(editor, loop)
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
        graph = canonicalize(importer.import_model(onnx.parser.parse_model(text)))
        x = np.array([1.2345678, 300], np.float32)
        got = Session(simulated(graph)).run({"x": x, "c": np.array(True)})["y"]
        with np.errstate(over="ignore"):
            a = x.astype(dtype)
            expected = np.sqrt(a * a + a).astype(np.float32)
        if not np.array_equal(got, expected):
            name = dtypes.name_of(dtype)
            raise GraphError(f"this ONNX Runtime drops the simulator's roundings to {name}")
