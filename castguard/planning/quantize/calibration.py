"""Observe each channel of the tensors to quantize, and turn that into scales."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.dtypes import FP16, FP32, Array
from castguard.base.formats.plan import QuantSpec
from castguard.base.schemes import QUANTIZATION_SCHEMES
from castguard.graph.layers import Layer
from castguard.planning.quantize.placement import Method, Site
from castguard.runtime.batching import Feed
from castguard.runtime.session import Live, Stepper

# By node name, then by the index of the operand.
Specs = dict[str, dict[int, QuantSpec]]

# How much of a channel's range moves into the weights (SmoothQuant's alpha), and at most how far.
_STRENGTHS, _LARGEST_FACTOR = (0.35, 0.5, 0.65, 0.8, 1.0), 64
# Each end of a channel's range moves out by half its span, or by this quantile of all spans,
_TYPICAL_SPAN = 0.75
# and by this quantile of what one half of the data shows that to fall short for the other,
_OVERSHOOT = 0.98
# but no further than this many times the end of the whole tensor's range.
_ROOM = 1.25
# The strength is chosen on about so many of a layer's output channels.
_SAMPLED_OUTPUTS = 32


class Channels(NamedTuple):
    """What was seen in each channel of a tensor."""

    low: Array
    high: Array
    total: Array
    squares: Array
    rows: int
    # How far one half of the data went beyond the widened ranges of the other.
    overshoot: float = 0.0

    @classmethod
    def of(cls, values: Array, spatial_axes: int | None) -> Self:
        """So many `spatial_axes` follow the channels. With None, the tensor is one channel."""
        count = 1 if spatial_axes is None else values.shape[-1 - spatial_axes]
        inner = values.size if spatial_axes is None else values.shape[values.ndim - spatial_axes :]
        x = values.reshape(-1, count, int(np.prod(inner)))
        sums = x.sum((0, 2)).astype(float), np.einsum("ncs,ncs->c", x, x).astype(float)
        return cls(x.min((0, 2)), x.max((0, 2)), *sums, x.size // count)

    def joined(self, other: "Channels") -> "Channels":
        low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        sums = self.total + other.total, self.squares + other.squares
        return Channels(low, high, *sums, self.rows + other.rows)

    def beyond(self, known: "Channels") -> Array:
        """Return how far each channel goes beyond the widened range of `known`."""
        low, high = _widened(known.low, known.high)
        return np.asarray(np.maximum(self.high - high, low - self.low))

    @property
    def magnitude(self) -> float:
        return float(np.maximum(-self.low, self.high).max())


Observed = dict[gs.Tensor, Channels]


def observe(stepper: Stepper, sites: Sequence[Site], feeds: Iterable[Feed]) -> Observed:
    """Run an FP32 graph, and return the statistics of each channel of the sites' tensors."""
    # A stepper may run a copy of the graph, so these go by name.
    tensors = {each.like.name: each.like for site in sites for each in site.operands}
    firsts = (site.layers[0] for site in sites if site.layers)
    axes = {layer.node.inputs[0].name: layer.spatial_axes for layer in firsts}
    seen: Observed = {}

    def add(node: gs.Node | None, outputs: list[gs.Tensor], live: Live) -> None:
        for each in (t for t in outputs if t.name in tensors and live[t].size):
            tensor, new = tensors[each.name], Channels.of(live[each], axes.get(each.name))
            seen[tensor] = seen[tensor].joined(new) if tensor in seen else new

    with np.errstate(all="ignore"):
        for feed in feeds if sites else ():
            stepper.run(feed, add)
    return seen


def merged(first: Observed, second: Observed) -> Observed:
    """Return what two halves of some data show together."""
    both = first | second
    for tensor in first.keys() & second.keys():
        halves = first[tensor], second[tensor]
        with np.errstate(invalid="ignore"):
            beyond = np.maximum(halves[0].beyond(halves[1]), halves[1].beyond(halves[0]))
            overshoot = max(float(np.quantile(beyond, _OVERSHOOT)), 0)
        both[tensor] = Channels.joined(*halves)._replace(overshoot=overshoot)
    return both


def specs_of(
    site: Site, seen: Observed, scheme: str, method: Method, cached: Mapping[str, float]
) -> Specs:
    """Return the pairs of a site's operands, and of its layers' weights."""
    dtype, specs = np.dtype(QUANTIZATION_SCHEMES[scheme]), Specs()
    top = dtypes.limits(dtype)[1]

    def scale_of(tensor: gs.Tensor) -> Array:
        known = cached.get(tensor.name) if method == Method.PLAIN else None
        return rounded_up(np.array((known or seen[tensor].magnitude) / top))

    for node, place, like in site.others if method == Method.PLAIN else ():
        specs.setdefault(node.name, {})[place] = QuantSpec.of(scheme, scale_of(like))
    if not site.layers:
        return specs
    tensor = site.layers[0].node.inputs[0]
    channels, scale, vectors = seen[tensor], scale_of(tensor), dict[str, Array]()
    # The statistics of one row would be that row, which a plan must not give away.
    varies = (channels.low < channels.high).any()
    if varies and len({layer.spatial_axes for layer in site.layers}) == 1:
        # A float's precision is relative, so FP8 gains nothing from channels of an even range.
        if method == Method.CAREFUL and dtypes.is_integer(dtype):
            scale, vectors = _conditioned(channels, site.layers, top)
        vectors["means"] = channels.total / channels.rows
    spec = QuantSpec.of(scheme, scale, None, **vectors)
    for layer in site.layers:
        peaks = np.abs(layer.values(vectors.get("factors"))).max(layer.summed_axes)
        specs[layer.node.name] = {
            0: spec,
            1: QuantSpec.of(scheme, rounded_up(peaks / top), layer.out_axis),
        }
    return specs


def _conditioned(
    seen: Channels, layers: Sequence[Layer], top: float
) -> tuple[Array, dict[str, Array]]:
    """Return the scale, centres and factors that make the most of a symmetric 8-bit range."""
    pads = {layer.pads for layer in layers}
    is_centred = None not in pads
    low, high = (seen.low.clip(max=0), seen.high.clip(min=0)) if any(pads) else seen[:2]
    low, high = _widened(low, high, seen.overshoot)
    centres = (low + high) / 2 * is_centred
    reach = np.maximum(high - centres, centres - low)
    vectors = {}
    if all(layer.groups == 1 for layer in layers):
        spread = (seen.squares / seen.rows - (seen.total / seen.rows) ** 2).clip(min=0)
        vectors["factors"] = _factors(reach, spread, layers).astype(FP16).astype(FP32)
    factors = vectors.get("factors", np.ones_like(reach))
    # The centres move by up to half a step, which must not clip the ends.
    scale = rounded_up(np.array((reach * factors).max() / (top - 0.5)))
    if is_centred:
        steps = scale.astype(FP32) / factors
        # A channel's spare levels go where the tensor has values: after a ReLU, all above.
        half = np.minimum(top * steps, (high.max() - low.min()) / 2)
        centres = centres.clip(low.min() + half, high.max() - half)
        # On the grid, a zero, as of a ReLU or a Pad, stays exact.
        vectors["centres"] = np.rint(centres / steps) * steps
    return scale, vectors


def _widened(low: Array, high: Array, overshoot: float = 0) -> tuple[Array, Array]:
    """Return ranges that new data should fit. A few samples understate those of quiet channels."""
    more = np.maximum((high - low) / 2, np.quantile(high - low, _TYPICAL_SPAN)) + overshoot
    least, most = low.min(), high.max()
    least, most = min(least, _ROOM * least), max(most, _ROOM * most)
    return (low - more).clip(min=least), (high + more).clip(max=most)


def _factors(reach: Array, variance: Array, layers: Sequence[Layer]) -> Array:
    """Return the factor of each channel that gives the least noise from both roundings."""
    sampled = [np.moveaxis(layer.weight.read(), layer.out_axis, 0) for layer in layers]
    sampled = [np.abs(x[:: max(len(x) // _SAMPLED_OUTPUTS, 1)]) for x in sampled]
    sampled = [x.reshape(*x.shape[:2], -1) for x in sampled]
    peaks = np.vstack([x.max(2) for x in sampled])
    taps = np.concatenate([np.full(len(x), x.shape[2]) for x in sampled])
    gains = sum(np.square(x).sum((0, 2)) for x in sampled)

    def noise(factors: Array) -> float:
        of_inputs = (gains / factors**2).sum() * (reach * factors).max() ** 2
        of_weights = (taps * (peaks / factors).max(1) ** 2).sum() * (variance * factors**2).sum()
        return float(of_inputs + of_weights)

    ranges, sizes = (x.clip(min=(x.max() or 1) / _LARGEST_FACTOR) for x in (reach, peaks.max(0)))
    best = min(
        [np.ones_like(reach), *(sizes ** (1 - a) / ranges**a for a in _STRENGTHS)], key=noise
    )
    # The tensor's range stays as it was, and so within FP16's.
    factors: Array = best * reach.max() / (reach * best).max()
    return factors


def rounded_up(scale: Array) -> Array:
    """Round scales up to FP16. One rounded down would clip, and a zero would give NaN."""
    rounded = dtypes.convert(np.minimum(scale, dtypes.limits(FP16)[1]), FP16)
    is_short = (rounded < scale) | (rounded == 0)
    return np.where(is_short, np.nextafter(rounded, np.finfo(FP16).max), rounded)
