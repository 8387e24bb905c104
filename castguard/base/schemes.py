"""The ladder of precisions that a node can climb, and the quantization schemes at its foot.

Nothing heavy is imported, since the options are declared from this.
"""

from dataclasses import dataclass
from enum import IntEnum


class Rung(IntEnum):
    """How precisely a node is computed. Each rung is more accurate and slower than the last."""

    QUANTIZED = 0
    LOW_PRECISION = 1
    FP32_ACCUMULATOR = 2
    FP32 = 3


@dataclass(frozen=True)
class QuantizationScheme:
    """A value of --quantize."""

    # NumPy's name for the type that a QuantizeLinear gives.
    dtype: str
    # Its key in `planning.quantization.CALIBRATORS`.
    calibrator: str = "ModelOpt"
    # The operands of a compute-heavy op that must all be quantized for it to gain.
    operands: tuple[int, ...] = (0, 1)
    # Q/DQ takes FP16 scales and FP8 from opset 19 on.
    opset: int = 19
    # The default budget of a model that has it.
    max_error: float = 1e-1


QUANTIZATION_SCHEMES = {
    "int8": QuantizationScheme("int8"),
    "fp8": QuantizationScheme("float8_e4m3fn"),
}
