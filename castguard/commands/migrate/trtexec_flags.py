"""The trtexec flags that went with weak typing, and what they asked for."""

import re
from collections.abc import Iterator

from castguard.commands.migrate.intent import Pin, glob_pattern

PRECISION_FLAGS = {
    **{f"--{name}": (name,) for name in ("fp16", "bf16", "int8", "fp8", "int4")},
    "--best": ("fp16", "int8"),
}
PIN_FLAGS = ("--layerPrecisions", "--layerOutputTypes")
VALUE_FLAGS = (*PIN_FLAGS, "--precisionConstraints", "--calib", "--calibProfile")
REMOVED_FLAGS = (*PRECISION_FLAGS, *VALUE_FLAGS)
REMOVED_FLAG = re.compile(rf"(?:(?<![\w-])|(?<=:-))({'|'.join(REMOVED_FLAGS)})(?![\w-])")
# These name trtexec as surely as its name does.
OWN_FLAG = re.compile(r"--(precisionConstraints|layerPrecisions|layerOutputTypes|\w+putIOFormats)")
SIGN_OF_TRTEXEC = re.compile(r"(?i:trt_?exec)|--saveEngine")
# The other flags that TensorRT 11 lost, each with its successor.
RETIRED_FLAGS = {"--restricted": None, "--weightless": "--stripWeights"}
STRONG_FLAG = "--stronglyTyped"
FORMAT_FLAGS = ("--inputIOFormats", "--outputIOFormats")
FORMAT_TYPE = re.compile(r"\b(fp32|fp16|bf16|fp8|int64|int32|int8|int4|uint8|bool):")
SHAPE_FLAGS = ("--shapes", "--minShapes", "--optShapes", "--maxShapes")
SHAPES = re.compile(r"(('[^']+'|[^,$'\"]+):\d+(x\d+)*(,|$))+")


def pins_of(value: str) -> Iterator[Pin]:
    """Parse a value such as `name:fp32,other*:fp16+fp32`."""
    for entry in value.split(","):
        name, _, types = entry.rpartition(":")
        if name := name.strip("'\""):
            yield Pin(glob_pattern(name), "fp32" if "fp32" in types.split("+") else types)


def asks_for_dla(flag: str, value: str) -> bool:
    if flag == "--useDLACore":
        return value != "-1"
    return flag == "--buildDLAStandalone" or (flag == "--layerDeviceTypes" and "DLA" in value)
