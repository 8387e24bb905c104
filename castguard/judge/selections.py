"""Outputs after a TopK or an NMS are sets: rounding may reorder rows of nearly equal score."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from castguard.dtypes import Array
from castguard.graph import walk
from castguard.graph.weights import scalar_of

_SELECTORS = ("TopK", "NonMaxSuppression")
# Matching is quadratic in the rows that moved.
_MOST_ROWS = 4096


def selected_outputs(graph: gs.Graph) -> list[str]:
    """The outputs that depend on a selection."""
    selected: set[gs.Tensor] = set()
    for node in graph.nodes:
        inner = [n for body in walk.bodies(node) for n in walk.all_nodes(body)]
        selects = any(walk.op_of(n) in _SELECTORS for n in (node, *inner))
        if selects or not selected.isdisjoint(walk.reads(node)):
            selected.update(node.outputs)
    return [tensor.name for tensor in graph.outputs if tensor in selected]


def selection_lengths(graph: gs.Graph) -> set[int] | None:
    """The row counts that a selection can have, or None if only the data decides."""
    lengths = set()
    for node in walk.all_nodes(graph):
        if walk.op_of(node) in _SELECTORS:
            k = scalar_of(node.inputs[1]) if node.op == "TopK" and len(node.inputs) > 1 else None
            if k is None:
                return None
            lengths.add(int(k))
    return lengths


def match_rows(
    reference: Mapping[str, Any],
    candidate: Mapping[str, Any],
    names: Sequence[str],
    lengths: set[int] | None,
) -> dict[str, Any]:
    """The candidate with its selected rows in the reference's order.

    Outputs with the same row count move together, so a box cannot part from its score and label.
    """
    tables: dict[tuple[int, ...], list[str]] = {}
    for name in names:
        expected = reference[name]
        if not isinstance(expected, np.ndarray) or expected.shape != np.shape(candidate[name]):
            continue
        axes = [
            a for a, size in enumerate(expected.shape) if size > 1 and size in (lengths or [size])
        ]
        if axes and expected.shape[axes[0]] <= _MOST_ROWS and expected.dtype.kind != "O":
            tables.setdefault(expected.shape[: axes[0] + 1], []).append(name)
    matched = dict(candidate)
    for leading, members in tables.items():
        matched |= {name: candidate[name].copy() for name in members}
        for item in np.ndindex(leading[:-1]):
            pairs = [(reference[name][item], candidate[name][item]) for name in members]
            order = _nearest_order(pairs)
            for name in members:
                matched[name][item] = candidate[name][item][order]
    return matched


def _nearest_order(pairs: list[tuple[Array, Array]]) -> Array:
    rows = len(pairs[0][0])
    first, second = (
        np.nan_to_num(np.hstack([p[side].reshape(rows, -1).astype(float) for p in pairs]))
        for side in (0, 1)
    )
    scale = np.abs(first).max(axis=0)
    first, second = (side / np.where(scale > 0, scale, 1) for side in (first, second))
    squares = (first**2).sum(axis=1)[:, None] + (second**2).sum(axis=1)
    distances = squares - 2 * first @ second.T
    order, taken = np.full(rows, -1), np.zeros(rows, bool)
    for row in np.argsort(distances.min(axis=1), kind="stable"):
        order[row] = np.argmin(np.where(taken, np.inf, distances[row]))
        taken[order[row]] = True
    return order
