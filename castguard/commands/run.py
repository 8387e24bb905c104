"""`castguard.run`: convert a model, check it, and write the results."""

import contextlib
import shlex
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base.declare import takes_options
from castguard.base.errors import GraphError, InputError, suggest
from castguard.base.files import atomic_write
from castguard.base.formats.bundle import EngineReport, EngineRow
from castguard.base.formats.plan import Plan, load_plan
from castguard.base.formats.report import Check, ModelRow, Report, Stage
from castguard.base.options import DEFAULT_PASSES, FilePath, Options
from castguard.commands import assemble
from castguard.commands import output as files
from castguard.commands.engines.bundle import MANIFEST, BundleWriter
from castguard.commands.engines.maker import EngineMaker
from castguard.commands.job import Job, converted, open_model, scratch_folder
from castguard.data.samples import Samples
from castguard.data.sources import Data, data_files
from castguard.graph.model_file import Model, ModelFile
from castguard.pipeline.base import Pass
from castguard.pipeline.hooks import Snapshots
from castguard.pipeline.manager import PassManager
from castguard.runtime.batching import Feed
from castguard.targets.base import target_for
from castguard.verify.reference import Reference

# A longer build command would fill the terminal, and goes in a file.
_LONGEST_COMMAND = 400


@dataclass(frozen=True)
class Result:
    """The outcome of `run`. `model_path` is None unless the run passed and had an output folder."""

    report: Report
    folder: Path | None
    model_path: Path | None

    @property
    def passed(self) -> bool:
        return self.report.passed


@takes_options(Options)
def run(
    model: Model,
    calib: Data | None = None,
    output: FilePath | None = None,
    passes: PassManager | Iterable[Pass | str] = DEFAULT_PASSES,
    **options: Any,
) -> Result:
    """Convert `model` to mixed precision, and check it against the FP32 original.

    `model` is a path or an onnx.ModelProto. `calib` is a path, a mapping from input names to
    arrays, an iterable of such mappings or of tuples, or a function that returns one.
    Nothing is written without `output`. The keywords are the command's options.
    Bad input raises InputError; a missed budget does not raise.
    """
    manager = passes if isinstance(passes, PassManager) else PassManager(passes)
    source, settings, plan = open_run(model, options)
    for option in ("keep_passes", "build"):
        if output is None and getattr(settings, option):
            raise InputError(f"{option} writes into the output folder", "Give `output` too.")
    if settings.save_outputs is not None:
        _check_save_outputs(Path(settings.save_outputs), settings.save_as, source.graph)
    inputs = [*source.files, *data_files(calib), *data_files(settings.validation)]
    with contextlib.ExitStack() as stack:
        scratch, folder = stack.enter_context(scratch_folder()), None
        if output is not None:
            folder = stack.enter_context(files.OutputFolder(Path(output), inputs))
            if settings.build:
                folder.require_free(folder.earlier_files(), [f"{files.BUNDLE}/{MANIFEST}"])
        maker = EngineMaker(target_for(settings), scratch) if settings.build else None
        snapshots = [Snapshots(folder.staging)] if folder and settings.keep_passes else []
        conversion = converted(source, calib, manager, settings, scratch, plan, snapshots)
        job = stack.enter_context(conversion)
        if settings.save_outputs is not None:
            _save_outputs(Path(settings.save_outputs), settings.save_as, job.context.reference)
        if folder is None:
            return Result(report_without_folder(job, scratch), None, None)
        report = _publish(job, folder, maker, scratch)
    return Result(report, folder.path, folder.path / files.MODEL if report.passed else None)


def open_run(model: Model, keywords: Mapping[str, Any]) -> tuple[ModelFile, Options, Plan | None]:
    """Load the model and the plan, if there is one, and resolve the keywords against both."""
    options, plan = Options.from_keywords(keywords), None
    if options.plan is not None:
        plan = load_plan(Path(options.plan))
        precision = keywords.get("precision", plan.precision)
        options = replace(options, precision=precision, quantize=options.quantize or plan.quantize)
    return *open_model(model, options), plan


def report_without_folder(job: Job, scratch: Path) -> Report:
    """Return the report of a run that publishes nothing. The model is tried in `scratch`."""
    row = _save(job, scratch, scratch)
    return job.report(row and row.model_copy(update={"path": None}), Path(files.MODEL))


def _save(job: Job, folder: Path, scratch: Path) -> ModelRow | None:
    """Save the model, unless a pass failed. One that other tools cannot open is rejected."""
    if job.stages[-1].failure:
        return None
    name = files.MODEL if job.passes_so_far else files.REJECTED_MODEL
    written = job.save(folder / name, scratch)
    if name == files.MODEL and not job.passed:
        for path in written:
            path.unlink()
        return _save(job, folder, scratch)
    return assemble.model_row(job.graph, name, sum(path.stat().st_size for path in written))


def _publish(
    job: Job, folder: files.OutputFolder, maker: EngineMaker | None, scratch: Path
) -> Report:
    options = job.context.options
    with BundleWriter(folder.staging / files.BUNDLE) as writer:
        engine = _build(job, maker, writer) if maker and job.passed else None
        job.context.progress("writing the results")
        row = _save(job, folder.staging, scratch)
        name = files.MODEL if job.passed else files.REJECTED_MODEL
        report = job.report(row, folder.path / name)
        for alert in maker.alerts if maker else ():
            report.add_alert(alert)
        if maker and engine and job.passed:
            about = EngineReport.of_run(engine[0].name, engine[1], report)
            writer.publish([(engine[0], about)], options, maker.version)
    if len(report.build_command or "") > _LONGEST_COMMAND:
        (folder.staging / files.BUILD_SCRIPT).write_text(f"{report.build_command}\n", "utf-8")
        report.build_command = shlex.join(["sh", str(folder.path / files.BUILD_SCRIPT)])
    if report.plan is not None:
        (folder.staging / files.PLAN).write_text(report.plan.model_dump_json(indent=1), "utf-8")
    folder.publish(report)
    return report


def _build(job: Job, maker: EngineMaker, writer: BundleWriter) -> tuple[EngineRow, Check] | None:
    """Build the engine that ships, and add a stage with its check."""
    job.context.progress("building the engine")
    start, builder, engine = time.perf_counter(), job.context.options.builder, None
    try:
        engine = maker.make("model", job.source.path, job.deployment, writer)
        check = engine[1]
    except GraphError as error:
        check = Check(backend=builder, status="failed", detail=str(error))
    others = [each for each in job.stages[-1].checks if each.backend != builder]
    seconds = time.perf_counter() - start
    job.stages.append(Stage(name="build", seconds=seconds, checks=[*others, check]))
    return engine


def _check_save_outputs(path: Path, renames: Mapping[str, str], graph: gs.Graph) -> None:
    """Raise InputError for a bad --save-outputs or --save-as, before the long work."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        step = "Remove it, or name a new file or folder."
        raise InputError(f"--save-outputs would overwrite {path}", step)
    names = [tensor.name for tensor in (*graph.inputs, *graph.outputs)]
    for name in renames:
        if name not in names:
            cause = f"--save-as names {name!r}, which is no input or output"
            raise InputError(cause, suggest(name, names))


def _save_outputs(path: Path, renames: Mapping[str, str], reference: Reference) -> None:
    """Write the reference's outputs with each sample's own data: one .npz, or a folder of them."""
    feeds = _saved_feeds(renames, reference)
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as staged:
        if path.suffix == ".npz":
            files.write_npz(staged, _stacked(list(feeds), reference.samples))
        else:
            staged.mkdir()
            for index, feed in enumerate(feeds):
                files.write_npz(staged / f"{index:05}.npz", feed)


def _saved_feeds(renames: Mapping[str, str], reference: Reference) -> Iterator[Feed]:
    for index, feed in enumerate(reference.samples.feeds(with_unused=True)):
        arrays = feed | reference.eval_sets[0].expected.get(index)
        plain = {
            n: v for n, v in arrays.items() if isinstance(v, np.ndarray) and not v.dtype.hasobject
        }
        renamed = {renames[n]: plain[n] for n in renames if n in plain}
        yield {n: v for n, v in plain.items() if n not in renames} | renamed


def _stacked(feeds: list[Feed], samples: Samples) -> Feed:
    if len(feeds) == 1:
        return feeds[0]
    was_batched = any(layout.on_batch_axis for layout, _ in samples.places)
    stacked = {}
    for name, first in feeds[0].items():
        try:
            join = np.concatenate if was_batched and first.ndim else np.stack
            stacked[name] = join([feed[name] for feed in feeds])
        except (ValueError, KeyError) as error:
            cause = f"the shape of {name!r} differs between samples, so one .npz cannot hold it"
            raise InputError(cause, "Give --save-outputs a folder.") from error
    return stacked
