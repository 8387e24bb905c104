"""Write Clips so that TensorRT computes them as ONNX defines them, and as one layer."""

from collections.abc import Iterator

import onnx_graphsurgeon as gs

from castguard.analysis.ranges import Ranges
from castguard.base import dtypes
from castguard.graph import edit, walk
from castguard.graph.edit import Editor
from castguard.graph.weights import scalar_of
from castguard.runtime.kernels import is_random
from castguard.runtime.simulate.simulator import Simulator


def fold_bounds(editor: Editor) -> Iterator[gs.Node]:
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


def protect_upper_bounds(editor: Editor, ranges: Ranges) -> Iterator[gs.Node]:
    """Put a Min(m) into MatMul, Add, Clip(0, m), which TensorRT is reported to fuse as a Relu."""
    for node in filter(_is_float_clip, walk.all_nodes(editor.graph)):
        source, most = node.inputs[0], walk.operand(node, 2)
        if most is None or scalar_of(walk.operand(node, 1)) != 0 or not _is_linear_layer(source):
            continue
        scope, name = editor.scope_of[node], f"{source.name}_capped"
        node.inputs[0] = editor.compute(scope, "Min", [source, most], name, source.dtype)
        ranges.derive(node.inputs[0], source)
        yield node


def keep_nans(editor: Editor, ranges: Ranges) -> Iterator[gs.Node]:
    """Pass NaN around each Clip that met one. TensorRT is reported to give the lower bound."""
    for node in filter(_is_float_clip, walk.all_nodes(editor.graph)):
        source, result, scope = node.inputs[0], node.outputs[0], editor.scope_of[node]
        stats = ranges.of(source)
        # No integer represents NaN, and a Where that reads `source` too has been here before.
        is_pointless = bool(result.outputs) and all(
            (consumer.op == "Cast" and dtypes.is_integer(consumer.outputs[0].dtype))
            or (consumer.op == "Where" and consumer.inputs[1] is source)
            for consumer in result.outputs
        )
        if stats is None or not stats.nans or is_pointless:
            continue
        clipped = editor.replace_output(node, 0, f"{result.name}_clipped", result.dtype)
        is_nan = editor.compute(scope, "IsNaN", [source], f"{source.name}_is_nan", dtypes.BOOL)
        editor.connect(scope, "Where", [is_nan, source, clipped], result)
        yield node


def _is_float_clip(node: gs.Node) -> bool:
    return walk.op_of(node) == "Clip" and node.outputs[0].dtype in dtypes.FLOATS


def _is_linear_layer(tensor: gs.Tensor) -> bool:
    if bias := walk.producer_if(tensor, "Add"):
        return any(node.op in ("MatMul", "Gemm") for node in walk.producers(bias))
    return walk.producer_if(tensor, "Gemm") is not None


def _value_of(tensor: gs.Tensor, graph: gs.Graph) -> dtypes.Array:
    nodes = walk.reachable(tensor.inputs, walk.producers)
    part = edit.extract_subgraph(graph, nodes, [], [tensor])
    walk.sort(part)
    value: dtypes.Array = Simulator().load(part).run({})[tensor.name]
    return value
