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

from castguard.base import dtypes
from castguard.base.dtypes import Array
from castguard.base.errors import GraphError
from castguard.graph import ops, walk
from castguard.runtime.batching import Feed
from castguard.runtime.simulate.rounding_model import rounded
from castguard.verify.diagnose.blame import Suspect
from castguard.verify.diagnose.events import Event, Sources, State, can_stand_in, fault_at, merged
from castguard.verify.diagnose.lockstep import Lockstep, Step, as_input
from castguard.verify.diagnose.pairing import DEQUANTIZE, keeps_values
from castguard.verify.error import TensorError, error_between, fit_scale, is_numeric, scaled

# Behind an earlier fault, a node must pass the budget this many times to be named as well.
_SEVERE = 10
_MOST_INPUTS_TRIED = 4
_QUANTIZED = {np.dtype(name) for name in ("int8", "uint8", "int16", "uint16")}


class Diagnosis:
    """Follows samples through a candidate. A tensor is wrong if its error passes `threshold`."""

    def __init__(self, lockstep: Lockstep, threshold: float) -> None:
        self.lockstep, self.threshold = lockstep, threshold
        graph = lockstep.candidate
        self._outputs = {tensor.name for tensor in graph.outputs}
        self._control_sources = _control_sources(graph)
        self._body_outputs = {t.name for g in list(walk.all_graphs(graph))[1:] for t in g.outputs}
        self.states: dict[str, State] = {}
        # In the order of time. In a loop, the first iteration stands for the later ones.
        self.events: dict[tuple[str, str, bool], Event] = {}
        self.crash: Event | None = None
        # By tensor: its scale's exponent, or None once a sample has put it out of range.
        self.exponents: dict[str, int | None] = {}
        # What the iterations of a loop have left in a body's outputs, which its node collects.
        self._collected: dict[str, State] = {}

    def follow(self, feed: Feed) -> Iterator[Step]:
        """Yield each step, while `states` still contains its inputs and outputs."""
        self.states, self.events, self._collected, self.crash = {}, {}, {}, None
        try:
            for step in self.lockstep.run(feed):
                self._see(step)
                yield step
                for name in step.finished:
                    del self.states[name]
        except GraphError as error:
            if (node := self.lockstep.running) is None:
                raise
            detail = f"{str(error)[0].upper()}{str(error)[1:]}"
            advice = "Compare its op, attributes and inputs with the reference's."
            tensor = next((each for each in node.outputs if each.name), node.outputs[0])
            self.crash = Event(fault_at(tensor, "crash", detail, advice, role="follower"))

    def causes_of(self, failed: Collection[str], blames_drift: bool) -> dict[Event, float]:
        """Return the events that reach these outputs or a crash, each with the error it brings.

        With `blames_drift`, an output that none reaches is blamed on the node that added the most.
        """
        if self.crash is not None:
            node = self.lockstep.running
            reads = [self.states.get(tensor.name) for tensor in walk.reads(node)] if node else []
            return merged([state.causes for state in reads if state]) or {self.crash: 1.0}
        found = []
        for state in (self.states[name] for name in failed):
            causes = state.causes | dict.fromkeys(state.latent.saturated, 1.0)
            drift = state.latent.coarse or state.latent.largest
            if blames_drift and drift and not causes:
                causes = {drift: state.error}
            found.append(causes)
        return merged(found)

    def _see(self, step: Step) -> None:
        shared = self._sources(step.inputs, {})
        results = step.rerun(shared.patched())
        for index, output in enumerate(step.outputs):
            name, sources = output.tensor.name, shared
            if step.kernel is None:
                names = self._control_sources.get(name, ())
                sources = self._sources(names, self._collected if step.node else {})
            state = self._state(step, index, sources, results and results[index])
            self.states[name] = state
            state.inserted = sources.inserted_node(step.node, output)
            if name in self._body_outputs:
                earlier = self._collected.get(name, state)
                latent = earlier.latent if earlier.latent.saturated else state.latent
                causes = merged([earlier.causes, state.causes])
                self._collected[name] = replace(state, causes=causes, latent=latent)
        for body in walk.bodies(step.node) if step.node else ():
            for tensor in (*body.inputs, *body.outputs):
                self.states.pop(tensor.name, None)
                self._collected.pop(tensor.name, None)

    def _sources(self, names: Collection[str], collected: Mapping[str, State]) -> Sources:
        return Sources({n: collected.get(n, self.states[n]) for n in names if n in self.states})

    def _state(self, step: Step, index: int, sources: Sources, exact: Any) -> State:
        output = step.outputs[index]
        is_sound = exact is not None and all(state.is_sound for state in sources.values())
        exact = output.exact if exact is None else exact
        # An overflow that patching has undone must not happen again at each later node.
        reads_wide = any(state.is_wide for state in sources.values())
        is_wide, patched = reads_wide and _exceeds_type(exact, output.tensor), output.value
        if exact is not output.exact:
            is_narrow = step.narrow_kernel and not reads_wide
            narrow = step.rerun(sources.patched(), step.narrow_kernel) if is_narrow else None
            result = narrow[index] if narrow else exact
            patched = exact if is_wide else rounded(result, output.tensor)
        counterpart = _counterpart_of(step, index, sources)
        if counterpart is None or not isinstance(exact, np.ndarray):
            state = State(output.value, patched, is_sound=is_sound)
            state.inherit(step, sources.values())
            return state
        exponent = self._exponent(step, index, sources, counterpart, exact)
        expected = scaled(counterpart, exponent)
        lockstep, events = self.lockstep, self.events
        suspect = Suspect(lockstep, events, step, index, sources, expected, exact, patched)
        # An Inf may yet be absorbed, as by the Tanh of a GELU, so it is not wrong before it shows.
        carries_inf = any(state.latent.saturated for state in sources.values())
        diff = own_diff = error_between(expected, patched, carries_inf)
        if patched is not output.value:
            own_diff = error_between(expected, output.value, carries_inf)
        error = own_diff.error
        is_right = diff.saturated is None and diff.error <= self.threshold
        if self.exponents.get(output.tensor.name, 0) is not None:
            self.exponents[output.tensor.name] = exponent if is_right else None
        # A tensor that is saturated throughout hides earlier faults, and does not end them.
        is_hiding = own_diff.saturated is not None and own_diff.saturated.all()
        causes = self._inherited(suspect, math.inf if is_hiding else error)
        if math.isinf(error) and causes and (math.isfinite(diff.error) or not step.kernel):
            replace(suspect, got=output.value).note_follower(max(causes, key=causes.__getitem__))
        state = State(output.value, patched, expected, error, diff.error, causes, is_wide=is_wide)
        rescaled = suspect.rescaled(counterpart, exponent) if exponent else None
        if diff.error <= self.threshold:
            state.latent = suspect.latent_faults(diff)
            if not causes:
                state.rejoin(sources.values())
        else:
            if is_sound and (step.kernel or not causes):
                state.causes = merged([causes, self._new_causes(suspect, diff, state)])
            self._patch(state, suspect, diff)
        state.latent.rescaled = rescaled
        _note_absorbed(suspect, state)
        return state

    def _patch(self, state: State, suspect: Suspect, diff: TensorError) -> None:
        """Replace a wrong tensor by the reference's in the patched run."""
        state.is_sound = can_stand_in(suspect.expected, state.value)
        state.patched = as_input(suspect.expected, state.value) if state.is_sound else state.value
        if diff.saturated is not None and math.isfinite(diff.error):
            # The error has another cause, and what saturated here has yet to show.
            state.patched = np.where(diff.saturated, suspect.got, state.patched)
            state.latent.saturated = suspect.latent_faults(diff).saturated
        state.patched_error, state.is_wide = 0.0, _exceeds_type(state.patched, suspect.tensor)

    def _exponent(
        self, step: Step, index: int, sources: Sources, counterpart: Array, exact: Array
    ) -> int:
        """Return the exponent of the power of two by which a converter has scaled this result."""
        is_passed_on = any(state.latent.rescaled for state in sources.values())
        # Only a constant or a weight can start a scale. Elsewhere a fit would be chance.
        may_start = step.node and (
            walk.op_of(step.node) in ops.HEAVY
            or step.node.op in ("Mul", DEQUANTIZE)
            or len(sources) < len(step.inputs)
        )
        if not (is_passed_on or may_start) or step.outputs[index].tensor.name in self._outputs:
            return 0
        exponent, diff = fit_scale(counterpart, exact)
        if diff.error > self.threshold and is_passed_on:
            # Wrong values do not show their scale, but right inputs do.
            ideal = step.rerun(sources.ideal())
            return fit_scale(counterpart, ideal[index])[0] if ideal else 0
        return exponent

    def _new_causes(self, suspect: Suspect, diff: TensorError, state: State) -> dict[Event, float]:
        if state.causes and diff.error < min(_SEVERE * self.threshold, 0.5):
            return {}
        blamed = suspect.causes(diff.error, self.threshold)
        for event in blamed:
            suspect.show(event)
        return dict.fromkeys(blamed, min(diff.error, 1.0)) if state.error > self.threshold else {}

    def _inherited(self, suspect: Suspect, error: float) -> dict[Event, float]:
        wrong = {name: state for name, state in suspect.sources.items() if state.causes}
        if not wrong:
            return {}
        node = suspect.node
        # Where values are only copied or joined, wrong ones stay wrong, however few.
        if node and (walk.op_of(node) in (*ops.REARRANGING, "Concat") or ops.is_float_cast(node)):
            return merged([state.causes for state in wrong.values()])
        if error <= self.threshold:
            return {}
        alone = dict.fromkeys(wrong, error)
        is_mixed = len({frozenset(state.causes) for state in wrong.values()}) > 1
        if is_mixed and suspect.step.kernel and len(wrong) <= _MOST_INPUTS_TRIED:
            tried = {name: suspect.error_with({name: state.value}) for name, state in wrong.items()}
            alone = {name: e for name, e in tried.items() if e > self.threshold} or alone
        return merged([{c: min(e, alone[n]) for c, e in wrong[n].causes.items()} for n in alone])


def _control_sources(graph: gs.Graph) -> dict[str, list[str]]:
    """Return the tensors that decide each input of a body and each output of its node."""
    sources: dict[gs.Tensor, list[gs.Tensor]] = {}
    for node in walk.all_nodes(graph):
        if (loop := walk.loop_of(node)) is None and walk.op_of(node) != "If":
            continue
        sources |= walk.value_sources(node)
        for output in node.outputs:
            sources[output] = [*(loop.controls if loop else node.inputs), *sources[output]]
        if loop:
            # After no iteration at all, the result is the initial value.
            for final, initial in zip(node.outputs, loop.initial, strict=False):
                sources[final].append(initial)
    return {tensor.name: [t.name for t in found] for tensor, found in sources.items()}


def _note_absorbed(suspect: Suspect, state: State) -> None:
    node, left = suspect.node, (*state.causes, *state.latent.saturated)
    if node is None or walk.op_of(node) in ops.SHAPE_READERS:
        return
    for source in suspect.sources.values():
        for event in (*source.latent.saturated, *source.causes):
            if event not in left and event.absorbed_by is None:
                event.absorbed_by = f"{node.op} {node.name!r}"


def _counterpart_of(step: Step, index: int, sources: Sources) -> Array | None:
    """Return a tensor's right value: the reference's, or its node's result on right inputs."""
    output, node = step.outputs[index], step.node
    if not is_numeric(output.value):
        return None
    if output.counterpart is not None:
        was_float, is_float = (x.dtype in dtypes.FLOATS for x in (output.counterpart, output.value))
        return None if was_float and not is_float else output.counterpart
    if node is None or step.kernel is None or output.value.dtype in _QUANTIZED:
        return None
    if any(state.expected is None for state in sources.values()) and node.op != DEQUANTIZE:
        return None
    if walk.op_of(node) in ops.CASTS and keeps_values(node):
        source = sources.get(node.inputs[0].name)
        given = source.expected if source else step.inputs.get(node.inputs[0].name)
        return given if is_numeric(given) else None
    ideal = step.rerun(sources.ideal())
    return ideal[index] if ideal else None


def _exceeds_type(values: Any, tensor: gs.Tensor) -> bool:
    """Whether finite values are too large for a low-precision tensor."""
    if tensor.dtype is None or tensor.dtype not in dtypes.LOW_PRECISION or not is_numeric(values):
        return False
    return bool(dtypes.limits(tensor.dtype)[1] < np.abs(values).max(initial=0) < math.inf)
