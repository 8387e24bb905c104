"""From models to a bundle of engines."""

import contextlib
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from castguard.data.sources import Data
from castguard.dla.targets import check_target
from castguard.engines.bundle import Bundle, BundleWriter
from castguard.engines.commands import commands_for
from castguard.engines.precision import carried_precisions
from castguard.engines.request import BuildRequest
from castguard.engines.schema import EngineReport, EngineRow
from castguard.errors import BuildError, GraphError, InputError
from castguard.graph.edit import Names
from castguard.graph.load import ModelFile
from castguard.graph.weights import weight_bytes
from castguard.options import DEFAULT_PASSES, Options
from castguard.pipeline import assemble
from castguard.pipeline.engine import EngineMaker
from castguard.pipeline.job import converted, open_model, scratch_folder
from castguard.pipeline.manager import Hook, PassManager
from castguard.pipeline.profiles import Shipping
from castguard.precision.tensorrt_gaps import tensorrt_gaps
from castguard.quantize.budget import default_max_error

_ALL_FP32 = (
    "The model carries no low precision, so this is a slow FP32 engine. "
    "Give --calib to convert it first."
)


def build(request: BuildRequest, hooks: Iterable[Hook] = ()) -> Bundle:
    """Build an engine of each model, and publish them together.

    Bad input or a missing builder raises InputError, and a model that fails raises BuildError.
    What `graph_transform` raises passes through. In each case, nothing is published.
    """
    hooks = list(hooks)
    parts = [_Part(request, index, name) for index, name in enumerate(_names(request))]
    with scratch_folder() as scratch, BundleWriter(request.output) as writer:
        makers = [EngineMaker(part.options, scratch) for part in parts]
        engines = [
            part.build(maker, writer, scratch, hooks)
            for part, maker in zip(parts, makers, strict=True)
        ]
        return writer.publish(engines, parts[0].options, makers[0].version)


class _Part:
    """One model of a request, opened and found to fit it."""

    def __init__(self, request: BuildRequest, index: int, name: str) -> None:
        self._name, self._calib, self._precision = name, request.calib[index], request.precision
        self._transform = request.graph_transform and partial(_transform, request, index)
        self._source, options = open_model(Path(request.models[index]), request.options_for(index))
        self._is_converted = _needs_conversion(self._source, self._calib, request.precision)
        kinds = carried_precisions(self._source.graph)
        wanted: Any = request.precision or "fp16" if self._is_converted else kinds[0]
        if wanted in ("int8", "fp8") and self._is_converted:
            options = replace(options, quantize=wanted)
        elif wanted == "bf16":
            options = replace(options, precision="bf16")
        # The engine that ships is the check on the builder.
        self.options: Options = check_target(
            replace(options, backends=("simulate",), verify="final")
        )
        if self._calib is None:
            self._shipping = Shipping(self._source.graph, self.options, None)

    def build(
        self, maker: EngineMaker, writer: BundleWriter, scratch: Path, hooks: list[Hook]
    ) -> tuple[EngineRow, EngineReport]:
        source, options, graph = self._source, self.options, self._source.graph
        with contextlib.ExitStack() as stack:
            if self._calib is None:
                shipping, context, report = self._shipping, None, None
                warnings = [*shipping.warnings(), *tensorrt_gaps(graph, bool(options.plugins))]
                budget = default_max_error(options)
                commands = commands_for(
                    graph, source.path, source.path, shipping.profile, options, budget
                )
                warnings += [_ALL_FP32] * (
                    not self._precision and carried_precisions(graph) == ["fp32"]
                )
            else:
                manager = PassManager(
                    DEFAULT_PASSES if self._is_converted else ["scan-casts"], hooks
                )
                job = stack.enter_context(converted(source, self._calib, manager, options, scratch))
                graph, shipping, context = job.graph, job.shipping, job.context
                path = (
                    Path(f"{source.path.stem}.castguard", "model.onnx")
                    if self._is_converted
                    else source.path
                )
                report = job.report(assemble.model_row(graph, None, weight_bytes(graph)), path)
                if not report.passed:
                    raise BuildError(f"{source.path}: {report.verdict}. `castguard run` says more.")
                warnings, commands = report.warnings, report.commands
                if self._precision not in (None, *carried_precisions(graph)):
                    raise BuildError(
                        f"{source.path}: the budget left nothing in {self._precision}."
                    )
            for hook in hooks:
                hook.progress(f"building {self._name}")
            try:
                row, check = maker.make(
                    self._name, source.path, graph, shipping, context, writer, self._transform
                )
            except GraphError as error:
                raise BuildError(f"{source.path}: {error}") from error
        return row, EngineReport(
            name=self._name, check=check, warnings=warnings, commands=commands, run=report
        )


def _transform(request: BuildRequest, index: int, network: Any) -> None:
    assert request.graph_transform is not None
    request.graph_transform(network, index)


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
    """Models that are all model.onnx take the names of their folders."""
    paths = [Path(model).absolute() for model in request.models]
    names = [path.stem for path in paths]
    if len(set(names)) < len(names):
        names = [path.parent.name.removesuffix(".castguard") or path.stem for path in paths]
    taken = Names(())
    return [taken.fresh(BundleWriter.safe_name(name).lower()) for name in names]
