"""Choose the target that the options name."""

from pkgutil import resolve_name

from castguard.base.options import Options
from castguard.targets.base import Target

# Imported on demand, since the DLA's code is large and few runs need it.
_TARGETS = {
    "tensorrt": "tensorrt.target:TensorRTTarget",
    "onnxruntime": "onnxruntime.target:OnnxRuntimeTarget",
    "webgpu": "onnxruntime.target:WebGpuTarget",
    "dla": "dla.target:DlaTarget",
}


def target_for(options: Options) -> Target:
    """Return the target of these options. Raises InputError for options that it cannot honour."""
    kind = resolve_name(f"{__package__}.{_TARGETS[options.target.partition('-')[0]]}")
    target: Target = kind(options)
    return target
