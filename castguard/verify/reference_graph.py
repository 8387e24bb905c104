"""Make the reference's graph: the input model, widened, in a form that ONNX Runtime runs."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress

import onnx_graphsurgeon as gs

from castguard.analysis.casts import CastScan, cast_nodes, scan_casts
from castguard.analysis.ranges import measure
from castguard.base import dtypes
from castguard.base.errors import GraphError, InputError
from castguard.base.options import OLDEST_OPSET, Options
from castguard.base.patterns import select
from castguard.base.text import command_line, listed
from castguard.data.samples import Samples
from castguard.graph import edit, retype, walk
from castguard.graph.opset import convert_opset
from castguard.graph.protobuf import export_weights_as_inputs
from castguard.runtime.kernels import open_session
from castguard.runtime.session import has_stand_ins

USE_RUNNABLE_OPS = (
    "The reference runs on ONNX Runtime's CPU provider: export with ops and types that it has."
)


def trusted_casts(graph: gs.Graph, options: Options) -> Collection[str]:
    return select(options.trust, [node.name for node in cast_nodes(graph)], "--trust", "Cast")


class ReferenceGraph:
    """The input model with its low precision widened, and the Casts that data shows to wrap."""

    def __init__(self, original: gs.Graph, trusted: Collection[str], widen: Sequence[str]) -> None:
        _require_comparable_outputs(original)
        self.graph = edit.clone(original)
        retype.widen_floats(self.graph, spared_casts=trusted)
        self.differences = [*_float_differences(original, trusted), *_make_runnable(self.graph)]
        # The integer Casts that may wrap, and are not widened yet.
        self._doubtful = [
            scan.node.name
            for scan in scan_casts(self.graph)
            if scan.is_integer_to_integer and (scan.can_overflow or scan.marks_the_end)
            if scan.node.name not in trusted
        ]
        what = "integer Cast that can wrap and has no --trust"
        self.asked = list(select(widen, self._doubtful, "--widen", what))
        self.unexplained: list[str] = []
        self._widen(self.asked)
        # For the first runs. Every doubtful Cast is widened in it, so that no wrap crashes them.
        self.probe = self.graph
        if self._doubtful:
            retype.widen_integer_casts(widened := edit.clone(self.graph), set(self._doubtful))
            self.probe = self.graph if load_error(widened) else widened

    def widen_wraps(self, samples: Samples) -> list[str]:
        """Widen the integer Casts that wrap on these samples, and return their names."""
        if not self._doubtful:
            return []
        sources = {n.inputs[0].name for n in cast_nodes(self.graph) if n.name in self._doubtful}
        scans = [
            scan
            for scan in scan_casts(self.graph, measure(self.probe, [samples], only=sources))
            if scan.node.name in self._doubtful and (scan.overflows or scan.marks_the_end)
        ]
        self.unexplained += (_wrap_text(scan) for scan in scans if scan.overflows)
        self._widen(wrapping := [scan.node.name for scan in scans])
        return wrapping

    def _widen(self, names: list[str]) -> None:
        if names:
            retype.widen_integer_casts(self.graph, names)
            self._doubtful = [name for name in self._doubtful if name not in names]
            self.differences.append(f"Integer Casts that can wrap are widened: {listed(names)}.")


def _wrap_text(scan: CastScan) -> str:
    name, target = scan.node.name, dtypes.name_of(scan.target).upper()
    widen, trust = (command_line([flag, name]) for flag in ("--widen", "--trust"))
    return (
        f"The Cast {name!r} to {target} wraps on the data. If that is a bug, give {widen}; "
        f"if it is meant, as in a hash, give {trust}"
    )


def _require_comparable_outputs(graph: gs.Graph) -> None:
    for tensor in graph.outputs:
        dtype = tensor.dtype
        if dtype is not None and dtype not in dtypes.NUMBERS and dtype.kind != "O":
            what = f"output {tensor.name!r} is {dtypes.name_of(dtype)}"
            step = "End the model with a Cast or a DequantizeLinear."
            raise InputError(f"{what}, which ONNX Runtime cannot return", step)


def _float_differences(original: gs.Graph, trusted: Collection[str]) -> Iterator[str]:
    low_precision = {t for t in walk.all_tensors(original) if t.dtype in dtypes.LOW_PRECISION}
    narrowing = (node.name for node in cast_nodes(original) if node.outputs[0] in low_precision)
    if casts := [name for name in narrowing if name not in trusted]:
        yield f"The model's own Casts to FP16 or BF16 are widened to FP32: {listed(casts)}."
    elif low_precision and not trusted:
        yield "The model's FP16 or BF16 tensors are computed in FP32."


def load_error(graph: gs.Graph) -> GraphError | None:
    """Return ONNX Runtime's error on loading a graph. One with stand-ins is not tried."""
    if has_stand_ins(graph):
        return None
    try:
        open_session(export_weights_as_inputs(graph).model, threads=1)
    except GraphError as error:
        return error
    return None


def _make_runnable(graph: gs.Graph) -> list[str]:
    """Upgrade an old opset or narrow FP64 if ONNX Runtime lacks kernels. Return what changed."""
    differences = []
    has_fp64 = any(tensor.dtype in {dtypes.FP64} for tensor in walk.all_tensors(graph))
    is_unusual = any(node.domain or walk.bodies(node) for node in walk.all_nodes(graph))
    if graph.opset >= OLDEST_OPSET and not has_fp64 and not is_unusual:
        return []
    if graph.opset < 9 and any(node.op == "Scan" for node in walk.all_nodes(graph)):
        cause = "the model has the batched Scan of opset 8, which ONNX cannot upgrade faithfully"
        raise InputError(cause, "Export it with opset 13 or later.")
    first_error = error = load_error(graph)
    if error and graph.opset < OLDEST_OPSET:
        with suppress(GraphError):
            convert_opset(graph, OLDEST_OPSET)
            differences.append(f"It is upgraded to opset {OLDEST_OPSET}, which ONNX Runtime runs.")
            error = load_error(graph)
    if error and has_fp64:
        retype.widen_floats(graph, {dtypes.FP64})
        differences.append("FP64 is computed in FP32, since ONNX Runtime lacks an FP64 kernel.")
        error = load_error(graph)
    if error:
        raise InputError(str(first_error), USE_RUNNABLE_OPS)
    return differences
