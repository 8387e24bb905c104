"""Probe whether each Q/DQ pair's scale fits its tensor, and whether a Cast shifts that scale."""

import math
from collections.abc import Iterator

import numpy as np
import onnx_graphsurgeon as gs

from castguard.analysis.ranges import Ranges
from castguard.base import dtypes
from castguard.base.dtypes import Array
from castguard.base.formats.probes import ScaleFit
from castguard.base.text import counted, listed, outward, rounded
from castguard.graph import ops, walk
from castguard.graph.weights import weight_of
from castguard.verify.diagnose.lockstep import Step
from castguard.verify.diagnose.pairing import DEQUANTIZE, QUANTIZE, Pairing
from castguard.verify.error import fit_scale, is_float_array, scaled

_MOST_SHIFT = 0.05
_MOST_FILL = 1.05
# An integer type then wastes two bits. A float type only loses its smallest values.
_LEAST_FILL = {False: 2.0**-2, True: 2.0**-8}
# A channel this far below the largest is dead, and any scale fits it.
_DEAD = 1e-4
# Calibration by entropy or percentile clips a few outliers on purpose.
_WORTH_A_WARNING = 0.01


def representable(step: Step) -> tuple[Array, Array, Array]:
    """Return the scales of a QuantizeLinear, and the least and greatest value of each."""
    assert step.node is not None
    scale, zero = (_operand(step, index).astype(float) for index in (1, 2))
    least, most = dtypes.limits(step.node.outputs[0].dtype or np.dtype(np.uint8))
    return scale, (least - zero) * scale, (most - zero) * scale


def per_element(node: gs.Node, per_scale: Array, shape: tuple[int, ...]) -> Array:
    """Reshape a figure for each of a QuantizeLinear's scales to broadcast over its input."""
    if per_scale.size == 1:
        return per_scale.reshape(())
    axis = node.attrs.get("axis", 1) % len(shape)
    if block := node.attrs.get("block_size"):
        return np.asarray(per_scale.take(np.arange(shape[axis]) // block, axis))
    return per_scale.reshape([-1 if index == axis else 1 for index in range(len(shape))])


def _per_scale(node: gs.Node, values: Array, scales: int, pick: np.ufunc) -> Array:
    axis = node.attrs.get("axis", 1) % max(values.ndim, 1)
    if scales > 1 and (block := node.attrs.get("block_size")):
        found = pick.reduceat(values, np.arange(0, values.shape[axis], block), axis)
    else:
        others = tuple(i for i in range(values.ndim) if scales == 1 or i != axis)
        found = pick.reduce(values, others)
    return np.array(found, float).reshape(-1)


def _operand(step: Step, index: int) -> Array:
    assert step.node is not None
    if (tensor := walk.operand(step.node, index)) is None:
        return np.zeros(())
    if isinstance(tensor, gs.Constant) and tensor.name not in step.inputs:
        return weight_of(tensor).read()
    # A computed FP8 zero point is opaque, and can only be zero.
    values = step.inputs[tensor.name]
    return values if isinstance(values, np.ndarray) else np.zeros(())


class ScaleWatch:
    """Rates each Q/DQ pair's scale. `ranges` are the reference's, over all samples."""

    def __init__(self, graph: gs.Graph, pairing: Pairing, ranges: Ranges | None) -> None:
        self._pairing, self._ranges = pairing, ranges
        quantizers = (node for node in walk.all_nodes(graph) if node.op == QUANTIZE)
        self._shifts = {cast: 0.0 for node in quantizers for cast in _casts_beside(node)}
        self._fits: dict[gs.Node, ScaleFit] = {}
        self._scales: dict[gs.Node, Array] = {}

    def see(self, step: Step) -> None:
        if (node := step.node) is None:
            return
        if node in self._shifts:
            self._shifts[node] = max(self._shifts[node], _shift_by(node, step))
        elif node.op == QUANTIZE and step.inputs.get(node.inputs[0].name, np.zeros(0)).size:
            fit = self._fit(node, step)
            if node not in self._fits or fit.fill > self._fits[node].fill:
                self._fits[node] = fit

    def rows(self) -> list[ScaleFit]:
        for node, fit in self._fits.items():
            shifts = [
                (max(self._shifts[cast], _rounding_of(self._scales[node], cast)), cast.name)
                for cast in _casts_beside(node)
            ]
            if shifts:
                fit.cast_shift, fit.cast = max(shifts)
                fit.shifted = fit.cast_shift > _MOST_SHIFT
        return list(self._fits.values())

    def _fit(self, node: gs.Node, step: Step) -> ScaleFit:
        scale, least, most = representable(step)
        self._scales[node] = scale
        values, widest = self._expected(node, step)
        floor, ceiling = (per_element(node, end, values.shape) for end in (least, most))
        slack = per_element(node, scale, values.shape) / 2
        clipped = np.count_nonzero((values < floor - slack) | (values > ceiling + slack))
        low, high = (_per_scale(node, values, scale.size, pick) for pick in (np.fmin, np.fmax))
        if scale.size == 1 and widest is not None:
            low, high = np.fmin(low, widest[0]), np.fmax(high, widest[1])
        scale, least, most = (each.reshape(-1) for each in (scale, least, most))
        fills = _fills(low, high, least, most)
        worst, reach = int(fills.argmax()), np.fmax(-low, high)
        if fills[worst] <= _MOST_FILL and isinstance(node.inputs[0], gs.Constant):
            worst = int(np.where(reach > _DEAD * reach.max(), fills, math.inf).argmin())
        dtype, fill = node.outputs[0].dtype, float(fills[worst])
        wastes = reach[worst] > 0 and fill < _LEAST_FILL[dtypes.is_float(dtype)]
        return ScaleFit(
            quantize=node.name,
            dequantize=next((consumer.name for consumer in _dequantizers(node)), None),
            tensor=node.inputs[0].name,
            type=dtypes.name_of(dtype),
            scales=scale.size,
            scale=scale[worst],
            representable=(least[worst], most[worst]),
            observed=outward(float(low[worst]), float(high[worst])),
            fill=rounded(fill),
            clipped=clipped / values.size,
            fit="clips" if fill > _MOST_FILL else "wastes" if wastes else "fits",
        )

    def _expected(self, node: gs.Node, step: Step) -> tuple[Array, tuple[float, float] | None]:
        """Return the reference's values where it has them, and their extent over all samples.

        A Q may stand in for a Relu, whose negative inputs it is meant to clip.
        """
        given, counterpart = step.inputs[node.inputs[0].name], step.outputs[0].counterpart
        if not is_float_array(counterpart) or counterpart.shape != given.shape:
            return given, None
        activated = np.maximum(given, 0) if counterpart.min() >= 0 else given
        exponent, _ = fit_scale(counterpart, activated)
        stats = self._ranges and self._ranges.of(self._pairing.tensors[node.outputs[0].name])
        if not stats or not stats.count:
            return scaled(counterpart, exponent), None
        stats = stats.scaled(exponent)
        return scaled(counterpart, exponent), (stats.minimum, stats.maximum)


def _fills(low: Array, high: Array, least: Array, most: Array) -> Array:
    with np.errstate(all="ignore"):
        excess = np.fmax(high - most, least - low) / np.fmax(-least, most)
        used = np.fmax(np.where(most > 0, high / most, 0), np.where(least < 0, low / least, 0))
    return np.where(excess > 0, 1 + excess, np.fmax(used, 0))


def _dequantizers(quantize: gs.Node) -> list[gs.Node]:
    return [consumer for consumer in walk.consumers(quantize) if consumer.op == DEQUANTIZE]


def _casts_beside(quantize: gs.Node) -> Iterator[gs.Node]:
    """Yield the float Casts before a Q, after its DQs, and on the way of their scales."""
    after = _dequantizers(quantize)
    before = [quantize.inputs[0], *(node.inputs[1] for node in (quantize, *after))]
    near = [node for tensor in before for node in tensor.inputs]
    near += (node for dequantize in after for node in walk.consumers(dequantize))
    return filter(ops.is_float_cast, dict.fromkeys(near))


def _shift_by(cast: gs.Node, step: Step) -> float:
    """Return how far a Cast moves a scale, or the largest magnitude that sets a scale."""
    before, after = step.inputs[cast.inputs[0].name], step.outputs[0].value
    is_scale = any(
        consumer.op in (QUANTIZE, DEQUANTIZE) and consumer.inputs[1] is cast.outputs[0]
        for consumer in walk.consumers(cast)
    )
    if not is_scale:
        before, after = (np.abs(values).max(initial=0) for values in (before, after))
    return _largest_change(before, after)


def _rounding_of(scale: Array, cast: gs.Node) -> float:
    """Return how far a scale is from a value of the Cast's low-precision type."""
    types = dtypes.LOW_PRECISION & {cast.inputs[0].dtype, cast.outputs[0].dtype}
    return max((_largest_change(scale, dtypes.convert(scale, t)) for t in types), default=0.0)


def _largest_change(before: Array, after: Array) -> float:
    with np.errstate(all="ignore"):
        change = np.abs(np.array(after, float) / np.array(before, float) - 1)
    return float(np.fmax.reduce(change, axis=None, initial=0))


def scale_warnings(fits: list[ScaleFit]) -> Iterator[str]:
    clipping = [fit for fit in fits if fit.fit == "clips" and fit.clipped > _WORTH_A_WARNING]
    shifted = [fit for fit in fits if fit.shifted]
    groups = {
        "clipped, since the scale is too small": clipping,
        "coarse, since the scale is too large": [fit for fit in fits if fit.fit == "wastes"],
        f"off, since a Cast shifts the scale by more than {_MOST_SHIFT:.0%}": shifted,
    }
    for trouble, members in groups.items():
        if members:
            names = listed((fit.quantize for fit in members), 3)
            yield f"At {counted(len(members), 'Q/DQ pair')}, values are {trouble}: {names}."
