"""What a weakly typed build asked for, and the `castguard run` lines that ask for the same."""

import re
import shlex
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

LOW = ("fp16", "bf16")
QUANTIZED = ("int8", "fp8")
FOUR_BITS = ("int4", "fp4")
EVERY_NODE = ".*"
UNKNOWN_MODEL, DATA = "MODEL.onnx", "calib.npz"


class Request(NamedTuple):
    """A precision flag, and the branches that must all be taken for it to be set."""

    precision: str
    branches: frozenset[Hashable] = frozenset()


class Pin(NamedTuple):
    """Layers that were held at one type."""

    pattern: str
    type: str
    by_op: bool = False


@dataclass
class Build:
    offset: int
    model: str | None = None
    requests: list[Request] = field(default_factory=list)
    pins: list[Pin] = field(default_factory=list)
    options: list[str] = field(default_factory=list)
    uses_dla: bool = False

    def run_lines(self) -> list[str]:
        """One line for each precision that the build could end up with."""
        model = self.model or UNKNOWN_MODEL
        start = ["castguard", "run", f"./{model}" if model[0] == "-" else model, "--calib", DATA]
        end = [*self.options, *(["--target", "dla-orin"] if self.uses_dla else [])]
        lines = []
        for precision, quantize in self._variants():
            kinds = ["--precision", precision, *(["--quantize", quantize] if quantize else [])]
            lines.append(shlex.join([*start, *kinds, *self._pin_flags(bool(quantize)), *end]))
        return list(dict.fromkeys(lines))

    def _variants(self) -> Iterator[tuple[str, str | None]]:
        low = [request for request in self.requests if request.precision in LOW]
        quantized = [request for request in self.requests if request.precision in QUANTIZED]
        for request in low:
            if not any(other.branches <= request.branches for other in quantized):
                yield request.precision, None
        for request in quantized:
            beside = {other.precision for other in low if other.branches <= request.branches}
            yield min(beside, key=LOW.index, default=LOW[0]), request.precision

    def _pin_flags(self, quantized: bool) -> Iterator[str]:
        # An FP16 pin in an INT8 build kept a layer from being quantized.
        held = ("fp32", *LOW) if quantized else ("fp32",)
        everything_held = Pin(EVERY_NODE, "fp32") in self.pins
        flags = []
        for pin in self.pins:
            suffix = "-op" if pin.by_op else ""
            if pin.type in held and (pin.type == "fp32" or pin.pattern != EVERY_NODE):
                flags.append((f"--exclude{suffix}", pin.pattern))
            elif everything_held and pin.type in LOW + QUANTIZED:
                flags.append((f"--include{suffix}", pin.pattern))
        for flag, pattern in dict.fromkeys(flags):
            yield from [f"{flag}={pattern}"] if pattern.startswith("-") else [flag, pattern]


def glob_pattern(name: str) -> str:
    """A layer name that may hold `*`, as `--exclude` takes it."""
    if name == "*":
        return EVERY_NODE
    return f"^{'.*'.join(map(re.escape, name.split('*')))}$" if "*" in name else name
