"""Choose powers of two that make tensors fit, and apply them. FP32 results stay exactly the same.

One forward sweep tracks the exponent that each tensor really has. A weight, a bias or a norm's
epsilon absorbs a change of exponent for free. Where nothing can, a Mul by a power of two does.

    x -> MatMul(W) -> Add(x) -> LayerNorm(eps)
    x -> Mul(2^-9) -> MatMul(W) -> Add -> LayerNorm(eps * 2^-18)
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass
from typing import NamedTuple

import onnx_graphsurgeon as gs

from castguard.analysis.casts import FAR_INSIDE
from castguard.analysis.ranges import Limits, Ranges
from castguard.analysis.stress.results import MASKING
from castguard.base import dtypes
from castguard.base.dtypes import FP32
from castguard.base.findings import Finding
from castguard.base.options import OLDEST_OPSET
from castguard.base.text import counted
from castguard.graph import edit, ops, walk
from castguard.graph.weights import scalar_of, weight_of
from castguard.pipeline.base import Context, Pass, Scales, warning
from castguard.transforms.guards import Guards
from castguard.transforms.masks import find_masks
from castguard.transforms.qdq import tied_groups

_POWERS = {"Sqrt": 0.5, "Reciprocal": -1.0}

# For a node: the exponent that it needs on each input (0 if not listed), and that of its outputs.
Demand = tuple[dict[int, int], int]
# Binades to keep between a typical value and the subnormals.
_LOW_END_COMFORT = 4
# The most scaled-down stress input may lose this many bits to the subnormals. No stress range
# may push the calibration data nearer to them than this.
_BITS_TO_SPARE = 2
# Keeps squares and epsilons of scaled values inside FP32's own range, where scaling is exact.
_MOST = 40


class Rescale(Pass):
    name = "rescale"
    provides = (Scales, Guards)
    preserves = (Ranges,)

    def run(self, graph: gs.Graph, context: Context) -> Iterator[Finding]:
        if graph.opset < OLDEST_OPSET:
            yield warning(f"Nothing is rescaled below opset {OLDEST_OPSET}; run `prepare` first.")
            return
        ranges, limits = context.stressed_ranges(graph), context.limits
        windows, state = Windows(ranges, limits), context.options.state
        if context.replayed_plan is not None:
            scales = context.replayed_plan.scales
        else:
            bare = context.guards.stripped(graph) if context.guards.items else graph
            masks = find_masks(bare, ranges, limits.dtype, limits.largest)
            fixed, every_stream = {*state, *state.values()}, not context.target.computes_fp32
            scales = choose_scales(bare, windows, masks.tensors, fixed, every_stream)
        # A Mul after a DQ would hide the quantized layer from TensorRT.
        quantized = {node.name for group in tied_groups(walk.all_nodes(graph)) for node in group}
        # A guard may no longer be needed afterwards.
        if is_guarded := bool(scales and context.guards.items):
            edit.replace_contents(graph, context.guards.stripped(graph))
        rescaler = Rescaler(graph, scales, windows, quantized)
        if multiplications := rescaler.run():
            context.target.adapt_constants(graph)
        if is_guarded:
            context.give(context.guard_policy.apply(graph, ranges)[0])
        earlier = context.get(Scales) or Scales()
        context.give(Scales(earlier.exponents | scales, earlier.nodes | set(rescaler.changed)))
        for node in walk.all_nodes(graph):
            if ops.is_bilinear(node) and (exponent := rescaler.changed.get(node.name)):
                yield Finding(f"Its result is scaled by 2^{exponent}.", node.name)
        if rescaler.changed:
            changed = counted(len(rescaler.changed), "node")
            added = counted(multiplications, "added Mul")
            yield Finding(f"Scaled values pass through {changed}, with {added}.")


class Window(NamedTuple):
    """The exponents e for which a tensor times 2**e fits the format."""

    low: int = -_MOST
    high: int = _MOST

    def contains(self, exponent: int) -> bool:
        return self.low <= exponent <= self.high

    def nearest(self, wanted: int, limits: Limits) -> int:
        """Return `wanted` if it fits, or else the nearest exponent that is well inside."""
        if self.contains(wanted) or self.low > self.high:
            return wanted
        low, high = self.low + _LOW_END_COMFORT, self.high - _spare(limits)
        return min(max(wanted, low), high) if low <= high else (self.low + self.high) // 2


def _spare(limits: Limits) -> int:
    """Return the binades beyond the headroom that spare a Cast its guard."""
    return max(math.ceil(math.log2(FAR_INSIDE / limits.headroom)), 0)


@dataclass(frozen=True)
class Windows:
    """Finds the exponents that make tensors fit the format, from their ranges."""

    ranges: Ranges
    limits: Limits

    def of(self, tensor: gs.Tensor) -> Window:
        return self._narrowed(self._calibrated([tensor]), [tensor])

    def exponent_for(self, stream: list[gs.Tensor], is_cast: bool) -> int:
        """Return the best exponent for tensors that must share one.

        If the stream `is_cast` down from FP32, it gets so much room that this needs no guard.
        """
        operands = [t for t in stream if any(map(ops.is_bilinear, (*t.inputs, *t.outputs)))]
        everywhere, at_products = self._calibrated(stream), self._calibrated(operands)
        least = (everywhere if everywhere.low <= everywhere.high else at_products).low
        everywhere = self._narrowed(everywhere, stream)
        at_products = self._narrowed(at_products, operands)
        if is_cast and everywhere.low <= (roomy := everywhere.high - _spare(self.limits)) < 0:
            return roomy
        if at_products.contains(0) and everywhere.high >= 0:
            return 0
        # If no scale suits all, serve the heavy ops; the plan keeps the rest in FP32.
        window = everywhere if everywhere.low <= everywhere.high else at_products
        exponent = window.nearest(0, self.limits)
        if exponent < 0 and any(ops.traits_of(n).normalization for t in stream for n in t.outputs):
            # Some kernels square a norm's input in its own type. Scaling is free, so allow for it.
            squarable = window.high - math.ceil(math.log2(self.limits.top) / 2)
            return min(exponent, max(squarable, least + _LOW_END_COMFORT))
        return exponent

    def _calibrated(self, tensors: list[gs.Tensor]) -> Window:
        """Return the window in which all these tensors fit on the calibration data."""
        (low, high), limits = Window(), self.limits
        for tensor in tensors:
            if (stats := self.ranges.of(tensor)) and stats.typical:
                largest = limits.top if isinstance(tensor, gs.Constant) else limits.largest
                low = max(low, math.ceil(math.log2(limits.smallest) - math.log2(stats.typical)))
                high = min(high, math.floor(math.log2(largest) - math.log2(stats.magnitude)))
        return Window(low, high)

    def _narrowed(self, window: Window, tensors: list[gs.Tensor]) -> Window:
        """Narrow a window to fit the stress ranges too, as far as it has room for them."""
        (low, high), top = window, self.limits.top
        every = [stats for tensor in tensors if (stats := self.ranges.tensors.get(tensor.name))]
        peaks: dict[tuple[str, str], float] = {}
        for each in (each for stats in every for each in stats.stress_ranges):
            key = each.kind, each.label
            peaks[key] = max(peaks.get(key, 0), each.magnitude)
        saturated = (("masked", peak) for t in tensors for peak in self._if_saturated(t))
        for kind, peak in (*((kind, peak) for (kind, _), peak in peaks.items()), *saturated):
            spare = 2 * _LOW_END_COMFORT if kind == "extreme" else _BITS_TO_SPARE
            if peak and (fitting := math.floor(math.log2(top / peak))) >= min(low + spare, 0):
                high = min(high, fitting)
        if tiny := [stats.scaled_down_rms for stats in every if stats.scaled_down_rms]:
            wanted = math.ceil(math.log2(self.limits.smallest / min(tiny))) - _BITS_TO_SPARE
            low = max(low, min(wanted, high))
        return Window(low, high)

    def _if_saturated(self, result: gs.Tensor) -> Iterator[float]:
        """Yield a product's peaks for when a mask that is too large for any scale saturates."""
        observed, top = self.ranges.tensors, self.limits.top
        producer, stats = walk.producer(result), observed.get(result.name)
        if producer is None or stats is None or not ops.is_bilinear(producer):
            return
        masked = (each for each in stats.stress_ranges if each.kind in MASKING)
        peaks = {each.label: each.magnitude for each in masked}
        for operand in filter(None, (observed.get(t.name) for t in producer.inputs[:2])):
            for each in operand.stress_ranges:
                if each.label in peaks and each.magnitude > top:
                    yield peaks[each.label] * top / each.magnitude


class Rescaler:
    """Applies exponents to a graph. The `untouched` nodes read and write unscaled values."""

    def __init__(
        self, graph: gs.Graph, scales: Mapping[str, int], windows: Windows, untouched: Set[str]
    ) -> None:
        self._editor, self._untouched = edit.Editor(graph), untouched
        self._scales, self._windows, self._ranges = scales, windows, windows.ranges
        self._home = {t: scope for scope in walk.all_graphs(graph) for t in scope.inputs}
        self._exponent: dict[gs.Tensor, int] = {}
        self._versions: dict[tuple[gs.Tensor, int], gs.Tensor] = {}
        # By name: the nodes that now read or write scaled values, with their outputs' exponent.
        self.changed: dict[str, int] = {}

    def run(self) -> int:
        """Apply the scales in place. Returns the number of Mul nodes that it had to add."""
        for scope, node in list(walk.scoped_nodes(self._editor.graph)):
            self._home.update(dict.fromkeys(node.outputs, scope))
            needs, result = ({}, 0) if node.name in self._untouched else self._demand(node)
            for index, tensor in enumerate(list(node.inputs)):
                if (version := self._at(tensor, needs.get(index, 0))) is not tensor:
                    node.inputs[index] = version
            if result or (any(needs.values()) and walk.op_of(node) not in ops.SHAPE_READERS):
                self.changed[node.name] = result
            for index, output in enumerate(list(node.outputs)):
                if result and output.name and output.dtype == FP32:
                    self._scale_output(node, index, result)
        if self.changed:
            self._editor.finish()
        return sum(bool(node.outputs) for node in self._editor.added)

    def _scale_output(self, node: gs.Node, index: int, exponent: int) -> None:
        output = node.outputs[index]
        scaled = self._editor.replace_output(node, index, f"{output.name}_scaled", FP32)
        self._ranges.derive(scaled, output, exponent)
        self._exponent[output], self._versions[output, exponent] = exponent, scaled
        if output in self._editor.interface:
            self._at(output, 0)

    def _has(self, tensor: gs.Tensor) -> int:
        return self._exponent.get(tensor, 0)

    def _at(self, tensor: gs.Tensor, exponent: int) -> gs.Tensor:
        """Return `tensor` times 2**exponent, adding a Mul or a scaled constant if needed."""
        has, editor = self._has(tensor), self._editor
        if exponent == has == 0:
            return tensor
        if (tensor, exponent) not in self._versions:
            name = f"{tensor.name}_scaled"
            if isinstance(tensor, gs.Constant):
                version: gs.Tensor = editor.constant(name, weight_of(tensor).scaled(exponent))
            else:
                version = editor.variable(name, FP32, tensor) if exponent else tensor
                factor = editor.constant(f"{name}_factor", 2.0 ** (exponent - has), FP32)
                editor.connect(self._home[tensor], "Mul", [self._at(tensor, has), factor], version)
            self._ranges.derive(version, tensor, exponent)
            self._versions[tensor, exponent] = version
        return self._versions[tensor, exponent]

    def _demand(self, node: gs.Node) -> Demand:
        op = walk.op_of(node)
        if op in ops.SHAPE_READERS:
            return {0: self._has(node.inputs[0])}, 0
        if places := _scaled_alike(node):
            operands = (node.inputs[index] for index in places)
            arriving = {self._has(t) for t in operands if isinstance(t, gs.Variable)}
            passing = arriving.pop() if len(arriving) == 1 else 0
            exponent = self._scales.get(node.outputs[0].name, passing)
            return dict.fromkeys(places, exponent), exponent
        if any(tensor.dtype != FP32 for tensor in (*node.inputs[:1], *node.outputs[:1])):
            return {}, 0
        if ops.is_bilinear(node) or op in ("Mul", "Div"):
            return self._product(node)
        norm = ops.traits_of(node).normalization
        # A norm's further outputs, such as its mean, would need exponents of their own.
        if norm and not any(tensor.name for tensor in node.outputs[1:]):
            return self._normalization(node, norm)
        if op == "LpNormalization":
            return {0: self._has(node.inputs[0])}, 0
        power = scalar_of(node.inputs[1]) if op == "Pow" else _POWERS.get(op)
        if power in (2, 0.5, -0.5, -1) and (self._has(node.inputs[0]) * power) % 1 == 0:
            return {0: self._has(node.inputs[0])}, int(self._has(node.inputs[0]) * power)
        return {}, 0

    def _product(self, node: gs.Node) -> Demand:
        """Choose a product's exponents. One factor, a constant if possible, absorbs the change."""
        is_heavy = ops.is_bilinear(node)
        factors, output = node.inputs[:2], node.outputs[0]
        signs = (1, -1 if node.op == "Div" else 1)
        scales = self._scales if is_heavy else {}
        exponents = [scales.get(tensor.name, self._has(tensor)) for tensor in factors]
        natural = exponents[0] + signs[1] * exponents[1]
        constants = [i for i, tensor in enumerate(factors) if isinstance(tensor, gs.Constant)]
        # A scalar is often an algorithm's own, as in 1 / rms: leave it, and the scales cancel.
        absorbs = bool(constants) and not (node.op == "Div" and constants == [0])
        drifts = not absorbs and (not is_heavy or self._windows.of(output).contains(natural))
        wanted = self._scales.get(output.name, natural if drifts else 0)
        for index in constants[-1:] or (0, 1):
            missing = wanted - exponents[0] - signs[1] * exponents[1]
            if not (missing or (is_heavy and constants)):
                break
            exact = exponents[index] + signs[index] * missing
            fitting = self._windows.of(factors[index]).nearest(exact, self._windows.limits)
            result = wanted + signs[index] * (fitting - exact)
            is_last = bool(constants) or index == 1
            must_be_exact = is_last and not self._windows.of(output).contains(result)
            exponents[index] = exact if must_be_exact else fitting
        result = exponents[0] + signs[1] * exponents[1]
        # The third input of a Gemm or Conv is added to the product.
        return {0: exponents[0], 1: exponents[1], 2: result}, result

    def _normalization(self, node: gs.Node, norm: ops.Normalization) -> Demand:
        """Choose a norm's exponents. Epsilon absorbs the data's; scale and bias set the rest."""
        data = ops.given_inputs(node, norm.data)
        arriving = min(filter(None, (self._has(node.inputs[i]) for i in data)), default=0)
        result = self._scales.get(node.outputs[0].name, 0)
        epsilon = node.attrs.get("epsilon", norm.default_epsilon) * 4.0**arriving
        if 0 < epsilon < dtypes.smallest_normal(FP32):
            arriving = 0
        elif arriving:
            node.attrs["epsilon"] = epsilon
        needs = {index: power * arriving for index, power in norm.statistics.items()}
        needs |= dict.fromkeys(data, arriving)
        return needs | dict.fromkeys(ops.given_inputs(node, norm.affine), result), result


def _scaled_alike(node: gs.Node) -> list[int]:
    """Return the inputs that must share a scale, which the FP32 outputs then have too."""
    homogeneous = ops.traits_of(node).homogeneous_inputs
    given = ops.given_inputs(node, homogeneous) if homogeneous else ops.carried_inputs(node)
    tensors = [*(node.inputs[i] for i in given), *node.outputs[:1]]
    return given if all(tensor.dtype == FP32 for tensor in tensors) else []


def choose_scales(
    graph: gs.Graph, windows: Windows, ignored: Set[str], fixed: Set[str], every_stream: bool
) -> dict[str, int]:
    """Choose an exponent for each stream that a heavy op touches and that does not fit.

    A stream is a set of tensors that must share a scale, such as a whole residual stream.
    The ranges of `ignored` tensors do not count, and a stream with a `fixed` one is left alone.
    With `every_stream`, one that overflows is scaled even if no heavy op touches it.
    """
    scales: dict[str, int] = {}
    nodes = walk.all_nodes(graph)
    heavy = (node for node in nodes if walk.op_of(node) in ops.HEAVY or walk.bodies(node))
    computed = {t for node in walk.reachable(heavy, walk.consumers) for t in node.outputs}
    starts: list[gs.Tensor] = []
    for node in nodes:
        if ops.is_bilinear(node):
            starts += (*node.inputs[:2], *node.outputs)
        elif every_stream:
            starts += node.outputs
    for stream in _streams(t for t in starts if isinstance(t, gs.Variable) and t.dtype == FP32):
        if fixed.isdisjoint(tensor.name for tensor in stream):
            counted = [tensor for tensor in stream if tensor.name not in ignored]
            if exponent := windows.exponent_for(counted, computed.isdisjoint(stream)):
                scales.update({tensor.name: exponent for tensor in stream})
    for table in walk.all_constants(graph) if scales else ():
        # Consumers that disagree would each get a copy. A Mul on the rows in use costs far less.
        picked = [n.outputs[0].name for n in table.outputs if walk.op_of(n) == "Gather"]
        is_disputed = len({scales.get(n.outputs[0].name, 0) for n in table.outputs}) > 1
        if picked and is_disputed and windows.of(table).contains(0):
            for name in picked:
                scales.pop(name, None)
    return scales


def _streams(starts: Iterable[gs.Tensor]) -> Iterator[list[gs.Tensor]]:
    visited: set[gs.Node] = set()

    def neighbours(tensor: gs.Tensor) -> Iterator[gs.Tensor]:
        for node in (*tensor.inputs, *tensor.outputs):
            if node not in visited and (places := _scaled_alike(node)):
                members = [node.inputs[index] for index in places]
                members += (each for each in node.outputs if each.dtype == FP32)
                if tensor in members:
                    visited.add(node)
                    yield from (each for each in members if isinstance(each, gs.Variable))

    return walk.connected(starts, neighbours)
