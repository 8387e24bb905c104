"""ONNX Runtime's CUDA and WebGPU providers as backends. The model runs as it would ship."""

import importlib.util
import os
import re
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx_graphsurgeon as gs
import onnxruntime

from castguard.base.errors import GraphError, install_command, install_step
from castguard.base.formats.report import KernelRow
from castguard.base.text import one_line
from castguard.graph.model_file import save_model
from castguard.runtime.batching import Feed
from castguard.runtime.worker import Worker
from castguard.targets import cuda
from castguard.targets.backend import Backend, Loaded, Unavailable, remotely
from castguard.targets.base import Target
from castguard.targets.onnxruntime.provider_session import PROVIDERS

# It takes effect only where there is no GPU, and the version then says so.
_ALLOW_SOFTWARE = "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"
_GET_AN_ADAPTER = (
    "It needs a GPU with FP16 shaders, and libvulkan1 on Linux. Without a GPU, install Mesa's "
    "lavapipe 26 or newer (conda-forge: mesa-lavapipe) and set VK_DRIVER_FILES to its "
    "lvp_icd JSON file."
)
_OLDEST_WITH_PLUGINS = (1, 24, 4)
# A line of its log: the severity, the place in its source, and the message.
_LOG_LINE = re.compile(r"\[([WEF]):onnxruntime:[^\]]*\] (.*?)(?:\x1b\[m)?$", re.M)


class OnnxRuntimeBackend(Backend):
    def __init__(self, name: str, target: Target, scratch: Path) -> None:
        options = target.options
        self.name, self._scratch, self._provider = name, scratch, PROVIDERS[name]
        self._tf32 = options.tf32 and name == "ort-cuda"
        # One process for all graphs, since it keeps the shaders that it has compiled.
        self._worker = Worker(
            "castguard.targets.onnxruntime.provider_session:ProviderSession",
            (name, self._tf32),
            {_ALLOW_SOFTWARE: os.environ.get(_ALLOW_SOFTWARE, "1")},
            options.backend_timeout,
        )

    def start(self) -> str:
        """Check that a trial Conv is right on the provider, and return the provider's version."""
        remedy = self._require_cuda() if self.name == "ort-cuda" else self._require_webgpu()
        try:
            self.run_trial()
            return str(self._worker.call("describe"))
        except GraphError as error:
            self.stop()
            raise Unavailable(str(error), remedy) from error

    def _require_cuda(self) -> str:
        """Raise Unavailable if CUDA cannot work here. Return the remedy for a failed trial."""
        if (gpu := cuda.find_gpu()) is None:
            raise Unavailable("there is no NVIDIA GPU", "Run `nvidia-smi` to check its driver.")
        major = getattr(onnxruntime, "cuda_version", "").partition(".")[0]
        if obstacle := gpu.obstacle("onnxruntime-gpu", int(major) if major else None):
            raise Unavailable(*obstacle)
        return install_step("cuda")

    def _require_webgpu(self) -> str:
        if not importlib.util.find_spec("onnxruntime_ep_webgpu"):
            raise Unavailable("the WebGPU plugin is not installed", install_step("webgpu"))
        version = onnxruntime.__version__
        if tuple(map(int, re.findall(r"\d+", version))) < _OLDEST_WITH_PLUGINS:
            upgrade = install_command(f"{onnxruntime.package_name}>=1.24.4")
            step = f"Run `{upgrade}`, in an environment without ModelOpt if that pins it."
            raise Unavailable(f"the WebGPU plugin cannot load in ONNX Runtime {version}", step)
        return _GET_AN_ADAPTER

    def stop(self) -> None:
        self._worker.close()

    @contextmanager
    def load(self, graph: gs.Graph, feeds: Iterable[Feed]) -> Iterator[Loaded]:
        worker, logged = self._worker, dict[str, None]()

        def messages() -> list[str]:
            for severity, text in _LOG_LINE.findall(worker.printed()):
                logged[f"{'warning' if severity == 'W' else 'error'}: {one_line(text, 400)}"] = None
            return list(logged)

        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            save_model(graph, path := Path(folder, "model.onnx"))
            worker.printed()
            try:
                worker.call("load", str(path))
                yield Loaded(
                    remotely(worker, "run", graph),
                    tf32=self._tf32,
                    latency=remotely(worker, "latency", graph),
                    placement=self._placement,
                    messages=messages,
                )
            except GraphError as error:
                # Only the log names a library that did not load.
                errors = [m.removeprefix("error: ") for m in messages() if m.startswith("error")]
                if errors and errors[0][-60:].rstrip(".") not in str(error):
                    raise GraphError(f"{error}: {errors[0]}") from error
                raise
            finally:
                if worker.is_alive:
                    worker.call("unload")

    def _placement(self) -> tuple[list[KernelRow], str]:
        kernels = [KernelRow(**row) for row in self._worker.call("kernels")]
        counts = Counter(kernel.provider for kernel in kernels)
        working = [kernel for kernel in kernels if kernel.op != "Cast"]
        if working and all(kernel.provider != self._provider for kernel in working):
            raise GraphError(f"no node ran on {self._provider}: all fell back to the CPU")
        return kernels, ", ".join(
            f"{count:,} nodes on {provider.removesuffix('ExecutionProvider')}"
            for provider, count in counts.most_common()
        )
