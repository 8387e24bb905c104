"""Convert between ONNX's protobuf and GraphSurgeon without loss.

An import does not read the weights, and an export sets the large ones aside.
"""

import copy
import re
from collections import ChainMap
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import AttributeProto, helper, numpy_helper

from castguard.base import dtypes, limits
from castguard.base.errors import GraphError
from castguard.graph import ir, walk
from castguard.graph.weights import Weight, weight_of

Scope = ChainMap[str, gs.Tensor]
ReadWeight = Callable[[onnx.TensorProto], Weight]

# What exporters write for a free axis of no name. TensorRT gives all axes of one name one length.
_NO_NAMES = frozenset({"", "?", "-1", "None"})
_INVENTED_DIMENSION = re.compile(r"unk__\d+")
_NOT_HEADER = {"graph", "opset_import", "functions", "training_info"}
_NUMERIC = {AttributeProto.FLOAT, AttributeProto.INT, AttributeProto.FLOATS, AttributeProto.INTS}

# Before IR version 4, every initializer had to be an input too.
_OLDEST_IR_VERSION = 4


def inline_weight(proto: onnx.TensorProto) -> Weight:
    return Weight.of(numpy_helper.to_array(proto))


def import_model(
    model: onnx.ModelProto,
    set_aside: Mapping[str, gs.Constant] | None = None,
    read_weight: ReadWeight = inline_weight,
) -> ir.Graph:
    """Return the model's graph. Inputs named in `set_aside` become those constants again.

    Constant nodes become constants, and so do initializers that are also listed as inputs.
    """
    opsets = {"" if o.domain == "ai.onnx" else o.domain: o.version for o in model.opset_import}
    outer: Scope = ChainMap({name: ir.copy_tensor(c) for name, c in (set_aside or {}).items()})
    graph = _Importer(opsets, read_weight).graph(model.graph, outer, is_main=True)
    weights = {tensor.name for tensor in model.graph.initializer}
    optional = tuple(copy.deepcopy(info) for info in model.graph.input if info.name in weights)
    fields = {field.name: value for field, value in model.ListFields()}
    header = onnx.ModelProto(**{name: fields[name] for name in fields.keys() - _NOT_HEADER})
    ir.annotate(graph, header=header, optional_inputs=optional)
    return graph


class _Importer:
    def __init__(self, opsets: dict[str, int], read_weight: ReadWeight) -> None:
        self.opset = opsets.get("", 1)
        self.domains = [helper.make_opsetid(*entry) for entry in opsets.items()]
        self.read_weight = read_weight

    def graph(self, proto: onnx.GraphProto, outer: Scope, is_main: bool = False) -> ir.Graph:
        scope = outer if is_main else outer.new_child()
        depth, step = len(scope.maps) - 1, "Export it with less nested control flow."
        limits.require_at_most("the model nests", depth, limits.MOST_NESTING, "graphs", step)
        local = scope.maps[0]
        for tensor in proto.initializer:
            weight = self.read_weight(tensor)
            local[tensor.name] = ir.Constant(tensor.name, weight, ir.Notes.read(tensor))
        for sparse in proto.sparse_initializer:
            local[sparse.values.name] = ir.Constant(sparse.values.name, self.dense(sparse))
        fed = [info for info in proto.input if info.name not in local]
        inputs = [_variable(info.name, info, True) for info in fed]
        local.update((tensor.name, tensor) for tensor in inputs)

        infos = {info.name: info for info in (*proto.value_info, *proto.output)}
        declared = {info.name for info in proto.output}
        computing = []
        for node in proto.node:
            if node.op_type == "Constant" and node.domain in ("", "ai.onnx"):
                name = node.output[0]
                local[name] = ir.Constant(name, self.literal(node), ir.Notes.read(node))
                continue
            computing.append(node)
            for name in filter(None, node.output):
                if name in local:
                    raise GraphError(f"tensor {name!r} is defined twice")
                local[name] = _variable(name, infos.get(name), name in declared)

        nodes: list[gs.Node] = [self.node(node, scope) for node in computing]
        outputs: list[gs.Tensor] = []
        for info in proto.output:
            output = _find(scope, info.name, "a graph output")
            is_plain = info.name in local and output not in outputs
            if isinstance(output, gs.Constant) or not (is_main or is_plain):
                # From here on, every output is a variable of its own graph.
                source, output = output, _variable(info.name, info, True)
                nodes.append(ir.Node("Identity", inputs=[source], outputs=[output]))
            outputs.append(output)
        title = proto.name or "graph"
        graph = ir.Graph(nodes, inputs, outputs, title, "", self.opset, self.domains)
        graph.notes = ir.Notes.read(proto)
        return graph

    def node(self, proto: onnx.NodeProto, scope: Scope) -> ir.Node:
        reader = f"an input of node {proto.name or proto.op_type!r}"
        return ir.Node(
            proto.op_type,
            proto.name,
            {attribute.name: self.attribute(attribute, scope) for attribute in proto.attribute},
            [_find(scope, name, reader) if name else ir.Variable("") for name in proto.input],
            [scope[name] if name else ir.Variable("") for name in proto.output],
            None if proto.domain in ("", "ai.onnx") else proto.domain,
            ir.Notes.read(proto),
        )

    def attribute(self, proto: AttributeProto, scope: Scope) -> Any:
        if proto.type == AttributeProto.GRAPH:
            return self.graph(proto.g, scope)
        if proto.type == AttributeProto.TENSOR:
            return ir.Constant(proto.t.name, self.read_weight(proto.t))
        if proto.type == AttributeProto.STRING and proto.s.isascii():
            return proto.s.decode()
        if proto.type in _NUMERIC and (value := helper.get_attribute_value(proto)) != []:
            return value
        # An attribute with no exact Python form, such as an empty list, stays a protobuf.
        return copy.deepcopy(proto)

    def literal(self, node: onnx.NodeProto) -> Weight:
        (attribute,) = node.attribute
        if attribute.name == "value":
            return self.read_weight(attribute.t)
        if attribute.name == "sparse_value":
            return self.dense(attribute.sparse_tensor)
        value = helper.get_attribute_value(attribute)
        if "string" in attribute.name:
            return Weight.of(np.array(np.char.decode(value, "utf-8"), object))
        return Weight.of(np.array(value, np.float32 if "float" in attribute.name else np.int64))

    def dense(self, sparse: onnx.SparseTensorProto) -> Weight:
        values, indices = (self.read_weight(t).read() for t in (sparse.values, sparse.indices))
        limits.require_possible_tensor(sparse.values.name, sparse.dims)
        dense = np.zeros(tuple(sparse.dims), values.dtype)
        if indices.ndim == 1:
            dense.flat[indices] = values
        else:
            dense[tuple(indices.T)] = values
        return Weight.of(dense)


def _find(scope: Scope, name: str, role: str) -> gs.Tensor:
    if name not in scope:
        raise GraphError(f"nothing produces tensor {name!r}, {role}")
    return scope[name]


def _variable(name: str, info: onnx.ValueInfoProto | None, is_interface: bool) -> ir.Variable:
    variable = ir.Variable(name)
    if info is not None:
        variable.notes = ir.Notes.read(info)
        read_type(variable, info.type, keep_symbols=is_interface)
    return variable


def read_type(variable: ir.Variable, proto: onnx.TypeProto, keep_symbols: bool) -> None:
    kind = proto.WhichOneof("value")
    if kind == "tensor_type":
        tensor = proto.tensor_type
        variable.dtype = dtypes.from_onnx(tensor.elem_type) if tensor.elem_type else None
        if tensor.HasField("shape"):
            variable.shape = [_dimension(dim, keep_symbols) for dim in tensor.shape.dim]
    elif kind is not None:
        ir.annotate(variable, container_type=copy.deepcopy(proto))


def _dimension(dim: onnx.TensorShapeProto.Dimension, keep_symbols: bool) -> int | str | None:
    if dim.HasField("dim_value"):
        return dim.dim_value
    is_invented = not keep_symbols and _INVENTED_DIMENSION.fullmatch(dim.dim_param)
    return None if is_invented or dim.dim_param in _NO_NAMES else dim.dim_param


class WeightlessModel(NamedTuple):
    """A model without its large constants, which all belong to its main graph."""

    model: onnx.ModelProto
    set_aside: dict[str, gs.Constant]


def export_without_weights(
    graph: gs.Graph, typed: bool = False, floats_aside: bool = False
) -> WeightlessModel:
    """Export all but the large constants. `typed` declares every type, even the inferable ones."""
    model = copy.deepcopy(ir.notes_of(graph).header) or onnx.ModelProto()
    model.opset_import.extend(helper.make_opsetid(*entry) for entry in opsets(graph).items())
    needed = helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    model.ir_version = max(model.ir_version, needed, _OLDEST_IR_VERSION)

    homes: dict[int, list[gs.Constant]] = {}
    set_aside = {}
    for constant, home in _constant_homes(graph).items():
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


def _constant_homes(graph: gs.Graph) -> dict[gs.Constant, gs.Graph]:
    """Map each constant to the graph to store it in. Inference sees its values only there."""
    homes: dict[gs.Constant, gs.Graph] = {}
    for scope in walk.all_graphs(graph):
        for tensor in (*(t for node in scope.nodes for t in node.inputs), *scope.outputs):
            if isinstance(tensor, gs.Constant):
                homes[tensor] = scope if homes.get(tensor, scope) is scope else graph
    return homes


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


def type_proto(tensor: gs.Tensor) -> onnx.TypeProto:
    """Return a tensor's type, which is empty if it is unknown."""
    if tensor.dtype is None:
        return ir.container_type_of(tensor) or onnx.TypeProto()
    return helper.make_tensor_type_proto(dtypes.to_onnx(tensor.dtype), tensor.shape)


def write_value_info(tensor: gs.Tensor, proto: onnx.ValueInfoProto) -> None:
    proto.name = tensor.name
    ir.notes_of(tensor).write(proto)
    if (kind := type_proto(tensor)).WhichOneof("value"):
        proto.type.CopyFrom(kind)
