"""Convert a graph to another opset.

ONNX's version converter misses some ops whose meaning changed. Each of those is first rewritten,
in its old opset, to a form that means the same in the new one.
"""

import onnx
import onnx_graphsurgeon as gs
from onnx.shape_inference import InferenceError
from onnx.version_converter import ConvertError, convert_version

from castguard.base.dtypes import FP32, INT64
from castguard.base.errors import GraphError
from castguard.base.text import one_line
from castguard.graph import edit, ir, protobuf, walk
from castguard.graph.canonicalize import canonicalize, correct_output_shapes
from castguard.graph.weights import weight_of

_PLUGINS = "castguard.plugins"
_CONVERTER_ERRORS = (RuntimeError, ValueError, TypeError, IndexError, ConvertError, InferenceError)


def convert_opset(graph: gs.Graph, version: int) -> None:
    """Convert in place. Raises GraphError, and changes nothing, if an op has no such version."""
    try:
        _spell_out_old_meanings(explicit := edit.clone(graph), version)
        # The converter passes over other domains, and TensorRT's plugins often name none.
        for node in walk.all_nodes(explicit):
            if not node.domain and not onnx.defs.has(node.op):
                node.domain = _PLUGINS
        try:
            converted = _converted(explicit, version)
        except _CONVERTER_ERRORS:
            # The converter stops at a wrong declared shape, which runtimes forgive.
            for tensor in walk.all_tensors(explicit):
                if isinstance(tensor, gs.Variable) and tensor not in explicit.inputs:
                    tensor.shape = None
            converted = _converted(explicit, version)
    except _CONVERTER_ERRORS as error:
        raise GraphError(one_line(str(error).rpartition("failed: ")[2])) from error
    for node in walk.all_nodes(converted):
        if node.domain == _PLUGINS:
            node.domain = None
    if graph.opset < 11 <= version:
        _keep_old_resize_meaning(converted)
    edit.adopt(graph, converted)
    correct_output_shapes(graph)


def _converted(graph: gs.Graph, version: int) -> gs.Graph:
    model, set_aside = protobuf.export_weights_as_inputs(graph, typed=True)
    return canonicalize(protobuf.import_model(convert_version(model, version), set_aside))


def _spell_out_old_meanings(graph: gs.Graph, version: int) -> None:
    """Rewrite the ops of `graph` that would change their meaning in opset `version`."""
    editor = edit.Editor(graph)
    for node in walk.all_nodes(graph):
        op = walk.op_of(node)
        if graph.opset < 7 <= version and not node.domain:
            _align_broadcast(editor, node)
        if graph.opset < 11 <= version and op in ("Resize", "Upsample"):
            _split_mixed_resize(editor, node)
        if graph.opset < 13 <= version and op in ("Hardmax", "Softmax", "LogSoftmax"):
            # The converter does this itself for the last two, but fails if a body reads them.
            scopes = {editor.scope_of[each] for each in (node, *walk.consumers(node))}
            if op == "Hardmax" or len(scopes) > 1:
                _flatten_from_axis(editor, node)
        if graph.opset < 21 <= version and op == "GroupNormalization":
            _scale_each_channel(editor, node)
    walk.sort(graph)


def _keep_old_resize_meaning(upgraded: gs.Graph) -> None:
    """Spell out the defaults that Resize had before opset 11, which gave it others."""
    for node in walk.all_nodes(upgraded):
        if walk.op_of(node) != "Resize":
            continue
        node.attrs["coordinate_transformation_mode"] = "asymmetric"
        if node.attrs.get("mode", "nearest") == "nearest":
            scales = node.inputs[2]
            shrinks = isinstance(scales, gs.Constant) and weight_of(scales).read().min() < 1
            node.attrs["nearest_mode"] = "ceil" if shrinks else "floor"
        else:
            node.attrs["mode"] = "linear"


def _align_broadcast(editor: edit.Editor, node: gs.Node) -> None:
    """Add axes to the second operand, which used to start at `axis` (for PRelu, the channels)."""
    if node.op == "PRelu":
        axis = 1
    elif node.attrs.get("broadcast") and "axis" in node.attrs:
        axis = node.attrs.pop("axis")
    else:
        return
    first, operand = node.inputs
    if all(size == 1 for size in _shape_of(node, operand)):
        return
    rank, own = (len(_shape_of(node, tensor)) for tensor in (first, operand))
    if rank and (missing := rank - axis % rank - own) > 0:
        axes = list(range(own, own + missing))
        aligned = editor.variable(f"{operand.name}_aligned", operand.dtype)
        aligned.shape = [*_shape_of(node, operand), *[1] * missing]
        editor.connect(node, "Unsqueeze", [operand], aligned, axes=axes)
        node.inputs[1] = aligned


def _split_mixed_resize(editor: edit.Editor, node: gs.Node) -> None:
    """Split a nearest Resize in two: it rounded up on shrinking axes, and down on growing ones."""
    scales = walk.operand(node, 1)
    if node.attrs.get("mode", "nearest") != "nearest" or not isinstance(scales, gs.Constant):
        return
    factors, image = weight_of(scales).read(), node.inputs[0]
    if factors.min() < 1 < factors.max():
        down = editor.constant(scales.name, factors.clip(max=1), FP32)
        shrunk = editor.compute(node, node.op, [image, down], f"{image.name}_shrunk", image.dtype)
        node.inputs = [shrunk, editor.constant(scales.name, factors.clip(min=1), FP32)]


def _flatten_from_axis(editor: edit.Editor, node: gs.Node) -> None:
    """Flatten the input of an op that used to treat all axes from `axis` on as one."""
    (source,), (result,) = node.inputs, node.outputs
    if (axis := node.attrs.get("axis", 1)) in (-1, len(source.shape or ()) - 1):
        return
    node.attrs["axis"] = 1
    shape = editor.compute(node, "Shape", [source], f"{source.name}_shape", INT64)
    name = f"{source.name}_rows"
    node.inputs[0] = editor.compute(node, "Flatten", [source], name, source.dtype, axis=axis)
    node.outputs[0] = rows = editor.variable(f"{result.name}_rows", result.dtype)
    editor.connect(node, "Reshape", [rows, shape], result)


def _scale_each_channel(editor: edit.Editor, node: gs.Node) -> None:
    """Repeat a GroupNormalization's scale and bias, which were per group, for each channel."""
    channels = _shape_of(node, node.inputs[0])[1]
    for index in (1, 2):
        tensor = node.inputs[index]
        if not (isinstance(tensor, ir.Constant) and isinstance(channels, int)):
            raise GraphError(f"{node.name!r} has a scale for each group, and that is not constant")
        values = weight_of(tensor).read()
        node.inputs[index] = editor.constant(tensor.name, values.repeat(channels // values.size))


def _shape_of(node: gs.Node, tensor: gs.Tensor) -> list[int | str | None]:
    if tensor.shape is None:
        raise GraphError(f"the meaning of {node.name!r} rests on the rank of {tensor.name!r}")
    return list(tensor.shape)
