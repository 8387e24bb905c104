"""The parts of report.json on the target: speed, DLA placement and quantization."""

from typing import Literal

from castguard.base.formats.record import Record

# The ends of an estimated speed-up's tolerance. The estimate is halfway between them.
Gain = tuple[float, float]
# "GPU" means "not on the DLA": without GPU fallback, such a node fails the run.
Device = Literal["DLA", "GPU", "unknown"]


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
    # The GPU of the estimates. None in older reports, whose estimates span all GPUs in the table.
    gpu: str | None
    # The inputs of the inference that the figures are for.
    shapes: dict[str, list[int]]
    # Whether this engine's FP32 layers may use TF32, and those of an FP32 engine that was timed.
    tf32: bool
    engine: EngineFigures
    fp32_engine: EngineFigures
    estimated_gain: Gain
    # Whether the estimates are against FP32 with TF32. None in older reports, where `tf32` says.
    baseline_tf32: bool | None = None
    # The estimated speed-up is their ratio.
    estimated_latency_ms: float | None = None
    estimated_fp32_latency_ms: float | None = None
    # Where both engines ran on a GPU. These then outrank the estimate.
    latency_ms: float | None = None
    fp32_latency_ms: float | None = None
    # With --quantize: over the same model without Q/DQ. Older reports may have a measured one.
    quantization_gain: Gain | None = None
    # The same from TensorRT-RTX's kernels, where the estimates assume TensorRT's fusion of Q/DQ.
    rtx_quantization_gain: Gain | None = None
    # The low-precision share of the compiled kernels' FLOPs. The verdict uses the graph's share.
    compiled_share: float | None = None
    unfused: list[UnfusedAttention] = []
    choices: list[Choice] = []


class NodePlacement(Record):
    """A node that computes at run time. What TensorRT folds into a constant is not listed."""

    node: str
    op: str
    device: Device
    # The limit that it breaks, or what is unconfirmed. Nodes with one cause share this text.
    reason: str = ""
    # What this node has instead, such as "kernel is 33x33".
    evidence: str = ""
    # The document that states the limit.
    source: str = ""
    # Its index in `Dla.subgraphs`, if it is on the DLA.
    subgraph: int | None = None


class Subgraph(Record):
    """Nodes that can run on the DLA without a break, and so make one loadable."""

    first: str
    last: str
    nodes: int
    # From 0 to 1, of the heavy ops' FLOPs.
    flops_share: float


class Transition(Record):
    """A tensor that passes between the DLA and the GPU, or between two loadables."""

    tensor: str
    source: Device
    destination: Device
    bytes: int | None = None


class Totals(Record):
    """One plan in figures. Unknown nodes count as off the DLA, unless there is no fallback."""

    dla_nodes: int
    gpu_nodes: int
    unknown_nodes: int
    fp32_nodes: int
    clips: int
    loadables: int
    transitions: int
    # From 0 to 1, of the heavy ops' FLOPs: on the DLA, and in unknown nodes. None without any.
    dla_share: float | None
    unknown_share: float | None


class Dla(Record):
    """The placement, predicted from documented limits. Only `engine_differences` is measured."""

    target: str
    core: int
    gpu_fallback: bool
    # The static shape of each input.
    shapes: dict[str, list[int]]
    totals: Totals
    # The same model under the plan for a GPU, to show beside `totals`.
    without_policy: Totals | None = None
    # What the DLA policy decided otherwise than the plan for a GPU: a sentence by node name.
    policy_changes: dict[str, str] = {}
    nodes: list[NodePlacement]
    subgraphs: list[Subgraph]
    transitions: list[Transition]
    # The flags that a build for this target needs.
    trtexec_flags: list[str] = []
    # Where a real engine placed a node otherwise, in sentences. None if none was built.
    engine_differences: list[str] | None = None


class QuantizedLayer(Record):
    """A MatMul, Gemm or Conv."""

    node: str
    op: str
    quantized: bool
    # From 0 to 1, of the heavy ops' FLOPs.
    flops_share: float
    # Why it is not quantized. Layers with one cause share this text.
    reason: str = ""
    # What is particular to this layer, such as the share of the budget that it used.
    evidence: str = ""


class QuantizedFormat(Record):
    """What a format would give. `passed` is None where it was not run."""

    format: str
    passed: bool | None
    detail: str
    # The estimate over FP16.
    speedup: float


class Quantization(Record):
    # "int8" or "fp8", or "fp16" where --quantize auto chose that.
    format: str
    # "castguard", or the plan that was replayed. Older reports name ModelOpt.
    quantizer: str
    # How the activations' scales were chosen.
    calibration: str
    # The number of DequantizeLinear nodes in the result.
    pairs: int = 0
    # From 0 to 1: the heavy ops' FLOPs whose two factors are quantized. None if there are none.
    quantized_share: float | None = None
    # The relative L2 error with every layer that the quantizer chose, before any was taken out.
    full_error: float | None = None
    # By output that has class scores: the share of rows whose largest is the reference's.
    top1_agreement: dict[str, float] = {}
    # The data behind `top1_agreement`, such as "8 validation samples".
    top1_data: str = ""
    # The number of candidate graphs that the search for harmful layers ran.
    trials: int = 0
    layers: list[QuantizedLayer] = []
    # The worst output with each sample run on scales from other samples, and its budget ratio.
    held_out: str | None = None
    held_out_ratio: float | None = None
    # What the calibration data has too few of for that figure to be close.
    too_few: list[str] = []
    # With --calibration-cache: the quantized tensors that it has no scale for.
    not_in_cache: list[str] = []
    formats: list[QuantizedFormat] = []
