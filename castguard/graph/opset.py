"""Move a graph to another version of ONNX's operator set."""

import onnx
import onnx.version_converter
import onnx_graphsurgeon as gs

from castguard.base.errors import GraphError
from castguard.base.text import one_line
from castguard.graph import edit, importer, legacy, walk
from castguard.graph.canonicalize import canonicalize
from castguard.graph.exporter import export_weights_as_inputs

_PLUGINS = "castguard.plugins"
_CONVERTER_ERRORS = (
    RuntimeError,
    ValueError,
    TypeError,
    IndexError,
    onnx.version_converter.ConvertError,
    onnx.shape_inference.InferenceError,
)


def convert_opset(graph: gs.Graph, version: int) -> None:
    """Convert in place. Raises GraphError, and changes nothing, if an op has no such version."""
    try:
        legacy.spell_out_old_meanings(explicit := edit.clone(graph), version)
        # The converter passes over other domains, and TensorRT's plugins often name none.
        for node in walk.all_nodes(explicit):
            if not node.domain and not onnx.defs.has(node.op):
                node.domain = _PLUGINS
        weightless = export_weights_as_inputs(explicit, typed=True)
        model = onnx.version_converter.convert_version(weightless.model, version)
    except _CONVERTER_ERRORS as error:
        raise GraphError(one_line(str(error).rpartition("failed: ")[2])) from error
    converted = canonicalize(importer.import_model(model, weightless.set_aside))
    for node in walk.all_nodes(converted):
        if node.domain == _PLUGINS:
            node.domain = None
    if graph.opset < 11 <= version:
        legacy.keep_old_resize_meaning(converted)
    edit.adopt(graph, converted)
