"""TensorRT's way to ask for an FP32 accumulator: Cast a MatMul's FP16 operands up."""

from collections.abc import Collection

import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.graph import walk
from castguard.graph.edit import Editor
from castguard.graph.products import is_bare


def accumulate_in_fp32(graph: gs.Graph, names: Collection[str]) -> None:
    """Cast the named nodes' operands up and their results down. Weights stay narrow."""
    if not names:
        return
    editor, wanted = Editor(graph), set(names)
    for scope, node in list(walk.scoped_nodes(graph)):
        if node.name not in wanted:
            continue
        if not is_bare(node):
            _strip_gemm(editor, scope, node)
        for index, tensor in enumerate(list(node.inputs)):
            if tensor.dtype in dtypes.LOW_PRECISION:
                node.inputs[index] = editor.variable(f"{tensor.name}_wide", dtypes.FP32)
                editor.cast(scope, tensor, node.inputs[index])
        result = node.outputs[0]
        editor.cast(
            scope, editor.replace_output(node, 0, f"{result.name}_sum", dtypes.FP32), result
        )
    editor.finish()


def _strip_gemm(editor: Editor, scope: gs.Graph, gemm: gs.Node) -> None:
    """With its bias or its `alpha`, the Casts would give an FP32 kernel with FP32 weights."""
    result, bias = gemm.outputs[0], walk.operand(gemm, 2)

    def scaled(tensor: gs.Tensor, attribute: str) -> gs.Tensor:
        if (value := gemm.attrs.pop(attribute, 1.0)) == 1:
            return tensor
        name = f"{gemm.name}_{attribute}"
        factor = editor.constant(name, value, result.dtype)
        return editor.compute(scope, "Mul", [tensor, factor], name, result.dtype)

    gemm.inputs = [scaled(gemm.inputs[0], "alpha"), gemm.inputs[1]]
    if bias is not None:
        product = editor.replace_output(gemm, 0, f"{result.name}_product", result.dtype)
        editor.connect(scope, "Add", [product, scaled(bias, "beta")], result)
