"""Probe a graph on one sample: each tensor's error, each Cast's values, scales and kernels."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import onnx_graphsurgeon as gs

from castguard.analysis.masks import is_mask_constant
from castguard.analysis.stats import Stats
from castguard.base import dtypes
from castguard.base.dtypes import FP32, Array
from castguard.base.errors import CastguardError, GraphError
from castguard.base.formats.probes import (
    CastProbe,
    ErrorColumn,
    ErrorMap,
    KernelCount,
    KernelSummary,
    Probes,
    TensorRow,
)
from castguard.base.formats.report import Check, KernelRow
from castguard.base.text import counted, listed, one_line
from castguard.graph import edit, ops, walk
from castguard.graph.edit import Editor
from castguard.graph.products import fused_operands, loses_in
from castguard.runtime.batching import Feed
from castguard.targets.backend import Backend
from castguard.verify.diagnose.lockstep import Lockstep, Step
from castguard.verify.diagnose.pairing import Pairing
from castguard.verify.diagnose.scales import ScaleWatch, scale_warnings
from castguard.verify.error import (
    TensorError,
    error_between,
    fit_scale,
    is_float_array,
    is_numeric,
    relative_error,
    scaled,
)
from castguard.verify.evaluator import Evaluator

# A backend returns all its outputs at once, and builds slowly with many.
_MOST_ELEMENTS = 2**25
_MOST_TENSORS = 512


@dataclass
class Column:
    """The errors of one run, by the candidate's tensor names, in the order in which they arose."""

    pairing: Pairing
    # Its `errors` are filled in at the end, by the reference's tensors.
    row: ErrorColumn
    errors: dict[str, float] = field(default_factory=dict)
    # Of the main graph's tensors that are worth a look on another backend.
    sizes: dict[str, int] = field(default_factory=dict)

    def see(self, step: Step) -> None:
        """Measure the simulator's results."""
        node = step.node
        for output in step.outputs:
            name, expected = output.tensor.name, output.counterpart
            if not (is_float_array(expected) and is_float_array(output.value)):
                continue
            if node and walk.op_of(node) in ops.REARRANGING and node.inputs[0].name in self.errors:
                self._add(name, self.errors[node.inputs[0].name])
                continue
            exponent, diff = fit_scale(expected, output.value)
            self._add(name, _shown(scaled(expected, exponent), output.value, diff))
            if node and not step.iterations:
                self.sizes[name] = output.value.size

    def see_exposed(self, values: Mapping[str, Array], step: Step) -> None:
        """Measure a real backend's `values` of the step's results."""
        for output in step.outputs:
            if (name := output.tensor.name) in values and output.counterpart is not None:
                other = output.value
                if self.row.against == "reference":
                    exponent, _ = fit_scale(output.counterpart, output.value)
                    other = scaled(output.counterpart, exponent)
                self._add(name, _shown(other, values[name], error_between(other, values[name])))

    def _add(self, name: str, error: float) -> None:
        # In a loop, the worst iteration counts.
        self.errors[name] = max(error, self.errors.get(name, 0.0))


class Prober:
    """Probes graphs on `feed`, which is named `sample`. A probe that fails leaves a note."""

    def __init__(self, evaluator: Evaluator, feed: Feed, sample: str) -> None:
        self._evaluator, self._feed, self._found = evaluator, feed, Probes(sample=sample)
        self.columns: list[Column] = []

    def probe(
        self, graphs: Sequence[tuple[str | None, gs.Graph]], checks: Sequence[Check]
    ) -> Probes:
        """Measure each stage's graph. The last one ships, has these checks and gets all probes."""
        self._evaluator.progress("probing")
        reference, simulator = self._evaluator.reference.graph, self._evaluator.simulator
        for number, (stage, graph) in enumerate(graphs, 1):
            with self._noting_failure(f"The graph after {stage!r}" if stage else "The graph"):
                lockstep = Lockstep(reference, graph, simulator, keeps_exact=False)
                row = ErrorColumn(stage=stage, backend="simulate", errors=[])
                self.columns.append(column := Column(lockstep.pairing, row))
                if number < len(graphs):
                    lockstep.show(self._feed, column.see)
                else:
                    self._probe_final(lockstep, column, checks)
        self._found.errors = _error_map(reference, self.columns)
        return self._found

    def _probe_final(self, lockstep: Lockstep, column: Column, checks: Sequence[Check]) -> None:
        evaluator, graph, feed = self._evaluator, lockstep.candidate, self._feed
        casts, scales = CastWatch(), ScaleWatch(graph, lockstep.pairing, evaluator.reference.ranges)
        try:
            lockstep.show(feed, column.see, casts.see, scales.see)
        finally:
            self._found.casts, self._found.scales = casts.rows(), scales.rows()
        # Exposing tensors costs one more build, so a backend must have been named or have missed.
        named, ran = evaluator.options.backends, (c for c in checks if c.status == "ran")
        wanted = {c.backend for c in ran if c.backend in named or not c.passed}
        for backend in (each for each in evaluator.backends.real if each.name in wanted):
            with self._noting_failure(f"The graph on {backend.name}"):
                values = _exposed_values(backend, graph, feed, column.sizes)
                sides = ({"backend": backend.name, "against": s} for s in ("reference", "simulate"))
                real = [Column(column.pairing, column.row.model_copy(update=s)) for s in sides]
                lockstep.show(feed, *(partial(each.see_exposed, values) for each in real))
                self.columns += real

    @contextmanager
    def _noting_failure(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A failed probe must not lose the verdict.
            kind = "" if isinstance(error, CastguardError) else f"{type(error).__name__}: "
            self._found.notes.append(f"{what} was not probed to its end: {kind}{one_line(error)}")


def _error_map(reference: gs.Graph, columns: Sequence[Column]) -> ErrorMap:
    """Return the errors by the reference's tensors. Of a tensor's forms, the last one counts."""
    found = [
        {column.pairing.tensors[name].name: float(f"{e:.3g}") for name, e in column.errors.items()}
        for column in columns
    ]
    every = [TensorRow(name=tensor.name) for tensor in reference.inputs]
    for node in walk.all_nodes(reference):
        every += (TensorRow(name=each.name, node=node.name, op=node.op) for each in node.outputs)
    tensors = [row for row in every if any(row.name in each for each in found)]
    for column, by_name in zip(columns, found, strict=True):
        column.row.errors = [by_name.get(row.name) for row in tensors]
    return ErrorMap(tensors=tensors, columns=[column.row for column in columns])


def add_kernels(probes: Probes, graph: gs.Graph, checks: Sequence[Check]) -> list[str]:
    """Add the kernels, which a build may give late, and return the warnings of all the probes."""
    probes.kernels = [summarize_kernels(graph, check) for check in checks if check.kernels]
    warnings = list(scale_warnings(probes.scales))
    for summary in probes.kernels:
        if widened := summary.widened:
            warnings.append(
                f"{summary.backend} has {counted(len(widened), 'low-precision node')} in FP32, "
                f"so only the simulator checks their rounding: {listed(widened, 3)}."
            )
        if narrowed := summary.narrowed:
            warnings.append(
                f"{summary.backend} gave {listed(narrowed, 3)} low-precision kernels, though the "
                "graph asks for FP32, so the simulated error may be too low. Keep the next node "
                "in FP32 too, with --exclude."
            )
        known = set(widened)
        if elsewhere := [name for name in summary.elsewhere if name not in known]:
            nodes = counted(len(elsewhere), "float node")
            warnings.append(f"{summary.backend} left {nodes} to the CPU: {listed(elsewhere, 3)}.")
    return warnings


def _shown(expected: Array, got: Array, diff: TensorError) -> float:
    """Return the error including saturated values, unless they are a mask's."""
    if diff.saturated is None or is_mask_constant(expected[diff.saturated]):
        return diff.error
    with np.errstate(all="ignore"):
        error = relative_error(expected.astype(float), got.astype(float))
    return error if math.isfinite(error) else math.inf


def _exposed_values(
    backend: Backend, graph: gs.Graph, feed: Feed, sizes: Mapping[str, int]
) -> dict[str, Array]:
    """Return a backend's values of some tensors in `sizes`, by making them outputs of a copy.

    That changes what the backend fuses, so these values never decide a verdict.
    """
    copy = edit.clone(graph)
    editor = Editor(copy)
    outputs = {tensor.name: tensor for tensor in copy.outputs if tensor.name in sizes}
    inner = [
        t for n in copy.nodes for t in n.outputs if sizes.get(t.name) and t not in copy.outputs
    ]
    stride = math.ceil(len(inner) / _MOST_TENSORS) or 1
    chosen = sorted(inner[::stride], key=lambda tensor: sizes[tensor.name])
    # The largest are left out: a network's small tensors are spread all through it.
    totals = np.cumsum([sizes[tensor.name] for tensor in chosen])
    for tensor in chosen[: np.count_nonzero(totals <= _MOST_ELEMENTS)]:
        # NumPy has no BF16 that a backend could return.
        output = editor.converted(copy, tensor, FP32) if tensor.dtype == dtypes.BF16 else tensor
        outputs[tensor.name] = output
        copy.outputs.append(output)
    editor.finish()
    with backend.load(copy, [feed]) as loaded:
        if loaded.run is None:
            raise GraphError(loaded.detail or "it only builds")
        results = loaded.run(feed)
    return {name: dtypes.convert(results[output.name], FP32) for name, output in outputs.items()}


class CastWatch:
    """Gathers the distribution of values before and after each Cast."""

    def __init__(self) -> None:
        self._seen: dict[gs.Node, tuple[Stats, Stats]] = {}

    def see(self, step: Step) -> None:
        node = step.node
        if node is None or walk.op_of(node) not in ops.CASTS:
            return
        given, output = step.inputs.get(node.inputs[0].name), step.outputs[0].value
        if given is None or not (is_numeric(given) and is_numeric(output)):
            return
        if node not in self._seen:
            source, target, first = node.inputs[0].dtype, node.outputs[0].dtype, Stats()
            is_exact = source is target or (source in dtypes.LOW_PRECISION and target in {FP32})
            self._seen[node] = first, first if is_exact else Stats()
        before, after = self._seen[node]
        before.add(given)
        if after is not before:
            after.add(output)

    def rows(self) -> list[CastProbe]:
        return [
            CastProbe(
                node=node.name,
                source=dtypes.name_of(node.inputs[0].dtype),
                target=dtypes.name_of(node.outputs[0].dtype),
                before=before.distribution(),
                after=after.distribution(),
            )
            for node, (before, after) in self._seen.items()
        ]


def summarize_kernels(graph: gs.Graph, check: Check) -> KernelSummary:
    """Count the kernels that a backend ran, and list the nodes that ran in FP32 or on the CPU."""
    computing = {node.name: node for node in walk.all_nodes(graph) if _computes_floats(node)}
    named = ((name, row) for row in check.kernels for name in row.nodes or [row.node])
    ran = [(computing[name], row) for name, row in named if name in computing]
    counts = Counter((row.provider, row.type) for row in check.kernels)
    widened = []
    for node, row in ran:
        is_heavy = walk.op_of(node) in ops.HEAVY
        dtype = (fused_operands(node)[0] if is_heavy else node.outputs[0]).dtype
        # A fused kernel has many types. Only that of its compute-heavy op is known.
        if (is_heavy or not row.nodes) and row.type == "fp32" and dtype in dtypes.LOW_PRECISION:
            widened.append(node.name)
    return KernelSummary(
        backend=check.backend,
        counts=[KernelCount(provider=p, type=t, count=n) for (p, t), n in counts.most_common()],
        widened=list(dict.fromkeys(widened)),
        narrowed=list(dict.fromkeys(node.name for node, row in ran if _is_narrowed(node, row))),
        elsewhere=list(dict.fromkeys(n.name for n, row in ran if "CPU" in row.provider.upper())),
    )


def _is_narrowed(node: gs.Node, row: KernelRow) -> bool:
    """Whether an FP32 product's kernel adds in FP16, or loses by low-precision operands."""
    if walk.op_of(node) not in ops.HEAVY or node.outputs[0].dtype != FP32:
        return False
    rounds_operands = row.type in ("fp16", "bf16") and loses_in(node, dtypes.BY_NAME[row.type])
    return rounds_operands or row.accumulator == "fp16"


def _computes_floats(node: gs.Node) -> bool:
    """Whether a node computes floats. One that only moves them gives the same result anywhere."""
    moves = ops.carried_inputs(node) or walk.op_of(node) in (*ops.CASTS, "ConstantOfShape")
    return node.outputs[0].dtype in dtypes.FLOATS and not moves
