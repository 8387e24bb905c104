"""Convolutions and matrix products with constant weights, seen by input and output channel."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base.dtypes import FP32, Array
from castguard.graph import ops, walk
from castguard.graph.products import CONVOLUTIONS
from castguard.graph.weights import Weight, convert_quickly, weight_of


@dataclass(frozen=True)
class Layer:
    node: gs.Node
    weight: Weight
    # The weight's axis of output channels. The input channels are on the other of 0 and 1.
    out_axis: int

    @classmethod
    def of(cls, node: gs.Node) -> Self | None:
        """Return the node as a layer, if it multiplies an activation by constant weights."""
        op, attrs = walk.op_of(node), node.attrs
        if op not in ops.PRODUCTS or isinstance(node.inputs[0], gs.Constant) or attrs.get("transA"):
            return None
        if (weight := _constant(node.inputs[1])) is None or not weight.size:
            return None
        if op == "ConvTranspose" and attrs.get("group", 1) > 1:
            return None
        is_usual = op in CONVOLUTIONS or len(weight.shape) == 2
        return (
            cls(node, weight, int(op != "Conv" and not attrs.get("transB"))) if is_usual else None
        )

    @property
    def groups(self) -> int:
        return int(self.node.attrs.get("group", 1))

    @property
    def channels(self) -> int:
        """The number of input channels."""
        return self.weight.shape[1 - self.out_axis] * self.groups

    @property
    def spatial_axes(self) -> int:
        """How many axes follow the channels, in the input and in the result."""
        return len(self.weight.shape) - 2

    @property
    def pads(self) -> tuple[int, ...] | None:
        """The zeros around the input. None if a Pad cannot stand for them."""
        attrs = self.node.attrs
        if self.node.op == "ConvTranspose" or attrs.get("auto_pad", "").startswith("SAME"):
            return None
        return tuple(attrs["pads"]) if any(attrs.get("pads", ())) else ()

    def values(self, factors: Array | None = None) -> Array:
        """Return the weights in FP32, for an input whose channels are multiplied by `factors`."""
        values = convert_quickly(self.weight.read(), FP32)
        return values if factors is None else values * self.along_inputs(1 / factors.astype(FP32))

    def along_inputs(self, by_channel: Array) -> Array:
        """Lay out a value for each input channel so that it broadcasts against the weights."""
        rows = by_channel.reshape(self.groups, -1)
        if self.groups > 1:
            rows = rows.repeat(self.weight.shape[0] // self.groups, 0)
        laid_out = rows.T if self.out_axis else rows
        return laid_out.reshape(*laid_out.shape, *[1] * self.spatial_axes)

    def response(self, weights: Array, by_channel: Array) -> Array:
        """Return each output channel's result for an input that is constant in each channel."""
        laid_out, axes = self.along_inputs(by_channel), range(weights.ndim)
        result: Array = np.einsum(weights, axes, laid_out, axes, [self.out_axis])
        return result

    @property
    def summed_axes(self) -> tuple[int, ...]:
        """The axes of the weights that go into one output channel."""
        return tuple(axis for axis in range(len(self.weight.shape)) if axis != self.out_axis)


def _constant(tensor: gs.Tensor) -> Weight | None:
    """Return a constant's values, also behind a Transpose, as a tied embedding is."""
    source = walk.source(tensor, {"Identity", *ops.CASTS})
    if (node := walk.producer_if(source, "Transpose")) is None:
        return weight_of(source) if isinstance(source, gs.Constant) else None
    if (inner := _constant(node.inputs[0])) is None:
        return None
    order = node.attrs.get("perm") or range(len(inner.shape))[::-1]
    shape = tuple(inner.shape[axis] for axis in order)
    return Weight(inner.dtype, shape, lambda: np.transpose(inner.read(), order))
