"""What the op schemas of ONNX and ONNX Runtime say about a node's parts and types."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import onnx
import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.dtypes import DType

_TENSOR_TYPES = {
    f"tensor({name.lower()})": dtypes.from_onnx(code)
    for name, code in onnx.TensorProto.DataType.items()
    if code
}


@dataclass(frozen=True)
class Signature:
    """The type variable of each input and output, and the types that each may take."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    allowed: dict[str, frozenset[DType]]

    # The last formal parameter may be variadic.
    def input_variable(self, index: int) -> str:
        return self.inputs[min(index, len(self.inputs) - 1)]

    def output_variable(self, index: int) -> str:
        return self.outputs[min(index, len(self.outputs) - 1)]


def signature_of(node: gs.Node, opset: int) -> Signature | None:
    """Return a node's signature, or None if neither ONNX nor ONNX Runtime defines its op."""
    return _signature(node.domain or "", node.op, opset)


def missing_part(node: gs.Node, opset: int) -> str | None:
    """Name a required input or attribute that the node lacks. That can crash ONNX's inference."""
    if node.domain or not onnx.defs.has(node.op, opset):
        return None
    given = {*node.attrs, *(index for index, tensor in enumerate(node.inputs) if tensor.name)}
    # TensorRT, and an upgrade of the opset, forgive what a later version made optional.
    newest = _required(node.op, onnx.defs.onnx_opset_version())
    parts = _required(node.op, opset).items()
    return next((part for key, part in parts if key in newest and key not in given), None)


@cache
def _required(op: str, opset: int) -> dict[int | str, str]:
    """Describe an op's required inputs by index, and its required attributes by name."""
    schema = onnx.defs.get_schema(op, opset)
    single = onnx.defs.OpSchema.FormalParameterOption.Single
    parts: dict[int | str, str] = {
        index: f"the input {formal.name}"
        for index, formal in enumerate(schema.inputs)
        if formal.option == single
    }
    required = (name for name, attribute in schema.attributes.items() if attribute.required)
    return parts | {name: f"the attribute {name}" for name in required}


@cache
def _signature(domain: str, op: str, opset: int) -> Signature | None:
    schema: Any
    try:
        schema = onnx.defs.get_schema(op, opset, domain)
        inputs = tuple(formal.type_str for formal in schema.inputs)
        outputs = tuple(formal.type_str for formal in schema.outputs)
    except onnx.defs.SchemaError:
        if (schema := _runtime_schemas().get((domain, op))) is None:
            return None
        inputs = tuple(formal.typeStr for formal in schema.inputs)
        outputs = tuple(formal.typeStr for formal in schema.outputs)
    spelled = {variable: [variable] for variable in (*inputs, *outputs)}
    spelled |= {rule.type_param_str: rule.allowed_type_strs for rule in schema.type_constraints}
    allowed = {
        variable: frozenset(_TENSOR_TYPES[name] for name in names if name in _TENSOR_TYPES)
        for variable, names in spelled.items()
    }
    return Signature(inputs, outputs, allowed)


@cache
def _runtime_schemas() -> dict[tuple[str, str], Any]:
    from onnxruntime.capi import _pybind_state

    # Some builds of ONNX Runtime leave this function out.
    schemas: list[Any] = getattr(_pybind_state, "get_all_operator_schema", list)()
    ordered = sorted(schemas, key=lambda schema: schema.since_version)
    return {(schema.domain, schema.name): schema for schema in ordered}
