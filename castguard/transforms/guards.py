"""Put guards in front of Casts, and take them out again while precision is planned.

A guard is a Clip. It may also count the values that the Cast cannot represent.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import onnx_graphsurgeon as gs

from castguard.analysis.casts import FAR_INSIDE, CastScan, scan_casts
from castguard.analysis.ranges import Ranges
from castguard.base import dtypes
from castguard.base.dtypes import BOOL, INT32, INT64, DType
from castguard.base.errors import InputError
from castguard.base.options import OLDEST_OPSET, Overflow
from castguard.graph import edit, walk
from castguard.graph.edit import Editor
from castguard.graph.walk import LoopView
from castguard.transforms.qdq import is_quantizer

FLAG_OUTPUT = "castguard_overflows"
# ONNX Runtime lacks Clip or comparisons for these.
_COMPARED_AS = {np.dtype(name): INT32 for name in ("int8", "uint8", "int16", "uint16")}
_COMPARED_AS[np.dtype("uint32")] = INT64
_ROW = (1, 2)


@dataclass(frozen=True)
class Guard:
    cast: str
    clip: str
    # The guard's first node, whose first input is what the Cast read before.
    entry: str
    bounds: tuple[float, float]
    stub: Literal["saturate", "flag", "assert"]
    # Its row in the flag output.
    row: int | None


def needs_guard(scan: CastScan) -> bool:
    """Whether a Cast needs a guard. An integer overflows silently, so only a proof exempts it."""
    are_numbers = {scan.source, scan.target} <= dtypes.NUMBERS
    if not (scan.can_overflow and are_numbers) or _is_inside_a_pair(scan.node):
        return False
    return scan.target in dtypes.INTEGERS or not scan.has_room(FAR_INSIDE)


def _is_inside_a_pair(cast: gs.Node) -> bool:
    """Whether a Cast lies between a Q and its DQ, which a Clip would separate."""
    sides = (walk.producers(cast), walk.consumers(cast))
    return all(any(map(is_quantizer, side)) for side in sides)


@dataclass
class Guards:
    """The guards that are in the graph now."""

    items: list[Guard] = field(default_factory=list)
    nodes: set[str] = field(default_factory=set)
    flag_output: str | None = None
    _plumbing: set[str] = field(default_factory=set)

    @classmethod
    def insert(cls, graph: gs.Graph, scans: list[CastScan], overflow: Overflow) -> "Guards":
        """Guard the Casts of `scans`, in a graph that has no guards."""
        guards = cls()
        if overflow == "none" or not scans:
            return guards
        editor = Editor(graph)
        rows: list[gs.Tensor] = []
        for scan in scans:
            guards.items.append(_GuardBuilder(editor, scan).build(overflow, rows, guards._plumbing))
        if rows:
            output = editor.compute(graph, "Concat", rows, FLAG_OUTPUT, INT32, axis=0)
            output.shape = (len(rows), 2)
            graph.outputs.append(output)
            guards.flag_output = output.name
            guards._plumbing.add(output.name)
        guards.nodes = {node.name for node in editor.added}
        editor.finish()
        return guards

    def stripped(self, graph: gs.Graph) -> gs.Graph:
        """Return a copy of `graph` without these guards."""
        graph = edit.clone(graph)
        if not self.items:
            return graph
        nodes = {node.name: node for node in walk.all_nodes(graph)}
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
    overflow: Overflow
    trusted_casts: Collection[str]

    def apply(self, graph: gs.Graph, ranges: Ranges) -> tuple[Guards, list[CastScan]]:
        """Guard the Casts that need it, in a graph that has no guards. Return the Casts too."""
        scans = [
            scan
            for scan in scan_casts(graph, ranges)
            if needs_guard(scan) and scan.node.name not in self.trusted_casts
        ]
        if scans and graph.opset < OLDEST_OPSET:
            cause = f"guards need opset {OLDEST_OPSET}"
            raise InputError(cause, "Put `prepare` first in --passes.")
        return Guards.insert(graph, scans, self.overflow), scans


class _GuardBuilder:
    """Adds the nodes of one Cast's guard."""

    def __init__(self, editor: Editor, scan: CastScan) -> None:
        assert scan.threshold is not None and scan.source is not None and scan.target is not None
        self._editor, self._scan = editor, scan
        self._bounds, self._target = scan.threshold, scan.target
        self._dtype = _COMPARED_AS.get(scan.source, scan.source)
        self._scope, self._name = editor.scope_of[scan.node], f"{scan.node.name}_guard"

    def build(self, overflow: Overflow, rows: list[gs.Tensor], plumbing: set[str]) -> Guard:
        """Add the guard. A flag's row goes into `rows`. For `plumbing`, see `_lift`."""
        editor, scan, dtype, bounds = self._editor, self._scan, self._dtype, self._bounds
        cast, values, first = scan.node, scan.node.inputs[0], len(editor.added)
        if dtype != scan.source:
            values = self._add("Cast", [values], dtype, "wide", to=dtypes.to_onnx(dtype))
        low, high = self._constant("low", bounds[0]), self._constant("high", bounds[1])
        stub: Literal["saturate", "flag", "assert"] = "saturate"
        row = None
        if overflow == "flag" and _can_lift(editor, self._scope):
            stub, row = "flag", len(rows)
            rows.append(_lift(editor, self._scope, self._count_faults(values), plumbing))
        # An assertion that the calibration data trips would make the model useless.
        elif overflow == "assert" and not (scan.overflows or (scan.stats and scan.stats.nans)):
            worst = self._add("ReduceMax", [self._count_faults(values)], INT32, "worst", keepdims=0)
            # Any fault indexes past this one-element table, and the error gives the node's name.
            high = self._add("Gather", [self._constant("table", [bounds[1]]), worst], dtype, "high")
            editor.added[-1].name = editor.names.fresh(f"overflow or NaN in Cast {cast.name}")
            stub = "assert"
        cast.inputs[0] = self._saturate(values, low, high)
        return Guard(cast.name, editor.added[-1].name, editor.added[first].name, bounds, stub, row)

    def _add(
        self, op: str, inputs: list[gs.Tensor], dtype: DType, role: str = "", **attrs: int
    ) -> gs.Tensor:
        name = f"{self._name}_{role or op.lower()}"
        return self._editor.compute(self._scope, op, inputs, name, dtype, **attrs)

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
        return self._editor.compute(self._scope, "Clip", [values, *ends], self._name, self._dtype)

    def _count_faults(self, values: gs.Tensor) -> gs.Tensor:
        """Add nodes that count into an INT32 row [[overflows, NaNs]], and return that row."""
        add, dtype = self._add, self._dtype

        def total(flags: gs.Tensor) -> gs.Tensor:
            return add("ReduceSum", [add("Cast", [flags], INT32, to=dtypes.to_onnx(INT32))], INT32)

        row = add("Reshape", [values, self._constant("shape", [1, -1], INT64)], dtype)
        low, high = (self._constant("limit", n) for n in _valid(dtype, self._target, self._bounds))
        sides = [add("Less", [row, low], BOOL), add("Greater", [row, high], BOOL)]
        overflows, nans = total(add("Or", sides, BOOL)), self._constant("no_nans", [[0]], INT32)
        if dtype in dtypes.FLOATS:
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


def _can_lift(editor: Editor, scope: gs.Graph) -> bool:
    while scope is not editor.graph:
        owner = editor.owner_of[scope]
        if walk.op_of(owner) not in ("If", "Loop", "Scan"):
            return False
        scope = editor.scope_of[owner]
    return True


def _lift(editor: Editor, scope: gs.Graph, row: gs.Tensor, plumbing: set[str]) -> gs.Tensor:
    """Return the row as a tensor of the main graph, summed over a loop's iterations.

    The names of the tensors added to any list of inputs or outputs go into `plumbing`.
    """

    def new(suffix: str) -> gs.Tensor:
        tensor = editor.variable(f"{row.name}_{suffix}", INT32)
        tensor.shape = _ROW
        plumbing.add(tensor.name)
        return tensor

    while scope is not editor.graph:
        owner = editor.owner_of[scope]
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
            LoopView(owner).carry(zeros, so_far, updated, outer)
        scope, row = editor.scope_of[owner], outer
    return row
