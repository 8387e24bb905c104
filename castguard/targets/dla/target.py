"""The DLA as a target."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

import onnx_graphsurgeon as gs

from castguard.analysis.ranges import Ranges
from castguard.base.errors import InputError
from castguard.base.findings import Finding
from castguard.base.options import Options
from castguard.base.text import counted
from castguard.runtime.batching import Feed
from castguard.targets.dla import adapting
from castguard.targets.dla.building import DEVICES, DlaSettings, allows_fallback, settings_for
from castguard.targets.tensorrt.target import TensorRTTarget


class DlaTarget(TensorRTTarget):
    """A DLA. With GPU fallback, the other nodes run on TensorRT and get its workarounds."""

    needs_static_shapes = True
    computes_fp32 = False
    opset = 20

    def __init__(self, options: Options) -> None:
        self.device = DEVICES[options.target]
        super().__init__(options)
        self.gpu_fallback = allows_fallback(options.target, options.gpu_fallback)
        if self.gpu_fallback:
            return
        if options.overflow in ("flag", "assert"):
            cause = f"--overflow {options.overflow} counts in integers, which needs GPU fallback"
            raise InputError(cause, "Leave it out.")
        # A guard's Clip works on FP32 or integers, so it would have nowhere to run.
        self.options = replace(self.options, overflow="none", assert_integers=False)

    def _check_device(self) -> None:
        options, has_int8 = self.options, self.device.computes_int8
        types = "FP16 and INT8" if has_int8 else "FP16"
        cause = f"the DLA of {self.device.title} computes only in {types}"
        if "bf16" in (options.precision, *options.io_type.values()):
            raise InputError(f"{cause}, not BF16", "Use fp16, or --target tensorrt.")
        step = "Use --quantize int8" if has_int8 else "Leave --quantize out"
        if options.quantize == "fp8":
            raise InputError(f"{cause}, not FP8", f"{step}, or use --target tensorrt.")
        if options.quantize == "int8" and not has_int8:
            cause += "; there INT8 is only a storage format"
            raise InputError(cause, f"{step}, or use --target tensorrt.")

    @property
    def runtimes(self) -> list[str]:
        return ["tensorrt"]

    @property
    def fuses_fp32_accumulators(self) -> bool:
        return self.gpu_fallback

    def fix_given_shapes(self, graph: gs.Graph) -> None:
        adapting.fix_given_shapes(graph, self.options)

    def adapt(
        self, graph: gs.Graph, feeds: Iterable[Feed], spared: Collection[str]
    ) -> Iterator[Finding]:
        adapting.fix_shapes_from_data(graph, feeds, self.options.target)
        folded = counted(adapting.fold_constants(graph, spared), "node")
        adapting.remove_copies(graph)
        self.adapt_constants(graph)
        yield Finding(f"Made the shapes static, and folded {folded} into constants.")

    def adapt_constants(self, graph: gs.Graph) -> None:
        adapting.match_constant_ranks(graph, self.options.target)

    def legalize(self, graph: gs.Graph, ranges: Ranges) -> Iterator[Finding]:
        if self.gpu_fallback:
            yield from super().legalize(graph, ranges)

    def dla_settings(self, graph: gs.Graph) -> DlaSettings:
        return settings_for(graph, self.options.target, self.options.dla_core, self.gpu_fallback)

    def builder_refusal(self, version: str, is_rtx: bool, dla_cores: int) -> str | None:
        settings = DlaSettings(self.options.target, self.options.dla_core, self.gpu_fallback, False)
        return settings.refusal(version, is_rtx, dla_cores)
