"""Estimate an engine's latency on a GPU, from each kernel's arithmetic and memory traffic."""

import math
import re
import tomllib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import resources
from typing import NamedTuple

import onnx_graphsurgeon as gs

from castguard.analysis.cost.work import Sizes, Work
from castguard.base import dtypes
from castguard.base.errors import InputError
from castguard.base.schemes import QUANTIZATION_SCHEMES
from castguard.graph.products import stored_as
from castguard.graph.weights import weight_of

# The second is for FP8, which the first lacks.
DEFAULT_GPU, _DEFAULT_FP8_GPU = "A10", "L4"
# A smaller speed-up is within the noise of a benchmark.
WORTHWHILE = 1.05
# Tensor cores read a convolution's input channels in groups of this size.
_CHANNEL_GROUP = 8
# An 8-bit convolution pads each group to so many channels, which makes a depthwise one slow.
_LEAST_8_BIT_CHANNELS = 4
# A kernel with very few results splits its sums among the SMs, which limits how many are idle.
_MOST_IDLE_FACTOR = 8


@dataclass(frozen=True)
class Gpu:
    """A row of gpus.toml, which explains the fields."""

    name: str
    source: str
    bandwidth: float
    peak: Mapping[str, float]
    sms: int
    block: int
    fp32_sums_rate: float = 1

    def tensor_peak(self, kind: str, tf32: bool) -> float:
        """Return the tensor cores' TFLOPS for operands of this type, or 0 if they cannot run it."""
        if kind == "fp32":
            return self.peak.get("tf32", 0) if tf32 else 0
        is_widened = kind in ("int4", "fp4", "fp8") and kind not in self.peak
        return self.peak.get("fp16" if is_widened else kind, 0)


class Fit(NamedTuple):
    """What no data sheet gives. `python -m benchmarks.fit_roofline` finds the values."""

    launch_microseconds: float = 3.9
    share_of_bandwidth: float = 0.73
    share_of_tensor_peak: float = 0.99
    share_of_fp32_peak: float = 0.81
    # A kernel's last wave of tiles is partly empty. That costs as much as so many more results.
    idle_results_per_sm: float = 2800
    # A narrow product reuses its operands less. With so many columns, it reaches half the rate.
    half_rate_columns: float = 59


FITTED = Fit()


class Demand(NamedTuple):
    """What decides one kernel's time. All but `bytes` describe its heavy ops."""

    bytes: float
    flops: float = 0
    type: str = ""
    fp32_sums: bool = False
    results: float = 0
    # A product's columns, or a convolution's output channels in one group.
    columns: float = 0
    # A convolution's input channels in one group.
    channels: float = math.inf


@dataclass(frozen=True)
class Roofline:
    gpu: Gpu
    # Whether FP32 kernels may use TF32.
    tf32: bool
    fit: Fit = FITTED

    def seconds(self, demands: Counter[Demand]) -> float:
        return sum(count * self.kernel_seconds(each) for each, count in demands.items())

    def kernel_seconds(self, kernel: Demand) -> float:
        """Return the time of a launch, and of traffic and arithmetic that partly overlap."""
        traffic = kernel.bytes / (1e9 * self.gpu.bandwidth * self.fit.share_of_bandwidth)
        arithmetic = kernel.flops / self._flops_per_second(kernel) if kernel.flops else 0
        return 1e-6 * self.fit.launch_microseconds + math.hypot(traffic, arithmetic)

    def _flops_per_second(self, kernel: Demand) -> float:
        gpu, fit = self.gpu, self.fit
        # TensorRT pads too few channels for low precision, but does not use TF32 for them.
        filled = min(kernel.channels / _CHANNEL_GROUP, 1)
        rate = gpu.tensor_peak(kernel.type, self.tf32 and filled == 1) * fit.share_of_tensor_peak
        rate *= filled * kernel.columns / (kernel.columns + fit.half_rate_columns)
        if kernel.type == "fp16" and kernel.fp32_sums:
            rate *= gpu.fp32_sums_rate
        # A layer that does not suit the tensor cores still has the others.
        rate = max(rate, gpu.peak["fp32"] * fit.share_of_fp32_peak)
        idle = gpu.sms * fit.idle_results_per_sm / kernel.results if kernel.results else 0
        return 1e12 * rate / min(1 + idle, _MOST_IDLE_FACTOR)


def tolerance(gpu: Gpu, is_quantized: bool) -> float:
    """Return how far a real speed-up may be from its estimate, as a share of the estimate.

    Each limit comes from the published speed-ups of its kind, which `benchmarks.estimate` lists.
    """
    return 0.25 if "tf32" in gpu.peak and not is_quantized else 0.4


def demands_of(kernels: Sequence[Work], sizes: Sizes) -> Counter[Demand]:
    """Count the kernels by their demands, leaving out those of a branch that is never taken."""
    # A branch's first product has an input in memory even if the branch is not taken.
    running = (each for each in kernels if (each.flops if each.heavy else each.moved) > 0)
    return Counter(_demand_of(each, sizes) for each in running)


def _demand_of(kernel: Work, sizes: Sizes) -> Demand:
    traffic = kernel.moved + kernel.weights
    if not kernel.flops:
        return Demand(traffic)
    first = kernel.heavy[0]
    results = sum(sizes.elements(node.outputs[0]) for node in kernel.heavy)
    terms = kernel.flops / 2 / (results or 1)
    operands = (stored_as(tensor) for node in kernel.heavy for tensor in node.inputs[:2])
    weights = [weight_of(each) for each in operands if isinstance(each, gs.Constant)]
    # Without weights, as in an attention, the length of a sum stands in for the columns.
    columns = sum(each.size for each in weights) / terms if weights and results else terms
    channels = weights[-1].shape[1] if weights and first.op == "Conv" else math.inf
    if kernel.type in QUANTIZATION_SCHEMES and first.attrs.get("group", 1) > 1:
        traffic *= max(_LEAST_8_BIT_CHANNELS / channels, 1)
    return Demand(
        traffic,
        kernel.flops,
        kernel.type,
        fp32_sums=any(node.outputs[0].dtype == dtypes.FP32 for node in kernel.heavy),
        results=results,
        columns=columns / first.attrs.get("group", 1),
        channels=channels,
    )


@cache
def gpus() -> list[Gpu]:
    text = resources.files(__package__).joinpath("gpus.toml").read_text("utf-8")
    return [Gpu(name, **figures) for name, figures in tomllib.loads(text).items()]


def find_gpu(name: str) -> Gpu | None:
    """Look a GPU up by its name in the table or the driver's, such as "NVIDIA A100-SXM4-80GB"."""
    for gpu in sorted(gpus(), key=lambda gpu: -len(gpu.name)):
        words = r"(?:.*[\W_])?".join(gpu.name.split())
        # A laptop's GPU shares only its name with the desktop's.
        if re.search(rf"(?<![a-z\d]){words}(?![a-z\d]|.*laptop)", name, re.I):
            return gpu
    return None


def planned_gpu(name: str | None, scheme: str | None = None) -> Gpu:
    """Return the GPU to plan for. It is never this machine's, so a plan is the same anywhere."""
    return require_gpu(name or (_DEFAULT_FP8_GPU if scheme == "fp8" else DEFAULT_GPU))


def require_gpu(name: str) -> Gpu:
    if (gpu := find_gpu(name)) is None:
        known = ", ".join(each.name for each in gpus())
        raise InputError(f"--gpu has no figures for {name!r}", f"Give the nearest of {known}.")
    return gpu
