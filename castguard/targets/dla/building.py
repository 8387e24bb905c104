"""The machines that have a DLA, and TensorRT's settings for them. TensorRT is never imported."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base.errors import InputError
from castguard.graph import ops, walk
from castguard.graph.weights import weight_of

_UINT8 = np.dtype(np.uint8)
_TRTEXEC_FLAGS = {
    "ADJUST_FOR_DLA": "--adjustForDLA",
    "REPORT_CAPABILITY_DLA": "--reportCapabilityDLA",
    "ENABLE_UINT8_AND_ASYMMETRIC_QUANTIZATION_DLA": "--uint8AsymmetricQuantizationDLA",
}


@dataclass(frozen=True)
class DlaSettings:
    target: str
    core: int
    gpu_fallback: bool
    uint8_or_asymmetric: bool

    def parser_flags(self) -> list[str]:
        """Return the members of `OnnxParserFlag` to set.

        REPORT_CAPABILITY_DLA needs the parser to have the config. It stops the parser at the first
        layer that is not for the DLA, so it would defeat GPU fallback.
        """
        wanted = (True, not self.gpu_fallback, self.uint8_or_asymmetric)
        return [name for name, is_set in zip(_TRTEXEC_FLAGS, wanted, strict=True) if is_set]

    def trtexec_flags(self) -> list[str]:
        return [
            f"--useDLACore={self.core}",
            *(["--allowGPUFallback"] if self.gpu_fallback else []),
            *(_TRTEXEC_FLAGS[name] for name in self.parser_flags()),
        ]

    def polygraphy_flags(self) -> list[str]:
        """Return Polygraphy's flags. It has none for the core, and these replace its default."""
        fallback = "--allow-gpu-fallback" if self.gpu_fallback else "--direct-io"
        return ["--use-dla", fallback, "--onnx-flags", "NATIVE_INSTANCENORM", *self.parser_flags()]

    def configure(self, config: Any, trt: Any) -> None:
        """Set up an `IBuilderConfig`. Ask `refusal` first: without a DLA this does nothing."""
        config.default_device_type = trt.DeviceType.DLA
        config.DLA_core = self.core
        # Reformatting an input or an output would take the GPU, so trtexec forbids that too.
        flags = trt.BuilderFlag
        config.set_flag(flags.GPU_FALLBACK if self.gpu_fallback else flags.DIRECT_IO)

    def refusal(self, version: str, is_rtx: bool, cores: int) -> str | None:
        """Return why this builder cannot be used and what is needed, or None if it has the DLA."""
        target = DEVICES[self.target]
        release = (*map(int, re.findall(r"\d+", version)), 0, 0, 0)[:3]
        if is_rtx:
            cause = "TensorRT-RTX cannot build for a DLA"
        elif release < target.oldest_tensorrt or release in target.tensorrt_without_dla:
            cause = f"TensorRT {version} has no strongly typed DLA on {target.title}"
        elif not cores:
            cause = "this machine has no DLA core"
        elif self.core >= cores:
            return f"--dla-core is {self.core}, but the last core of this machine is {cores - 1}"
        else:
            return None
        return f"{cause}; --target {self.target} needs {target.needs}"


def settings_for(graph: gs.Graph, target: str, core: int, gpu_fallback: bool | None) -> DlaSettings:
    """Return the settings for a graph. A `gpu_fallback` of None means the target's default."""
    has_uint8 = any(tensor.dtype in {_UINT8} for tensor in walk.all_tensors(graph))
    is_asymmetric = any(map(_may_be_asymmetric, walk.all_nodes(graph)))
    fallback = allows_fallback(target, gpu_fallback)
    return DlaSettings(target, core, fallback, has_uint8 or is_asymmetric)


def _may_be_asymmetric(node: gs.Node) -> bool:
    zero = walk.operand(node, 2) if walk.op_of(node) in ops.QUANTIZING else None
    # Exporters pass a constant through an Identity, or a Cast to the quantized type.
    zero = zero and walk.source(zero, ("Identity", "Cast"))
    if isinstance(zero, gs.Constant):
        return bool(weight_of(zero).read().astype(np.float32).any())
    return zero is not None


def allows_fallback(target: str, asked: bool | None) -> bool:
    """Whether layers may leave the DLA. `asked` is the value of --gpu-fallback."""
    if asked and not DEVICES[target].has_gpu_fallback:
        cause = f"the DLA of {DEVICES[target].title} has no GPU fallback"
        raise InputError(cause, "Leave --gpu-fallback out, or use --target tensorrt.")
    return DEVICES[target].has_gpu_fallback if asked is None else asked


@dataclass(frozen=True)
class DlaDevice:
    title: str
    has_gpu_fallback: bool
    computes_int8: bool
    largest_batch: int
    # The releases, as (major, minor, patch), that build strongly typed networks for its DLA.
    oldest_tensorrt: tuple[int, int, int]
    tensorrt_without_dla: tuple[tuple[int, int, int], ...]
    needs: str


DEVICES = {
    "dla-orin": DlaDevice(
        title="Orin",
        has_gpu_fallback=True,
        computes_int8=True,
        largest_batch=4096,
        oldest_tensorrt=(11, 4, 1),
        tensorrt_without_dla=((11, 5, 0),),
        needs="a Jetson AGX Orin with TensorRT 11.4.1 and JetPack 7.2.2 or later",
    ),
    "dla-woa": DlaDevice(
        title="Windows on ARM",
        has_gpu_fallback=False,
        computes_int8=False,
        largest_batch=1,
        oldest_tensorrt=(11, 4, 0),
        tensorrt_without_dla=(),
        needs="a Windows on ARM machine with a DLA, such as RTX Spark, and TensorRT 11.4 or later",
    ),
}
