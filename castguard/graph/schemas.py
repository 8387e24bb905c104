"""What op schemas say about a node: its required parts, and which types may be lowered."""

from functools import cache
from typing import Any, NamedTuple

import onnx
import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.errors import GraphError
from castguard.graph import ir, ops, walk

_TENSOR_TYPES = {
    f"tensor({name.lower()})": dtypes.from_onnx(code)
    for name, code in onnx.TensorProto.DataType.items()
    if code
}


class Signature(NamedTuple):
    """The type variable of each input and output, and the types that each may take."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    allowed: dict[str, frozenset[dtypes.DType]]

    # The last formal parameter may be variadic.
    def input_variable(self, index: int) -> str:
        return self.inputs[min(index, len(self.inputs) - 1)]

    def output_variable(self, index: int) -> str:
        return self.outputs[min(index, len(self.outputs) - 1)]


def signature_of(node: gs.Node, opset: int) -> Signature | None:
    """Return a node's signature, or None if neither ONNX nor ONNX Runtime defines its op."""
    return _signature(node.domain or "", node.op, opset)


def require_whole(node: gs.Node, opset: int) -> None:
    """Raise GraphError for a missing input or attribute, which can crash ONNX's inference."""
    if node.domain or not onnx.defs.has(node.op, opset):
        return
    given = {*node.attrs, *(index for index, tensor in enumerate(node.inputs) if tensor.name)}
    for key, part in _required(node.op, opset).items():
        # TensorRT, and an upgrade of the opset, forgive what a later version made optional.
        if key not in given and key in _required(node.op, onnx.defs.onnx_opset_version()):
            raise GraphError(f"{node.op} {repr(node.name) if node.name else 'node'} lacks {part}")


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


class Slots(NamedTuple):
    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()

    def tensors(self, node: gs.Node) -> list[gs.Tensor]:
        return [*(node.inputs[i] for i in self.inputs), *(node.outputs[i] for i in self.outputs)]


def float_tensors(node: gs.Node) -> list[gs.Tensor]:
    return [t for t in (*node.inputs, *node.outputs) if t.name and t.dtype in dtypes.PLANNED]


def is_planned(node: gs.Node) -> bool:
    """Whether a plan decides this node's type. Casts and fills follow their neighbours."""
    op = walk.op_of(node)
    is_adaptable = op in ops.CASTS or op in ops.SHAPE_READERS or op == "ConstantOfShape"
    return not is_adaptable and not walk.bodies(node) and bool(float_tensors(node))


def unsupported_reason(node: gs.Node, precision: dtypes.DType, opset: int) -> str | None:
    """Return why a planned node cannot run in `precision`, or None if it can."""
    tensors = [tensor for tensor in (*node.inputs, *node.outputs) if tensor.name]
    if ir.notes_of(node).stand_in is not None:
        return f"{walk.op_of(node)} has no CPU kernel, and keeps its types"
    if signature_of(node, opset) is None:
        return f"{walk.op_of(node)} has no known schema"
    if any(ir.container_type_of(tensor) for tensor in tensors):
        return "it works on a sequence, map or optional"
    if any(tensor.dtype is None for tensor in tensors):
        return "the type of one of its tensors is unknown"
    if walk.op_of(node) in ops.RANDOM:
        return "its random draws depend on its type"
    if node.op.startswith("Scatter") and node.attrs.get("reduction", "none") != "none":
        return "ONNX Runtime reduces in a Scatter only in FP32"
    if node.op == "DequantizeLinear" and node.attrs.get("output_dtype"):
        return "an attribute fixes its result's type"
    if reason := ops.traits_of(node).fp32_only:
        return reason
    if not slots_of(node, precision, opset).inputs:
        return f"{walk.op_of(node)} does not take {dtypes.name_of(precision)} in opset {opset}"
    return None


def slots_of(node: gs.Node, precision: dtypes.DType, opset: int) -> Slots:
    signature = signature_of(node, opset)
    if signature is None:
        return Slots()
    inputs = tuple(
        index
        for index, tensor in enumerate(node.inputs)
        if tensor.dtype in dtypes.PLANNED
        and precision in signature.allowed[signature.input_variable(index)]
        # Resize's region of interest has a type of its own, and coordinates need the bits.
        and not (walk.op_of(node) == "Resize" and index > 0)
    )
    variables = {signature.input_variable(index) for index in inputs}
    if inputs and node.op == "DequantizeLinear":
        # Its result has its scale's type, though from opset 23 on the schema does not say so.
        variables.add(signature.output_variable(0))
    if inputs and node.inputs[0].dtype in dtypes.PLANNED and inputs[0] != 0:
        return Slots()
    outputs = tuple(
        index
        for index, tensor in enumerate(node.outputs)
        if tensor.name and signature.output_variable(index) in variables
    )
    return Slots(inputs, outputs)
