"""Which of a node's inputs and outputs change type when it is lowered."""

from typing import NamedTuple

import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.dtypes import DType
from castguard.graph import ir, ops, walk
from castguard.graph.schemas import signature_of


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


def unsupported_reason(node: gs.Node, precision: DType, opset: int) -> str | None:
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


def slots_of(node: gs.Node, precision: DType, opset: int) -> Slots:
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
