"""Find what can go wrong in each Cast, and what did go wrong on the data."""

import math
from collections.abc import Set
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Literal

import onnx_graphsurgeon as gs

from castguard.analysis.bounds import Bounds, Interval
from castguard.analysis.ranges import Ranges
from castguard.analysis.stats import Stats
from castguard.base import dtypes
from castguard.base.dtypes import DType
from castguard.base.text import range_text
from castguard.graph import ops, walk

# A value is far inside a range when this many times it would still fit.
FAR_INSIDE = 64
_NEARLY_INT64_MAX = 2**63 - 2**10
_COPYING = ops.REARRANGING | ops.CASTS | {"Concat", "Gather"}


class Risk(StrEnum):
    FLOAT_OVERFLOW = "float-overflow"
    INTEGER_WRAP = "integer-wrap"
    SIGN_LOSS = "sign-loss"
    OUT_OF_RANGE = "float-to-int-range"
    NAN_TO_INTEGER = "float-to-int-nan"
    LOST_RESOLUTION = "integer-resolution"
    UNDERFLOW = "float-underflow"
    HARMLESS = "harmless"


OVERFLOWS = frozenset({Risk.FLOAT_OVERFLOW, Risk.INTEGER_WRAP, Risk.SIGN_LOSS, Risk.OUT_OF_RANGE})


@dataclass(frozen=True)
class CastScan:
    """One Cast's risks: `possible` are those not disproved, worst first; `seen` those observed."""

    node: gs.Node
    source: DType | None
    target: DType | None
    possible: tuple[Risk, ...]
    seen: tuple[Risk, ...]
    bounds: Interval
    stats: Stats | None
    # It narrows INT64_MAX on its way to a Slice, where that only means "to the end".
    marks_the_end: bool = False

    @property
    def risk(self) -> Risk:
        return (*self.seen, *self.possible, Risk.HARMLESS)[0]

    @property
    def can_overflow(self) -> bool:
        return not OVERFLOWS.isdisjoint(self.possible)

    @property
    def overflows(self) -> bool:
        return not OVERFLOWS.isdisjoint(self.seen)

    @property
    def is_integer_to_integer(self) -> bool:
        return self.source in dtypes.INTEGERS and self.target in dtypes.INTEGERS

    @property
    def evidence(self) -> Literal["proved", "observed", "unknown"]:
        if not self.possible and self.source is not None and self.source.kind != "O":
            return "proved"
        return "unknown" if self.stats is None else "observed"

    @property
    def values_text(self) -> str:
        """What it was seen to cast, such as "[0, 7e+04] and Inf"."""
        if (stats := self.stats) is None:
            return "no values"
        finite = range_text(stats.minimum, stats.maximum)
        counts = {finite: stats.count, "Inf": stats.infs, "NaN": stats.nans}
        return " and ".join(text for text, count in counts.items() if count) or "only empty tensors"

    def has_room(self, factor: float) -> bool:
        """Whether values were observed, and would fit if they were `factor` times as large.

        Stress ranges need only fit as they are.
        """
        if self.stats is None or not self.stats.count or self.target is None:
            return False
        low, high = dtypes.limits(self.target)
        fits = low <= self.stats.minimum * factor and self.stats.maximum * factor <= high
        stressed = self.stats.stress_ranges
        return fits and all(low <= each.low and each.high <= high for each in stressed)

    @property
    def threshold(self) -> tuple[float, float] | None:
        """The bounds for a Clip in front of this Cast, or None if it cannot overflow."""
        if not self.can_overflow or self.source is None or self.target is None:
            return None
        return dtypes.exact_limits(self.source, self.target)


def cast_nodes(graph: gs.Graph) -> list[gs.Node]:
    return [node for node in walk.all_nodes(graph) if walk.op_of(node) in ops.CASTS]


def scan_casts(graph: gs.Graph, ranges: Ranges | None = None) -> list[CastScan]:
    if not (nodes := cast_nodes(graph)):
        return []
    bounds, outputs = Bounds(graph), walk.all_outputs(graph)
    return [_scan(node, bounds.of(node.inputs[0]), ranges, outputs) for node in nodes]


def _scan(
    node: gs.Node, bounds: Interval, ranges: Ranges | None, outputs: Set[gs.Tensor]
) -> CastScan:
    source, target = node.inputs[0].dtype, node.outputs[0].dtype
    stats = ranges.of(node.inputs[0]) if ranges else None
    harmless, observed = CastScan(node, source, target, (), (), bounds, stats), stats or Stats()
    are_numbers = all(dtypes.is_float(each) or dtypes.is_integer(each) for each in (source, target))
    if source is None or target is None or not are_numbers:
        return harmless
    extent = Interval(observed.minimum, observed.maximum)
    on_the_data = _range_risks(source, target, extent) if observed.count else []
    # The risks that are not disproved, and whether each was seen.
    risks = {risk: risk in on_the_data for risk in _range_risks(source, target, bounds)}
    if dtypes.is_float(source) and dtypes.is_integer(target):
        if Risk.OUT_OF_RANGE in risks and observed.infs:
            risks[Risk.OUT_OF_RANGE] = True
        # Bounds never rule NaN out.
        risks[Risk.NAN_TO_INTEGER] = observed.nans > 0
    elif dtypes.is_float(source):
        floor = dtypes.smallest_normal(target)
        may_be_small = bounds.low < floor and bounds.high > -floor and bounds.magnitude > 0
        if may_be_small and dtypes.smallest_normal(source) < floor:
            risks[Risk.UNDERFLOW] = 0 < observed.typical < floor
    extreme = bounds if stats is None and isinstance(node.inputs[0], gs.Constant) else observed
    is_int64_max = source == dtypes.INT64 and extreme.magnitude >= _NEARLY_INT64_MAX
    if is_int64_max and only_feeds(node, "Slice", _COPYING, outputs):
        return replace(harmless, marks_the_end=bool(risks))
    return replace(harmless, possible=tuple(risks), seen=tuple(filter(risks.get, risks)))


def _range_risks(source: DType, target: DType, values: Interval) -> list[Risk]:
    low, high = dtypes.limits(target)
    if dtypes.is_integer(target):
        if dtypes.is_float(source):
            return [] if low - 1 < values.low and values.high < high + 1 else [Risk.OUT_OF_RANGE]
        is_low, is_high = values.low < low, values.high > high
        lost_bits = dtypes.bits(source) - dtypes.bits(target)
        flips_sign = (is_low and low == 0) or (is_high and source.kind == "u" and not lost_bits)
        wraps = (is_high and lost_bits > 0) if flips_sign else (is_low or is_high)
        applying = {Risk.INTEGER_WRAP: wraps, Risk.SIGN_LOSS: flips_sign}
        return [risk for risk, applies in applying.items() if applies]
    # Infinities cross over as they are.
    finite = min(values.magnitude, dtypes.limits(source)[1])
    risks = [Risk.FLOAT_OVERFLOW] if finite > high and not _same_binades(source, target) else []
    if dtypes.is_integer(source) and values.magnitude > 2 / dtypes.epsilon(target):
        risks.append(Risk.LOST_RESOLUTION)
    return risks


def _same_binades(source: DType, target: DType) -> bool:
    """Whether two float types have the same greatest exponent, as FP32 and BF16 do."""
    exponents = {math.frexp(dtypes.limits(dtype)[1])[1] for dtype in (source, target)}
    return dtypes.is_float(source) and len(exponents) == 1


def only_feeds(cast: gs.Node, op: str, through: Set[str], outputs: Set[gs.Tensor]) -> bool:
    """Whether a Cast's values, passed on by `through`, end only in the later inputs of `op`."""
    route = (n for n in walk.readers(cast.outputs[0], through) if walk.op_of(n) in through)
    for tensor in (node.outputs[0] for node in (cast, *route)):
        ends = [n for n in tensor.outputs if walk.op_of(n) not in through | ops.SHAPE_READERS]
        is_output = tensor in outputs or not tensor.outputs
        if is_output or any(end.op != op or end.inputs[0] is tensor for end in ends):
            return False
    return True
