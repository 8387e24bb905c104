"""Count the values that a Cast cannot represent, and carry the counts out of nested graphs."""

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.dtypes import BOOL, INT32, INT64, DType
from castguard.graph import walk
from castguard.graph.control_flow import LoopView
from castguard.graph.edit import Editor

_ROW = (1, 2)


def count_faults(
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


def lift(editor: Editor, scope: gs.Graph, row: gs.Tensor, plumbing: set[str]) -> gs.Tensor:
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
