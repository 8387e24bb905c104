"""Observe every tensor of a graph over a data set."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from castguard import dtypes
from castguard.analysis.stats import Stats
from castguard.analysis.work import flops
from castguard.graph import ops, walk
from castguard.graph.weights import Weight, weight_of
from castguard.runtime.stepper import Stepper


@dataclass
class Ranges:
    """What was observed, by tensor or node name. A tensor in a branch never taken is absent."""

    tensors: dict[str, Stats] = field(default_factory=dict)
    # Both are totals over all samples.
    flops: Counter[str] = field(default_factory=Counter)
    elements: Counter[str] = field(default_factory=Counter)
    # For each reduction: the most inputs that went into one output.
    reduced_length: dict[str, int] = field(default_factory=dict)
    _weights: dict[Weight, Stats] = field(default_factory=dict)

    def of(self, tensor: gs.Tensor) -> Stats | None:
        if not isinstance(tensor, gs.Constant):
            return self.tensors.get(tensor.name)
        weight = weight_of(tensor)
        if weight not in self._weights and weight.dtype in dtypes.NUMBERS:
            self._weights[weight] = Stats.of(weight.read())
        return self._weights.get(weight)

    def derive(self, tensor: gs.Tensor, source: gs.Tensor, exponent: int = 0) -> None:
        """Record that a new tensor holds the values of `source`, times 2**exponent."""
        if (stats := self.of(source)) is None:
            return
        stats = stats.scaled(exponent) if exponent else stats
        if isinstance(tensor, gs.Constant):
            self._weights[weight_of(tensor)] = stats
        else:
            self.tensors[tensor.name] = stats
            self.elements[tensor.name] = self.elements[source.name]

    @contextmanager
    def following(self, graph: gs.Graph) -> Iterator[None]:
        """Keep up with an edit that renames the outputs of nodes or the inputs of the graph."""
        before = {node.name: [t.name for t in node.outputs] for node in walk.all_nodes(graph)}
        yield
        for node in walk.all_nodes(graph):
            old_names = before.get(node.name) or [
                t.name for t in node.inputs[:1] if ops.is_float_cast(node)
            ]
            for tensor, old_name in zip(node.outputs, old_names, strict=False):
                if old_name in self.tensors:
                    self.tensors.setdefault(tensor.name, self.tensors[old_name])


def measure(
    graph: gs.Graph,
    feeds: Iterable[Mapping[str, Any]],
    only: Collection[str] | None = None,
    on_sample: Callable[[int], None] = lambda index: None,
) -> Ranges:
    """Run an FP32 graph on each feed. `only` limits the statistics to the tensors it names."""
    ranges = Ranges()

    def observe(node: gs.Node | None, made: list[gs.Tensor], live: Mapping[gs.Tensor, Any]) -> None:
        for tensor in made:
            values = live[tensor]
            if not isinstance(values, np.ndarray) or values.dtype not in dtypes.NUMBERS:
                continue
            ranges.elements[tensor.name] += values.size
            if only is None and node and _repeats_its_input(node, ranges, scope_of):
                ranges.derive(tensor, node.inputs[0])
            elif only is None or tensor.name in only:
                _add(ranges, tensor.name, values)
        if node is not None and made:
            _count_work(ranges, node, live, live[made[0]])

    scope_of = {
        tensor.name: scope
        for scope in walk.all_graphs(graph)
        for tensor in (*scope.inputs, *(t for node in scope.nodes for t in node.outputs))
    }
    stepper = Stepper(graph, observe)
    for sample, feed in enumerate(feeds):
        on_sample(sample)
        stepper.run(feed)
    return ranges


def _repeats_its_input(node: gs.Node, ranges: Ranges, scope_of: Mapping[str, gs.Graph]) -> bool:
    """Whether the output's statistics are the input's. In a body, it may see only some samples."""
    if walk.op_of(node) not in ops.REARRANGING:
        return False
    source = node.inputs[0]
    if isinstance(source, gs.Constant):
        return True
    return source.name in ranges.tensors and scope_of[source.name] == scope_of[node.outputs[0].name]


def _add(ranges: Ranges, name: str, values: dtypes.Array) -> None:
    if name not in ranges.tensors:
        ranges.tensors[name] = Stats()
    ranges.tensors[name].add(values)


def _count_work(ranges: Ranges, node: gs.Node, live: Mapping[gs.Tensor, Any], output: Any) -> None:
    op = walk.op_of(node)
    if op in ops.HEAVY:
        shapes = [live[tensor].shape if tensor.name else () for tensor in node.inputs]
        ranges.flops[node.name] += flops(node, shapes, output.shape)
    elif op in ops.SUMMING and output.size:
        source = live[node.inputs[0]]
        length = source.size // output.size
        if op == "CumSum":
            length = source.shape[live[node.inputs[1]].item()]
        ranges.reduced_length[node.name] = max(ranges.reduced_length.get(node.name, 0), length)
