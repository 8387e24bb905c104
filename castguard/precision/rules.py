"""The first plan: everything is low that no rule keeps in FP32."""

from collections.abc import Iterator

import onnx_graphsurgeon as gs

from castguard import dtypes
from castguard.analysis.bounds import Bounds
from castguard.analysis.ranges import Ranges
from castguard.graph import ops, walk
from castguard.precision.amplification import protect_amplified
from castguard.precision.flatten import Flat
from castguard.precision.masks import Masks
from castguard.precision.pairs import protect_pairs
from castguard.precision.protection import Limits, Protection
from castguard.precision.roles import Roles
from castguard.precision.singularities import protect_singularities
from castguard.precision.slots import slots_of
from castguard.targets import TARGETS

# From the parser's operator table, and (the last three) from builds in TensorRT-RTX 1.7.
_NO_BF16_IN_TENSORRT = (
    "GridSample",
    "RoiAlign",
    "DeformConv",
    "NonMaxSuppression",
    "NonZero",
    "Mish",
    "ConvTranspose",
    "HardSwish",
    "LpNormalization",
)
_KEEPING_MAGNITUDE = ("Add", "Sub", "Mul", "Neg", "LogSoftmax", "ReduceMax", "ReduceMin")


def apply_rules(
    flat: Flat, nodes: list[gs.Node], ranges: Ranges, masks: Masks, limits: Limits, target: str
) -> Iterator[Protection]:
    """Every reason to keep one of `nodes` in FP32. A node's first is the one to report."""
    every = walk.all_nodes(flat.graph)
    # A DLA has no FP32, so there the scales of Q/DQ may be rounded.
    yield from protect_pairs(every, limits.dtype, may_round=target in TARGETS)
    for node in nodes:
        if node.name in flat.islands:
            yield Protection(node, "author's FP32 island", f"opened by {flat.islands[node.name]!r}")
        if node.name in masks.builders:
            yield Protection(node, "builds a mask", "its constant is beyond the format's range")
        if target == "tensorrt" and limits.dtype == dtypes.BF16 and node.op in _NO_BF16_IN_TENSORRT:
            yield Protection(node, "not supported", f"TensorRT has no BF16 {node.op}")
    bounds = Bounds(flat.graph)
    for node in nodes:
        for tensor in slots_of(node, limits.dtype, flat.graph.opset).tensors(node):
            is_mask = node.name in masks.readers and tensor.name in masks.tensors
            if problem := _range_problem(tensor, ranges, bounds, limits, is_mask):
                yield Protection(node, *problem)
    yield from Roles(flat.graph, ranges, bounds, limits.dtype).protections()
    yield from protect_singularities(every, ranges, limits)
    yield from _dormant_constants(every, ranges, masks, limits)
    yield from protect_amplified(every, ranges, limits, masks.readers | masks.builders)


def _dormant_constants(
    nodes: list[gs.Node], ranges: Ranges, masks: Masks, limits: Limits
) -> Iterator[Protection]:
    """Follow a huge constant that no sample let through, such as a mask's without any padding."""
    top = dtypes.limits(limits.dtype)[1]

    def magnitude(tensor: gs.Tensor) -> float:
        stats = ranges.of(tensor) if tensor.dtype in dtypes.PLANNED else None
        return 0.0 if stats is None else stats.magnitude

    source: dict[gs.Tensor, gs.Tensor] = {}
    for node in nodes:
        op = walk.op_of(node)
        if node.name in masks.readers or op in ops.HEAVY:
            continue
        carried = [node.inputs[index] for index in ops.carried_inputs(node)]
        if op == "Mul" and not magnitude(node.outputs[0]):
            carried = node.inputs
        found = [source[t] for t in node.inputs if t in source]
        if found:
            yield Protection(node, "too large", f"unseen data can let {found[0].name!r} through")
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


def _is_negligible(tensor: gs.Tensor, ranges: Ranges) -> bool:
    """A tiny bias, say, is only ever added to something of ordinary size."""

    def is_swamped(reader: gs.Node) -> bool:
        is_bias = (
            walk.op_of(reader) in ops.PRODUCTS | {"LayerNormalization"}
            and tensor not in reader.inputs[:2]
        )
        total = ranges.of(reader.outputs[0])
        return (
            (is_bias or reader.op in ("Add", "Sub"))
            and total is not None
            and total.typical > 2**-10
        )

    return isinstance(tensor, gs.Constant) and all(map(is_swamped, tensor.outputs))
