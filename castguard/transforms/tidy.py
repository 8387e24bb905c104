"""Remove the Casts that a converter leaves without need. No value changes."""

from collections.abc import Collection

import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.graph import edit, ir, ops, walk
from castguard.graph.edit import Editor
from castguard.graph.weights import weight_of

# Not UINT8, which TensorRT cannot convert to BF16.
_DIRECTLY_CAST = frozenset({dtypes.BOOL, dtypes.INT32, dtypes.INT64})
_SAME_INTEGERS = [{dtype} for dtype in (*dtypes.INTEGERS, dtypes.BOOL)]


def remove_needless_casts(graph: gs.Graph, stand_ins: Collection[str]) -> None:
    """1. A Cast of a constant becomes a constant.
    2. A Cast to the type it is given goes, and so does a Cast down that undoes a Cast up.
    3. Shape and Size read through a Cast.
    4. An Identity in `stand_ins` goes, and gives its name to the Cast that feeds it.
    """
    editor = Editor(graph)
    for scope, node in list(walk.scoped_nodes(graph)):
        if not node.inputs:
            continue
        producer = walk.producer(node.inputs[0])
        feeding_cast = producer if producer is not None and ops.is_float_cast(producer) else None
        if walk.op_of(node) in ops.SHAPE_READERS and feeding_cast:
            node.inputs[0] = feeding_cast.inputs[0]
        elif node.name in stand_ins and node.op == "Identity":
            if isinstance(feeding_cast, ir.Node) and feeding_cast.name not in stand_ins:
                feeding_cast.name, node.name = node.name, feeding_cast.name
                feeding_cast.notes = ir.notes_of(node)
            editor.bypass(node)
        elif (
            walk.op_of(node) == "Cast"
            and {node.inputs[0].dtype, node.outputs[0].dtype} in _SAME_INTEGERS
        ):
            editor.bypass(node)
        elif ops.is_float_cast(node):
            target = node.outputs[0].dtype
            assert target is not None
            if isinstance(node.inputs[0], gs.Constant):
                node.inputs[0] = editor.converted(scope, node.inputs[0], target)
            elif (
                feeding_cast
                and target in dtypes.LOW_PRECISION
                and feeding_cast.inputs[0].dtype == target
            ):
                node.inputs[0] = feeding_cast.inputs[0]
            if node.inputs[0].dtype == target:
                editor.bypass(node)
    editor.finish()


def fold_casts_into_sources(graph: gs.Graph) -> None:
    """Make a fill, or a Cast from integers, produce FP16 or BF16 itself if only that is used."""
    editor = Editor(graph)
    for node in filter(ops.is_float_cast, walk.all_nodes(graph)):
        source, target = node.inputs[0], node.outputs[0].dtype
        producer = walk.producer(source)
        if (
            target not in dtypes.LOW_PRECISION
            or not producer
            or len(source.outputs) > 1
            or source in editor.interface
        ):
            continue
        assert target is not None
        if walk.op_of(producer) == "ConstantOfShape" and "value" in producer.attrs:
            producer.attrs["value"] = ir.Constant(
                "", weight_of(producer.attrs["value"]).astype(target)
            )
            source.dtype = target
        elif walk.op_of(producer) == "Cast" and producer.inputs[0].dtype in _DIRECTLY_CAST:
            edit.retarget_cast(producer, target)
        else:
            continue
        editor.bypass(node)
    editor.finish()
