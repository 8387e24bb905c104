"""Control what TensorRT's compiler makes of a product that lies between Casts.

The compiler folds the Casts of `Cast up, product, Cast down` into a low-precision kernel, and
rounds the weights to match. A MatMul then accumulates in FP32. A Conv becomes the plain one.
"""

from collections.abc import Collection

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base.dtypes import FP32, LOW_PRECISION
from castguard.graph import edit, ops, walk
from castguard.graph.edit import Editor
from castguard.graph.products import CONVOLUTIONS, is_bare, leads_to_a_cast_down, loses_in

# The compiler finds a product's Casts through these.
_TRANSPARENT = ops.REARRANGING | {"Expand", "Pad"}


def accumulate_in_fp32(graph: gs.Graph, names: Collection[str]) -> set[str]:
    """Ask for FP32 accumulators: Cast the named nodes' operands up and their results down.

    Return the names of the Casts down. Nothing may come between such a Cast and its product:
    with a guard's Clip there, the kernel is all FP32, and an attention loses its fusion.
    """
    wanted, casts_down = set(names), set()
    places = (pair for pair in walk.scoped_nodes(graph) if pair[1].name in wanted)
    for editor, (scope, node) in edit.editing(graph, places if wanted else ()):
        if node.op == "Gemm":
            _strip_gemm(editor, scope, node)
        for index, tensor in enumerate(list(node.inputs)):
            if tensor.dtype in LOW_PRECISION:
                node.inputs[index] = editor.variable(f"{tensor.name}_wide", FP32)
                editor.cast(scope, tensor, node.inputs[index])
        result = node.outputs[0]
        total = editor.replace_output(node, 0, f"{result.name}_sum", FP32)
        casts_down.add(editor.cast(scope, total, result).name)
    return casts_down


def _strip_gemm(editor: Editor, scope: gs.Graph, gemm: gs.Node) -> None:
    """Move a Gemm's bias and `alpha` out, as they would make it an FP32 kernel."""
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


def shield_fp32_products(graph: gs.Graph) -> list[gs.Node]:
    """Keep the compiler from folding the Casts around FP32 nodes, and return those nodes.

    Two Negs go after the Cast up. They change no value, and run in the Cast's kernel. A recurrent
    op gets them too, since TensorRT-RTX 1.7 fails to build one that reads a Cast up.
    """
    heavy = (node for node in walk.all_nodes(graph) if walk.op_of(node) in ops.HEAVY)
    exposed = {node: cast for node in heavy if (cast := _foldable_cast(node))}
    for editor, cast in edit.editing(graph, dict.fromkeys(exposed.values())):
        scope, wide = editor.scope_of[cast], cast.outputs[0]
        raw = editor.replace_output(cast, 0, f"{wide.name}_unshielded", FP32)
        negated = editor.compute(scope, "Neg", [raw], f"{wide.name}_negated", FP32)
        editor.connect(scope, "Neg", [negated], wide)
    return list(exposed)


def _foldable_cast(node: gs.Node) -> gs.Node | None:
    """Return the Cast up of an activation that the compiler would fold into `node`, to its harm."""
    op = walk.op_of(node)
    operands = node.inputs[:1] if op in ops.RECURRENT else node.inputs[:2]
    cast = next(filter(None, map(_cast_up, operands)), None)
    if cast is None or op in ops.RECURRENT:
        return cast
    if op in CONVOLUTIONS:
        is_folded = leads_to_a_cast_down(node, _TRANSPARENT | {"Add", "Sub"})
    else:
        is_folded = is_bare(node) and leads_to_a_cast_down(node, _TRANSPARENT)
    return cast if is_folded and loses_in(node, np.dtype(cast.inputs[0].dtype)) else None


def _cast_up(operand: gs.Tensor) -> gs.Node | None:
    cast = walk.producer_if(walk.source(operand, _TRANSPARENT), "Cast")
    if cast is None or isinstance(cast.inputs[0], gs.Constant):
        return None
    return cast if cast.inputs[0].dtype in LOW_PRECISION and operand.dtype == FP32 else None
