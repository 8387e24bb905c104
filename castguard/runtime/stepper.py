"""Run a graph node by node, to see every tensor while holding only the live ones."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from castguard.errors import GraphError
from castguard.graph import walk
from castguard.graph.weights import weight_of
from castguard.runtime.kernels import Kernel, Kernels, fed_tensors
from castguard.runtime.session import Values, as_type, is_random, seeded

Live = dict[gs.Tensor, Any]
# Called after each node that ran, or with None for a graph's inputs: the new tensors, and a
# mapping that holds their values and those of the node's inputs.
Observer = Callable[[gs.Node | None, list[gs.Tensor], Mapping[gs.Tensor, Any]], None]


@dataclass
class _Step:
    node: gs.Node
    fed: list[gs.Tensor]
    outputs: list[gs.Tensor]
    last_use: list[gs.Tensor]
    kernel: Kernel | None = None


class Stepper:
    """If, Loop and Scan are unrolled here, so the observer sees inside their bodies too."""

    def __init__(self, graph: gs.Graph, observe: Observer = lambda node, made, live: None) -> None:
        self._random = any(map(is_random, walk.all_nodes(graph)))
        self._graph = seeded(graph) if self._random else graph
        # The most that activations took at once.
        self.peak_bytes = self._live_bytes = 0
        self._observe = observe
        self._kernels = Kernels(self._graph)
        self._steps = {scope: _schedule(scope) for scope in walk.all_graphs(self._graph)}
        self._live: Live = {c: weight_of(c).read() for c in walk.all_constants(self._graph)}

    def run(self, feed: Mapping[str, Any]) -> Values:
        if self._random:
            # As in a Session, each run starts its generators anew.
            for step in (s for steps in self._steps.values() for s in steps if is_random(s.node)):
                step.kernel = None
        self._live_bytes = 0
        results = self._call(
            self._graph, [as_type(feed[t.name], t.dtype) for t in self._graph.inputs]
        )
        return {
            tensor.name: value for tensor, value in zip(self._graph.outputs, results, strict=True)
        }

    def _call(self, graph: gs.Graph, arguments: list[Any]) -> list[Any]:
        live = self._live
        live.update(zip(graph.inputs, arguments, strict=True))
        self._observe(None, graph.inputs, live)
        for step in self._steps[graph]:
            made = self._execute(step)
            live.update(made)
            self._live_bytes += sum(getattr(value, "nbytes", 0) for value in made.values())
            self.peak_bytes = max(self.peak_bytes, self._live_bytes)
            del made
            self._observe(step.node, step.outputs, live)
            for tensor in step.last_use:
                self._live_bytes -= getattr(live.pop(tensor), "nbytes", 0)
        results = [live[tensor] for tensor in graph.outputs]
        for tensor in (*graph.inputs, *graph.outputs):
            live.pop(tensor, None)
        return results

    def _execute(self, step: _Step) -> Live:
        node = step.node
        if control := _CONTROL.get(walk.op_of(node)):
            results = control(self, node, [self._live.get(tensor) for tensor in node.inputs])
            return {t: value for t, value in zip(node.outputs, results, strict=False) if t.name}
        values = [self._live[tensor] for tensor in step.fed]
        try:
            step.kernel = step.kernel or self._kernels.kernel_for(node, values)
            return dict(zip(step.outputs, step.kernel(values), strict=True))
        except GraphError as error:
            raise type(error)(f"node {node.name!r} cannot run: {error}") from error

    def _branch(self, node: gs.Node, inputs: list[Any]) -> list[Any]:
        return self._call(node.attrs["then_branch" if inputs[0].item() else "else_branch"], [])

    def _loop(self, node: gs.Node, inputs: list[Any]) -> list[Any]:
        body = node.attrs["body"]
        limit, condition, *state = inputs
        going = np.array(True) if condition is None else condition
        collected = body.outputs[1 + len(state) :]
        rows: list[list[Any]] = []
        while going.item() and (limit is None or len(rows) < limit.item()):
            counter = np.full((1,) * len(body.inputs[0].shape or ()), len(rows), np.int64)
            going, *results = self._call(body, [counter, going, *state])
            state = results[: len(state)]
            rows.append(results[len(state) :])
        return [*state, *(_stack([row[i] for row in rows], t) for i, t in enumerate(collected))]

    def _scan(self, node: gs.Node, inputs: list[Any]) -> list[Any]:
        def setting(name: str, index: int) -> int:
            values = node.attrs.get(name)
            return values[index] if isinstance(values, list) else 0

        body, carried = node.attrs["body"], len(inputs) - node.attrs["num_scan_inputs"]
        state = inputs[:carried]
        sequences = [
            np.moveaxis(values, setting("scan_input_axes", i), 0)[
                :: -1 if setting("scan_input_directions", i) else 1
            ]
            for i, values in enumerate(inputs[carried:])
        ]
        rows = []
        for elements in zip(*sequences, strict=True):
            results = self._call(body, [*state, *map(np.array, elements)])
            state = results[:carried]
            rows.append(results[carried:])
        stacked = []
        for i, tensor in enumerate(body.outputs[carried:]):
            order = -1 if setting("scan_output_directions", i) else 1
            values = _stack([row[i] for row in rows[::order]], tensor)
            stacked.append(np.moveaxis(values, 0, setting("scan_output_axes", i)).copy())
        return [*state, *stacked]


# Not bound methods on the instance: that cycle would keep the weights alive after a run.
_CONTROL = {"If": Stepper._branch, "Loop": Stepper._loop, "Scan": Stepper._scan}


def _stack(rows: list[Any], tensor: gs.Tensor) -> Any:
    if rows:
        return np.stack(rows)
    return np.zeros(
        (0, *(d if isinstance(d, int) else 0 for d in tensor.shape or ())), tensor.dtype
    )


def _schedule(graph: gs.Graph) -> list[_Step]:
    steps = [_Step(n, fed_tensors(n), [t for t in n.outputs if t.name], []) for n in graph.nodes]
    unreleased = {tensor for step in steps for tensor in step.outputs} - set(graph.outputs)
    for step in reversed(steps):
        step.last_use = [t for t in (*step.fed, *step.outputs) if t in unreleased]
        unreleased.difference_update(step.last_use)
    return steps
