"""The NVIDIA GPU of this machine, and the CUDA that NVIDIA's wheels were built for."""

import ctypes
import os
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from castguard.base.errors import GraphError
from castguard.runtime.worker import Worker

# What cuInit answers where there is only the toolkit's stub library, or no device.
_NO_GPU = (34, 100)
_OLDEST_DRIVER_FOR = {12: 525, 13: 580}
_DRIVER_SECONDS = 120


@dataclass(frozen=True)
class LocalGpu:
    name: str = "the NVIDIA GPU"
    # The newest major version of CUDA that its driver runs.
    cuda: int = 0
    # Why its driver does not start, if it does not.
    fault: str = ""

    def obstacle(self, library: str, cuda: int | None) -> tuple[str, str] | None:
        """Return the cause and remedy if `library`, built for this CUDA, cannot use the GPU."""
        if self.fault:
            return self.fault, "Run `nvidia-smi`. After an update of the driver, reboot."
        if cuda is not None and self.cuda < cuda:
            driver = f"driver {_OLDEST_DRIVER_FOR[cuda]} or newer"
            return (
                f"{library} needs CUDA {cuda}, and the driver stops at CUDA {self.cuda}",
                f"Install NVIDIA's {driver}; `nvidia-smi` shows the version.",
            )
        return None


def find_gpu() -> LocalGpu | None:
    """Return the first visible GPU, working or not. The driver starts in another process."""
    try:
        with Worker(__name__, timeout=_DRIVER_SECONDS) as worker:
            gpu: LocalGpu | None = worker.call("first_gpu")
    except GraphError as error:
        return LocalGpu(fault=f"the driver does not start: {error}")
    return gpu


def first_gpu() -> LocalGpu | None:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    if (status := driver.cuInit(0)) in _NO_GPU:
        return None
    if status:
        text = ctypes.c_char_p()
        driver.cuGetErrorString(status, ctypes.byref(text))
        reason = (text.value or b"unknown").decode(errors="replace")
        return LocalGpu(fault=f"the driver does not start: {reason} (CUDA error {status})")
    version, name = ctypes.c_int(), ctypes.create_string_buffer(256)
    driver.cuDriverGetVersion(ctypes.byref(version))
    if driver.cuDeviceGetName(name, len(name), 0):
        return None
    return LocalGpu(name.value.decode(errors="replace"), version.value // 1000)


def cuda_of_wheel(library: str) -> int | None:
    """Return the CUDA version of pip's `tensorrt` or `tensorrt-rtx`, or None if not from pip."""
    return next((n for n in _OLDEST_DRIVER_FOR if _files_of(f"{library}-cu{n}-bindings")), None)


def runtime_environment(library: str) -> dict[str, str]:
    """Return the variables that lead Polygraphy to CUDA 13's runtime wheel, which it overlooks."""
    files = _files_of("nvidia-cuda-runtime") if cuda_of_wheel(library) != 12 else []
    for file in files:
        if file.name.startswith(("libcudart.so", "cudart64_")):
            folder = str(Path(file.locate()).parent)
            if sys.platform == "win32":
                return {"CUDA_PATH": folder}
            folders = filter(None, (folder, os.environ.get("LD_LIBRARY_PATH")))
            return {"LD_LIBRARY_PATH": os.pathsep.join(folders)}
    return {}


def _files_of(distribution: str) -> list[metadata.PackagePath]:
    return [file for each in metadata.distributions(name=distribution) for file in each.files or ()]
