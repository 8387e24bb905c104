"""A hook that measures each tensor's error after the passes that changed the results."""

import math
from collections.abc import Sequence

import onnx_graphsurgeon as gs

from castguard.base.formats.probes import Probes
from castguard.base.formats.report import Report, Stage
from castguard.pipeline.base import Hook
from castguard.pipeline.context import Context
from castguard.verify.checks import FP32_NOISE
from castguard.verify.diagnose.probes import Prober, probe_warnings, summarize_kernels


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
            # Engines are collected after the other probes.
            checks = (check for check in report.stages[-1].checks if check.kernels)
            report.probes.kernels = [summarize_kernels(graph, check) for check in checks]
            report.warnings += probe_warnings(self._probes)

    def probe(self, stages: Sequence[Stage], graph: gs.Graph) -> None:
        """Probe the final graph, and those before it, once."""
        context, reference = self._context, self._context.reference
        checks = next((s.checks for s in reversed(stages) if s.checks and not s.failure), [])
        if self._probes or not (context.options.probes and checks):
            return
        context.progress("probing")
        index = min(checks, key=lambda check: check.passed is not False).worst_sample or 0
        (feed,) = reference.samples.subset([index])
        simulator = context.evaluator.simulator
        prober = Prober(reference.graph, reference.ranges, feed, f"sample {index}", simulator)
        for name, earlier in self._graphs[:-1]:
            prober.add_earlier(earlier, name)
        names = [name for name, _ in self._graphs] or self._exact_stages or [stages[-1].name]
        backends = context.evaluator.worth_exposing(checks)
        prober.add_final(graph, names[-1], checks, backends)
        self._probes = prober.probes()
        self._probes.errors.exact_stages = [n for n in self._exact_stages if n != names[-1]]
