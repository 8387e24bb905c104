"""Allow for near-ties: match the rows after a TopK or an NMS as sets, and name close calls."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base.dtypes import Array
from castguard.graph import ops, walk
from castguard.graph.weights import scalar_of
from castguard.runtime.session import Stepper

# Matching is quadratic in the rows that moved.
_MOST_ROWS = 4096
_COMPARING = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_RANKING = ("ArgMax", "ArgMin", "TopK")


class Selections:
    """The outputs of a graph that follow a TopK or an NMS."""

    def __init__(self, graph: gs.Graph) -> None:
        selectors = list(filter(_selects, walk.all_nodes(graph)))
        selected: set[gs.Tensor] = set()
        if selectors:
            for node in graph.nodes:
                inner = (n for body in walk.bodies(node) for n in walk.all_nodes(body))
                if any(map(_selects, (node, *inner))) or not selected.isdisjoint(walk.reads(node)):
                    selected.update(node.outputs)
        self.names = [tensor.name for tensor in graph.outputs if tensor in selected]
        self._has_nms = any(node.op != "TopK" for node in selectors)
        # The row counts that a selection can have. None stands for any.
        self._lengths = {_k_of(node) for node in selectors}
        nms = [node for node in selectors if node.op != "TopK"]
        # The most rows that a selection lets through, and the scores that rows are compared with.
        self.caps = self._lengths | {scalar_of(walk.operand(node, 2)) for node in nms}
        tests = [node for node in walk.all_nodes(graph) if selectors and node.op in _COMPARING]
        levels = [*(walk.operand(node, 4) for node in nms), *(t for n in tests for t in n.inputs)]
        self.thresholds = {level for level in map(scalar_of, levels) if level is not None}

    def match(
        self, reference: Mapping[str, Any], candidate: Mapping[str, Any]
    ) -> tuple[dict[str, Any], set[str]]:
        """Return the candidate with its rows in the reference's order, and the outputs that moved.

        Outputs with one row count move together, so a box cannot part from its score and label.
        """
        tables: dict[tuple[int, ...], list[str]] = {}
        for name in self.names:
            expected = reference.get(name)
            if not isinstance(expected, np.ndarray) or expected.shape != np.shape(candidate[name]):
                continue
            shape = expected.shape
            axes = [a for a, size in enumerate(shape) if size > 1 and self._lengths & {size, None}]
            if axes and shape[axes[0]] <= _MOST_ROWS and expected.dtype.kind != "O":
                tables.setdefault(shape[: axes[0] + 1], []).append(name)
        matched, moved = dict(candidate), set[str]()
        for leading, members in tables.items():
            # Without scores beside them, the order of a TopK's indices is all that ranks them.
            if not (self._has_nms or any(reference[name].dtype.kind == "f" for name in members)):
                continue
            matched |= {name: candidate[name].copy() for name in members}
            for item in np.ndindex(leading[:-1]):
                order = _nearest_order([(reference[n][item], candidate[n][item]) for n in members])
                moved.update(members if (np.diff(order) < 0).any() else ())
                for name in members:
                    matched[name][item] = candidate[name][item][order]
        return matched, moved


def _k_of(node: gs.Node) -> float | None:
    return scalar_of(walk.operand(node, 1)) if node.op == "TopK" else None


def _selects(node: gs.Node) -> bool:
    """Whether a node is an NMS or a TopK, other than one that only sorts its whole axis."""
    if walk.op_of(node) != "TopK":
        return walk.op_of(node) == "NonMaxSuppression"
    shape, axis = node.inputs[0].shape, node.attrs.get("axis", -1)
    if (k := _k_of(node)) is not None:
        return not shape or shape[axis] != k
    count = walk.operand(node, 1)
    return count is None or walk.producer_if(walk.source(count, ops.SELECTING), "Shape") is None


def _nearest_order(pairs: list[tuple[Array, Array]]) -> Array:
    rows = len(pairs[0][0])
    first, second = (
        np.nan_to_num(np.hstack([p[side].reshape(rows, -1).astype(float) for p in pairs]))
        for side in (0, 1)
    )
    scale = np.abs(first).max(axis=0)
    # A value far beyond the reference's is just far away.
    with np.errstate(over="ignore"):
        first, second = (
            (side / np.where(scale > 0, scale, 1)).clip(-1e6, 1e6) for side in (first, second)
        )
    squares = (first**2).sum(axis=1)[:, None] + (second**2).sum(axis=1)
    distances = squares - 2 * first @ second.T
    order, taken = np.full(rows, -1), np.zeros(rows, bool)
    for row in np.argsort(distances.min(axis=1), kind="stable"):
        order[row] = np.argmin(np.where(taken, np.inf, distances[row]))
        taken[order[row]] = True
    return order


def describe_near_tie(graph: gs.Graph, feed: Mapping[str, Any], within: float) -> str | None:
    """Name the ArgMax or TopK whose choice on `feed` hangs on a relative gap below `within`."""
    if not any(walk.op_of(node) in _RANKING for node in walk.all_nodes(graph)):
        return None
    gaps: list[tuple[float, str, str]] = []

    def observe(node: gs.Node | None, _: list[gs.Tensor], live: Mapping[gs.Tensor, Any]) -> None:
        if node is not None and walk.op_of(node) in _RANKING:
            gaps.append((_smallest_gap(node, live), node.op, node.name))

    Stepper(graph, observe).run(feed)
    gap, op, name = min(gaps, default=(math.inf, "", ""))
    if gap > within:
        return None
    return f"{op} {name!r} has a near-tie there, with a relative gap of {gap:.1e}"


def _smallest_gap(node: gs.Node, live: Mapping[gs.Tensor, Any]) -> float:
    is_top_k = node.op == "TopK"
    axis = node.attrs.get("axis", -1 if is_top_k else 0)
    kept = live[node.outputs[0]].shape[axis] if is_top_k else 1
    ranked = np.sort(np.moveaxis(live[node.inputs[0]], axis, -1).astype(float), axis=-1)
    if node.op == "ArgMax" or (is_top_k and node.attrs.get("largest", 1)):
        ranked = ranked[..., ::-1]
    if not 0 < kept < ranked.shape[-1]:
        return math.inf
    last_in, first_out = ranked[..., kept - 1], ranked[..., kept]
    with np.errstate(invalid="ignore"):
        gaps = np.abs(last_in - first_out) / np.maximum(np.abs(last_in), np.abs(first_out))
    return float(gaps[np.isfinite(gaps)].min(initial=math.inf))
