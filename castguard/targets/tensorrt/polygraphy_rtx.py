"""A script for `polygraphy run`, whose flags cannot set these for TensorRT-RTX."""

from importlib import import_module
from typing import Any

from castguard.targets.cuda import find_gpu


def with_tf32(builder: Any, network: Any, config: Any) -> None:
    """Build for the GPU at hand: the portable engine leaves some out, such as Turing's."""
    if find_gpu():
        config.num_compute_capabilities = 1
        config.set_compute_capability(import_module("tensorrt_rtx").ComputeCapability.CURRENT, 0)


def without_tf32(builder: Any, network: Any, config: Any) -> None:
    with_tf32(builder, network, config)
    config.clear_flag(import_module("tensorrt_rtx").BuilderFlag.TF32)
