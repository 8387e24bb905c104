"""Check that ONNX's checker and ONNX Runtime accept the saved model."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.errors import refusal_of
from castguard.graph import edit, ir, plugins, walk
from castguard.graph.canonicalize import validate
from castguard.graph.model_file import ModelFile, save_model
from castguard.graph.weights import weight_bytes, weight_of
from castguard.runtime.kernels import release_memory
from castguard.runtime.stand_ins import without_kernels
from castguard.runtime.worker import SharedWorker

LOADER = SharedWorker("castguard.runtime.loader", timeout=1800)
# The time that the CPU provider takes to load grows with the square of these, and has no switch.
MOST_LOW_PRECISION_TENSORS = 30_000
# It also needs three times an FP16 model's size, so a larger one is loaded without its big weights.
MOST_LOADED_BYTES, _MATRIX_BYTES = 2**27, 2**20
_WITH_CPU_KERNELS = {dtypes.FP16, dtypes.FP32, dtypes.FP64}


def file_faults(
    path: Path, graph: gs.Graph, source: ModelFile, scratch: Path
) -> Iterator[tuple[str, bool]]:
    """Yield the faults of the file that `graph` is saved in, and whether each fails the run."""
    check = partial(validate, with_declared_types=True)
    if fault := refusal_of(check, graph):
        is_inherited = refusal_of(check, plugins.as_shipped(source.graph)) is not None
        yield _fault(f"ONNX's checker refuses the saved model: {fault}", is_inherited)
    floats = {t.dtype for t in walk.all_tensors(graph) if dtypes.is_float(t.dtype)}
    if floats - _WITH_CPU_KERNELS or without_kernels(graph):
        return
    count = sum(t.dtype == dtypes.FP16 and bool(t.inputs) for t in walk.all_tensors(graph))
    if count > MOST_LOW_PRECISION_TENSORS:
        text = f"The saved model was not loaded in ONNX Runtime: with {count:,} FP16 tensors"
        yield f"{text}, its CPU provider takes minutes to place Casts.", False
    elif fault := _load_fault(graph, scratch, path):
        text = f"ONNX Runtime does not load the saved model at its default options: {fault}"
        yield _fault(text, _load_fault(source.graph, scratch) is not None)


def _fault(text: str, is_inherited: bool) -> tuple[str, bool]:
    if is_inherited:
        return f"{text.rstrip('. ')}. The input model fares no better.", False
    return text, True


def _load_fault(graph: gs.Graph, scratch: Path, path: Path | None = None) -> str | None:
    """Return ONNX Runtime's error on loading. Its optimizers can crash, so a worker tries it."""
    if weight_bytes(graph) > MOST_LOADED_BYTES:
        graph, path = _with_matrices_as_inputs(graph), None
    if path is None:
        save_model(graph, path := scratch / "loaded.onnx")
    release_memory()
    return refusal_of(LOADER.call, "load", str(path.absolute()))


def _with_matrices_as_inputs(graph: gs.Graph) -> gs.Graph:
    graph = edit.clone(graph)
    for constant in walk.all_constants(graph):
        if weight_of(constant).nbytes >= _MATRIX_BYTES:
            graph.inputs.append(ir.Variable(constant.name, constant.dtype, constant.shape))
            edit.redirect(constant, graph.inputs[-1])
    return graph
