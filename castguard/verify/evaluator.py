"""The one place where a graph is run and compared with the reference."""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.errors import GraphError, ParserRefusal
from castguard.base.formats.report import Check, Cost, KernelRow, OutputRow, SetRow
from castguard.base.options import DEFAULT_MAX_ERROR, Options
from castguard.data.sources import Data
from castguard.graph import plugins, walk
from castguard.graph.fingerprint import Fingerprints
from castguard.runtime.batching import Batching, Run
from castguard.runtime.session import release_memory
from castguard.runtime.simulate.fp16_accumulation import Fp16Accumulation
from castguard.runtime.simulate.simulator import Simulator
from castguard.runtime.worker import meanwhile
from castguard.targets.backend import Backend, Loaded
from castguard.targets.backends import Backends, start_backends
from castguard.targets.base import Target
from castguard.targets.simulate import SimulatorBackend
from castguard.targets.support import support_of
from castguard.verify.budget import default_max_error, quantized_layers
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
NOT_RUN = 2 * REFUSED
# A gap of this many roundings between two scores is within reach of accumulated error.
_NEAR_TIE_ROUNDINGS = 16
# FP16 accumulators are slow to simulate, so they get only as many samples as this allows.
_FP16_ACCUMULATION_FLOPS, _MOST_FP16_ACCUMULATION_SAMPLES = 2e9, 8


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
    # By node name: the largest partial sum in a simulated narrow accumulator, without rounding.
    partial_sums: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def refusal(cls, error: GraphError) -> "Evaluation":
        op = error.op if isinstance(error, ParserRefusal) else None
        return cls(is_refused=True, detail=str(error), unparsed_op=op)

    @property
    def worst(self) -> OutputVerdict | None:
        """The output that uses the most of its budget."""
        worst = max(self.verdicts, key=lambda verdict: verdict.budget_ratio, default=None)
        return worst.worst if worst else None

    @property
    def budget_ratio(self) -> float:
        return max((verdict.budget_ratio for verdict in self.verdicts), default=NOT_RUN)

    @property
    def error(self) -> float:
        return max((verdict.error for verdict in self.verdicts), default=math.inf)


class Evaluator:
    """Runs graphs on backends and judges their outputs. Each "passed" or "close" comes from it."""

    def __init__(
        self,
        original: gs.Graph,
        target: Target,
        reference: Reference,
        backends: Backends,
        scratch: Path,
        progress: Callable[[str], None],
    ) -> None:
        self.original, self.target, self.options = original, target, target.options
        self.reference, self.backends = reference, backends
        self.scratch, self.progress = scratch, progress
        self.simulator = backends.simulate.simulator
        arithmetic = Fp16Accumulation(is_compiled=target.builds_engines)
        self.fp16_accumulation = SimulatorBackend(arithmetic, "simulated FP16 sums")
        # Quantized layers widen the budget only if the reference lacks them.
        self.quantized_in_reference = len(quantized_layers(original))
        self._comparators: dict[float, Comparator] = {}
        # For a graph that is not quantized.
        self.comparator = self.comparator_with(DEFAULT_MAX_ERROR[self.options.precision])
        self._metric = None
        if (function := self.options.metric) is not None:
            progress("running the metric in FP32")
            self._metric = Metric(function, self.options.metric_drop, reference.graph)
        self._fingerprints = Fingerprints()
        self._simulated: dict[Hashable, Evaluation] = {}
        self._metrics: dict[Hashable, OutputVerdict] = {}
        self._checked: tuple[gs.Graph, Hashable, list[Check]] | None = None
        self._refuses_original: dict[str, bool] = {}

    def new_comparator(
        self, options: Options, max_error: float, eval_sets: Sequence[EvalSet]
    ) -> Comparator:
        """Return a comparator for these sets, which begin with the calibration data."""
        comparator = Comparator(self.original, options, max_error)
        comparator.survey(self.reference.graph, eval_sets, self.reference.state_outputs)
        return comparator

    def comparator_with(self, max_error: float) -> Comparator:
        """Return the comparator of the user's options that has this default budget."""
        if max_error not in self._comparators:
            sets = self.reference.eval_sets
            self._comparators[max_error] = self.new_comparator(self.options, max_error, sets)
        return self._comparators[max_error]

    def comparator_for(self, graph: gs.Graph) -> Comparator:
        """Return the comparator that gives `graph` its verdict."""
        limit = default_max_error(graph, self.options.precision, self.quantized_in_reference)
        return self.comparator_with(limit)

    def replace_expected(self, eval_set: EvalSet) -> None:
        """Judge by other outputs for the calibration data than the reference's own."""
        self.reference = replace(self.reference, eval_sets=[eval_set])
        for comparator in self._comparators.values():
            comparator.survey(self.reference.graph, [eval_set])

    def evaluate(
        self,
        graph: gs.Graph,
        eval_sets: Sequence[EvalSet] | None = None,
        backend: Backend | None = None,
        comparator: Comparator | None = None,
        run: Run | None = None,
        timed: bool = False,
    ) -> Evaluation:
        """Judge a graph: by default on all the data, in the simulator, by its own budget.

        `run` is a simulation to use in place of loading `graph`. A refusal, a crash or a hang is
        in the result, and does not raise.
        """
        eval_sets = self.reference.eval_sets if eval_sets is None else eval_sets
        backend = backend or self.backends.simulate
        comparator = comparator or self.comparator_for(graph)
        try:
            if run is not None:
                found = self._judge(Loaded(run), eval_sets, comparator)
                return self._with_metric(found, graph, lambda: run)
            if (simulator := backend.simulator) is not None:
                each = self.simulate(graph, eval_sets, comparator, simulator)
                if refusal := next((found for found in each if found.is_refused), None):
                    return refusal
                found = Evaluation([verdict for found in each for verdict in found.verdicts])
                key = self._fingerprints.of(graph), simulator
                return self._with_metric(found, graph, lambda: simulator.load(graph).run, key)
            # A real backend picks its kernels by shape, so samples are not joined for it.
            alone = [replace(eval_set, batching=Batching()) for eval_set in eval_sets]
            with backend.load(graph, (feed for each in alone for feed in each.feeds())) as loaded:
                found = self._judge(loaded, alone, comparator, timed)
                return self._with_metric(found, graph, lambda: loaded.run)
        except GraphError as error:
            return Evaluation.refusal(error)

    def simulate(
        self,
        graph: gs.Graph,
        eval_sets: Sequence[EvalSet],
        comparator: Comparator,
        simulator: Simulator | None = None,
    ) -> list[Evaluation]:
        """Judge a graph's outputs on each set apart. No graph is simulated twice on a set."""
        simulator = simulator or self.simulator
        question, load = (
            (self._fingerprints.of(graph), simulator, comparator),
            cache(simulator.load),
        )
        keys = [(question, each.expected, tuple(each.indices)) for each in eval_sets]
        for key, eval_set in zip(keys, eval_sets, strict=True):
            if key not in self._simulated:
                try:
                    verdicts = [judge(comparator, eval_set, load(graph).run)]
                    found = Evaluation(verdicts, partial_sums=dict(load(graph).partial_sums))
                except GraphError as error:
                    found = Evaluation.refusal(error)
                self._simulated[key] = found
        return [self._simulated[key] for key in keys]

    def evaluate_fp16_accumulation(self, graph: gs.Graph, flops: int) -> Evaluation:
        """Judge a graph with FP16 accumulators, on as many samples as the `flops` of all allow.

        The result is empty if no node would accumulate in FP16.
        """
        simulator, data = self.fp16_accumulation.simulator, self.reference.eval_sets[0]
        if not simulator.arithmetic.accumulators(graph):
            return Evaluation()
        self.progress("simulating FP16 accumulators")
        count = int(_FP16_ACCUMULATION_FLOPS * len(data.indices) / max(flops, 1))
        first = data.subset(data.indices[: min(max(count, 1), _MOST_FP16_ACCUMULATION_SAMPLES)])
        return self.simulate(graph, [first], self.comparator_for(graph), simulator)[0]

    def _judge(
        self,
        loaded: Loaded,
        eval_sets: Sequence[EvalSet],
        comparator: Comparator,
        timed: bool = False,
    ) -> Evaluation:
        verdicts = [judge(comparator, each, loaded.run) for each in eval_sets] if loaded.run else []
        kernels, where = loaded.placement()
        return Evaluation(
            verdicts,
            detail="; ".join(filter(None, (loaded.detail, where))),
            tf32=loaded.tf32,
            cost=loaded.cost(next(eval_sets[0].feeds()) if timed else None),
            kernels=kernels,
            messages=loaded.messages(),
            profile_warning=loaded.profile_warning,
        )

    def _with_metric(
        self,
        found: Evaluation,
        graph: gs.Graph,
        load: Callable[[], Run | None],
        key: Hashable = None,
    ) -> Evaluation:
        """Add the user's metric to each verdict. Under a `key`, it is measured only once."""
        if self._metric is None or not found.verdicts:
            return found
        if key is None or key not in self._metrics:
            run = load()
            assert run is not None
            self._metrics[key] = self._metric.verdict(graph, run)
        verdicts = [replace(v, outputs=[*v.outputs, self._metrics[key]]) for v in found.verdicts]
        return replace(found, verdicts=verdicts)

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
            return self.check(graph, self.backends.simulate)

        real = [backend for backend in self.backends.real if backend.name not in skipped]
        with meanwhile(simulate) as simulated:
            checks = [self._check_unless_unfit(graph, backend) for backend in real]
        checks.insert(0, simulated.result())
        fingerprint = self._fingerprints.of(graph)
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
        if (found := self.evaluate_fp16_accumulation(graph, flops)) == Evaluation():
            return
        # It may have seen fewer samples, but is never the more hopeful of the two.
        check.pessimistic_error = max(found.error, check.error)
        if found.budget_ratio > 1 and check.passed:
            problem = found.worst.text if found.worst else found.detail
            yield (
                f"Kernels that also accumulate in FP16 would miss the budget ({problem}). "
                "WebGPU's do, and TensorRT's may. --accumulate fp32 asks for FP32 sums, and "
                "--accumulate fp16 fits the plan to this figure."
            )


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
    # An option that names no output is refused before the long work.
    Comparator(original, target.options)
    with contextlib.ExitStack() as stack:
        stack.callback(release_memory)
        backends = start_backends(target, scratch)
        stack.callback(backends.stop)
        for backend in backends.real:
            backend.expect_work()
        progress("reading the data")
        reference = build_reference(original, calib, target, scratch, progress)
        yield Evaluator(original, target, reference, backends, scratch, progress)
