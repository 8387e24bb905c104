"""Compare a graph before and after a pass."""

from collections.abc import Hashable
from itertools import starmap
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base.formats.report import Changes
from castguard.graph import walk
from castguard.graph.weights import weight_of


def changes_between(before: gs.Graph, after: gs.Graph) -> Changes | None:
    """Count the added, removed and modified nodes, or return None. `before` must be canonical."""
    nodes = walk.all_nodes(after)
    old, new = ({node.name: node for node in each} for each in (walk.all_nodes(before), nodes))
    kept = [(node, new[name]) for name, node in old.items() if name in new]
    changes = Changes(
        added=len(nodes) - len(kept),
        removed=len(old) - len(kept),
        modified=len(kept) - sum(starmap(_same_node, kept)),
    )
    is_same = (
        changes == Changes()
        and before.opset == after.opset
        and _interface(before) == _interface(after)
    )
    return None if is_same else changes


def _interface(graph: gs.Graph) -> Hashable:
    return tuple((t.name, str(t.dtype), str(t.shape)) for t in (*graph.inputs, *graph.outputs))


def _same_node(old: gs.Node, new: gs.Node) -> bool:
    return (
        _outline(old) == _outline(new)
        and all(map(_same, old.inputs, new.inputs))
        and all(map(_same, old.outputs, new.outputs))
        and all(map(_same, old.attrs.values(), new.attrs.values()))
    )


def _outline(node: gs.Node) -> Hashable:
    return node.domain or "", node.op, len(node.inputs), len(node.outputs), *node.attrs


def _same(old: Any, new: Any) -> bool:
    if type(old) is not type(new):
        return False
    if isinstance(old, gs.Variable):
        return old.name == new.name and old.dtype is new.dtype
    if isinstance(old, gs.Graph):
        return _interface(old) == _interface(new)
    if isinstance(old, gs.Constant):
        first, second = weight_of(old), weight_of(new)
        if first is second or (first.dtype, first.shape) != (second.dtype, second.shape):
            return first is second
        return np.array_equal(first.read(), second.read())
    return old is new or repr(old) == repr(new)
