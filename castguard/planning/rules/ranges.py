"""The first plan: everything is low that no rule keeps in FP32."""

from collections.abc import Iterator

import onnx_graphsurgeon as gs

from castguard.analysis.bounds import Bounds
from castguard.analysis.limits import KeepFp32, Limits
from castguard.analysis.ranges import Ranges
from castguard.analysis.stress.results import LENIENT
from castguard.base import dtypes
from castguard.graph import ops, walk
from castguard.graph.slots import slots_of
from castguard.planning.rules.roles import Roles
from castguard.planning.rules.singularities import protect_singularities
from castguard.planning.rules.squares import protect_squares
from castguard.targets.base import Target
from castguard.transforms.fp32_graph import Fp32Graph
from castguard.transforms.masks import Masks
from castguard.transforms.qdq_groups import protect_pairs

_KEEPING_MAGNITUDE = ("Add", "Sub", "Mul", "Neg", "LogSoftmax", "ReduceMax", "ReduceMin")


def apply_rules(
    fp32: Fp32Graph,
    nodes: list[gs.Node],
    ranges: Ranges,
    masks: Masks,
    limits: Limits,
    target: Target,
) -> Iterator[KeepFp32]:
    """Every reason to keep one of `nodes` in FP32. A node's first is the one to report."""
    every = walk.all_nodes(fp32.graph)
    # A DLA has no FP32, so there the scales of Q/DQ may be rounded.
    yield from protect_pairs(every, limits.dtype, may_round=not target.computes_fp32)
    for node in nodes:
        if node.name in fp32.islands:
            yield KeepFp32(node, "author's FP32 island", f"opened by {fp32.islands[node.name]!r}")
        if node.name in masks.builders:
            yield KeepFp32(node, "builds a mask", "its constant is beyond the format's range")
        if why := target.unsupported_reason(node, fp32.graph.opset):
            yield KeepFp32(node, "not supported", why)
    bounds = Bounds(fp32.graph)
    for node in nodes:
        is_heavy = walk.op_of(node) in ops.HEAVY
        for tensor in slots_of(node, limits.dtype, fp32.graph.opset).tensors(node):
            is_mask = node.name in masks.consumers and tensor.name in masks.tensors
            if problem := _range_problem(tensor, ranges, bounds, limits, is_mask):
                yield KeepFp32(node, *problem)
            # A variant gets a warning where FP32 would take the node off the device.
            overflow = _unseen_overflow(tensor, ranges, limits, is_mask, is_heavy)
            if overflow and target.computes_fp32:
                yield KeepFp32(node, "too large", overflow)
    yield from Roles(fp32.graph, ranges, bounds, limits.dtype).protections()
    yield from protect_singularities(every, ranges, limits)
    yield from _dormant_constants(every, ranges, masks, limits)
    yield from protect_squares(every, ranges, limits)


def _dormant_constants(
    nodes: list[gs.Node], ranges: Ranges, masks: Masks, limits: Limits
) -> Iterator[KeepFp32]:
    """Follow a huge constant that no sample let through, such as a mask's without any padding."""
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
            yield KeepFp32(node, "too large", f"unseen data can let {found[0].name!r} through")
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
        return "range unknown", f"no sample reached {tensor.name!r}"
    option, asked = (
        ("--init-max", limits.init_max) if is_constant else ("--data-max", limits.data_max)
    )
    if asked is not None and stats.magnitude > asked:
        return f"above {option}", f"{tensor.name!r} reaches {stats.magnitude:.4g} (limit {asked:g})"
    # Headroom is for unseen data, which cannot move a constant or pass a proved bound.
    top = dtypes.limits(limits.dtype)[1]
    limit = top if is_constant or bounds.of(tensor).magnitude <= top else limits.largest
    magnitude = stats.maximum if is_mask else stats.magnitude
    if magnitude > limit:
        return "too large", f"{tensor.name!r} reaches {magnitude:.4g} (limit {limit:.5g})"
    if 0 < stats.typical < limits.smallest and not _is_negligible(tensor, ranges):
        return (
            "too small",
            f"{tensor.name!r} is about {stats.typical:.2g} (limit {limits.smallest:.2g})",
        )
    return None


def _unseen_overflow(
    tensor: gs.Tensor, ranges: Ranges, limits: Limits, is_mask: bool, is_heavy: bool
) -> str | None:
    """A variant stands for the headroom, so it needs none of its own."""
    stats, top = ranges.tensors.get(tensor.name), dtypes.limits(limits.dtype)[1]
    for extent in stats.stress_ranges if stats else ():
        peak = extent.high if is_mask else extent.magnitude
        if peak > top and not (is_heavy and extent.kind in LENIENT):
            return f"on {extent.label}, {tensor.name!r} reaches {peak:.4g} (limit {top:.5g})"
    return None


def _is_negligible(tensor: gs.Tensor, ranges: Ranges) -> bool:
    """A tiny bias, say, is only ever added to something of ordinary size."""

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
