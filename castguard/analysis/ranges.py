"""Observe every tensor of a graph over a data set, and the limits that its range must keep."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from castguard.analysis.effort import ELEMENT_WORK, NODE_WORK
from castguard.analysis.stats import Stats
from castguard.analysis.stress.results import StressTest
from castguard.base import dtypes
from castguard.base.errors import GraphError
from castguard.base.pace import paced
from castguard.data.samples import Samples
from castguard.graph import ops, walk
from castguard.graph.ops import Call
from castguard.graph.weights import Weight, weight_of
from castguard.runtime.session import Live, Observer, Stepper

_ALLOCATING = ("Range", "Expand", "Tile", "ConstantOfShape")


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
    # For each node: the shapes of its inputs when it first ran. None for what is no array.
    input_shapes: dict[str, list[ops.Shape | None]] = field(default_factory=dict)
    # None until the stress test has run.
    stress_test: StressTest | None = None
    _weights: dict[Weight, Stats] = field(default_factory=dict)

    def __copy__(self) -> "Ranges":
        """Return a copy that can be edited separately. Weights' statistics are shared."""
        shared = ("feeds", "stress_test", "_weights")
        tables = {name: table.copy() for name, table in vars(self).items() if name not in shared}
        return replace(self, **tables)

    @property
    def work(self) -> int:
        """What the runs took in all, in the unit of `effort`."""
        return self.flops.total() + ELEMENT_WORK * self.elements.total()

    def of(self, tensor: gs.Tensor) -> Stats | None:
        if not isinstance(tensor, gs.Constant):
            return self.tensors.get(tensor.name)
        weight = weight_of(tensor)
        if weight not in self._weights and weight.dtype in dtypes.NUMBERS:
            self._weights[weight] = Stats.of(weight.read())
        return self._weights.get(weight)

    def magnitude(self, tensor: gs.Tensor) -> float:
        """Return the largest magnitude seen in an FP32, FP16 or BF16 tensor, or else 0."""
        stats = self.of(tensor) if tensor.dtype in dtypes.PLANNED else None
        return 0.0 if stats is None else stats.magnitude

    def derive(self, tensor: gs.Tensor, source: gs.Tensor, exponent: int = 0) -> None:
        """Record that a new tensor has the values of `source`, times 2**exponent."""
        if (stats := self.of(source)) is None:
            return
        stats = stats.scaled(exponent) if exponent else stats
        if isinstance(tensor, gs.Constant):
            self._weights[weight_of(tensor)] = stats
        else:
            self.tensors[tensor.name] = stats
            self.elements[tensor.name] = self.elements[source.name]

    def derive_for(self, node: gs.Node) -> bool:
        """Record the range of a new node's result if it is a known one rearranged, or say no.

        An upgrade of the opset puts such nodes around a Softmax.
        """
        if walk.op_of(node) in ops.SHAPE_READERS:
            return True
        result = node.outputs[0]
        same = node.inputs[:1] if walk.op_of(node) in ops.REARRANGING else []
        same += (
            n.outputs[0] for n in result.outputs if n.op == "Reshape" and n.inputs[0] is result
        )
        if known := next((each for each in same if each.name in self.tensors), None):
            self.derive(result, known)
        return known is not None

    def follow(self, before: gs.Graph, after: gs.Graph) -> None:
        """Update the ranges after an edit that renamed nodes' outputs or added float Casts."""
        old = {node.name: node.outputs for node in walk.all_nodes(before)}
        for node in walk.all_nodes(after):
            sources = old.get(node.name, node.inputs[:1] if ops.is_float_cast(node) else [])
            for tensor, source in zip(node.outputs, sources, strict=False):
                if source.name in self.tensors:
                    self.tensors[tensor.name] = self.tensors[source.name]


@dataclass
class Reading:
    """What a min/max run showed. `extremes` and `outputs` are by tensor, the rest by node."""

    # The least and greatest finite value.
    extremes: dict[str, tuple[float, float]] = field(default_factory=dict)
    flops: Counter[str] = field(default_factory=Counter)
    # For each sum and product: how many terms went into one result.
    terms: dict[str, float] = field(default_factory=dict)
    outputs: dict[str, Any] = field(default_factory=dict)
    # The tensors that reach +Inf. A mask may well be -Inf.
    infinite: set[str] = field(default_factory=set)
    work: int = 0
    work_by_node: Counter[str] = field(default_factory=Counter)
    # Why the run failed, if it did.
    failure: str = ""

    def magnitude(self, name: str) -> float:
        low, high = self.extremes.get(name, (0, 0))
        return max(-low, high)

    def overflows(self, name: str, top: float) -> bool:
        return name in self.infinite or self.magnitude(name) >= top


class RangeObserver:
    """Runs an FP32 graph and observes its tensors, or those that `only` names.

    `run` adds full statistics to `ranges`. `run_min_max` is cheaper, and returns what it saw.
    """

    def __init__(self, graph: gs.Graph, only: Collection[str] | None = None) -> None:
        self.ranges = Ranges()
        self._graph, self._only, self._stepper = graph, only, Stepper(graph)

    def run(self, feed: Mapping[str, Any], watching: bool = True) -> dict[str, Any]:
        self.ranges.feeds += watching
        return self._stepper.run(feed, self._add_stats if watching else None)

    def run_min_max(
        self, feed: Mapping[str, Any], most_work: float, intervene: Observer | None = None
    ) -> Reading:
        """Take each tensor's extremes. The run fails at an error, or beyond `most_work`."""
        reading = Reading()

        def observe(node: gs.Node | None, outputs: list[gs.Tensor], live: Live) -> None:
            if intervene:
                intervene(node, outputs, live)
            work = sum(_add_extremes(reading, t, live[t], most_work) for t in outputs)
            if node and outputs and _is_array_of(result := live[outputs[0]], dtypes.FLOATS):
                flops, terms = _flops_and_terms(node, live, result)
                if terms:
                    reading.terms[node.name] = terms
                if flops:
                    reading.flops[node.name] += flops
                work += flops or 0
            reading.work_by_node[node.name if node else ""] += work
            reading.work += NODE_WORK + work
            _require_work(reading.work, most_work)

        try:
            reading.outputs = self._stepper.run(feed, observe)
        except GraphError as error:
            reading.failure = str(error)
        return reading

    def close(self) -> Ranges:
        """Return the ranges, and free the weights."""
        del self._stepper
        return self.ranges

    def _add_stats(self, node: gs.Node | None, outputs: list[gs.Tensor], live: Live) -> None:
        ranges = self.ranges
        for tensor in outputs:
            if not _is_array_of(values := live[tensor], dtypes.NUMBERS):
                continue
            ranges.elements[tensor.name] += values.size
            if self._only is None and node and self._repeats_its_input(node):
                ranges.derive(tensor, node.inputs[0])
            elif tensor.name in ranges.tensors:
                ranges.tensors[tensor.name].add(values)
            elif self._only is None or tensor.name in self._only:
                ranges.tensors[tensor.name] = Stats.of(values)
        if node is not None and outputs:
            ranges.runs[node.name] += 1
            if node.name not in ranges.input_shapes:
                operands = (live.get(tensor) for tensor in node.inputs)
                shapes = [x.shape if isinstance(x, np.ndarray) else None for x in operands]
                ranges.input_shapes[node.name] = shapes
            flops, terms = _flops_and_terms(node, live, live[outputs[0]])
            if flops is not None:
                ranges.flops[node.name] += flops
            elif terms is not None:
                longest = ranges.reduced_length.get(node.name, 0)
                ranges.reduced_length[node.name] = max(longest, int(terms))

    def _repeats_its_input(self, node: gs.Node) -> bool:
        """Whether the output's statistics are the input's. A body may see only some samples."""
        if walk.op_of(node) not in ops.REARRANGING:
            return False
        source, scope_of = node.inputs[0], self._scope_of
        return isinstance(source, gs.Constant) or (
            source.name in self.ranges.tensors
            and scope_of[source.name] == scope_of[node.outputs[0].name]
        )

    @cached_property
    def _scope_of(self) -> dict[str, gs.Graph]:
        return {
            tensor.name: scope
            for scope in walk.all_graphs(self._graph)
            for tensor in (*scope.inputs, *(t for node in scope.nodes for t in node.outputs))
        }


def measure(
    graph: gs.Graph, samples: Iterable[Samples], only: Collection[str] | None = None
) -> Ranges:
    observer = RangeObserver(graph, only)
    for each in samples:
        for feed, _ in each.batching.joined(paced(each, len(each), "sample")):
            observer.run(feed)
    return observer.close()


def _flops_and_terms(node: gs.Node, live: Live, result: Any) -> tuple[int | None, float | None]:
    """Return a heavy op's FLOPs, and for it or a sum the terms in one element of the result."""
    traits = ops.traits_of(node)
    if traits.flops and result.dtype in dtypes.FLOATS:
        inputs = [live[tensor] if tensor.name else None for tensor in node.inputs]
        flops = traits.flops(Call(node.attrs, inputs, result.shape))
        return flops, flops / result.size if result.size else None
    if not (traits.sums and result.size):
        return None, None
    source = live[node.inputs[0]]
    if node.op == "CumSum":
        return None, source.shape[live[node.inputs[1]].item()]
    return None, source.size // result.size


def _is_array_of(values: Any, types: frozenset[dtypes.DType]) -> bool:
    return isinstance(values, np.ndarray) and values.dtype in types


def _add_extremes(reading: Reading, tensor: gs.Tensor, values: Any, most_work: float) -> int:
    """Widen a tensor's extremes to cover `values`, and return the work that those stand for."""
    if not _is_array_of(values, dtypes.NUMBERS) or values.dtype.kind == "b" or not values.size:
        return 0
    low, high = float(values.min()), float(values.max())
    if not (math.isfinite(low) and math.isfinite(high)):
        if np.isposinf(values).any():
            reading.infinite.add(tensor.name)
        finite = values[np.isfinite(values)]
        low, high = float(finite.min(initial=math.inf)), float(finite.max(initial=-math.inf))
    if low <= high:
        known = reading.extremes.get(tensor.name, (low, high))
        reading.extremes[tensor.name] = min(low, known[0]), max(high, known[1])
    if values.dtype.kind == "i" and _sizes_a_tensor(tensor):
        # An odd value must not make the next node ask for more memory than there is.
        _require_work(ELEMENT_WORK * float(np.prod(values.clip(1), dtype=np.float64)), most_work)
    return ELEMENT_WORK * int(values.size)


def _sizes_a_tensor(tensor: gs.Tensor) -> bool:
    return any(
        walk.operand(node, index) is tensor
        for node in tensor.outputs
        if node.op in _ALLOCATING
        for index in ops.traits_of(node).shape_inputs
    )


def _require_work(work: float, most_work: float) -> None:
    if work > most_work:
        raise GraphError("it takes far more work than a sample does")


@dataclass(frozen=True)
class Limits:
    """The magnitudes that a tensor may have in the low-precision `dtype`."""

    dtype: dtypes.DType
    headroom: float
    data_max: float | None = None
    init_max: float | None = None

    @property
    def top(self) -> float:
        """The type's largest finite value."""
        return dtypes.limits(self.dtype)[1]

    @property
    def largest(self) -> float:
        """The largest magnitude for an activation, which leaves headroom for other data."""
        return self.top / self.headroom

    @property
    def smallest(self) -> float:
        return dtypes.smallest_normal(self.dtype)
