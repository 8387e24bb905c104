"""ModelOpt's AutoCast as a converter."""

import importlib.util
from collections.abc import Collection
from importlib import metadata

import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.errors import ConversionError, GraphError, install_step
from castguard.graph import edit, protobuf, walk
from castguard.graph.canonicalize import canonicalize, validate_types
from castguard.runtime.worker import SharedWorker

INSTALL = install_step("autocast")
AUTOCAST = SharedWorker("castguard.transforms.autocast_worker")
MOST_NODES = 4000


def installed_version() -> str | None:
    if importlib.util.find_spec("modelopt") is None:
        return None
    return metadata.version("nvidia-modelopt")


def objection(
    graph: gs.Graph, converter: str, quantize: str | None, lowered: Collection[str] = ()
) -> str | None:
    """Return why AutoCast is not to lower these nodes under this --converter, or None if it is."""
    if converter == "builtin":
        return "asked for by name"
    if quantize and converter == "auto":
        return "a quantized plan needs no ModelOpt"
    if installed_version() is None:
        return "ModelOpt is not installed"
    if converter == "auto" and len(graph.nodes) > MOST_NODES:
        return "ModelOpt AutoCast's time grows with the square of so many nodes"
    if not {node.name for node in graph.nodes}.issuperset(lowered):
        return "ModelOpt AutoCast cannot lower the plan's nested graphs"
    return None


def lower(graph: gs.Graph, low_precision_nodes: Collection[str], dtype: dtypes.DType) -> None:
    """Lower the named nodes of an all-FP32 graph. On failure it is left as it was.

    AutoCast gets the float constants as inputs. It then places their Casts but never rounds
    them, which it would do by turning tiny negative weights positive, nor copies them.
    """
    shielded = edit.clone(graph)
    shields = _shield_casts(shielded)
    model, set_aside = protobuf.export_weights_as_inputs(shielded, typed=True, floats_aside=True)
    names = [node.name for node in shielded.nodes]
    kept = [name for name in names if name not in low_precision_nodes]
    lowered = [name for name in names if name in low_precision_nodes]
    model = AUTOCAST.call("convert", model, kept, lowered, dtypes.name_of(dtype), graph.opset)
    try:
        converted = canonicalize(protobuf.import_model(model, set_aside))
        validate_types(converted)
    except GraphError as error:
        raise ConversionError(f"it wrote an invalid graph: {error}") from error
    # AutoCast adds its Casts in the order of a set, which differs from process to process.
    place = {name: index for index, name in enumerate(names)}
    converted.nodes.sort(key=lambda node: (place.get(node.name, len(names)), node.name))
    editor = edit.Editor(converted)
    for node in [node for node in converted.nodes if node.name in shields]:
        editor.bypass(node)
    editor.finish()
    edit.adopt(graph, converted)


def _shield_casts(graph: gs.Graph) -> set[str]:
    """Put an Identity after each Cast to FP32, and return their names.

    AutoCast 0.49 removes a Cast that another Cast reads, even if other nodes read it too.
    """
    editor = edit.Editor(graph)
    for node in list(graph.nodes):
        result = node.outputs[0]
        if walk.op_of(node) == "Cast" and result.dtype in dtypes.PLANNED and result.outputs:
            copy = editor.variable(f"{result.name}_shielded", result.dtype, result)
            edit.redirect(result, copy)
            editor.connect(graph, "Identity", [result], copy)
    editor.finish()
    return {node.name for node in editor.added}
