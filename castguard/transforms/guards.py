"""Put guards in front of Casts, and take them out again while precision is planned.

A guard is a Clip, and a stub that counts the values which the Cast cannot represent. The count
turns the outputs into NaN, stops ONNX Runtime, or goes into an output of its own.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import numpy as np
import onnx_graphsurgeon as gs

from castguard.analysis.bounds import Bounds
from castguard.analysis.casts import FAR_INSIDE, CastScan, scan_casts
from castguard.analysis.ranges import Ranges
from castguard.analysis.stress.results import MASKING
from castguard.base import dtypes
from castguard.base.dtypes import BOOL, INT32, INT64, DType
from castguard.base.errors import InputError
from castguard.base.options import OLDEST_OPSET, Options
from castguard.graph import edit, walk
from castguard.graph.edit import Editor
from castguard.transforms.fp32_graph import activations
from castguard.transforms.masks import ending_in_softmax
from castguard.transforms.qdq import is_quantizer

FLAG_OUTPUT = "castguard_overflows"
# ONNX Runtime lacks Clip or comparisons for these.
_COMPARED_AS = {np.dtype(name): INT32 for name in ("int8", "uint8", "int16", "uint16")}
_COMPARED_AS[np.dtype("uint32")] = INT64
_ROW = (1, 2)
# What an output is filled with after an overflow. Other types have no value that looks wrong.
_MARKS = dict.fromkeys(dtypes.FLOATS, math.nan) | {t: dtypes.limits(t)[0] for t in (INT32, INT64)}

Stub = Literal["nan", "saturate", "flag", "assert"]


@dataclass(frozen=True)
class Guard:
    cast: str
    clip: str
    # The guard's first node, whose first input is what the Cast read before.
    entry: str
    bounds: tuple[float, float]
    stub: Stub
    # Its row in the flag output.
    row: int | None


def needs_guard(scan: CastScan) -> bool:
    """Whether a Cast needs a guard. An integer overflows silently, so only a proof exempts it."""
    are_numbers = {scan.source, scan.target} <= dtypes.NUMBERS
    if not (scan.can_overflow and are_numbers):
        return False
    # A Clip would separate a Q from its DQ.
    sides = (walk.producers(scan.node), walk.consumers(scan.node))
    if all(any(map(is_quantizer, side)) for side in sides):
        return False
    return scan.target in dtypes.INTEGERS or not scan.has_room(FAR_INSIDE)


def crowded_tensors(graph: gs.Graph, ranges: Ranges, precision: DType) -> set[gs.Tensor]:
    """Return the FP32 tensors that are too large to be cast down without a stub."""
    top, bounds, masked = dtypes.limits(precision)[1], Bounds(graph), ending_in_softmax(graph)
    return {
        tensor
        for tensor in activations(walk.all_tensors(graph))
        if ranges.magnitude(tensor) * FAR_INSIDE > top
        and bounds.of(tensor).magnitude > top
        and not masked.issuperset(tensor.outputs)
    }


@dataclass
class Guards:
    """The guards that are in the graph now."""

    items: list[Guard] = field(default_factory=list)
    nodes: set[str] = field(default_factory=set)
    flag_output: str | None = None
    _plumbing: set[str] = field(default_factory=set)
    # The Where nodes that show an overflow in the outputs.
    _marks: list[str] = field(default_factory=list)

    def stripped(self, graph: gs.Graph) -> gs.Graph:
        """Return a copy of `graph` without these guards."""
        graph = edit.clone(graph)
        if not self.items:
            return graph
        nodes, editor = {node.name: node for node in walk.all_nodes(graph)}, Editor(graph)
        for mark in (nodes[name] for name in self._marks if name in nodes):
            mark.inputs = mark.inputs[-1:]
            editor.bypass(mark)
        for guard in self.items:
            if guard.cast in nodes and guard.entry in nodes:
                nodes[guard.cast].inputs[0] = nodes[guard.entry].inputs[0]
        owners = walk.owners(nodes.values())
        holders: list[gs.Graph | gs.Node] = [*walk.all_graphs(graph), *owners]
        for holder in holders:
            holder.inputs = [t for t in holder.inputs if t.name not in self._plumbing]
            holder.outputs = [t for t in holder.outputs if t.name not in self._plumbing]
        edit.prune(graph)
        return graph


@dataclass(frozen=True)
class GuardPolicy:
    options: Options
    trusted_casts: Collection[str]
    # Outputs that are too large to copy for a mark, if another output can show it.
    caches: Collection[str] = ()

    def apply(self, graph: gs.Graph, ranges: Ranges) -> tuple[Guards, list[CastScan]]:
        """Guard the Casts that need it, in a graph that has no guards. Return the Casts too."""
        scans = [
            scan
            for scan in scan_casts(graph, ranges)
            if needs_guard(scan) and scan.node.name not in self.trusted_casts
        ]
        if not scans:
            return Guards(), scans
        if graph.opset < OLDEST_OPSET:
            cause = f"guards need opset {OLDEST_OPSET}"
            raise InputError(cause, "Put `prepare` first in --passes.")
        # Only a Cast that leads to an output with a mark can show its overflow.
        last = (node for t in graph.outputs if t.dtype in _MARKS for node in t.inputs)
        shown = {n for x in walk.reachable(last, walk.dependencies) for n in walk.with_nested(x)}
        guarded = [(scan, stub) for scan in scans if (stub := self._stub(scan, scan.node in shown))]
        return self._insert(graph, guarded) if guarded else Guards(), scans

    def _insert(self, graph: gs.Graph, scans: list[tuple[CastScan, Stub]]) -> Guards:
        guards, editor, rows = Guards(), Editor(graph), list[gs.Tensor]()
        before_softmax, counted = ending_in_softmax(graph), []
        model_ops = {node.op for node in editor.scope_of}
        inside = {owner: set(walk.with_nested(owner)) for owner in walk.owners(editor.scope_of)}
        for scan, stub in scans:
            builder, count = _GuardBuilder(editor, scan, model_ops), len(rows)
            if stub in ("nan", "assert") and scan.node in before_softmax:
                guards.items.append(builder.build_before_softmax())
            else:
                owners = [owner for owner, nodes in inside.items() if scan.node in nodes]
                guards.items.append(builder.build(stub, owners, rows, guards._plumbing))
            counted += [scan.node] * (len(rows) - count)
        if rows:
            counts = editor.compute(graph, "Concat", rows, FLAG_OUTPUT, INT32, axis=0)
            counts.shape = (len(rows), 2)
            if self.options.overflow == "flag":
                graph.outputs.append(counts)
                guards.flag_output = counts.name
                guards._plumbing.add(counts.name)
            else:
                guards._marks = self._mark(editor, counted, counts)
        guards.nodes = {node.name for node in editor.added}
        editor.finish()
        return guards

    def _stub(self, scan: CastScan, can_mark: bool) -> Stub | None:
        """Return a Cast's stub, or None where a Clip could only trip in silence."""
        stub, asserts = self.options.overflow, self.options.assert_integers
        if dtypes.is_integer(scan.target) and asserts is not None and stub != "none":
            stub = "assert" if asserts else "nan" if stub == "assert" else stub
        if stub not in ("nan", "assert"):
            return None if stub == "none" else stub
        # The model lives with what the data makes of it, such as the log of 0 that a Where drops.
        is_tripped = dtypes.is_integer(scan.target) and scan.overflows
        return None if is_tripped or (stub == "nan" and not can_mark) else stub

    def _mark(self, editor: Editor, casts: list[gs.Node], counts: gs.Tensor) -> list[str]:
        """Fill the outputs after these Casts with marks if a count is not 0. Return the Wheres."""
        graph, add, marks = editor.graph, partial(editor.compute, editor.graph), []
        walk.sort(graph)
        reached = {t for node in walk.downstream(graph, casts) for t in node.outputs}
        outputs = [t for t in dict.fromkeys(graph.outputs) if t in reached and t.dtype in _MARKS]
        worst = add("ReduceMax", [counts], f"{FLAG_OUTPUT}_worst", INT32, keepdims=0)
        zero = editor.constant("no_overflows", 0, INT32)
        tripped = add("Greater", [worst, zero], "overflowed", BOOL)
        for output in [tensor for tensor in outputs if tensor.name not in self.caches] or outputs:
            node, name, dtype = output.inputs[0], output.name, np.dtype(output.dtype)
            raw = editor.replace_output(node, node.outputs.index(output), f"{name}_unmarked", dtype)
            edit.redirect(output, raw)
            mark = editor.constant(f"{name}_mark", _MARKS[dtype], dtype)
            marks.append(editor.connect(graph, "Where", [tripped, mark, raw], output).name)
        return marks


class _GuardBuilder:
    """Adds the nodes of one Cast's guard."""

    def __init__(self, editor: Editor, scan: CastScan, model_ops: Collection[str]) -> None:
        assert scan.threshold is not None and scan.source is not None and scan.target is not None
        self._editor, self._scan, self._model_ops = editor, scan, model_ops
        self._bounds, self._target = scan.threshold, scan.target
        self._dtype = _COMPARED_AS.get(scan.source, scan.source)
        self._name = f"{scan.node.name}_guard"

    def build(
        self, stub: Stub, owners: list[gs.Node], rows: list[gs.Tensor], plumbing: set[str]
    ) -> Guard:
        """Add the guard. Its counts go into `rows`. For `owners` and `plumbing`, see `_lift`."""
        editor, scan, dtype, bounds = self._editor, self._scan, self._dtype, self._bounds
        cast, values, first = scan.node, scan.node.inputs[0], len(editor.added)
        if dtype != scan.source:
            values = self._add("Cast", [values], dtype, "wide", to=dtypes.to_onnx(dtype))
        low, high = self._constant("low", bounds[0]), self._constant("high", bounds[1])
        can_lift = all(walk.op_of(owner) in ("If", *walk.LOOPS) for owner in owners)
        stub = stub if can_lift or stub == "assert" else "saturate"
        row = len(rows) if stub == "flag" else None
        if stub != "saturate":
            faults = self._count_faults(values, counts_the_usual=stub == "flag")
            # Also beside an assertion, which only a CPU makes.
            if can_lift:
                rows.append(_lift(editor, faults, owners, plumbing))
        if stub == "assert":
            worst = self._add("ReduceMax", [faults], INT32, "worst", keepdims=0)
            # Any fault indexes past this one-element table, and the error gives the node's name.
            high = self._add("Gather", [self._constant("table", [bounds[1]]), worst], dtype, "high")
            editor.added[-1].name = editor.names.fresh(f"overflow or NaN in Cast {cast.name}")
        cast.inputs[0] = self._saturate(values, low, high)
        return Guard(cast.name, editor.added[-1].name, editor.added[first].name, bounds, stub, row)

    def build_before_softmax(self) -> Guard:
        """Add a Clip from below, as for a mask. The Softmax itself makes NaN of an Inf above.

        A count would read the scores a second time, and cost the attention its fused kernel.
        """
        cast, bounds = self._scan.node, (self._bounds[0], math.inf)
        cast.inputs[0] = self._saturate(cast.inputs[0], self._constant("low", bounds[0]))
        name = self._editor.added[-1].name
        return Guard(cast.name, name, name, bounds, "nan", None)

    def _add(
        self, op: str, inputs: list[gs.Tensor], dtype: DType, role: str = "", **attrs: int
    ) -> gs.Tensor:
        name = f"{self._name}_{role or op.lower()}"
        return self._editor.compute(self._scan.node, op, inputs, name, dtype, **attrs)

    def _constant(self, role: str, values: object, dtype: DType | None = None) -> gs.Tensor:
        return self._editor.constant(f"{self._name}_{role}", values, dtype or self._dtype)

    def _saturate(self, values: gs.Tensor, *ends: gs.Tensor) -> gs.Tensor:
        """Clip `values` to `ends`, and return the result.

        ONNX Runtime's INT64 Clip, Min and Max let 2**31 past a bound of 2**31 - 1. Its comparisons
        are right, so those saturate first. The Clip then only states the bounds for other tools.
        """
        if self._dtype == INT64:
            for op, end in zip(("Less", "Greater"), ends, strict=True):
                beyond = self._add(op, [values, end], BOOL, "beyond")
                values = self._add("Where", [beyond, end, values], INT64, "kept")
            if self._bounds[1] > dtypes.limits(INT32)[1]:
                return values
        cast = self._scan.node
        return self._editor.compute(cast, "Clip", [values, *ends], self._name, self._dtype)

    def _count_faults(self, values: gs.Tensor, counts_the_usual: bool) -> gs.Tensor:
        """Add nodes that count into an INT32 row [[overflows, NaNs]], and return that row.

        Inf and NaN are usual if the data has them or the model tests for them, as where they mark
        gaps. So is a float's overflow in the direction that the data or a mask takes.
        """
        add, dtype, stats = self._add, self._dtype, None if counts_the_usual else self._scan.stats

        def total(flags: gs.Tensor) -> gs.Tensor:
            return add("ReduceSum", [add("Cast", [flags], INT32, to=dtypes.to_onnx(INT32))], INT32)

        def outside(ends: tuple[float, float]) -> gs.Tensor:
            low, high = (self._constant("limit", end) for end in ends)
            sides = [add("Less", [row, low], BOOL), add("Greater", [row, high], BOOL)]
            return total(add("Or", sides, BOOL))

        row = add("Reshape", [values, self._constant("shape", [1, -1], INT64)], dtype)
        (low, high), (least, most) = _valid(dtype, self._target, self._bounds), dtypes.limits(dtype)
        if stats and dtypes.is_float(self._target):
            masked = [(r.low, r.high) for r in stats.stress_ranges if r.kind in MASKING]
            lows, highs = zip((stats.minimum, stats.maximum), *masked, strict=True)
            low, high = least if min(lows) < low else low, most if max(highs) > high else high
        overflows = outside((low, high))
        if stats and (stats.infs or "IsInf" in self._model_ops):
            overflows = add("Sub", [overflows, outside((least, most))], INT32)
        nans = self._constant("no_nans", [[0]], INT32)
        if dtype in dtypes.FLOATS and not (stats and (stats.nans or "IsNaN" in self._model_ops)):
            nans = total(add("IsNaN", [row], BOOL))
        faults = add("Concat", [overflows, nans], INT32, axis=1)
        faults.shape = _ROW
        return faults


def _valid(source: DType, target: DType, clip: tuple[float, float]) -> tuple[float, float]:
    """Return the range that casts correctly. It is wider than the Clip's: 255.9 is a UINT8."""
    if source not in dtypes.FLOATS or not dtypes.is_integer(target):
        return clip
    low, high = dtypes.limits(target)
    beyond = dtypes.convert(np.array([low - 1, high + 1], np.float64), source)
    inside = np.nextafter(beyond, np.zeros_like(beyond)).astype(np.float64)
    return min(float(inside[0]), clip[0]), max(float(inside[1]), clip[1])


def _lift(editor: Editor, row: gs.Tensor, owners: list[gs.Node], plumbing: set[str]) -> gs.Tensor:
    """Return the row as a tensor of the main graph, summed over a loop's iterations.

    It lies in the bodies of `owners`, innermost first. The names of the tensors added to any list
    of inputs or outputs go into `plumbing`.
    """

    def new(suffix: str) -> gs.Tensor:
        tensor = editor.variable(f"{row.name}_{suffix}", INT32)
        tensor.shape = _ROW
        plumbing.add(tensor.name)
        return tensor

    for owner in owners:
        scope = editor.scope_of[row.inputs[0]]
        zeros, outer = editor.constant(f"{row.name}_zeros", [[0, 0]], INT32), new("out")
        if owner.op == "If":
            for body in walk.bodies(owner):
                body.outputs.append(result := new("branch"))
                editor.connect(body, "Identity", [row if body is scope else zeros], result)
            owner.outputs.append(outer)
        else:
            so_far, updated = new("so_far"), new("updated")
            editor.connect(scope, "Add", [so_far, row], updated)
            plumbing.add(zeros.name)
            walk.LoopView(owner).carry(zeros, so_far, updated, outer)
        row = outer
    return row
