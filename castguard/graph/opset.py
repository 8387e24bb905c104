"""Move a graph to another version of ONNX's operator set."""

import onnx
import onnx.version_converter
import onnx_graphsurgeon as gs

from castguard.errors import GraphError, one_line
from castguard.graph import edit, importer, walk
from castguard.graph.exporter import export_open
from castguard.graph.settle import settle
from castguard.graph.weights import weight_of

_CONVERTER_ERRORS = (
    RuntimeError,
    ValueError,
    IndexError,
    onnx.version_converter.ConvertError,
    onnx.shape_inference.InferenceError,
)


def convert_opset(graph: gs.Graph, version: int) -> None:
    """Raises GraphError, and leaves the graph as it was, if an op has no such version."""
    skeleton = export_open(graph, typed=True)
    try:
        model = onnx.version_converter.convert_version(skeleton.model, version)
    except _CONVERTER_ERRORS as error:
        raise GraphError(one_line(str(error).rpartition("failed: ")[2])) from error
    converted = settle(importer.import_model(model, skeleton.set_aside))
    if graph.opset < 11 <= version:
        _keep_old_resize_meaning(converted)
    edit.adopt(graph, converted)


def _keep_old_resize_meaning(graph: gs.Graph) -> None:
    """Opset 11 gave Resize other defaults, and ONNX's converter does not spell out the old ones."""
    for node in walk.all_nodes(graph):
        if walk.op_of(node) != "Resize":
            continue
        node.attrs["coordinate_transformation_mode"] = "asymmetric"
        if node.attrs.get("mode", "nearest") == "nearest":
            scales = node.inputs[2]
            shrinks = isinstance(scales, gs.Constant) and weight_of(scales).read().min() < 1
            node.attrs["nearest_mode"] = "ceil" if shrinks else "floor"
        else:
            node.attrs["mode"] = "linear"
