"""Run a candidate and its reference side by side, so that only live tensors are in memory.

The candidate runs as in the simulator: in FP32, with each low-precision tensor rounded.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base.dtypes import FP16, FP32, LOW_PRECISION, Array
from castguard.base.errors import GraphError
from castguard.base.limits import MAX_ITERATIONS
from castguard.graph import edit, ir, walk
from castguard.graph.exporter import opsets
from castguard.graph.rounding import convert_quickly
from castguard.graph.weights import Weight
from castguard.runtime.kernels import Kernel, Kernels
from castguard.runtime.simulate.rounding_model import (
    endless_loop_message,
    reads_rows,
    rounded,
    widened,
)
from castguard.runtime.simulate.simulator import Simulator
from castguard.runtime.stepper import IterationPath, StepEvent, Stepper
from castguard.verify.diagnose.pairing import Pairing
from castguard.verify.error import is_numeric

Position = tuple[int, ...]
# In iterations.
_LONG_LOOP = 1000


@dataclass(frozen=True)
class StepOutput:
    """One result of a step. `counterpart` is the reference's value, where it has one."""

    tensor: gs.Tensor
    exact: Any
    value: Any
    counterpart: Array | None


@dataclass(frozen=True)
class Step:
    """A node of the candidate that has run, or None for the arrival of a graph's inputs."""

    node: gs.Node | None
    iterations: IterationPath
    outputs: list[StepOutput]
    # By name, in the order that `kernel` takes. If, Loop and Scan have neither.
    inputs: dict[str, Any]
    kernel: Kernel | None
    # The tensors that no later step reads.
    finished: list[str]

    def rerun(self, changed: Mapping[str, Any]) -> list[Any]:
        """The node's exact results, had some of its inputs been others."""
        assert self.kernel is not None
        return [_in_fp32(value) for value in self.kernel([*{**self.inputs, **changed}.values()])]


class Lockstep:
    """Yields each step of the candidate, with the reference's values for its outputs."""

    def __init__(self, reference: gs.Graph, candidate: gs.Graph, simulator: Simulator) -> None:
        self.simulator = simulator
        self.candidate, self.pairing = candidate, Pairing(reference, candidate)
        self._nodes = {node.name: node for node in walk.all_nodes(candidate)}
        self._tensors = {tensor.name: tensor for tensor in walk.all_tensors(candidate)}
        self._counterparts = {
            name: counterpart.name for name, counterpart in self.pairing.tensors.items()
        }
        own_places = _places(candidate)
        claims = sorted(self._counterparts, key=lambda name: (*own_places[name], math.inf))
        ordered = _in_order_of(reference, [self._counterparts[name] for name in claims])
        self._places = _places(ordered)
        self._last_claim = {self._counterparts[name]: name for name in claims}
        kernels = Kernels(reference) if opsets(reference) == opsets(candidate) else None
        self._reference = Stepper(ordered, holds_weights=False, kernels=kernels)
        wide = widened(candidate)
        _feed_tables_narrow(wide.narrow_weights)
        self._limited_loops = {loop.name for loop in wide.limited_loops}
        self._stepper = Stepper(
            wide.graph, holds_weights=False, kernels=simulator.kernels(candidate, kernels)
        )

    @property
    def running(self) -> gs.Node | None:
        """After an error, the candidate's node that could not run."""
        return self._stepper.running and self._nodes[self._stepper.running.name]

    def run(self, feed: Mapping[str, Any]) -> Iterator[Step]:
        counterparts = _Counterparts(self._reference, feed, self._places, self._last_claim)
        self._stepper.live.clear()
        limit = _LoopLimit(self.simulator, self.candidate, self._limited_loops, feed)
        for event in self._stepper.events(feed, limit):
            yield self._step(event, counterparts)

    def show(self, feed: Mapping[str, Any], *watchers: Callable[[Step], None]) -> None:
        """Run to the end. Each step's tensors are let go before the next step makes its own."""
        for step in self.run(feed):
            for watcher in watchers:
                watcher(step)
            del step

    def _step(self, event: StepEvent, counterparts: "_Counterparts") -> Step:
        (step, iterations), live, outputs = event, self._stepper.live, []
        for output in step.outputs:
            tensor, exact = self._tensors[output.name], _in_fp32(live[output])
            live[output] = rounded(exact, tensor)
            counterpart = self._counterparts.get(output.name)
            value: Any = (
                None
                if counterpart is None
                else counterparts.claim(counterpart, iterations, output.name)
            )
            if counterpart != output.name and _is_flattened(value, exact):
                value = np.reshape(value, exact.shape)
            outputs.append(StepOutput(tensor, exact, live[output], value))
        return Step(
            step.node and self._nodes[step.node.name],
            iterations,
            outputs,
            {tensor.name: live[tensor] for tensor in step.fed} if step.kernel else {},
            step.kernel,
            [tensor.name for tensor in step.last_use],
        )


def _in_fp32(values: Any) -> Any:
    is_low = isinstance(values, np.ndarray) and values.dtype in LOW_PRECISION
    return convert_quickly(values, FP32) if is_low else values


def _is_flattened(counterpart: Any, own: Any) -> bool:
    """An upgrade of the opset wraps a Softmax, for one, in a Flatten and a Reshape."""
    return (
        is_numeric(counterpart)
        and is_numeric(own)
        and counterpart.size == own.size
        and counterpart.ndim != own.ndim
    )


class _Counterparts:
    """Runs the reference just as far as the candidate needs, though they take other branches."""

    def __init__(
        self,
        stepper: Stepper,
        feed: Mapping[str, Any],
        places: Mapping[str, Position],
        last_claim: Mapping[str, str],
    ) -> None:
        stepper.live.clear()
        self._live, self._places, self._last_claim = stepper.live, places, last_claim
        self._events = (event for event in stepper.events(feed) if event.step.outputs)
        self._next = next(self._events, None)
        self._held: dict[str, tuple[IterationPath, Any]] = {}

    def claim(self, name: str, iterations: IterationPath, claimant: str) -> Array | None:
        depth = len(self._places[name]) - 1
        if depth > len(iterations):
            return None
        wanted = self._time(name, iterations)
        while (
            self._next
            and self._time(self._next.step.outputs[0].name, self._next.iterations) <= wanted
        ):
            for tensor in self._next.step.outputs:
                if tensor.name in self._last_claim:
                    self._held[tensor.name] = self._next.iterations, self._live[tensor]
            self._next = next(self._events, None)
        produced_in, value = self._held.get(name, ((), None))
        if self._last_claim[name] == claimant and depth == len(iterations):
            self._held.pop(name, None)
        return value if produced_in == iterations[:depth] and is_numeric(value) else None

    def _time(self, name: str, iterations: IterationPath) -> tuple[float, ...]:
        """Sorts as the run goes. A node's outputs come after all that its bodies make."""
        *owners, index = self._places[name]
        return (
            *(each for pair in zip(owners, iterations, strict=False) for each in pair),
            index,
            math.inf,
        )


def _places(graph: gs.Graph, around: Position = ()) -> dict[str, Position]:
    """For each variable, the index of its node, after those of the nodes around that."""
    places = {tensor.name: (*around, -1) for tensor in graph.inputs}
    for index, node in enumerate(graph.nodes):
        places.update((tensor.name, (*around, index)) for tensor in node.outputs)
        for body in walk.bodies(node):
            places |= _places(body, (*around, index))
    return places


def _in_order_of(reference: gs.Graph, wanted: list[str]) -> gs.Graph:
    """A copy that makes these tensors in this order, so that few of them have to wait."""
    ranks = {name: rank for rank, name in reversed(list(enumerate(wanted)))}

    def rank_of(node: gs.Node) -> float:
        inner = [n for body in walk.bodies(node) for n in body.nodes]
        return min([*(ranks.get(t.name, math.inf) for t in node.outputs), *map(rank_of, inner)])

    ordered = edit.clone(reference)
    for scope in walk.all_graphs(ordered):
        scope.nodes = sorted(scope.nodes, key=rank_of)
    walk.sort(ordered)
    return ordered


def _feed_tables_narrow(narrow_weights: Mapping[gs.Tensor, Weight]) -> None:
    for constant, weight in narrow_weights.items():
        # A kernel is fed NumPy arrays, which cannot hand BF16 over.
        if weight.dtype == FP16:
            for consumer in list(filter(reads_rows, constant.outputs)):
                consumer.inputs[0] = ir.Constant(constant.name, weight)


class _LoopLimit:
    """Stops the Loops that the simulator stops on one sample.

    To step all the way to the limit takes minutes, so a long Loop is first tried in the simulator.
    """

    def __init__(
        self,
        simulator: Simulator,
        candidate: gs.Graph,
        loops: Collection[str],
        feed: Mapping[str, Any],
    ) -> None:
        self._simulator, self._candidate = simulator, candidate
        self._loops, self._feed = loops, feed

    def __call__(self, loop: gs.Node, iteration: int) -> None:
        if loop.name in self._loops and iteration >= _LONG_LOOP:
            message = endless_loop_message(loop)
            if iteration > MAX_ITERATIONS or message in self._simulator_error:
                raise GraphError(message)

    @cached_property
    def _simulator_error(self) -> str:
        try:
            self._simulator.load(self._candidate).run(dict(self._feed))
        except GraphError as error:
            return str(error)
        return ""
