"""The precisions that a plan can give a node, and its reasons for them.

Nothing heavy is imported, since the options are declared from this.
"""

from enum import IntEnum, StrEnum
from typing import Self


class Rung(IntEnum):
    """How precisely a node is computed. Each rung is more accurate and slower than the last."""

    QUANTIZED = 0
    LOW_PRECISION = 1
    FP32_ACCUMULATOR = 2
    FP32 = 3


# The formats of --quantize, each with NumPy's name for the type that a QuantizeLinear gives.
QUANTIZATION_SCHEMES = {"int8": "int8", "fp8": "float8_e4m3fn"}
# Q/DQ takes FP16 scales and FP8 from this opset on.
QDQ_OPSET = 19
# The default budget of a quantized model's outputs that have no task.
QUANTIZED_MAX_ERROR = 1e-1


class Reason(StrEnum):
    """Its value is the text in plan.json. `explanation` says more about the nodes that have it."""

    explanation: str

    def __new__(cls, text: str, explanation: str) -> Self:
        member = str.__new__(cls, text)
        member._value_, member.explanation = text, explanation
        return member

    ALLOWED = "allowed", "nothing speaks against low precision"
    INCLUDED = "included", "--include or --include-op lowers them"
    FP32_ACCUMULATOR = "accumulates in FP32", "their operands are FP16, and their sums FP32"

    # For FP32.
    EXCLUDED = "excluded", "an option names them"
    ABOVE_DATA_MAX = "above --data-max", "an activation passes that limit"
    ABOVE_INIT_MAX = "above --init-max", "a weight passes that limit"
    NOT_SUPPORTED = "not supported", "the op has no low-precision form here"
    ISLAND = "author's FP32 island", "the model's author Cast these to FP32 on purpose"
    ALREADY_QUANTIZED = "already quantized", "rounding would move the scales of their Q/DQ pairs"
    SCALE_BEYOND_FP16 = "scale beyond fp16", "FP16 cannot represent their Q/DQ pair's scale"
    SCALE_BEYOND_BF16 = "scale beyond bf16", "BF16 cannot represent their Q/DQ pair's scale"
    TOO_LARGE = "too large", "their values could overflow"
    TOO_SMALL = "too small", "their values would round to zero"
    RANGE_UNKNOWN = "range unknown", "no sample reached them"
    NOT_CHECKED = "not checked", "the data cannot show their errors"
    BUILDS_MASK = "builds a mask", "they build an attention mask from a huge constant"
    DECIDES_SHAPE = "decides a length or shape", "rounding could change a length or shape"
    FEEDS_INDEX = "feeds a rounding or index", "rounding could change an index or a whole number"
    COORDINATES = "computes coordinates", "they compute positions that need every bit"
    ANGLE = "computes an angle", "they compute large angles, which need every bit"
    COUNTS = "counts in floats", "they work on lengths or positions, which can outgrow exact values"
    COMPARES_INPUTS = "compares raw inputs", "they test inputs for exact values"
    EPSILON = "epsilon guard", "a tiny constant that prevents a division by zero would vanish"
    EXPONENTIAL = "exponential", "an exponential could overflow or vanish"
    LONG_REDUCTION = "long reduction", "they add up very many values"
    UPDATES_STATE = "updates state", "a small change would be lost at every step of a stream"
    BEFORE_OUTPUT = "before an FP32 output", "they are cheap, and only an FP32 output follows"
    BUDGET = "needed for the budget", "in low precision they add too much error"
    STRESS_TEST = "breaks on unseen inputs", "a larger, smaller or longer input would go wrong here"
    SAVES_CASTS = "saves Casts", "they are cheap, and lie between FP32 nodes"
    SAVES_TRANSITIONS = "saves DLA transitions", "on the DLA they would cost more than they save"

    # For FP16 in place of INT8 or FP8.
    NO_QUANTIZE = "excluded from quantization", "--no-quantize or --no-quantize-op names them"
    TAKEN_OUT = "taken out for the budget", "in 8 bits they add too much error"
    NO_KERNEL = "has no 8-bit form", "there is no 8-bit kernel for such operands"
    NO_FASTER = "no faster in 8 bits", "the estimate finds no gain over FP16"
    NESTED = "in a nested graph", "only the main graph is quantized"
    NO_SCALE = "no scale fits", "their input has a mask, NaN or Inf"


def explained(reason: str) -> str:
    """Return a reason with its explanation. A pass of the user's may give one that has none."""
    explanation = next((each.explanation for each in Reason if each == reason), "")
    return f"{reason}: {explanation}" if explanation else reason
