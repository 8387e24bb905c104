"""The built-in converter: lower nodes as their schemas allow, and Cast at the boundaries."""

from collections.abc import Collection

import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.dtypes import FP32, DType
from castguard.graph import ops, walk
from castguard.graph.edit import Editor
from castguard.graph.schemas import Slots, slots_of


def lower(graph: gs.Graph, low_precision_nodes: Collection[str], precision: DType) -> None:
    """Lower the named nodes of an all-FP32 graph. Every graph's inputs and outputs stay FP32."""
    editor = Editor(graph)
    lowered_copy: dict[gs.Tensor, gs.Tensor] = {}
    for scope, node in list(walk.scoped_nodes(graph)):
        if walk.op_of(node) in ops.SHAPE_READERS:
            continue
        slots = (
            slots_of(node, precision, graph.opset) if node.name in low_precision_nodes else Slots()
        )
        for index, tensor in enumerate(list(node.inputs)):
            if index in slots.inputs:
                wanted = editor.converted(scope, lowered_copy.get(tensor, tensor), precision)
            elif tensor.dtype in dtypes.LOW_PRECISION:
                wanted = editor.converted(scope, tensor, FP32)
            else:
                continue
            if wanted is not tensor:
                node.inputs[index] = wanted
        for index in slots.outputs:
            output = node.outputs[index]
            if output in editor.interface:
                name = f"{output.name}_{dtypes.name_of(precision)}"
                lowered_copy[output] = editor.replace_output(node, index, name, precision)
                editor.cast(scope, lowered_copy[output], output)
            else:
                output.dtype = precision
    editor.finish()
