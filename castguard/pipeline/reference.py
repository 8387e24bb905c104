"""The reference: the model as its author meant it, and what it computes."""

import itertools
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from castguard import dtypes
from castguard.analysis.casts import cast_nodes, scan_casts
from castguard.analysis.ranges import Meter, Ranges, measure
from castguard.data.batching import Feed, Run
from castguard.data.samples import Samples, open_samples
from castguard.data.sources import Data
from castguard.data.splitting import try_splitting
from castguard.data.synthetic import random_samples
from castguard.errors import GraphError, InputError, LoadError, counted, listed
from castguard.graph import edit, retype, walk
from castguard.graph.exporter import export_open
from castguard.graph.opset import convert_opset
from castguard.judge.suite import Suite, record_samples, record_steps
from castguard.options import OLDEST_OPSET, Options
from castguard.runtime.session import Session, is_random, open_session

_USE_RUNNABLE_OPS = (
    "The reference runs on ONNX Runtime's CPU provider: export with ops that it has."
)


@dataclass(frozen=True)
class Reference:
    graph: gs.Graph
    samples: Samples
    # Taken while the reference ran, unless ONNX Runtime needed it in another opset.
    ranges: Ranges | None
    # Calibration first; then validation and fed-back steps, where they were asked for.
    suites: list[Suite]
    other_data: list[str]
    trusted_casts: frozenset[str]
    wrapping_casts: frozenset[str]
    differences: list[str]
    warnings: list[str]

    def as_meant(self, graph: gs.Graph) -> gs.Graph:
        """Widen `graph` as the reference was widened, and return it."""
        retype.widen_floats(graph, spared_casts=self.trusted_casts)
        narrow = (
            {s.node.name for s in scan_casts(graph) if s.can_overflow or s.marks_the_end}
            if self.wrapping_casts
            else set()
        )
        if wrapping := narrow & self.wrapping_casts:
            retype.widen_integer_casts(graph, wrapping)
        return graph


def build_reference(
    original: gs.Graph,
    data: Data | None,
    options: Options,
    trusted: Collection[str],
    scratch: Path,
    progress: Callable[[str], None],
) -> Reference:
    _require_comparable_outputs(original)
    graph = edit.clone(original)
    retype.widen_floats(graph, spared_casts=trusted)
    differences = list(_float_differences(original, trusted))
    differences += _make_runnable(graph)
    # The split and the wraps are found with every doubtful Cast widened, lest one crash the run.
    doubtful = [
        scan.node.name
        for scan in scan_casts(graph)
        if scan.is_integer_to_integer
        and (scan.can_overflow or scan.marks_the_end)
        and scan.node.name not in trusted
    ]
    probe = _with_wide_integers(graph, doubtful)

    def read(source: Data) -> Samples:
        can_split = partial(try_splitting, probe, original.inputs)
        return open_samples(source, original.inputs, scratch, options.batch_size, can_split)

    samples = random_samples(original.inputs, options.seed) if data is None else read(data)
    validation = None if options.validation is None else read(options.validation)
    with _blaming_the_data(samples):
        wrapping = _wrapping_casts(graph, probe, doubtful, [samples, *filter(None, [validation])])
        if wrapping:
            retype.widen_integer_casts(graph, wrapping)
            differences.append(
                f"Integer Casts that wrap on this data are widened: {listed(wrapping)}."
            )
        meter, counter = Meter(graph), itertools.count()

        def run(feed: Feed) -> dict[str, Any]:
            done = next(counter) * samples.batching.size
            progress(
                f"running the reference, sample {min(done + 1, len(samples))} of {len(samples)}"
            )
            return meter.run(feed)

        suites = [record_samples("sample", samples, run, scratch)]
        warnings = [*samples.warnings, *_doubts(graph, suites[0])]
        # Rows that agreed with their batch have already been run twice.
        if not samples.batching.inputs:
            warnings += _unrepeatable(partial(meter.run, watching=False), suites[0])
    ranges = meter.close()
    other_data = []
    if validation is not None:
        with _blaming_the_data(validation):
            suites.append(
                record_samples("validation sample", validation, Session(graph).run, scratch)
            )
        warnings += [f"Validation data: {warning}" for warning in validation.warnings]
        other_data.append(f"for validation, {validation.description}")
    if options.state:
        suites.append(_fed_back_steps(samples, options, Session(graph), scratch))
        other_data.append(counted(options.state_steps, "fed-back step"))
    return Reference(
        graph,
        samples,
        ranges if graph.opset == original.opset else None,
        suites,
        other_data,
        frozenset(trusted),
        frozenset(wrapping),
        differences,
        warnings,
    )


def _require_comparable_outputs(graph: gs.Graph) -> None:
    for tensor in graph.outputs:
        if (
            tensor.dtype is not None
            and tensor.dtype.kind != "O"
            and tensor.dtype not in dtypes.NUMBERS
        ):
            cause = (
                f"output {tensor.name!r} is {dtypes.name_of(tensor.dtype)}, "
                "which ONNX Runtime cannot return"
            )
            raise InputError(cause, "End the model with a Cast or a DequantizeLinear.")


def _float_differences(original: gs.Graph, trusted: Collection[str]) -> Iterator[str]:
    casts = [
        n.name
        for n in cast_nodes(original)
        if n.outputs[0].dtype in dtypes.LOW and n.name not in trusted
    ]
    if casts:
        yield f"The model's own Casts to FP16 or BF16 are widened to FP32: {listed(casts)}."
    elif not trusted and any(tensor.dtype in dtypes.LOW for tensor in walk.all_tensors(original)):
        yield "The model's FP16 or BF16 tensors are computed in FP32."


def _load_error(graph: gs.Graph) -> GraphError | None:
    try:
        open_session(export_open(graph).model, threads=1)
    except GraphError as error:
        return error
    return None


def _make_runnable(graph: gs.Graph) -> list[str]:
    """ONNX Runtime lacks kernels for the oldest opsets, and for FP64 in many ops."""
    differences = []
    has_fp64 = any(tensor.dtype in {dtypes.FP64} for tensor in walk.all_tensors(graph))
    is_unusual = any(node.domain or walk.bodies(node) for node in walk.all_nodes(graph))
    if graph.opset >= OLDEST_OPSET and not has_fp64 and not is_unusual:
        return []
    first_error = error = _load_error(graph)
    has_batched_scan = graph.opset < 9 and any(n.op == "Scan" for n in walk.all_nodes(graph))
    if has_batched_scan or (error and graph.opset < OLDEST_OPSET):
        with suppress(GraphError):
            convert_opset(graph, OLDEST_OPSET)
            differences.append(
                f"It is upgraded to opset {OLDEST_OPSET}, which ONNX Runtime can run."
            )
            error = _load_error(graph)
    if error and has_fp64:
        retype.widen_floats(graph, {dtypes.FP64})
        differences.append(
            "FP64 is computed in FP32, since ONNX Runtime lacks an FP64 kernel for it."
        )
        error = _load_error(graph)
    if error:
        raise InputError(str(first_error), _USE_RUNNABLE_OPS)
    return differences


def _with_wide_integers(graph: gs.Graph, casts: list[str]) -> gs.Graph:
    if not casts:
        return graph
    widened = edit.clone(graph)
    retype.widen_integer_casts(widened, set(casts))
    return graph if _load_error(widened) else widened


def _wrapping_casts(
    graph: gs.Graph, probe: gs.Graph, doubtful: list[str], data: list[Samples]
) -> list[str]:
    if not doubtful:
        return []
    sources = {node.inputs[0].name for node in cast_nodes(graph) if node.name in doubtful}
    ranges = measure(probe, data, only=sources)
    scans = scan_casts(graph, ranges)
    return [
        s.node.name for s in scans if s.node.name in doubtful and (s.overflows or s.marks_the_end)
    ]


@contextmanager
def _blaming_the_data(samples: Samples) -> Iterator[None]:
    try:
        yield
    except LoadError as error:
        raise InputError(str(error), _USE_RUNNABLE_OPS) from error
    except GraphError as error:
        shapes = ", ".join(
            f"{name!r} {list(values.shape)}" for name, values in next(iter(samples)).items()
        )
        if samples.is_random:
            cause = f"the model does not run on random inputs of shapes {shapes}: {error}"
            raise InputError(cause, "Pass real inputs with --calib.") from error
        cause = f"the model does not run on the data (first sample: {shapes}): {error}"
        raise InputError(
            cause, "Check that the shapes agree with each other and that indices are in range."
        ) from error


def _fed_back_steps(samples: Samples, options: Options, session: Session, scratch: Path) -> Suite:
    try:
        return record_steps(samples, options.state, options.state_steps, session.run, scratch)
    except GraphError as error:
        cause = f"the model does not run when its state is fed back: {error}"
        raise InputError(cause, "Check the --state pairs, or lower --state-steps.") from error


def _doubts(graph: gs.Graph, suite: Suite) -> Iterator[str]:
    """What makes a comparison with this reference worth less."""
    if random_nodes := [node.name for node in walk.all_nodes(graph) if is_random(node)]:
        yield (
            f"The model draws random numbers ({listed(random_nodes, 3)}). The simulator gets the "
            "reference's draws; other backends draw their own."
        )
    broken = {
        name: None
        for index in suite.indices
        for name, values in suite.expected.get(index).items()
        if isinstance(values, np.ndarray)
        and values.dtype in dtypes.FLOATS
        and np.isnan(values).any()
    }
    if broken:
        yield (
            f"The reference itself gives NaN in {listed(broken)}. "
            "Those values only have to stay NaN."
        )


def _unrepeatable(run: Run, suite: Suite) -> Iterator[str]:
    first, again = suite.expected.get(0), next(suite.batching.run_each(run, suite.feeds()))
    if unstable := [name for name in first if not _same(first[name], again[name])]:
        yield (
            "The reference is not repeatable: "
            f"{listed(unstable)} differed between two runs of one sample."
        )


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, list):
        return len(first) == len(second) and all(map(_same, first, second))
    if isinstance(first, np.ndarray):
        return np.array_equal(first, second, equal_nan=first.dtype in dtypes.FLOATS)
    return bool(first == second)
