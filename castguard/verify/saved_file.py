"""Check that ONNX's checker and ONNX Runtime accept the saved model."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.errors import GraphError
from castguard.graph import plugins, walk
from castguard.graph.canonicalize import validate
from castguard.graph.model_file import ModelFile, save_model
from castguard.runtime.kernels import release_memory
from castguard.runtime.stand_ins import without_kernels
from castguard.runtime.worker import SharedWorker

LOADER = SharedWorker("castguard.runtime.loader", timeout=1800)
# The time that the CPU provider takes to load grows with the square of these, and has no switch.
MOST_LOW_PRECISION_TENSORS = 30_000
_WITH_CPU_KERNELS = {dtypes.FP16, dtypes.FP32, dtypes.FP64}


class FileFault(NamedTuple):
    text: str
    # Otherwise it is only a warning.
    refuses: bool


def file_faults(
    path: Path, graph: gs.Graph, source: ModelFile, scratch: Path
) -> Iterator[FileFault]:
    """Yield the faults of the file at `path`, in which `graph`, made from `source`, is saved."""
    if fault := _checker_fault(graph):
        is_inherited = _checker_fault(plugins.as_shipped(source.graph)) is not None
        yield _fault(f"ONNX's checker refuses the saved model: {fault}", is_inherited)
    floats = {t.dtype for t in walk.all_tensors(graph) if dtypes.is_float(t.dtype)}
    if floats - _WITH_CPU_KERNELS or without_kernels(graph):
        return
    count = sum(t.dtype == dtypes.FP16 and bool(t.inputs) for t in walk.all_tensors(graph))
    if count > MOST_LOW_PRECISION_TENSORS:
        text = f"The saved model was not loaded in ONNX Runtime: with {count:,} FP16 tensors"
        yield FileFault(f"{text}, its CPU provider takes minutes to place Casts.", refuses=False)
    elif fault := _load_fault(path):
        save_model(source.graph, original := scratch / "original.onnx")
        text = f"ONNX Runtime does not load the saved model at its default options: {fault}"
        yield _fault(text, _load_fault(original) is not None)


def _fault(text: str, is_inherited: bool) -> FileFault:
    if is_inherited:
        return FileFault(f"{text.rstrip('. ')}. The input model fares no better.", refuses=False)
    return FileFault(text, refuses=True)


def _checker_fault(graph: gs.Graph) -> str | None:
    try:
        validate(graph, with_declared_types=True)
    except GraphError as error:
        return str(error)
    return None


def _load_fault(path: Path) -> str | None:
    """Return ONNX Runtime's error on loading. Its optimizers can crash, so a worker tries it."""
    release_memory()
    try:
        LOADER.call("load", str(path.absolute()))
    except GraphError as error:
        return str(error)
    return None
