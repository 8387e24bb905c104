"""Give a model's inputs other sizes than those that its export fixed."""

import math
from collections.abc import Mapping, Sequence

import onnx_graphsurgeon as gs

from castguard.base.errors import GraphError, InputError
from castguard.graph import edit, walk
from castguard.graph.canonicalize import infer, validate_types
from castguard.graph.weights import weight_of

Shapes = Mapping[str, Sequence[int | str | None]]


def at_shapes(graph: gs.Graph, shapes: Shapes) -> gs.Graph:
    """Return a copy whose inputs have these shapes, with all other shapes inferred again."""
    _set_shapes(graph := edit.clone(graph), shapes)
    return graph


def override_sizes(graph: gs.Graph, shapes: Shapes) -> None:
    """Change the fixed sizes that differ in `shapes`. Raises InputError if a node needs them."""
    changed, batches = {}, set[object]()
    for tensor in graph.inputs:
        old, given = list(tensor.shape or ()), shapes.get(tensor.name, ())
        pairs = zip(old, given, strict=False)
        new = [size if isinstance(was, int) and was >= 0 else was for was, size in pairs]
        if given and new != old:
            changed[tensor.name] = new
            batches |= {old[0]} - {new[0]}
    if not changed:
        return
    try:
        before = {tensor.name: tensor.shape for tensor in walk.all_tensors(at_shapes(graph, {}))}
        _set_shapes(graph, changed)
        for node in walk.all_nodes(graph):
            if node.op == "Reshape" and isinstance(target := node.inputs[1], gs.Constant):
                sizes, data = weight_of(target).read().tolist(), node.inputs[0]
                if _has_old_size(sizes, before[data.name] or (), data.shape or (), batches):
                    raise GraphError(f"the node {node.name!r} reshapes to the constant {sizes}")
        validate_types(graph)
    except GraphError as error:
        cause = f"--shape cannot change the fixed size of {', '.join(map(repr, changed))}: {error}"
        step = "Export the model at that size or with dynamic axes, or give all tied inputs theirs."
        raise InputError(cause, step) from error


def _set_shapes(graph: gs.Graph, shapes: Shapes) -> None:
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


def _has_old_size(
    target: list[int], old: Sequence[object], new: Sequence[object], batches: set[object]
) -> bool:
    """Whether a Reshape's constant target is tied to the shape that its data had before.

    With a -1 in the target it would still run, and mix rows or positions.
    """
    pairs = list(zip(old, new, strict=False))
    changed = {i: a for i, (a, b) in enumerate(pairs) if a != b and type(a) is type(b) is int}
    if not changed:
        return False
    if min(target, default=1) > 0:
        return math.prod(target) != math.prod(size for size in new if isinstance(size, int))
    return target[0] in batches or any(changed.get(i) == size for i, size in enumerate(target))
