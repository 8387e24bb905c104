"""Recognise state: outputs that the application feeds back, and the nodes that update them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.dtypes import Array
from castguard.graph import ops, walk
from castguard.runtime.batching import Feed

_ADDING, _SCALING = ("Add", "Sub", "Sum"), ("Mul", "Div")
# With more additions in a row, it is the residual stream of a deep model.
_MOST_ADDITIONS = 2
# Words that tell a state's input from its output. The first speak of time, and leave no doubt.
_NEXT = {"next", "new", "updated", "present", "prev", "past"}
_MARKS = _NEXT | {"in", "out", "input", "output", "n", "last", "old", "init", "initial"}


class Update(NamedTuple):
    """The nodes that carry an input to an output of its shape, and add something on the way."""

    source: gs.Tensor
    output: gs.Tensor
    nodes: list[gs.Node]

    @property
    def scalings(self) -> list[gs.Node]:
        return [node for node in self.nodes if node.op in _SCALING]

    @property
    def is_linear(self) -> bool:
        """Whether what is added does not depend on the state."""
        after = set(walk.reachable(self.source.outputs, walk.consumers))
        feeders = (other for node in self.nodes for other in walk.producers(node))
        return after.intersection(feeders).issubset(self.nodes)

    @property
    def is_sum(self) -> bool:
        """Whether the state is a running sum or a counter, which grows without end."""
        return self.is_linear and not any(node.op in (*_SCALING, "Max") for node in self.nodes)

    @property
    def names(self) -> tuple[str, str]:
        return self.output.name, self.source.name


def find_updates(graph: gs.Graph) -> Iterator[Update]:
    """Yield each way from an input to an output that passes no learned layer."""
    for source in (tensor for tensor in graph.inputs if tensor.dtype in dtypes.NUMBERS):
        first = filter(_keeps, source.outputs)
        reached = set(walk.reachable(first, lambda node: filter(_keeps, walk.consumers(node))))
        additions = {source: 0}
        for node in (node for node in graph.nodes if node in reached):
            before = max(additions.get(tensor, 0) for tensor in node.inputs)
            additions |= dict.fromkeys(node.outputs, before + (node.op in (*_ADDING, "Max")))
        for output in graph.outputs:
            if 0 < additions.get(output, 0) <= _MOST_ADDITIONS and _may_match(source, output):
                leading = reached.intersection(walk.reachable(output.inputs, walk.producers))
                yield Update(source, output, [node for node in graph.nodes if node in leading])


def _keeps(node: gs.Node) -> bool:
    is_arithmetic = walk.op_of(node) in (*_ADDING, *_SCALING, "Neg", "Clip")
    return is_arithmetic or ops.is_float_cast(node) or bool(ops.carried_inputs(node))


def _may_match(first: gs.Tensor, second: gs.Tensor) -> bool:
    if first.shape is None or second.shape is None:
        return True
    sizes = zip(first.shape, second.shape, strict=False)
    fixed = ((a, b) for a, b in sizes if isinstance(a, int) and isinstance(b, int))
    return len(first.shape) == len(second.shape) and all(a == b for a, b in fixed)


def find_state(
    graph: gs.Graph, feeds: Sequence[Feed], results: Mapping[str, Any]
) -> dict[str, str]:
    """Return the outputs that are fed back, each with its input, given the first feed's results.

    The second feed may show it. Otherwise the output must be named after its input or be an update
    of it, beside another output and another input.
    """
    first, pairs = feeds[0], dict[str, str]()
    alike = [
        (output, name)
        for output, values in results.items()
        for name, fed in first.items()
        if fed.dtype in dtypes.FLOATS and fed.size and getattr(values, "shape", None) == fed.shape
        if values.dtype == fed.dtype and not np.array_equal(values, fed)
    ]
    if not alike or len(first) < 2:
        return {}
    found = [
        (output, name)
        for output, name in alike
        if _is_close(results[output], feeds[-1][name])
        and not _is_close(results[output], first[name])
    ]
    updates = list(find_updates(graph))
    main = graph.outputs[0].name, graph.inputs[0].name
    found += [pair for pair in alike if is_named_alike(*pair) and may_be_state(graph, *pair)]
    found += [u.names for u in updates if u.names in alike and set(u.names).isdisjoint(main)]
    # An integer counter goes with other state, such as the sum that it divides.
    found += [u.names for u in updates if found and u.is_sum and u.source.dtype in dtypes.INTEGERS]
    for output, name in found:
        if output not in pairs and name not in pairs.values():
            pairs[output] = name
    return pairs if len(pairs) < len(first) else {}


def may_be_state(graph: gs.Graph, output: str, source: str) -> bool:
    """Whether a pair is not the model's signal: its first input, and its first or only output."""
    is_first = output == graph.outputs[0].name and source == graph.inputs[0].name
    is_next = is_named_alike(output, source) and not _NEXT.isdisjoint(_words(f"{output} {source}"))
    return len(graph.inputs) > 1 and (is_next or not (is_first or len(graph.outputs) == 1))


def is_named_alike(output: str, source: str) -> bool:
    """Whether two names differ only by words such as `next`, or as `h0` and `hn` do."""
    first, second = ([w for w in _words(name) if w not in _MARKS] for name in (output, source))
    return first == second and not all(map(str.isdigit, first))


def _words(name: str) -> list[str]:
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", re.sub(r"^([hc])[0n]$", r"\1", name))
    return [word.lower() for word in words]


def _is_close(first: Array, second: Array) -> bool:
    """Whether two arrays are one, as a recording made with other kernels would have it."""
    return first.shape == second.shape and bool(np.abs(first - second).max() < 1e-3 * first.std())
