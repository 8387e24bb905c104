"""Apply `--shape` to the sizes that an export fixed, where the graph allows it."""

import onnx_graphsurgeon as gs

from castguard.base.declare import Shapes
from castguard.base.errors import GraphError, InputError
from castguard.base.text import listed
from castguard.data.fit import fits, is_dynamic, is_given_by_value
from castguard.data.samples import random_samples
from castguard.graph import walk
from castguard.graph.canonicalize import set_shapes
from castguard.runtime.session import Live, Stepper


def override_fixed_sizes(graph: gs.Graph, shapes: Shapes) -> None:
    """Change the fixed sizes that differ in `shapes`. Raises InputError if a node needs them."""
    changed, batches = {}, set[object]()
    for tensor in graph.inputs:
        old, new = tensor.shape or (), shapes.get(tensor.name, ())
        if len(old) == len(new) and not fits(new, old) and not is_given_by_value(tensor, new):
            changed[tensor.name] = [
                a if is_dynamic(a) else b for a, b in zip(old, new, strict=True)
            ]
            batches |= {old[0]} - {new[0]}
    if not changed:
        return
    try:
        before = _shapes_in_a_run(graph, {n: s for n, s in shapes.items() if n not in changed})
    except GraphError:
        # Random inputs do not suit this model, so the run on the data has to tell.
        before = {}
    set_shapes(graph, changed)
    try:
        after = _shapes_in_a_run(graph, shapes) if before else {}
        for node in walk.all_nodes(graph):
            if node.op == "Reshape" and _keeps_old_size(node, before, after, batches):
                raise GraphError(f"node {node.name!r} reshapes to the old size")
    except GraphError as error:
        cause = f"--shape cannot change the fixed size of {listed(changed)}: {error}"
        step = "Export the model at that size or with dynamic axes, or give all tied inputs theirs."
        raise InputError(cause, step) from error


def _shapes_in_a_run(graph: gs.Graph, given: Shapes) -> Shapes:
    """Return the shape of each tensor in a run on random inputs."""
    shapes = {}

    def observe(node: gs.Node | None, outputs: list[gs.Tensor], live: Live) -> None:
        shapes.update({tensor.name: getattr(live[tensor], "shape", ()) for tensor in outputs})

    Stepper(graph, observe).run(next(iter(random_samples(graph.inputs, 0, given))))
    return shapes


def _keeps_old_size(reshape: gs.Node, before: Shapes, after: Shapes, batches: set[object]) -> bool:
    """Whether a changed size went into a Reshape's -1, which runs but mixes rows or positions."""
    data, result = (
        dict(enumerate(zip(before.get(t.name, ()), after.get(t.name, ()), strict=False)))
        for t in (reshape.inputs[0], reshape.outputs[0])
    )
    changed = {axis: old for axis, (old, new) in data.items() if old != new}
    kept = {axis: old for axis, (old, new) in result.items() if old == new}
    return bool(changed.items() & kept.items() or (changed and 0 in kept and kept[0] in batches))
