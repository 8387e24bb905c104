"""The rules that keep a node in FP32 without a trial, and those among them that read ranges."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from castguard.analysis.bounds import Bounds
from castguard.analysis.ranges import Limits, Ranges
from castguard.analysis.stress.results import LENIENT
from castguard.base import dtypes
from castguard.base.dtypes import DType
from castguard.base.schemes import Reason
from castguard.base.text import peak_text, range_text
from castguard.graph import ops, walk
from castguard.graph.schemas import slots_of
from castguard.graph.weights import scalar_of, weight_of
from castguard.planning.planner import Promotion
from castguard.planning.rules.roles import Roles
from castguard.targets.base import Target
from castguard.transforms.fp32_graph import Fp32Graph, activations
from castguard.transforms.masks import Masks
from castguard.transforms.qdq import is_quantizer, tied_groups

_KEEPING_MAGNITUDE = ("Add", "Sub", "Mul", "Neg", "LogSoftmax", "ReduceMax", "ReduceMin")
_ADDING_AN_EPSILON = ("Add", "Sum", "Max", "Min", "Clip", "Where")
_SINGULAR = ("Div", "Reciprocal", "Log", "Sqrt", "Pow")
_KEEPING_TINY = ops.SUMMING | {"Sigmoid", "Tanh", "Pow", "Abs", "Sqrt"}
_ON_THE_WAY = ops.SELECTING | ops.SUMMING | {"Sub", "Add", "Mul", "Neg", "Max", "Clip"}
# An epsilon is at most this many nodes from what it guards.
_REACH = 5


class Rules:
    """Finds the nodes of an FP32 graph that the low-precision type does not suit."""

    def __init__(self, fp32: Fp32Graph, ranges: Ranges, masks: Masks, limits: Limits) -> None:
        self._fp32, self._ranges, self._masks, self._limits = fp32, ranges, masks, limits
        self._nodes, self._bounds = walk.all_nodes(fp32.graph), Bounds(fp32.graph)

    def promotions(self, nodes: list[gs.Node], target: Target) -> Iterator[Promotion]:
        """Yield each reason to keep one of `nodes` in FP32. A node's first is the one to report."""
        graph, islands, dtype = self._fp32.graph, self._fp32.islands, self._limits.dtype
        # A DLA has no FP32, so there the scales of Q/DQ may be rounded.
        yield from _protect_pairs(self._nodes, dtype, may_round=not target.computes_fp32)
        for node in nodes:
            if node.name in islands:
                yield Promotion(node, Reason.ISLAND, f"opened by {islands[node.name]!r}")
            if node.name in self._masks.builders:
                evidence = "its constant is beyond the format's range"
                yield Promotion(node, Reason.BUILDS_MASK, evidence)
            if why := target.unsupported_reason(node, graph.opset):
                yield Promotion(node, Reason.NOT_SUPPORTED, why)
            for tensor in slots_of(node, dtype, graph.opset).tensors(node):
                is_mask = node.name in self._masks.consumers and tensor.name in self._masks.tensors
                if problem := self._range_problem(tensor, is_mask):
                    yield Promotion(node, *problem)
                # A stress input gets a warning where FP32 would take the node off the device.
                if target.computes_fp32 and (why := self._stress_overflow(node, tensor, is_mask)):
                    yield Promotion(node, Reason.TOO_LARGE, why)
        yield from Roles(graph, self._ranges, self._bounds, dtype).protections()
        yield from self._singularities()
        yield from self._dormant_constants()
        yield from self._large_squares()
        # This is free only inside a fused attention. Elsewhere a trial has to show the need.
        if target.builds_engines and not target.is_dla:
            yield from self._empty_rows()

    def _range_problem(self, tensor: gs.Tensor, is_mask: bool) -> tuple[str, str] | None:
        """Return the reason and the evidence if a tensor's calibrated range does not fit."""
        limits, name, is_constant = self._limits, repr(tensor.name), isinstance(tensor, gs.Constant)
        if (stats := self._ranges.of(tensor)) is None:
            if self._bounds.of(tensor).magnitude <= limits.largest:
                return None
            return Reason.RANGE_UNKNOWN, f"no sample reached {name}"
        asked = limits.init_max if is_constant else limits.data_max
        if asked is not None and stats.magnitude > asked:
            reason = Reason.ABOVE_INIT_MAX if is_constant else Reason.ABOVE_DATA_MAX
            return reason, f"{name} reaches {peak_text(stats.magnitude)} (limit {asked:g})"
        # Headroom is for new data, which cannot move a constant or pass a proved bound.
        is_bounded = is_constant or self._bounds.of(tensor).magnitude <= limits.top
        limit = limits.top if is_bounded else limits.largest
        if (magnitude := stats.maximum if is_mask else stats.magnitude) > limit:
            return Reason.TOO_LARGE, f"{name} reaches {peak_text(magnitude)} (limit {limit:.5g})"
        if 0 < (typical := stats.typical) < limits.smallest and not self._is_negligible(tensor):
            return Reason.TOO_SMALL, f"{name} is about {typical:.2g} (limit {limits.smallest:.2g})"
        return None

    def _is_negligible(self, tensor: gs.Tensor) -> bool:
        """Whether a tiny constant, such as a bias, is only added to values of ordinary size."""

        def is_swamped(node: gs.Node) -> bool:
            has_bias = walk.op_of(node) in ops.PRODUCTS | {"LayerNormalization"}
            is_added = node.op in ("Add", "Sub") or (has_bias and tensor not in node.inputs[:2])
            total = self._ranges.of(node.outputs[0])
            return is_added and total is not None and total.typical > 2**-10

        return isinstance(tensor, gs.Constant) and all(map(is_swamped, tensor.outputs))

    def _stress_overflow(self, node: gs.Node, tensor: gs.Tensor, is_mask: bool) -> str | None:
        """Return how a stress input overflows a tensor. Such an input needs no headroom on top."""
        stats, top = self._ranges.tensors.get(tensor.name), self._limits.top
        for each in stats.stress_ranges if stats else ():
            peak = each.high if is_mask else each.magnitude
            if peak > top and not (walk.op_of(node) in ops.HEAVY and each.kind in LENIENT):
                reach = f"reaches {peak_text(peak)} (limit {top:.5g})"
                return f"on {each.label}, {tensor.name!r} {reach}"
        return None

    def _singularities(self) -> Iterator[Promotion]:
        """Keep in FP32 what keeps a Div, Log or Sqrt finite on an all-zero row."""
        ranges, tiny = self._ranges, dict[gs.Tensor, float]()

        def note(tensor: gs.Tensor, magnitude: float) -> None:
            if 0 < magnitude < self._limits.smallest:
                tiny[tensor] = magnitude

        for node in self._nodes:
            op = walk.op_of(node)
            for constant in (t for t in node.inputs if isinstance(t, gs.Constant)):
                note(constant, ranges.magnitude(constant))
            fixed = all(t in tiny or isinstance(t, gs.Constant) for t in node.inputs)
            is_copy = op in ops.SELECTING and node.inputs[0] in tiny
            if is_copy or (op in ("Mul", "Pow") and fixed):
                note(node.outputs[0], ranges.magnitude(node.outputs[0]))
            elif op == "ConstantOfShape":
                note(node.outputs[0], scalar_of(node.attrs.get("value")) or 0)
            elif op in _ADDING_AN_EPSILON and (evidence := self._epsilon_in(node, tiny)):
                if not (guarded := _guarded_path(node, _REACH)):
                    continue
                # What the epsilon is compared with is as small, and must not vanish either.
                feeders = walk.reachable([node], lambda n: filter(_can_be_tiny, walk.producers(n)))
                yield from (Promotion(n, Reason.EPSILON, evidence) for n in (*feeders, *guarded))
            elif op in ("Softmax", "Sigmoid", "Exp"):
                yield from self._exponential(node)

    def _epsilon_in(self, node: gs.Node, tiny: dict[gs.Tensor, float]) -> str | None:
        for tensor in node.inputs:
            if tensor in tiny:
                return f"{node.name!r} uses {tiny[tensor]:.3g}, below {self._limits.smallest:.3g}"
            top = scalar_of(tensor) if node.op in ("Clip", "Min") else None
            if top is not None and 0 < 1 - top < 8 * dtypes.epsilon(self._limits.dtype):
                return f"{node.name!r} stops {1 - top:.3g} short of 1, which rounding would lose"
        return None

    def _exponential(self, node: gs.Node) -> Iterator[Promotion]:
        """Keep in FP32 an exponential that overflows or vanishes with the headroom on its input."""
        if (stats := self._ranges.of(node.inputs[0])) is None or not stats.count:
            return
        limits, path = self._limits, _guarded_path(node, _REACH)
        highest = stats.maximum * limits.headroom
        can_overflow = node.op == "Exp" and highest > math.log(limits.largest)
        lowest = (stats.minimum - max(stats.maximum, 0)) * limits.headroom
        can_vanish = lowest < math.log(limits.smallest)
        # A Softmax is worth protecting only for a Log that reads it, as in log(softmax(x)).
        is_near = node.op == "Exp" or len(path) <= 3
        if can_overflow or (can_vanish and is_near and any(walk.op_of(n) == "Log" for n in path)):
            evidence = f"{node.name!r} meets {range_text(stats.minimum, stats.maximum)}"
            yield from (Promotion(n, Reason.EXPONENTIAL, evidence) for n in (node, *path))

    def _dormant_constants(self) -> Iterator[Promotion]:
        """Keep in FP32 the route of a huge constant, such as a mask's, that no sample let pass."""
        top, magnitude = self._limits.top, self._ranges.magnitude
        source: dict[gs.Tensor, gs.Tensor] = {}
        for node in self._nodes:
            op = walk.op_of(node)
            if node.name in self._masks.consumers or op in ops.HEAVY:
                continue
            carried = [node.inputs[index] for index in ops.carried_inputs(node)]
            if op == "Mul" and not magnitude(node.outputs[0]):
                carried = node.inputs
            if found := [source[t] for t in node.inputs if t in source]:
                evidence = f"unseen data can let {found[0].name!r} through"
                yield Promotion(node, Reason.TOO_LARGE, evidence)
            elif op not in ("Min", "Max") and magnitude(node.outputs[0]) <= top:
                found = [t for t in carried if isinstance(t, gs.Constant) and magnitude(t) > top]
            if found and (carried or op in _KEEPING_MAGNITUDE):
                source.update(dict.fromkeys(node.outputs[:1], found[0]))

    def _empty_rows(self) -> Iterator[Promotion]:
        """Keep in FP32 the way to a Softmax of a mask that can cover a row, beside large scores.

        In FP32 the mask swallows them. A saturated one swallows only half of its last bit.
        """
        limits, masks = self._limits, self._masks
        masked = [node for node in self._nodes if node.name in masks.consumers]
        # In FP32, a Softmax with torch's guard against NaN takes another kernel for that.
        masked = [n for n in masked if all(each.op != "IsNaN" for each in walk.consumers(n))]
        for add in (node for node in masked if node.op == "Add"):
            last_bit = 2 ** int(math.log2(-masks.floor)) * dtypes.epsilon(limits.dtype)
            scores = (self._ranges.magnitude(t) for t in add.inputs if t.name not in masks.tensors)
            stats, peak = self._ranges.of(add.outputs[0]), max(scores, default=0)
            empty = [r.label for r in stats.stress_ranges if r.high < -limits.top] if stats else []
            # Other samples' scores may be twice as large.
            if empty and 2 * peak > last_bit / 2:
                why = f"on {empty[0]}, scores of {peak_text(peak)} may show through"
                way = walk.reachable([add], lambda n: (c for c in walk.consumers(n) if c in masked))
                yield from (Promotion(node, Reason.STRESS_TEST, why) for node in way)

    def _large_squares(self) -> Iterator[Promotion]:
        """Keep in FP32 the squares, and sums of those, that lack the square of the headroom.

        Their overflow is silent where a Div follows. Scaling the inputs cannot expose it after a
        Gather or a normalization.
        """
        limits, squares = self._limits, set[gs.Tensor]()
        for node in self._nodes:
            op, fed = walk.op_of(node), activations(node.inputs)
            is_linear = op in ops.SUMMING | ops.SELECTING or op in ("Add", "Sub", "Sum")
            is_scaling = op in ("Mul", "Div") and fed == node.inputs[:1]
            if _squares(node) or ((is_linear or is_scaling) and fed and squares.issuperset(fed)):
                squares.add(node.outputs[0])
            for tensor in (*node.inputs, *node.outputs) if op not in ops.HEAVY else ():
                stats = self._ranges.of(tensor) if tensor in squares else None
                if stats and (reach := stats.magnitude * limits.headroom**2) > limits.top:
                    evidence = f"the headroom, squared, takes {tensor.name!r} to {peak_text(reach)}"
                    yield Promotion(node, Reason.TOO_LARGE, evidence)


def _squares(node: gs.Node) -> bool:
    if (op := walk.op_of(node)) == "Pow":
        return scalar_of(node.inputs[1]) == 2
    return op == "ReduceSumSquare" or (op == "Mul" and node.inputs[0] is node.inputs[1])


def _can_be_tiny(node: gs.Node) -> bool:
    """Whether a node computes part of a norm or a probability, or 1 minus one of those."""
    op = walk.op_of(node)
    is_complement = op == "Sub" and scalar_of(node.inputs[0]) == 1
    return _squares(node) or is_complement or op in _KEEPING_TINY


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


def _protect_pairs(nodes: Sequence[gs.Node], dtype: DType, may_round: bool) -> Iterator[Promotion]:
    """Keep a group in FP32, with the nodes that feed it, if `dtype` would spoil its scales.

    A rounded scale moves the grid that the author calibrated or trained for. So the scales must be
    exact, unless `may_round`. Where only weights are quantized, they round as any weights do.
    """
    for group in tied_groups(nodes):
        quantizers = list(filter(is_quantizer, group))
        only_weights = all(isinstance(node.inputs[0], gs.Constant) for node in quantizers)
        found = (_scale_fault(node, dtype, may_round, only_weights) for node in quantizers)
        if faults := list(filter(None, found)):
            fault = min(faults, key=lambda fault: fault[0] == Reason.ALREADY_QUANTIZED)
            feeders = [producer for node in quantizers for producer in walk.producers(node)]
            yield from (Promotion(node, *fault) for node in (*group, *feeders))


def _scale_fault(
    node: gs.Node, dtype: DType, may_round: bool, only_weights: bool
) -> tuple[str, str] | None:
    scale, kind = walk.operand(node, 1), dtypes.name_of(dtype)
    if not isinstance(scale, gs.Constant):
        return Reason.ALREADY_QUANTIZED, f"the scale of {node.name!r} is computed"
    exact = weight_of(scale).read().astype(np.float64).reshape(-1)
    shift = np.abs(dtypes.convert(exact, dtype).astype(np.float64) - exact)
    size = np.abs(exact).max() if only_weights else np.abs(exact)
    # TensorRT refuses a scale that has rounded to zero.
    if (lost := exact[shift > np.minimum(dtypes.epsilon(dtype) * size, np.abs(exact) / 2)]).size:
        reason = Reason.SCALE_BEYOND_FP16 if kind == "fp16" else Reason.SCALE_BEYOND_BF16
        return reason, f"{node.name!r} has a scale of {lost[0]:.3g}, which {kind} cannot represent"
    if shift.any() and not (may_round or only_weights):
        return Reason.ALREADY_QUANTIZED, f"{kind} would round the scale of {node.name!r}"
    return None
