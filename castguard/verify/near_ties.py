"""Tell a flip on a near-tie from a wrong label, index or row, by the reference's deciding values.

The decisions behind the outputs, such as an ArgMax, are rerun on moved values. A flip's lead is the
share of their allowed move that makes the reference flip too. Nothing inside the candidate is
needed, so this holds for a real engine and for anyone's conversion.
"""

import contextlib
import itertools
import math
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from castguard.analysis.decisions import Decision, decided_outputs, find_decisions, pooled_from
from castguard.analysis.masks import masks_in
from castguard.analysis.meaning import meaning_of
from castguard.base.dtypes import Array
from castguard.base.errors import GraphError
from castguard.graph import edit, walk
from castguard.runtime.kernels import Values
from castguard.runtime.session import Live, Session, Stepper
from castguard.verify.eval_set import EvalSet
from castguard.verify.meters import Outputs, OutputVerdict, Tolerances
from castguard.verify.scales import finite, without_last_layers
from castguard.verify.selections import MOST_ROWS, Selections, Table, nearest

_LEADS = [2.0**-n for n in range(6, -1, -1)]
# One value may move this many times as far as all may in the root mean square.
_PEAK = 3
# The deciding values are sized on so many samples, or until they are this many.
_MOST_SAMPLES, _ENOUGH_VALUES = 32, 2**12
# A row that differs by a whole step, or by a field's whole range, is another row.
_SAME_ROW = 0.9
# Several near-ties at once can add a row that no rerun has. One such row is allowed for this many
# rows of the reference, and one for this many rows that near-ties have added.
_ROWS_PER_STRAY, _GAINS_PER_STRAY = 100, 4

# The reference's outputs after moves of its deciding values, each with its lead.
_Outcomes = Sequence[tuple[float, Outputs]]


class Reruns:
    """Runs a graph once, and then only its decisions and what follows them, on moved operands."""

    def __init__(self, graph: gs.Graph, move: Callable[[Decision, Array], Array]) -> None:
        """`move` returns how far each of a decision's values may move."""
        graph, self._move = edit.clone(graph), move
        decisions, editor = find_decisions(graph), edit.Editor(graph)
        # Each decision reads a copy of its operand, so that other readers see no change.
        self._copies: dict[str, Decision] = {}
        for each in decisions:
            copy = editor.compute(graph, "Identity", [each.operand], "moved", each.operand.dtype)
            pooled = walk.reachable([each.pooled], pooled_from) if each.pooled else []
            for node in (each.node, *(node for tensor in pooled for node in tensor.inputs)):
                node.inputs = [copy if t is each.operand else t for t in node.inputs]
            self._copies[copy.inputs[0].name] = each
        editor.finish()
        tail = walk.downstream(graph, editor.added)
        made = {tensor for node in tail for tensor in node.outputs}
        read = dict.fromkeys(tensor for node in tail for tensor in walk.reads(node))
        inputs = [t for t in read if isinstance(t, gs.Variable) and t not in made]
        outputs = [tensor for tensor in graph.outputs if tensor in made]
        self._tail = Stepper(edit.extract_subgraph(graph, tail, inputs, outputs))
        shown = [t for d in decisions for t in (d.operand, d.pooled or d.node.outputs[-1])]
        graph.outputs = list(dict.fromkeys([*inputs, *shown]))
        # Returns the decisions' operands for a feed, with all else that a rerun needs.
        self.values = Session(graph).run
        has_ties = any(each.kind == "peak" or each.node.op == "TopK" for each in decisions)
        self._signs = (1, -1, 0) if has_ties else (1, -1)

    def outcomes(self, known: Values, share: float) -> list[Values]:
        """Return the outputs for a share of the move: in either direction, and as a tie."""
        found = []
        for sign in self._signs:
            # A moved index may lie outside its table.
            with contextlib.suppress(GraphError):
                found.append(self._rerun(known, share, sign))
        return found

    def _rerun(self, known: Values, share: float, sign: int) -> Values:
        """Run the tail on moved operands. With a `sign` of 0, a peak ties with close rivals."""
        unmoved: dict[str, tuple[Decision, Array]] = {}

        def observe(node: gs.Node | None, outputs: list[gs.Tensor], live: Live) -> None:
            if node is None:
                return
            if decision := self._copies.get(node.name):
                unmoved[decision.node.name] = decision, (values := live[outputs[0]])
                random = np.random.default_rng([int(1 / share), abs(sign)])
                draws = random.random(values.shape, np.float32)
                move = share * self._move(decision, values)
                moved = decision.nudged(values, move, draws, sign, known)
                live[outputs[0]] = moved.astype(values.dtype, copy=False)
            elif node.name in unmoved:
                decision, values = unmoved[node.name]
                if node.op == "TopK":
                    live[outputs[0]] = np.take_along_axis(values, live[outputs[1]], decision.axis)
                elif decision.kind == "peak" and not sign:
                    gaps = np.abs(live[node.inputs[0]] - live[node.inputs[1]])
                    is_tie = gaps <= 2 * share * self._move(decision, values)
                    live[outputs[0]] = np.where(is_tie, "Equal" in node.op, live[outputs[0]])

        return self._tail.run(known, observe)


class Flips(NamedTuple):
    """One output's flips on near-ties, among `total` values or rows."""

    flipped: int = 0
    total: int = 0
    ratio: float = 0.0
    sample: int = 0

    @classmethod
    def of(cls, leads: Array, total: int, sample: int) -> "Flips":
        # The leads that are overturned show how far the values move in the root mean square.
        mean = math.sqrt((leads**2).sum() / max(leads.size, _PEAK**2))
        return cls(leads.size, total, max(float(leads.max(initial=0)), _PEAK * mean), sample)

    def joined(self, other: "Flips") -> "Flips":
        worst = max(self, other, key=lambda each: each.ratio)
        return worst._replace(flipped=self.flipped + other.flipped, total=self.total + other.total)


class NearTies:
    """Undoes the flips that near-ties explain. A sample is rerun when it first has a flip."""

    def __init__(
        self, graph: gs.Graph, data: EvalSet, selections: Selections, limits: Tolerances
    ) -> None:
        self._graph, self._data, self._selections, self._limits = graph, data, selections, limits
        self.decided = decided_outputs(graph)
        self._lock, self._moves = threading.Lock(), dict[Decision, float]()

    def undone(
        self, names: list[str], data: EvalSet, sample: int, reference: Outputs, got: Outputs
    ) -> tuple[dict[str, Any], dict[str, Flips]]:
        """Return the candidate's outputs of these names without their near-ties, and those."""
        if not any(self._flipped(reference[name], got[name]).any() for name in names):
            return {}, {name: Flips(total=reference[name].size) for name in names}
        reruns: list[tuple[float, Outputs]] = []
        known = cache(lambda: self._reruns.values(data.feed(sample)))
        for lead in _LEADS:
            with self._lock:
                if (key := f"{sample}-{self._limits.error}-{lead}") not in data.expected:
                    data.expected.put(key, {"": self._reruns.outcomes(known(), lead)})
            reruns += [(lead, outputs) for outputs in data.expected.get(key)[""]]
            undone, leads, is_all = self._explained(names, reference, got, reruns)
            if is_all:
                break
        return undone, {name: Flips.of(*each, sample) for name, each in leads.items()}

    def _explained(
        self, names: list[str], reference: Outputs, got: Outputs, reruns: _Outcomes
    ) -> tuple[dict[str, Any], dict[str, tuple[Array, int]], bool]:
        """Undo the flips that the reruns have too. Also returns their leads, and if that is all."""
        undone, leads = dict[str, Any](), dict[str, tuple[Array, int]]()
        runs = [reference, got, *(outputs for _, outputs in reruns)]
        tables = list(_varying_tables(names, runs))
        left = set(names).difference(*(table.axes for table in tables))
        tables += [t for t in self._selections.tables(reference) if left.issuperset(t.axes)]
        for table in tables:
            left.difference_update(table.axes)
            found = [_matched(table, i, reference, got, reruns) for i in np.ndindex(table.batch)]
            orders, own = [order for order, _ in found], np.concatenate([x for _, x in found])
            if np.isfinite(own).all():
                undone |= table.ordered(reference, got, orders)
                leads |= dict.fromkeys(table.axes, (own, sum(map(len, orders))))
        is_all = len(undone) + len(left) == len(names)
        for name in (name for name in names if name in left):
            if len({np.shape(run[name]) for run in runs}) > 1:
                is_all = False
                continue
            where, undone[name] = self._flipped(reference[name], got[name]), got[name].copy()
            pairs = ((lead, outputs[name][where]) for lead, outputs in reruns)
            expected, flipped = reference[name][where], got[name][where]
            own = _leads(expected, flipped, pairs, self._limits.error)
            undone[name][where] = np.where(is_tie := np.isfinite(own), expected, flipped)
            leads[name] = own[is_tie], where.size
            is_all &= bool(is_tie.all())
        return undone, leads, is_all

    def verdict(self, name: str, flips: Flips, is_wrong: bool) -> OutputVerdict:
        """Count an output's flips. If it `is_wrong` without them, say that it is no near-tie."""
        near_ties = f"the near-ties of {self.decided[name]}"
        figure = detail = f"{flips.flipped:,} of {flips.total:,} flipped on {near_ties}"
        if is_wrong:
            figure, detail = "", f"that is beyond {near_ties}"
        elif flips.ratio > 1:
            detail += ", which is more than rounding explains"
        return OutputVerdict(name, 0.0, flips.ratio, flips.sample, detail, figure=figure)

    def _flipped(self, expected: Array, got: Any) -> Array:
        if expected.shape != np.shape(got):
            return np.ones((), bool)
        if expected.dtype.kind != "f":
            return np.asarray(expected != got)
        got, expected = _ordered(got), _ordered(expected)
        is_far = np.abs(got - expected) > self._limits.error * np.abs(expected)
        return np.asarray(is_far | ((got != expected) & _is_whole(got) & _is_whole(expected)))

    @cached_property
    def _reruns(self) -> Reruns:
        return Reruns(self._graph, self._move)

    def _move(self, decision: Decision, values: Array) -> Array:
        """Return how far each of a decision's values may move."""
        if meaning_of(decision.operand).is_probability:
            return np.minimum(self._limits.probability, self._limits.log_odds * values)
        if decision not in self._moves:
            self._moves[decision] = self._allowed(decision)
        return np.asarray(self._moves[decision], values.dtype)

    def _allowed(self, decision: Decision) -> float:
        """Return how far a decision's values may move, by their size on the calibration data."""
        name, seen = decision.operand.name, np.zeros((3, 0))
        baseline = (graph := without_last_layers(self._graph, name)) and Session(graph)
        for feed in itertools.islice(self._data.feeds(), _MOST_SAMPLES):
            values = self._reruns.values(feed)[name]
            kept, values = np.isfinite(values), finite(values)
            kept &= ~masks[0] if (masks := masks_in(values)) and not masks[0].all() else True
            mean = 0
            if (axis := decision.axis) is not None:
                counts = kept.sum(axis, keepdims=True).clip(1)
                mean = (values * kept).sum(axis, keepdims=True) / counts
            level = finite(baseline.run(feed)[name]) if baseline else values
            forms = values, values - mean, values - (level if level.shape == values.shape else 0)
            if (seen := np.hstack([seen, [x[kept] for x in forms]])).shape[1] >= _ENOUGH_VALUES:
                break
        if not seen.size:
            return 0.0
        variations = self._limits.variation * seen[1:].std(1)
        size = self._limits.error * math.sqrt(np.mean(seen[0] ** 2))
        return float(_PEAK * variations[variations > 0].min(initial=size))


def _ordered(values: Array) -> Array:
    """Return floats that can be subtracted, with huge ones in place of NaN and Inf."""
    return np.asarray(np.nan_to_num(values.astype(float), nan=2e300, posinf=1e300, neginf=-1e300))


def _is_whole(values: Array) -> Array:
    return np.asarray(values == np.rint(values))


def _leads(
    expected: Array, got: Array, reruns: Iterable[tuple[float, Array]], limit: float
) -> Array:
    """Return the lead at which each value comes to lie among those of the reruns, or Inf."""
    got, leads = _ordered(got), np.full(got.shape, np.inf)
    low = high = expected = _ordered(expected)
    is_near = _is_whole(got)
    slack = np.where(is_near, 0, limit * np.abs(got))
    for lead, values in ((lead, _ordered(values)) for lead, values in reruns):
        reached = got.clip(low := np.minimum(low, values), high := np.maximum(high, values))
        # A float that has only moved a little towards a rerun's has not flipped.
        is_near = is_near | (np.abs(got - values) < np.abs(got - expected) / 2)
        is_reached = is_near & (reached != expected) & (np.abs(got - reached) <= slack)
        leads[np.isinf(leads) & is_reached] = lead
    return leads


def _matched(
    table: Table, item: tuple[int, ...], reference: Outputs, candidate: Outputs, reruns: _Outcomes
) -> tuple[Array, Array]:
    """Return the candidate's row for each of the reference's, and each gain's or loss's lead."""
    expected, got = table.rows(reference, item), table.rows(candidate, item)
    pool, comes, goes = expected, np.zeros(len(expected)), np.full(len(expected), np.inf)
    for lead, rows in ((lead, table.rows(outputs, item)) for lead, outputs in reruns):
        new, gone = _missing_rows(rows, pool), _missing_rows(expected, rows)
        new = new[: max(2 * max(MOST_ROWS, len(expected)) - len(pool), 0)]
        pool, comes = np.vstack([pool, rows[new]]), np.append(comes, [lead] * len(new))
        goes[gone] = np.minimum(goes[gone], lead)
    places, gaps = nearest(got, pool, _SAME_ROW)
    is_found, order = gaps < _SAME_ROW, np.full(len(pool), -1)
    order[places[is_found]] = np.flatnonzero(is_found)
    came, order = comes[(order >= 0) & (comes > 0)], order[: len(expected)]
    excused = len(expected) // _ROWS_PER_STRAY + len(came) // _GAINS_PER_STRAY
    strays = int((~is_found).sum()) - excused
    return order, np.concatenate([came, goes[order < 0], [np.inf] * strays])


def _varying_tables(names: Sequence[str], runs: Sequence[Outputs]) -> Iterator[Table]:
    """Yield the tables whose number of rows differs between runs of one sample."""
    tables: dict[tuple[int, ...], dict[str, int]] = {}
    for name in names:
        shapes = [np.shape(run[name]) for run in runs]
        sizes = list(zip(*shapes, strict=True)) if len(set(map(len, shapes))) == 1 else []
        axes = [axis for axis, each in enumerate(sizes) if len(set(each)) > 1]
        if len(axes) == 1:
            tables.setdefault(sizes[axes[0]], {})[name] = axes[0]
    yield from map(Table, tables.values())


def _missing_rows(rows: Array, others: Array) -> list[int]:
    """Return the places of the rows that have no exact twin of their own among the others."""
    twins, missing = Counter(map(np.ndarray.tobytes, others)), []
    for place, key in enumerate(map(np.ndarray.tobytes, rows)):
        twins[key] -= 1
        if twins[key] < 0:
            missing.append(place)
    return missing
