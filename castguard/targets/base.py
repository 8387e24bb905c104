"""The interface of a target, the tables of what each runtime lacks, and the choice of a target."""

import tomllib
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from importlib import resources
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, ClassVar

import onnx_graphsurgeon as gs
from pydantic import BaseModel

from castguard.analysis.ranges import Ranges
from castguard.base.errors import InputError
from castguard.base.files import require_file
from castguard.base.findings import Finding
from castguard.base.options import Options, Overflow
from castguard.base.schemes import QDQ_OPSET
from castguard.graph import walk
from castguard.runtime.batching import Feed
from castguard.runtime.simulate.fp16_accumulation import Fp16Accumulation
from castguard.runtime.simulate.simulator import Arithmetic

if TYPE_CHECKING:
    from castguard.targets.dla.building import DlaSettings

# A backend that is asked for by name is shipped on, so its gaps count beside the target's.
_RUNTIME_OF_BACKEND = {"ort-cuda": "onnxruntime", "ort-webgpu": "webgpu"}

# Imported on demand, since the DLA's code is large and few runs need it.
_TARGETS = {
    "tensorrt": "tensorrt.target:TensorRTTarget",
    "onnxruntime": "onnxruntime.target:OnnxRuntimeTarget",
    "webgpu": "onnxruntime.target:WebGpuTarget",
    "dla": "dla.target:DlaTarget",
}


class Target:
    """Where a model will run. The defaults suit a runtime that takes any valid ONNX graph."""

    # Without --backend, the first of these that starts checks the graph, beside the simulator.
    own_backends: ClassVar[tuple[str, ...]]
    builds_engines: ClassVar[bool] = False
    keeps_fp64: ClassVar[bool] = True
    # What a guard does by default: it asserts where the runtime can stop at a bad value.
    overflow: ClassVar[Overflow] = "nan"
    # Whether it computes a node on the CPU, in FP32, when it lacks the kernel.
    falls_back_to_cpu: ClassVar[bool] = False
    needs_static_shapes: ClassVar[bool] = False
    # Without FP32, every FP32 node is costly, and no pass builds before the plan is lowered.
    computes_fp32: ClassVar[bool] = True
    is_dla: ClassVar[bool] = False
    # The opset that it wants, whatever the model's.
    opset: ClassVar[int | None] = None

    def __init__(self, options: Options) -> None:
        # With the changes that this target needs.
        self.options = replace(options, overflow=options.overflow or self.overflow)
        for path in options.plugins:
            require_file(Path(path), "plugin library")
        if options.quantize == "auto" and options.target != "tensorrt":
            cause = f"--quantize auto has no estimate of speed for --target {options.target}"
            raise InputError(cause, "Name the format, such as --quantize int8.")
        self._check_device()
        if options.build and not self.builds_engines:
            cause = f"an engine cannot be built for --target {options.target}"
            raise InputError(cause, "Use --target tensorrt; ONNX Runtime loads the model itself.")
        if options.quantize and options.precision != "fp16":
            cause = f"--quantize keeps the rest of the model in FP16, not {options.precision}"
            raise InputError(cause, "Leave --precision out.")
        if options.quantize and options.opset and options.opset < QDQ_OPSET:
            cause = f"Q/DQ has no FP16 scales in opset {options.opset}"
            raise InputError(cause, f"Give --opset {QDQ_OPSET} or more.")

    def _check_device(self) -> None:
        if self.options.dla_core or self.options.gpu_fallback is not None:
            cause = f"--dla-core and --gpu-fallback do not apply to --target {self.options.target}"
            raise InputError(cause, "Add --target dla-orin or dla-woa, or leave them out.")

    @property
    def runtimes(self) -> Sequence[str]:
        """The names of the tables of op support that apply to it."""
        return [self.options.target]

    @property
    def arithmetic(self) -> Arithmetic:
        """How the simulator computes: for the verdict, searches, stress tests and diagnoses."""
        if self.options.accumulate == "fp16":
            return Fp16Accumulation(block=1, is_compiled=self.builds_engines)
        return self._own_arithmetic()

    def _own_arithmetic(self) -> Arithmetic:
        return Arithmetic()

    @property
    def fuses_fp32_accumulators(self) -> bool:
        """Whether Casts up around an FP16 MatMul give one kernel with an FP32 accumulator."""
        return False

    def unsupported_reason(self, node: gs.Node, opset: int) -> str | None:
        """Return why `node` must not be in low precision here, or None if it may."""
        named = (_RUNTIME_OF_BACKEND.get(backend) for backend in self.options.backends)
        precision = self.options.precision
        for table in map(support_of, (*self.runtimes, *filter(None, named))):
            for gap in table.gap:
                if gap.precision == precision and gap.applies_to(node, opset):
                    lacked = f"{precision.upper()} {walk.op_of(node)}"
                    return gap.says or f"{table.title} has no {lacked}"
        return None

    def tied_nodes(self, graph: gs.Graph) -> Iterator[tuple[list[gs.Node], str]]:
        """Yield each group of nodes that must all be FP32 if one is, with the reason."""
        yield from ()

    def fix_given_shapes(self, graph: gs.Graph) -> None:
        """Edit the input model's shapes before the data is read."""

    def adapt(
        self, graph: gs.Graph, feeds: Iterable[Feed], spared: Collection[str]
    ) -> Iterator[Finding]:
        """Apply exact rewrites before planning, except to the nodes in `spared`."""
        yield from ()

    def adapt_constants(self, graph: gs.Graph) -> None:
        """Apply exact rewrites to the constants that a pass has added."""

    def legalize(self, graph: gs.Graph, ranges: Ranges) -> Iterator[Finding]:
        """Apply exact rewrites to the typed graph, and warn of what no rewrite can fix."""
        yield from ()

    def parse_faults(self, graph: gs.Graph) -> Iterator[str]:
        """Yield why its own parser will refuse the graph, as far as its tables tell."""
        yield from ()

    def dla_settings(self, graph: gs.Graph) -> "DlaSettings | None":
        return None

    def builder_refusal(self, version: str, is_rtx: bool, dla_cores: int) -> str | None:
        """Return why this TensorRT must not build for it, or None if it may."""
        return None


def target_for(options: Options) -> Target:
    """Return the target of these options. Raises InputError for options that it cannot honour."""
    kind = resolve_name(f"{__package__}.{_TARGETS[options.target.partition('-')[0]]}")
    target: Target = kind(options)
    return target


class KernelGap(BaseModel, frozen=True, extra="forbid"):
    """Kernels that are missing or wrong in one precision. Without `ops`, all but `except_ops`."""

    precision: str
    ops: frozenset[str] = frozenset()
    except_ops: frozenset[str] = frozenset()
    below_opset: int | None = None
    # It shows only where a spatial axis of the first input may be longer than this.
    longest_axis: int | None = None
    says: str = ""
    source: str

    def applies_to(self, node: gs.Node, opset: int) -> bool:
        op = walk.op_of(node)
        is_listed = op in self.ops if self.ops else op not in self.except_ops
        if not is_listed or (self.below_opset is not None and opset >= self.below_opset):
            return False
        if self.longest_axis is None:
            return True
        sizes = [None] if node.inputs[0].shape is None else node.inputs[0].shape[2:]
        return not all(isinstance(size, int) and size <= self.longest_axis for size in sizes)


class Missing(BaseModel, frozen=True, extra="forbid"):
    """Ops and types that a runtime has in no precision."""

    ops: frozenset[str] = frozenset()
    types: frozenset[str] = frozenset()
    source: str


class RuntimeSupport(BaseModel, frozen=True, extra="forbid"):
    title: str
    sources: dict[str, str]
    gap: list[KernelGap]
    missing: list[Missing] = []
    missing_in_rtx: Missing = Missing(source="")


@cache
def support_of(runtime: str) -> RuntimeSupport:
    """Return what a runtime lacks, from the TOML file of its name. Each fact has its source."""
    folder = "onnxruntime" if runtime == "webgpu" else runtime
    text = resources.files(__package__).joinpath(f"{folder}/{runtime}.toml").read_text("utf-8")
    return RuntimeSupport.model_validate(tomllib.loads(text))


def is_gap_of_rtx(node: gs.Node) -> bool:
    """Whether TensorRT builds a node's op, and TensorRT-RTX does not."""
    op = node.op + " with a reduction" * (node.attrs.get("reduction", "none") != "none")
    return op in support_of("tensorrt").missing_in_rtx.ops
