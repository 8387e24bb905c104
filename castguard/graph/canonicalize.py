"""Infer a graph's types and shapes, check it, and bring it to the form that passes rely on.

A canonical graph is sorted, names each node and tensor once, and has its types inferred.
ONNX's inference is called only from here.
"""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import helper
from onnx.shape_inference import InferenceError, infer_node_outputs, infer_shapes

from castguard.base import dtypes
from castguard.base.errors import GraphError
from castguard.base.text import one_line
from castguard.graph import ir, protobuf, walk
from castguard.graph.edit import Names, clone, editing, redirect
from castguard.graph.protobuf import export_weights_as_inputs
from castguard.graph.schemas import signature_of
from castguard.graph.weights import weight_of


def canonicalize(graph: gs.Graph) -> gs.Graph:
    """Return a canonical copy that shares the weights. Raises GraphError if it is invalid."""
    walk.sort(graph := clone(graph))
    nodes, tensors = walk.all_nodes(graph), walk.all_tensors(graph)
    _rename_repeats(list(dict.fromkeys([*graph.inputs, *graph.outputs, *tensors])))
    names = Names(node.name for node in nodes)
    for node in (each for each in nodes if not each.name):
        node.name = names.fresh(f"{node.op}_{next((t.name for t in node.outputs if t.name), '')}")
    _rename_repeats(nodes)
    inputs = {tensor for scope in walk.all_graphs(graph) for tensor in scope.inputs}
    for tensor in (each for each in tensors if isinstance(each, gs.Variable)):
        if not (tensor.inputs or tensor in inputs):
            raise GraphError(f"nothing produces tensor {tensor.name!r}")
        # A pass may give a type as ONNX's number, or as a class of NumPy's.
        if not isinstance(given := tensor.dtype, np.dtype | None):
            tensor.dtype = dtypes.from_onnx(given) if isinstance(given, int) else np.dtype(given)
    _infer_types(graph)
    if _type_from_schemas(nodes, graph.opset):
        _infer_types(graph)
    _add_attention_biases(graph)
    return graph


def _add_attention_biases(graph: gs.Graph) -> None:
    """Give com.microsoft's Attention zeros for a missing bias, or its CPU kernel crashes."""
    attentions = (n for n in walk.all_nodes(graph) if walk.op_of(n) == "com.microsoft::Attention")
    for editor, node in editing(graph, (n for n in attentions if not walk.operand(n, 2))):
        weights = walk.operand(node, 1)
        if weights and weights.shape and isinstance(width := weights.shape[-1], int):
            bias = editor.constant(f"{node.name}_bias", np.zeros(width), weights.dtype)
            node.inputs = [*node.inputs[:2], bias, *node.inputs[3:]]


def optional_inputs(graph: gs.Graph) -> list[str]:
    """Return the declared inputs that have a default, and stand in the graph as constants."""
    inputs = {tensor.name for tensor in graph.inputs}
    return [info.name for info in ir.notes_of(graph).optional_inputs if info.name not in inputs]


def restore_inputs(graph: gs.Graph, names: Container[str]) -> None:
    """Make these of the `optional_inputs` inputs again. Their notes keep the defaults."""
    declared = {i.name: i for i in ir.notes_of(graph).optional_inputs if i.name in names}
    if not (constants := [c for c in walk.all_constants(graph) if c.name in declared]):
        return
    for constant in constants:
        variable = ir.Variable(constant.name, notes=ir.Notes(default=weight_of(constant).read()))
        protobuf.read_type(variable, declared[constant.name].type, keep_symbols=True)
        redirect(constant, variable)
        graph.inputs.append(variable)
    # Shapes may have been inferred from the defaults.
    for tensor in {t for n in walk.all_nodes(graph) for t in n.outputs}.difference(graph.outputs):
        tensor.shape = None
    _infer_types(graph)


def set_shapes(graph: gs.Graph, shapes: Mapping[str, Sequence[int | str | None]]) -> None:
    """Give these inputs other shapes, and infer all that follows from them."""
    for tensor in graph.inputs:
        if tensor.name in shapes:
            tensor.shape = list(shapes[tensor.name])
    inner = [t for t in walk.all_tensors(graph) if isinstance(t, gs.Variable) and t.inputs]
    ranks = {tensor: len(tensor.shape) for tensor in graph.outputs if tensor.shape is not None}
    for tensor in inner:
        tensor.shape = None
    infer(graph, inner, data_prop=True)
    # ONNX's checker wants a rank for each output.
    for tensor in (each for each in ranks if each.shape is None):
        tensor.shape = [None] * ranks[tensor]


def correct_output_shapes(graph: gs.Graph) -> None:
    """Replace declared shapes that inference contradicts, as in a later opset or at fixed sizes."""
    declared = {t: t.shape for t in walk.all_outputs(graph) if t.inputs and t.shape is not None}
    for tensor in declared:
        tensor.shape = None
    infer(graph, declared)
    for tensor, shape in declared.items():
        found = shape if tensor.shape is None else tensor.shape
        fixed = (pair for pair in zip(shape, found, strict=False) if set(map(type, pair)) == {int})
        if len(shape) == len(found) and all(size in (other, -1) for size, other in fixed):
            tensor.shape = shape


def validate(graph: gs.Graph, with_declared_types: bool = False) -> None:
    """Raise GraphError unless ONNX's checker and its strict type inference accept the graph."""
    model = export_weights_as_inputs(graph, typed=with_declared_types).model
    with _as_graph_errors():
        onnx.checker.check_model(model, full_check=True)


def validate_types(graph: gs.Graph) -> None:
    """Like `validate`, for a model with ops or output shapes that the checker refuses."""
    model = export_weights_as_inputs(graph).model
    for output in model.graph.output:
        if output.type.HasField("tensor_type"):
            output.type.tensor_type.ClearField("shape")
    with _as_graph_errors():
        infer_shapes(model, check_type=True, strict_mode=True)


def _rename_repeats(items: list[gs.Tensor] | list[gs.Node]) -> None:
    names, seen = Names(item.name for item in items), set()
    for item in items:
        if item.name in seen:
            item.name = names.fresh(item.name)
        seen.add(item.name)


def _infer_types(graph: gs.Graph) -> None:
    declared = {t for t in walk.all_outputs(graph) if t.dtype is not None}.union(graph.inputs)
    infer(graph, (tensor for tensor in walk.all_tensors(graph) if tensor not in declared))


def _type_from_schemas(nodes: list[gs.Node], opset: int) -> bool:
    """Set the types that ONNX cannot infer, as after ONNX Runtime's ops. Return whether any was."""
    found = False
    for node in nodes:
        for index, output in enumerate(node.outputs):
            if output.name and output.dtype is None and ir.container_type_of(output) is None:
                output.dtype = _output_type(node, index, opset)
                found |= output.dtype is not None
    return found


def _output_type(node: gs.Node, index: int, opset: int) -> dtypes.DType | None:
    if walk.op_of(node) == "Cast" and isinstance(node.attrs.get("to"), int):
        return dtypes.from_onnx(node.attrs["to"])
    signature = signature_of(node, opset)
    if signature is None or walk.bodies(node):
        return None
    variable = signature.output_variable(index)
    for position, tensor in enumerate(node.inputs):
        if tensor.dtype is not None and signature.input_variable(position) == variable:
            return tensor.dtype
    allowed = signature.allowed[variable]
    return next(iter(allowed)) if len(allowed) == 1 else None


@contextmanager
def _as_graph_errors() -> Iterator[None]:
    """Raise the errors of ONNX's checker and inference as GraphError."""
    try:
        yield
    except (onnx.checker.ValidationError, InferenceError) as error:
        raise GraphError(one_line(error)) from error


def infer(graph: gs.Graph, tensors: Iterable[gs.Tensor], data_prop: bool = False) -> None:
    """Set the types and shapes of these tensors. `data_prop` follows shape arithmetic too."""
    variables = {tensor.name: tensor for tensor in tensors}
    with _as_graph_errors():
        pending = [infer_shapes(export_weights_as_inputs(graph).model, data_prop=data_prop).graph]
    while pending:
        proto = pending.pop()
        pending += [a.g for node in proto.node for a in node.attribute if a.HasField("g")]
        for info in (*proto.input, *proto.value_info, *proto.output):
            variable = variables.get(info.name)
            if isinstance(variable, ir.Variable) and info.HasField("type"):
                protobuf.read_type(variable, info.type, keep_symbols=False)


def inferred_outputs(node: gs.Node, opset: int) -> Iterator[ir.Variable]:
    """Yield a typed copy of each output that ONNX can infer from one standard node's inputs."""
    proto = helper.make_node(node.op, [t.name for t in node.inputs], [t.name for t in node.outputs])
    proto.attribute.extend(protobuf.attribute_proto(*item) for item in node.attrs.items())
    types = {tensor.name: protobuf.type_proto(tensor) for tensor in node.inputs}
    small = (t for t in node.inputs if isinstance(t, gs.Constant) and not weight_of(t).is_large)
    values = {constant.name: protobuf.tensor_proto(constant) for constant in small}
    with suppress(GraphError, onnx.defs.SchemaError), _as_graph_errors():
        schema, opsets = onnx.defs.get_schema(node.op, opset), [helper.make_opsetid("", opset)]
        for name, kind in infer_node_outputs(schema, proto, types, values, None, opsets).items():
            protobuf.read_type(output := ir.Variable(name), kind, keep_symbols=False)
            yield output
