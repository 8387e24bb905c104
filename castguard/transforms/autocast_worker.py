"""AutoCast's converter. Only a worker imports this, since it changes what ModelOpt's names mean."""

import importlib.util
import logging
import sys
import types

import onnx

from castguard.base.errors import GraphError
from castguard.base.text import one_line

# Their `__init__` imports PyTorch and the quantizer: 4 s and 0.3 GB that the converter never uses.
for _package in ("modelopt.onnx", "modelopt.onnx.quantization", "modelopt.onnx.autocast"):
    _spec, (_parent, _, _name) = importlib.util.find_spec(_package), _package.rpartition(".")
    assert _spec is not None
    sys.modules[_package] = importlib.util.module_from_spec(_spec)
    setattr(sys.modules[_parent], _name, sys.modules[_package])
# The sanitizer is off, and its imports take another second.
sys.modules["modelopt.onnx.autocast.graphsanitizer"] = _sanitizer = types.ModuleType("unused")
vars(_sanitizer).update(GraphSanitizer=None)

from modelopt.onnx.autocast.precisionconverter import PrecisionConverter  # noqa: E402


class _Converter(PrecisionConverter):  # type: ignore[misc]
    """The same lowering, without the two clean-ups that scan the graph for each tensor."""

    def _cleanup_no_consumer_nodes(self) -> None:
        graph = self.model.graph
        used = {name for node in graph.node for name in node.input}
        used.update(output.name for output in graph.output)
        for index in reversed(range(len(graph.node))):
            if used.isdisjoint(graph.node[index].output):
                del graph.node[index]

    def _remove_redundant_casts(self) -> None:
        """Do nothing: `tidy` removes them after either converter."""


def convert(
    model: onnx.ModelProto, kept: list[str], lowered: list[str], dtype: str, opset: int
) -> onnx.ModelProto:
    """Lower the named nodes. `convert_to_f16` would first fuse and rename nodes of the plan."""
    logging.disable(logging.CRITICAL)
    try:
        converted: onnx.ModelProto = _Converter(
            model,
            value_info_map={},
            initializer_map={},
            node_to_init_map={},
            keep_io_types=True,
            low_precision_type=dtype,
            min_opset=opset,
            sanitize_model=False,
        ).convert(kept, lowered)
    except Exception as error:  # AutoCast raises plain Exception, among others.
        raise GraphError(f"{type(error).__name__}: {one_line(error)}") from error
    return converted
