"""Keep in FP32 what keeps a Div, Log or Sqrt finite on an all-zero row."""

import math
from collections.abc import Iterator

import onnx_graphsurgeon as gs

from castguard.analysis.ranges import Limits, Ranges
from castguard.base import dtypes
from castguard.base.schemes import Reason
from castguard.base.text import range_text
from castguard.graph import ops, walk
from castguard.graph.weights import scalar_of
from castguard.planning.planner import Promotion

_ADDING_AN_EPSILON = ("Add", "Sum", "Max", "Min", "Clip", "Where")
_SINGULAR = ("Div", "Reciprocal", "Log", "Sqrt", "Pow")
_SQUARING = ("Pow", "Abs", "Sqrt")
_ON_THE_WAY = ops.SELECTING | ops.SUMMING | {"Sub", "Add", "Mul", "Neg", "Max", "Clip"}
# An epsilon is at most this many nodes from what it guards.
_REACH = 5


def protect_singularities(
    nodes: list[gs.Node], ranges: Ranges, limits: Limits
) -> Iterator[Promotion]:
    tiny: dict[gs.Tensor, float] = {}

    def note(tensor: gs.Tensor, magnitude: float) -> None:
        if 0 < magnitude < limits.smallest:
            tiny[tensor] = magnitude

    for node in nodes:
        op = walk.op_of(node)
        for constant in (t for t in node.inputs if isinstance(t, gs.Constant)):
            note(constant, ranges.magnitude(constant))
        fixed = all(t in tiny or isinstance(t, gs.Constant) for t in node.inputs)
        if (op in ops.SELECTING and node.inputs[0] in tiny) or (op in ("Mul", "Pow") and fixed):
            note(node.outputs[0], ranges.magnitude(node.outputs[0]))
        elif op == "ConstantOfShape":
            note(node.outputs[0], scalar_of(node.attrs.get("value")) or 0)
        elif op in _ADDING_AN_EPSILON and (evidence := _epsilon_in(node, tiny, limits)):
            if guarded := _guarded_path(node, _REACH):
                # What the epsilon is compared with is as small, and must not vanish either.
                feeders = walk.reachable([node], lambda n: filter(_can_be_tiny, walk.producers(n)))
                yield from (Promotion(n, Reason.EPSILON, evidence) for n in (*feeders, *guarded))
        elif op in ("Softmax", "Sigmoid", "Exp"):
            yield from _exponential(node, ranges, limits)


def _epsilon_in(node: gs.Node, tiny: dict[gs.Tensor, float], limits: Limits) -> str | None:
    for tensor in node.inputs:
        if tensor in tiny:
            return f"{node.name!r} uses {tiny[tensor]:.3g}, below {limits.smallest:.3g}"
        top = scalar_of(tensor) if node.op in ("Clip", "Min") else None
        if top is not None and 0 < 1 - top < 8 * dtypes.epsilon(limits.dtype):
            return f"{node.name!r} stops {1 - top:.3g} short of 1, which rounding would lose"
    return None


def _exponential(node: gs.Node, ranges: Ranges, limits: Limits) -> Iterator[Promotion]:
    """Keep in FP32 an exponential that overflows or vanishes with the headroom on its input."""
    if (stats := ranges.of(node.inputs[0])) is None or not stats.count:
        return
    path = _guarded_path(node, _REACH)
    can_overflow = node.op == "Exp" and stats.maximum * limits.headroom > math.log(limits.largest)
    lowest = (stats.minimum - max(stats.maximum, 0)) * limits.headroom
    can_vanish = lowest < math.log(limits.smallest)
    # A Softmax is worth protecting only for a Log that reads it, as in log(softmax(x)).
    is_near = node.op == "Exp" or len(path) <= 3
    if can_overflow or (can_vanish and is_near and any(walk.op_of(n) == "Log" for n in path)):
        evidence = f"{node.name!r} meets {range_text(stats.minimum, stats.maximum)}"
        yield from (Promotion(n, Reason.EXPONENTIAL, evidence) for n in (node, *path))


def _can_be_tiny(node: gs.Node) -> bool:
    """Whether a node computes part of a norm or a probability, or 1 minus one of those."""
    op = walk.op_of(node)
    is_square = op == "Mul" and node.inputs[0] is node.inputs[1]
    is_complement = op == "Sub" and scalar_of(node.inputs[0]) == 1
    return is_square or is_complement or op in ("Sigmoid", "Tanh", *_SQUARING) or op in ops.SUMMING


def _guarded_path(node: gs.Node, reach: int) -> list[gs.Node]:
    """Return the nodes from here to a division, root or logarithm of the result."""
    if not reach:
        return []
    path = []
    for consumer in walk.consumers(node):
        op = walk.op_of(consumer)
        divides_a_constant = op == "Div" and isinstance(consumer.inputs[0], gs.Constant)
        inverts = op == "Reciprocal" or divides_a_constant
        if inverts or (op == "Pow" and (scalar_of(consumer.inputs[1]) or 0) < 0):
            # The reciprocal of an epsilon overflows until it has multiplied its zero.
            path += [consumer, *_until_multiplied(consumer)]
        elif op == "Log":
            path.append(consumer)
        elif op == "Div":
            logs = [n for n in walk.consumers(consumer) if walk.op_of(n) == "Log"]
            path += [consumer, *logs] if logs or consumer.inputs[1] in node.outputs else []
        elif op in _SINGULAR or op in _ON_THE_WAY:
            rest = _guarded_path(consumer, reach - 1)
            path += [consumer, *rest] if rest or op in _SINGULAR else []
    return path


def _until_multiplied(node: gs.Node) -> list[gs.Node]:
    path = []
    for consumer in walk.consumers(node):
        op = walk.op_of(consumer)
        is_scaling = op == "Mul" and any(isinstance(t, gs.Constant) for t in consumer.inputs)
        if op in ops.SELECTING or op in ("Sqrt", "Sub") or is_scaling:
            path += [consumer, *_until_multiplied(consumer)]
        elif op in ("Mul", "Log"):
            path.append(consumer)
    return path
