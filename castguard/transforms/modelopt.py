"""ModelOpt's AutoCast as a converter, and its quantizer."""

import contextlib
import importlib.util
import io
import logging
import warnings
from collections.abc import Collection, Iterable, Iterator
from importlib import metadata
from pathlib import Path

import onnx
import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.dtypes import DType
from castguard.base.errors import ConversionError, GraphError, install_step
from castguard.base.files import temporary_folder
from castguard.base.text import one_line
from castguard.graph import edit, protobuf, walk
from castguard.graph.canonicalize import canonicalize, validate_types
from castguard.graph.model_file import save_model
from castguard.graph.protobuf import export_weights_as_inputs
from castguard.graph.weights import weight_bytes
from castguard.runtime.batching import Feed
from castguard.runtime.kernels import as_type
from castguard.runtime.worker import SharedWorker

INSTALL = install_step("autocast")
AUTOCAST = SharedWorker("castguard.transforms.autocast_worker")
# The reference run of a model this large hides the worker's start, so it is not kept for the next.
_OUTLASTS_A_START_BYTES = 2**23


def installed_version() -> str | None:
    if importlib.util.find_spec("modelopt") is None:
        return None
    return metadata.version("nvidia-modelopt")


def lower(graph: gs.Graph, low_precision_nodes: Collection[str], dtype: DType) -> None:
    """Lower the named nodes of an all-FP32 graph. On failure it is left as it was.

    AutoCast gets the float constants as inputs. It then places their Casts but never rounds
    them, which it would do by turning tiny negative weights positive, nor copies them.
    """
    shielded = edit.clone(graph)
    shields = _shield_casts(shielded)
    weightless = export_weights_as_inputs(shielded, typed=True, floats_aside=True)
    names = [node.name for node in shielded.nodes]
    kept = [name for name in names if name not in low_precision_nodes]
    lowered = [name for name in names if name in low_precision_nodes]
    kind = dtypes.name_of(dtype)
    try:
        model = AUTOCAST.call("convert", weightless.model, kept, lowered, kind, graph.opset)
    except GraphError as error:
        raise ConversionError(str(error)) from error
    finally:
        if weight_bytes(graph) > _OUTLASTS_A_START_BYTES:
            AUTOCAST.close()
    try:
        converted = canonicalize(protobuf.import_model(model, weightless.set_aside))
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


class DataReader:
    """The calibration data reader that ModelOpt expects. It keeps one sample in memory."""

    def __init__(self, graph: gs.Graph, samples: Iterable[Feed]) -> None:
        self._inputs, self._samples = graph.inputs, samples
        self.rewind()

    def _feeds(self) -> Iterator[Feed]:
        for feed in self._samples:
            yield {t.name: as_type(feed[t.name], t.dtype) for t in self._inputs}

    def rewind(self) -> None:
        self._left = self._feeds()

    def get_first(self) -> Feed:
        return next(self._feeds())

    def get_next(self) -> Feed | None:
        return next(self._left, None)


def quantize(graph: gs.Graph, samples: Iterable[Feed], mode: str, for_dla: bool) -> onnx.ModelProto:
    """Return an FP32 graph as a model with Q/DQ pairs, calibrated on the samples."""
    with temporary_folder() as folder:
        source, result = Path(folder, "model.onnx"), Path(folder, "quantized.onnx")
        is_split = len(save_model(graph, source)) > 1
        with _contained():
            from modelopt.onnx.quantization import quantize as run_quantizer

            run_quantizer(
                str(source),
                output_path=str(result),
                quantize_mode=mode,
                calibration_data_reader=DataReader(graph, samples),
                # ModelOpt's conversion of the scales to FP8 is right only for this method.
                calibration_method="max",
                calibration_eps=["cpu"],
                high_precision_dtype="fp32",
                use_external_data_format=is_split,
                target_dla=for_dla,
            )
        return onnx.load(result)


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


@contextlib.contextmanager
def _contained() -> Iterator[None]:
    """Silence ModelOpt's quantizer, undo its global changes, and turn its errors into ours.

    It configures logging when imported, and deletes ops from ONNX Runtime's tables.
    """
    from onnxruntime.quantization import registry

    tables = [(table, dict(table)) for table in (registry.QDQRegistry, registry.QLinearOpsRegistry)]
    root = logging.getLogger()
    handlers, level, disabled = root.handlers[:], root.level, root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with (
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
            warnings.catch_warnings(action="ignore"),
        ):
            yield
    except (OSError, MemoryError):
        raise
    except Exception as error:  # It lets the errors of several libraries through.
        cause = f"ModelOpt's quantizer failed: {type(error).__name__}: {one_line(error)}"
        raise ConversionError(cause) from error
    finally:
        logging.disable(disabled)
        root.handlers[:] = handlers
        root.setLevel(level)
        for table, entries in tables:
            table.clear()
            table.update(entries)
