"""Find the Q/DQ pairs that a model arrives with, and write a plan's pairs into a typed graph."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.dtypes import FP16, FP32, Array
from castguard.base.formats.plan import QuantSpec
from castguard.graph import ops, walk
from castguard.graph.edit import Editor
from castguard.graph.schemas import is_planned
from castguard.graph.weights import Weight, convert_quickly, weight_of

# By node name, then by the index of the operand.
QuantizedOperands = Mapping[str, Mapping[int, QuantSpec]]
# By node name and operand: a weight as its Q/DQ pair returns it.
FoldedWeights = dict[tuple[str, int], Weight]


def is_quantizer(node: gs.Node) -> bool:
    return walk.op_of(node) in ops.QUANTIZING


def tied_groups(nodes: Sequence[gs.Node]) -> list[list[gs.Node]]:
    """Return the sets of nodes that must share a type: a Q, its DQs, and what reads those.

    A Cast among them would hide the quantized layer from TensorRT.
    """

    def tied(node: gs.Node) -> list[gs.Node]:
        consumers = walk.consumers(node) if is_quantizer(node) else []
        return [*filter(is_quantizer, walk.producers(node)), *filter(is_planned, consumers)]

    groups: list[list[gs.Node]] = []
    seen: set[gs.Node] = set()
    for node in filter(is_quantizer, nodes):
        if node not in seen:
            groups.append(walk.reachable([node], tied))
            seen.update(groups[-1])
    return groups


def insert_pairs(
    graph: gs.Graph, operands: QuantizedOperands, folded: FoldedWeights | None = None
) -> None:
    """Put a Q/DQ pair before each of `operands`, which are FP16 tensors of the main graph.

    With `folded`, a weight is replaced by what its pair gives, which is cached there. That is for
    trials, in which ONNX Runtime would spend most of its time quantizing the same weights.
    """
    if not operands:
        return
    editor = Editor(graph)
    results: dict[tuple[gs.Tensor, QuantSpec], gs.Tensor] = {}
    for node in list(graph.nodes):
        for index, spec in operands.get(node.name, {}).items():
            source, key = node.inputs[index], (node.name, index)
            if folded is not None and isinstance(source, gs.Constant):
                if key not in folded:
                    folded[key] = Weight.of(_quantize_dequantize(weight_of(source).read(), spec))
                results[source, spec] = editor.constant(f"{source.name}_folded", folded[key])
            elif (source, spec) not in results:
                results[source, spec] = _add_pair(editor, source, spec)
            node.inputs[index] = results[source, spec]
    editor.finish()


def scales_for(spec: QuantSpec, shape: tuple[int, ...]) -> Array:
    """Return the scales as ONNX lays them out for a tensor. Raises ValueError if they misfit."""
    if spec.axis is None or not shape:
        return spec.scale_values().reshape(() if spec.axis is None else -1)
    axis = np.lib.array_utils.normalize_axis_index(spec.axis, len(shape))
    if spec.block_size is None:
        return spec.scale_values().reshape(shape[axis])
    blocks = -(-shape[axis] // spec.block_size)
    return spec.scale_values().reshape(*shape[:axis], blocks, *shape[axis + 1 :])


def _quantize_dequantize(values: Array, spec: QuantSpec) -> Array:
    """Return what a Q and then a DQ make of FP16 values."""
    scale = scales_for(spec, values.shape).astype(FP32)
    if spec.axis is not None and spec.block_size:
        scale = scale.take(np.arange(values.shape[spec.axis]) // spec.block_size, spec.axis)
    elif spec.axis is not None:
        scale = scale.reshape(-1, *[1] * (values.ndim - 1 - spec.axis % values.ndim))
    steps = (values / scale).clip(*dtypes.limits(spec.dtype))
    narrow = (np.rint(steps) if dtypes.is_integer(spec.dtype) else steps).astype(spec.dtype)
    return convert_quickly(np.asarray(narrow.astype(FP32) * scale), FP16)


def _add_pair(editor: Editor, source: gs.Tensor, spec: QuantSpec) -> gs.Tensor:
    name = source.name
    scale = scales_for(spec, weight_of(source).shape if isinstance(source, gs.Constant) else ())
    parameters = [
        editor.constant(f"{name}_scale", scale, FP16),
        editor.constant(f"{name}_zero_point", np.zeros(scale.shape, spec.dtype), spec.dtype),
    ]
    attrs = spec.model_dump(include={"axis", "block_size"})
    narrow = editor.variable(f"{name}_quantized", spec.dtype, source)
    wide = editor.variable(f"{name}_dequantized", FP16, source)
    editor.connect(editor.graph, "QuantizeLinear", [source, *parameters], narrow, **attrs)
    editor.connect(editor.graph, "DequantizeLinear", [narrow, *parameters], wide, **attrs)
    return wide
