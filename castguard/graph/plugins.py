"""Handle plugin nodes: cut them off the end of a graph, reattach them, and set their types."""

from collections.abc import Sequence

import onnx
import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.dtypes import FP32, DType
from castguard.graph import edit, ir, walk
from castguard.graph.canonicalize import canonicalize
from castguard.graph.opset import convert_opset


def is_users_own(node: gs.Node) -> bool:
    """Whether this is a custom op for which the user gave a reference, and so has a plugin."""
    is_known = node.domain == "com.microsoft" or onnx.defs.has(node.op, node.domain or "")
    return ir.notes_of(node).stand_in is not None and not is_known


def without_tail(graph: gs.Graph, tail: Sequence[gs.Node]) -> gs.Graph:
    """Return a copy that ends in what `tail` reads, with `tail` kept for reattaching."""
    made = {tensor for node in tail for tensor in node.outputs}
    needed = dict.fromkeys([*(t for node in tail for t in walk.reads(node)), *graph.outputs])
    taken = [t for t in needed if t not in made and not isinstance(t, gs.Constant)]
    aside = edit.extract_subgraph(graph, tail, taken, graph.outputs)
    head = edit.clone(graph)
    tensors = {tensor.name: tensor for tensor in walk.all_tensors(head)}
    head.outputs = [tensors[t.name] for t in taken if t.inputs or t in graph.outputs]
    edit.prune(head)
    ir.annotate(head, tail=aside)
    return head


def as_shipped(graph: gs.Graph, keeping_outputs: bool = False) -> gs.Graph:
    """Return the model as it ships: with what `without_tail` cut off, and no inner outputs."""
    if ir.notes_of(graph).inner_outputs and not keeping_outputs:
        edit.show_inner_outputs(graph := edit.clone(graph), ())
        edit.prune(graph)
    if (aside := ir.notes_of(graph).tail) is None:
        return graph
    joined, tail = edit.clone(graph), edit.clone(aside)
    if tail.opset != joined.opset:
        convert_opset(tail, joined.opset)
    ends = {tensor.name: tensor for tensor in (*joined.inputs, *joined.outputs)}
    taken = {tensor.name for tensor in tail.inputs}
    # A pass may have added one, such as the guards' flag.
    others = [t for t in joined.outputs if keeping_outputs or t.name not in taken]
    outputs = [ends[t.name] if t.name in taken else t for t in tail.outputs]
    joined.nodes += tail.nodes
    joined.outputs = list(dict.fromkeys([*outputs, *others]))
    editor = edit.Editor(joined)
    for tensor in tail.inputs:
        source = ends[tensor.name]
        if tensor.dtype is not None:
            source = editor.converted(joined, source, tensor.dtype)
        edit.redirect(tensor, source)
    editor.finish()
    type_ports(joined)
    ir.annotate(joined, tail=None)
    return canonicalize(joined)


def type_ports(graph: gs.Graph) -> None:
    """Put Casts around each plugin whose inputs or outputs the user gave other float types."""
    nodes = [node for node in walk.all_nodes(graph) if any(ir.notes_of(node).port_types)]
    for editor, node in edit.editing(graph, nodes):
        inputs, outputs = ir.notes_of(node).port_types
        for index, tensor, dtype in _differing(node.inputs, inputs):
            if (cast := walk.producer_if(tensor, "Cast")) and cast.inputs[0].dtype == dtype != FP32:
                tensor = cast.inputs[0]
            node.inputs[index] = editor.converted(editor.scope_of[node], tensor, dtype)
        for index, tensor, dtype in _differing(node.outputs, outputs):
            name = f"{tensor.name}_{dtypes.name_of(dtype)}"
            editor.cast(node, editor.replace_output(node, index, name, dtype), tensor)


def _differing(ports: edit.Inputs, types: Sequence[DType]) -> list[tuple[int, gs.Tensor, DType]]:
    floats = ((i, t) for i, t in enumerate(ports[: len(types)]) if t.dtype in dtypes.PLANNED)
    return [(i, tensor, types[i]) for i, tensor in floats if tensor.dtype != types[i]]
