"""An engine's final kernels, as the builder logs them or as the engine inspector gives them."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

# The log messages that `parse_log` needs begin with these.
LOGGED = ("Layers:", "Total Weights Memory", "Total Activation Memory")

# Words of a tensor's "Datatype" or "Format/Datatype". The first that is found counts.
_TYPES = {
    **dict.fromkeys(("bfloat16", "bf16"), "bf16"),
    **dict.fromkeys(("half", "fp16"), "fp16"),
    **{name: name for name in ("fp8", "fp4", "int4", "int8", "int32", "int64", "bool")},
    **dict.fromkeys(("float", "fp32"), "fp32"),
}
# They order streams or compute shapes on the host.
_NOT_KERNELS = ("signal", "wait", "shape_call", "reshape", "cast", "NoOp", "Constant")
_SIDES = ("Inputs", "Constants", "Outputs")
_LAYER = re.compile(
    r"Name: (?P<Name>.*?), LayerType: (?P<LayerType>[^,]*), Inputs: (?P<Inputs>\[.*?\])"
    r"(?:, Constants: (?P<Constants>\[.*?\]))?, Outputs: (?P<Outputs>\[\]|\[ \{.*?\}\])"
    r"(?:.*?TacticName: (?P<TacticName>[^,]*))?.*?(?:Metadata: (?P<Metadata>.*))?",
    re.S,
)
_TENSOR = re.compile(
    r"\{ Name: (.*?), (?:Location: \w+, )?Dimensions: \[([-\d, ]*)\].*?Datatype: ([^,}]*)", re.S
)
_NODE = re.compile(r"\[ONNX Layer: (.*?)\](?=[\x1e\x1f]|\[ONNX|\s*$)", re.S)

Accumulator = Literal["fp16", "fp32"]
# In "f16f16_f16f32_f32" the middle pair is the operands' type and the accumulator's. Older names
# have "h" (half) or "s" (single) for the accumulator, before the instruction's shape or the family.
_ACCUMULATORS: dict[Accumulator, re.Pattern[str]] = {
    "fp16": re.compile(r"f(16|32)_f16f16_f|_h(884|1688|16816)"),
    "fp32": re.compile(r"f(16|32)_[bt]?f(16|32)f32_f|_f16f16f32_|_s(884|1688|16816|cudnn|gemm)"),
}


class KernelTensor(NamedTuple):
    name: str
    # -1 where a size is free.
    dims: tuple[int, ...]
    type: str


class Kernel(NamedTuple):
    name: str
    kind: str
    inputs: list[KernelTensor]
    constants: list[KernelTensor]
    outputs: list[KernelTensor]
    # Its ONNX nodes. Some Casts and views are left out, and a node may be in several kernels.
    nodes: list[str]
    # None unless the tactic's name shows it. TensorRT-RTX's names never do, without a GPU.
    accumulator: Accumulator | None = None


@dataclass(frozen=True)
class EngineLayout:
    kernels: list[Kernel]
    weight_bytes: int | None = None
    activation_bytes: int | None = None


def parse_log(messages: Iterable[str]) -> EngineLayout | None:
    """Read the kernels from the builder's log, whose format is undocumented. None on any doubt."""
    layers, weights, activations = (
        next((text for text in reversed(list(messages)) if text.startswith(start)), "")
        for start in LOGGED
    )
    lines = re.split(r"\n(?=Name: )", layers.partition("\n\nBindings:")[0].rstrip())[1:]
    matches = [match for line in lines if (match := _LAYER.fullmatch(line))]
    if not lines or len(matches) < len(lines):
        return None
    kernels = kernels_of(map(_as_inspected, matches))
    return EngineLayout(kernels, _number_in(weights), _number_in(activations))


def kernels_of(layers: Iterable[Mapping[str, Any]]) -> list[Kernel]:
    """Read the kernels from the "Layers" of the engine inspector's JSON."""
    return [_kernel(layer) for layer in layers if layer.get("LayerType") not in _NOT_KERNELS]


def _kernel(layer: Mapping[str, Any]) -> Kernel:
    inputs, constants, outputs = (list(map(_operand, layer.get(side, ()))) for side in _SIDES)
    nodes = list(dict.fromkeys(_NODE.findall(layer.get("Metadata") or "")))
    name, kind, tactic = layer["Name"], layer.get("LayerType", ""), layer.get("TacticName") or ""
    sums = next((each for each, pattern in _ACCUMULATORS.items() if pattern.search(tactic)), None)
    return Kernel(name, kind, inputs, constants, outputs, nodes, sums)


def _operand(tensor: Mapping[str, Any]) -> KernelTensor:
    text = tensor.get("Format/Datatype", tensor.get("Datatype", "")).lower()
    kind = next((kind for word, kind in _TYPES.items() if word in text), "unknown")
    return KernelTensor(tensor.get("Name", ""), tuple(tensor.get("Dimensions", ())), kind)


def _as_inspected(match: re.Match[str]) -> dict[str, Any]:
    layer: dict[str, Any] = match.groupdict("")
    for side in _SIDES:
        layer[side] = [
            {"Name": name, "Dimensions": map(int, re.findall(r"-?\d+", dims)), "Datatype": kind}
            for name, dims, kind in _TENSOR.findall(layer[side])
        ]
    return layer


def _number_in(message: str) -> int | None:
    return int(match[0]) if (match := re.search(r"\d+", message)) else None
