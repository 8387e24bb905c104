"""Find what can overflow or run out of bounds at larger shapes than the data had."""

import math
from collections.abc import Iterator

import onnx_graphsurgeon as gs

from castguard.analysis.bounds import Bounds
from castguard.analysis.casts import Risk, scan_casts
from castguard.base import dtypes
from castguard.base.declare import Shapes
from castguard.graph import edit, ops, walk
from castguard.graph.canonicalize import set_shapes
from castguard.graph.weights import scalar_of, weight_of


def faults_of_growth(graph: gs.Graph, largest: Shapes, known_good: Shapes) -> dict[str, str]:
    """Return, by node name, the faults that are possible at `largest` but not at `known_good`."""
    if largest == known_good:
        return {}
    already = dict(_faults(graph, known_good))
    return {n: why for n, why in _faults(graph, largest) if n not in already}


def _faults(graph: gs.Graph, shapes: Shapes) -> Iterator[tuple[str, str]]:
    set_shapes(graph := edit.clone(graph), shapes)
    for scan in scan_casts(graph):
        if scan.can_overflow or Risk.LOST_RESOLUTION in scan.possible:
            what = "can represent" if scan.can_overflow else "can represent exactly"
            reach = f"can meet {scan.bounds.magnitude:.10g}"
            yield scan.node.name, f"{reach}, more than {dtypes.name_of(scan.target)} {what}"
    bounds = Bounds(graph)
    for node in walk.all_nodes(graph):
        result = node.outputs[0]
        is_fp16_math = result.dtype in {dtypes.FP16} and walk.op_of(node) != "Cast"
        if (rows := _table_length(node)) is not None:
            is_slice = node.op == "Slice"
            needed = bounds.of(node.inputs[2 if is_slice else 1]).high + (not is_slice)
            if needed > rows:
                yield node.name, f"can need {needed:.10g} entries of a table that has {rows}"
        elif is_fp16_math and bounds.of(result).magnitude > dtypes.limits(dtypes.FP16)[1]:
            yield node.name, "can overflow fp16"
        known = ([size for size in t.shape or () if isinstance(size, int)] for t in node.outputs)
        if max(map(math.prod, known)) > ops.LONGEST_DIMENSION:
            yield node.name, "makes more elements than an INT32 counts"


def _table_length(node: gs.Node) -> int | None:
    """Return the length of the constant that a Gather or Slice reads, along its axis."""
    if walk.op_of(node) not in ("Gather", "Slice") or len(node.inputs) < 2:
        return None
    axis = node.attrs.get("axis", 0)
    if walk.operand(node, 3) is not None:
        axis = scalar_of(node.inputs[3])
    if not isinstance(table := node.inputs[0], gs.Constant) or axis is None:
        return None
    return weight_of(table).shape[int(axis)]
