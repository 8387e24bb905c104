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
from castguard.transforms.qdq_groups import is_quantizer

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
    if (
        not scan.can_overflow
        or scan.source not in dtypes.NUMBERS
        or scan.target not in dtypes.NUMBERS
        or _is_inside_a_pair(scan.node)
    ):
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
            guards.items.append(guards._guard(editor, scan, overflow, rows))
        if rows:
            output = editor.compute(graph, "Concat", rows, FLAG_OUTPUT, INT32, axis=0)
            output.shape = (len(rows), 2)
            graph.outputs.append(output)
            guards.flag_output = output.name
            guards._plumbing.add(output.name)
        guards.nodes = {node.name for node in editor.added}
        editor.finish()
        return guards

    def _guard(
        self, editor: Editor, scan: CastScan, overflow: Overflow, rows: list[gs.Tensor]
    ) -> Guard:
        cast, bounds = scan.node, scan.threshold
        assert bounds is not None and scan.source is not None and scan.target is not None
        scope, name, first = editor.scope_of[cast], f"{cast.name}_guard", len(editor.added)
        dtype = _COMPARED_AS.get(scan.source, scan.source)
        values = cast.inputs[0]
        if dtype != scan.source:
            values = editor.compute(
                scope, "Cast", [values], f"{name}_wide", dtype, to=dtypes.to_onnx(dtype)
            )
        low: gs.Tensor = editor.constant(f"{name}_low", bounds[0], dtype)
        high: gs.Tensor = editor.constant(f"{name}_high", bounds[1], dtype)
        stub: Literal["saturate", "flag", "assert"] = "saturate"
        row = None
        if overflow == "flag" and _can_lift(editor, scope):
            faults = _count_faults(editor, scope, values, scan.target, bounds, name)
            stub, row = "flag", len(rows)
            rows.append(_lift(editor, scope, faults, self._plumbing))
        # An assertion that the calibration data trips would make the model useless.
        elif overflow == "assert" and not (scan.overflows or (scan.stats and scan.stats.nans)):
            faults = _count_faults(editor, scope, values, scan.target, bounds, name)
            worst = editor.compute(scope, "ReduceMax", [faults], f"{name}_worst", INT32, keepdims=0)
            # Any fault indexes past this one-element table, and the error gives the node's name.
            table = editor.constant(f"{name}_table", [bounds[1]], dtype)
            high = editor.compute(scope, "Gather", [table, worst], f"{name}_high", dtype)
            editor.added[-1].name = editor.names.fresh(f"overflow or NaN in Cast {cast.name}")
            stub = "assert"
        cast.inputs[0] = _saturate(editor, scope, values, (low, high), bounds[1], name)
        return Guard(cast.name, editor.added[-1].name, editor.added[first].name, bounds, stub, row)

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


def _saturate(
    editor: Editor,
    scope: gs.Graph,
    values: gs.Tensor,
    ends: tuple[gs.Tensor, gs.Tensor],
    most: float,
    name: str,
) -> gs.Tensor:
    """Clip `values` to `ends`, and return the result.

    ONNX Runtime's INT64 Clip, Min and Max let 2**31 past a bound of 2**31 - 1. Its comparisons are
    right, so those saturate first. The Clip then only states the bounds for other tools.
    """
    dtype = values.dtype
    if dtype in {INT64}:
        for op, end in zip(("Less", "Greater"), ends, strict=True):
            beyond = editor.compute(scope, op, [values, end], f"{name}_beyond", dtypes.BOOL)
            values = editor.compute(scope, "Where", [beyond, end, values], f"{name}_kept", dtype)
        if most > dtypes.limits(INT32)[1]:
            return values
    return editor.compute(scope, "Clip", [values, *ends], name, dtype)


def _can_lift(editor: Editor, scope: gs.Graph) -> bool:
    while scope is not editor.graph:
        owner = editor.owner_of[scope]
        if walk.op_of(owner) not in ("If", "Loop", "Scan"):
            return False
        scope = editor.scope_of[owner]
    return True


@dataclass(frozen=True)
class GuardPolicy:
    overflow: Overflow
    trusted_casts: Collection[str]

    def apply(self, graph: gs.Graph, ranges: Ranges) -> tuple[Guards, list[CastScan]]:
        """Guard the Casts that need it, in a graph that has no guards. Also gives those Casts."""
        scans = [
            scan
            for scan in scan_casts(graph, ranges)
            if needs_guard(scan) and scan.node.name not in self.trusted_casts
        ]
        if scans and graph.opset < OLDEST_OPSET:
            cause = f"guards need opset {OLDEST_OPSET}"
            raise InputError(cause, "Put `prepare` first in --passes.")
        return Guards.insert(graph, scans, self.overflow), scans


def _count_faults(
    editor: Editor,
    scope: gs.Graph,
    values: gs.Tensor,
    target: DType,
    clip: tuple[float, float],
    name: str,
) -> gs.Tensor:
    """Add nodes that count into an INT32 row [[overflows, NaNs]], and return that row."""
    source = values.dtype
    assert source is not None

    def add(op: str, inputs: list[gs.Tensor], dtype: DType | None, **attrs: int) -> gs.Tensor:
        return editor.compute(scope, op, inputs, f"{name}_{op.lower()}", dtype, **attrs)

    def total(flags: gs.Tensor) -> gs.Tensor:
        return add("ReduceSum", [add("Cast", [flags], INT32, to=dtypes.to_onnx(INT32))], INT32)

    row = add("Reshape", [values, editor.constant(f"{name}_shape", [1, -1], INT64)], source)
    low, high = (
        editor.constant(f"{name}_limit", end, source) for end in _valid(source, target, clip)
    )
    outside = add("Or", [add("Less", [row, low], BOOL), add("Greater", [row, high], BOOL)], BOOL)
    nans = editor.constant(f"{name}_no_nans", [[0]], INT32)
    counts = [total(outside), total(add("IsNaN", [row], BOOL)) if source in dtypes.FLOATS else nans]
    faults = add("Concat", counts, INT32, axis=1)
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
                body.outputs.append(new("branch"))
                editor.connect(
                    body, "Identity", [row if body is scope else zeros], body.outputs[-1]
                )
            owner.outputs.append(outer)
        else:
            so_far, updated = new("so_far"), new("updated")
            editor.connect(scope, "Add", [so_far, row], updated)
            plumbing.add(zeros.name)
            LoopView(owner).carry(zeros, so_far, updated, outer)
        scope, row = editor.scope_of[owner], outer
    return row
