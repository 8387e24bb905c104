"""TensorRT's settings for a DLA. TensorRT is never imported."""

from dataclasses import dataclass
from typing import Any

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
        """Set up an `IBuilderConfig`. Without a DLA this does nothing, so check for one first."""
        config.default_device_type = trt.DeviceType.DLA
        config.DLA_core = self.core
        # Reformatting an input or an output would take the GPU, so trtexec forbids that too.
        flags = trt.BuilderFlag
        config.set_flag(flags.GPU_FALLBACK if self.gpu_fallback else flags.DIRECT_IO)
