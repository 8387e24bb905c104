"""Where Q/DQ pairs go and with which scales, and writing them into a typed graph."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx
import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.dtypes import FP16, FP32, Array, DType
from castguard.graph import importer, ops, walk
from castguard.graph.edit import Editor
from castguard.graph.rounding import convert_quickly
from castguard.graph.weights import Weight, weight_of

FORMATS: dict[str, DType] = {"int8": np.dtype(np.int8), "fp8": np.dtype(ml_dtypes.float8_e4m3fn)}


@dataclass(frozen=True, eq=False)
class Pair:
    """A symmetric Q and DQ. The scale is FP16; with an `axis`, there is one for each channel."""

    scale: Array
    axis: int | None

    def apply(self, values: Array, dtype: DType) -> Array:
        """What the Q and then the DQ make of FP16 values."""
        trailing = 0 if self.axis is None else values.ndim - 1 - self.axis % values.ndim
        scale = self.scale.astype(FP32).reshape(self.scale.shape + (1,) * trailing)
        steps = (values / scale).clip(*dtypes.limits(dtype))
        narrow = (np.rint(steps) if dtypes.is_integer(dtype) else steps).astype(dtype)
        return convert_quickly(np.asarray(narrow.astype(FP32) * scale), FP16)


# By node name, then by the position of the input that the pair goes in front of.
Sites = dict[str, dict[int, Pair]]


def read_sites(model: onnx.ModelProto) -> Sites:
    """The pairs of a quantizer's FP32 result. Nodes that share a pair there share a `Pair`."""
    sites: Sites = {}
    for node in importer.import_model(model).nodes:
        if node.op != "DequantizeLinear" or not isinstance(scale := node.inputs[1], gs.Constant):
            continue
        values = weight_of(scale).read()
        axis = node.attrs.get("axis", 1) if values.size > 1 else None
        pair = Pair(_rounded_up(values.reshape(() if axis is None else -1)), axis)
        for consumer in walk.consumers(node):
            places = [i for i, tensor in enumerate(consumer.inputs) if tensor is node.outputs[0]]
            if walk.op_of(consumer) not in ops.SHAPE_READERS:
                sites.setdefault(consumer.name, {}).update(dict.fromkeys(places, pair))
    return sites


def _rounded_up(scale: Array) -> Array:
    """In FP16, a scale rounded down would clip, and one rounded to zero would give NaN."""
    rounded = dtypes.convert(scale, FP16)
    is_short = (rounded < scale) | (rounded == 0)
    with np.errstate(over="ignore"):
        return np.where(is_short, np.nextafter(rounded, np.float16(np.inf)), rounded)


def insert_pairs(
    graph: gs.Graph, sites: Sites, dtype: DType, folded: dict[Pair, Weight] | None = None
) -> None:
    """Put a Q/DQ pair before each input at `sites`, an FP16 tensor of the main graph.

    With `folded`, a weight is replaced by what its pair gives, which is kept there. That is for
    trials, in which ONNX Runtime would spend most of its time quantizing the same weights.
    """
    editor = Editor(graph)
    quantized: dict[tuple[gs.Tensor, Pair], gs.Tensor] = {}
    for node in list(graph.nodes):
        for index, pair in sites.get(node.name, {}).items():
            source = node.inputs[index]
            if folded is not None and isinstance(source, gs.Constant):
                if pair not in folded:
                    folded[pair] = Weight.of(pair.apply(weight_of(source).read(), dtype))
                quantized[source, pair] = editor.constant(f"{source.name}_folded", folded[pair])
            elif (source, pair) not in quantized:
                quantized[source, pair] = _add_pair(editor, source, pair, dtype)
            node.inputs[index] = quantized[source, pair]
    editor.finish()


def _add_pair(editor: Editor, source: gs.Tensor, pair: Pair, dtype: DType) -> gs.Tensor:
    name = source.name
    parameters = [
        editor.constant(f"{name}_scale", pair.scale, FP16),
        editor.constant(f"{name}_zero_point", np.zeros(pair.scale.shape, dtype), dtype),
    ]
    attrs = {} if pair.axis is None else {"axis": pair.axis}
    narrow = editor.variable(f"{name}_quantized", dtype, source)
    wide = editor.variable(f"{name}_dequantized", FP16, source)
    editor.connect(editor.graph, "QuantizeLinear", [source, *parameters], narrow, **attrs)
    editor.connect(editor.graph, "DequantizeLinear", [narrow, *parameters], wide, **attrs)
    return wide
