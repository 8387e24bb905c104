"""Read the calibration cache that TensorRT's INT8 calibrators wrote, up to version 10."""

import math
import struct
from pathlib import Path

from castguard.base.errors import InputError
from castguard.base.files import require_file

# A cache has each tensor's largest magnitude over this.
_STEPS = 127
_STEP = "Give the file that trtexec's --calib= or a calibrator wrote. Data goes in --calib."


def read_ranges(path: Path) -> dict[str, float]:
    """Return the largest magnitude of each tensor in a cache. Raises InputError."""
    require_file(path, "calibration cache")
    header, *lines = path.read_text("utf-8-sig", "replace").strip().splitlines() or [""]
    if not header.startswith("TRT-"):
        raise InputError(f"{path} is no calibration cache: it does not start with 'TRT-'", _STEP)
    ranges = {}
    for number, line in enumerate(lines, 2):
        name, _, digits = line.strip().rpartition(": ")
        try:
            (scale,) = struct.unpack(">f", int(digits or "0", 16).to_bytes(4))
        except (ValueError, OverflowError) as error:
            cause = f"line {number} of {path} is not a tensor's name and a scale in hex"
            raise InputError(cause, _STEP) from error
        # A calibrator writes zero for a tensor that it never saw a value in.
        if name and 0 < scale < math.inf:
            ranges[name] = _STEPS * scale
    return ranges
