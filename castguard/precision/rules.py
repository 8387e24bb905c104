"""The first plan: everything is low that no rule keeps in FP32."""

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_graphsurgeon as gs

from castguard import dtypes
from castguard.analysis.bounds import Bounds
from castguard.analysis.ranges import Ranges
from castguard.dtypes import DType
from castguard.graph import ops, walk
from castguard.precision.flatten import Flat
from castguard.precision.masks import Masks
from castguard.precision.roles import Protection, Roles
from castguard.precision.slots import slots_of

_NO_BF16_IN_TENSORRT = (
    "GridSample",
    "RoiAlign",
    "DeformConv",
    "NonMaxSuppression",
    "NonZero",
    "Mish",
)


@dataclass(frozen=True)
class Limits:
    """The magnitudes that low precision may hold."""

    dtype: DType
    headroom: float
    data_max: float | None = None
    init_max: float | None = None

    @property
    def largest(self) -> float:
        """For activations, which unseen data can make larger."""
        return dtypes.limits(self.dtype)[1] / self.headroom

    @property
    def smallest(self) -> float:
        return dtypes.smallest_normal(self.dtype)


def apply_rules(
    flat: Flat, nodes: list[gs.Node], ranges: Ranges, masks: Masks, limits: Limits, target: str
) -> Iterator[Protection]:
    """Every reason to keep one of `nodes` in FP32. A node's first is the one to report."""
    for node in nodes:
        if node.name in flat.islands:
            yield Protection(node, "author's FP32 island", f"opened by {flat.islands[node.name]!r}")
        if node.name in masks.builders:
            yield Protection(node, "builds a mask", "its constant is beyond the format's range")
        neighbours = (node, *walk.producers(node), *walk.consumers(node))
        if quantizer := next((n for n in neighbours if walk.op_of(n) in ops.QUANTIZING), None):
            yield Protection(
                node, "already quantized", f"a Cast would part it from {quantizer.name!r}"
            )
        if target == "tensorrt" and limits.dtype == dtypes.BF16 and node.op in _NO_BF16_IN_TENSORRT:
            yield Protection(node, "not supported", f"TensorRT has no BF16 {node.op}")
    bounds = Bounds(flat.graph)
    for node in nodes:
        slots = slots_of(node, limits.dtype, flat.graph.opset)
        lowered = [
            *(node.inputs[i] for i in slots.inputs),
            *(node.outputs[i] for i in slots.outputs),
        ]
        for tensor in lowered:
            is_mask = node.name in masks.readers and tensor.name in masks.tensors
            if problem := _range_problem(tensor, ranges, bounds, limits, is_mask):
                yield Protection(node, *problem)
    yield from Roles(flat.graph, ranges, limits.dtype).protections()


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
