"""castguard's main job, from a model file to a checked output folder."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx_graphsurgeon as gs

from castguard.analysis.casts import cast_nodes
from castguard.backends.select import start_backends
from castguard.data.sources import Data, data_files
from castguard.dla.targets import check_target
from castguard.errors import InputError, listed
from castguard.graph.load import ModelFile
from castguard.graph.save import save_model
from castguard.graph.weights import holding_weights, weight_bytes
from castguard.judge.compare import Judge
from castguard.judge.criteria import MaxError
from castguard.options import DEFAULT_PASSES, Options
from castguard.patterns import select
from castguard.pipeline import assemble, save_outputs
from castguard.pipeline import output as files
from castguard.pipeline.base import Pass
from castguard.pipeline.context import Context
from castguard.pipeline.hooks import Snapshots, Validate, Verify
from castguard.pipeline.manager import Hook, PassManager, run_passes
from castguard.pipeline.probing import Probing
from castguard.pipeline.reference import build_reference
from castguard.precision import modelopt
from castguard.precision.plan import Plan, load_plan
from castguard.precision.wishes import check_wishes, expand_state
from castguard.quantize.budget import default_max_error
from castguard.report.html import render_html
from castguard.report.schema import ModelRow, Report, Stage
from castguard.runtime.session import release_memory

# Larger models are read again for each step that needs them, to save memory and not time.
_WORTH_HOLDING_BYTES = 2**30


@dataclass(frozen=True)
class Result:
    """`model_path` is None unless the run passed and had an output folder."""

    report: Report
    folder: Path | None
    model_path: Path | None

    @property
    def passed(self) -> bool:
        return self.report.passed


def run(
    model: str | os.PathLike[str],
    calib: Data | None = None,
    output: str | os.PathLike[str] | None = None,
    *,
    passes: PassManager | Iterable[Pass | str] = DEFAULT_PASSES,
    **options: Any,
) -> Result:
    """Convert `model` to mixed precision, and check it against the FP32 original.

    `calib` is a path, a mapping from input names to arrays, or an iterable of such mappings.
    Nothing is written without `output`. The keywords are the fields of
    `castguard.options.Options`. Bad input raises InputError; a missed budget does not raise.
    """
    manager = passes if isinstance(passes, PassManager) else PassManager(passes)
    settings = Options.from_keywords(options)
    plan = None if settings.plan is None else load_plan(Path(settings.plan))
    if plan is not None and "precision" not in options:
        settings = replace(settings, precision=plan.precision)
    check_target(settings)
    source = ModelFile(Path(model))
    settings = replace(settings, state=expand_state(source.graph, settings.state))
    inputs = [*source.files, *data_files(calib), *data_files(settings.validation)]
    with contextlib.ExitStack() as stack:
        stack.callback(release_memory)
        stack.enter_context(_explaining_disk_faults())
        folder = (
            None
            if output is None
            else stack.enter_context(files.OutputFolder(Path(output), inputs))
        )
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="castguard-")))
        if weight_bytes(source.graph) <= _WORTH_HOLDING_BYTES:
            stack.enter_context(holding_weights(source.graph))
        report = _convert(source, calib, manager, settings, plan, folder, scratch)
        if folder is None:
            return Result(report, None, None)
        _publish(report, folder)
    return Result(report, folder.path, folder.path / files.MODEL if report.passed else None)


def _convert(
    source: ModelFile,
    calib: Data | None,
    manager: PassManager,
    options: Options,
    plan: Plan | None,
    folder: files.OutputFolder | None,
    scratch: Path,
) -> Report:
    def progress(text: str) -> None:
        for hook in manager.hooks:
            hook.progress(text)

    original, passes = source.graph, manager.resolve(options)
    _check_options(original, options, folder)
    trusted = select(options.trust, [node.name for node in cast_nodes(original)], "--trust", "Cast")
    explicit = [] if options.max_error is None else [MaxError(options.max_error)]
    judge = Judge(original, [*explicit, *options.criteria], MaxError(default_max_error(options)))
    backends = start_backends(options, scratch)
    progress("reading the data")
    reference = build_reference(original, calib, options, trusted, scratch, progress)
    context = Context(
        options, reference, judge, backends, progress, replayed_plan=plan, measured=reference.ranges
    )

    verify = Verify(original, context)
    snapshots: list[Hook] = [Snapshots(folder.staging)] if folder and options.keep_passes else []
    probing = Probing(original, context)
    hooks = [*snapshots, Validate(original, context), verify, probing, *manager.hooks]
    graph, stages = run_passes(original, context, passes, hooks)
    last_change = next((stage for stage in reversed(stages) if stage.changed), stages[-1])
    if not stages[-1].failure and not last_change.checks:
        verify.check(last_change, graph)

    progress("writing the results")
    if options.save_outputs is not None:
        save_outputs.save_outputs(
            Path(options.save_outputs), options.save_as, reference.samples, reference.suites[0]
        )
    size = sum(path.stat().st_size for path in source.files)
    models = assemble.model_row(original, str(source.path), size), _save(graph, stages, folder)
    warnings = []
    if source.weights_listed_as_inputs:
        warnings.append(
            "Weights that were also inputs are now constants: "
            f"{listed(source.weights_listed_as_inputs, 3)}."
        )
    report = assemble.assemble(
        original, graph, stages, context, models, warnings, backends.versions
    )
    probing.add_to(report, graph)
    return report


def _check_options(graph: gs.Graph, options: Options, folder: files.OutputFolder | None) -> None:
    """Whatever can be refused is refused before the long work."""
    check_wishes(graph, options)
    if options.converter == "autocast" and modelopt.installed_version() is None:
        raise InputError(
            "--converter autocast needs ModelOpt, which is not installed", modelopt.INSTALL
        )
    if options.keep_passes and folder is None:
        raise InputError("keep_passes saves models in the output folder", "Give `output` too.")
    if options.save_outputs is not None:
        names = [tensor.name for tensor in (*graph.inputs, *graph.outputs)]
        save_outputs.check_destination(Path(options.save_outputs), options.save_as, names)


def _save(
    graph: gs.Graph, stages: list[Stage], folder: files.OutputFolder | None
) -> ModelRow | None:
    if stages[-1].failure:
        return None
    if folder is None:
        return assemble.model_row(graph, None, weight_bytes(graph))
    name = files.MODEL if assemble.verdict_of(stages)[0] else files.REJECTED_MODEL
    written = save_model(graph, folder.staging / name)
    return assemble.model_row(graph, name, sum(path.stat().st_size for path in written))


def _publish(report: Report, folder: files.OutputFolder) -> None:
    if report.plan is not None:
        (folder.staging / files.PLAN).write_text(report.plan.model_dump_json(indent=1), "utf-8")
    report.files = sorted([*folder.staged(), files.REPORT, files.PAGE])
    (folder.staging / files.REPORT).write_text(report.model_dump_json(indent=1), "utf-8")
    (folder.staging / files.PAGE).write_text(render_html(report), "utf-8")
    folder.publish()


@contextlib.contextmanager
def _explaining_disk_faults() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"cannot use {error.filename or 'the disk'}: {error.strerror or error}"
        step = "Check the space and permissions of the output folder and of TMPDIR."
        raise InputError(cause, step) from error
