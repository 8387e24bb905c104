"""Check a graph on every backend, for the report, and say in a sentence whether it passed."""

import contextlib
import logging
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial

import onnx_graphsurgeon as gs

from castguard.base.errors import GraphError
from castguard.base.formats.report import Check, Cost, OutputRow, SetRow, Stage
from castguard.base.options import BUILDERS
from castguard.base.text import joined, listed, where
from castguard.graph import plugins, walk
from castguard.runtime.simulate.fp16_accumulation import Fp16Accumulation
from castguard.runtime.worker import meanwhile
from castguard.targets.backend import Backend, SimulatorBackend
from castguard.targets.base import is_gap_of_rtx
from castguard.verify.compare import Verdict
from castguard.verify.eval_set import EvalSet
from castguard.verify.evaluator import Evaluation, Evaluator

log = logging.getLogger(__name__)

# Kernels that sum in another order differ by this much in FP32.
FP32_NOISE = 1e-6
INHERITED = "it refuses the input model too"


class Checker:
    """Turns an evaluator's results into the report's rows, one for each backend."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator, self._backends = evaluator, evaluator.backends
        self._named = evaluator.options.backends
        # The last graph that was checked in full, with its fingerprint at that time.
        self._checked: tuple[gs.Graph, Hashable, list[Check]] | None = None
        # Each waits for a build that has begun, and adds its row to a list of checks.
        self._collectors: list[Callable[[], None]] = []
        self._on_original: dict[str, Evaluation] = {}

    def check(
        self, graph: gs.Graph, backend: Backend, eval_sets: Sequence[EvalSet] | None = None
    ) -> Check:
        """Return one backend's row, by default for all the data."""
        self._evaluator.progress(f"checking {where(backend.name)}")
        start, eval_sets = time.perf_counter(), eval_sets or self._evaluator.reference.eval_sets
        found = self._evaluator.evaluate(graph, eval_sets, backend, timed=True)
        check = Check(
            backend=backend.name,
            status="failed" if found.is_refused else "built",
            detail=found.detail,
            tf32=found.tf32,
            cost=found.cost,
            kernels=found.kernels,
            messages=found.messages,
            profile_warning=found.profile_warning,
            refused_node=found.refused_node,
            arithmetic=backend.simulator.arithmetic.name if backend.simulator else None,
            decode=next((each.decode for each in found.verdicts if each.decode), None),
        )
        if found.verdicts:
            self._add_verdicts(check, eval_sets, found.verdicts)
        check.seconds = time.perf_counter() - start
        log.info("%s %s: %s", backend.name, check.status, check.detail)
        return check

    def checks(
        self, graph: gs.Graph, skipped: Sequence[str] = (), is_lowered: bool = True
    ) -> list[Check]:
        """Return a row for each backend but the `skipped`, the simulator's first.

        A backend that only builds does so in the background, and `collect` adds its row later.
        Until a graph `is_lowered` it is exact as a rule, so fed-back steps and more than a glance
        at the samples would add little.
        """
        every, backends = self._evaluator.reference.eval_sets, self._backends
        eval_sets = [each for each in every if is_lowered or not each.state]
        real = [backend for backend in backends.real if backend.name not in skipped]
        checks = [
            Check(backend=name, status="unavailable", detail=reason)
            for name, reason in backends.unavailable.items()
        ]

        def add_row(backend: Backend) -> None:
            if (check := self.check(graph, backend, eval_sets)).status == "failed":
                self._explain_refusal(check, backend, graph, eval_sets)
            checks.insert(len(checks) - len(backends.unavailable), check)

        for builder in (backend for backend in real if not backend.runs):
            builder.begin(graph, (feed for each in eval_sets for feed in each.feeds()), is_lowered)
            self._collectors.append(partial(add_row, builder))
        glance = None if is_lowered else self._evaluator.reference.first_samples()

        def simulate() -> Check:
            quick = glance and self.check(graph, backends.simulate, [glance])
            if quick and quick.passed and (quick.error or 0) <= FP32_NOISE:
                return quick
            return self.check(graph, backends.simulate, eval_sets)

        with meanwhile(simulate) as simulated:
            for backend in (backend for backend in real if backend.runs):
                add_row(backend)
        checks.insert(0, simulated.result())
        if checks[0].is_failure:
            self.collect()
            if as_built := self.simulator_of_engine(checks):
                checks[0] = self.check(graph, as_built, eval_sets)
        is_full = is_lowered and real == backends.real
        self._checked = (graph, self._evaluator.fingerprints.of(graph), checks) if is_full else None
        return checks

    def collect(self) -> None:
        """Wait for the builds that have begun, and add their rows."""
        while self._collectors:
            self._collectors.pop(0)()

    def current_checks(self, graph: gs.Graph) -> list[Check]:
        """Return the last full checks if they are of this graph, unedited, or else new ones."""
        earlier = self._checked
        if earlier and earlier[0] is graph and earlier[1] == self._evaluator.fingerprints.of(graph):
            return earlier[2]
        # A lighter build of this very graph may be under way.
        self.collect()
        return self.checks(graph)

    def final_checks(self, graph: gs.Graph) -> tuple[list[Check], list[str]]:
        """Return all the rows of the graph that ships, with what only it gets, and warnings."""
        checks = self.current_checks(graph)
        self.collect()
        checks = [check.model_copy() for check in checks]
        ran = {check.backend: check for check in checks[1:] if check.status == "ran"}
        for backend in self._backends.real:
            if backend.name in ran:
                ran[backend.name].fp32_cost = self._fp32_cost(backend)
        warnings = [
            f"No engine was built: {check.detail}."
            for check in checks
            if check.status == "unavailable" and check.backend not in self._backends.unavailable
        ]
        return checks, warnings

    def simulator_of_engine(self, checks: Sequence[Check]) -> SimulatorBackend | None:
        """Return a simulator with the FP32 accumulators that kernels' names show, if any do."""
        rows = (row for check in checks for row in check.kernels if row.accumulator == "fp32")
        in_fp32 = frozenset(name for row in rows for name in row.nodes)
        arithmetic = self._evaluator.simulator.arithmetic
        if not (in_fp32 and isinstance(arithmetic, Fp16Accumulation)):
            return None
        return SimulatorBackend(replace(arithmetic, named_fp32=in_fp32))

    def _add_verdicts(
        self, check: Check, eval_sets: Sequence[EvalSet], verdicts: list[Verdict]
    ) -> None:
        for each in zip(*(verdict.outputs for verdict in verdicts), strict=True):
            worst = max(each, key=lambda output: output.budget_ratio)
            check.outputs.append(OutputRow.model_validate(worst, from_attributes=True))
            check.outputs[-1].error = max(output.error for output in each)
        check.sets = list(map(_set_row, eval_sets, verdicts))
        verdict = max(verdicts, key=lambda each: each.budget_ratio)
        check.status, check.passed = "ran", verdict.passed
        check.error = max(row.error for row in check.outputs)
        check.detail = "; ".join(filter(None, (verdict.worst.text, check.detail)))
        check.worst_sample = verdicts[0].worst.worst_sample

    def _explain_refusal(
        self, check: Check, backend: Backend, graph: gs.Graph, eval_sets: Sequence[EvalSet]
    ) -> None:
        """Excuse a backend that nobody asked for, if it refuses for a gap of its own."""
        evaluator, name = self._evaluator, backend.name
        if name in self._named:
            return
        node = next((n for n in walk.all_nodes(graph) if n.name == check.refused_node), None)
        # Where a builder stops, so will the user's build, unless another is known not to.
        if node and name == "tensorrt-rtx" and is_gap_of_rtx(node):
            excuse = f"TensorRT-RTX lacks the {node.op} of {node.name!r}, which TensorRT has"
        elif node and plugins.is_users_own(node) and not evaluator.options.plugins:
            excuse = f"{name} needs a --plugin for the {node.op} of {node.name!r}"
        else:
            if name not in self._on_original:
                self._on_original[name] = evaluator.evaluate(evaluator.original, eval_sets, backend)
            if self._on_original[name].is_refused:
                check.detail = f"{INHERITED}; {check.detail}"
                check.status = "failed" if name in BUILDERS else "unavailable"
            return
        # The builder has not seen what follows that node, so the tables speak for it.
        if fault := next(evaluator.target.parse_faults(graph), None):
            check.detail = fault
        else:
            check.status, check.detail = "unavailable", excuse

    def _fp32_cost(self, backend: Backend) -> Cost | None:
        self._evaluator.progress(f"timing FP32 on {backend.name}")
        data, graph = self._evaluator.reference.eval_sets[0], self._evaluator.reference.graph
        with contextlib.suppress(GraphError), backend.load(graph, data.feeds()) as loaded:
            return loaded.cost(next(data.feeds()))
        return None


def _set_row(eval_set: EvalSet, verdict: Verdict) -> SetRow:
    # The outputs of one task, such as boxes and scores, share their result.
    names: dict[tuple[str, str], list[str]] = {}
    for output in (each for each in verdict.outputs if each.figure):
        names.setdefault((output.task or "tensor", output.figure), []).append(output.name)
    figures = [
        f"{task}: {figure}" if task == "metric" else f"{listed(outputs, 3)} ({task}): {figure}"
        for (task, figure), outputs in names.items()
    ]
    return SetRow(
        unit=eval_set.unit,
        samples=len(eval_set.indices),
        passed=verdict.passed,
        budget_ratio=verdict.budget_ratio,
        detail=verdict.worst.text,
        figures=figures,
    )


def verdict_of(checks: Sequence[Check], blame: str = "") -> tuple[bool, str]:
    """Return whether the checks pass, and the sentence. `blame` follows the backend's name."""
    if failure := next((check for check in checks if check.is_failure), None):
        what = "Over budget" if failure.status == "ran" else "Refused"
        blame = "" if failure.detail.startswith(INHERITED) else blame
        return False, f"{what} {where(failure.backend)}{blame}; {failure.detail}"
    ran = [check for check in checks if check.status == "ran"]
    # A task's result says more to a user than a tensor's, even one that is nearer to its limit.
    tasks = [row for check in ran for row in check.outputs if row.task]
    task = max(tasks, key=lambda row: row.budget_ratio or 0, default=None)
    detail = task.text if task else max(ran, key=lambda check: check.error or 0).detail
    return True, f"Within budget {joined(where(check.backend) for check in ran)}; {detail}"


def verdict_of_stages(stages: Sequence[Stage]) -> tuple[bool, str]:
    """Return a run's verdict, which blames the pass that brought in the final graph's failure."""
    if stages[-1].failure:
        return False, f"The pass {stages[-1].name!r} failed: {stages[-1].failure}"
    checked = [stage for stage in stages if stage.checks]
    failed = next((check.backend for check in checked[-1].checks if check.is_failure), None)
    culprit = checked[-1]
    for stage in reversed(checked):
        if not any(check.backend == failed and check.is_failure for check in stage.checks):
            break
        culprit = stage
    when = "after" if culprit is checked[0] else "since"
    return verdict_of(checked[-1].checks, f" {when} the pass {culprit.name!r}")
