"""A hook that estimates the engine's cost and speed-up. It reuses the checks' engines."""

import contextlib
import math
import shutil
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any

import onnx_graphsurgeon as gs

from castguard.analysis.cost import roofline
from castguard.analysis.cost.engine import Engine, engine_of
from castguard.analysis.cost.fusion import predicted_work, why_not_fused
from castguard.analysis.cost.work import Work
from castguard.analysis.effort import SECOND, Effort
from castguard.analysis.ranges import Ranges
from castguard.base.errors import GraphError
from castguard.base.formats.plan import Plan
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
from castguard.graph.products import Attention
from castguard.graph.retype import has_low_precision
from castguard.pipeline.base import Context, Hook, Lowered, Planned
from castguard.report.target_view import gain_figure
from castguard.targets import cuda
from castguard.targets.tensorrt.builder import Built
from castguard.transforms.lowering import draft

# A choice that gains nothing is simulated only if `Effort` predicts at most this time.
_QUICK_SECONDS = 0.25


class Costing(Hook):
    """Keeps the FP32 graphs, to compare their cost with the final one's."""

    def __init__(self, context: Context) -> None:
        self._context, self._fp32 = context, list[gs.Graph]()
        self._prediction_of = cache(partial(_Prediction, context))

    def changed(self, stage: Stage, graph: gs.Graph) -> None:
        if self._context.get(Lowered) is None and not has_low_precision(graph):
            self._fp32.append(graph)

    def predict(self, graph: gs.Graph) -> "_Prediction | None":
        """Do the part that needs no engine, if the target is TensorRT on a GPU."""
        applies = self._context.get(Ranges) and self._context.options.target == "tensorrt"
        return self._prediction_of(graph) if applies else None

    def add_to(self, report: Report, graph: gs.Graph) -> None:
        if report.output and (prediction := self.predict(graph)):
            fp32 = [*self._fp32, self._context.reference.graph]
            report.speed = _Estimate(self._context, prediction, report, fp32).speed()


class _Prediction:
    """The final graph's time by its predicted kernels, and how the plain plan would do."""

    def __init__(self, context: Context, graph: gs.Graph) -> None:
        self._context, self.graph = context, graph
        self.builder = max(context.evaluator.backends.builders, key=lambda b: b.runs, default=None)
        self.sizes, self.gpu = context.sizes(context.need(Ranges)), self._chosen_gpu()
        self.time = self.seconds(predicted_work(graph, self.sizes))
        # The plain plan's time as a multiple of that, and its verdict unless it is the same plan.
        self.plain_ratio, self.plain_verdict = 1.0, dict[str, Any]()
        if (planned := context.planned) and planned.plain and not planned.plan.quantize:
            self._try_plain(planned, planned.plain)

    def _chosen_gpu(self) -> roofline.Gpu:
        """Return the GPU that --gpu names, or else this machine's, or else the default."""
        builder, named = self.builder, self._context.options.gpu
        if named is None:
            # Asking the driver takes a process, which a machine without NVIDIA's tools is spared.
            found = builder.gpu if builder else shutil.which("nvidia-smi") and cuda.find_gpu()
            if found and (local := roofline.find_gpu(found.name)):
                return local
        done = self._context.get(Quantization)
        return roofline.planned_gpu(named, done.format if done else None)

    def seconds(self, kernels: Sequence[Work], tf32: bool = False) -> float:
        model = roofline.Roofline(self.gpu, tf32 or self._context.options.tf32)
        return model.seconds(roofline.demands_of(kernels, self.sizes))

    def _try_plain(self, planned: Planned, plain: Plan) -> None:
        plan, context = planned.plan, self._context
        differing = plan.low_precision_nodes ^ plain.low_precision_nodes
        if not (differing or plan.wide_sums):
            return
        graph = partial(planned.lowering.shipped, plain)
        # The planner has found the last memory-bound ops to be free.
        reasons = {plan.nodes[name].reason for name in differing}
        if self.time and (plan.wide_sums or reasons != {Reason.BEFORE_OUTPUT}):
            self.plain_ratio = self.seconds(predicted_work(graph(), self.sizes)) / self.time
        passed, detail = None, "not run, for --no-probes"
        if roofline.WORTHWHILE * self.plain_ratio > 1 and not self._is_quick():
            detail = "not run, since it is no faster"
        elif context.options.probes:
            context.progress(f"simulating plain {plan.precision.upper()}")
            glance = context.reference.first_samples()
            found = context.evaluator.evaluate(graph(), [glance] if glance else None)
            if found.budget_ratio <= 1:
                found = context.evaluator.evaluate(graph())
            passed, detail = found.budget_ratio <= 1, f"simulated: {(found.worst or found).detail}"
        self.plain_verdict = {"passed": passed, "detail": detail}

    def _is_quick(self) -> bool:
        samples, ranges = len(self._context.reference.samples), self._context.need(Ranges)
        effort = Effort(ranges.flops.total(), ranges.elements.total(), samples, 0)
        effort.add_trial(self.graph, samples)
        return effort.spent <= _QUICK_SECONDS * SECOND


class _Estimate:
    def __init__(
        self, context: Context, prediction: _Prediction, report: Report, fp32: list[gs.Graph]
    ) -> None:
        self._context, self._options, self._report = context, context.options, report
        self._prediction, self._seconds = prediction, prediction.seconds
        self._builder, self._sizes, graph = prediction.builder, prediction.sizes, prediction.graph
        self._builder_name = self._builder.name if self._builder else None
        built = self._builder.built.get(graph) if self._builder else None
        self._engine = self._engine_of(graph, built)
        self._is_compiled = self._engine.figures.source == "compiled"
        self._is_quantized = bool(report.quantization and report.quantization.pairs)
        # TensorRT-RTX splits a quantized layer that TensorRT is documented to fuse.
        is_rtx = self._is_compiled and self._builder_name == "tensorrt-rtx"
        self._is_split = self._is_quantized and is_rtx
        self._ours = prediction.time if self._is_split else self._seconds(self._engine.kernels)
        self._fp32 = self._baseline(fp32)
        # Without castguard the user would have TensorRT's default, whatever --tf32 says.
        self._theirs = self._fp32_seconds(self._fp32, tf32=True)

    def _engine_of(self, graph: gs.Graph, built: Built | None = None) -> Engine:
        return engine_of(graph, self._sizes, *((built.layout, built.bytes) if built else ()))

    def _fp32_seconds(self, fp32: Engine, tf32: bool = False) -> float:
        seconds = self._seconds(fp32.kernels, tf32)
        # A prediction errs alike for both, so it is not compared with a compiled engine as it is.
        if fp32.figures.source == "predicted":
            seconds *= self._ours / (self._prediction.time or math.inf)
        return seconds

    def _baseline(self, graphs: list[gs.Graph]) -> Engine:
        """Return the engine of one of the FP32 graphs, preferably a built one."""
        builder, predicted = self._builder, cache(partial(self._engine_of, graphs[0]))
        if builder is None:
            return predicted()
        may_build = self._is_compiled and self._options.probes and not self._is_quantized
        may_build = may_build and not any(graph in builder.built for graph in graphs)
        # Unless it is asked for, FP32 is built only where it could decide, or where a lost fusion
        # keeps the prediction from erring alike for both.
        if may_build and (
            self._options.backends
            or self._engine.unfused
            or self._fp32_seconds(predicted(), tf32=True) < roofline.WORTHWHILE * self._ours
        ):
            self._context.progress(f"building FP32 on {builder.name}")
            feeds = self._context.reference.eval_sets[0].feeds()
            with contextlib.suppress(GraphError), builder.load(graphs[0], feeds):
                pass
        for graph in graphs:
            # An engine that had to be built for one shape may lack much of the work.
            if (built := builder.built.get(graph)) and not built.profile_warning:
                return self._engine_of(graph, built)
        return predicted()

    def speed(self) -> Speed:
        engine, planned = self._engine, self._context.planned
        speed = Speed(
            gpu=self._prediction.gpu.name,
            shapes={name: list(dims) for name, dims in self._context.opt.items()},
            tf32=self._options.tf32,
            engine=engine.figures,
            fp32_engine=self._fp32.figures,
            estimated_gain=self._gain(self._theirs, self._ours, self._is_quantized),
            baseline_tf32="tf32" in self._prediction.gpu.peak,
            estimated_latency_ms=1e3 * self._ours,
            estimated_fp32_latency_ms=1e3 * self._theirs,
            unfused=list(map(self._unfused, engine.unfused)),
        )
        for check in self._report.stages[-1].checks:
            if check.backend == self._builder_name and check.cost and check.fp32_cost:
                speed.latency_ms = check.cost.latency_ms
                speed.fp32_latency_ms = check.fp32_cost.latency_ms
        if self._is_compiled and (flops := sum(kernel.flops for kernel in engine.kernels)):
            in_fp32 = sum(kernel.flops for kernel in engine.kernels if kernel.type == "fp32")
            speed.compiled_share = 1 - in_fp32 / flops
        if planned is not None:
            speed.choices = [*self._formats(planned, speed), *self._plans(planned, speed)]
        return speed

    def _unfused(self, attention: Attention) -> UnfusedAttention:
        why = why_not_fused(attention, self._prediction.graph)
        why = why or "the compiler has no fused kernel for this form"
        decisions = self._context.planned.plan.nodes if self._context.planned else {}
        kept = (decisions.get(node.name) for node in attention.products)
        if decision := next((each for each in kept if each and each.type == "fp32"), None):
            why += f" ({decision.reason})"
        return UnfusedAttention(softmax=attention.softmax.name, why=why)

    def _formats(self, planned: Planned, speed: Speed) -> Iterator[Choice]:
        """Give `speed` the gain of quantizing, and yield what the other formats would give."""
        if (done := self._report.quantization) is None:
            return
        formats, fp16 = list(done.formats), self._ours
        if self._is_quantized:
            unquantized = draft(planned.lowering.fp32, planned.plan.unquantized())
            fp16 = self._seconds(predicted_work(unquantized, self._sizes))
            formats.append(QuantizedFormat(format="fp16", passed=None, detail="not run", speedup=1))
            speed.quantization_gain = gain = self._gain(fp16, self._ours, is_quantized=True)
            if self._is_split:
                compiled = self._seconds(self._engine.kernels)
                speed.rtx_quantization_gain = self._gain(fp16, compiled, is_quantized=True)
            if fp16 < roofline.WORTHWHILE * self._ours:
                self._report.warnings.append(
                    f"{done.format.upper()} gains nothing over FP16 at these shapes (an estimated "
                    f"{gain_figure(gain)}). It may at a larger --optShapes."
                )
        for each in (each for each in formats if each.format != done.format):
            is_quantized = each.format != "fp16"
            yield Choice(
                name=each.format.upper(),
                passed=each.passed,
                detail=each.detail,
                estimated_gain=self._gain(self._theirs, fp16 / each.speedup, is_quantized),
                flag=f"--quantize {each.format}" if is_quantized else "no --quantize",
            )

    def _plans(self, planned: Planned, speed: Speed) -> Iterator[Choice]:
        """Yield the plain plan, the chosen one, and FP32."""
        report, gain = self._report, speed.estimated_gain
        detail = "" if report.error is None else f"error {error_text(report.error)}"
        chosen = partial(Choice, passed=report.passed, detail=detail, estimated_gain=gain)
        if planned.plain is not None and not planned.plan.quantize:
            name, prediction = f"plain {self._options.precision.upper()}", self._prediction
            if prediction.plain_ratio != 1:
                gain = self._gain(self._theirs, self._ours * prediction.plain_ratio)
            yield chosen(name=name, flag="--plain", estimated_gain=gain, **prediction.plain_verdict)
        yield chosen(name="the chosen plan", flag="")
        yield Choice(
            name="FP32",
            passed=True,
            detail="the reference",
            estimated_gain=self._gain(self._theirs, self._fp32_seconds(self._fp32)),
            flag="--exclude '.*'",
        )

    def _gain(self, before: float, after: float, is_quantized: bool = False) -> Gain:
        """Return the ends of a speed-up's tolerance. Equal times are of the same kernels."""
        if not (before and after) or math.isclose(before, after):
            return 1, 1
        gain, tolerance = before / after, roofline.tolerance(self._prediction.gpu, is_quantized)
        return round(gain * (1 - tolerance), 3), round(gain * (1 + tolerance), 3)
