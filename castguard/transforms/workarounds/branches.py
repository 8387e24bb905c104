"""Pass the results of a merged decoder's If without Casts, and so that TensorRT builds it."""

from functools import partial

import onnx_graphsurgeon as gs

from castguard.base.dtypes import FP32, INT64, LOW_PRECISION
from castguard.data.fit import is_dynamic
from castguard.graph import walk
from castguard.graph.edit import Editor, editing

# From this opset on, Reshape can take a size of 0 for what it is.
_ALLOWZERO_OPSET = 14


def sink_casts(graph: gs.Graph) -> None:
    """Move the Cast between an If's result and a low-precision output into the branches."""
    places = [
        (node, index, cast)
        for node in graph.nodes
        if walk.op_of(node) == "If"
        for index, result in enumerate(node.outputs)
        if len(result.outputs) == 1 and result not in graph.outputs
        for cast in result.outputs
        if walk.op_of(cast) == "Cast" and cast.outputs[0] in graph.outputs
        if result.dtype == FP32 and cast.outputs[0].dtype in LOW_PRECISION
    ]
    for editor, (node, index, cast) in editing(graph, places):
        output = cast.outputs[0]
        for body in walk.bodies(node):
            wide = body.outputs[index]
            body.outputs[index] = editor.variable(f"{wide.name}_low", output.dtype, wide)
            editor.cast(body, wide, body.outputs[index])
        editor.remove(cast)
        node.outputs[index] = output


def flatten_results(graph: gs.Graph) -> list[gs.Node]:
    """Rewrite each If that an input switches, and return those that changed. This is exact.

    TensorRT-RTX 1.7 stops with an internal error at a result of which one free axis differs
    between the branches and another does not. So a result with several free axes leaves the If
    flat, and each of those sizes as the length of a small tensor of its own.
    """
    places = [
        (node, index)
        for node in graph.nodes
        if walk.op_of(node) == "If" and node.inputs[0] in graph.inputs
        for index, tensor in enumerate(node.outputs)
        if sum(map(is_dynamic, tensor.shape or ())) > 1
    ]
    for editor, (node, index) in editing(graph, places):
        _flatten(editor, node, index)
    return list(dict.fromkeys(node for node, _ in places))


def _flatten(editor: Editor, node: gs.Node, index: int) -> None:
    result, bodies = node.outputs[index], walk.bodies(node)
    name, shape = f"{result.name}_size", result.shape or ()
    number = partial(editor.constant, name, dtype=INT64)

    def integers(scope: gs.Graph, op: str, *inputs: gs.Tensor, **attrs: int) -> gs.Tensor:
        return editor.compute(scope, op, inputs, name, INT64, **attrs)

    shapes = [integers(body, "Shape", body.outputs[index]) for body in bodies]
    sizes: list[gs.Tensor] = []
    for axis, size in enumerate(shape):
        if not is_dynamic(size):
            sizes.append(number([size]))
            continue
        # Twice the size, plus the branch's number, is never the same in both.
        for side, (body, whole) in enumerate(zip(bodies, shapes, strict=True)):
            on_axis = integers(body, "Gather", whole, number([axis]))
            twice = integers(body, "Mul", on_axis, number([2]))
            length = integers(body, "Add", twice, number([side]))
            body.outputs.append(editor.compute(body, "ConstantOfShape", [length], name, FP32))
        node.outputs.append(carrier := editor.variable(name, FP32))
        length = integers(editor.graph, "Shape", carrier)
        sizes.append(integers(editor.graph, "Div", length, number([2])))
    flat = f"{result.name}_flat"
    for body in bodies:
        operands = [body.outputs[index], number([-1])]
        body.outputs[index] = editor.compute(body, "Reshape", operands, flat, result.dtype)
    node.outputs[index] = editor.variable(flat, result.dtype)
    operands = [node.outputs[index], integers(editor.graph, "Concat", *sizes, axis=0)]
    attrs = {"allowzero": 1} if editor.graph.opset >= _ALLOWZERO_OPSET else {}
    editor.connect(editor.graph, "Reshape", operands, result, **attrs)
