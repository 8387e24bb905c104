"""Audit a model's Casts, with or without data."""

import contextlib
from collections import Counter
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, get_args

import onnx_graphsurgeon as gs

from castguard.analysis.casts import CastScan, cast_nodes, scan_casts
from castguard.analysis.ranges import Ranges, measure
from castguard.base.declare import takes_options
from castguard.base.formats.audit import AuditedCast, Level, ScanReport
from castguard.base.formats.report import DataRow
from castguard.base.options import FilePath, Options, ScanOptions
from castguard.base.pace import Steps
from castguard.base.text import counted
from castguard.commands.assemble import cast_row, source_row, tool_versions
from castguard.commands.job import scratch_folder
from castguard.commands.output import AuditFolder
from castguard.data.samples import Samples, open_samples, read_inputs
from castguard.data.sources import Data, data_files
from castguard.graph import edit, walk
from castguard.graph.model_file import Model, ModelFile
from castguard.runtime.kernels import release_memory
from castguard.verify.diagnose.cast_levels import Rating, rate
from castguard.verify.plugins import made_checkable, not_checked
from castguard.verify.reference import blaming_the_data
from castguard.verify.reference_graph import ReferenceGraph, trusted_casts
from castguard.verify.stress import cast_warnings


@takes_options(ScanOptions)
def scan(
    model: Model,
    calib: Data | None = None,
    output: FilePath | None = None,
    progress: Callable[[str], None] = lambda text: None,
    **options: Any,
) -> ScanReport:
    """Rate each Cast of `model`, by proof and by the values that it meets on `calib`.

    The keywords are `trust`, `headroom`, `stress` and `batch_size`, as in `run`. Nothing is written
    without `output`. Bad input raises InputError; a risky Cast does not raise.
    """
    settings = Options.from_keywords(options, ScanOptions)
    source = ModelFile(model)
    graph = _with_local_sources(source.graph)
    trusted = trusted_casts(graph, settings)
    with contextlib.ExitStack() as stack:
        progress = stack.enter_context(Steps(progress)).begin
        scratch = stack.enter_context(scratch_folder())
        stack.callback(release_memory)
        inputs = [*source.files, *data_files(calib)]
        folder = None if output is None else stack.enter_context(AuditFolder(Path(output), inputs))
        ranges, data, warnings = Ranges(), None, []
        if calib is not None:
            progress("running the model")
            runnable = made_checkable(graph, settings)
            samples, ranges, stressed = _observe(runnable, calib, settings, trusted, scratch)
            data = DataRow(description=samples.description, samples=len(samples), random=False)
            warnings = [*samples.warnings, *stressed, *not_checked(runnable)]
        elif settings.batch_size is not None:
            warnings = ["--batch-size does nothing without --calib."]
        outputs = {tensor for scope in walk.all_graphs(graph) for tensor in scope.outputs}
        casts = [
            _audited(each, rate(each, settings.headroom, data is not None, outputs), trusted)
            for each in scan_casts(graph, ranges)
        ]
        casts.sort(key=lambda cast: get_args(Level).index(cast.level))
        passed, verdict = _verdict(casts)
        report = ScanReport(
            passed=passed,
            verdict=verdict,
            model=source_row(source),
            data=data,
            casts=casts,
            warnings=warnings,
            versions=tool_versions({}),
        )
        if folder is not None:
            folder.publish(report)
    return report


def _with_local_sources(graph: gs.Graph) -> gs.Graph:
    """Return a copy in which each Cast of a subgraph reads a tensor of that subgraph.

    Its range is then observed only when its branch is taken.
    """
    graph = edit.clone(graph)
    editor = edit.Editor(graph)
    for node in cast_nodes(graph):
        scope, source = editor.scope_of[node], node.inputs[0]
        # Exporters share a weight through an Identity, and a constant's values need no data.
        if isinstance(original := walk.source(source, {"Identity"}), gs.Constant):
            node.inputs[0] = original
        elif scope is not graph:
            node.inputs[0] = editor.compute(scope, "Identity", [source], source.name, source.dtype)
    walk.sort(graph)
    return graph


def _observe(
    graph: gs.Graph, data: Data, options: Options, trusted: Collection[str], scratch: Path
) -> tuple[Samples, Ranges, list[str]]:
    """Return the samples, the ranges on them, and the warnings of the stress test.

    The Casts are widened, so that an earlier one cannot spoil the input of a later one.
    """
    found = read_inputs(data, graph, scratch)
    widened = ReferenceGraph(graph, trusted, options.widen)
    samples = open_samples(found, graph.inputs, options.batch_size, widened.probe)
    with blaming_the_data(samples):
        widened.widen_wraps(samples)
        sources = {node.inputs[0].name for node in cast_nodes(graph)}
        if options.stress == "off" or not sources:
            return samples, measure(widened.graph, [samples], only=sources), []
        ranges = measure(widened.graph, [samples])
    return samples, ranges, list(cast_warnings(graph, widened.graph, samples, ranges, options))


def _audited(cast: CastScan, rating: Rating, trusted: Collection[str]) -> AuditedCast:
    is_trusted = cast.node.name in trusted
    if is_trusted and rating.level != "safe":
        rating = Rating("note", f"{rating.detail} It is trusted.")
    row = cast_row(cast, added=False, action="trusted" if is_trusted else "none")
    return AuditedCast(**dict(row), **rating._asdict())


def _verdict(casts: list[AuditedCast]) -> tuple[bool, str]:
    levels = Counter(cast.level for cast in casts)
    if not levels["fault"] and not levels["risk"]:
        return True, f"No risk in {counted(len(casts), 'Cast')}" if casts else "There are no Casts"
    found = " and ".join(
        counted(levels[level], level) for level in ("fault", "risk") if levels[level]
    )
    first = f"the first is {casts[0].node!r}: {casts[0].risk}"
    return False, f"{found} in {counted(len(casts), 'Cast')}; {first}"
