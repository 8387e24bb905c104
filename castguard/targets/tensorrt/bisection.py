"""Find the node that a builder refuses, where its message names none."""

import bisect
import re
from collections.abc import Callable

import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.errors import GraphError
from castguard.graph import edit, walk

# The types that an engine's output may have. A quantized tensor is judged with its consumer.
_RETURNABLE = dtypes.PLANNED | {dtypes.INT32, dtypes.INT64, dtypes.BOOL}


def first_refused(
    graph: gs.Graph, error: GraphError, build: Callable[[gs.Graph], object], suspect: str | None
) -> gs.Node | None:
    """Return the last node of the shortest start of `graph` that `build` refuses with `error`.

    It is None if a graph without nodes is refused too, as for its profile or a full GPU.
    """

    def is_refused(count: int) -> bool:
        try:
            build(_start_of(graph, count))
        except GraphError as other:
            # A cut can cause a refusal of its own, as where an output has no bounded size.
            return _kind(other) == _kind(error)
        return False

    if not graph.nodes or is_refused(0):
        return None
    for index, node in enumerate(graph.nodes):
        if node.name == suspect and is_refused(index + 1) and not is_refused(index):
            return node
    return graph.nodes[bisect.bisect_left(range(1, len(graph.nodes)), True, key=is_refused)]


def _kind(error: GraphError) -> list[str]:
    return re.findall(r"^\w+ \w+ \w+|Error Code \d+", str(error))


def _start_of(graph: gs.Graph, count: int) -> gs.Graph:
    """Return the first nodes as a graph, whose outputs are what the other nodes read of them."""
    nodes = graph.nodes[:count]
    needed = {*graph.outputs, *(t for node in graph.nodes[count:] for t in walk.reads(node))}
    made = (tensor for node in nodes for tensor in node.outputs)
    outputs = [tensor for tensor in made if tensor in needed and tensor.dtype in _RETURNABLE]
    start = edit.extract_subgraph(graph, nodes, graph.inputs, outputs)
    editor = edit.Editor(start)
    # An engine needs an output.
    for tensor in [] if outputs else start.inputs[:1]:
        start.outputs.append(editor.compute(start, "Identity", [tensor], "copy", tensor.dtype))
    editor.finish()
    return start
