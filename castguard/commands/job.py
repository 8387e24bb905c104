"""Take one model through the passes and their checks. Nothing is published here."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import onnx_graphsurgeon as gs

from castguard.analysis.cost.roofline import require_gpu
from castguard.analysis.coverage import lowered_unchecked
from castguard.analysis.ranges import Ranges
from castguard.base.errors import GraphError, InputError, explaining_disk_faults
from castguard.base.files import temporary_folder
from castguard.base.formats.plan import Plan
from castguard.base.formats.report import ModelRow, Report, Stage
from castguard.base.formats.target import Quantization
from castguard.base.options import BUILDERS, Options, idle_options
from castguard.base.pace import Steps
from castguard.base.patterns import select
from castguard.base.schemes import Reason
from castguard.base.text import listed, percent
from castguard.commands import assemble, conclusion
from castguard.commands.costing import Costing
from castguard.commands.engines.deployment import DeploymentProfile, next_command
from castguard.data.calibration_cache import read_ranges
from castguard.data.sources import Data
from castguard.graph import edit, plugins, walk
from castguard.graph.model_file import Model, ModelFile, save_model
from castguard.graph.weights import weights_in_memory
from castguard.pipeline.base import Context, Hook
from castguard.pipeline.hooks import Probing, Validate, Verify
from castguard.pipeline.manager import PassManager, PipelineRun
from castguard.planning.overrides import cache_advice, check_overrides, spelled_out
from castguard.runtime.crashes import explaining_crashes
from castguard.runtime.worker import meanwhile
from castguard.targets.base import target_for
from castguard.targets.dla.placement import engine_differences
from castguard.transforms import modelopt
from castguard.verify.checks import verdict_of_stages
from castguard.verify.diagnose.probes import summarize_kernels
from castguard.verify.evaluator import open_evaluator
from castguard.verify.plugins import lowered_ends, made_checkable
from castguard.verify.saved_file import LOADER, file_faults


@dataclass
class Job:
    """A model after the passes."""

    source: ModelFile
    graph: gs.Graph
    stages: list[Stage]
    context: Context
    verify: Verify
    probing: Probing
    costing: Costing
    warnings: list[str]
    # Why it cannot ship, whatever its checks say.
    refusals: list[str] = field(default_factory=list)
    _is_complete: bool = False

    @property
    def passed(self) -> bool:
        self._collect_builds()
        return self.passes_so_far

    @property
    def passes_so_far(self) -> bool:
        """Whether it passes, but for engines that are still being built."""
        is_refused = self.refusals or self.context.reference.refusals
        return verdict_of_stages(self.stages)[0] and not is_refused

    def _collect_builds(self) -> None:
        if not (self._is_complete or self.stages[-1].failure):
            self._is_complete = True
            self.warnings += self.verify.collect(self.graph, self.stages)
            self.refusals += _refusals(self.graph, self.stages[-1], self.context)

    def save(self, path: Path, scratch: Path) -> list[Path]:
        """Write the model, and find out whether other tools open that file."""
        graph = plugins.as_shipped(self.graph)
        # TensorRT takes an input that has a default for a constant.
        written = save_model(graph, path, with_defaults=not self.context.target.builds_engines)
        if self.passes_so_far:
            self.context.progress("loading the saved model")
            with meanwhile(lambda: self.probing.probe(self.stages, self.graph)):
                faults = list(file_faults(path, graph, self.source, scratch))
            for text, refuses in faults:
                (self.refusals if refuses else self.warnings).append(text)
            # The engine may still be building.
            self.costing.predict(self.graph)
        return written

    @cached_property
    def deployment(self) -> DeploymentProfile:
        return DeploymentProfile(self.graph, self.context.target, self.context.evaluator)

    def report(self, output: ModelRow | None, model_path: Path) -> Report:
        """Return the run's report. `model_path` is the file that its commands name."""
        self._collect_builds()
        source, context, checks = self.source, self.context, self.stages[-1].checks
        report = assemble.assemble(source, self.graph, self.stages, context, output)
        report.warnings += [*self.warnings, *self.deployment.warnings(context.guards)]
        report.warnings += filter(None, (c.profile_warning for c in checks))
        report.cache_advice = cache_advice(context.reference.decoder, self.graph, context.options)
        conclusion.conclude(report, self.graph, self.refusals, context)
        for alert in context.evaluator.backends.alerts:
            report.add_alert(alert)
        if output is not None:
            budget = context.evaluator.comparator_for(self.graph).tightest_error
            report.commands = self.deployment.commands(model_path, source.path, budget, checks)
            if report.passed and context.target.builds_engines:
                report.build_command = next_command(report.commands, context.target, self.graph)
                report.profile = self.deployment.rows(checks)
        for check in checks:
            if report.dla and check.kernels and check.backend == "tensorrt":
                report.dla.engine_differences = engine_differences(report.dla, check.kernels)
        self.costing.add_to(report, self.graph)
        conclusion.deny_false_gains(report)
        self.probing.add_to(report, self.graph)
        return report


def open_model(model: Model, options: Options, is_run: bool = True) -> tuple[ModelFile, Options]:
    """Load the model and resolve the options against it. Raises InputError before the long work.

    A model that `is_run` needs a reference for its plugins, unless they are at its end.
    """
    if options.converter == "autocast" and not modelopt.installed_version():
        step = f"{modelopt.INSTALL} Or leave --converter autocast out."
        raise InputError("--converter autocast needs ModelOpt, which is not installed", step)
    source = ModelFile(model)
    drop_outputs(source.graph, options.drop_output)
    options = spelled_out(source.graph, options)
    target_for(options).fix_given_shapes(source.graph)
    check_overrides(source.graph, options)
    if options.gpu is not None:
        require_gpu(options.gpu)
    if (cache := options.calibration_cache) is not None:
        names = {tensor.name for tensor in walk.all_tensors(source.graph)}
        if names.isdisjoint(read_ranges(Path(cache))):
            cause = f"the calibration cache {cache} names no tensor of this model"
            raise InputError(cause, "Give the ONNX file that it was made for, or leave it out.")
    if is_run:
        source.graph = made_checkable(source.graph, options)
    if options.plan is None:
        options = replace(options, io_type={**lowered_ends(source.graph), **options.io_type})
    return source, options


def drop_outputs(graph: gs.Graph, patterns: Iterable[str]) -> set[str]:
    """Remove the outputs that match, and the nodes that only they need. Returns their names."""
    names = {*select(patterns, [t.name for t in graph.outputs], "--drop-output", "output")}
    if names:
        graph.outputs = [tensor for tensor in graph.outputs if tensor.name not in names]
        if not graph.outputs:
            raise InputError("--drop-output leaves no output", "Keep at least one.")
        edit.prune(graph)
    return names


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield a command's temporary folder. In the block, disk faults and crashes are explained."""
    with explaining_crashes(), explaining_disk_faults(), temporary_folder() as folder:
        yield folder


@contextlib.contextmanager
def converted(
    source: ModelFile,
    calib: Data | None,
    manager: PassManager,
    options: Options,
    scratch: Path,
    plan: Plan | None = None,
    first_hooks: Sequence[Hook] = (),
) -> Iterator[Job]:
    """Run the passes and their checks. The job's backends stay open within the block."""
    original, target = source.graph, target_for(options)
    passes = manager.resolve(target.options)
    # Its imports overlap the run of the reference.
    if modelopt.objection(original, options.converter, options.quantize) is None:
        modelopt.AUTOCAST.start()
    relay = _ProgressRelay(manager.hooks)
    with contextlib.ExitStack() as stack:
        progress = stack.enter_context(relay.steps).begin
        held = stack.enter_context(contextlib.ExitStack())
        held.enter_context(weights_in_memory(original))
        evaluator = stack.enter_context(open_evaluator(original, calib, target, scratch, progress))
        # A profile that contradicts itself is bad input, and not a failed build later on.
        spans = DeploymentProfile(original, target, evaluator).profile.shapes
        opt = {t.name: spans[t.name].opt for t in original.inputs if t.name in spans}
        context = Context(evaluator, opt, plan)
        verify, probing, costing = Verify(context), Probing(original, context), Costing(context)
        own_hooks = [Validate(original, context), verify, probing, costing]
        hooks = [relay, *first_hooks, *own_hooks, *manager.hooks]
        (pipeline := PipelineRun(original, context, hooks)).run(passes)
        graph, stages = pipeline.graph, pipeline.stages
        warnings = list(evaluator.comparator.notes)
        if not stages[-1].failure:
            # Its imports overlap the last checks. Until now it would only have held memory.
            LOADER.start()
            # The last pass may have outdated them, and the report needs them.
            with contextlib.suppress(GraphError):
                context.ranges(graph)
            warnings += verify.finish(graph, stages)
        backends = [*evaluator.backends.versions, *(BUILDERS if target.builds_engines else ())]
        has_state = any(each.state for each in evaluator.reference.eval_sets)
        warnings += idle_options(options, passes, backends, calib is not None, has_state)
        if verify.refusals:
            verify.refusals[-1] += f". {conclusion.to_keep_fp32(options).removesuffix('.')}"
        # Loading the saved model takes the most memory of all that is left.
        held.close()
        yield Job(
            source, graph, stages, context, verify, probing, costing, warnings, verify.refusals
        )


class _ProgressRelay(Hook):
    """Sends progress to the caller's hooks."""

    def __init__(self, hooks: Sequence[Hook]) -> None:
        self._hooks, self.steps = hooks, Steps(self._send)

    def _send(self, text: str) -> None:
        for hook in self._hooks:
            hook.progress(text)

    def before(self, stage: Stage) -> None:
        self.steps.current = ""


def _refusals(graph: gs.Graph, last: Stage, context: Context) -> Iterator[str]:
    """Yield the reasons, other than its checks, why the graph cannot ship."""
    options, share = context.options, assemble.low_precision_share_of(graph, context.get(Ranges))
    if options.min_share is not None and (share or 0) < (least := float(options.min_share)):
        reached = f"{percent(share or 0)} of the FLOPs are in {options.precision.upper()}"
        step = "--verbose says why nodes stay in FP32, and --include lowers them"
        yield f"Too little was gained: {reached}, and --min-share asks for {percent(least)}. {step}"
    if (done := context.get(Quantization)) and (done.held_out_ratio or 0) > 1:
        step = "Give more data to --calib, or leave out --quantize"
        yield f"Over budget on samples that set no scale; {done.held_out}. {step}"
    if planned := context.planned:
        forced = {
            name for name, each in planned.plan.nodes.items() if each.reason == Reason.INCLUDED
        }
        reasons = {name: why for name, why in planned.unchecked.items() if name not in forced}
        yield from lowered_unchecked(graph, reasons)
    for check in (each for each in last.checks if each.status == "built"):
        if narrowed := summarize_kernels(graph, check).narrowed:
            yield (
                f"{check.backend} gave the FP32 {listed(narrowed, 3)} low-precision kernels, which "
                "nothing has checked. Keep the next node in FP32 too, with --exclude"
            )
    # The parser's known limits apply only if no builder ran and the user named no backend.
    was_built = any(c.backend in BUILDERS and c.status != "unavailable" for c in last.checks)
    if not (was_built or options.backends):
        yield from context.target.parse_faults(graph)
