"""Run a graph on the CPU: whole with a `Session`, or node by node with a `Stepper`.

A session's weights are fed like inputs, so that it does not copy them. A stepper shows every
tensor, while keeping only the live ones in memory.
"""

import zlib
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base.errors import GraphError
from castguard.base.pace import advance
from castguard.base.text import one_line
from castguard.graph import edit, ir, walk
from castguard.graph.protobuf import export_weights_as_inputs
from castguard.graph.walk import BRANCHES, LoopView
from castguard.graph.weights import read_all, weight_of
from castguard.runtime import kernels
from castguard.runtime.kernels import Kernel, Kernels, Values, as_type, fed_tensors, is_random

# The command's progress display shows these.
_REPORTED_ITERATIONS = 1000

# Called after each node that ran, or with None for a graph's inputs: the new tensors, and a
# mapping with their values and those of the node's inputs. It may replace the new values.
Observer = Callable[[gs.Node | None, list[gs.Tensor], "Live"], None]
# For each If, Loop or Scan around a node, outermost first: the iteration or branch index.
IterationPath: TypeAlias = tuple[int, ...]


def has_stand_ins(graph: gs.Graph) -> bool:
    return any(ir.notes_of(node).stand_in for node in walk.all_nodes(graph))


class Session:
    """Runs a graph that has no low-precision arithmetic. If it `repeats`, so does its noise."""

    def __init__(self, graph: gs.Graph, repeats: bool = True) -> None:
        self._stepper, self._repeats = None, repeats
        if has_stand_ins(graph):
            # No session takes such a graph whole.
            self._stepper = Stepper(graph, repeats=repeats)
            return
        self._random = any(map(is_random, walk.all_nodes(graph)))
        self._model, set_aside = export_weights_as_inputs(_seeded(graph) if self._random else graph)
        self._session = kernels.open_session(self._model)
        values = read_all(map(weight_of, set_aside.values()))
        self._weights = {n: kernels.feedable(values[weight_of(c)]) for n, c in set_aside.items()}
        self._input_types = {tensor.name: tensor.dtype for tensor in graph.inputs}
        self._output_names = [tensor.name for tensor in graph.outputs]

    def run(self, feed: Mapping[str, Any]) -> Values:
        if self._stepper is not None:
            return self._stepper.run(feed)
        inputs = {name: as_type(feed[name], dtype) for name, dtype in self._input_types.items()}
        # A generator's state lives in its session; a new one makes runs independent of order.
        restarts = self._random and self._repeats
        session = kernels.open_session(self._model) if restarts else self._session
        try:
            outputs = session.run(self._output_names, self._weights | inputs)
        except Exception as error:
            raise GraphError(f"ONNX Runtime failed: {kernels.runtime_message(error)}") from error
        return dict(zip(self._output_names, outputs, strict=True))


class Live(dict[gs.Tensor, Any]):
    """The values in use. A constant is read when it is first asked for."""

    def __missing__(self, tensor: gs.Tensor) -> Any:
        if not isinstance(tensor, gs.Constant):
            raise KeyError(tensor.name)
        return self.setdefault(tensor, weight_of(tensor).read())


@dataclass
class Instruction:
    """One step: a node, or None for a graph's inputs. If, Loop and Scan have no kernel."""

    node: gs.Node | None
    fed: list[gs.Tensor]
    outputs: list[gs.Tensor]
    last_use: list[gs.Tensor]
    kernel: Kernel | None = None


class StepEvent(NamedTuple):
    step: Instruction
    iterations: IterationPath


_StepEvents: TypeAlias = Generator[StepEvent, None, list[Any]]


class Stepper:
    """Runs a graph node by node. It unrolls If, Loop and Scan, so their bodies are observed too.

    Without `keeps_weights`, each weight is in memory only while its node runs. Graphs with the
    same opsets may share `kernels`.
    """

    def __init__(
        self,
        graph: gs.Graph,
        observe: Observer = lambda node, outputs, live: None,
        keeps_weights: bool = True,
        kernels: Kernels | None = None,
        repeats: bool = True,
    ) -> None:
        self._random, self._repeats = any(map(is_random, walk.all_nodes(graph))), repeats
        self._graph = _seeded(graph) if self._random else graph
        # The most that activations took at once.
        self.peak_bytes = self._live_bytes = 0
        # The last node that was begun: after an error, the one that could not run.
        self.running: gs.Node | None = None
        self._observe, self._keeps_weights = observe, keeps_weights
        self._kernels = kernels or Kernels(self._graph)
        self._steps = {scope: _schedule(scope) for scope in walk.all_graphs(self._graph)}
        held = walk.all_constants(self._graph) if keeps_weights else []
        self.live = Live({constant: weight_of(constant).read() for constant in held})

    def run(self, feed: Mapping[str, Any], observe: Observer | None = None) -> Values:
        """Return the graph's outputs. `observe` takes the place of the stepper's own observer."""
        events, observe = self.events(feed), observe or self._observe
        try:
            while True:
                step = next(events).step
                observe(step.node, step.outputs, self.live)
        except StopIteration as end:
            return {t.name: v for t, v in zip(self._graph.outputs, end.value, strict=True)}
        except GraphError:
            # The next run should not start with this one's activations in memory.
            for tensor in [each for each in self.live if isinstance(each, gs.Variable)]:
                del self.live[tensor]
            raise

    def events(self, feed: Mapping[str, Any]) -> _StepEvents:
        """Yield after each step. The caller may read `live`, and replace the step's outputs."""
        if self._random and self._repeats:
            # As in a Session, each run starts its generators anew.
            for step in (step for steps in self._steps.values() for step in steps):
                if step.node and is_random(step.node):
                    step.kernel = None
        self._live_bytes = 0
        arguments = [as_type(feed[tensor.name], tensor.dtype) for tensor in self._graph.inputs]
        return self._call(self._graph, arguments, ())

    def _call(self, graph: gs.Graph, arguments: list[Any], path: IterationPath) -> _StepEvents:
        live = self.live
        live.update(zip(graph.inputs, arguments, strict=True))
        for step in self._steps[graph]:
            if (node := step.node) is not None:
                self.running = node
                if control := _CONTROL.get(walk.op_of(node)):
                    given = [live[tensor] if tensor.name else None for tensor in node.inputs]
                    try:
                        self._store(node.outputs, (yield from control(self, node, given, path)))
                    except (ValueError, LookupError) as error:
                        cause = f"node {node.name!r} cannot run: {one_line(error)}"
                        raise GraphError(cause) from error
                    del given
                else:
                    self._store(step.outputs, self._execute(node, step))
            yield StepEvent(step, path)
            for tensor in step.last_use:
                self._live_bytes -= getattr(live.pop(tensor), "nbytes", 0)
            if not (self._keeps_weights or path):
                for tensor in step.fed:
                    if isinstance(tensor, gs.Constant):
                        live.pop(tensor, None)
        results = [live[tensor] for tensor in graph.outputs]
        for tensor in (*graph.inputs, *graph.outputs):
            live.pop(tensor, None)
        return results

    def _store(self, tensors: list[gs.Tensor], values: list[Any]) -> None:
        for tensor, value in zip(tensors, values, strict=False):
            if tensor.name:
                self.live[tensor] = value
                self._live_bytes += getattr(value, "nbytes", 0)
        self.peak_bytes = max(self.peak_bytes, self._live_bytes)

    def _execute(self, node: gs.Node, step: Instruction) -> list[Any]:
        values = [self.live[tensor] for tensor in step.fed]
        try:
            step.kernel = step.kernel or self._kernels.kernel_for(node, values)
            return step.kernel(values)
        except GraphError as error:
            # The runtime's own preamble names the first node that used this kernel.
            reason = str(error).split("Status Message: ")[-1]
            raise type(error)(f"node {node.name!r} cannot run: {reason}") from error

    def _branch(self, node: gs.Node, inputs: list[Any], path: IterationPath) -> _StepEvents:
        side = 0 if inputs[0].item() else 1
        return self._call(node.attrs[BRANCHES[side]], [], (*path, side))

    def _loop(self, node: gs.Node, inputs: list[Any], path: IterationPath) -> _StepEvents:
        loop = LoopView(node)
        body, collected = loop.body, loop.collected
        count, condition, *state = inputs
        going = np.array(True) if condition is None else condition
        rows: list[list[Any]] = []
        while going.item() and (count is None or len(rows) < count.item()):
            if rows and not len(rows) % _REPORTED_ITERATIONS:
                end = "" if count is None else f" of at most {count.item():,}"
                advance(f"iteration {len(rows):,}{end} of the Loop {node.name!r}")
            counter = np.full((1,) * len(body.inputs[0].shape or ()), len(rows), np.int64)
            arguments = [counter, going, *state]
            going, *results = yield from self._call(body, arguments, (*path, len(rows)))
            state = results[: len(state)]
            rows.append(results[len(state) :])
        return [*state, *(_stack([row[i] for row in rows], t) for i, t in enumerate(collected))]

    def _scan(self, node: gs.Node, inputs: list[Any], path: IterationPath) -> _StepEvents:
        def setting(name: str, index: int) -> int:
            values = node.attrs.get(name)
            return values[index] if isinstance(values, list) else 0

        loop = LoopView(node)
        body, carried = loop.body, len(loop.state_in)
        state = inputs[:carried]
        sequences = [
            np.moveaxis(values, setting("scan_input_axes", i), 0)[
                :: -1 if setting("scan_input_directions", i) else 1
            ]
            for i, values in enumerate(inputs[carried:])
        ]
        rows = []
        for iteration, elements in enumerate(zip(*sequences, strict=True)):
            arguments = [*state, *map(np.array, elements)]
            results = yield from self._call(body, arguments, (*path, iteration))
            state = results[:carried]
            rows.append(results[carried:])
        stacked = []
        for i, tensor in enumerate(loop.collected):
            order = -1 if setting("scan_output_directions", i) else 1
            values = _stack([row[i] for row in rows[::order]], tensor)
            stacked.append(np.moveaxis(values, 0, setting("scan_output_axes", i)).copy())
        return [*state, *stacked]


# Not bound methods on the instance: that cycle would keep the weights alive after a run.
_CONTROL = {"If": Stepper._branch, "Loop": Stepper._loop, "Scan": Stepper._scan}


def _seeded(graph: gs.Graph) -> gs.Graph:
    """Return a copy whose random ops are seeded by name, so that all copies draw alike."""
    graph = edit.clone(graph)
    for node in filter(is_random, walk.all_nodes(graph)):
        seed = zlib.crc32(node.name.encode()) % 2**23
        node.attrs.setdefault("seed", seed if node.op == "Dropout" else float(seed))
    return graph


def _stack(rows: list[Any], tensor: gs.Tensor) -> Any:
    if rows:
        return np.stack(rows)
    row_shape = [size if isinstance(size, int) else 0 for size in tensor.shape or ()]
    return np.zeros((0, *row_shape), tensor.dtype)


def _schedule(graph: gs.Graph) -> list[Instruction]:
    steps = [
        Instruction(n, fed_tensors(n), [t for t in n.outputs if t.name], []) for n in graph.nodes
    ]
    unreleased = {tensor for step in steps for tensor in step.outputs} - set(graph.outputs)
    for step in reversed(steps):
        step.last_use = [t for t in (*step.fed, *step.outputs) if t in unreleased]
        unreleased.difference_update(step.last_use)
    return [Instruction(None, [], graph.inputs, []), *steps]
