"""Start the backends of a run."""

from dataclasses import dataclass, field
from pathlib import Path

from castguard.base.errors import InputError
from castguard.base.options import BUILDERS
from castguard.targets import cuda
from castguard.targets.backend import Backend, SimulatorBackend, Unavailable
from castguard.targets.base import Target
from castguard.targets.onnxruntime.backend import OnnxRuntimeBackend
from castguard.targets.tensorrt.backend import TensorRTBackend


@dataclass
class Backends:
    """The backends of a run. `simulate` has the target's arithmetic, and always runs."""

    simulate: SimulatorBackend
    real: list[Backend] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    # Those that were not asked for by name and could not start, with the reason.
    unavailable: dict[str, str] = field(default_factory=dict)
    # That there is a GPU, and why nothing was checked on it.
    alerts: list[str] = field(default_factory=list)

    @property
    def builders(self) -> list[TensorRTBackend]:
        return [backend for backend in self.real if isinstance(backend, TensorRTBackend)]

    def stop(self) -> None:
        for backend in self.real:
            backend.stop()


def create_backend(name: str, target: Target, scratch: Path) -> Backend:
    if name == "simulate":
        return SimulatorBackend(target.arithmetic)
    return (TensorRTBackend if name in BUILDERS else OnnxRuntimeBackend)(name, target, scratch)


def start_or_refuse(backend: Backend, role: str) -> str:
    """Start a backend that was asked for by name and return its version, or raise InputError."""
    try:
        return backend.start()
    except Unavailable as error:
        cause = f"the {role} {backend.name} cannot start: {error}"
        raise InputError(cause, error.remedy) from error


def gpu_alerts(name: str, fault: Unavailable | None) -> list[str]:
    """Return the warning, if any, that a backend cannot run on this machine's GPU."""
    return [f"There is a GPU, but {name} cannot run on it: {fault.advice}"] if fault else []


def start_backends(target: Target, scratch: Path) -> Backends:
    """Start the simulator and the named backends, or else the target's first that starts."""
    named = target.options.backends
    if "ort-webgpu" in named and target.options.precision == "bf16":
        raise InputError("WebGPU has no BF16 kernels", "Use fp16, or another --backend.")
    backends = Backends(SimulatorBackend(target.arithmetic))
    backends.versions["simulate"] = start_or_refuse(backends.simulate, "backend")
    for name in dict.fromkeys(name for name in named if name != "simulate"):
        backends.real.append(backend := create_backend(name, target, scratch))
        backends.versions[name] = start_or_refuse(backend, "backend")
    own = [create_backend(name, target, scratch) for name in target.own_backends if not named]
    for backend in [backend for backend in own if backend.is_installed] or own[:1]:
        try:
            backends.versions[backend.name] = backend.start()
        except Unavailable as error:
            backends.unavailable[backend.name] = error.advice
            # Another device's target is only prepared here.
            is_for_this_gpu = backend.name != "ort-webgpu" and not target.needs_static_shapes
            if is_for_this_gpu and cuda.find_gpu():
                backends.alerts += gpu_alerts(backend.name, error)
        else:
            backends.real.append(backend)
            break
    for backend in backends.real:
        backends.alerts += gpu_alerts(backend.name, backend.gpu_fault)
    return backends
