"""Split an output into the parts that it is made of, such as boxes and scores, by the graph."""

from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import onnx_graphsurgeon as gs

from castguard.analysis.masks import masks_in
from castguard.base import dtypes
from castguard.base.dtypes import FP32, INT64, Array
from castguard.graph import edit, ops, walk
from castguard.graph.weights import scalar_of, weight_of
from castguard.runtime.batching import Feed
from castguard.runtime.session import Session

# A `distribution` is a probability that sums to one along some axis.
Kind = Literal["values", "probability", "distribution", "whole"]

# Which of their inputs' elements these copy depends on the values.
_CHOOSING = ("Min", "Max", "MaxPool", "GlobalMaxPool", "TopK", "Where")
_KEEPING_PROBABILITY = ("Mul", "Sqrt", "Clip", "Resize", "ReduceMax", "ReduceMean", *_CHOOSING)
# A logit that is lowered by this much has no share left in a softmax.
_MASKING = -20
# How many nodes back a probability or a mask is looked for.
_REACH = 8
# The number of the part that consists of suppressed logits. The others are those of the sources.
SUPPRESSED = -1
# Each element of a sequence is a part, unless there are more.
_MOST_ELEMENTS = 64


@dataclass(frozen=True)
class Meaning:
    """The tensors that an output is put together from, and the kind of values in each."""

    sources: list[gs.Tensor]
    kinds: list[Kind]
    # Values below this are suppressed logits.
    mask_level: float = -np.inf

    @property
    def head(self) -> gs.Node | None:
        """The node that computes the output, if one does it all."""
        return walk.producer(self.sources[0]) if len(self.sources) == 1 else None

    @property
    def is_probability(self) -> bool:
        return all(kind in ("probability", "distribution") for kind in self.kinds)


def meaning_of(output: gs.Tensor) -> Meaning:
    """Trace an output back through copies and masks, and classify the tensors found there."""
    route = _route_to(output)
    moved = {tensor for node in route for tensor in node.outputs}
    read = [node.inputs[index] for node in route for index in _moved_inputs(node)]
    sources = [tensor for tensor in dict.fromkeys([output, *read]) if tensor not in moved]
    # The past in a cache that grows is no part of its own, which spares a run for each length.
    computed = [t for t in sources if t.inputs or isinstance(t, gs.Constant)]
    is_fixed = output.shape and all(isinstance(size, int) for size in output.shape[1:])
    if len(computed) == 1 and not is_fixed and _kind_of(computed[0]) == "values":
        sources = computed
    levels = [level for node in route for t in node.inputs if (level := _mask_value(t, _REACH))]
    meaning = Meaning(sources, list(map(_kind_of, sources)), max(levels, default=-np.inf) / 2)
    if (head := meaning.head) is not None and walk.op_of(head) == "If":
        index = head.outputs.index(sources[0])
        first, second = (meaning_of(body.outputs[index]) for body in walk.bodies(head))
        return first if first.head and first.kinds == second.kinds else meaning
    return meaning


def _route_to(output: gs.Tensor) -> list[gs.Node]:
    """Return the nodes that only copy or mask values on their way to `output`."""

    def movers(tensors: list[gs.Tensor]) -> list[gs.Node]:
        return [node for tensor in tensors for node in tensor.inputs if _moved_inputs(node)]

    return walk.reachable(
        movers([output]), lambda n: movers([n.inputs[i] for i in _moved_inputs(n)])
    )


def _moved_inputs(node: gs.Node) -> list[int]:
    """Return the indices of the inputs whose elements a node only copies or masks."""
    op = walk.op_of(node)
    if op in ops.CASTS and {node.inputs[0].dtype, node.outputs[0].dtype} <= dtypes.FLOATS:
        return [0]
    if op == "Where":
        kept = [i for i in (1, 2) if not isinstance(node.inputs[i], gs.Constant)]
        return kept if len(kept) == 1 else []
    if op == "Add":
        kept = [i for i in (0, 1) if not _mask_value(node.inputs[i], _REACH)]
        return kept if len(kept) == 1 else []
    return [] if op in _CHOOSING else ops.carried_inputs(node)


def _mask_value(tensor: gs.Tensor, reach: int) -> float:
    """Return the mildest mask value of a tensor of only zeros and mask values, or else 0."""
    if tensor.dtype not in dtypes.FLOATS or not reach:
        return 0
    if isinstance(tensor, gs.Constant):
        low, high = weight_of(tensor).extent()
        if not (low <= _MASKING and high <= 0):
            return 0
        values = weight_of(tensor).read()
        mildest = float(values[values < 0].max())
        return mildest if mildest <= _MASKING else 0
    node = walk.producer(tensor)
    if node is None or not (node.op == "Mul" or ops.carried_inputs(node) or node.op in ops.CASTS):
        return 0
    varying = [t for t in node.inputs if t.dtype in dtypes.FLOATS and isinstance(t, gs.Variable)]
    if node.op != "Mul" and len(varying) == 1:
        return _mask_value(varying[0], reach - 1)
    fixed = [_mask_value(t, 1) for t in node.inputs if isinstance(t, gs.Constant)]
    return min(fixed, default=0)


def _kind_of(source: gs.Tensor) -> Kind:
    node = walk.producer(source)
    if isinstance(source, gs.Constant):
        if source.dtype not in dtypes.FLOATS or not weight_of(source).size:
            return "values"
        values = weight_of(source).read().reshape(-1)
        # A table of learned values shows itself at once.
        is_whole = all((part == np.rint(part)).all() for part in (values[:64], values))
        return "whole" if is_whole and values.size > 1 else "values"
    if node is not None and node.op in ops.CASTS and not dtypes.is_float(node.inputs[0].dtype):
        return "whole"
    if node is not None and walk.op_of(node) == "Softmax":
        return "distribution"
    return "probability" if _is_probability(source, _REACH) else "values"


def _is_probability(tensor: gs.Tensor, reach: int) -> bool:
    if (node := walk.producer(tensor)) is None or not reach:
        return False
    op = walk.op_of(node)
    if op == "Exp":
        return any(source.op == "LogSoftmax" for source in walk.producers(node))
    if op not in _KEEPING_PROBABILITY and not _moved_inputs(node):
        return op in ("Sigmoid", "HardSigmoid", "Softmax")
    read = _moved_inputs(node) or ops.carried_inputs(node) or [0]
    operands = node.inputs if op == "Mul" else [node.inputs[index] for index in read]
    if op in _CHOOSING:
        operands = [t for t in operands if (value := scalar_of(t)) is None or not 0 <= value <= 1]
    return bool(operands) and all(_is_probability(operand, reach - 1) for operand in operands)


def as_array(value: Any) -> Array:
    """Return a value as an array. The elements of a sequence or a map are joined."""
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value)]
    if value is None or isinstance(value, list):
        parts = [as_array(item).reshape(-1) for item in value or ()]
        return np.concatenate(parts) if parts else np.zeros(0)
    return np.asarray(value)


class PartMaps:
    """Tells which source each element of an output comes from.

    The ops on the way are run on tensors that are filled with their source's number, so any layout
    is read. That takes one run of the model for each set of output shapes.
    """

    def __init__(self, graph: gs.Graph, names: Container[str]) -> None:
        self._graph = graph
        self.meanings = {t.name: meaning_of(t) for t in graph.outputs if t.name in names}
        self._sources = {
            name: [tensor.name for tensor in meaning.sources]
            for name, meaning in self.meanings.items()
            if len(meaning.sources) > 1
        }
        self._maps: dict[tuple[str, tuple[int, ...]], Array] = {}

    def split(
        self, name: str, value: Any, values: Array, feed: Callable[[], Feed]
    ) -> Iterator[tuple[int, Kind, Any]]:
        """Yield the number, the kind and the index of each part of `values`, the output's array."""
        kinds, level = self.meanings[name].kinds, self.meanings[name].mask_level
        numbers = self.numbers(name, value, feed)
        suppressed = values < level if level > -np.inf else np.False_
        if not suppressed.any() and (masks := masks_in(values)):
            # The graph shows no mask, but the values do. Whole numbers must be equal all the same.
            is_whole = np.array(kinds) == "whole"
            suppressed = masks[0] & ~is_whole.take(0 if numbers is None else numbers, mode="clip")
        if suppressed.any():
            numbers = np.where(suppressed, SUPPRESSED, np.int8(0) if numbers is None else numbers)
        if numbers is None:
            yield 0, kinds[0], ...
            return
        for key in range(SUPPRESSED, int(numbers.max(initial=0)) + 1):
            if (index := numbers == key).any():
                # The elements of a sequence are parts too, but share one source.
                yield key, "values" if key == SUPPRESSED else kinds[min(key, len(kinds) - 1)], index

    def numbers(self, name: str, value: Any, feed: Callable[[], Feed]) -> Array | None:
        """Return the source of each element of an output's `value`, or None if it has only one."""
        if isinstance(value, list) and 1 < len(value) <= _MOST_ELEMENTS:
            return np.repeat(np.arange(len(value)), [as_array(item).size for item in value])
        if name not in self._sources or not isinstance(value, np.ndarray):
            return None
        if (name, value.shape) not in self._maps:
            found = Session(self._numbering_graph).run(feed()).values()
            for output, numbers in zip(self._sources, found, strict=True):
                self._maps[output, numbers.shape] = numbers.astype(np.int16)
        return self._maps.get((name, value.shape))

    @cached_property
    def _numbering_graph(self) -> gs.Graph:
        graph = edit.clone(self._graph)
        editor, outputs = edit.Editor(graph), {tensor.name: tensor for tensor in graph.outputs}
        graph.outputs = [_numbered(editor, outputs[name], s) for name, s in self._sources.items()]
        editor.finish()
        return graph


def _numbered(editor: edit.Editor, output: gs.Tensor, sources: list[str]) -> gs.Tensor:
    graph, route = editor.graph, set(_route_to(output))
    numbered: dict[gs.Tensor, gs.Tensor] = {}

    def spread(numbers: gs.Tensor, like: gs.Tensor) -> gs.Tensor:
        shape = editor.compute(graph, "Shape", [like], "shape", INT64)
        return editor.compute(graph, "Expand", [numbers, shape], "parts", FP32)

    def numbers_of(tensor: gs.Tensor) -> gs.Tensor:
        if tensor in numbered:
            return numbered[tensor]
        return spread(editor.constant("part", sources.index(tensor.name), FP32), tensor)

    for node in [node for node in graph.nodes if node in route]:
        moved = _moved_inputs(node)
        if not ops.carried_inputs(node) or node.op == "Where":
            numbered[node.outputs[0]] = spread(numbers_of(node.inputs[moved[0]]), node.outputs[0])
            continue
        inputs = [numbers_of(t) if i in moved else t for i, t in enumerate(node.inputs)]
        first, *others = (editor.variable("parts", FP32) for _ in node.outputs)
        editor.connect(graph, node.op, inputs, first, **node.attrs).outputs.extend(others)
        numbered.update(zip(node.outputs, (first, *others), strict=True))
    return numbered[output]
