"""GraphSurgeon to ONNX protobuf, with the large weights set aside."""

from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import helper, numpy_helper

from castguard.base import dtypes
from castguard.graph import ir, walk
from castguard.graph.weights import weight_of

# Before IR version 4, every initializer had to be an input too.
_OLDEST_IR_VERSION = 4


class WeightlessModel(NamedTuple):
    """A model without its large constants, which all belong to its main graph."""

    model: onnx.ModelProto
    set_aside: dict[str, gs.Constant]


def export_without_weights(
    graph: gs.Graph, typed: bool = False, floats_aside: bool = False
) -> WeightlessModel:
    """Export all but the large constants. `typed` declares every type, even the inferable ones."""
    model = onnx.ModelProto()
    if (header := ir.header_of(graph)) is not None:
        model.CopyFrom(header)
    versions = opsets(graph)
    model.opset_import.extend(helper.make_opsetid(*entry) for entry in versions.items())
    needed = helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    model.ir_version = max(model.ir_version, needed, _OLDEST_IR_VERSION)

    homes: dict[int, list[gs.Constant]] = {}
    set_aside = {}
    for constant, home in _constant_homes(graph):
        if weight_of(constant).is_large or (floats_aside and constant.dtype in dtypes.PLANNED):
            set_aside[constant.name] = constant
        else:
            homes.setdefault(id(home), []).append(constant)
    _write_graph(graph, model.graph, homes, typed)
    return WeightlessModel(model, set_aside)


def export_weights_as_inputs(
    graph: gs.Graph, typed: bool = False, floats_aside: bool = False
) -> WeightlessModel:
    """Export a small, valid model in which the large constants are extra inputs."""
    weightless = export_without_weights(graph, typed, floats_aside)
    for constant in weightless.set_aside.values():
        write_value_info(constant, weightless.model.graph.input.add())
    return weightless


def opsets(graph: gs.Graph) -> dict[str, int]:
    versions = {entry.domain: entry.version for entry in graph.import_domains or ()}
    versions[""] = graph.opset
    for node in walk.all_nodes(graph):
        versions.setdefault(node.domain or "", 1)
    return versions


def _constant_homes(graph: gs.Graph) -> list[tuple[gs.Constant, gs.Graph]]:
    """Pair each constant with the graph to store it in. Inference sees its values only there."""
    homes: dict[int, tuple[gs.Constant, gs.Graph]] = {}
    for scope in walk.all_graphs(graph):
        for tensor in (*(t for node in scope.nodes for t in node.inputs), *scope.outputs):
            if isinstance(tensor, gs.Constant):
                _, home = homes.setdefault(id(tensor), (tensor, scope))
                if home is not scope:
                    homes[id(tensor)] = (tensor, graph)
    return list(homes.values())


def _write_graph(
    graph: gs.Graph, proto: onnx.GraphProto, homes: dict[int, list[gs.Constant]], typed: bool
) -> None:
    proto.name = graph.name
    ir.notes_of(graph).write(proto)
    if graph.doc_string:
        proto.doc_string = graph.doc_string
    for tensor in graph.inputs:
        write_value_info(tensor, proto.input.add())
    for tensor in graph.outputs:
        write_value_info(tensor, proto.output.add())
    proto.initializer.extend(tensor_proto(constant) for constant in homes.get(id(graph), ()))
    outputs = {id(tensor) for tensor in graph.outputs}
    for node in graph.nodes:
        written = proto.node.add(
            op_type=node.op,
            name=node.name,
            domain=node.domain or None,
            input=[tensor.name for tensor in node.inputs],
            output=[tensor.name for tensor in node.outputs],
        )
        ir.notes_of(node).write(written)
        for name, value in node.attrs.items():
            if isinstance(value, gs.Graph):
                attribute = written.attribute.add(name=name, type=onnx.AttributeProto.GRAPH)
                _write_graph(value, attribute.g, homes, typed)
            else:
                written.attribute.append(attribute_proto(name, value))
        if typed or node.domain or not onnx.defs.has(node.op):
            for tensor in node.outputs:
                known = tensor.dtype is not None or ir.container_type_of(tensor) is not None
                if known and tensor.name and id(tensor) not in outputs:
                    write_value_info(tensor, proto.value_info.add())


def attribute_proto(name: str, value: Any) -> onnx.AttributeProto:
    if isinstance(value, onnx.AttributeProto):
        return value
    if isinstance(value, gs.Constant):
        value = tensor_proto(value)
    elif isinstance(value, np.dtype | type):
        value = dtypes.to_onnx(np.dtype(value))
    return helper.make_attribute(name, value)


def tensor_proto(constant: gs.Constant) -> onnx.TensorProto:
    proto = numpy_helper.from_array(weight_of(constant).read(), constant.name)
    ir.notes_of(constant).write(proto)
    return proto


def write_value_info(tensor: gs.Tensor, proto: onnx.ValueInfoProto) -> None:
    proto.name = tensor.name
    ir.notes_of(tensor).write(proto)
    if (container := ir.container_type_of(tensor)) is not None:
        proto.type.CopyFrom(container)
    elif tensor.dtype is not None:
        shape = None if tensor.shape is None else list(tensor.shape)
        proto.type.CopyFrom(helper.make_tensor_type_proto(dtypes.to_onnx(tensor.dtype), shape))
