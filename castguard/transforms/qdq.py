"""Find the Q/DQ pairs that a model arrives with, and write a plan's pairs into a typed graph."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Literal, Self

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.dtypes import FP32, Array, DType
from castguard.base.formats.plan import QuantSpec
from castguard.graph import ops, walk
from castguard.graph.edit import Editor
from castguard.graph.products import CONVOLUTIONS
from castguard.graph.schemas import is_planned, slots_of
from castguard.graph.weights import Weight, convert_quickly, weight_of

# By node name, then by the index of the operand.
QuantizedOperands = Mapping[str, Mapping[int, QuantSpec]]
# A layer's weights: in 8 bits behind a DQ, as floats behind a pair, or as what that pair gives.
# The last is for trials, in which ONNX Runtime would dequantize the same weights in every run.
Storage = Literal["narrow", "paired", "folded"]
# The centres, factors and means of a layer's input channels.
_Vectors = Mapping[str, Array]


class Layer:
    """A convolution or matrix product with constant weights, seen by input and output channel."""

    def __init__(self, node: gs.Node, weight: Weight) -> None:
        self.node, self.weight, self.groups = node, weight, int(node.attrs.get("group", 1))
        # The weight's axis of output channels. The input channels are on the other of 0 and 1.
        self.out_axis = int(node.op != "Conv" and not node.attrs.get("transB"))
        self.channels = weight.shape[1 - self.out_axis] * self.groups
        # How many axes follow the channels, in the input and in the result.
        self.spatial_axes = len(weight.shape) - 2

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
        is_usual = len(weight.shape) > 2 if op in CONVOLUTIONS else len(weight.shape) == 2
        return cls(node, weight) if is_usual else None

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


def _constant(tensor: gs.Tensor) -> Weight | None:
    """Return a constant's values, also behind a Transpose, as a tied embedding is."""
    source = walk.source(tensor, {"Identity", *ops.CASTS})
    if (node := walk.producer_if(source, "Transpose")) is None:
        return weight_of(source) if isinstance(source, gs.Constant) else None
    if (inner := _constant(node.inputs[0])) is None:
        return None
    return inner.transposed(node.attrs.get("perm") or range(len(inner.shape))[::-1])


def is_quantizer(node: gs.Node) -> bool:
    return walk.op_of(node) in ops.QUANTIZING


def has_zero_point(node: gs.Node) -> bool:
    """Whether a Q or DQ has a zero point that is not known to be 0."""
    zero = walk.operand(node, 2) if is_quantizer(node) else None
    # Exporters pass a constant through an Identity, or a Cast to the quantized type.
    zero = zero and walk.source(zero, ("Identity", "Cast"))
    if isinstance(zero, gs.Constant):
        return bool(weight_of(zero).read().astype(FP32).any())
    return zero is not None


def tied_groups(nodes: Sequence[gs.Node]) -> list[list[gs.Node]]:
    """Return the sets of nodes that must share a type: a Q, its DQs, and what reads those.

    A Cast among them would hide the quantized layer from TensorRT.
    """

    def tied(node: gs.Node) -> list[gs.Node]:
        consumers = walk.consumers(node) if is_quantizer(node) else []
        return [*filter(is_quantizer, walk.producers(node)), *filter(is_planned, consumers)]

    return list(walk.connected(filter(is_quantizer, nodes), tied))


def insert_pairs(graph: gs.Graph, operands: QuantizedOperands, storage: Storage = "narrow") -> None:
    """Put a Q/DQ pair before each of `operands`, which are float tensors of the main graph."""
    if nodes := [node for node in graph.nodes if node.name in operands]:
        writer = _PairWriter(Editor(graph), storage)
        for node in nodes:
            writer.quantize(node, operands[node.name])
        writer.editor.finish()


def misfit(graph: gs.Graph, node: gs.Node, index: int, spec: QuantSpec) -> str | None:
    """Return why a node's operand cannot take this pair, or None if it can."""
    if index not in slots_of(node, dtypes.FP16, graph.opset).inputs:
        return "it has no such FP16 operand"
    if node not in graph.nodes:
        return "that node is in a nested graph"
    layer, tensor, size = Layer.of(node), node.inputs[index], spec.scale_values().size
    shape = layer.weight.shape if layer and index == 1 else tuple(tensor.shape or ())
    if spec.axis is not None and (size,) != shape[spec.axis :][:1]:
        return f"its scales are for a {'weight' if layer and index else 'tensor'} of another shape"
    for name, values in spec.vectors().items():
        if layer is None or index or values.size != layer.channels:
            return f"its {name} are not one for each input channel of a layer"
        if name == "centres" and layer.pads is None:
            return "its padding allows no centres"
    return None


class _PairWriter:
    def __init__(self, editor: Editor, storage: Storage) -> None:
        self.editor, self._storage = editor, storage
        # Readers of one tensor share its pair, unless they pad it differently.
        self._pairs: dict[tuple[gs.Tensor, QuantSpec, tuple[int, ...]], gs.Tensor] = {}

    def quantize(self, node: gs.Node, specs: Mapping[int, QuantSpec]) -> None:
        layer = Layer.of(node) if 1 in specs else None
        vectors = specs[0].vectors() if layer and 0 in specs else {}
        for index, spec in specs.items():
            if layer and index == 1:
                self._quantize_weights(layer, spec, vectors)
            else:
                node.inputs[index] = self._activation(node.inputs[index], spec, layer, vectors)

    def _activation(
        self, source: gs.Tensor, spec: QuantSpec, layer: Layer | None, vectors: _Vectors
    ) -> gs.Tensor:
        pads: tuple[int, ...] = ()
        if layer and layer.pads and "centres" in vectors:
            # The layer's own padding would come after the centring, and so not stand for zero.
            pads, layer.node.attrs["pads"] = layer.pads, [0] * len(layer.pads)
        # The means change only a bias, so a residual Add, which has none, shares its layer's pair.
        key = source, spec.model_copy(update={"means": None}), pads
        if key not in self._pairs:
            x, half = source, len(pads) // 2
            if pads:
                widths = np.array([0, 0, *pads[:half], 0, 0, *pads[half:]], np.int64)
                x = self._apply("Pad", x, "padded", widths)
            for op, name, result in (("Sub", "centres", "centred"), ("Mul", "factors", "smoothed")):
                if layer and name in vectors:
                    by_channel = vectors[name].reshape(-1, *[1] * layer.spatial_axes)
                    x = self._apply(op, x, result, by_channel.astype(x.dtype))
            self._pairs[key] = self._pair(x, spec, source.name)
        return self._pairs[key]

    def _apply(self, op: str, source: gs.Tensor, suffix: str, values: Array) -> gs.Tensor:
        editor, name = self.editor, f"{source.name}_{suffix}"
        constant = editor.constant(f"{name}_by", values, values.dtype)
        return editor.compute(editor.graph, op, [source, constant], name, source.dtype)

    def _pair(
        self, source: gs.Tensor, spec: QuantSpec, name: str, dtype: DType | None = None
    ) -> gs.Tensor:
        """Return `source` behind a Q and a DQ to `dtype`. What is narrow already needs no Q."""
        editor, dtype = self.editor, dtype or source.dtype
        scale = spec.scale_values().reshape(() if spec.axis is None else -1)
        parameters = [
            editor.constant(f"{name}_scale", scale, dtype),
            editor.constant(f"{name}_zero_point", np.zeros(scale.shape, spec.dtype), spec.dtype),
        ]
        attrs, narrow = spec.model_dump(include={"axis"}), source
        if source.dtype != spec.dtype:
            narrow = editor.variable(f"{name}_quantized", spec.dtype, source)
            editor.connect(editor.graph, "QuantizeLinear", [source, *parameters], narrow, **attrs)
        wide = editor.variable(f"{name}_dequantized", dtype, source)
        editor.connect(editor.graph, "DequantizeLinear", [narrow, *parameters], wide, **attrs)
        return wide

    def _quantize_weights(self, layer: Layer, spec: QuantSpec, vectors: _Vectors) -> None:
        """Replace a layer's weights, and correct its bias. Neither is computed until it is read."""
        node, shape, dtype = layer.node, layer.weight.shape, np.dtype(layer.node.inputs[1].dtype)
        scale = spec.scale_values().astype(FP32)
        scale = scale.reshape(-1, *[1] * (len(shape) - 1 - (spec.axis or 0) % len(shape)))

        @cache
        def rounded() -> tuple[Array, Array]:
            exact = layer.values(vectors.get("factors"))
            steps = exact / scale
            steps.clip(*dtypes.limits(spec.dtype), out=steps)
            narrow = (np.rint(steps) if dtypes.is_integer(spec.dtype) else steps).astype(spec.dtype)
            return narrow, _bias_correction(layer, exact, narrow.astype(FP32) * scale, vectors)

        name = node.inputs[1].name
        if self._storage == "narrow":
            weight = Weight(spec.dtype, shape, lambda: rounded()[0])
        else:
            weight = Weight(FP32, shape, lambda: rounded()[0].astype(FP32) * scale).astype(dtype)
        node.inputs[1] = self.editor.constant(f"{name}_quantized", weight)
        if self._storage != "folded":
            node.inputs[1] = self._pair(node.inputs[1], spec, name, dtype)
        if vectors.keys() - {"factors"} and node.op != "ConvTranspose":
            self._add_to_bias(layer, lambda: rounded()[1] * node.attrs.get("alpha", 1.0))

    def _add_to_bias(self, layer: Layer, correction: Callable[[], Array]) -> None:
        node, editor = layer.node, self.editor
        result, old = node.outputs[0], walk.operand(node, 2)
        shape, dtype = (layer.weight.shape[layer.out_axis],), np.dtype(result.dtype)
        name = f"{result.name}_bias"
        if node.op == "Conv" and not isinstance(old, gs.Variable):
            before = weight_of(old).read().astype(FP32) if isinstance(old, gs.Constant) else 0
            bias = Weight(FP32, shape, lambda: correction() + before).astype(dtype)
            node.inputs = [*node.inputs[:2], editor.constant(name, bias)]
        else:
            laid_out = (*shape, *[1] * layer.spatial_axes)
            bias = Weight(FP32, laid_out, lambda: correction().reshape(laid_out)).astype(dtype)
            raw = editor.replace_output(node, 0, f"{result.name}_uncorrected", dtype)
            editor.connect(editor.graph, "Add", [raw, editor.constant(name, bias)], result)


def _bias_correction(layer: Layer, exact: Array, rounded: Array, vectors: _Vectors) -> Array:
    """Return what centring takes from each output, and what rounding does on a mean input."""
    zeros, factors = np.zeros(layer.channels, FP32), vectors.get("factors", 1)
    centres, means = (vectors.get(name, zeros) * factors for name in ("centres", "means"))
    return layer.response(rounded, centres - means) + layer.response(exact, means)
