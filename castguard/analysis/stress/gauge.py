"""Run an FP32 graph on odd inputs, taking only each tensor's two ends, within a limit of work."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.dtypes import Array
from castguard.base.errors import GraphError
from castguard.graph import ops, walk
from castguard.graph.flops import Call
from castguard.runtime.batching import Feed
from castguard.runtime.stepper import Live, Stepper

# Work is counted in FLOPs. These are what an element and a node take of a CPU's time beside them.
ELEMENT_WORK = 50
NODE_WORK = 10**6
_ALLOCATING = ("Range", "Expand", "Tile", "ConstantOfShape")

# Called after each node. It may replace the values of the new tensors.
Intervention = Callable[[gs.Node | None, list[gs.Tensor], Live], None]


@dataclass
class Reading:
    """What one run showed. `ends` and `outputs` are by tensor, and the rest by node."""

    ends: dict[str, tuple[float, float]] = field(default_factory=dict)
    flops: Counter[str] = field(default_factory=Counter)
    # For each sum and product: how many terms went into one result.
    terms: dict[str, float] = field(default_factory=dict)
    outputs: dict[str, Any] = field(default_factory=dict)
    work: int = 0
    work_by_node: Counter[str] = field(default_factory=Counter)
    # Why the run is of no use, if it is not.
    failure: str = ""

    def magnitude(self, name: str) -> float:
        low, high = self.ends.get(name, (0, 0))
        return max(-low, high)


class Gauge:
    def __init__(self, graph: gs.Graph, most_work: float) -> None:
        self._stepper, self._most_work = Stepper(graph), most_work
        self._outputs = [tensor.name for tensor in graph.outputs]
        self.spent = 0

    def read(self, feed: Feed, intervene: Intervention | None = None) -> Reading:
        reading, live = Reading(), self._stepper.live
        events = self._stepper.events(feed, lambda *_: self._charge(reading, NODE_WORK))
        try:
            while True:
                step = next(events).step
                if intervene:
                    intervene(step.node, step.outputs, live)
                self._note(reading, step.node, step.outputs, live)
        except StopIteration as end:
            reading.outputs = dict(zip(self._outputs, end.value, strict=True))
        except GraphError as error:
            reading.failure = str(error)
            for tensor in [each for each in live if isinstance(each, gs.Variable)]:
                del live[tensor]
        self.spent += reading.work
        return reading

    def _note(
        self, reading: Reading, node: gs.Node | None, outputs: list[gs.Tensor], live: Live
    ) -> None:
        work = 0
        for tensor in outputs:
            values = live[tensor]
            if not _holds(values, dtypes.NUMBERS) or values.dtype.kind == "b" or not values.size:
                continue
            work += ELEMENT_WORK * values.size
            if ends := _ends(values):
                known = reading.ends.get(tensor.name, ends)
                reading.ends[tensor.name] = min(ends[0], known[0]), max(ends[1], known[1])
            if values.dtype.kind == "i" and ends and _sizes_a_tensor(tensor):
                # An odd value must not make the next node ask for more memory than there is.
                self._require(ELEMENT_WORK * float(np.prod(values.clip(1), dtype=np.float64)))
        if node is not None and outputs and _holds(live[outputs[0]], dtypes.FLOATS):
            work += _count_terms(reading, node, live, live[outputs[0]])
        reading.work_by_node[node.name if node else ""] += work
        self._charge(reading, NODE_WORK + work)

    def _charge(self, reading: Reading, work: int) -> None:
        reading.work += work
        self._require(reading.work)

    def _require(self, work: float) -> None:
        if work > self._most_work:
            raise GraphError("it takes far more work than a sample does")


def _holds(values: Any, types: frozenset[dtypes.DType]) -> bool:
    return isinstance(values, np.ndarray) and values.dtype in types


def _ends(values: Array) -> tuple[float, float] | None:
    low, high = float(values.min()), float(values.max())
    if math.isfinite(low) and math.isfinite(high):
        return low, high
    finite = values[np.isfinite(values)]
    return _ends(finite) if finite.size else None


def _sizes_a_tensor(tensor: gs.Tensor) -> bool:
    return any(
        walk.operand(node, index) is tensor
        for node in tensor.outputs
        if node.op in _ALLOCATING
        for index in ops.traits_of(node).shape_inputs
    )


def _count_terms(
    reading: Reading, node: gs.Node, live: Mapping[gs.Tensor, Any], result: Array
) -> int:
    """Returns the node's FLOPs."""
    traits, flops = ops.traits_of(node), 0
    if traits.flops and result.size:
        inputs = [live[tensor] if tensor.name else None for tensor in node.inputs]
        flops = traits.flops(Call(node.attrs, inputs, result.shape))
        reading.flops[node.name] += flops
        reading.terms[node.name] = flops / result.size
    elif traits.sums and result.size:
        size = live[node.inputs[0]].size
        reading.terms[node.name] = size if node.op == "CumSum" else size / result.size
    return flops
