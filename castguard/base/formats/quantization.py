"""What --quantize did. Part of report.json."""

from castguard.base.formats.record import Record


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


class Quantization(Record):
    # A value of --quantize.
    format: str
    # Such as "ModelOpt 0.49.0".
    quantizer: str
    # How the activations' scales were chosen.
    calibration: str
    # The number of QuantizeLinear nodes in the result.
    pairs: int
    # From 0 to 1: the heavy ops' FLOPs whose two factors are quantized. None if there are none.
    quantized_share: float | None
    # The relative L2 error with every layer that the quantizer chose, before any was taken out.
    full_error: float | None = None
    # By output that holds class scores: the share of rows whose largest is the reference's.
    top1_agreement: dict[str, float] = {}
    # The data behind `top1_agreement`, such as "8 validation samples".
    top1_data: str = ""
    # The number of candidate graphs that the search for harmful layers ran.
    trials: int = 0
    layers: list[QuantizedLayer]
