"""The hooks of every run: validation, checks on each backend, and snapshots."""

import re
import time
from collections.abc import Callable, Collection, Hashable
from pathlib import Path

import onnx_graphsurgeon as gs

from castguard import dtypes
from castguard.backends.base import Backend
from castguard.errors import GraphError, listed
from castguard.graph.save import save_model
from castguard.graph.settle import validate, validate_types
from castguard.judge.compare import OutputVerdict, Verdict
from castguard.judge.suite import Suite
from castguard.judge.ties import describe_near_tie
from castguard.pipeline.context import Context
from castguard.pipeline.manager import Hook
from castguard.report.schema import Check, OutputRow, Stage

# A gap of this many roundings between two scores is within reach of accumulated error.
_NEAR_TIE_ROUNDINGS = 16


class Validate(Hook):
    """The graph passes ONNX's checker, and has the inputs and outputs that it had."""

    def __init__(self, original: gs.Graph, context: Context) -> None:
        self._original, self._context = original, context

    def changed(self, stage: Stage, graph: gs.Graph) -> None:
        # A pass answers for the strictest check that the input model passed.
        for check in (validate, validate_types):
            if (fault := _fault_in(graph, check)) is None:
                break
            if _fault_in(self._original, check) is None:
                raise GraphError(f"it left an invalid graph: {fault}")
        plan, flag = self._context.plan, self._context.guards.flag_output
        retyped = plan.io_types if plan else {}
        before = _outline(self._original.inputs, self._original.outputs, retyped)
        after = _outline(graph.inputs, [t for t in graph.outputs if t.name != flag], retyped)
        if names := sorted({name for name, _ in before ^ after}):
            raise GraphError(f"it changed the order, type, shape or name of {listed(names)}")


def _fault_in(graph: gs.Graph, check: Callable[[gs.Graph], None]) -> GraphError | None:
    try:
        check(graph)
    except GraphError as error:
        return error
    return None


def _outline(
    inputs: list[gs.Tensor], outputs: list[gs.Tensor], retyped: Collection[str]
) -> set[tuple[str, Hashable]]:
    return {
        (tensor.name, (side, index, tensor.name in retyped or str(tensor.dtype), str(tensor.shape)))
        for side, tensors in enumerate((inputs, outputs))
        for index, tensor in enumerate(tensors)
    }


class Verify(Hook):
    """Run the graph on each backend, and compare it with the reference."""

    def __init__(self, original: gs.Graph, context: Context) -> None:
        self._original, self._context, self._backends = original, context, context.backends
        self._refuses_original: dict[str, bool] = {}

    def changed(self, stage: Stage, graph: gs.Graph) -> None:
        if self._context.options.verify == "each":
            self.check(stage, graph)
            if stage.checks[0].status == "failed":
                raise GraphError(f"it left a graph that does not run: {stage.checks[0].detail}")

    def check(self, stage: Stage, graph: gs.Graph) -> None:
        stage.checks = [self._check_on(backend, graph) for backend in self._backends.started]
        for name, reason in self._backends.unavailable.items():
            stage.checks.append(Check(backend=name, status="unavailable", detail=reason))

    def _check_on(self, backend: Backend, graph: gs.Graph) -> Check:
        self._context.progress(f"checking on {backend.name}")
        start = time.perf_counter()
        check = self._attempt(backend, graph)
        check.seconds = time.perf_counter() - start
        is_optional = backend.name not in ("simulate", *self._context.options.backends)
        if check.status == "failed" and is_optional:
            if backend.name not in self._refuses_original:
                refused = self._attempt(backend, self._original).status == "failed"
                self._refuses_original[backend.name] = refused
            if self._refuses_original[backend.name]:
                check.status, check.detail = (
                    "unavailable",
                    f"it refuses the input model too; {check.detail}",
                )
        return check

    def _attempt(self, backend: Backend, graph: gs.Graph) -> Check:
        suites = self._context.reference.suites
        try:
            outcome = backend.judge(graph, suites, self._context.judge)
        except GraphError as error:
            return Check(backend=backend.name, status="failed", detail=str(error))
        if not outcome.verdicts:
            return Check(backend=backend.name, status="built", detail=outcome.detail)
        results = list(zip(suites, outcome.verdicts, strict=True))
        return self._summed_up(backend, results, outcome.detail)

    def _summed_up(
        self, backend: Backend, results: list[tuple[Suite, Verdict]], note: str
    ) -> Check:
        rows = []
        for each in zip(*(verdict.outputs for _, verdict in results), strict=True):
            worst, error = max(each, key=lambda o: o.load), max(o.error for o in each)
            rows.append(
                OutputRow(name=worst.name, error=error, passed=worst.passed, detail=worst.detail)
            )
        suite, verdict = max(results, key=lambda result: result[1].load)
        details = [
            f"output {verdict.worst.name!r}: {verdict.worst.detail}",
            self._tie(suite, verdict.worst),
            note,
        ]
        return Check(
            backend=backend.name,
            status="ran",
            passed=verdict.passed,
            error=max(row.error for row in rows),
            detail="; ".join(filter(None, details)),
            outputs=rows,
        )

    def _tie(self, suite: Suite, output: OutputVerdict) -> str | None:
        if output.passed:
            return None
        *_, feed = suite.subset([output.worst_sample]).feeds()
        within = _NEAR_TIE_ROUNDINGS * dtypes.epsilon(self._context.limits.dtype)
        return describe_near_tie(self._context.reference.graph, feed, within)


class Snapshots(Hook):
    """Save the graph after each pass that changed it."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._passes_begun = folder, 0

    def before(self, stage: Stage) -> None:
        self._passes_begun += 1

    def changed(self, stage: Stage, graph: gs.Graph) -> None:
        safe_name = re.sub(r"[^\w.-]", "_", stage.name)
        stage.snapshot = f"passes/{self._passes_begun:02}-{safe_name}.onnx"
        (self._folder / "passes").mkdir(exist_ok=True)
        save_model(graph, self._folder / stage.snapshot)
