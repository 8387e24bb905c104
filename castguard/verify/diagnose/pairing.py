"""Find each of a candidate's tensors in the reference, whatever a converter renamed or added."""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.dtypes import Array
from castguard.graph import ops, walk
from castguard.graph.weights import scalar_of, weight_of

QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
# What a converter puts in a value's way to bound or scale it.
BOUNDING = ("Clip", "Min", "Max", "Where")
_GUARDING = (*BOUNDING, "Mul")
_ACTIVATIONS = ("Relu", "Clip")
# Names are believed if this share of those in both graphs belong to the same op.
_AGREEING_NAMES = 0.8
# Of like nodes that are still free, only the first so many are compared, so that time stays linear.
_WINDOW = 64
_SAMPLED_VALUES = 256
_SAME_WEIGHTS = 0.98
_LARGEST_INDEX = 2**31 - 1


def keeps_values(node: gs.Node) -> bool:
    """Whether a node is meant to hand on its first input, apart from rounding or a power of two."""
    op = walk.op_of(node)
    if op in ops.CASTS:
        source, target = node.inputs[0].dtype, node.outputs[0].dtype
        is_between_integers = dtypes.is_integer(target) and not dtypes.is_float(source)
        return dtypes.is_float(target) or is_between_integers
    if op == "Mul":
        return math.frexp(scalar_of(node.inputs[1]) or 0)[0] == 0.5
    return op == "Identity" or node.op in (QUANTIZE, DEQUANTIZE)


class Pairing:
    """Pairs tensors by name where names agree, and else by their place or their weights."""

    def __init__(self, reference: gs.Graph, candidate: gs.Graph) -> None:
        # Both by the candidate's names.
        self.tensors: dict[str, gs.Tensor] = {}
        self.nodes: dict[str, gs.Node] = {}
        self._reference = reference
        # For a converted or scaled tensor: the one that it started as.
        self._roots: dict[gs.Tensor, gs.Tensor] = {}
        for node in filter(keeps_values, (*walk.all_nodes(reference), *walk.all_nodes(candidate))):
            self._roots[node.outputs[0]] = self._root(node.inputs[0])
        self._named_nodes = {node.name: node for node in walk.all_nodes(reference)}
        self._named = {t.name: t for n in self._named_nodes.values() for t in n.outputs if t.name}
        if not self._names_agree(candidate):
            self._named_nodes, self._named = {}, {}
        # The reference's unpaired nodes by key, and the keys of each.
        self._free: dict[Hashable, dict[gs.Node, None]] = defaultdict(dict)
        self._keys_of: dict[gs.Node, list[Hashable]] = {n: [] for n in walk.all_nodes(reference)}
        self._samples: dict[gs.Tensor, Array] = {}
        ends = {tensor.name for tensor in (*candidate.inputs, *candidate.outputs)}
        theirs = (*reference.inputs, *reference.outputs)
        self.tensors |= {tensor.name: tensor for tensor in theirs if tensor.name in ends}
        self._pair_scope(candidate, reference)

    def constant_for(self, node: gs.Node, index: int) -> gs.Constant | None:
        """Return the reference's constant for an input that the candidate makes from one."""
        counterpart = self.nodes.get(node.name)
        theirs = None if counterpart is None else walk.operand(counterpart, index)
        if theirs is None or not isinstance(self._root(node.inputs[index]), gs.Constant):
            return None
        root = self._root(theirs)
        return root if isinstance(root, gs.Constant) and root.dtype in dtypes.FLOATS else None

    def _root(self, tensor: gs.Tensor) -> gs.Tensor:
        return self._roots.get(tensor, tensor)

    def _names_agree(self, candidate: gs.Graph) -> bool:
        """Whether equal names mean equal ops. They do not where numbered names have shifted."""
        known_ops = {node.op for node in self._named_nodes.values()}
        agreements = []
        for node in walk.all_nodes(candidate):
            if node.op not in known_ops or keeps_values(node):
                continue
            if (namesake := self._named_nodes.get(node.name)) is not None:
                agreements.append(namesake.op == node.op)
            # A compute-heavy op takes the name of what is folded into it.
            tensor = self._named.get(node.outputs[0].name)
            if tensor and walk.op_of(node) not in ops.HEAVY:
                producer = walk.producer(self._root(tensor))
                agreements.append(node.op in (tensor.inputs[0].op, producer and producer.op))
        return sum(agreements) >= _AGREEING_NAMES * len(agreements)

    def _pair_scope(self, scope: gs.Graph, reference_scope: gs.Graph) -> None:
        for node in scope.nodes:
            counterpart = self._counterpart_of(node, reference_scope)
            for tensor in node.outputs:
                if (named := self._named.get(tensor.name)) is not None:
                    self.tensors.setdefault(tensor.name, _before_activation(node, named))
            if counterpart is None:
                self._hand_on(node)
                continue
            self._pair_nodes(node, counterpart)
            for name, body in node.attrs.items():
                if isinstance(body, gs.Graph) and name in counterpart.attrs:
                    self._pair_tensors(body.inputs, counterpart.attrs[name].inputs)
                    self._pair_scope(body, counterpart.attrs[name])

    def _pair_tensors(self, ours: Iterable[gs.Tensor], theirs: Iterable[gs.Tensor]) -> None:
        for tensor, counterpart in zip(ours, theirs, strict=False):
            if tensor.name and counterpart.name:
                self.tensors.setdefault(tensor.name, counterpart)

    def _pair_nodes(self, node: gs.Node, counterpart: gs.Node) -> None:
        for key in self._keys_of.pop(counterpart, ()):
            del self._free[key][counterpart]
        first = self._past_folded(node, counterpart.outputs[0], ("BatchNormalization",))
        self._pair_tensors(node.outputs, [first, *counterpart.outputs[1:]])
        result = self.tensors.get(node.outputs[0].name, first)
        if self._root(result) is self._root(counterpart.outputs[0]):
            self.nodes[node.name] = counterpart

    def _hand_on(self, node: gs.Node) -> None:
        """Pair an added node's result like its input, if the node only converts or guards."""
        if keeps_values(node):
            sources = node.inputs[:1]
        elif walk.op_of(node) in _GUARDING:
            operands = node.inputs[1:] if node.op == "Where" else node.inputs
            sources = [t for t in operands if t.name and not isinstance(self._root(t), gs.Constant)]
        else:
            return
        if len(sources) == 1 and (counterpart := self.tensors.get(sources[0].name)) is not None:
            if node.op == QUANTIZE:
                counterpart = self._past_folded(node, counterpart, _ACTIVATIONS)
            self.tensors.setdefault(node.outputs[0].name, counterpart)

    def _past_folded(
        self, node: gs.Node, counterpart: gs.Tensor, foldable: tuple[str, ...]
    ) -> gs.Tensor:
        """Return the output of the counterpart's only consumer, if that is folded into `node`."""
        if len(counterpart.outputs) != 1 or (consumer := counterpart.outputs[0]).op not in foldable:
            return counterpart
        onward = walk.reachable(
            [node], lambda n: walk.consumers(n) if n is node or keeps_values(n) else ()
        )
        return counterpart if any(n.op == consumer.op for n in onward[1:]) else consumer.outputs[0]

    def _counterpart_of(self, node: gs.Node, reference_scope: gs.Graph) -> gs.Node | None:
        named = self._named.get(node.outputs[0].name)
        for counterpart in (self._named_nodes.get(node.name), named and walk.producer(named)):
            if counterpart and _kind(counterpart) == _kind(node):
                return counterpart
        if ops.is_float_cast(node):
            return None
        self._index_reference()
        sources = [self._in_reference(tensor) for tensor in node.inputs]
        exact, *loose, anchor = self._keys(node, reference_scope, sources)
        # A converter's own guard must not be taken for a like node that reads the same tensor.
        may_be_added = (node.op in _GUARDING or keeps_values(node)) and None not in sources
        for key in (exact,) if may_be_added else (exact, *loose, anchor):
            options = list(itertools.islice(self._free.get(key, ()), _WINDOW))
            if len(options) == 1 and key != anchor:
                return options[0]
            scores = [self._likeness(node, option) for option in options]
            if scores and (key != anchor or max(scores) > _SAME_WEIGHTS):
                return options[scores.index(max(scores))]
        return None

    def _in_reference(self, tensor: gs.Tensor) -> gs.Tensor | None:
        """Return the root of a variable's counterpart, or a constant or absent input itself."""
        if not tensor.name or isinstance(self._root(tensor), gs.Constant):
            return self._root(tensor)
        counterpart = self.tensors.get(tensor.name)
        return None if counterpart is None else self._root(counterpart)

    def _index_reference(self) -> None:
        """Index the reference's unpaired nodes, the first time that a name fails to pair one."""
        if self._free:
            return
        for scope, node in walk.scoped_nodes(self._reference):
            if node in self._keys_of:
                keys = self._keys(node, scope, [self._root(tensor) for tensor in node.inputs])
                self._keys_of[node] = [key for key in keys if key is not None]
                for key in self._keys_of[node]:
                    self._free[key][node] = None

    def _keys(
        self, node: gs.Node, scope: gs.Graph, sources: list[gs.Tensor | None]
    ) -> tuple[Hashable, ...]:
        """Return keys for like nodes: all operands, the first or last variable, weight shapes."""
        operands = tuple(_operand_key(source) for source in sources)
        settings = sorted(
            (name, repr(value))
            for name, value in node.attrs.items()
            if isinstance(value, int | list | str) and name not in ("to", "dtype", "saturate")
        )
        variables = [s for s in sources if s is None or (s.name and isinstance(s, gs.Variable))]
        weights = tuple(
            weight_of(s).shape
            for s in sources
            if isinstance(s, gs.Constant) and weight_of(s).size >= _SAMPLED_VALUES
        )
        kind = scope, _kind(node)
        return (
            ("exact", kind, operands, tuple(settings)),
            ("first", kind, len(variables), *variables[:1]),
            ("last", kind, len(variables), *variables[-1:]),
            ("anchor", kind, weights) if weights else None,
        )

    def _likeness(self, node: gs.Node, other: gs.Node) -> float:
        """Return how alike two nodes' constants are, up to 1, even if scaled or quantized."""
        scores = []
        for ours, theirs in zip(*(map(self._root, n.inputs) for n in (node, other)), strict=False):
            if isinstance(ours, gs.Constant) and isinstance(theirs, gs.Constant):
                scores.append(_similarity(self._sample(ours), self._sample(theirs)))
        return sum(scores) / len(scores) if scores else 0.0

    def _sample(self, constant: gs.Constant) -> Array:
        if constant not in self._samples:
            values = weight_of(constant).read().reshape(-1)
            picked = values[:: max(values.size // _SAMPLED_VALUES, 1)]
            numbers = picked.astype(float) if values.dtype.kind != "O" else np.zeros(0)
            self._samples[constant] = np.nan_to_num(numbers).clip(-1e4, 1e4)
        return self._samples[constant]


def _kind(node: gs.Node) -> str:
    if walk.op_of(node) in ops.CASTS:
        ends = node.inputs[0].dtype, node.outputs[0].dtype
        return f"Cast {[(dtypes.is_float(each), dtypes.is_integer(each)) for each in ends]}"
    return walk.op_of(node)


def _operand_key(source: gs.Tensor | None) -> Hashable:
    if not isinstance(source, gs.Constant):
        return source if source is None or source.name else ""
    weight = weight_of(source)
    if weight.dtype in (dtypes.INT32, dtypes.INT64) and not weight.is_large:
        return weight.shape, tuple(weight.read().clip(-_LARGEST_INDEX, _LARGEST_INDEX).flat)
    return weight.shape


def _similarity(ours: Array, theirs: Array) -> float:
    if ours.shape != theirs.shape:
        return 0.0
    lengths = float(np.linalg.norm(ours)), float(np.linalg.norm(theirs))
    if not min(lengths):
        return float(not max(lengths))
    cosine = float(ours @ theirs) / lengths[0] / lengths[1]
    # Among constants that point the same way, as all positive scalars do, the size decides.
    return cosine - 0.01 * (1 - min(lengths) / max(lengths))


def _before_activation(node: gs.Node, named: gs.Tensor) -> gs.Tensor:
    """Return the input of a Relu or Clip that a quantizer left to the Q, or else `named`."""
    producer = named.inputs[0]
    is_folded = producer.op in _ACTIVATIONS and any(n.op == QUANTIZE for n in walk.consumers(node))
    return producer.inputs[0] if is_folded and node.op in (*ops.PRODUCTS, "Add") else named
