"""A hook that measures each tensor's error after the passes that changed the results."""

import math
from collections.abc import Sequence

import onnx_graphsurgeon as gs

from castguard.base.formats.probes import Probes
from castguard.base.formats.report import Report, Stage, last_checks
from castguard.pipeline.base import Hook
from castguard.pipeline.context import Context
from castguard.verify.checks import FP32_NOISE
from castguard.verify.diagnose.probes import Prober, add_kernels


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
