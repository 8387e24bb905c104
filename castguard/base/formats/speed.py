"""What the engine costs beside FP32's, and how much faster it should be."""

from typing import Literal

from castguard.base.formats.record import Record

# The least and the most of an estimated speed-up.
Gain = tuple[float, float]


class EngineFigures(Record):
    """The cost of one inference: `compiled` from the kernels, or `predicted` from the graph."""

    source: Literal["compiled", "predicted"]
    kernels: int
    attentions: int
    fused_attentions: int
    heavy_kernels: int
    fp32_heavy_kernels: int
    # Each kernel's inputs and outputs, without constants.
    moved_bytes: int
    weight_bytes: int
    activation_bytes: int | None = None
    engine_bytes: int | None = None


class UnfusedAttention(Record):
    softmax: str
    why: str


class Choice(Record):
    """A plan that the user could have. `passed` is None where it was not run."""

    name: str
    passed: bool | None
    detail: str
    estimated_gain: Gain
    flag: str


class Speed(Record):
    # The GPU of the estimates. None: they span all GPUs in the table.
    gpu: str | None
    # The inputs of the inference that the figures are for.
    shapes: dict[str, list[int]]
    tf32: bool
    engine: EngineFigures
    fp32_engine: EngineFigures
    estimated_gain: Gain
    # Where both engines ran on a GPU. These then outrank the estimate.
    latency_ms: float | None = None
    fp32_latency_ms: float | None = None
    # With --quantize: over the same model without Q/DQ. One value twice, if it was measured.
    quantization_gain: Gain | None = None
    # The low-precision share of the compiled kernels' FLOPs. The verdict uses the graph's share.
    compiled_share: float | None = None
    unfused: list[UnfusedAttention] = []
    choices: list[Choice] = []
