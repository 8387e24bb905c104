"""TensorRT and TensorRT-RTX as backends: always strongly typed, and run where there is a GPU."""

import importlib.util
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import onnx_graphsurgeon as gs

from castguard import dtypes
from castguard.backends.base import Backend, Loaded, Unavailable
from castguard.backends.profile import profile_of
from castguard.backends.worker import Worker, spawn
from castguard.data.batching import Feed
from castguard.errors import GraphError, one_line
from castguard.graph import edit, retype
from castguard.graph.save import save_model
from castguard.runtime.session import as_type

_OLDEST_STRONGLY_TYPED = (10, 12)
_TYPE_NAMES = {"FLOAT": "FP32", "HALF": "FP16"}


class TensorRT(Backend):
    def __init__(self, scratch: Path, rtx: bool) -> None:
        self.name = "tensorrt-rtx" if rtx else "tensorrt"
        self._scratch, self._rtx = scratch, rtx
        self.runs = False

    @property
    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.name.replace("-", "_")) is not None

    def start(self) -> str:
        install = f'Install castguard with its "{"rtx" if self._rtx else "tensorrt"}" extra.'
        if not self.is_installed:
            raise Unavailable(f"{self.name} is not installed", install)
        try:
            with self._worker() as worker:
                version, self.runs = worker.call("describe")
        except GraphError as error:
            raise Unavailable(f"{self.name} does not load: {error}", install) from error
        if self._rtx:
            return f"TensorRT-RTX {version}"
        if tuple(map(int, version.split(".")[:2])) < _OLDEST_STRONGLY_TYPED:
            raise Unavailable(f"TensorRT {version} is older than 10.12", install)
        if not self.runs:
            raise Unavailable(
                "TensorRT needs an NVIDIA GPU", "Use tensorrt-rtx, which builds without one."
            )
        return f"TensorRT {version}"

    def _worker(self) -> AbstractContextManager[Worker]:
        environment = {
            "POLYGRAPHY_USE_TENSORRT_RTX": str(int(self._rtx)),
            "POLYGRAPHY_AUTOINSTALL_DEPS": "0",
        }
        return spawn("castguard.backends.polygraphy_engine:Engine", environment)

    @contextmanager
    def load(self, graph: gs.Graph, feeds: Iterable[Feed]) -> Iterator[Loaded]:
        if self.runs:
            graph = _with_numpy_interface(graph)
        profile = profile_of(feeds)
        spans = [{name: tuple(span) for name, span in part.items()} for part in profile]
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder, self._worker() as worker:
            path = Path(folder, "model.onnx")
            save_model(graph, path)
            try:
                size, heavy = worker.call("build", str(path), *spans)
            except GraphError as error:
                raise GraphError(
                    f"the build failed: {_first_complaint(worker.log()) or error}"
                ) from error
            layers = ", ".join(
                f"{count} {_TYPE_NAMES.get(kind, kind)}" for kind, count in sorted(heavy.items())
            )
            detail = f"{size / 1e6:.1f} MB engine" + (f", heavy layers {layers}" if layers else "")

            def run(feed: Feed) -> dict[str, Any]:
                typed = {
                    tensor.name: as_type(feed[tensor.name], tensor.dtype) for tensor in graph.inputs
                }
                outputs: dict[str, Any] = worker.call("run", typed)
                return outputs

            yield (
                Loaded(run, detail) if self.runs else Loaded(None, f"not run (no GPU); {detail}")
            )


def _with_numpy_interface(graph: gs.Graph) -> gs.Graph:
    """Polygraphy cannot pass BF16 through NumPy, and TensorRT reads FP64 as FP32."""
    awkward = [
        n
        for n, dtype in retype.interface_types(graph).items()
        if dtype in (dtypes.BF16, dtypes.FP64)
    ]
    if awkward:
        graph = edit.clone(graph)
        retype.set_interface_types(graph, dict.fromkeys(awkward, dtypes.FP32))
    return graph


def _first_complaint(log: str) -> str:
    """The parser's summary names the node. Failing that, the first error is the cause."""
    found = re.search(r"^\[E\] (In node .*)", log, re.M) or re.search(r"^\[E\] (.*)", log, re.M)
    return one_line(found[1], 300) if found else ""
