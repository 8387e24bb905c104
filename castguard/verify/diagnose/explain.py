"""Explain a verdict: follow the failing samples, list their faults, and probe one of them."""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.errors import GraphError, InputError
from castguard.base.formats.audit import Fault
from castguard.base.formats.probes import Probes
from castguard.base.formats.report import Check
from castguard.base.text import error_text, one_line
from castguard.data.fit import fits, shape_text
from castguard.graph import edit, walk
from castguard.runtime.batching import Feed
from castguard.runtime.session import Session
from castguard.verify.compare import Comparator
from castguard.verify.criteria import MaxError
from castguard.verify.diagnose.diagnosis import Diagnosis
from castguard.verify.diagnose.events import Event, fault_at
from castguard.verify.diagnose.lockstep import Lockstep
from castguard.verify.diagnose.probes import Prober, add_kernels
from castguard.verify.diagnose.reproducer import Cut, smallest_failing
from castguard.verify.eval_set import EvalSet
from castguard.verify.evaluator import COMPUTING_IN_INTEGERS, Evaluator

_FEW_PAIRED = 0.5
_MOST_SAMPLES = 4
_MOST_WATCHED = 8
_MOST_OF_A_ROLE = 50
# Drift that brings this many times less error than the worst cause is not where to start.
_MUCH_LESS = 10
_NARROW = {dtypes.FP16, dtypes.INT32}


class FailingSample(NamedTuple):
    """A sample that is worth following, and the outputs that it may have failed."""

    eval_set: EvalSet
    number: int
    failed: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return f"{self.eval_set.unit} {self.number}"

    @property
    def feed(self) -> Feed:
        return self.eval_set.feed(self.number)


class Explanation:
    """What the diagnosis and the probes find in a candidate. The simulator's check comes first."""

    def __init__(self, graph: gs.Graph, evaluator: Evaluator, checks: Sequence[Check]) -> None:
        self._graph, self._evaluator, self.checks = graph, evaluator, checks
        self._reference = evaluator.reference
        # The relative error from which a tensor counts as wrong.
        self.threshold = _threshold(evaluator.comparator_for(graph), checks)
        self.paired_tensors = self.total_tensors = 0
        self.faults: list[Fault] = []
        self.warnings: list[str] = []
        # Returns the smallest part of the candidate that shows its first fault.
        self.reproducer: Callable[[], Cut | None] = lambda: None
        # The sample that shows the most.
        self._sample = FailingSample(self._reference.eval_sets[0], 0)
        # The events by tensor and kind, the sample that showed each, and each tensor's rank.
        self._found: dict[tuple[str, str], Event] = {}
        self._samples: dict[Event, FailingSample] = {}
        self._order: dict[str, int] = {}

    @property
    def causes(self) -> list[Fault]:
        return [fault for fault in self.faults if fault.role == "cause"]

    def add_faults(self, blames_drift: bool = True) -> None:
        """Find the nodes at fault. Without `blames_drift`, an output may fail with none."""
        try:
            self._localize(blames_drift)
        except (InputError, OSError):
            raise
        except Exception as error:  # The verdict stands without its explanation.
            reason = f"{type(error).__name__}: {one_line(error)}"
            self.warnings.append(f"The search for the node at fault failed: {reason}")

    def _localize(self, blames_drift: bool) -> None:
        simulator = self._evaluator.simulator
        lockstep = Lockstep(self._reference.graph, self._graph, simulator, keeps_exact=True)
        diagnosis = Diagnosis(lockstep, self.threshold)
        self._order = {name: rank for rank, name in enumerate(lockstep.places)}
        nodes, has_failed = walk.all_nodes(self._graph), self.checks[0].is_failure
        made = [tensor.name for node in nodes for tensor in node.outputs if tensor.name]
        paired = sum(name in lockstep.pairing.tensors for name in made)
        self.paired_tensors, self.total_tensors = paired, len(made)
        has_run = self.checks[0].status == "ran"
        worst, others = self._failing_samples() if has_run else ([self._crashing_sample()], [])
        earlier = self._starting_earlier(diagnosis, others)
        for sample in itertools.chain(worst[:_MOST_SAMPLES], earlier):
            self._follow(diagnosis, sample, blames_drift)
        self.faults, self._sample = [event.row() for event in self._in_order()], worst[0]
        culprit = self._first_cause()
        if has_failed and (at_the_ends := list(self._interface_faults(culprit))):
            # The node that was named only follows from these.
            rest = self.faults[culprit is not None :]
            self.faults = at_the_ends + [fault for fault in rest if fault.role != "follower"]
        elif culprit is not None:
            self._sample = sample = self._samples[culprit]
            self.reproducer = lambda: smallest_failing(culprit, sample.feed, diagnosis)
            if paired < _FEW_PAIRED * len(made):
                self.warnings.append(
                    f"Only {paired:,} of the candidate's {len(made):,} tensors were found in the "
                    "reference. The fault may lie a little before the node that is named."
                )
            if any(node.op.startswith(COMPUTING_IN_INTEGERS) for node in nodes):
                self.warnings.append(
                    "Integer tensors are not compared, so the fault may lie in any integer node or "
                    "QuantizeLinear before the one that is named. The Q/DQ form shows which."
                )
        elif has_failed and blames_drift:
            self.warnings.append(
                f"No node went wrong when {self._sample.name} ran alone. Its rows may depend on "
                "others that ran with it; --batch-size says how many belong together."
            )

    def _failing_samples(self) -> tuple[list[FailingSample], list[FailingSample]]:
        """Return the worst sample of each failed output, or of all; and the other failed ones."""
        first: dict[tuple[EvalSet, int], FailingSample] = {}
        others = []
        # The simulator remembers these verdicts.
        verdicts = self._evaluator.evaluate(self._graph).verdicts
        results = zip(self._reference.eval_sets, verdicts, strict=True)
        for eval_set, verdict in sorted(results, key=lambda pair: -pair[1].budget_ratio):
            failed = [output for output in verdict.outputs if not output.passed]
            failed.sort(key=lambda output: -output.budget_ratio)
            names = tuple(output.name for output in failed)
            for output in failed or ([] if first else [verdict.worst]):
                index = output.worst_sample
                first.setdefault((eval_set, index), FailingSample(eval_set, index, names))
            for index, budget_ratio in zip(eval_set.indices, verdict.sample_ratios, strict=True):
                if budget_ratio > 1 and names and (eval_set, index) not in first:
                    others.append(FailingSample(eval_set, index, names))
        return list(first.values()), others

    def _crashing_sample(self) -> FailingSample:
        """Return the first sample on which the simulator stops."""
        sample = self._sample
        with suppress(GraphError):
            session = self._evaluator.simulator.load(self._graph)
            for eval_set in self._reference.eval_sets:
                for index, feed in zip(eval_set.indices, eval_set.feeds(), strict=True):
                    sample = FailingSample(eval_set, index)
                    session.run(feed)
        return sample

    def _starting_earlier(
        self, diagnosis: Diagnosis, samples: Sequence[FailingSample]
    ) -> Iterator[FailingSample]:
        """Yield samples that overflow earlier in the graph than those that were followed."""
        pending = iter(samples)
        for _ in range(_MOST_SAMPLES if samples else 0):
            limits = dict(itertools.islice(self._exceeded_limits(diagnosis), _MOST_WATCHED))
            if not limits:
                return
            part = edit.clone(self._reference.graph)
            made = (*part.inputs, *(tensor for node in part.nodes for tensor in node.outputs))
            part.outputs = [tensor for tensor in made if tensor.name in limits]
            edit.prune(part)
            # Tensors inside a body cannot be outputs, so there each sample has to be followed.
            session = Session(part) if len(part.outputs) == len(limits) else None
            for sample in pending:
                results = session.run(sample.feed) if session else {}
                peaks = {n: np.abs(x[np.isfinite(x)]).max(initial=0) for n, x in results.items()}
                if not results or any(peaks[name] > most for name, most in limits.items()):
                    yield sample
                    break
            else:
                return

    def _exceeded_limits(self, diagnosis: Diagnosis) -> Iterator[tuple[str, float]]:
        """Yield each tensor before the first cause that other samples overflow, with its limit."""
        ranges, lockstep, first = self._reference.ranges, diagnosis.lockstep, self._first_cause()
        for name in lockstep.places:
            if not ranges or (first and name == first.fault.tensor):
                return
            counterpart, dtype = lockstep.pairing.tensors.get(name), lockstep.tensors[name].dtype
            exponent = diagnosis.exponents.get(name)
            if counterpart and exponent is not None and dtype in _NARROW:
                most = dtypes.limits(np.dtype(dtype))[1] / 2.0**exponent
                if (stats := ranges.of(counterpart)) and stats.magnitude > most:
                    yield counterpart.name, most

    def _follow(self, diagnosis: Diagnosis, sample: FailingSample, blames_drift: bool) -> None:
        self._evaluator.progress(f"following {sample.name}")
        for _ in diagnosis.follow(sample.feed):
            pass
        harms = diagnosis.causes_of(sample.failed, blames_drift and not self._first_cause())
        for event in filter(None, (*diagnosis.events.values(), diagnosis.crash)):
            fault = event.fault
            is_notable = not event.is_minor and fault.kind != "divergence"
            fault.sample = sample.name
            if event in harms:
                fault.role, event.harm = "cause", harms[event]
            elif event is diagnosis.crash:
                fault.follows = max(harms, key=harms.__getitem__).fault.node
            elif not (harms if fault.role == "follower" else is_notable):
                continue
            earlier = self._found.get(key := (fault.tensor, fault.kind))
            if earlier is None or (fault.role == "cause" != earlier.fault.role):
                self._found[key], self._samples[event] = event, sample

    def _in_order(self) -> Iterator[Event]:
        """Yield the causes, first node at fault first; then the followers; then the rest."""
        worst = max((event.harm for event in self._found.values()), default=0.0)

        def rank(event: Event) -> tuple[bool, int]:
            is_rounding = event.is_minor or event.fault.kind == "lost-resolution"
            return is_rounding and event.harm * _MUCH_LESS < worst, self._order[event.fault.tensor]

        for role in ("cause", "follower", "harmless"):
            members = (event for event in self._found.values() if event.fault.role == role)
            yield from sorted(members, key=rank)[:_MOST_OF_A_ROLE]

    def _first_cause(self) -> Event | None:
        return next((event for event in self._in_order() if event.fault.role == "cause"), None)

    def _interface_faults(self, culprit: Event | None) -> Iterator[Fault]:
        """Yield the faults of inputs and outputs, which no comparison of nodes can show."""
        feed, has_run = self._sample.feed, self.checks[0].status == "ran"
        fault = partial(fault_at, sample=self._sample.name)
        for tensor in self._graph.inputs:
            if not isinstance(values := feed.get(tensor.name), np.ndarray):
                continue
            if not has_run and tensor.shape is not None and not fits(values.shape, tensor.shape):
                detail = (
                    f"The candidate takes {tensor.name!r} with shape {shape_text(tensor.shape)}, "
                    f"and the reference is fed {list(values.shape)}."
                )
                advice = "Export both models with the same input shapes."
                yield fault(tensor, "crash", detail, advice)
            # The node that reads cut-off fractions would get the blame.
            is_blamed = any(not culprit or culprit.fault.node == n.name for n in tensor.outputs)
            is_cut = dtypes.is_integer(tensor.dtype) and values.dtype in dtypes.FLOATS
            if has_run and is_blamed and is_cut and (values != np.rint(values)).any():
                detail = (
                    f"The input {tensor.name!r} is {dtypes.name_of(tensor.dtype).upper()}, "
                    "and the data's fractions are cut off."
                )
                advice = "Make this input a float. If it is quantized, start with a QuantizeLinear."
                yield fault(tensor, "lost-resolution", detail, advice)
        floats = {t.name for t in self._reference.graph.outputs if dtypes.is_float(t.dtype)}
        failed = floats.intersection(self._sample.failed if culprit is None else ())
        for tensor in self._graph.outputs:
            if tensor.name in failed and dtypes.is_integer(tensor.dtype):
                detail = (
                    f"It gives the output {tensor.name!r} as "
                    f"{dtypes.name_of(tensor.dtype).upper()}, where the reference has floats."
                )
                advice = (
                    "Make this output a float. If it is quantized, end with a DequantizeLinear."
                )
                yield fault(tensor, "divergence", detail, advice)

    def probe(self) -> Probes:
        """Probe the sample that shows the most."""
        checks, sample = self.checks, self._sample
        # A real backend that misses what the simulator passes has only the probes to explain it.
        missed = next((each for each in checks if each.passed is False and checks[0].passed), None)
        if missed is not None:
            sample = FailingSample(self._reference.eval_sets[0], missed.worst_sample or 0)
        prober = Prober(self._evaluator, sample.feed, sample.name)
        probes = prober.probe([(None, self._graph)], checks)
        self.warnings += add_kernels(probes, self._graph, checks)
        for column in prober.columns:
            if missed and (column.row.backend, column.row.against) == (missed.backend, "reference"):
                self._add_backend_fault(missed, column.errors, sample.name)
        return probes

    def _add_backend_fault(self, check: Check, errors: Mapping[str, float], sample: str) -> None:
        """Name the start of the chain of wrong tensors that ends in a backend's failed output."""
        graph, threshold = self._graph, self.threshold

        def producers(tensors: Iterable[gs.Tensor]) -> list[gs.Node]:
            # A tensor that was not exposed may be wrong.
            return [
                n for t in tensors if errors.get(t.name, math.inf) > threshold for n in t.inputs
            ]

        failed = {row.name for row in check.outputs if not row.passed}
        ends = producers(tensor for tensor in graph.outputs if tensor.name in failed)
        chain = set(walk.reachable(ends, lambda node: producers(walk.reads(node))))
        made = (tensor for node in graph.nodes if node in chain for tensor in node.outputs)
        if (tensor := next((t for t in made if errors.get(t.name, 0) > threshold), None)) is None:
            return
        is_nan = math.isinf(error := errors[tensor.name])
        result = f"has a relative error of {error_text(error)}"
        if is_nan:
            result = "contains NaN or Inf, or has another shape"
        fault = fault_at(
            tensor,
            "nan" if is_nan else "divergence",
            f"On {check.backend} its result {result}, though the simulator passes.",
            "The kernel may sum or square in low precision. Keep this node in FP32.",
            effect="This was seen with tensors exposed, which changes what is fused.",
            backend=check.backend,
            sample=sample,
        )
        self.faults.insert(0, fault)


def _threshold(comparator: Comparator, checks: Sequence[Check]) -> float:
    """Return the tightest budget of the outputs that fail on the first backend that has any.

    The budget of an output that passes could make plain rounding a cause.
    """
    by_backend = ({row.name for row in each.outputs if not row.passed} for each in checks)
    failed: Collection[str] = next(filter(None, by_backend), ())
    names = [name for name in comparator.criteria if name in failed] or list(comparator.criteria)
    return min(
        criterion.limit if isinstance(criterion, MaxError) else comparator.default.limit
        for name in names
        for criterion in comparator.criteria[name] or [comparator.default]
    )
