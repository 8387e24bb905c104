"""ONNX protobuf to GraphSurgeon, without loss and without reading the weights."""

import copy
import re
from collections import ChainMap
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import AttributeProto, helper, numpy_helper

from castguard.base import dtypes, limits
from castguard.base.errors import GraphError
from castguard.graph import ir
from castguard.graph.weights import Weight, weight_of

Scope = ChainMap[str, gs.Tensor]
ReadWeight = Callable[[onnx.TensorProto], Weight]

_INVENTED_DIMENSION = re.compile(r"unk__\d+")
_NOT_HEADER = {"graph", "opset_import", "functions", "training_info"}
_NUMERIC = {AttributeProto.FLOAT, AttributeProto.INT, AttributeProto.FLOATS, AttributeProto.INTS}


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
    outer: Scope = ChainMap({name: copy_constant(c) for name, c in (set_aside or {}).items()})
    graph = _Importer(opsets, read_weight).graph(model.graph, outer, is_main=True)
    fields = {field.name: value for field, value in model.ListFields()}
    graph.header = onnx.ModelProto(**{name: fields[name] for name in fields.keys() - _NOT_HEADER})
    return graph


def copy_constant(original: gs.Constant) -> ir.Constant:
    return ir.Constant(original.name, weight_of(original), ir.notes_of(original))


class _Importer:
    def __init__(self, opsets: dict[str, int], read_weight: ReadWeight) -> None:
        self.opset = opsets.get("", 1)
        self.domains = [helper.make_opsetid(*entry) for entry in opsets.items()]
        self.read_weight = read_weight

    def graph(self, proto: onnx.GraphProto, outer: Scope, is_main: bool = False) -> ir.Graph:
        scope = outer if is_main else outer.new_child()
        limits.require_shallow(len(scope.maps) - 1)
        local = scope.maps[0]
        for tensor in proto.initializer:
            local[tensor.name] = _constant(tensor.name, self.read_weight(tensor), tensor)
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
                local[node.output[0]] = _constant(node.output[0], self.literal(node), node)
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


def _constant(name: str, weight: Weight, described_by: Any) -> ir.Constant:
    return ir.Constant(name, weight, ir.Notes.read(described_by))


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
        variable.container_type = copy.deepcopy(proto)


def _dimension(dim: onnx.TensorShapeProto.Dimension, keep_symbols: bool) -> int | str | None:
    if dim.HasField("dim_value"):
        return dim.dim_value
    if not dim.dim_param or (not keep_symbols and _INVENTED_DIMENSION.fullmatch(dim.dim_param)):
        return None
    return dim.dim_param
