"""Prove bounds for every possible input, by interval arithmetic. NaN is not covered."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.graph import ops, walk
from castguard.graph.weights import scalar_of, weight_of


class Interval(NamedTuple):
    low: float
    high: float

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)


UNBOUNDED = Interval(-math.inf, math.inf)
_MONOTONIC: dict[str, Callable[[float], float]] = {
    "Relu": lambda x: max(x, 0),
    "Floor": lambda x: float(np.floor(x)),
    "Ceil": lambda x: float(np.ceil(x)),
    "Round": lambda x: float(np.rint(x)),
    "Sqrt": lambda x: math.sqrt(max(x, 0)),
    "Exp": lambda x: math.exp(x) if x < 700 else math.inf,
    "Neg": lambda x: -x,
}
# Whether the first input is the lesser one when the result is true, and strictly so.
_ORDERINGS = {
    "Less": (True, True),
    "LessOrEqual": (True, False),
    "Greater": (False, True),
    "GreaterOrEqual": (False, False),
}
# Their float results are rounded, perhaps outward.
_INEXACT = ("Add", "Sub", "Mul", "Div", "Sqrt", "Exp", "Cast", "CastLike", "Range")


class Bounds:
    """Proved intervals for the tensors of a sorted graph."""

    def __init__(self, graph: gs.Graph) -> None:
        self._known: dict[str, Interval] = {}
        for node in walk.all_nodes(graph):
            if node.domain or not node.outputs or node.outputs[0].dtype not in dtypes.NUMBERS:
                continue
            if (interval := self._derive(node)) is not None:
                for output in node.outputs if node.op == "Split" else node.outputs[:1]:
                    self._known[output.name] = _stored(interval, output, node.op in _INEXACT)
            if node.op == "TopK":
                self._known[node.outputs[1].name] = Interval(0, ops.LONGEST_DIMENSION)

    def of(self, tensor: gs.Tensor) -> Interval:
        """Return a tensor's proved interval, or else the limits of an integer type, or no bound."""
        if isinstance(tensor, gs.Constant) and tensor.name not in self._known:
            self._known[tensor.name] = _of_constant(tensor)
        return self._known.get(tensor.name) or _of_type(tensor.dtype)

    def _derive(self, node: gs.Node) -> Interval | None:
        op = node.op
        if fixed := ops.traits_of(node).bounds:
            return Interval(*fixed)
        if op in ops.SHAPE_READERS:
            return _of_shape(node)
        if op == "ConstantOfShape":
            return _of_constant(node.attrs["value"]) if "value" in node.attrs else Interval(0, 0)
        if op in ("Min", "Max"):
            pick, every = min if op == "Min" else max, [self.of(t) for t in node.inputs]
            return Interval(pick(i.low for i in every), pick(i.high for i in every))
        if (size := _of_one_axis(node)) is not None:
            return size
        if op == "Where" and node.outputs[0].dtype in dtypes.INTEGERS:
            return _hull(*self._when_chosen(node, 1), *self._when_chosen(node, 2))
        if carried := ops.carried_inputs(node):
            return _hull(*(end for index in carried for end in self.of(node.inputs[index])))
        if op == "Clip":
            return self._clipped(node)
        if op == "Range":
            start, limit, step = map(self.of, node.inputs)
            stops_short = node.outputs[0].dtype in dtypes.INTEGERS and step.low > 0
            ends = (max(end - 1, start.low) if stops_short else end for end in limit)
            return _hull(*start, *ends)
        if op in _MONOTONIC:
            return _hull(*map(_MONOTONIC[op], self.of(node.inputs[0])))
        if op == "Abs":
            return Interval(0, self.of(node.inputs[0]).magnitude)
        if op in ops.CASTS or op in ("ReduceMax", "ReduceMin"):
            return self.of(node.inputs[0])
        if op in ("Add", "Sub", "Mul", "Div", "Mod"):
            return _arithmetic(node, self.of(node.inputs[0]), self.of(node.inputs[1]))
        return None

    def _when_chosen(self, where: gs.Node, index: int) -> Interval:
        """Return the bounds of a Where's branch, given its condition: `n if n < 8` is at most 7."""
        branch, test = where.inputs[index], walk.producer(where.inputs[0])
        low, high = self.of(branch)
        if test is None or walk.op_of(test) not in _ORDERINGS:
            return Interval(low, high)
        is_ascending, is_strict = _ORDERINGS[test.op]
        if index == 2:
            is_ascending, is_strict = not is_ascending, not is_strict
        gap = 1 if is_strict else 0
        lesser, greater = test.inputs if is_ascending else reversed(test.inputs)
        if branch is lesser:
            high = max(low, min(high, self.of(greater).high - gap))
        elif branch is greater:
            low = min(high, max(low, self.of(lesser).low + gap))
        return Interval(low, high)

    def _clipped(self, node: gs.Node) -> Interval:
        ends = self.of(node.inputs[0])
        for index, pick in ((1, max), (2, min)):
            if (limit := walk.operand(node, index)) is not None:
                ends = Interval(*map(pick, ends, self.of(limit)))
        return ends


def _hull(*values: float) -> Interval:
    return UNBOUNDED if any(v != v for v in values) else Interval(min(values), max(values))


def _of_type(dtype: dtypes.DType | None) -> Interval:
    if dtype is not None and (dtypes.is_integer(dtype) or dtype.kind == "b"):
        return Interval(*dtypes.limits(dtype))
    return UNBOUNDED


def _of_constant(constant: gs.Constant) -> Interval:
    weight = weight_of(constant)
    return _hull(*weight.extent()) if weight.dtype in dtypes.NUMBERS else _of_type(weight.dtype)


def _of_shape(node: gs.Node) -> Interval | None:
    shape = [None] if node.inputs[0].shape is None else ops.axes_read(node)
    sizes = [size for size in shape if isinstance(size, int) and size >= 0]
    if len(sizes) < len(shape):
        return Interval(0, ops.LONGEST_DIMENSION) if node.op == "Shape" else None
    return _hull(math.prod(sizes)) if node.op == "Size" else _hull(*sizes or [0])


def _of_one_axis(node: gs.Node) -> Interval | None:
    """Return the bounds of the static sizes that a Gather or Slice picks from a Shape."""
    shape = walk.producer_if(node.inputs[0], "Shape") if node.op in ("Gather", "Slice") else None
    if shape is None:
        return None
    sizes = ops.axes_read(shape)
    first, end, _, step = (scalar_of(walk.operand(node, index)) for index in (1, 2, 3, 4))
    if node.op == "Gather" and first is not None and -len(sizes) <= first < len(sizes):
        sizes = [sizes[int(first)]]
    elif first is not None and end is not None and (walk.operand(node, 4) is None or step == 1):
        sizes = sizes[int(first) : int(end)]
    known = [size for size in sizes if isinstance(size, int) and size >= 0]
    return _hull(*known) if known and known == sizes else None


def _arithmetic(node: gs.Node, left: Interval, right: Interval) -> Interval | None:
    is_whole = node.outputs[0].dtype in dtypes.INTEGERS
    if node.op == "Add":
        return _hull(left.low + right.low, left.high + right.high)
    if node.op == "Sub":
        return _hull(left.low - right.high, left.high - right.low)
    if node.op == "Mul":
        return _hull(*(a * b for a in left for b in right))
    if node.op == "Mod":
        most = right.magnitude - is_whole
        sign_from = left if node.attrs.get("fmod") else right
        return Interval(0 if sign_from.low >= 0 else -most, most)
    if is_whole:
        return Interval(0 if min(left.low, right.low) >= 0 else -left.magnitude, left.magnitude)
    return None if right.low <= 0 <= right.high else _hull(*(a / b for a in left for b in right))


def _stored(interval: Interval, tensor: gs.Tensor, is_inexact: bool) -> Interval:
    """Return the interval after rounding to the tensor's type. An integer may wrap to anything."""
    dtype = tensor.dtype
    assert dtype is not None
    low, high = dtypes.limits(dtype)
    if dtype not in dtypes.FLOATS:
        fits = dtype.kind != "b" and low - 1 < interval.low and interval.high < high + 1
        return Interval(int(interval.low), int(interval.high)) if fits else _of_type(dtype)
    if not is_inexact:
        return interval
    ends = dtypes.convert(np.array(interval, np.float64), dtype).astype(np.float64)
    return _hull(*ends.tolist())
