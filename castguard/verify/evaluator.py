"""The one place where a graph is run and compared with the reference, within its own budget."""

import contextlib
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.errors import GraphError, InputError, Refusal
from castguard.base.formats.report import Cost, KernelRow
from castguard.base.options import DEFAULT_MAX_ERROR, Options
from castguard.base.schemes import QUANTIZATION_SCHEMES, QUANTIZED_MAX_ERROR
from castguard.data.sources import Data
from castguard.graph import ops, walk
from castguard.graph.compare import Fingerprints
from castguard.graph.products import dequantized_from
from castguard.runtime.batching import Run
from castguard.runtime.kernels import sharing_kernels
from castguard.runtime.simulate.simulator import Simulator
from castguard.runtime.worker import meanwhile
from castguard.targets.backend import Backend, Loaded
from castguard.targets.backends import Backends, start_backends
from castguard.targets.base import Target
from castguard.verify.compare import Comparator, Verdict
from castguard.verify.criteria import REFUSED
from castguard.verify.decode import judge
from castguard.verify.eval_set import EvalSet
from castguard.verify.meters import OutputVerdict, Tolerances
from castguard.verify.metric import Metric
from castguard.verify.reference import Reference, build_reference

# The budget ratio of a graph that does not run, as when rounding made an impossible index.
NOT_RUN = 2 * REFUSED

COMPUTING_IN_INTEGERS = ("QLinear", "QGemm", "MatMulInteger", "ConvInteger", "MatMulNBits")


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
    refused_node: str | None = None
    profile_warning: str | None = None
    # By node name: the largest partial sum in a simulated FP16 accumulator.
    partial_sums: Mapping[str, float] = field(default_factory=dict)
    # Whether it passes with the target's usual accumulators, and this is its miss with FP32 ones.
    misses_with_fp32_sums: bool = False

    @classmethod
    def refusal(cls, error: GraphError) -> "Evaluation":
        node = error.node if isinstance(error, Refusal) else None
        return cls(is_refused=True, detail=str(error), refused_node=node)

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
        # Quantized layers widen the budget only if the reference lacks them.
        self.quantized_in_reference = len(quantized_layers(original))
        self._comparators: dict[Tolerances, Comparator] = {}
        # For a graph that is not quantized.
        self.comparator = self.comparator_with(default_limits(self.options.precision))
        self._metric = None
        if (function := self.options.metric) is not None:
            progress("running the metric in FP32")
            self._metric = Metric(function, self.options.metric_drop, reference.graph)
        self.fingerprints = Fingerprints()
        self._simulated: dict[Hashable, Evaluation] = {}
        self._metrics: dict[Hashable, OutputVerdict] = {}

    @property
    def simulator(self) -> Simulator:
        return self.backends.simulate.simulator

    def new_comparator(
        self, options: Options, limits: Tolerances, eval_sets: Sequence[EvalSet]
    ) -> Comparator:
        """Return a comparator for these sets, which begin with the calibration data."""
        comparator = Comparator(self.original, options, limits)
        comparator.learn_outputs(self.reference.graph, eval_sets, self.reference.state_outputs)
        return comparator

    def comparator_with(self, limits: Tolerances) -> Comparator:
        """Return the comparator of the user's options that has this default budget."""
        if limits not in self._comparators:
            sets = self.reference.eval_sets
            self._comparators[limits] = self.new_comparator(self.options, limits, sets)
        return self._comparators[limits]

    def comparator_for(self, graph: gs.Graph) -> Comparator:
        """Return the comparator that gives `graph` its verdict."""
        is_quantized = len(quantized_layers(graph)) > self.quantized_in_reference
        return self.comparator_with(default_limits(self.options.precision, is_quantized))

    def replace_expected(self, eval_set: EvalSet) -> None:
        """Judge by other outputs for the calibration data than the reference's own."""
        self.reference = replace(self.reference, eval_sets=[eval_set])
        for comparator in self._comparators.values():
            comparator.learn_outputs(self.reference.graph, [eval_set])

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
                metric = self._metric.verdict(graph, run) if self._metric else None
                return _with_output(found, metric)
            if (simulator := backend.simulator) is not None:
                return self._simulate_any_build(graph, eval_sets, comparator, simulator)
            feeds = (feed for each in eval_sets for feed in each.feeds())
            with backend.load(graph, feeds) as loaded:
                found = self._judge(loaded, eval_sets, comparator, timed)
                if self._metric is None or loaded.run is None:
                    return found
                return _with_output(found, self._metric.verdict(graph, loaded.run))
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
        question = self.fingerprints.of(graph), simulator, comparator
        load = cache(simulator.load)
        keys = [
            (question, each.expected, tuple(each.indices), each.batching.size) for each in eval_sets
        ]
        for key, eval_set in zip(keys, eval_sets, strict=True):
            if key not in self._simulated:
                try:
                    verdicts = [judge(comparator, eval_set, load(graph).run)]
                    found = Evaluation(verdicts, partial_sums=dict(load(graph).partial_sums))
                except GraphError as error:
                    found = Evaluation.refusal(error)
                self._simulated[key] = found
        return [self._simulated[key] for key in keys]

    def _simulate_any_build(
        self, graph: gs.Graph, sets: Sequence[EvalSet], comparator: Comparator, simulator: Simulator
    ) -> Evaluation:
        """Judge all the sets. Where the builder picks the accumulators, FP32 ones must pass too."""

        def judged(simulator: Simulator) -> Evaluation:
            found = _joined(self.simulate(graph, sets, comparator, simulator))
            metric = None if found.is_refused else self._simulated_metric(graph, simulator)
            return _with_output(found, metric)

        found = judged(simulator)
        # Beside the noise of 8 bits, the choice makes no difference.
        may_differ = simulator.arithmetic.may_be_fp32 and not comparator.tolerances.is_pooled
        if may_differ and found.partial_sums and found.budget_ratio <= 1:
            in_fp32 = judged(Simulator())
            if in_fp32.budget_ratio > 1:
                detail = "; ".join(filter(None, (in_fp32.detail, "with FP32 accumulators")))
                in_fp32 = replace(in_fp32, detail=detail, misses_with_fp32_sums=True)
                return replace(in_fp32, partial_sums=found.partial_sums)
        return found

    def _judge(
        self, loaded: Loaded, sets: Sequence[EvalSet], comparator: Comparator, timed: bool = False
    ) -> Evaluation:
        verdicts = [judge(comparator, each, loaded.run) for each in sets] if loaded.run else []
        kernels, where = loaded.placement()
        return Evaluation(
            verdicts,
            detail="; ".join(filter(None, (loaded.detail, where))),
            tf32=loaded.tf32,
            cost=loaded.cost(next(sets[0].feeds()) if timed else None),
            kernels=kernels,
            messages=loaded.messages(),
            profile_warning=loaded.profile_warning,
        )

    def _simulated_metric(self, graph: gs.Graph, simulator: Simulator) -> OutputVerdict | None:
        """Return the user's metric for a graph, if there is one. It is measured only once."""
        if self._metric is None:
            return None
        if (key := (self.fingerprints.of(graph), simulator)) not in self._metrics:
            self._metrics[key] = self._metric.verdict(graph, simulator.load(graph).run)
        return self._metrics[key]


def _joined(each: Sequence[Evaluation]) -> Evaluation:
    """Return the simulator's evaluations of several sets as one."""
    if refusal := next((found for found in each if found.is_refused), None):
        return refusal
    names = {name for found in each for name in found.partial_sums}
    peaks = {name: max(found.partial_sums[name] for found in each) for name in names}
    return Evaluation([verdict for found in each for verdict in found.verdicts], partial_sums=peaks)


def _with_output(found: Evaluation, output: OutputVerdict | None) -> Evaluation:
    """Add an output's verdict, if there is one, to that of each set."""
    if output is None:
        return found
    verdicts = [replace(each, outputs=[*each.outputs, output]) for each in found.verdicts]
    return replace(found, verdicts=verdicts)


@contextlib.contextmanager
def open_evaluator(
    original: gs.Graph,
    calib: Data | None,
    target: Target,
    scratch: Path,
    progress: Callable[[str], None] = lambda text: None,
) -> Iterator[Evaluator]:
    """Start the backends, and run `original` on the data as the reference."""
    if calib is None and original.inputs and not target.options.random_inputs:
        step = (
            "Give real inputs with --calib; `castguard record -o feeds -- python app.py` saves an "
            "application's. --random-inputs runs without, and proves little."
        )
        raise InputError("there is no data to check the model on", step)
    # An option that names no output is refused before the long work.
    Comparator(original, target.options)
    with sharing_kernels(), contextlib.ExitStack() as stack:

        def run_reference() -> Reference:
            progress("reading the data")
            return build_reference(original, calib, target, scratch, progress)

        with meanwhile(run_reference) as referenced:
            backends = start_backends(target, scratch)
            stack.callback(backends.stop)
        reference = referenced.result()
        for builder in backends.builders:
            builder.shortest = reference.shortest
        yield Evaluator(original, target, reference, backends, scratch, progress)


def quantized_layers(graph: gs.Graph) -> list[str]:
    """Return the scheme of each compute-heavy op that has a quantized factor."""
    by_type = {dtype: name for name, dtype in QUANTIZATION_SCHEMES.items()}
    schemes = []
    for node in walk.all_nodes(graph):
        if node.op.startswith(COMPUTING_IN_INTEGERS):
            schemes.append("int8")
        elif walk.op_of(node) in ops.HEAVY:
            factors = (dequantized_from(t, ops.CASTS | ops.REARRANGING) for t in node.inputs[:2])
            if stored := next(filter(None, factors), None):
                nearest = "fp8" if dtypes.is_float(stored.dtype) else "int8"
                schemes.append(by_type.get(str(stored.dtype), nearest))
    return schemes


def low_precision_of(graph: gs.Graph) -> str:
    """Return "bf16" if a graph computes in BF16, or has BF16 and no FP16, and else "fp16"."""
    types = {tensor.dtype for tensor in walk.all_tensors(graph)}
    computing = (node for node in walk.all_nodes(graph) if not ops.is_float_cast(node))
    computed = {tensor.dtype for node in computing for tensor in node.outputs}
    return "bf16" if dtypes.BF16 in (computed if dtypes.FP16 in types else types) else "fp16"


def default_limits(precision: str, is_quantized: bool = False) -> Tolerances:
    """Return the budget of `precision`, or the wider one of a model that has been quantized."""
    error = QUANTIZED_MAX_ERROR if is_quantized else DEFAULT_MAX_ERROR[precision]
    return Tolerances(error, is_pooled=is_quantized)
