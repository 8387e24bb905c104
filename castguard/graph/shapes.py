"""Infer types and shapes with ONNX's inference, which is called only from here."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import onnx
import onnx_graphsurgeon as gs
from onnx import helper

from castguard.base.errors import GraphError
from castguard.base.text import one_line
from castguard.graph import exporter, importer, ir
from castguard.graph.weights import weight_of


@contextmanager
def as_graph_errors() -> Iterator[None]:
    """Raise the errors of ONNX's checker and inference as GraphError."""
    try:
        yield
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise GraphError(one_line(error)) from error


def inferred(model: onnx.ModelProto, **options: bool) -> onnx.GraphProto:
    """Return the model's graph with its types inferred. Raises GraphError."""
    with as_graph_errors():
        return onnx.shape_inference.infer_shapes(model, **options).graph


def infer(graph: gs.Graph, tensors: Iterable[gs.Tensor], data_prop: bool = False) -> None:
    """Set the types and shapes of these tensors. `data_prop` follows shape arithmetic too."""
    variables = {tensor.name: tensor for tensor in tensors}
    pending = [inferred(exporter.export_weights_as_inputs(graph).model, data_prop=data_prop)]
    while pending:
        proto = pending.pop()
        pending += [a.g for node in proto.node for a in node.attribute if a.HasField("g")]
        for info in (*proto.input, *proto.value_info, *proto.output):
            variable = variables.get(info.name)
            if isinstance(variable, ir.Variable) and info.HasField("type"):
                importer.read_type(variable, info.type, keep_symbols=False)


def inferred_outputs(node: gs.Node, opset: int) -> Iterator[ir.Variable]:
    """Yield a typed copy of each output that ONNX can infer from one standard node's inputs."""
    proto = helper.make_node(node.op, [t.name for t in node.inputs], [t.name for t in node.outputs])
    proto.attribute.extend(exporter.attribute_proto(*item) for item in node.attrs.items())
    types, values = {}, {}
    for tensor in node.inputs:
        exporter.write_value_info(tensor, info := onnx.ValueInfoProto())
        types[tensor.name] = info.type
        if isinstance(tensor, gs.Constant) and not weight_of(tensor).is_large:
            values[tensor.name] = exporter.tensor_proto(tensor)
    with suppress(GraphError, onnx.defs.SchemaError), as_graph_errors():
        schema, opsets = onnx.defs.get_schema(node.op, opset), [helper.make_opsetid("", opset)]
        found = onnx.shape_inference.infer_node_outputs(schema, proto, types, values, None, opsets)
        for name, kind in found.items():
            importer.read_type(output := ir.Variable(name), kind, keep_symbols=False)
            yield output
