"""What is found in one file: its edits, what is left to the user, and each build's precision."""

import re
import shlex
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from castguard.commands.migrate import advice
from castguard.commands.migrate.edits import Edit

FLOAT_TYPES = ("fp16", "bf16")
QUANTIZED = ("int8", "fp8")
FOUR_BITS = ("int4", "fp4")
EVERY_NODE = ".*"
UNKNOWN_MODEL, UNKNOWN_CACHE, DATA = "MODEL.onnx", "CALIBRATION.cache", "calib.npz"


class Request(NamedTuple):
    """A precision flag, and the branches that must all be taken for it to be set."""

    precision: str
    branches: frozenset[Hashable] = frozenset()


class Pin(NamedTuple):
    """Layers that the build pinned to one type."""

    pattern: str
    type: str
    by_op: bool = False


@dataclass
class Build:
    offset: int
    model: str | None = None
    requests: list[Request] = field(default_factory=list)
    pins: list[Pin] = field(default_factory=list)
    # The values of trtexec's shape flags, by flag.
    shapes: dict[str, str] = field(default_factory=dict)
    has_fp16_io: bool = False
    uses_dla: bool = False
    calibration_cache: str | None = None

    @property
    def is_converted(self) -> bool:
        """Whether its model is one that `castguard run` wrote."""
        return bool(re.search(r"\.castguard[/\\]", self.model or ""))

    def run_lines(self) -> list[str]:
        """Return a `castguard run` line for each precision that the build could end up with."""
        model = self.model or UNKNOWN_MODEL
        start = ["castguard", "run", f"./{model}" if model[0] == "-" else model, "--calib", DATA]
        lines = []
        for request in self._distinct_requests():
            is_quantized = request in QUANTIZED
            # `run --quantize` keeps the rest of the model in FP16, never in BF16.
            types = ["fp16", "--quantize", request] if is_quantized else [request]
            flags = [*self._pin_flags(is_quantized), *self._target_flags(request)]
            if request == "int8" and self.calibration_cache:
                flags.append(f"--calibration-cache={self.calibration_cache}")
            lines.append(shlex.join([*start, "--precision", *types, *flags]))
        return list(dict.fromkeys(lines))

    def _distinct_requests(self) -> list[str]:
        """Return the precisions, without a float type that always comes with a quantized one."""
        quantized = [request for request in self.requests if request.precision in QUANTIZED]
        floats = (request for request in self.requests if request.precision in FLOAT_TYPES)
        alone = [each for each in floats if not any(q.branches <= each.branches for q in quantized)]
        return [request.precision for request in alone + quantized]

    def _target_flags(self, precision: str) -> list[str]:
        shapes, flags = self.shapes, ["--low-precision-io"] if self.has_fp16_io else []
        # Other precisions ran only on the GPU.
        if self.uses_dla and precision in ("fp16", "int8"):
            # A DLA takes one shape, not a range.
            shape = shapes.get("--optShapes") or shapes.get("--shapes")
            shapes = {"--shapes": shape} if shape else {}
            flags += ["--target", "dla-orin"]
        return [f"{flag}={value}" for flag, value in shapes.items()] + flags

    def _pin_flags(self, quantized: bool) -> Iterator[str]:
        excludes_all = Pin(EVERY_NODE, "fp32") in self.pins
        flags = []
        for pin in self.pins:
            suffix = "-op" if pin.by_op else ""
            if pin.type == "fp32":
                flags.append((f"--exclude{suffix}", pin.pattern))
            elif excludes_all and pin.type in FLOAT_TYPES + QUANTIZED:
                flags.append((f"--include{suffix}", pin.pattern))
            if quantized and pin.type in FLOAT_TYPES and pin.pattern != EVERY_NODE:
                flags.append((f"--no-quantize{suffix}", pin.pattern))
        for flag, pattern in dict.fromkeys(flags):
            yield from [f"{flag}={pattern}"] if pattern.startswith("-") else [flag, pattern]


def pins_of(value: str) -> Iterator[Pin]:
    """Parse a value of trtexec's such as `name:fp32,other*:fp16+fp32`."""
    for entry in value.split(","):
        name, _, types = entry.rpartition(":")
        if name := name.strip("'\""):
            glob = ".*".join(map(re.escape, name.split("*")))
            pattern = EVERY_NODE if name == "*" else f"^{glob}$" if "*" in name else name
            yield Pin(pattern, "fp32" if "fp32" in types.split("+") else types)


class Note(NamedTuple):
    """Something that has to be done by hand."""

    offset: int
    problem: str
    advice: str
    # The build that stays as it is, and whose `run` lines are printed while the note is.
    build: Build | None = None


@dataclass
class Findings:
    edits: list[Edit] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    builds: list[Build] = field(default_factory=list)

    def add_build(self, build: Build) -> None:
        self.builds.append(build)
        if any(request.precision in FOUR_BITS for request in build.requests):
            self.note(build.offset, "this build asked for 4 bits", advice.FOUR_BITS)

    def note(self, offset: int, problem: str, next_step: str) -> None:
        self.notes.append(Note(offset, problem, next_step))

    def note_guarded(self, offset: int, build: Build) -> None:
        """List a precision that a version guard keeps from TensorRT 11."""
        if not build.is_converted:
            self.notes.append(Note(offset, advice.GUARDED_PROBLEM, advice.GUARDED, build))

    def note_mentions(self, mentions: Iterable[re.Match[str]]) -> None:
        """List removed names and flags that were found by their spelling alone."""
        for found in mentions:
            next_step = advice.TRTEXEC if found[0].startswith("--") else advice.UNKNOWN_USE
            self.note(found.start(), f"`{found[0]}` is gone from TensorRT 11", next_step)
