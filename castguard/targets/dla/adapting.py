"""Exact rewrites of forms that would break a DLA's limits for no gain."""

import onnx_graphsurgeon as gs

from castguard.graph import walk
from castguard.graph.edit import Editor
from castguard.graph.weights import Weight, weight_of
from castguard.runtime.session import is_random
from castguard.targets.dla.limits import table_of


def remove_copies(graph: gs.Graph) -> None:
    """Remove each Identity and each Dropout that does not train, since a DLA may lack them."""
    editor = Editor(graph)
    for node in list(graph.nodes):
        is_copy = walk.op_of(node) in ("Identity", "Dropout") and not is_random(node)
        if is_copy and not any(t.outputs or t in editor.interface for t in node.outputs[1:]):
            node.outputs = node.outputs[:1]
            editor.bypass(node)
    editor.finish()


def match_constant_ranks(graph: gs.Graph, target: str) -> None:
    """Where the target refuses scalar and 1D constants, give them the rank of the result."""
    limits = table_of(target).limit
    refusing = {op for x in limits if x.measure == "broadcast_constant_ranks" for op in x.ops}
    editor = Editor(graph)
    for node in graph.nodes:
        rank = len(node.outputs[0].shape or ()) if walk.op_of(node) in refusing else 0
        for index, tensor in enumerate(list(node.inputs) if rank > 1 else ()):
            if isinstance(tensor, gs.Constant) and len(weight_of(tensor).shape) < 2:
                values = weight_of(tensor).read().reshape([1] * (rank - 1) + [-1])
                node.inputs[index] = editor.constant(f"{tensor.name}_{rank}d", Weight.of(values))
