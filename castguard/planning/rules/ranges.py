"""The rules that keep a node in FP32 without a trial, and those among them that read ranges."""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from castguard.analysis.bounds import Bounds
from castguard.analysis.limits import Limits
from castguard.analysis.ranges import Ranges
from castguard.analysis.stress.results import LENIENT
from castguard.base import dtypes
from castguard.base.dtypes import DType
from castguard.base.reasons import Reason
from castguard.graph import ops, walk
from castguard.graph.schemas import slots_of
from castguard.graph.weights import weight_of
from castguard.planning.planner import Promotion
from castguard.planning.rules.roles import Roles
from castguard.planning.rules.singularities import protect_singularities
from castguard.planning.rules.squares import protect_squares
from castguard.targets.base import Target
from castguard.transforms.fp32_graph import Fp32Graph
from castguard.transforms.masks import Masks
from castguard.transforms.qdq_groups import is_quantizer, tied_groups

_KEEPING_MAGNITUDE = ("Add", "Sub", "Mul", "Neg", "LogSoftmax", "ReduceMax", "ReduceMin")


def apply_rules(
    fp32: Fp32Graph,
    nodes: list[gs.Node],
    ranges: Ranges,
    masks: Masks,
    limits: Limits,
    target: Target,
) -> Iterator[Promotion]:
    """Yield every reason to keep one of `nodes` in FP32. A node's first is the one to report."""
    every = walk.all_nodes(fp32.graph)
    # A DLA has no FP32, so there the scales of Q/DQ may be rounded.
    yield from _protect_pairs(every, limits.dtype, may_round=not target.computes_fp32)
    for node in nodes:
        if node.name in fp32.islands:
            yield Promotion(node, Reason.ISLAND, f"opened by {fp32.islands[node.name]!r}")
        if node.name in masks.builders:
            yield Promotion(node, Reason.BUILDS_MASK, "its constant is beyond the format's range")
        if why := target.unsupported_reason(node, fp32.graph.opset):
            yield Promotion(node, Reason.NOT_SUPPORTED, why)
    bounds = Bounds(fp32.graph)
    for node in nodes:
        is_heavy = walk.op_of(node) in ops.HEAVY
        for tensor in slots_of(node, limits.dtype, fp32.graph.opset).tensors(node):
            is_mask = node.name in masks.consumers and tensor.name in masks.tensors
            if problem := _range_problem(tensor, ranges, bounds, limits, is_mask):
                yield Promotion(node, *problem)
            # A stress input gets a warning where FP32 would take the node off the device.
            overflow = _stress_overflow(tensor, ranges, limits, is_mask, is_heavy)
            if overflow and target.computes_fp32:
                yield Promotion(node, Reason.TOO_LARGE, overflow)
    yield from Roles(fp32.graph, ranges, bounds, limits.dtype).protections()
    yield from protect_singularities(every, ranges, limits)
    yield from _dormant_constants(every, ranges, masks, limits)
    yield from protect_squares(every, ranges, limits)


def _dormant_constants(
    nodes: list[gs.Node], ranges: Ranges, masks: Masks, limits: Limits
) -> Iterator[Promotion]:
    """Keep in FP32 the route of a huge constant that no sample let through, such as a mask's."""
    top = dtypes.limits(limits.dtype)[1]

    def magnitude(tensor: gs.Tensor) -> float:
        stats = ranges.of(tensor) if tensor.dtype in dtypes.PLANNED else None
        return 0.0 if stats is None else stats.magnitude

    source: dict[gs.Tensor, gs.Tensor] = {}
    for node in nodes:
        op = walk.op_of(node)
        if node.name in masks.consumers or op in ops.HEAVY:
            continue
        carried = [node.inputs[index] for index in ops.carried_inputs(node)]
        if op == "Mul" and not magnitude(node.outputs[0]):
            carried = node.inputs
        found = [source[t] for t in node.inputs if t in source]
        if found:
            yield Promotion(
                node, Reason.TOO_LARGE, f"unseen data can let {found[0].name!r} through"
            )
        elif op not in ("Min", "Max") and magnitude(node.outputs[0]) <= top:
            found = [t for t in carried if isinstance(t, gs.Constant) and magnitude(t) > top]
        if found and (carried or op in _KEEPING_MAGNITUDE):
            source.update(dict.fromkeys(node.outputs[:1], found[0]))


def _range_problem(
    tensor: gs.Tensor, ranges: Ranges, bounds: Bounds, limits: Limits, is_mask: bool
) -> tuple[str, str] | None:
    stats, is_constant = ranges.of(tensor), isinstance(tensor, gs.Constant)
    if stats is None:
        if bounds.of(tensor).magnitude <= limits.largest:
            return None
        return Reason.RANGE_UNKNOWN, f"no sample reached {tensor.name!r}"
    asked = limits.init_max if is_constant else limits.data_max
    if asked is not None and stats.magnitude > asked:
        reason = Reason.ABOVE_INIT_MAX if is_constant else Reason.ABOVE_DATA_MAX
        return reason, f"{tensor.name!r} reaches {stats.magnitude:.4g} (limit {asked:g})"
    # Headroom is for unseen data, which cannot move a constant or pass a proved bound.
    top = dtypes.limits(limits.dtype)[1]
    limit = top if is_constant or bounds.of(tensor).magnitude <= top else limits.largest
    magnitude = stats.maximum if is_mask else stats.magnitude
    if magnitude > limit:
        return Reason.TOO_LARGE, f"{tensor.name!r} reaches {magnitude:.4g} (limit {limit:.5g})"
    if 0 < stats.typical < limits.smallest and not _is_negligible(tensor, ranges):
        return (
            Reason.TOO_SMALL,
            f"{tensor.name!r} is about {stats.typical:.2g} (limit {limits.smallest:.2g})",
        )
    return None


def _stress_overflow(
    tensor: gs.Tensor, ranges: Ranges, limits: Limits, is_mask: bool, is_heavy: bool
) -> str | None:
    """Return how a stress input overflows a tensor. Such an input needs no headroom on top."""
    stats, top = ranges.tensors.get(tensor.name), dtypes.limits(limits.dtype)[1]
    for extent in stats.stress_ranges if stats else ():
        peak = extent.high if is_mask else extent.magnitude
        if peak > top and not (is_heavy and extent.kind in LENIENT):
            return f"on {extent.label}, {tensor.name!r} reaches {peak:.4g} (limit {top:.5g})"
    return None


def _is_negligible(tensor: gs.Tensor, ranges: Ranges) -> bool:
    """Whether a tiny constant, such as a bias, is only added to values of ordinary size."""

    def is_swamped(consumer: gs.Node) -> bool:
        is_bias = (
            walk.op_of(consumer) in ops.PRODUCTS | {"LayerNormalization"}
            and tensor not in consumer.inputs[:2]
        )
        total = ranges.of(consumer.outputs[0])
        return (
            (is_bias or consumer.op in ("Add", "Sub"))
            and total is not None
            and total.typical > 2**-10
        )

    return isinstance(tensor, gs.Constant) and all(map(is_swamped, tensor.outputs))


def _protect_pairs(nodes: Sequence[gs.Node], dtype: DType, may_round: bool) -> Iterator[Promotion]:
    """Keep a group in FP32, with the nodes that feed it, if `dtype` would spoil its scales.

    A rounded scale moves the grid that the author calibrated or trained for. So the scales must be
    exact, unless `may_round`.
    """
    for group in tied_groups(nodes):
        quantizers = list(filter(is_quantizer, group))
        faults = [fault for node in quantizers if (fault := _scale_fault(node, dtype, may_round))]
        if faults:
            fault = min(faults, key=lambda fault: fault[0] == Reason.ALREADY_QUANTIZED)
            feeders = [producer for node in quantizers for producer in walk.producers(node)]
            yield from (Promotion(node, *fault) for node in (*group, *feeders))


def _scale_fault(node: gs.Node, dtype: DType, may_round: bool) -> tuple[str, str] | None:
    scale, kind = walk.operand(node, 1), dtypes.name_of(dtype)
    if not isinstance(scale, gs.Constant):
        return Reason.ALREADY_QUANTIZED, f"the scale of {node.name!r} is computed"
    exact = weight_of(scale).read().astype(np.float64).reshape(-1)
    shift = np.abs(dtypes.convert(exact, dtype).astype(np.float64) - exact)
    if (lost := exact[shift > dtypes.epsilon(dtype) * np.abs(exact)]).size:
        return (
            Reason.SCALE_BEYOND_FP16 if kind == "fp16" else Reason.SCALE_BEYOND_BF16,
            f"{node.name!r} has a scale of {lost[0]:.3g}, which {kind} cannot represent",
        )
    if shift.any() and not may_round:
        return Reason.ALREADY_QUANTIZED, f"{kind} would round the scale of {node.name!r}"
    return None
