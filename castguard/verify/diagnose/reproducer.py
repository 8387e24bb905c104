"""Cut out the smallest part of a candidate that still shows a fault."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.dtypes import Array
from castguard.base.errors import GraphError
from castguard.graph import edit, walk
from castguard.graph.canonicalize import canonicalize
from castguard.runtime.batching import Feed
from castguard.verify.diagnose.diagnosis import Diagnosis
from castguard.verify.diagnose.events import Event, State, can_stand_in
from castguard.verify.diagnose.lockstep import as_input
from castguard.verify.error import error_between, is_numeric

# How many nodes back from the fault it is tried, before all that leads up to the fault is.
_MOST_STEPS_BACK = 6


class Cut(NamedTuple):
    graph: gs.Graph
    inputs: dict[str, Array]
    expected: dict[str, Array]


def smallest_failing(event: Event, feed: Feed, diagnosis: Diagnosis) -> Cut | None:
    """Return the smallest cut that shows the fault. It has the reference's values for inputs."""
    graph, tensors = diagnosis.lockstep.candidate, diagnosis.lockstep.tensors
    start, end = tensors[event.fault.tensor], tensors[event.shown_in or event.fault.tensor]
    if end in graph.inputs and (consumers := [n for n in graph.nodes if end in n.inputs]):
        # An input that its type spoils has no node of its own, so its first consumer stands in.
        end = consumers[0].outputs[0]
    parts = list(_growing_parts(start, end))
    wanted = {end.name, start.name, *(t.name for nodes, _ in parts for t in _frontier(nodes))}
    states: dict[str, State] = {}
    for step in diagnosis.follow(feed):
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
