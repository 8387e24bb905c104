"""A hook that estimates the engine's cost and speed-up. It reuses the checks' engines."""

import contextlib
import math
import shutil
from collections.abc import Iterator, Sequence
from functools import partial

import onnx_graphsurgeon as gs

from castguard.analysis.cost import roofline
from castguard.analysis.cost.engine import Engine, engine_of
from castguard.analysis.cost.fusion import predicted_work, why_not_fused
from castguard.analysis.cost.work import Work
from castguard.analysis.effort import SECOND, Effort
from castguard.analysis.ranges import Ranges
from castguard.base import dtypes
from castguard.base.errors import GraphError
from castguard.base.formats.report import Report, Stage
from castguard.base.formats.target import (
    Choice,
    Gain,
    Quantization,
    QuantizedFormat,
    Speed,
    UnfusedAttention,
)
from castguard.base.schemes import Reason
from castguard.base.text import error_text
from castguard.graph import walk
from castguard.graph.products import Attention
from castguard.pipeline.base import Hook
from castguard.pipeline.context import Context, Lowered
from castguard.report.target_view import gain_figure
from castguard.targets import cuda
from castguard.targets.tensorrt.backend import TensorRTBackend
from castguard.targets.tensorrt.builder import Built
from castguard.transforms.lowering import draft

# A choice that gains nothing is simulated only if `Effort` predicts at most this time.
_QUICK_SECONDS = 0.25
_CLEAR_GAIN = 1.1


class Costing(Hook):
    """Keeps the FP32 graphs, to compare their cost with the final one's."""

    def __init__(self, context: Context) -> None:
        self._context, self._options = context, context.options
        real = context.evaluator.backends.real
        builders = [backend for backend in real if isinstance(backend, TensorRTBackend)]
        self._builder = max(builders, key=lambda backend: backend.runs, default=None)
        self._builder_name = self._builder.name if self._builder else None
        self._fp32: list[gs.Graph] = []

    def changed(self, stage: Stage, graph: gs.Graph) -> None:
        is_fp32 = not any(t.dtype in dtypes.LOW_PRECISION for t in walk.all_tensors(graph))
        if is_fp32 and self._context.get(Lowered) is None:
            self._fp32.append(graph)

    def add_to(self, report: Report, graph: gs.Graph) -> None:
        """Set `report.speed`, if the target is TensorRT on a GPU."""
        context, ranges = self._context, self._context.get(Ranges)
        if report.output is None or ranges is None or self._options.target != "tensorrt":
            return
        done, sizes = report.quantization, context.sizes(ranges)
        gpu, is_quantized = self._gpu(done.format if done else None), bool(done and done.pairs)
        self._roofline, self._sizes = roofline.Roofline(gpu, self._options.tf32), sizes
        engine = self._engine(graph)
        is_compiled = engine.figures.source == "compiled"
        # TensorRT-RTX splits a quantized layer that TensorRT is documented to fuse.
        is_split = is_quantized and is_compiled and self._builder_name == "tensorrt-rtx"
        seconds = self._seconds(predicted_work(graph, sizes) if is_split else engine.kernels)
        fp32 = self._baseline(may_build=False)
        # Unless it is asked for, FP32 is built only where it could decide.
        is_wanted = self._options.backends or self._fp32_seconds < _CLEAR_GAIN * seconds
        if is_compiled and is_wanted and not is_quantized:
            fp32 = self._baseline(may_build=self._options.probes)
        # A prediction errs alike for both, so it is not compared with a compiled engine as it is.
        self._fp32_scale = 1.0
        if is_compiled and not is_split and fp32.figures.source == "predicted":
            self._fp32_scale = seconds / (self._seconds(predicted_work(graph, sizes)) or math.inf)
        self._fp32_seconds *= self._fp32_scale
        report.speed = speed = Speed(
            gpu=gpu.name,
            shapes={name: list(dims) for name, dims in context.opt.items()},
            tf32=self._options.tf32,
            engine=engine.figures,
            fp32_engine=fp32.figures,
            estimated_gain=self._gain_over_fp32(seconds, is_quantized),
            baseline_tf32="tf32" in gpu.peak,
            estimated_latency_ms=1e3 * seconds,
            estimated_fp32_latency_ms=1e3 * self._fp32_seconds,
            unfused=[self._unfused(each, graph) for each in engine.unfused],
        )
        for check in report.stages[-1].checks:
            if check.backend == self._builder_name and check.cost and check.fp32_cost:
                speed.latency_ms = check.cost.latency_ms
                speed.fp32_latency_ms = check.fp32_cost.latency_ms
        flops = sum(kernel.flops for kernel in engine.kernels)
        if is_compiled and flops:
            in_fp32 = sum(kernel.flops for kernel in engine.kernels if kernel.type == "fp32")
            speed.compiled_share = 1 - in_fp32 / flops
        if (planned := context.planned) is None:
            return
        fp16 = seconds
        if done and is_quantized:
            unquantized = draft(planned.lowering.fp32, planned.plan.unquantized())
            fp16 = self._seconds(predicted_work(unquantized, sizes))
            over_fp16 = partial(_gain, fp16, tolerance=roofline.tolerance(gpu, is_quantized))
            speed.quantization_gain = over_fp16(seconds)
            if is_split:
                speed.rtx_quantization_gain = over_fp16(self._seconds(engine.kernels))
            if fp16 < roofline.WORTHWHILE * seconds:
                report.warnings.append(
                    f"{done.format.upper()} gains nothing over FP16 at these shapes (an estimated "
                    f"{gain_figure(speed.quantization_gain)}). It may at a larger --optShapes."
                )
        speed.choices += self._formats(done, fp16) if done else ()
        speed.choices += self._choices(report, graph, engine, fp32, speed.estimated_gain)

    def _formats(self, done: Quantization, fp16_seconds: float) -> Iterator[Choice]:
        """Yield what the formats that were not chosen would give."""
        fp16 = QuantizedFormat(format="fp16", passed=None, detail="not run", speedup=1)
        for each in (*done.formats, *[fp16] * bool(done.pairs)):
            if each.format != done.format:
                yield Choice(
                    name=each.format.upper(),
                    passed=each.passed,
                    detail=each.detail,
                    estimated_gain=self._gain_over_fp32(fp16_seconds / each.speedup, each != fp16),
                    flag="no --quantize" if each is fp16 else f"--quantize {each.format}",
                )

    def _gpu(self, scheme: str | None) -> roofline.Gpu:
        """Return the GPU that --gpu names, or else this machine's, or else the default."""
        if self._options.gpu is not None:
            return roofline.require_gpu(self._options.gpu)
        # Asking the driver takes a process, which a machine without NVIDIA's tools is spared.
        found = (
            self._builder.gpu if self._builder else shutil.which("nvidia-smi") and cuda.find_gpu()
        )
        local = roofline.find_gpu(found.name) if found else None
        return local or roofline.planned_gpu(None, scheme)

    def _engine(self, graph: gs.Graph) -> Engine:
        if built := self._builder and self._builder.built.get(graph):
            return engine_of(graph, self._sizes, built.layout, built.bytes)
        return engine_of(graph, self._sizes, None, None)

    def _baseline(self, may_build: bool) -> Engine:
        """Estimate the time of an FP32 graph, preferably a built one, and return its engine."""
        reference, builder = self._context.reference, self._builder
        known = [*self._fp32, reference.graph]
        built = builder.built if builder else dict[gs.Graph, Built]()
        if builder and may_build and all(graph not in built for graph in known):
            self._context.progress(f"building FP32 on {builder.name}")
            feeds = reference.eval_sets[0].feeds()
            with contextlib.suppress(GraphError), builder.load(known[0], feeds):
                pass
        # An engine that had to be built for one shape may lack much of the work.
        whole = next((g for g in known if g in built and not built[g].profile_warning), None)
        engine = self._engine(whole) if whole else engine_of(known[0], self._sizes, None, None)
        # Without castguard the user would have TensorRT's default, whatever --tf32 says.
        default = roofline.Roofline(self._roofline.gpu, tf32=True)
        self._fp32_seconds = default.seconds(roofline.demands_of(engine.kernels, self._sizes))
        return engine

    def _seconds(self, kernels: Sequence[Work]) -> float:
        return self._roofline.seconds(roofline.demands_of(kernels, self._sizes))

    def _gain_over_fp32(self, seconds: float, is_quantized: bool = False) -> Gain:
        tolerance = roofline.tolerance(self._roofline.gpu, is_quantized)
        return _gain(self._fp32_seconds, seconds, tolerance)

    def _unfused(self, attention: Attention, graph: gs.Graph) -> UnfusedAttention:
        why = why_not_fused(attention, graph) or "the compiler has no fused kernel for this form"
        decisions = self._context.planned.plan.nodes if self._context.planned else {}
        kept = (decisions.get(node.name) for node in attention.products)
        if decision := next((each for each in kept if each and each.type == "fp32"), None):
            why += f" ({decision.reason})"
        return UnfusedAttention(softmax=attention.softmax.name, why=why)

    def _choices(
        self, report: Report, graph: gs.Graph, engine: Engine, fp32: Engine, gain: Gain
    ) -> Iterator[Choice]:
        planned, evaluator = self._context.planned, self._context.evaluator
        assert planned is not None
        detail = "" if report.error is None else f"error {error_text(report.error)}"
        chosen = Choice(
            name="the chosen plan",
            passed=report.passed,
            detail=detail,
            estimated_gain=gain,
            flag="",
        )
        if planned.plain is not None and not planned.plan.quantize:
            name, flag = f"plain {self._options.precision.upper()}", "--plain"
            choice = chosen.model_copy(update={"name": name, "flag": flag})
            plan, is_quick = planned.plan, self._is_quick(graph)
            differing = {
                plan.nodes[n].reason
                for n in plan.low_precision_nodes ^ planned.plain.low_precision_nodes
            }
            if differing or plan.wide_sums:
                plain = partial(planned.lowering.shipped, planned.plain)
                seconds = chosen_seconds = self._seconds(engine.kernels)
                # The planner has found the last memory-bound ops to be free.
                if plan.wide_sums or differing != {Reason.BEFORE_OUTPUT}:
                    seconds *= self._predicted_ratio(plain(), graph, engine)
                    choice.estimated_gain = self._gain_over_fp32(seconds)
                choice.passed, choice.detail = None, "not run, for --no-probes"
                if chosen_seconds < roofline.WORTHWHILE * seconds and not is_quick:
                    choice.detail = "not run, since it is no faster"
                elif self._options.probes:
                    self._context.progress(f"simulating {name}")
                    glance = self._context.reference.first_samples()
                    found = evaluator.evaluate(plain(), [glance] if glance else None)
                    if found.budget_ratio <= 1:
                        found = evaluator.evaluate(plain())
                    choice.passed = found.budget_ratio <= 1
                    choice.detail = f"simulated: {(found.worst or found).detail}"
            yield choice
        yield chosen
        yield Choice(
            name="FP32",
            passed=True,
            detail="the reference",
            estimated_gain=self._gain_over_fp32(self._fp32_scale * self._seconds(fp32.kernels)),
            flag="--exclude '.*'",
        )

    def _predicted_ratio(self, other: gs.Graph, graph: gs.Graph, engine: Engine) -> float:
        """Return the time of `other`, which is not built, over `graph`'s. Both are predicted."""
        is_compiled = engine.figures.source == "compiled"
        ours = self._seconds(predicted_work(graph, self._sizes) if is_compiled else engine.kernels)
        return self._seconds(predicted_work(other, self._sizes)) / ours if ours else 1

    def _is_quick(self, graph: gs.Graph) -> bool:
        samples = len(self._context.reference.samples)
        ranges = self._context.need(Ranges)
        effort = Effort(ranges.flops.total(), ranges.elements.total(), samples, 0)
        effort.add_trial(graph, samples)
        return effort.spent <= _QUICK_SECONDS * SECOND


def _gain(before: float, after: float, tolerance: float) -> Gain:
    """Return the ends of the speed-up between two times. Equal times are of the same kernels."""
    if not (before and after) or math.isclose(before, after):
        return 1, 1
    return round(before / after * (1 - tolerance), 3), round(before / after * (1 + tolerance), 3)
