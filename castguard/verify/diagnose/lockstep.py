"""Run a candidate and its reference side by side, so that only live tensors are in memory.

The candidate runs in the simulator's arithmetic, with each low-precision tensor rounded.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.dtypes import FP16, FP32, LOW_PRECISION, Array
from castguard.base.errors import GraphError, refusal_of
from castguard.base.limits import MAX_ITERATIONS
from castguard.graph import edit, ir, walk
from castguard.graph.protobuf import opsets
from castguard.graph.weights import convert_quickly
from castguard.runtime.kernels import Kernel, Kernels
from castguard.runtime.session import Instruction, IterationPath, Stepper
from castguard.runtime.simulate.rounding_model import (
    endless_loop_message,
    reads_rows,
    rounded,
    widened,
)
from castguard.runtime.simulate.simulator import Simulator
from castguard.verify.diagnose.pairing import Pairing
from castguard.verify.error import is_numeric

# To step to the limit takes minutes, so a Loop of this many iterations is tried in the simulator.
_LONG_LOOP = 1000


class Place(NamedTuple):
    """Where in a graph a variable is made."""

    # The index of its node, after those of its owners. A graph's inputs have -1.
    position: tuple[int, ...]
    # The If, Loop and Scan nodes around it, outermost first.
    owners: tuple[gs.Node, ...]


@dataclass(frozen=True)
class StepOutput:
    """One result of a step. `counterpart` is the reference's value, where it has one."""

    tensor: gs.Tensor
    # Computed and accumulated in FP32, if the Lockstep keeps that; and as the simulator has it.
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
    # The simulator's own kernel, if it has a narrower accumulator than FP32.
    narrow_kernel: Kernel | None
    # The tensors that no later step reads.
    finished: list[str]

    def rerun(self, changed: Mapping[str, Any], kernel: Kernel | None = None) -> list[Any] | None:
        """Return the unrounded results with these inputs changed, or None if the node fails."""
        if not changed or self.kernel is None:
            return [output.exact for output in self.outputs]
        inputs = [as_input(changed.get(name, given), given) for name, given in self.inputs.items()]
        try:
            return list(map(_in_fp32, (kernel or self.kernel)(inputs)))
        except GraphError:
            return None


class Lockstep:
    """Yields each step of the candidate, with the reference's values for its outputs.

    Without `keeps_exact`, each node runs once and its result is rounded in place, which is quicker.
    """

    def __init__(
        self, reference: gs.Graph, candidate: gs.Graph, simulator: Simulator, keeps_exact: bool
    ) -> None:
        self.simulator, self._keeps_exact = simulator, keeps_exact
        self.candidate, self.pairing = candidate, Pairing(reference, candidate)
        self._nodes = {node.name: node for node in walk.all_nodes(candidate)}
        self.tensors = {tensor.name: tensor for tensor in walk.all_tensors(candidate)}
        self.places = _places(candidate)
        order = sorted(self.pairing.tensors, key=lambda n: (*self.places[n].position, math.inf))
        claims = {name: self.pairing.tensors[name].name for name in order}
        kernels = Kernels(reference) if opsets(reference) == opsets(candidate) else None
        self._reference = _ReferenceRun(reference, claims, kernels)
        wide = widened(candidate)
        for table, weight in wide.narrow_weights.items():
            # Only the rows that are read are widened. NumPy cannot hand a BF16 table to a kernel.
            for gather in list(filter(reads_rows, table.outputs)) if weight.dtype == FP16 else ():
                gather.inputs[0] = ir.Constant(table.name, weight)
        self._limited_loops = {loop.name for loop in wide.limited_loops}
        self._fp32_kernels = kernels or Kernels(candidate)
        self._kernels = simulator.kernels(candidate, self._fp32_kernels)
        self._stepper = Stepper(wide.graph, keeps_weights=False, kernels=self._kernels)

    @property
    def running(self) -> gs.Node | None:
        """After an error, the candidate's node that could not run."""
        return self._stepper.running and self._nodes[self._stepper.running.name]

    def run(self, feed: Mapping[str, Any]) -> Iterator[Step]:
        @cache
        def simulator_error() -> str:
            return refusal_of(lambda: self.simulator.load(self.candidate).run(dict(feed))) or ""

        self._reference.start(feed)
        self._stepper.live.clear()
        for step, iterations in self._stepper.events(feed):
            if step.node is None and iterations and iterations[-1] >= _LONG_LOOP:
                loop = self._stepper.running = self.places[step.outputs[0].name].owners[-1]
                message = endless_loop_message(loop)
                is_limited = loop.name in self._limited_loops
                if is_limited and (iterations[-1] > MAX_ITERATIONS or message in simulator_error()):
                    raise GraphError(message)
            yield self._step(step, iterations)

    def show(self, feed: Mapping[str, Any], *watchers: Callable[[Step], None]) -> None:
        """Pass each step to the watchers, and free its tensors before the next step runs."""
        for step in self.run(feed):
            for watcher in watchers:
                watcher(step)
            del step

    def _step(self, step: Instruction, iterations: IterationPath) -> Step:
        live, outputs = self._stepper.live, []
        inputs = {tensor.name: live[tensor] for tensor in step.fed} if step.kernel else {}
        kernel, narrow_kernel = step.kernel, None
        results = exact_results = [_in_fp32(live[output]) for output in step.outputs]
        if self._keeps_exact and step.node and step.node.name in self._kernels.partial_sums:
            narrow_kernel = kernel
            kernel = self._fp32_kernels.kernel_for(step.node, [*inputs.values()])
            exact_results = kernel([*inputs.values()])
        for output, result, exact in zip(step.outputs, results, exact_results, strict=True):
            tensor, theirs = self.tensors[output.name], self.pairing.tensors.get(output.name)
            live[output] = rounded(result, tensor, overwrites=not self._keeps_exact)
            value = self._reference.claim(theirs.name, iterations, output.name) if theirs else None
            # An upgrade of the opset wraps a Softmax, for one, in a Flatten and a Reshape.
            is_renamed = theirs and theirs.name != output.name and is_numeric(exact)
            if is_renamed and value is not None and value.size == exact.size:
                value = value if value.ndim == exact.ndim else value.reshape(exact.shape)
            outputs.append(StepOutput(tensor, exact, live[output], value))
        node, finished = step.node and self._nodes[step.node.name], [t.name for t in step.last_use]
        return Step(node, iterations, outputs, inputs, kernel, narrow_kernel, finished)


def as_input(values: Any, like: Any) -> Any:
    """Convert `values` to the type of `like`, if both are numeric arrays."""
    return dtypes.convert(values, like.dtype) if is_numeric(values) and is_numeric(like) else values


def _in_fp32(values: Any) -> Any:
    is_narrow = isinstance(values, np.ndarray) and values.dtype in LOW_PRECISION
    return convert_quickly(values, FP32) if is_narrow else values


class _ReferenceRun:
    """Runs the reference just as far as the candidate needs, even if they take other branches."""

    def __init__(self, graph: gs.Graph, claims: Mapping[str, str], kernels: Kernels | None) -> None:
        """`claims` has the counterpart of each of the candidate's tensors, in running order."""
        ordered = _in_order_of(graph, list(claims.values()))
        self._stepper = Stepper(ordered, keeps_weights=False, kernels=kernels)
        self._places = _places(ordered)
        self._last_claim = {name: claimant for claimant, name in claims.items()}

    def start(self, feed: Mapping[str, Any]) -> None:
        self._stepper.live.clear()
        self._events = (event for event in self._stepper.events(feed) if event.step.outputs)
        self._next = next(self._events, None)
        self._held: dict[str, tuple[IterationPath, Any]] = {}

    def claim(self, name: str, iterations: IterationPath, claimant: str) -> Array | None:
        """Return a tensor's value for a tensor of the candidate. The last claimant frees it."""
        depth = len(self._places[name].owners)
        if depth > len(iterations):
            return None
        wanted = self._time(name, iterations)
        while (event := self._next) is not None:
            if self._time(event.step.outputs[0].name, event.iterations) > wanted:
                break
            for tensor in event.step.outputs:
                if tensor.name in self._last_claim:
                    self._held[tensor.name] = event.iterations, self._stepper.live[tensor]
            self._next = next(self._events, None)
        produced_in, value = self._held.get(name, ((), None))
        if self._last_claim[name] == claimant and depth == len(iterations):
            self._held.pop(name, None)
        return value if produced_in == iterations[:depth] and is_numeric(value) else None

    def _time(self, name: str, iterations: IterationPath) -> tuple[float, ...]:
        """Return a key that sorts in running order. A node's outputs follow those of its bodies."""
        *owners, index = self._places[name].position
        return *itertools.chain(*zip(owners, iterations, strict=False)), index, math.inf


def _places(
    graph: gs.Graph, around: tuple[int, ...] = (), owners: tuple[gs.Node, ...] = ()
) -> dict[str, Place]:
    """Return the place of each variable, in the order in which they are made."""
    places = {tensor.name: Place((*around, -1), owners) for tensor in graph.inputs}
    for index, node in enumerate(graph.nodes):
        for body in walk.bodies(node):
            places |= _places(body, (*around, index), (*owners, node))
        places |= {tensor.name: Place((*around, index), owners) for tensor in node.outputs}
    return places


def _in_order_of(reference: gs.Graph, wanted: list[str]) -> gs.Graph:
    """Return a copy that makes these tensors in this order, so that few of them have to wait."""
    ranks = {name: rank for rank, name in reversed(list(enumerate(wanted)))}

    def rank_of(node: gs.Node) -> float:
        inner = [n for body in walk.bodies(node) for n in body.nodes]
        return min([*(ranks.get(t.name, math.inf) for t in node.outputs), *map(rank_of, inner)])

    ordered = edit.clone(reference)
    for scope in walk.all_graphs(ordered):
        scope.nodes = sorted(scope.nodes, key=rank_of)
    walk.sort(ordered)
    return ordered
