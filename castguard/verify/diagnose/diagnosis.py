"""Follow one sample through a candidate, and tell causes from followers and harmless events.

Beside the candidate's own run goes a patched one, in which each wrong tensor is replaced by the
reference's at once. A node that goes wrong there is at fault by itself. It is a cause if, in the
candidate's own run, an unbroken chain of wrong tensors leads from it to a failed output.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base.dtypes import Array
from castguard.base.errors import GraphError
from castguard.graph import ops, walk
from castguard.runtime.batching import Feed
from castguard.runtime.simulate.rounding_model import rounded
from castguard.verify.diagnose import events, flow
from castguard.verify.diagnose.blame import blame, latent_faults_of
from castguard.verify.diagnose.comparison import (
    NodeComparison,
    as_input,
    counterpart_of,
    exceeds_type,
    fits,
    ideal_inputs,
    inserted_node_of,
    patched_inputs,
    rerun,
)
from castguard.verify.diagnose.lockstep import Lockstep, Step
from castguard.verify.diagnose.pairing import DEQUANTIZE
from castguard.verify.diagnose.state import Event, LatentFaults, State, merged, rejoined, uncompared
from castguard.verify.error import TensorError, error_between, fit_scale, scaled

# Behind an earlier fault, a node must pass the budget this many times to be named as well.
_SEVERE = 10
_MOST_INPUTS_TRIED = 4
_LONGEST_ROUTE = 8


class Diagnosis:
    """A tensor is wrong when its relative error passes `threshold`."""

    def __init__(self, lockstep: Lockstep, threshold: float) -> None:
        self._lockstep, self._threshold = lockstep, threshold
        graph = lockstep.candidate
        self._outputs = {tensor.name for tensor in graph.outputs}
        self._control_sources, self._owners = flow.control_sources(graph), flow.owners_of(graph)
        self._body_outputs = {t.name for g in list(walk.all_graphs(graph))[1:] for t in g.outputs}
        self.states: dict[str, State] = {}
        # In the order of time. In a loop, the first iteration stands for the later ones.
        self.events: dict[tuple[str, str, bool], Event] = {}
        self.crash: Event | None = None
        # The tensors that no sample has yet put out of range, each with its scale's exponent.
        self.unharmed: dict[str, int] = {}
        self._harmed: set[str] = set()
        # What the iterations of a loop have left in a body's outputs, which its node collects.
        self._collected: dict[str, State] = {}

    def follow(self, feed: Feed) -> Iterator[Step]:
        """Each step, while `states` still holds its inputs and outputs."""
        self.states, self.events, self._collected, self.crash = {}, {}, {}, None
        try:
            for step in self._lockstep.run(feed):
                self._see(step)
                yield step
                for name in step.finished:
                    del self.states[name]
        except GraphError as error:
            if (node := self._lockstep.running) is None:
                raise
            self.crash = events.crash(node, error)

    def causes_of(self, failed: Collection[str], blames_drift: bool) -> dict[Event, float]:
        """The events that reach these outputs or a crash, each with the error that it brings.

        With `blames_drift`, an output that none reaches is laid to the node that added the most.
        """
        if self.crash is not None:
            node = self._lockstep.running
            reads = [self.states.get(tensor.name) for tensor in walk.reads(node)] if node else []
            return merged([state.causes for state in reads if state]) or {self.crash: 1.0}
        found = []
        for state in (self.states[name] for name in failed):
            causes = state.causes | dict.fromkeys(state.latent.saturated, 1.0)
            if (
                not causes
                and blames_drift
                and (drift := state.latent.coarse or state.latent.largest)
            ):
                causes = {drift: state.error}
            found.append(causes)
        return merged(found)

    def _see(self, step: Step) -> None:
        shared = self._states_of(step.inputs)
        results = rerun(step, patched_inputs(shared))
        for index, output in enumerate(step.outputs):
            name = output.tensor.name
            sources = shared if step.kernel else self._around_a_body(step, name)
            state = self._state(step, index, sources, results and results[index])
            if (inserted := inserted_node_of(step, index, sources)) is not None:
                state = replace(state, inserted=inserted)
            self.states[name] = state
            if name in self._body_outputs:
                earlier = self._collected.get(name, state)
                latent = earlier.latent if earlier.latent.saturated else state.latent
                causes = merged([earlier.causes, state.causes])
                self._collected[name] = replace(state, causes=causes, latent=latent)
        if step.node is None:
            return
        for body in walk.bodies(step.node):
            for tensor in (*body.inputs, *body.outputs):
                self.states.pop(tensor.name, None)
                self._collected.pop(tensor.name, None)

    def _states_of(self, names: Collection[str]) -> dict[str, State]:
        return {name: self.states[name] for name in names if name in self.states}

    def _around_a_body(self, step: Step, name: str) -> dict[str, State]:
        sources = self._states_of(self._control_sources.get(name, ()))
        return {n: self._collected.get(n, s) for n, s in sources.items()} if step.node else sources

    def _state(self, step: Step, index: int, sources: Mapping[str, State], exact: Any) -> State:
        output = step.outputs[index]
        is_sound = exact is not None and all(state.is_sound for state in sources.values())
        exact = output.exact if exact is None else exact
        # An overflow that patching has undone must not happen again at each later node.
        is_wide = any(state.is_wide for state in sources.values()) and exceeds_type(
            exact, output.tensor
        )
        patched = output.value
        if exact is not output.exact:
            patched = exact if is_wide else rounded(exact, output.tensor)
        counterpart = counterpart_of(step, index, sources)
        if counterpart is None or not isinstance(exact, np.ndarray):
            return uncompared(step, State(output.value, patched, is_sound=is_sound), sources)
        exponent = self._exponent(step, index, sources, counterpart, exact)
        comparison = NodeComparison(
            step,
            index,
            sources,
            self._lockstep.pairing,
            scaled(counterpart, exponent),
            exact,
            patched,
        )
        # An Inf may yet be absorbed, as by the Tanh of a GELU, so it is not wrong before it shows.
        carries_inf = any(state.latent.saturated for state in sources.values())
        diff = own_diff = error_between(comparison.expected, patched, carries_inf)
        if patched is not output.value:
            own_diff = error_between(comparison.expected, output.value, carries_inf)
        error = own_diff.error
        self._note_range(output.tensor.name, exponent, diff)
        # A tensor that is saturated throughout hides earlier faults, and does not end them.
        is_hiding = own_diff.saturated is not None and own_diff.saturated.all()
        causes = self._inherited(comparison, math.inf if is_hiding else error)
        if math.isinf(error) and causes and (math.isfinite(diff.error) or not step.kernel):
            self._note_follower(replace(comparison, got=output.value), causes)
        state = State(
            output.value, patched, comparison.expected, error, diff.error, causes, is_wide=is_wide
        )
        rescaled = self._scaled_by(comparison, counterpart, exponent)
        if diff.error <= self._threshold:
            state = replace(state, latent=self._latent_faults(comparison, diff, rescaled))
            state = state if causes else rejoined(state, sources)
        else:
            if is_sound and (step.kernel or not causes):
                causes = merged([causes, self._new_causes(comparison, diff, error, bool(causes))])
            state = self._patched(comparison, diff, replace(state, causes=causes), rescaled)
        _note_absorbed(comparison, state)
        return state

    def _patched(
        self, comparison: NodeComparison, diff: TensorError, state: State, rescaled: Event | None
    ) -> State:
        is_sound, latent = fits(comparison.expected, state.value), LatentFaults(rescaled=rescaled)
        patched = as_input(comparison.expected, state.value) if is_sound else state.value
        if diff.saturated is not None and math.isfinite(diff.error):
            # The error is another's doing, and what saturated here has yet to show.
            patched = np.where(diff.saturated, comparison.got, patched)
            latent = replace(
                latent, saturated=self._latent_faults(comparison, diff, None).saturated
            )
        is_wide = exceeds_type(patched, comparison.tensor)
        return replace(
            state,
            patched=patched,
            patched_error=0.0,
            latent=latent,
            is_sound=is_sound,
            is_wide=is_wide,
        )

    def _exponent(
        self, step: Step, index: int, sources: Mapping[str, State], counterpart: Array, exact: Array
    ) -> int:
        is_passed_on = any(state.latent.rescaled for state in sources.values())
        # Only a constant or a weight can start a scale. Elsewhere a fit would be chance.
        may_start = step.node and (
            walk.op_of(step.node) in ops.HEAVY
            or step.node.op in ("Mul", DEQUANTIZE)
            or len(sources) < len(step.inputs)
        )
        if step.outputs[index].tensor.name in self._outputs or not (is_passed_on or may_start):
            return 0
        exponent, diff = fit_scale(counterpart, exact)
        if diff.error > self._threshold and is_passed_on:
            # Wrong values do not show their scale, but right inputs do.
            ideal = rerun(step, ideal_inputs(sources))
            return fit_scale(counterpart, ideal[index])[0] if ideal else 0
        return exponent

    def _scaled_by(
        self, comparison: NodeComparison, counterpart: Array, exponent: int
    ) -> Event | None:
        if not exponent:
            return None
        earlier = (state.latent.rescaled for state in comparison.sources.values())
        event = next(filter(None, earlier), None) or events.rescaled(
            comparison, counterpart, exponent
        )
        return self._known(event, comparison, is_minor=True)

    def _latent_faults(
        self, comparison: NodeComparison, diff: TensorError, rescaled: Event | None
    ) -> LatentFaults:
        found = latent_faults_of(comparison, diff, rescaled)
        saturated = tuple(self._known(event, comparison) for event in found.saturated)
        vanished, coarse, largest = (
            event and self._known(event, comparison)
            for event in (found.vanished, found.coarse, found.largest)
        )
        for event in filter(None, (*saturated, vanished, coarse)):
            _extend_route(event, comparison)
        return LatentFaults(
            saturated, vanished, coarse, found.rescaled, largest, found.largest_share
        )

    def _new_causes(
        self, comparison: NodeComparison, diff: TensorError, error: float, is_behind_a_fault: bool
    ) -> dict[Event, float]:
        if is_behind_a_fault and diff.error < min(_SEVERE * self._threshold, 0.5):
            return {}
        blamed = [
            self._known(event, comparison) for event in blame(comparison, diff, self._threshold)
        ]
        for event in blamed:
            if not event.has_shown and event.shown_in != comparison.tensor.name:
                _extend_route(event, comparison)
                event.fault.effect = events.shown(comparison)
                event.shown_in, event.shown_at = comparison.tensor.name, comparison.step.iterations
            event.has_shown = True
        return dict.fromkeys(blamed, min(diff.error, 1.0)) if error > self._threshold else {}

    def _inherited(self, comparison: NodeComparison, error: float) -> dict[Event, float]:
        wrong = {name: state for name, state in comparison.sources.items() if state.causes}
        if not wrong:
            return {}
        if _only_joins(comparison.node):
            return merged([state.causes for state in wrong.values()])
        if error <= self._threshold:
            return {}
        alone = dict.fromkeys(wrong, error)
        is_mixed = len({frozenset(state.causes) for state in wrong.values()}) > 1
        if is_mixed and comparison.step.kernel and len(wrong) <= _MOST_INPUTS_TRIED:
            tried = {
                name: comparison.error_with({name: state.value}) for name, state in wrong.items()
            }
            alone = {name: e for name, e in tried.items() if e > self._threshold} or alone
        return merged(
            [
                {c: min(e, most) for c, e in wrong[name].causes.items()}
                for name, most in alone.items()
            ]
        )

    def _known(self, event: Event, comparison: NodeComparison, is_minor: bool = False) -> Event:
        fault = event.fault
        event.is_minor |= is_minor
        key = fault.tensor, fault.kind, event.is_minor
        if key not in self.events:
            self.events[key] = event
            fault.inside = flow.describe_place(
                self._owners[fault.tensor], comparison.step.iterations
            )
            counterpart = self._lockstep.pairing.producer_of(fault.node, fault.tensor)
            fault.reference_node = (
                counterpart.name if counterpart and counterpart.name != fault.node else None
            )
        return self.events[key]

    def _note_range(self, name: str, exponent: int, diff: TensorError) -> None:
        if diff.saturated is not None or diff.error > self._threshold:
            self._harmed.add(name)
            self.unharmed.pop(name, None)
        elif name not in self._harmed:
            self.unharmed[name] = exponent

    def _note_follower(self, comparison: NodeComparison, causes: Mapping[Event, float]) -> None:
        """Where NaN or Inf is first seen is where people start to look."""
        is_new = all(math.isfinite(state.error) for state in comparison.sources.values())
        if (
            is_new
            and comparison.expected.shape == comparison.got.shape
            and not np.isfinite(comparison.got).all()
        ):
            event = events.follower(comparison)
            event.fault.follows = max(causes, key=causes.__getitem__).fault.node
            self._known(event, comparison)


def _note_absorbed(comparison: NodeComparison, state: State) -> None:
    node, left = comparison.node, (*state.causes, *state.latent.saturated)
    if node is None or walk.op_of(node) in ops.SHAPE_READERS:
        return
    for source in comparison.sources.values():
        for event in (*source.latent.saturated, *source.causes):
            if event not in left and event.absorbed_by is None:
                event.absorbed_by = f"{node.op} {node.name!r}"


def _only_joins(node: gs.Node | None) -> bool:
    """Joined to large values, wrong small ones have a small error, and are still wrong."""
    return node is not None and (
        walk.op_of(node) in (*ops.REARRANGING, "Concat") or ops.is_float_cast(node)
    )


def _extend_route(event: Event, comparison: NodeComparison) -> None:
    node, route = comparison.node, event.route
    is_open = not event.has_shown and len(route) < _LONGEST_ROUTE
    if is_open and node and node.name != event.fault.node and node.name not in route:
        route.append(node.name)
