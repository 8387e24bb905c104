"""The algebra of scaling by powers of two, and the choice of which tensors to scale."""

import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

import onnx_graphsurgeon as gs

from castguard.analysis.casts import FAR_INSIDE
from castguard.analysis.limits import Limits
from castguard.analysis.ranges import Ranges
from castguard.base import dtypes
from castguard.base.dtypes import FP32
from castguard.graph import ops, walk

# Binades to keep between a typical value and the subnormals.
_LOW_END_COMFORT = 4
# The most scaled-down stress input may lose this many bits to the subnormals. No stress range
# may push the calibration data nearer to them than this.
_BITS_TO_SPARE = 2
# Keeps squares and epsilons of scaled values inside FP32's own range, where scaling is exact.
_MOST = 40


def scaled_alike(node: gs.Node) -> list[int]:
    """Return the inputs that must share a scale, which the FP32 outputs then have too."""
    homogeneous = ops.traits_of(node).homogeneous_inputs
    given = ops.given_inputs(node, homogeneous) if homogeneous else ops.carried_inputs(node)
    tensors = [*(node.inputs[i] for i in given), *node.outputs[:1]]
    return given if all(is_fp32(tensor) for tensor in tensors) else []


def is_fp32(tensor: gs.Tensor) -> bool:
    return tensor.dtype is not None and tensor.dtype == FP32


class Window(NamedTuple):
    """The exponents e for which a tensor times 2**e fits the format."""

    low: int = -_MOST
    high: int = _MOST

    def __and__(self, other: "Window") -> "Window":
        return Window(max(self.low, other.low), min(self.high, other.high))

    def contains(self, exponent: int) -> bool:
        return self.low <= exponent <= self.high

    def nearest(self, wanted: int, limits: Limits) -> int:
        """Return `wanted` if it fits, or else the nearest exponent that is well inside."""
        if self.contains(wanted) or self.low > self.high:
            return wanted
        spare = max(math.ceil(math.log2(FAR_INSIDE / limits.headroom)), 0)
        low, high = self.low + _LOW_END_COMFORT, self.high - spare
        return min(max(wanted, low), high) if low <= high else (self.low + self.high) // 2


def window_of(tensor: gs.Tensor, ranges: Ranges, limits: Limits) -> Window:
    return _for_stress_ranges(_calibrated_window(tensor, ranges, limits), [tensor], ranges, limits)


def _calibrated_window(tensor: gs.Tensor, ranges: Ranges, limits: Limits) -> Window:
    stats = ranges.of(tensor)
    if stats is None or not stats.typical:
        return Window()
    largest = dtypes.limits(limits.dtype)[1] if isinstance(tensor, gs.Constant) else limits.largest
    low = math.ceil(math.log2(limits.smallest) - math.log2(stats.typical))
    return Window() & Window(low, math.floor(math.log2(largest) - math.log2(stats.magnitude)))


def _for_stress_ranges(
    window: Window, tensors: list[gs.Tensor], ranges: Ranges, limits: Limits
) -> Window:
    """Narrow a window to fit the stress ranges too, as far as it has room for them."""
    (low, high), top = window, dtypes.limits(limits.dtype)[1]
    every = [stats for tensor in tensors if (stats := ranges.tensors.get(tensor.name))]
    peaks: dict[tuple[str, str], float] = {}
    for extent in (extent for stats in every for extent in stats.stress_ranges):
        key = extent.kind, extent.label
        peaks[key] = max(peaks.get(key, 0), extent.magnitude)
    saturated = (("masked", peak) for t in tensors for peak in _if_saturated(t, ranges, top))
    for kind, peak in (*((kind, peak) for (kind, _), peak in peaks.items()), *saturated):
        spare = 2 * _LOW_END_COMFORT if kind == "extreme" else _BITS_TO_SPARE
        if peak and (fitting := math.floor(math.log2(top / peak))) >= min(low + spare, 0):
            high = min(high, fitting)
    if smallest_rms := min(
        (stats.scaled_down_rms for stats in every if stats.scaled_down_rms), default=0
    ):
        wanted = math.ceil(math.log2(limits.smallest / smallest_rms)) - _BITS_TO_SPARE
        low = max(low, min(wanted, high))
    return Window(low, high)


def _if_saturated(result: gs.Tensor, ranges: Ranges, top: float) -> Iterator[float]:
    """Yield a product's peaks for when a mask too large for any scale saturates at `top`."""
    producer, stats = walk.producer(result), ranges.tensors.get(result.name)
    if producer is None or stats is None or not ops.is_bilinear(producer):
        return
    peaks = {e.label: e.magnitude for e in stats.stress_ranges if e.kind in ("masked", "zeroed")}
    for operand in filter(None, (ranges.tensors.get(t.name) for t in producer.inputs[:2])):
        for extent in operand.stress_ranges:
            if extent.label in peaks and extent.magnitude > top:
                yield peaks[extent.label] * top / extent.magnitude


def choose_scales(
    graph: gs.Graph,
    ranges: Ranges,
    limits: Limits,
    ignored: Collection[str],
    fixed: Collection[str],
    every_stream: bool = False,
) -> dict[str, int]:
    """Choose an exponent for each stream that a heavy op touches and that does not fit.

    A stream is a set of tensors that must share a scale, such as a whole residual stream.
    The ranges of `ignored` tensors do not count, and a stream with a `fixed` one is left alone.
    With `every_stream`, one that overflows is scaled even if no heavy op touches it.
    """
    scales: dict[str, int] = {}
    seen: set[gs.Tensor] = set()
    for node in walk.all_nodes(graph):
        starts = node.outputs if every_stream else []
        for start in (*node.inputs[:2], *node.outputs) if ops.is_bilinear(node) else starts:
            if start in seen or isinstance(start, gs.Constant) or not is_fp32(start):
                continue
            stream = _stream_of(start)
            seen.update(stream)
            if any(tensor.name in fixed for tensor in stream):
                continue
            counted = [tensor for tensor in stream if tensor.name not in ignored]
            if exponent := _exponent_for(counted, ranges, limits):
                scales.update({tensor.name: exponent for tensor in stream})
    if not scales:
        return scales
    for table in walk.all_constants(graph):
        # Consumers that disagree would each get a copy. A Mul on the rows in use costs far less.
        picked = [n.outputs[0].name for n in table.outputs if walk.op_of(n) == "Gather"]
        is_disputed = len({scales.get(n.outputs[0].name, 0) for n in table.outputs}) > 1
        if picked and is_disputed and window_of(table, ranges, limits).contains(0):
            for name in picked:
                scales.pop(name, None)
    return scales


def _stream_of(start: gs.Tensor) -> list[gs.Tensor]:
    visited: set[gs.Node] = set()

    def neighbours(tensor: gs.Tensor) -> Iterator[gs.Tensor]:
        for node in (*tensor.inputs, *tensor.outputs):
            if node not in visited and (places := scaled_alike(node)):
                members = [*(node.inputs[i] for i in places), *filter(is_fp32, node.outputs)]
                if tensor in members:
                    visited.add(node)
                    yield from (each for each in members if isinstance(each, gs.Variable))

    return walk.reachable([start], neighbours)


def _exponent_for(stream: list[gs.Tensor], ranges: Ranges, limits: Limits) -> int:
    at_products, everywhere = Window(), Window()
    operands = [t for t in stream if any(map(ops.is_bilinear, (*t.inputs, *t.outputs)))]
    for tensor in stream:
        everywhere &= _calibrated_window(tensor, ranges, limits)
    for tensor in operands:
        at_products &= _calibrated_window(tensor, ranges, limits)
    least = (everywhere if everywhere.low <= everywhere.high else at_products).low
    everywhere = _for_stress_ranges(everywhere, stream, ranges, limits)
    at_products = _for_stress_ranges(at_products, operands, ranges, limits)
    if at_products.contains(0) and everywhere.high >= 0:
        return 0
    # If no scale suits all, serve the heavy ops; the plan keeps the rest in FP32.
    window = everywhere if everywhere.low <= everywhere.high else at_products
    exponent = window.nearest(0, limits)
    if exponent < 0 and any(
        ops.traits_of(consumer).normalization for tensor in stream for consumer in tensor.outputs
    ):
        # Some kernels square a norm's input in its own type. Since scaling is free, allow for it.
        squarable = window.high - math.ceil(math.log2(dtypes.limits(limits.dtype)[1]) / 2)
        return min(exponent, max(squarable, least + _LOW_END_COMFORT))
    return exponent
