"""Give a model's inputs other sizes, and infer all that follows from them."""

from collections.abc import Mapping, Sequence

import onnx_graphsurgeon as gs

from castguard.graph import edit, walk
from castguard.graph.canonicalize import infer

Shapes = Mapping[str, Sequence[int | str | None]]


def at_shapes(graph: gs.Graph, shapes: Shapes) -> gs.Graph:
    """Return a copy whose inputs have these shapes."""
    set_shapes(graph := edit.clone(graph), shapes)
    return graph


def set_shapes(graph: gs.Graph, shapes: Shapes) -> None:
    for tensor in graph.inputs:
        if tensor.name in shapes:
            tensor.shape = list(shapes[tensor.name])
    inner = [t for t in walk.all_tensors(graph) if isinstance(t, gs.Variable) and t.inputs]
    ranks = {tensor: len(tensor.shape) for tensor in graph.outputs if tensor.shape is not None}
    for tensor in inner:
        tensor.shape = None
    infer(graph, inner, data_prop=True)
    # ONNX's checker wants a rank for each output.
    for tensor in (each for each in ranks if each.shape is None):
        tensor.shape = [None] * ranks[tensor]
