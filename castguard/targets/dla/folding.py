"""Compute now what static shapes make constant, as a DLA has no shape arithmetic."""

import math
from collections.abc import Collection

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.dtypes import Array
from castguard.graph import edit, ir, ops, walk
from castguard.graph.canonicalize import canonicalize
from castguard.graph.shapes import inferred_outputs
from castguard.graph.weights import Weight, weight_of
from castguard.runtime.kernels import Kernels, fed_tensors
from castguard.runtime.session import is_random
from castguard.targets.dla.shapes import dimensions, is_static

# A result larger than this and than its inputs would bloat the file. TensorRT folds it itself.
_MOST_ELEMENTS = 2**20
# ONNX Runtime does not round as these types do.
_FOLDED_TYPES = dtypes.NUMBERS - dtypes.LOW_PRECISION


def fold_constants(graph: gs.Graph, spared: Collection[str]) -> int:
    """Fold constants and infer all possible shapes. Return the number of nodes removed."""
    count = len(walk.all_nodes(graph))
    while _fold_once(graph, spared):
        pass
    return max(count - len(walk.all_nodes(graph)), 0)


def _fold_once(graph: gs.Graph, spared: Collection[str]) -> bool:
    """Infer and fold each node in turn. Return whether another sweep may find more."""
    edit.replace_contents(graph, canonicalize(graph))
    editor, kernels = edit.Editor(graph), Kernels(graph)
    has_changed = False
    for node in list(graph.nodes):
        _infer_shapes(node, graph.opset)
        if walk.op_of(node) == "If" and isinstance(node.inputs[0], gs.Constant):
            _inline_branch(editor, node)
            has_changed = True
        elif node.name not in spared and editor.interface.isdisjoint(node.outputs):
            for tensor, values in _results(node, kernels).items():
                edit.redirect(tensor, ir.Constant(tensor.name, Weight.of(values)))
                has_changed = True
    editor.finish()
    return has_changed


def _infer_shapes(node: gs.Node, opset: int) -> None:
    outputs = {tensor.name: tensor for tensor in node.outputs if tensor.name}
    if node.domain or walk.bodies(node) or all(map(is_static, outputs.values())):
        return
    for found in inferred_outputs(node, opset):
        if found.name in outputs and is_static(found):
            outputs[found.name].shape = found.shape


def _results(node: gs.Node, kernels: Kernels) -> dict[gs.Tensor, Array]:
    """Return the values of a node's outputs, if they are constant and worth storing."""
    op, outputs = walk.op_of(node), [tensor for tensor in node.outputs if tensor.name]
    if op in ops.SHAPE_READERS and is_static(node.inputs[0]):
        shape = dimensions(node.inputs[0])[node.attrs.get("start") : node.attrs.get("end")]
        return {outputs[0]: np.array(shape if op == "Shape" else math.prod(shape), np.int64)}
    fed = [tensor for tensor in fed_tensors(node) if isinstance(tensor, gs.Constant)]
    if (
        len(fed) != len(set(walk.reads(node)))
        or op in ops.QUANTIZING
        or is_random(node)
        or walk.bodies(node)
        or not all(tensor.dtype in _FOLDED_TYPES for tensor in (*fed, *outputs))
    ):
        return {}
    values = [weight_of(tensor).read() for tensor in fed]
    results = kernels.kernel_for(node, values)(values)
    most = max([_MOST_ELEMENTS, *(array.size for array in values)])
    is_small = all(array.size <= most for array in results)
    return dict(zip(outputs, results, strict=True)) if is_small else {}


def _inline_branch(editor: edit.Editor, node: gs.Node) -> None:
    """Replace an If on a constant, as exporters write for a squeeze, by the branch it takes."""
    assert isinstance(node.inputs[0], gs.Constant)
    is_true = weight_of(node.inputs[0]).read().item()
    taken = node.attrs.pop("then_branch" if is_true else "else_branch")
    editor.graph.nodes.extend(taken.nodes)
    results = list(node.outputs)
    editor.remove(node)
    for inner, outer in zip(taken.outputs, results, strict=True):
        editor.connect(editor.graph, "Identity", [inner], outer)
