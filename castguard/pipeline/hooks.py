"""The hooks of every run: validation, checks on each backend, probes and snapshots."""

import math
import re
from collections.abc import Hashable, Sequence
from pathlib import Path

import onnx_graphsurgeon as gs

from castguard.analysis.ranges import Ranges
from castguard.base.errors import GraphError, refusal_of
from castguard.base.formats.probes import Probes
from castguard.base.formats.report import Report, SectionRow, Stage, last_checks
from castguard.base.options import BUILDERS
from castguard.base.text import listed
from castguard.graph import plugins
from castguard.graph.canonicalize import validate, validate_types
from castguard.graph.model_file import save_model
from castguard.pipeline.base import Context, Hook, Lowered
from castguard.verify.checks import FP32_NOISE, Checker
from castguard.verify.diagnose.probes import Prober, add_kernels
from castguard.verify.stress import StressSummary


class Validate(Hook):
    """Fail a pass whose graph misses ONNX's checker, or has other inputs and outputs."""

    def __init__(self, original: gs.Graph, context: Context) -> None:
        self._original, self._context = original, context

    def changed(self, stage: Stage, graph: gs.Graph) -> None:
        # A pass answers for the strictest check that the input model passed.
        for check in (validate, validate_types):
            if (fault := refusal_of(check, graph)) is None:
                break
            if refusal_of(check, self._original) is None:
                raise GraphError(f"it left an invalid graph: {fault}")
        lowered, flag = self._context.get(Lowered), self._context.guards.flag_output
        retyped = lowered.planned.plan.io_types if lowered else {}
        # For the inputs and the outputs. A change of opset corrects an output's wrong shape.
        is_free = not self._context.target.needs_static_shapes
        shaped = is_free, is_free and graph.opset == self._original.opset

        def outline(*sides: list[gs.Tensor]) -> set[tuple[str, int, int, Hashable, Hashable]]:
            return {
                (t.name, side, at, t.name in retyped or str(t.dtype), shaped[side] and str(t.shape))
                for side, tensors in enumerate(sides)
                for at, t in enumerate(tensors)
            }

        before = outline(self._original.inputs, self._original.outputs)
        after = outline(graph.inputs, [t for t in graph.outputs if t.name != flag])
        if names := sorted({name for name, *_ in before ^ after}):
            raise GraphError(f"it changed the order, type, shape or name of {listed(names)}")


class Verify(Hook):
    """Run the graph on each backend, and compare it with the reference."""

    def __init__(self, context: Context) -> None:
        self._context, self._checker = context, Checker(context.evaluator)
        # The failures of the graph that ships on stress inputs of kinds that users send.
        self.refusals: list[str] = []

    def changed(self, stage: Stage, graph: gs.Graph) -> None:
        context = self._context
        if context.options.verify != "each":
            return
        is_lowered = context.get(Lowered) is not None
        can_build = context.target.computes_fp32 or is_lowered
        stage.checks = self._checker.checks(graph, () if can_build else BUILDERS, is_lowered)
        if stage.checks[0].status == "failed":
            raise GraphError(f"it left a graph that does not run: {stage.checks[0].detail}")

    def finish(self, graph: gs.Graph, stages: list[Stage]) -> list[str]:
        """Check the graph that ships, but wait for no build. Returns warnings."""
        stages[-1].checks = self._checker.current_checks(graph)
        return self._stress(graph, stages[-1]) if self._context.get(Ranges) else []

    def collect(self, graph: gs.Graph, stages: list[Stage]) -> list[str]:
        """Give the last stage all the checks of the graph that ships. Returns warnings."""
        checks, warnings = self._checker.final_checks(graph)
        last_change = next((stage for stage in reversed(stages) if stage.changed), stages[-1])
        last_change.checks = last_change.checks or [check.model_copy() for check in checks]
        for check in (check for stage in stages for check in stage.checks):
            check.kernels = []
        stages[-1].checks = checks
        return warnings

    def _stress(self, graph: gs.Graph, last: Stage) -> list[str]:
        """Give the last stage the stress test's result for the graph that ships."""
        context, lowered = self._context, self._context.get(Lowered)
        if lowered is None or last.checks[0].status != "ran":
            return []
        ranges = context.stressed_ranges(graph)
        if (judge := context.stress_judge(ranges)) is None:
            return []
        summary = StressSummary(graph, judge, ranges, set(lowered.planned.plan.masks))
        last.sections.append(SectionRow.of(summary.section()))
        self.refusals = list(summary.faults(are_sent=True))
        return [f"{fault}." for fault in summary.faults(are_sent=False)]


class Probing(Hook):
    """Keeps each graph whose results are new, and probes them all on one sample at the end."""

    def __init__(self, original: gs.Graph, context: Context) -> None:
        self._context = context
        # The graph of an exact pass takes the place of the one before it, under that one's name.
        self._graphs: list[tuple[str, gs.Graph]] = []
        self._exact_stages: list[str] = []
        self._errors = [0.0] * len({tensor.name for tensor in original.outputs})
        self._latest = original
        self._probes: Probes | None = None

    def changed(self, stage: Stage, graph: gs.Graph) -> None:
        self._latest = graph

    def after(self, stage: Stage) -> None:
        if not (stage.changed and self._context.options.probes):
            return
        if not stage.checks:
            self._graphs = [(stage.name, self._latest)]
            return
        before, self._errors = self._errors, [row.error for row in stage.checks[0].outputs]
        pairs = zip(before, self._errors, strict=False)
        if not all(math.isfinite(new) and abs(new - old) <= FP32_NOISE for old, new in pairs):
            self._graphs.append((stage.name, self._latest))
            return
        self._exact_stages.append(stage.name)
        self._graphs[-1:] = [(name, self._latest) for name, _ in self._graphs[-1:]]

    def add_to(self, report: Report, graph: gs.Graph) -> None:
        self.probe(report.stages, graph)
        if self._probes is not None:
            report.probes = self._probes
            report.warnings += add_kernels(self._probes, graph, report.stages[-1].checks)

    def probe(self, stages: Sequence[Stage], graph: gs.Graph) -> None:
        """Probe the final graph, and those before it, once."""
        context = self._context
        checks = last_checks([stage for stage in stages if not stage.failure])
        if self._probes or not (context.options.probes and checks):
            return
        index = min(checks, key=lambda check: check.passed is not False).worst_sample or 0
        names = [name for name, _ in self._graphs] or self._exact_stages or [stages[-1].name]
        feed = context.reference.eval_sets[0].feed(index)
        prober = Prober(context.evaluator, feed, f"sample {index}")
        self._probes = prober.probe([*self._graphs[:-1], (names[-1], graph)], checks)
        self._probes.errors.exact_stages = [n for n in self._exact_stages if n != names[-1]]


class Snapshots(Hook):
    """Save the graph after each pass that changed it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def changed(self, stage: Stage, graph: gs.Graph) -> None:
        safe_name = re.sub(r"[^\w.-]", "_", stage.name)
        stage.snapshot = f"passes/{stage.number:02}-{safe_name}.onnx"
        (self._folder / "passes").mkdir(exist_ok=True)
        save_model(plugins.as_shipped(graph), self._folder / stage.snapshot)
