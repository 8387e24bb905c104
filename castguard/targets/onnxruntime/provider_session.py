"""A session on one of ONNX Runtime's GPU providers. This runs in a worker."""

import ctypes
import json
import math
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from castguard.base import dtypes
from castguard.base.errors import GraphError
from castguard.runtime.kernels import feedable, ort_values, runtime_message
from castguard.targets.latency import median_milliseconds

PROVIDERS = {"ort-cuda": "CUDAExecutionProvider", "ort-webgpu": "WebGpuExecutionProvider"}

_BF16 = "tensor(bfloat16)"
_TYPE_NAMES = {"float": "fp32", "float16": "fp16", "bfloat16": "bf16", "double": "fp64"}


class ProviderSession:
    def __init__(self, backend: str, tf32: bool) -> None:
        self._provider, self._tf32 = PROVIDERS[backend], tf32
        self._session: Any = None
        self._device: Any = None
        self._profile: str | None = None
        if backend == "ort-webgpu":
            self._device = _webgpu_device()
        elif self._provider not in ort.get_available_providers():
            raise GraphError("this ONNX Runtime was built without CUDA")
        else:
            ort.preload_dlls()

    def describe(self) -> str:
        if self._device is None:
            return f"ONNX Runtime {ort.__version__}, CUDA"
        is_software = self._device.device.type == ort.OrtHardwareDeviceType.CPU
        version = f"ONNX Runtime {ort.__version__}, WebGPU {self._device.ep_metadata['version']}"
        return f"{version} on a software adapter" if is_software else version

    def load(self, path: str) -> None:
        options, providers = ort.SessionOptions(), None
        options.enable_profiling, options.profile_file_prefix = True, f"{path}.profile"
        if self._device is None:
            providers = [(self._provider, {"use_tf32": int(self._tf32)})]
        else:
            options.add_provider_for_devices([self._device], {})
        try:
            session = ort.InferenceSession(path, options, providers, enable_fallback=False)
        except Exception as error:
            # A failed check gives its source line and its condition first, and the cause last.
            cause = str(error).rpartition(" was false. ")[2]
            raise GraphError(runtime_message(Exception(cause or error))) from error
        # ONNX Runtime 1.22 ignores `enable_fallback`.
        session.disable_fallback()
        if self._provider not in session.get_providers():
            raise GraphError(f"ONNX Runtime could not start {self._provider}")
        self._session, self._profile = session, None

    def unload(self) -> None:
        self._session = None

    def run(self, feed: dict[str, Any]) -> dict[str, Any]:
        try:
            outputs = run_with_bf16(self._session, feed)
        except Exception as error:
            raise GraphError(runtime_message(error)) from error
        # One run shows the placement, and the profiler would slow the others.
        self._profile = self._profile or self._session.end_profiling()
        return outputs

    def latency(self, feed: dict[str, Any]) -> float:
        """Time an inference. CUDA's excludes transfers; WebGPU can be awaited only by a copy."""
        self.run(feed)
        on_webgpu = self._device is not None
        infer = partial(self.run, feed) if on_webgpu else bound(self._session, feed, "cuda")
        return median_milliseconds(partial(timeit.timeit, infer, number=1))

    def kernels(self) -> list[dict[str, str]]:
        """Return the kernels that ran for the first feed, from ONNX Runtime's profile."""
        events = json.loads(Path(self._profile).read_bytes(), strict=False) if self._profile else []
        rows = {
            name: {"node": name, "op": op, "provider": args["provider"], "type": _type_of(args)}
            for event in events
            if (name := event["name"].removesuffix("_kernel_time")) != event["name"]
            and not (op := (args := event["args"])["op_name"]).startswith("Memcpy")
        }
        return list(rows.values())


def run_with_bf16(session: Any, feed: dict[str, Any]) -> dict[str, Any]:
    """Run a session whose inputs or outputs may be BF16, which cannot pass as NumPy arrays."""
    names = [output.name for output in session.get_outputs()]
    inputs = _feedable(feed)
    if all(output.type != _BF16 for output in session.get_outputs()):
        return dict(zip(names, session.run(names, inputs), strict=True))
    outputs = session.run_with_ort_values(names, ort_values(inputs))
    return dict(zip(names, map(_array, outputs), strict=True))


def bound(session: Any, feed: dict[str, Any], device: str) -> Callable[[], Any]:
    """Return a function that runs once, with the inputs and outputs left on the device."""
    binding, inputs = session.io_binding(), ort_values(_feedable(feed))
    for name, value in inputs.items():
        binding.bind_ortvalue_input(name, value)
    binding.synchronize_inputs()

    def infer() -> Any:
        # Anew each time, since the shape of an output may depend on the data.
        for output in session.get_outputs():
            binding.bind_output(output.name, device)
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        # An input that stays on the host is not copied, so it has to outlive the binding.
        return binding, inputs

    return infer


def _feedable(feed: dict[str, Any]) -> dict[str, Any]:
    return {n: feedable(v) if isinstance(v, np.ndarray) else v for n, v in feed.items()}


def _array(value: Any) -> Any:
    if value.data_type() != _BF16:
        return value.numpy()
    raw = ctypes.string_at(value.data_ptr(), math.prod(value.shape()) * dtypes.BF16.itemsize)
    return np.frombuffer(raw, dtypes.BF16).reshape(value.shape()).copy()


def _type_of(args: dict[str, Any]) -> str:
    """Return the float type that a kernel computes in. For a Cast, that is its output's."""
    sides = ["input_type_shape", "output_type_shape"][:: -1 if args["op_name"] == "Cast" else 1]
    kinds = [kind for side in sides for entry in args.get(side, ()) for kind in entry]
    return next((_TYPE_NAMES[k] for k in kinds if k in _TYPE_NAMES), (*kinds, "unknown")[0])


def _webgpu_device() -> Any:
    import onnxruntime_ep_webgpu as plugin

    ort.register_execution_provider_library("webgpu", plugin.get_library_path())
    for device in ort.get_ep_devices():
        if device.ep_name == plugin.get_ep_name():
            return device
    raise GraphError("it found no adapter")
