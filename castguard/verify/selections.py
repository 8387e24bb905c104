"""Match the rows that a TopK, an NMS or a threshold selects as sets."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base.dtypes import Array
from castguard.graph import ops, walk
from castguard.graph.weights import scalar_of

# At worst, matching is quadratic in the rows. It takes so many at a time.
MOST_ROWS, _CHUNK = 2**13, 128
_COMPARING = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")


class Table(NamedTuple):
    """Outputs that share their rows, so that a box cannot part from its score and label."""

    # By output: the axis of its rows.
    axes: Mapping[str, int]
    # The leading axes. Each item of them has rows of its own.
    batch: tuple[int, ...] = ()

    def views(self, outputs: Mapping[str, Any], item: tuple[int, ...]) -> list[Array]:
        return [np.moveaxis(outputs[n], axis, len(item))[item] for n, axis in self.axes.items()]

    def rows(self, outputs: Mapping[str, Any], item: tuple[int, ...]) -> Array:
        """Return an item's outputs side by side, as [row, field]."""
        flat = [v.reshape(len(v), math.prod(v.shape[1:])) for v in self.views(outputs, item)]
        return np.asarray(np.nan_to_num(np.hstack(flat, dtype=float)))

    def ordered(
        self, reference: Mapping[str, Any], candidate: Mapping[str, Any], orders: Sequence[Array]
    ) -> dict[str, Array]:
        """Return the candidate's row for each of the reference's. At -1, the latter stands in."""
        ordered = {name: reference[name].astype(candidate[name].dtype) for name in self.axes}
        for item, order in zip(np.ndindex(self.batch), orders, strict=True):
            views = self.views(ordered, item), self.views(candidate, item)
            for ours, theirs in zip(*views, strict=True):
                ours[order >= 0] = theirs[order[order >= 0]]
        return ordered


class Selections:
    """The outputs of a graph that follow a TopK or an NMS."""

    def __init__(self, graph: gs.Graph) -> None:
        selectors = list(filter(_selects, walk.all_nodes(graph)))
        selected = {t for node in walk.downstream(graph, selectors) for t in node.outputs}
        self.names = [tensor.name for tensor in graph.outputs if tensor in selected]
        nms = [node for node in selectors if node.op != "TopK"]
        self._has_nms = bool(nms)
        # The row counts that a selection can have. None stands for any.
        self._lengths = {_k_of(node) for node in selectors}
        # The most rows that a selection lets through, and the scores that rows are compared with.
        self.caps = self._lengths | {scalar_of(walk.operand(node, 2)) for node in nms}
        tests = [node for node in walk.all_nodes(graph) if selectors and node.op in _COMPARING]
        levels = [*(walk.operand(node, 4) for node in nms), *(t for n in tests for t in n.inputs)]
        self.thresholds = {level for level in map(scalar_of, levels) if level is not None}

    def tables(self, reference: Mapping[str, Any]) -> Iterator[Table]:
        """Yield the tables that follow a TopK or an NMS."""
        tables: dict[tuple[int, ...], dict[str, int]] = {}
        for name in self.names:
            shape = getattr(reference.get(name), "shape", ())
            axes = [a for a, size in enumerate(shape) if size > 1 and self._lengths & {size, None}]
            if axes and shape[axes[0]] <= MOST_ROWS and reference[name].dtype.kind != "O":
                tables.setdefault(shape[: axes[0] + 1], {})[name] = axes[0]
        for leading, members in tables.items():
            # Without scores beside them, the order of a TopK's indices is all that ranks them.
            if self._has_nms or any(reference[name].dtype.kind == "f" for name in members):
                yield Table(members, leading[:-1])

    def match(
        self, reference: Mapping[str, Any], candidate: Mapping[str, Any]
    ) -> tuple[dict[str, Any], set[str]]:
        """Return the candidate with its rows in the reference's order, and the moved outputs."""
        matched, moved = dict(candidate), set[str]()
        for table in self.tables(reference):
            if all(reference[name].shape == np.shape(candidate[name]) for name in table.axes):
                items = np.ndindex(table.batch)
                orders = [
                    nearest(table.rows(reference, i), table.rows(candidate, i))[0] for i in items
                ]
                matched |= table.ordered(reference, candidate, orders)
                moved.update(table.axes if any((np.diff(o) < 0).any() for o in orders) else ())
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


def nearest(rows: Array, pool: Array, within: float = np.inf) -> tuple[Array, Array]:
    """Give each row a partner of its own in the pool. Returns their places and squared distances.

    A field's largest value counts as 1, and so does one step of a field of whole numbers. A row
    that has no partner `within` that distance takes none from another.
    """
    if not (len(rows) and len(pool)):
        return np.zeros(len(rows), int), np.full(len(rows), np.inf)
    scale = np.abs(pool).max(0).clip(np.finfo(float).tiny)
    scale[is_whole := (pool == np.rint(pool)).all(0)] = 1
    places = _by_key(rows[:, is_whole], pool[:, is_whole]) if within <= 1 else None
    # A value far beyond the others is just far away.
    with np.errstate(over="ignore"):
        rows, pool = ((side / scale).clip(-1e6, 1e6) for side in (rows, pool))
    halves = (pool**2).sum(1) / 2
    if places is None:
        places = _closest(rows, pool, halves) if pool.size else np.zeros(len(rows), int)
    gaps = ((rows - pool[places]) ** 2).sum(1)
    # The closest pairs go first. A partner that is taken becomes infinitely far from the others.
    for row in np.argsort(gaps, kind="stable")[: np.count_nonzero(gaps < within)].tolist():
        if halves[places[row]] == np.inf and len(rows) > MOST_ROWS:
            gaps[row] = np.inf
        elif halves[places[row]] == np.inf:
            left = halves - pool.dot(rows[row])
            places[row] = left.argmin()
            gaps[row] = 2 * left[places[row]] + rows[row].dot(rows[row])
        if gaps[row] < within:
            halves[places[row]] = np.inf
    return places, gaps


def _closest(rows: Array, pool: Array, halves: Array) -> Array:
    """Return each row's closest in the pool, given half the squared length of those.

    Both are sorted by one field, so that rows meet only the stretch of the pool that can win.
    """
    field = pool.std(0).argmax()
    order, places = np.argsort(pool[:, field]), np.zeros(len(rows), int)
    keys = pool[order, field]
    for chunk in np.array_split(np.argsort(rows[:, field]), 1 + len(rows) // _CHUNK):
        ours, reach = rows[chunk], 0.0
        # The best among their neighbours shows how far away a better one can be.
        for _ in range(2):
            start = keys.searchsorted(ours[0, field] - reach)
            end = keys.searchsorted(ours[-1, field] + reach, "right")
            near = np.sort(order[max(start - 1, 0) : end + 1])
            places[chunk] = near[(halves[near] - ours.dot(pool[near].T)).argmin(1)]
            reach = np.linalg.norm(ours - pool[places[chunk]], axis=1).max()
    return places


def _by_key(rows: Array, pool: Array) -> Array | None:
    """Look rows up by their whole numbers, if those tell them apart or a search is too costly."""
    # Adding zero gives -0.0 the bytes of 0.0.
    keys = {bytes(key): place for place, key in enumerate(pool + 0.0)}
    if len(keys) < len(pool) and len(rows) <= MOST_ROWS:
        return None
    return np.array([keys.get(bytes(key), 0) for key in rows + 0.0])
