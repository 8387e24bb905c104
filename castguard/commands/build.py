"""`castguard.build`: build an engine of each model, and publish them as a bundle."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, replace
from pathlib import Path
from typing import Any

from castguard.base.declare import option
from castguard.base.errors import BuildError, GraphError, IncompleteProfile, InputError
from castguard.base.formats.bundle import EngineReport, EngineRow
from castguard.base.formats.report import Check, Report
from castguard.base.options import (
    BUILD_PRECISIONS,
    DEFAULT_MAX_ERROR,
    DEFAULT_PASSES,
    BuilderChoice,
    BuilderOptions,
    Options,
    ShapeProfile,
    TargetOptions,
)
from castguard.base.schemes import QUANTIZATION_SCHEMES
from castguard.base.text import counted
from castguard.commands import assemble
from castguard.commands.engines.bundle import Bundle, BundleWriter
from castguard.commands.engines.deployment import DeploymentProfile
from castguard.commands.engines.maker import EngineMaker, carried_precisions
from castguard.commands.job import Job, converted, open_model, scratch_folder
from castguard.commands.output import MODEL
from castguard.data.sources import Data
from castguard.graph.edit import Names
from castguard.graph.model_file import Model, ModelFile
from castguard.graph.weights import weight_bytes
from castguard.pipeline.base import Hook
from castguard.pipeline.manager import PassManager
from castguard.targets.base import target_for
from castguard.transforms.guards import Guards
from castguard.transforms.unfuse.rewrite import fused_nodes

_UNFUSE = ". With --calib, castguard rewrites the fused ops that TensorRT refuses."
_ALL_FP32 = (
    "The model carries no low precision, so this is a slow FP32 engine. "
    "Give --calib to convert it first."
)


class BuildRequest(TargetOptions, BuilderChoice, BuilderOptions, kw_only=False):
    """What `build` is to build. `calib` and `profiles` are empty, or have an entry for each model.

    A model without low precision is first converted, if it has data and `precision` is not fp32.
    `graph_transform(network, engine_index)` may edit each TensorRT network before it is built.
    """

    models: Sequence[Model]
    output: str | os.PathLike[str]
    _: KW_ONLY
    precision: str | None = option(None, choices=BUILD_PRECISIONS)
    profiles: Sequence[ShapeProfile | None] = ()
    calib: Sequence[Data | None] = ()
    graph_transform: Callable[[Any, int], object] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.output, str | os.PathLike):
            raise InputError(f"output cannot be {self.output!r}", "Give the bundle's folder.")
        given = _as_tuple(self.models)
        models = tuple(Path(m) if isinstance(m, str | os.PathLike) else m for m in given)
        object.__setattr__(self, "models", models)
        object.__setattr__(self, "output", Path(self.output))
        object.__setattr__(self, "plugins", tuple(map(Path, self.plugins)))
        if not self.models:
            raise InputError("there is no model to build", "Name one or more.")
        for name in ("profiles", "calib"):
            entries = _as_tuple(getattr(self, name)) or (None,) * len(self.models)
            if len(entries) != len(self.models):
                cause = f"{name} has {len(entries)} for {counted(len(self.models), 'model')}"
                raise InputError(cause, "Give one for each model, in their order.")
            object.__setattr__(self, name, entries)
        if not all(isinstance(each, ShapeProfile | None) for each in self.profiles):
            raise InputError("a profile is not a ShapeProfile", "Use castguard.ShapeProfile.")
        if self.graph_transform is not None and not callable(self.graph_transform):
            raise InputError("graph_transform cannot be called", "Give a function, or None.")

    def options_for(self, index: int) -> Options:
        """Return one model's part of the request, as the options of a run."""
        return Options(
            build=True,
            **vars(TargetOptions.part_of(self)),
            **vars(BuilderChoice.part_of(self)),
            **vars(BuilderOptions.part_of(self)),
            **vars(self.profiles[index] or ShapeProfile()),
        )


def _as_tuple(value: Any) -> tuple[Any, ...]:
    is_one = isinstance(value, str | os.PathLike | Mapping | ShapeProfile) or callable(value)
    # An array, a ModelProto or a DataLoader.
    is_one = is_one or any(hasattr(value, name) for name in ("ndim", "graph", "dataset"))
    return (value,) if is_one else tuple(value or ())


def build(request: BuildRequest, hooks: Iterable[Hook] = ()) -> Bundle:
    """Build an engine of each model, and publish them together.

    Bad input or a missing builder raises InputError, and a model that fails raises BuildError.
    What `graph_transform` raises passes through. In each case, nothing is published.
    """
    hooks = list(hooks)
    parts = [_Part(request, index, name) for index, name in enumerate(_names(request))]
    try:
        with scratch_folder() as scratch, BundleWriter(request.output) as writer:
            makers = [EngineMaker(part.target, scratch) for part in parts]
            pairs = zip(parts, makers, strict=True)
            engines = [part.build(maker, writer, scratch, hooks) for part, maker in pairs]
            for _, about in engines:
                about.warnings = [*makers[0].alerts, *about.warnings]
            return writer.publish(engines, parts[0].options, makers[0].version)
    except _TransformFailed as carrier:
        error = carrier.error
    raise error


class _TransformFailed(Exception):
    """Carries the caller's own error past the handlers that would take it for one of ours."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class _Part:
    """One model of a request. It is opened, and checked against the request, before any build."""

    def __init__(self, request: BuildRequest, index: int, name: str) -> None:
        self._request, self._index, self._name = request, index, name
        self._calib = request.calib[index]
        options, has_data = request.options_for(index), self._calib is not None
        self._source, options = open_model(request.models[index], options, has_data)
        self._converts = _needs_conversion(self._source, self._calib, request.precision)
        graph = self._source.graph
        wanted: Any = request.precision if self._converts else carried_precisions(graph)[0]
        if wanted == "bf16":
            options = replace(options, precision=wanted)
        elif wanted in QUANTIZATION_SCHEMES and self._converts:
            options = replace(options, quantize=wanted)
        self.options, self.target = options, target_for(options)
        # Without data, the request alone has to give a whole profile.
        self._deployment = None if has_data else DeploymentProfile(graph, self.target, None)

    def build(
        self, maker: EngineMaker, writer: BundleWriter, scratch: Path, hooks: list[Hook]
    ) -> tuple[EngineRow, EngineReport]:
        source = self._source

        def make(deployment: DeploymentProfile) -> tuple[EngineRow, Check]:
            for hook in hooks:
                hook.progress(f"building {self._name}")
            transform = self._transform if self._request.graph_transform else None
            try:
                return maker.make(self._name, source.path, deployment, writer, transform)
            except IncompleteProfile as error:
                step = "Give --calib, --shape, or --minShapes and --maxShapes."
                raise InputError(f"{source.path}: {error}", step) from error
            except GraphError as error:
                step = _UNFUSE if self._calib is None and fused_nodes(source.graph) else ""
                raise BuildError(f"{source.path}: {error}{step}") from error

        if self._deployment is not None:
            row, check = make(self._deployment)
            return row, self._report_without_data(self._deployment, check)
        # A builder that can run engines checks the plan. Otherwise the simulator does.
        judge = self.options.builder if maker.runs and self._converts else "simulate"
        options = replace(self.options, backends=(judge,), verify="final")
        passes = PassManager(self._passes(), hooks)
        with converted(source, self._calib, passes, options, scratch) as job:
            report = self._report_of(job)
            row, check = make(job.deployment)
            if job.deployment.is_narrowed:
                report = self._report_of(job)
        return row, EngineReport.of_run(self._name, check, report)

    def _transform(self, network: Any) -> None:
        assert self._request.graph_transform is not None
        try:
            self._request.graph_transform(network, self._index)
        except Exception as error:
            raise _TransformFailed(error) from error

    def _passes(self) -> Sequence[str]:
        if self._converts:
            return DEFAULT_PASSES
        rewrites = ["prepare", "unfuse"] if self.target.needs_static_shapes else []
        if fused_nodes(self._source.graph):
            rewrites = ["prepare", "unfuse", "specialize"]
        # The scan lists the model's Casts in the report. `place` runs only for a DLA.
        return (*rewrites, "scan-casts", "place")

    def _report_of(self, job: Job) -> Report:
        """Return the job's report. Its commands name the file that `castguard run` would write."""
        source, precision = self._source.path, self._request.precision
        stem = source.stem if source.stem.lower() == self._name else self._name
        path = Path(f"{stem}.castguard", MODEL) if self._converts else source
        report = job.report(assemble.model_row(job.graph, None, weight_bytes(job.graph)), path)
        if not report.passed:
            raise BuildError(f"{source}: {report.verdict}. `castguard run` says more.")
        if precision not in (None, *carried_precisions(job.graph)):
            raise BuildError(f"{source}: nothing is in {precision}. `castguard run` says why.")
        return report

    def _report_without_data(self, deployment: DeploymentProfile, check: Check) -> EngineReport:
        graph, path, options = self._source.graph, self._source.path, self.options
        warnings = [*deployment.warnings(Guards()), *filter(None, [check.profile_warning])]
        if self._request.precision is None and carried_precisions(graph) == ["fp32"]:
            warnings.append(_ALL_FP32)
        commands = deployment.commands(path, path, DEFAULT_MAX_ERROR[options.precision], [check])
        return EngineReport(
            name=self._name, check=check, warnings=warnings, commands=commands, run=None
        )


def _needs_conversion(source: ModelFile, calib: Data | None, precision: str | None) -> bool:
    carried = carried_precisions(source.graph)
    if carried == ["fp32"] and calib is not None:
        return precision != "fp32"
    if precision not in (None, *carried):
        step = "Convert it with `castguard run`, or give --calib to do that here."
        raise InputError(
            f"{source.path} carries {' and '.join(carried)}, not {precision}, and a strongly typed "
            "engine has only its graph's types",
            step if carried == ["fp32"] else "Leave the precision out, or use the FP32 original.",
        )
    return False


def _names(request: BuildRequest) -> list[str]:
    """Return each engine's name: its model's, or its folder's if two models share a name."""
    paths = [m.absolute() if isinstance(m, Path) else Path("model") for m in request.models]
    names = [path.stem for path in paths]
    if len(set(names)) < len(names):
        names = [path.parent.name.removesuffix(".castguard") or path.stem for path in paths]
    taken = Names(())
    return [taken.fresh(BundleWriter.safe_name(name).lower()) for name in names]
