"""Change element types while keeping a graph valid."""

import copy
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.dtypes import FP32, INT64, LOW_PRECISION, DType
from castguard.graph import edit, ir, ops, walk
from castguard.graph.edit import Editor
from castguard.graph.schemas import signature_of
from castguard.graph.weights import weight_of

_TYPE_ATTRIBUTES = ("dtype", "output_dtype", "output_datatype")


def interface_types(graph: gs.Graph) -> dict[str, DType]:
    return {t.name: t.dtype for t in (*graph.inputs, *graph.outputs) if t.dtype is not None}


def has_low_precision(graph: gs.Graph) -> bool:
    return any(tensor.dtype in LOW_PRECISION for tensor in walk.all_tensors(graph))


def set_float_type(tensors: Iterable[gs.Tensor], dtype: DType) -> None:
    """Retype float tensors and their producers. Give all that share a type in any one node."""
    for tensor in tensors:
        if isinstance(tensor, gs.Constant):
            tensor._values = weight_of(tensor).astype(dtype)
            continue
        tensor.dtype = dtype
        for node in tensor.inputs:
            if walk.op_of(node) in ops.CASTS:
                edit.retarget_cast(node, dtype)
            elif walk.op_of(node) == "ConstantOfShape":
                node.attrs["value"] = ir.Constant("", weight_of(node.attrs["value"]).astype(dtype))
            for name in filter(node.attrs.get, _TYPE_ATTRIBUTES):
                node.attrs[name] = dtypes.to_onnx(dtype)


def widen_floats(
    graph: gs.Graph, types: Collection[DType] = LOW_PRECISION, spared_casts: Collection[str] = ()
) -> None:
    """Make every tensor of these types FP32, inputs and outputs too.

    A spared Cast still rounds: a Cast back to FP32 follows it.
    """
    named = (node for node in walk.all_nodes(graph) if node.name in spared_casts)
    spared = [(node, dtype) for node in named if (dtype := node.outputs[0].dtype) in types]
    tensors = walk.all_tensors(graph)
    set_float_type((tensor for tensor in tensors if tensor.dtype in types), FP32)
    for tensor in filter(ir.container_type_of, tensors):
        _widen_container(tensor, types)
    for editor, (node, dtype) in edit.editing(graph, spared):
        assert dtype is not None
        widened = node.outputs[0]
        rounded = editor.replace_output(node, 0, f"{widened.name}_rounded", dtype)
        edit.retarget_cast(node, dtype)
        editor.cast(node, rounded, widened)


def _widen_container(tensor: gs.Tensor, types: Collection[DType]) -> None:
    container: Any = copy.deepcopy(ir.container_type_of(tensor))
    element = container.sequence_type.elem_type.tensor_type
    if element.elem_type and dtypes.from_onnx(element.elem_type) in types:
        element.elem_type = dtypes.to_onnx(FP32)
        ir.annotate(tensor, container_type=container)
        if (producer := walk.producer(tensor)) and "dtype" in producer.attrs:
            producer.attrs["dtype"] = element.elem_type


def low_precision_region(start: gs.Tensor) -> list[gs.Tensor]:
    """Return the low-precision tensors that must change type if `start` does."""

    def neighbours(tensor: gs.Tensor) -> Iterator[gs.Tensor]:
        for node in (*tensor.inputs, *tensor.outputs):
            if walk.op_of(node) not in ops.CASTS:
                inner = [t for body in walk.bodies(node) for t in walk.all_tensors(body)]
                tensors = (*node.inputs, *node.outputs, *inner)
                yield from (each for each in tensors if each.dtype in LOW_PRECISION)

    return walk.reachable([start], neighbours)


def set_interface_types(graph: gs.Graph, wanted: Mapping[str, DType]) -> None:
    """Give inputs and outputs these types, with a Cast just inside where that is a change."""
    ends = dict.fromkeys(t for t in (*graph.inputs, *graph.outputs) if t.dtype is not None)
    changing = (tensor for tensor in ends if wanted.get(tensor.name, tensor.dtype) != tensor.dtype)
    for editor, tensor in edit.editing(graph, changing):
        name = f"{tensor.name}_{dtypes.name_of(tensor.dtype)}"
        inner = editor.variable(name, tensor.dtype, tensor)
        edit.redirect(tensor, inner)
        tensor.dtype = wanted[tensor.name]
        if (producer := walk.producer(tensor)) is None:
            editor.cast(graph, tensor, inner)
        else:
            producer.outputs[producer.outputs.index(tensor)] = inner
            editor.cast(graph, inner, tensor)


def widen_integer_casts(graph: gs.Graph, names: Collection[str]) -> None:
    """Make these Casts produce 64 bits, and the integer arithmetic after them too.

    The main graph's outputs widen with the rest. A Cast back to the narrow type goes before
    each op that cannot take 64 bits, and before each body's outputs.
    """
    narrow_type: dict[gs.Tensor, DType] = {}
    for editor, (scope, node) in edit.editing(graph, walk.scoped_nodes(graph)):
        before = [tensor.dtype for tensor in node.outputs]
        if node.name in names:
            source = node.inputs[0].dtype
            edit.retarget_cast(node, source if source and source.itemsize == 8 else INT64)
        elif walk.op_of(node) in ops.CASTS:
            if before[0] is not None and node.inputs[-1] in narrow_type:
                edit.retarget_cast(node, before[0])
        elif any(tensor in narrow_type for tensor in node.inputs):
            _follow_wide_inputs(editor, node, narrow_type)
        for index, (output, old) in enumerate(zip(list(node.outputs), before, strict=True)):
            if old is None or output.dtype == old:
                continue
            if scope is not graph and output in scope.outputs:
                wide = editor.replace_output(node, index, f"{output.name}_wide", output.dtype)
                edit.redirect(output, wide)
                output.dtype = old
                editor.cast(scope, wide, output)
                output = wide
            narrow_type[output] = old


def _follow_wide_inputs(editor: Editor, node: gs.Node, narrow_type: dict[gs.Tensor, DType]) -> None:
    scope = editor.scope_of[node]
    signature = None if walk.bodies(node) else signature_of(node, editor.graph.opset)
    widened: dict[str, DType] = {}
    for index, tensor in enumerate(list(node.inputs)):
        if tensor not in narrow_type or tensor.dtype is None:
            continue
        if signature and tensor.dtype in signature.allowed[signature.input_variable(index)]:
            widened[signature.input_variable(index)] = tensor.dtype
        else:
            node.inputs[index] = editor.converted(scope, tensor, narrow_type[tensor])
    if signature is None:
        return
    for index, tensor in enumerate(list(node.inputs)):
        if tensor.name and (dtype := widened.get(signature.input_variable(index))):
            node.inputs[index] = editor.converted(scope, tensor, dtype)
    for index, tensor in enumerate(node.outputs):
        tensor.dtype = widened.get(signature.output_variable(index), tensor.dtype)
