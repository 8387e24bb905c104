"""Observe every tensor of a graph over a data set."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from castguard.analysis.stats import Stats
from castguard.analysis.stress.results import StressTest
from castguard.base import dtypes
from castguard.base.pace import paced
from castguard.data.samples import Samples
from castguard.graph import ops, walk
from castguard.graph.flops import Call
from castguard.graph.weights import Weight, weight_of
from castguard.runtime.stepper import Stepper


@dataclass
class Ranges:
    """What was observed, by tensor or node name. A tensor in a branch never taken is absent."""

    tensors: dict[str, Stats] = field(default_factory=dict)
    # Both are totals over all samples.
    flops: Counter[str] = field(default_factory=Counter)
    elements: Counter[str] = field(default_factory=Counter)
    # How often each node ran, in so many feeds.
    runs: Counter[str] = field(default_factory=Counter)
    feeds: int = 0
    # For each reduction: the most inputs that went into one output.
    reduced_length: dict[str, int] = field(default_factory=dict)
    # None until variants of the data have been tried.
    stress_test: StressTest | None = None
    _weights: dict[Weight, Stats] = field(default_factory=dict)

    def __copy__(self) -> "Ranges":
        """One that can be edited apart. The statistics of a weight never change."""
        shared = ("feeds", "stress_test", "_weights")
        return replace(
            self, **{n: table.copy() for n, table in vars(self).items() if n not in shared}
        )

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

    def follow(self, before: gs.Graph, after: gs.Graph) -> None:
        """Keep up with an edit that renamed the outputs of nodes, or added Casts among floats."""
        old = {node.name: node.outputs for node in walk.all_nodes(before)}
        for node in walk.all_nodes(after):
            sources = old.get(node.name, node.inputs[:1] if ops.is_float_cast(node) else [])
            for tensor, source in zip(node.outputs, sources, strict=False):
                if source.name in self.tensors:
                    self.tensors[tensor.name] = self.tensors[source.name]


class RangeObserver:
    """Runs an FP32 graph, and adds what it sees to `ranges`. `only` names the tensors to watch."""

    def __init__(self, graph: gs.Graph, only: Collection[str] | None = None) -> None:
        self.ranges = Ranges()
        self._only, self._is_watching = only, True
        self._scope_of = {
            tensor.name: scope
            for scope in walk.all_graphs(graph)
            for tensor in (*scope.inputs, *(t for node in scope.nodes for t in node.outputs))
        }
        self._stepper = Stepper(graph, self._observe)

    def run(self, feed: Mapping[str, Any], watching: bool = True) -> dict[str, Any]:
        self._is_watching = watching
        self.ranges.feeds += watching
        return self._stepper.run(feed)

    def close(self) -> Ranges:
        """Return the ranges, and let go of the weights."""
        del self._stepper
        return self.ranges

    def _observe(
        self, node: gs.Node | None, outputs: list[gs.Tensor], live: Mapping[gs.Tensor, Any]
    ) -> None:
        if not self._is_watching:
            return
        ranges = self.ranges
        for tensor in outputs:
            values = live[tensor]
            if not isinstance(values, np.ndarray) or values.dtype not in dtypes.NUMBERS:
                continue
            ranges.elements[tensor.name] += values.size
            if self._only is None and node and _repeats_its_input(node, ranges, self._scope_of):
                ranges.derive(tensor, node.inputs[0])
            elif self._only is None or tensor.name in self._only:
                _add(ranges, tensor.name, values)
        if node is not None and outputs:
            ranges.runs[node.name] += 1
            _count_work(ranges, node, live, live[outputs[0]])


def measure(
    graph: gs.Graph, samples: Iterable[Samples], only: Collection[str] | None = None
) -> Ranges:
    meter = RangeObserver(graph, only)
    for each in samples:
        for feed, _ in each.batching.joined(paced(each, len(each), "sample")):
            meter.run(feed)
    return meter.close()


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
    traits = ops.traits_of(node)
    if traits.flops and output.dtype in dtypes.FLOATS:
        inputs = [live[tensor] if tensor.name else None for tensor in node.inputs]
        ranges.flops[node.name] += traits.flops(Call(node.attrs, inputs, output.shape))
    elif traits.sums and output.size:
        source = live[node.inputs[0]]
        length = source.size // output.size
        if node.op == "CumSum":
            length = source.shape[live[node.inputs[1]].item()]
        ranges.reduced_length[node.name] = max(ranges.reduced_length.get(node.name, 0), length)
