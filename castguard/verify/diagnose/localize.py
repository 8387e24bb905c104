"""Choose the samples to follow, list the faults that they show, and cut out a reproducer."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.dtypes import Array
from castguard.base.errors import GraphError
from castguard.base.formats.audit import Fault
from castguard.base.text import listed
from castguard.graph import edit, walk
from castguard.graph.canonicalize import canonicalize
from castguard.runtime.batching import Feed
from castguard.runtime.session import Session
from castguard.runtime.simulate.simulator import Simulator
from castguard.verify.compare import Verdict
from castguard.verify.diagnose.comparison import Event, State, can_stand_in
from castguard.verify.diagnose.diagnosis import Diagnosis
from castguard.verify.diagnose.lockstep import as_input
from castguard.verify.error import error_between, is_numeric
from castguard.verify.eval_set import EvalSet
from castguard.verify.reference import Reference

_MOST_SAMPLES = 4
_MOST_WATCHED = 8
_MOST_OF_A_ROLE = 50
# Drift that brings this many times less error than the worst cause is not where to start.
_MUCH_LESS = 10
_NARROW = {dtypes.FP16, dtypes.INT32}
# How many nodes back from the fault it is tried, before all that leads up to the fault is.
_MOST_STEPS_BACK = 6


@dataclass(frozen=True)
class FailingSample:
    """A sample that is worth following, and the outputs that it may have failed."""

    eval_set: EvalSet
    index: int
    failed: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return f"{self.eval_set.unit} {self.index}"

    @property
    def feed(self) -> Feed:
        return self.eval_set.feed(self.index)


@dataclass(frozen=True)
class LocalizedFault:
    event: Event
    sample: FailingSample
    # How much error it brings to a failed output.
    harm: float

    @property
    def is_rounding(self) -> bool:
        return self.event.is_minor or self.event.fault.kind == "lost-resolution"

    def row(self) -> Fault:
        """Return the fault as a report shows it, with what became of its effect."""
        event, fault = self.event, self.event.fault.model_copy()
        if fault.role == "harmless":
            absorbed = event.absorbed_by and f"{event.absorbed_by} absorbs it."
            fault.effect, fault.advice = absorbed or "No failed output shows it.", ""
        elif fault.role == "follower":
            fault.effect = fault.advice = ""
        elif fault.effect and (passed := event.route[:-1]):
            fault.effect = f"Its values go on through {listed(passed, 8)}. {fault.effect}"
        return fault


def failing_samples(
    eval_sets: Sequence[EvalSet], verdicts: Sequence[Verdict]
) -> tuple[list[FailingSample], list[FailingSample]]:
    """Return the worst sample of each failed output, or of all; and the other failed samples."""
    first: dict[tuple[EvalSet, int], FailingSample] = {}
    others = []
    results = zip(eval_sets, verdicts, strict=True)
    for eval_set, verdict in sorted(results, key=lambda pair: -pair[1].budget_ratio):
        failed = sorted((o for o in verdict.outputs if not o.passed), key=lambda o: -o.budget_ratio)
        names = tuple(output.name for output in failed)
        for output in failed or ([] if first else [verdict.worst]):
            index = output.worst_sample
            first.setdefault((eval_set, index), FailingSample(eval_set, index, names))
        others += [
            FailingSample(eval_set, index, names)
            for index, budget_ratio in zip(eval_set.indices, verdict.sample_ratios, strict=True)
            if budget_ratio > 1 and names and (eval_set, index) not in first
        ]
    return list(first.values()), others


def crashing_sample(
    simulator: Simulator, graph: gs.Graph, eval_sets: Sequence[EvalSet]
) -> FailingSample:
    """Return the first sample on which the simulator stops."""
    sample = FailingSample(eval_sets[0], 0)
    with suppress(GraphError):
        session = simulator.load(graph)
        for eval_set in eval_sets:
            for index, feed in zip(eval_set.indices, eval_set.feeds(), strict=True):
                sample = FailingSample(eval_set, index)
                session.run(feed)
    return sample


class FaultLocalizer:
    """Follows failing samples, and collects the faults that they show."""

    def __init__(self, reference: Reference, diagnosis: Diagnosis, blames_drift: bool) -> None:
        self._reference, self._diagnosis, self._blames_drift = reference, diagnosis, blames_drift
        self._order = {name: rank for rank, name in enumerate(diagnosis.lockstep.places)}
        self._found: dict[tuple[str, str], LocalizedFault] = {}

    def localize(
        self,
        worst: Sequence[FailingSample],
        others: Sequence[FailingSample],
        progress: Callable[[str], None],
    ) -> list[LocalizedFault]:
        """Return the causes, first node at fault first; then the followers; then the rest."""
        for sample in itertools.chain(worst[:_MOST_SAMPLES], self._starting_earlier(others)):
            progress(f"following {sample.name}")
            self._follow(sample)
        return list(self._in_order())

    def _starting_earlier(self, samples: Sequence[FailingSample]) -> Iterator[FailingSample]:
        """Yield samples that overflow earlier in the graph than those that were followed."""
        pending = iter(samples)
        for _ in range(_MOST_SAMPLES if samples else 0):
            limits = dict(itertools.islice(self._exceeded_limits(), _MOST_WATCHED))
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

    def _exceeded_limits(self) -> Iterator[tuple[str, float]]:
        """Yield each tensor before the first cause that other samples overflow, with its limit."""
        causes = (f.event.fault.tensor for f in self._in_order() if f.event.fault.role == "cause")
        ranges, first = self._reference.ranges, next(causes, None)
        lockstep, unharmed = self._diagnosis.lockstep, self._diagnosis.unharmed
        for name in itertools.takewhile(lambda name: name != first, lockstep.places):
            counterpart = lockstep.pairing.tensors.get(name)
            if not (ranges and counterpart and name in unharmed):
                continue
            if (dtype := lockstep.tensors[name].dtype) in _NARROW:
                most = dtypes.limits(np.dtype(dtype))[1] / 2.0 ** unharmed[name]
                if (stats := ranges.of(counterpart)) and stats.magnitude > most:
                    yield counterpart.name, most

    def _follow(self, sample: FailingSample) -> None:
        diagnosis = self._diagnosis
        for _ in diagnosis.follow(sample.feed):
            pass
        has_cause = any(found.event.fault.role == "cause" for found in self._found.values())
        harms = diagnosis.causes_of(sample.failed, self._blames_drift and not has_cause)
        for event in filter(None, (*diagnosis.events.values(), diagnosis.crash)):
            fault = event.fault
            is_notable = not event.is_minor and fault.kind != "divergence"
            fault.sample = sample.name
            if event in harms:
                fault.role = "cause"
            elif event is diagnosis.crash:
                fault.follows = max(harms, key=harms.__getitem__).fault.node
            elif not (harms if fault.role == "follower" else is_notable):
                continue
            earlier = self._found.get(key := (fault.tensor, fault.kind))
            if earlier is None or (fault.role == "cause" != earlier.event.fault.role):
                self._found[key] = LocalizedFault(event, sample, harms.get(event, 0.0))

    def _in_order(self) -> Iterator[LocalizedFault]:
        found = sorted(self._found.values(), key=lambda f: self._order[f.event.fault.tensor])
        worst = max((finding.harm for finding in found), default=0.0)
        for role in ("cause", "follower", "harmless"):
            members = [finding for finding in found if finding.event.fault.role == role]
            members.sort(key=lambda f: f.is_rounding and f.harm * _MUCH_LESS < worst)
            yield from members[:_MOST_OF_A_ROLE]


@dataclass(frozen=True)
class Cut:
    graph: gs.Graph
    inputs: dict[str, Array]
    expected: dict[str, Array]


def smallest_failing(finding: LocalizedFault, diagnosis: Diagnosis) -> Cut | None:
    """Return the smallest cut that shows the fault. It has the reference's values for inputs."""
    event, graph, tensors = finding.event, diagnosis.lockstep.candidate, diagnosis.lockstep.tensors
    start, end = tensors[event.fault.tensor], tensors[event.shown_in or event.fault.tensor]
    if end in graph.inputs and (consumers := [n for n in graph.nodes if end in n.inputs]):
        # An input that its type spoils has no node of its own, so its first consumer stands in.
        end = consumers[0].outputs[0]
    parts = list(_growing_parts(start, end))
    wanted = {end.name, start.name, *(t.name for nodes, _ in parts for t in _frontier(nodes))}
    states: dict[str, State] = {}
    for step in diagnosis.follow(finding.sample.feed):
        names = [output.tensor.name for output in step.outputs]
        states |= {name: diagnosis.states[name] for name in names if name in wanted}
        if end.name in names and step.iterations == event.shown_at:
            break
    for nodes, output in parts:
        if (cut := _cut(graph, nodes, output, states)) is None:
            continue
        with suppress(GraphError):
            results = diagnosis.lockstep.simulator.load(canonicalize(cut.graph)).run(cut.inputs)
            diff = error_between(cut.expected[output.name], results[output.name])
            if diff.error > diagnosis.threshold or diff.saturated is not None:
                return cut
    return None


def _growing_parts(start: gs.Tensor, end: gs.Tensor) -> Iterator[tuple[set[gs.Node], gs.Tensor]]:
    if start.inputs:
        yield set(start.inputs), start
    before = set(walk.reachable(end.inputs, walk.dependencies))
    after = set(walk.reachable(start.inputs or start.outputs, walk.consumers))
    nodes = (before & after) | set(end.inputs)
    for _ in range(_MOST_STEPS_BACK):
        if nodes != before:
            yield nodes, end
        nodes = nodes | {producer for node in nodes for producer in walk.dependencies(node)}
    if before:
        yield before, end


def _frontier(nodes: set[gs.Node]) -> list[gs.Tensor]:
    reads = {tensor for node in nodes for tensor in walk.reads(node)}
    outside = (t for t in reads if isinstance(t, gs.Variable) and nodes.isdisjoint(t.inputs))
    return sorted(outside, key=lambda tensor: tensor.name)


def _cut(
    whole: gs.Graph, nodes: set[gs.Node], output: gs.Tensor, states: Mapping[str, State]
) -> Cut | None:
    frontier = _frontier(nodes)
    if not all(t.name in states and is_numeric(states[t.name].value) for t in (*frontier, output)):
        return None
    if (expected := states[output.name].expected) is None:
        return None
    ordered = [node for node in walk.all_nodes(whole) if node in nodes]
    graph = edit.extract_subgraph(whole, ordered, frontier, [output])
    graph.name, inputs = "reproducer", {t.name: _input_for(t, states[t.name]) for t in frontier}
    for tensor in graph.inputs:
        tensor.shape = list(inputs[tensor.name].shape)
    graph.outputs[0].shape = [None] * expected.ndim
    return Cut(graph, inputs, {output.name: expected})


def _input_for(tensor: gs.Tensor, state: State) -> Array:
    if state.expected is None or not can_stand_in(state.expected, state.value):
        return np.asarray(state.patched)
    values: Array = as_input(state.expected, state.value)
    if tensor.dtype is None or tensor.dtype not in dtypes.LOW_PRECISION:
        return values
    # Data that its input's type cannot represent would be refused.
    kept = dtypes.convert(values, tensor.dtype).astype(values.dtype)
    return np.where(np.isfinite(kept), values, kept)
