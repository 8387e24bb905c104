"""The one place where a graph is run and compared with the reference."""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.errors import GraphError, ParserRefusal
from castguard.base.formats.report import Check, Cost, KernelRow, OutputRow, SetRow
from castguard.data.sources import Data
from castguard.graph import plugins, walk
from castguard.graph.fingerprint import Fingerprints
from castguard.runtime.batching import Batching
from castguard.runtime.session import release_memory
from castguard.runtime.simulate.accumulation import Fp16AccumulationModel
from castguard.runtime.worker import meanwhile
from castguard.targets.backend import Backend
from castguard.targets.backends import Backends, start_backends
from castguard.targets.base import Target
from castguard.targets.support import support_of
from castguard.verify.compare import Comparator, Verdict
from castguard.verify.criteria import REFUSED
from castguard.verify.decode import DecodeVerdict, judge
from castguard.verify.eval_set import EvalSet
from castguard.verify.meters import OutputVerdict
from castguard.verify.metric import Metric
from castguard.verify.reference import Reference, build_reference
from castguard.verify.ties import describe_near_tie

log = logging.getLogger(__name__)

# The budget ratio of a graph that does not run, as when rounding made an impossible index.
BROKEN = 2 * REFUSED
# A gap of this many roundings between two scores is within reach of accumulated error.
_NEAR_TIE_ROUNDINGS = 16
# FP16 accumulators are slow to simulate, so they get only as many samples as this allows.
_PREDICTED_FLOPS, _MOST_PREDICTED_SAMPLES = 2e9, 8


@dataclass(frozen=True)
class Evaluation:
    """A verdict for each set, or none if the backend refused the graph or only built it."""

    verdicts: list[Verdict] = field(default_factory=list)
    is_refused: bool = False
    detail: str = ""
    tf32: bool | None = None
    cost: Cost | None = None
    kernels: list[KernelRow] = field(default_factory=list)
    messages: list[str] = field(default_factory=list)
    # The op type at which a parser stopped.
    unparsed_op: str | None = None
    profile_warning: str | None = None

    @property
    def budget_ratio(self) -> float:
        return max((verdict.budget_ratio for verdict in self.verdicts), default=BROKEN)

    @property
    def error(self) -> float:
        return max((verdict.error for verdict in self.verdicts), default=math.inf)


@dataclass(frozen=True)
class Prediction:
    """What kernels that accumulate in FP16 would give."""

    verdict: Verdict
    # By node name: the largest partial sum, as it is without rounding.
    peaks: dict[str, float]


class Evaluator:
    """It remembers what the simulator made of the last graph, which is often asked for again."""

    def __init__(
        self,
        original: gs.Graph,
        target: Target,
        reference: Reference,
        comparator: Comparator,
        backends: Backends,
        progress: Callable[[str], None],
    ) -> None:
        self.original, self.target, self.options = original, target, target.options
        self.reference, self.comparator = reference, comparator
        self.backends, self.progress = backends, progress
        self._metric = None
        if (function := self.options.metric) is not None:
            progress("running the metric in FP32")
            self._metric = Metric(function, self.options.metric_drop, reference.graph)
        self._fingerprints = Fingerprints()
        self._simulated: tuple[Hashable, dict[EvalSet, Verdict]] = (None, {})
        self._predicted: tuple[Hashable, Prediction] | None = None
        self._checked: tuple[gs.Graph, Hashable, list[Check]] | None = None
        self._refuses_original: dict[str, bool] = {}

    def evaluate(
        self,
        graph: gs.Graph,
        eval_sets: Sequence[EvalSet] | None = None,
        backend: Backend | None = None,
        timed: bool = False,
    ) -> Evaluation:
        """By default in the simulator, on all the data. A refusal, crash or hang does not raise."""
        eval_sets = self.reference.eval_sets if eval_sets is None else eval_sets
        try:
            if backend is not None and backend is not self.backends.simulator:
                # A real backend picks its kernels by shape, so samples are not joined for it.
                alone = [replace(eval_set, batching=Batching()) for eval_set in eval_sets]
                return self._run(graph, alone, backend, timed)
            if (fingerprint := self._fingerprints.of(graph)) != self._simulated[0]:
                self._simulated = (fingerprint, {})
            known = self._simulated[1]
            if new := [eval_set for eval_set in eval_sets if eval_set not in known]:
                verdicts = self._run(graph, new, self.backends.simulator, False).verdicts
                known.update(zip(new, verdicts, strict=True))
            return Evaluation([known[eval_set] for eval_set in eval_sets])
        except GraphError as error:
            op = error.op if isinstance(error, ParserRefusal) else None
            return Evaluation(is_refused=True, detail=str(error), unparsed_op=op)

    def _run(
        self, graph: gs.Graph, eval_sets: Sequence[EvalSet], backend: Backend, timed: bool
    ) -> Evaluation:
        with backend.load(graph, (feed for each in eval_sets for feed in each.feeds())) as loaded:
            run = loaded.run
            verdicts = [judge(self.comparator, each, run) for each in eval_sets] if run else []
            if run and self._metric:
                own = self._metric.verdict(graph, run)
                verdicts = [replace(each, outputs=[*each.outputs, own]) for each in verdicts]
            kernels, where = loaded.placement()
            detail = "; ".join(filter(None, (loaded.detail, where)))
            cost = loaded.cost(next(eval_sets[0].feeds()) if timed else None)
            return Evaluation(
                verdicts,
                False,
                detail,
                loaded.tf32,
                cost,
                kernels,
                loaded.messages(),
                profile_warning=loaded.profile_warning,
            )

    def replace_expected(self, eval_set: EvalSet) -> None:
        """Judge by other outputs for the calibration data than the reference's own."""
        self.reference = replace(self.reference, eval_sets=[eval_set])
        self.comparator.survey(self.reference.graph, [eval_set])

    def check(self, graph: gs.Graph, backend: Backend) -> Check:
        """One backend's row of a report, on all the data."""
        start, found = time.perf_counter(), self.evaluate(graph, None, backend, timed=True)
        check = Check(
            backend=backend.name,
            status="failed" if found.is_refused else "built",
            detail=found.detail,
            tf32=found.tf32,
            cost=found.cost,
            kernels=found.kernels,
            messages=found.messages,
            profile_warning=found.profile_warning,
            decode=next((v.row for v in found.verdicts if isinstance(v, DecodeVerdict)), None),
        )
        if found.verdicts:
            self._add_verdicts(check, found.verdicts)
        check.seconds = time.perf_counter() - start
        log.info("%s %s: %s", backend.name, check.status, check.detail)
        return check

    def _add_verdicts(self, check: Check, verdicts: list[Verdict]) -> None:
        for each in zip(*(verdict.outputs for verdict in verdicts), strict=True):
            worst, error = max(each, key=lambda o: o.budget_ratio), max(o.error for o in each)
            check.outputs.append(
                OutputRow(
                    name=worst.name,
                    error=error,
                    passed=worst.passed,
                    detail=worst.detail,
                    task=worst.task,
                    budget_ratio=worst.budget_ratio,
                )
            )
        results = list(zip(self.reference.eval_sets, verdicts, strict=True))
        check.sets = [_set_row(*result) for result in results]
        eval_set, verdict = max(results, key=lambda result: result[1].budget_ratio)
        details = [
            verdict.worst.text,
            self._near_tie(eval_set, verdict.worst),
            check.detail,
        ]
        check.status, check.passed = "ran", verdict.passed
        check.error = max(row.error for row in check.outputs)
        check.detail = "; ".join(filter(None, details))
        check.worst_sample = verdicts[0].worst.worst_sample

    def _near_tie(self, eval_set: EvalSet, output: OutputVerdict) -> str | None:
        if output.passed:
            return None
        *_, feed = eval_set.subset([output.worst_sample]).feeds()
        epsilon = dtypes.epsilon(dtypes.BY_NAME[self.options.precision])
        return describe_near_tie(self.reference.graph, feed, _NEAR_TIE_ROUNDINGS * epsilon)

    def checks(self, graph: gs.Graph, skipped: Sequence[str] = ()) -> list[Check]:
        """A row for each backend but those in `skipped`, the simulator's first."""

        def simulate() -> Check:
            self.progress("checking on simulate")
            return self.check(graph, self.backends.simulator)

        real = [backend for backend in self.backends.real if backend.name not in skipped]
        with meanwhile(simulate) as simulated:
            checks = [self._check_unless_unfit(graph, backend) for backend in real]
        checks.insert(0, simulated.result())
        fingerprint = self._simulated[0]
        for name, reason in self.backends.unavailable.items():
            checks.append(Check(backend=name, status="unavailable", detail=reason))
        self._checked = (graph, fingerprint, checks) if real == self.backends.real else None
        return [check.model_copy() for check in checks]

    @contextlib.contextmanager
    def without_steps(self) -> Iterator[None]:
        """Leave out the fed-back steps, which cost the most and add little before any rounding."""
        whole = self.reference
        self.reference = replace(whole, eval_sets=[s for s in whole.eval_sets if not s.state])
        try:
            yield
        finally:
            if len(self.reference.eval_sets) < len(whole.eval_sets):
                self._checked = None
            self.reference = whole

    def _check_unless_unfit(self, graph: gs.Graph, backend: Backend) -> Check:
        """A backend that nobody asked for cannot fail a graph by a gap of its own."""
        self.progress(f"checking on {backend.name}")
        check = self.check(graph, backend)
        if check.status == "failed" and backend.name not in self.options.backends:
            if backend.name not in self._refuses_original:
                found = self.evaluate(self.original, None, backend)
                # Where the target's parser stops, so will that of the user's build.
                is_targets_gap = found.unparsed_op and not (
                    backend.name == "tensorrt-rtx"
                    and found.unparsed_op in support_of("tensorrt").missing_in_rtx.ops
                )
                # A plugin's library may be only on the machine that builds.
                own = {n.op for n in walk.all_nodes(graph) if plugins.is_users_own(n)}
                if found.unparsed_op in own and not self.options.plugins:
                    is_targets_gap = False
                self._refuses_original[backend.name] = found.is_refused and not is_targets_gap
            if self._refuses_original[backend.name]:
                check.status = "unavailable"
                check.detail = f"it refuses the input model too; {check.detail}"
        return check

    def final_checks(self, graph: gs.Graph, flops: int) -> tuple[list[Check], list[str]]:
        """The rows of the graph that ships, with what only it gets, and warnings.

        Earlier rows serve only if they are of this very graph, and nobody has edited it since.
        """
        earlier = self._checked
        if earlier and earlier[0] is graph and earlier[1] == self._fingerprints.of(graph):
            checks = [check.model_copy() for check in earlier[2]]
        else:
            checks = self.checks(graph)
        ran = {check.backend: check for check in checks[1:] if check.status == "ran"}
        for backend in self.backends.real:
            if backend.name in ran:
                ran[backend.name].fp32_cost = self._fp32_cost(backend)
        warnings = list(self._add_pessimistic_figure(checks[0], graph, flops))
        # Real kernels that the user asked for outrank a prediction.
        if not ran.keys().isdisjoint(self.options.backends):
            warnings = []
        for check in checks:
            if check.status == "unavailable" and self._refuses_original.get(check.backend):
                warnings.append(f"No engine was built: {check.backend} cannot take this model.")
        return checks, warnings

    def worth_exposing(self, checks: Sequence[Check]) -> list[Backend]:
        """The backends worth one more build for probes: those that were named, or that missed."""
        wanted = {*self.options.backends, *(c.backend for c in checks if c.passed is False)}
        return [backend for backend in self.backends.real if backend.name in wanted]

    def _fp32_cost(self, backend: Backend) -> Cost | None:
        self.progress(f"timing FP32 on {backend.name}")
        data, graph = self.reference.eval_sets[0], self.reference.graph
        with contextlib.suppress(GraphError), backend.load(graph, data.feeds()) as loaded:
            return loaded.cost(next(data.feeds()))
        return None

    def _add_pessimistic_figure(self, check: Check, graph: gs.Graph, flops: int) -> Iterator[str]:
        if check.error is None:
            return
        try:
            if (prediction := self.predict(graph, flops)) is None:
                return
        except GraphError as error:
            check.pessimistic_error, problem = math.inf, str(error)
        else:
            worst = prediction.verdict.worst
            # It may have seen fewer samples, but is never the more hopeful of the two.
            check.pessimistic_error = max(prediction.verdict.error, check.error)
            problem = "" if worst.passed else worst.text
        if problem and check.passed:
            yield (
                f"Kernels that also accumulate in FP16 would miss the budget ({problem}). "
                "WebGPU's do, and TensorRT's may. --accumulate fp32 asks for FP32 sums, and "
                "--accumulate fp16 fits the plan to this figure."
            )

    def predict(self, graph: gs.Graph, flops: int) -> Prediction | None:
        """On the first samples, whose number depends on the `flops` of all.

        None if nothing in `graph` would add in FP16. Raises GraphError if it does not run.
        """
        data = self.reference.eval_sets[0]
        count = int(_PREDICTED_FLOPS * len(data.indices) / max(flops, 1))
        indices = tuple(data.indices[: min(max(count, 1), _MOST_PREDICTED_SAMPLES)])
        question = (self._fingerprints.of(graph), indices)
        if self._predicted is None or self._predicted[0] != question:
            self.progress("simulating FP16 accumulators")
            if not (model := Fp16AccumulationModel(graph, self.target.builds_engines)).peaks:
                return None
            verdict = self.comparator.compare(data.subset(indices), model.runner())
            self._predicted = question, Prediction(verdict, model.peaks)
        return self._predicted[1]


def _set_row(eval_set: EvalSet, verdict: Verdict) -> SetRow:
    return SetRow(
        unit=eval_set.unit,
        samples=len(eval_set.indices),
        passed=verdict.passed,
        budget_ratio=verdict.budget_ratio,
        detail=verdict.worst.text,
        figures=list(dict.fromkeys(f"{o.task}: {o.figure}" for o in verdict.outputs if o.figure)),
    )


@contextlib.contextmanager
def open_evaluator(
    original: gs.Graph,
    calib: Data | None,
    target: Target,
    scratch: Path,
    progress: Callable[[str], None] = lambda text: None,
) -> Iterator[Evaluator]:
    """Start the backends, and run `original` on the data as the reference."""
    comparator = Comparator(original, target.options)
    with contextlib.ExitStack() as stack:
        stack.callback(release_memory)
        backends = start_backends(target, scratch)
        stack.callback(backends.stop)
        for backend in backends.real:
            backend.expect_work()
        progress("reading the data")
        reference = build_reference(original, calib, target, scratch, progress)
        comparator.survey(reference.graph, reference.eval_sets, reference.state_outputs)
        yield Evaluator(original, target, reference, comparator, backends, progress)
