"""Observe each channel of the tensors to quantize, and turn that into scales in any format."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
import onnx_graphsurgeon as gs

from castguard.analysis.cost.work import Sizes
from castguard.base import dtypes
from castguard.base.dtypes import FP16, FP32, Array
from castguard.base.formats.plan import QuantSpec
from castguard.base.schemes import QUANTIZATION_SCHEMES, Reason, Rung
from castguard.graph import ops, walk
from castguard.planning.overrides import chosen_nodes
from castguard.planning.planner import Planner, Promotion
from castguard.planning.quantize.placement import Method, Methods, Site, dla_sites, gpu_sites
from castguard.planning.search.segments import digest_of
from castguard.runtime.batching import Feed
from castguard.runtime.session import Live, Stepper
from castguard.transforms.qdq import Layer
from castguard.verify.evaluator import Evaluator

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
# In place of a fold's number: the scales from all the data.
ALL_SAMPLES = -1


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
        """Measure values with `spatial_axes` axes after the channels. None means one channel."""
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
    """Join the statistics of two halves of the data, and note how far each exceeds the other."""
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
        sizes = np.abs(layer.values(vectors.get("factors")))
        scales = rounded_up(sizes.max(tuple({*range(sizes.ndim)} - {layer.out_axis})) / top)
        specs[layer.node.name] = {0: spec, 1: QuantSpec.of(scheme, scales, layer.out_axis)}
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
    """Widen ranges for new data, since a few samples understate those of small channels."""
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
    smoothed = (sizes ** (1 - strength) / ranges**strength for strength in _STRENGTHS)
    best = min([np.ones_like(reach), *smoothed], key=noise)
    # The tensor's range stays as it was, and so within FP16's.
    return np.asarray(best * reach.max() / (reach * best).max())


def rounded_up(scale: Array) -> Array:
    """Round scales up to FP16. One rounded down would clip, and a zero would give NaN."""
    rounded = dtypes.convert(np.minimum(scale, dtypes.limits(FP16)[1]), FP16)
    is_short = (rounded < scale) | (rounded == 0)
    return np.where(is_short, np.nextafter(rounded, np.finfo(FP16).max), rounded)


def left_out(nodes: Iterable[gs.Node], reason: Reason, evidence: str = "") -> list[Promotion]:
    """Return the promotions that keep these nodes unquantized."""
    return [Promotion(node, reason, evidence, Rung.LOW_PRECISION) for node in nodes]


class CalibratedGraph:
    """Observes the calibration data once, in two folds, so that each can be held out in turn."""

    def __init__(
        self, planner: Planner, evaluator: Evaluator, sizes: Sizes, cached: Mapping[str, float]
    ) -> None:
        """`sizes` are those at the opt shapes. `cached` has an old calibrator's ranges."""
        self.fp32, self.ranges, self.plan = planner.fp32, planner.lowering.ranges, planner.plan()
        self.evaluator, self.sizes, self.cached = evaluator, sizes, cached
        # Why each node that no method may quantize is left out.
        self.floors = list(self._refusals(planner.nodes))
        graph, is_dla = self.fp32.graph, evaluator.target.is_dla
        lowered = self.plan.low_precision_nodes - {each.node.name for each in self.floors}
        allowed = {node for node in graph.nodes if node.name in lowered}
        self.sites = dla_sites(graph, allowed) if is_dla else gpu_sites(graph, allowed, sizes)
        self.digests = digests = evaluator.reference.samples.digests
        self.folds = [fold for fold in self._halves(range(len(digests))) if fold]
        self._observe()
        self._specs: dict[Hashable, Specs] = {}

    def specs(self, scheme: str, fold: int, methods: Methods) -> Specs:
        """Return the pairs of these sites, with scales that the samples of `fold` did not set."""
        result = Specs()
        for site, method in methods.items():
            if (key := (scheme, method, fold, site)) not in self._specs:
                self._specs[key] = specs_of(site, self._seen[fold], scheme, method, self.cached)
            # On a DLA, a node has an operand in each of several sites.
            result |= {name: result.get(name, {}) | x for name, x in self._specs[key].items()}
        return result

    def _refusals(self, nodes: Iterable[gs.Node]) -> Iterator[Promotion]:
        options, graph = self.evaluator.options, self.fp32.graph
        flops, elements = self.sizes.flops, self.sizes.elements
        masks, main, is_dla = set(self.plan.masks), set(graph.nodes), self.evaluator.target.is_dla
        patterns = options.no_quantize, options.no_quantize_op
        excluded = chosen_nodes(walk.all_nodes(graph), "--no-quantize", *patterns)
        for node in nodes:
            is_heavy = walk.op_of(node) in ops.HEAVY
            if node.name in excluded:
                yield from left_out([node], Reason.NO_QUANTIZE, excluded[node.name])
            elif is_heavy and node not in main:
                yield from left_out([node], Reason.NESTED)
            elif not masks.isdisjoint(t.name for t in (*node.inputs, *node.outputs)):
                yield from left_out([node] * (is_heavy or is_dla), Reason.NO_SCALE, "it has a mask")
            # A product with one row uses each weight once, and no tensor cores.
            elif is_heavy and not is_dla and flops([node]) < 3 * elements(node.inputs[1]):
                yield from left_out([node], Reason.NO_FASTER, "it has one row at the opt shapes")

    def _observe(self) -> None:
        """Observe each fold, and drop the sites to which some fold gives no finite range."""
        self.evaluator.progress("calibrating")
        data, *steps = self.evaluator.reference.tuning_sets
        stepper = Stepper(self.fp32.graph)
        parts = enumerate(map(data.subset, self.folds))
        # By the digest of a feed.
        self.fold_of = {digest_of(feed): fold for fold, part in parts for feed in part.feeds()}

        def seen_in(samples: list[int]) -> Observed:
            batches = data.batching.joined(data.subset(samples).feeds() if samples else ())
            return observe(stepper, self.sites, (feed for feed, _ in batches))

        # A stream's later steps reach values that no single sample does.
        later = observe(stepper, self.sites, (feed for each in steps for feed in each.feeds()))
        seen = [merged(*map(seen_in, self._halves(fold))) for fold in self.folds]
        self._seen = [merged(each, later) for each in (*seen[::-1], merged(seen[0], seen[-1]))]
        for site in [each for each in self.sites if not self._has_ranges(each)]:
            self.floors += left_out(site.heavy, Reason.NO_SCALE, "its input is empty, NaN or Inf")
            self.sites.remove(site)

    def _halves(self, samples: Sequence[int]) -> list[list[int]]:
        """Cut samples in the middle, since neighbours are often alike. Copies stay together."""
        distinct = dict.fromkeys(self.digests[index] for index in samples)
        half_of = {digest: 2 * number // len(distinct) for number, digest in enumerate(distinct)}
        return [[i for i in samples if half_of[self.digests[i]] == half] for half in (0, 1)]

    def _has_ranges(self, site: Site) -> bool:
        found = (seen.get(each.like) for seen in self._seen for each in site.operands)
        return all(each and each.magnitude <= dtypes.limits(dtypes.FP16)[1] for each in found)
