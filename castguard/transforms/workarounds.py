"""Rewrites that avoid known faults of TensorRT and ONNX Runtime. No finite result changes."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import onnx_graphsurgeon as gs

from castguard.analysis.ranges import Ranges
from castguard.base import dtypes
from castguard.base.dtypes import FP32, INT64, LOW_PRECISION
from castguard.data.fit import is_dynamic
from castguard.graph import edit, ops, walk
from castguard.graph.products import (
    CONVOLUTIONS,
    Attention,
    find_attentions,
    is_bare,
    leads_to_a_cast_down,
    loses_in,
)
from castguard.graph.weights import scalar_of
from castguard.runtime.kernels import is_random
from castguard.runtime.simulate.simulator import Simulator

# From this opset on, Reshape can take a size of 0 for what it is.
_ALLOWZERO_OPSET = 14
# TensorRT's compiler finds a product's Casts through these.
_TRANSPARENT = ops.REARRANGING | {"Expand", "Pad"}


def sink_casts(graph: gs.Graph) -> None:
    """Move the Cast between an If's result and a low-precision output into the branches."""
    places = [
        (node, index, cast)
        for node in graph.nodes
        if walk.op_of(node) == "If"
        for index, result in enumerate(node.outputs)
        if len(result.outputs) == 1 and result not in graph.outputs
        for cast in result.outputs
        if walk.op_of(cast) == "Cast" and cast.outputs[0] in graph.outputs
        if result.dtype == FP32 and cast.outputs[0].dtype in LOW_PRECISION
    ]
    for editor, (node, index, cast) in edit.editing(graph, places):
        output = cast.outputs[0]
        for body in walk.bodies(node):
            wide = body.outputs[index]
            body.outputs[index] = editor.variable(f"{wide.name}_low", output.dtype, wide)
            editor.cast(body, wide, body.outputs[index])
        editor.remove(cast)
        node.outputs[index] = output


def sink_nan_guards(graph: gs.Graph) -> None:
    """Move torch's `Where(IsNaN(p), 0, p)` from an FP32 Softmax past its low-precision product.

    With it between them, TensorRT-RTX 1.7 does not fuse the attention, or fails to build it.
    A Softmax gives NaN for whole rows, so the result is the same while the values are finite.
    """
    guarded = filter(_has_movable_guard, find_attentions(walk.all_nodes(graph)))
    for editor, (_, softmax, product, _) in edit.editing(graph, guarded):
        result, scope = product.outputs[0], editor.scope_of[product]
        product.inputs[0] = editor.converted(scope, softmax.outputs[0], np.dtype(result.dtype))
        raw = editor.replace_output(product, 0, f"{result.name}_unguarded", result.dtype)
        is_nan = editor.compute(scope, "IsNaN", [raw], f"{result.name}_is_nan", dtypes.BOOL)
        zero = editor.constant(f"{result.name}_zero", 0, result.dtype)
        editor.connect(scope, "Where", [is_nan, zero, raw], result)


def _has_movable_guard(attention: Attention) -> bool:
    softmax, operand = attention.softmax, attention.weighted_sum.inputs[0]
    probabilities, through = softmax.outputs[0], {"Cast", "Identity"}
    guard = walk.producer_if(walk.source(operand, through), "Where")
    test = guard and walk.producer_if(guard.inputs[0], "IsNaN")
    if not (guard and test and attention.is_p_times_v):
        return False
    return (
        probabilities.dtype == FP32
        and operand.dtype in LOW_PRECISION
        and softmax.attrs.get("axis", -1) in (-1, len(probabilities.shape or ()) - 1)
        and scalar_of(walk.source(guard.inputs[1], through)) == 0
        and {walk.source(t, through) for t in (test.inputs[0], guard.inputs[2])} == {probabilities}
    )


def shield_fp32_products(graph: gs.Graph) -> list[gs.Node]:
    """Keep TensorRT's compiler from folding the Casts around FP32 nodes, and return those nodes.

    It makes a low-precision kernel of `Cast up, product, Cast down`, and rounds the weights.
    Two Negs go after the Cast up. They change no value, and run in the Cast's kernel. A recurrent
    op gets them too, since TensorRT-RTX 1.7 fails to build one that reads a Cast up.
    """
    heavy = (node for node in walk.all_nodes(graph) if walk.op_of(node) in ops.HEAVY)
    exposed = {node: cast for node in heavy if (cast := _foldable_cast(node))}
    for editor, cast in edit.editing(graph, dict.fromkeys(exposed.values())):
        wide = cast.outputs[0]
        raw = editor.replace_output(cast, 0, f"{wide.name}_unshielded", FP32)
        negated = editor.compute(cast, "Neg", [raw], f"{wide.name}_negated", FP32)
        editor.connect(cast, "Neg", [negated], wide)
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


def flatten_results(graph: gs.Graph) -> list[gs.Node]:
    """Rewrite each If that an input switches, and return those that changed. This is exact.

    TensorRT-RTX 1.7 stops with an internal error at a result of which one free axis differs
    between the branches and another does not. So a result with several free axes leaves the If
    flat, and each of those sizes as the length of a small tensor of its own.
    """
    places = [
        (node, index)
        for node in graph.nodes
        if walk.op_of(node) == "If" and node.inputs[0] in graph.inputs
        for index, tensor in enumerate(node.outputs)
        if sum(map(is_dynamic, tensor.shape or ())) > 1
    ]
    for editor, (node, index) in edit.editing(graph, places):
        _flatten(editor, node, index)
    return list(dict.fromkeys(node for node, _ in places))


def _flatten(editor: edit.Editor, node: gs.Node, index: int) -> None:
    result, bodies = node.outputs[index], walk.bodies(node)
    name, shape = f"{result.name}_size", result.shape or ()
    number = partial(editor.constant, name, dtype=INT64)

    def integers(scope: gs.Graph, op: str, *inputs: gs.Tensor, **attrs: int) -> gs.Tensor:
        return editor.compute(scope, op, inputs, name, INT64, **attrs)

    shapes = [integers(body, "Shape", body.outputs[index]) for body in bodies]
    sizes: list[gs.Tensor] = []
    for axis, size in enumerate(shape):
        if not is_dynamic(size):
            sizes.append(number([size]))
            continue
        # Twice the size, plus the branch's number, is never the same in both.
        for side, (body, whole) in enumerate(zip(bodies, shapes, strict=True)):
            on_axis = integers(body, "Gather", whole, number([axis]))
            twice = integers(body, "Mul", on_axis, number([2]))
            length = integers(body, "Add", twice, number([side]))
            body.outputs.append(editor.compute(body, "ConstantOfShape", [length], name, FP32))
        node.outputs.append(carrier := editor.variable(name, FP32))
        length = integers(editor.graph, "Shape", carrier)
        sizes.append(integers(editor.graph, "Div", length, number([2])))
    flat = f"{result.name}_flat"
    for body in bodies:
        operands = [body.outputs[index], number([-1])]
        body.outputs[index] = editor.compute(body, "Reshape", operands, flat, result.dtype)
    node.outputs[index] = editor.variable(flat, result.dtype)
    operands = [node.outputs[index], integers(editor.graph, "Concat", *sizes, axis=0)]
    attrs = {"allowzero": 1} if editor.graph.opset >= _ALLOWZERO_OPSET else {}
    editor.connect(editor.graph, "Reshape", operands, result, **attrs)


def fold_bounds(editor: edit.Editor) -> Iterator[gs.Node]:
    """Make computed bounds constants, or TensorRT's parser turns the Clip into a Max and a Min."""
    fixed: set[gs.Tensor] = set()
    for node in walk.all_nodes(editor.graph):
        computed = [index for index, bound in enumerate(node.inputs) if index and bound in fixed]
        if _is_float_clip(node) and computed:
            for index in computed:
                bound = node.inputs[index]
                value = _value_of(bound, editor.graph)
                node.inputs[index] = editor.constant(f"{bound.name}_value", value, bound.dtype)
            yield node
        elif not (walk.bodies(node) or is_random(node)) and all(
            isinstance(tensor, gs.Constant) or tensor in fixed for tensor in walk.reads(node)
        ):
            fixed.update(tensor for tensor in node.outputs if tensor.name)


def protect_upper_bounds(editor: edit.Editor, ranges: Ranges) -> Iterator[gs.Node]:
    """Put a Min(m) into MatMul, Add, Clip(0, m), which TensorRT is reported to fuse as a Relu."""
    for node in filter(_is_float_clip, walk.all_nodes(editor.graph)):
        source, most = node.inputs[0], walk.operand(node, 2)
        if most is None or scalar_of(walk.operand(node, 1)) != 0 or not _is_linear_layer(source):
            continue
        name = f"{source.name}_capped"
        node.inputs[0] = editor.compute(node, "Min", [source, most], name, source.dtype)
        ranges.derive(node.inputs[0], source)
        yield node


def keep_nans(editor: edit.Editor, ranges: Ranges) -> Iterator[gs.Node]:
    """Pass NaN around each Clip that met one. TensorRT is reported to give the lower bound."""
    for node in filter(_is_float_clip, walk.all_nodes(editor.graph)):
        source, result, stats = node.inputs[0], node.outputs[0], ranges.of(node.inputs[0])
        # No integer represents NaN, and a Where that reads `source` too has been here before.
        is_pointless = bool(result.outputs) and all(
            (consumer.op == "Cast" and dtypes.is_integer(consumer.outputs[0].dtype))
            or (consumer.op == "Where" and consumer.inputs[1] is source)
            for consumer in result.outputs
        )
        if stats is None or not stats.nans or is_pointless:
            continue
        clipped = editor.replace_output(node, 0, f"{result.name}_clipped", result.dtype)
        is_nan = editor.compute(node, "IsNaN", [source], f"{source.name}_is_nan", dtypes.BOOL)
        editor.connect(node, "Where", [is_nan, source, clipped], result)
        yield node


def _is_float_clip(node: gs.Node) -> bool:
    return walk.op_of(node) == "Clip" and node.outputs[0].dtype in dtypes.FLOATS


def _is_linear_layer(tensor: gs.Tensor) -> bool:
    if bias := walk.producer_if(tensor, "Add"):
        return any(node.op in ("MatMul", "Gemm") for node in walk.producers(bias))
    return walk.producer_if(tensor, "Gemm") is not None


def _value_of(tensor: gs.Tensor, graph: gs.Graph) -> dtypes.Array:
    part = edit.extract_subgraph(graph, walk.reachable(tensor.inputs, walk.producers), [], [tensor])
    walk.sort(part)
    return np.asarray(Simulator().load(part).run({})[tensor.name])


def separate_transposes(graph: gs.Graph) -> Iterator[gs.Node]:
    """Put an Unsqueeze and a Squeeze between some Transposes and MatMuls, and yield the MatMuls.

    ONNX Runtime 1.30's MatmulTransposeFusion crashes on an FP16 Transpose of a MatMul's batch axes,
    as after PyTorch's batch-first LSTM, unless both operands are known to have the same rank.
    """
    found = [
        (node, side)
        for node in walk.all_nodes(graph)
        if walk.op_of(node) == "MatMul"
        if not 0 < len(node.inputs[0].shape or ()) == len(node.inputs[1].shape or ())
        for side in (0, 1)
        if _has_moved_batch(node.inputs[side])
    ]
    for editor, (node, side) in edit.editing(graph, found):
        operand, reader, index = node.inputs[side], node, side
        # The Cast of an FP32 accumulator must stay next to its MatMul.
        if (cast := walk.producer_if(operand, "Cast")) and len(operand.outputs) == 1:
            operand, reader, index = cast.inputs[0], cast, 0
        name = f"{operand.name}_separated"
        axes = editor.constant(f"{name}_axes", [0], INT64)
        for op in ("Unsqueeze", "Squeeze"):
            operand = editor.compute(reader, op, [operand, axes], name, operand.dtype)
        reader.inputs[index] = operand
        yield node


def _has_moved_batch(operand: gs.Tensor) -> bool:
    """Whether this is such a Transpose's result, behind nodes that ONNX Runtime may remove."""
    source = walk.source(operand, ("Identity", "Dropout", "Reshape", "Expand", "Cast"))
    transpose = walk.producer_if(source, "Transpose")
    if transpose is None or dtypes.FP16 not in {source.dtype, operand.dtype}:
        return False
    order = list(transpose.attrs.get("perm", ()))
    keeps_rank = operand.shape is None or len(operand.shape) == len(order)
    return keeps_rank and len(order) > 2 and order[:-2] == list(range(1, len(order) - 1))


def unfuse_mixed_norms(graph: gs.Graph) -> None:
    """Put an Abs after the Sqrt of each decomposed LayerNorm of mixed types.

    ONNX Runtime 1.30's fusion swallows the Casts in and before the norm. If the input's type then
    differs from the scale's, the model does not load on any provider.
    """
    for editor, node in edit.editing(graph, filter(_ends_a_mixed_norm, walk.all_nodes(graph))):
        spread = node.inputs[1]
        node.inputs[1] = editor.compute(node, "Abs", [spread], f"{spread.name}_abs", spread.dtype)


def _ends_a_mixed_norm(node: gs.Node) -> bool:
    if walk.op_of(node) != "Div" or not walk.producer_if(node.inputs[1], "Sqrt"):
        return False
    if (centring := walk.producer_if(_before_cast(node.inputs[0]), "Sub")) is None:
        return False
    source = centring.inputs[0]
    # A Cast that feeds nothing but the mean and the Sub is swallowed too.
    source = _before_cast(source) if len(source.outputs) == 2 else source
    consumers = walk.consumers(node)
    casts = list(filter(ops.is_float_cast, consumers))
    consumers += [after for cast in casts for after in walk.consumers(cast)]
    return any(walk.op_of(n) == "Mul" and n.outputs[0].dtype != source.dtype for n in consumers)


def _before_cast(tensor: gs.Tensor) -> gs.Tensor:
    return cast.inputs[0] if (cast := walk.producer_if(tensor, "Cast")) else tensor
