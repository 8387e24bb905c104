"""The speed estimate: the roofline, and what a run reports of it."""

import numpy as np
import pytest

import castguard
from castguard.analysis.cost import roofline
from castguard.analysis.cost.fusion import predicted_work
from castguard.analysis.cost.roofline import Demand, Fit, Roofline, demands_of, require_gpu
from castguard.analysis.cost.work import Sizes
from castguard.analysis.ranges import RangeObserver
from castguard.report.target_view import gain_figure, gain_text
from graphs import graph_of, model_of, rows, weights

IDEAL = Fit(0, 1, 1, 1, idle_results_per_sm=0, half_rate_columns=0)
WIDE = "(float[N,512] x) => (float[N,512] y) { h = MatMul(x, U) r = Relu(h) y = MatMul(r, D) }"


def teraflops(gpu, kind, tf32=True, fit=IDEAL, **shape):
    kernel = Demand(0, 1e12, kind, **{"columns": 1024} | shape)
    return 1 / Roofline(require_gpu(gpu), tf32, fit).kernel_seconds(kernel)


@pytest.fixture
def wide(convert):
    def report(**options):
        model = model_of(WIDE, U=weights(1, shape=(512, 512)), D=weights(2, shape=(512, 512)))
        options |= {"opt_shapes": {"x": (8192, 512)}, "backends": ["simulate"]}
        return convert(model, rows(shape=(8, 512)), **options).report

    return report


def test_a_kernel_takes_a_launch_and_its_overlapping_traffic_and_arithmetic():
    l4 = Roofline(require_gpu("L4"), False, IDEAL._replace(launch_microseconds=1e6))
    assert l4.kernel_seconds(Demand(3 * 300e9)) == pytest.approx(1 + 3)
    both = Demand(3 * 300e9, 4 * 121e12, "fp16", columns=1024)
    assert l4.kernel_seconds(both) == pytest.approx(1 + 5)


@pytest.mark.parametrize(
    ("gpu", "kind", "setting", "rate"),
    [
        ("A100", "fp32", {}, 156),
        ("A100", "fp32", {"tf32": False}, 19.5),
        ("A100", "fp32", {"channels": 3}, 19.5),
        ("A100", "fp16", {"channels": 4}, 156),
        ("A100", "fp16", {"fp32_sums": True}, 312),
        ("A100", "fp8", {}, 312),
        ("RTX 3090", "fp16", {}, 142),
        ("RTX 3090", "fp16", {"fp32_sums": True}, 71),
        ("RTX 3090", "int8", {"fp32_sums": True}, 284),
        ("T4", "fp32", {}, 8.1),
        ("T4", "bf16", {}, 8.1),
        ("A100", "fp16", {"fit": IDEAL._replace(half_rate_columns=1024)}, 156),
        ("A100", "fp16", {"fit": IDEAL._replace(idle_results_per_sm=1), "results": 108}, 156),
        ("A100", "fp16", {"fit": IDEAL._replace(idle_results_per_sm=1), "results": 1}, 312 / 8),
    ],
)
def test_a_kernel_runs_at_the_rate_of_its_type_and_shape(gpu, kind, setting, rate):
    assert teraflops(gpu, kind, **setting) == pytest.approx(rate)


def demands(text, feed, **constants):
    graph = graph_of(text, **constants)
    observer = RangeObserver(graph)
    observer.run(feed)
    sizes = Sizes([observer.close()], 1)
    return demands_of(predicted_work(graph, sizes), sizes)


@pytest.mark.parametrize(
    ("node", "shape", "results", "columns", "channels"),
    [
        ("Conv(x, K)", (12, 6, 3, 3), 12 * 6 * 6, 12, 6),
        ("Conv<group=6>(x, K)", (6, 1, 3, 3), 6 * 6 * 6, 1, 1),
        ("MatMul(x, K)", (8, 20), 6 * 8 * 20, 20, np.inf),
    ],
)
def test_a_products_shape_is_read_from_its_weights(node, shape, results, columns, channels):
    text = f"(float[1,6,8,8] x) => (float[a,b,c,d] y) {{ y = {node} }}"
    (kernel,) = demands(text, {"x": rows(shape=(1, 6, 8, 8))}, K=weights(shape=shape))
    assert (kernel.results, kernel.columns, kernel.channels) == (results, columns, channels)


def test_a_branch_that_is_never_taken_launches_nothing():
    text = """(float[4,32] x, bool c) => (float[4,32] y) {
        y = If(c) <then_branch = t () => (float[4,32] a) { h = MatMul(x, K) a = MatMul(h, K) },
                   else_branch = e () => (float[4,32] b) { r = Relu(x) b = Neg(r) }> }"""
    feed = {"x": rows(shape=(4, 32)), "c": np.array(False)}
    assert demands(text, feed, K=weights(shape=(32, 32))).total() == 1


@pytest.mark.parametrize(
    ("name", "found"),
    [
        ("NVIDIA A100-SXM4-80GB", "A100"),
        ("NVIDIA A100 80GB PCIe", "A100"),
        ("NVIDIA A100-SXM4-40GB", "A100 40GB"),
        ("NVIDIA L40S", "L40S"),
        ("rtx4090", "RTX 4090"),
        ("NVIDIA L40", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
    ],
)
def test_a_gpu_is_found_by_the_drivers_name(name, found):
    assert getattr(roofline.find_gpu(name), "name", None) == found


def test_the_estimate_is_one_figure_with_its_tolerance_for_a_named_gpu(wide):
    report = wide(gpu="a100")
    speed = report.speed
    gain = speed.estimated_fp32_latency_ms / speed.estimated_latency_ms
    assert gain > 1.2 and speed.estimated_gain == pytest.approx((0.75 * gain, 1.25 * gain), 1e-3)
    expected = f"an estimated {gain:.1f}x (±25%) as fast as FP32 with TF32, on A100"
    assert gain_text(report) == expected
    assert gain_text(wide(gpu="t4")).endswith("(±40%) as fast as FP32, on T4")
    with pytest.raises(castguard.InputError, match="no figures for 'abacus'"):
        wide(gpu="abacus")


@pytest.mark.needs("modelopt")
def test_a_quantized_estimate_has_a_wider_tolerance_than_the_other_choices(convert):
    text = "(float[N,32,16,16] x) => (float[N,32,14,14] y) { y = Conv(x, K) }"
    model, x = model_of(text, K=weights(shape=(32, 32, 3, 3))), rows(shape=(4, 32, 16, 16))
    speed = convert(model, x, gpu="A100", quantize="int8", probes=False).report.speed
    fp16, chosen, _ = (each.estimated_gain for each in speed.choices)
    assert chosen == speed.estimated_gain and gain_figure(fp16).endswith("(±25%)")
    assert all(gain_figure(gain).endswith("(±40%)") for gain in (chosen, speed.quantization_gain))


def test_without_a_gpu_the_estimate_is_for_the_default_one(wide, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda *_, **__: None)
    report = wide()
    assert gain_text(report).endswith("on A10 (--gpu names another)")
    assert report.speed.estimated_gain == wide(gpu="A10").speed.estimated_gain


def test_tf32_applies_to_the_converted_engine_and_the_baseline_always_has_it(wide):
    off, on = (wide(gpu="A100", exclude=[".*"], tf32=tf32).speed for tf32 in (False, True))
    assert off.estimated_fp32_latency_ms == on.estimated_fp32_latency_ms
    assert on.estimated_gain == (1, 1) and max(off.estimated_gain) < 0.5
    *_, fp32 = wide(gpu="A100").speed.choices
    assert fp32.estimated_gain == off.estimated_gain


def test_fp32_accumulators_slow_down_only_a_geforce(wide):
    def slowdown(gpu):
        asked, usual = (wide(gpu=gpu, **more).speed for more in ({"accumulate": "fp32"}, {}))
        return asked.estimated_latency_ms / usual.estimated_latency_ms

    assert slowdown("RTX 3090") > 1.2 and slowdown("A100") == pytest.approx(1, abs=0.05)


def test_a_measurement_replaces_the_estimate_and_names_its_own_baseline(wide):
    report = wide(gpu="A100")
    report.speed.latency_ms, report.speed.fp32_latency_ms = 2.0, 5.0
    assert gain_text(report).startswith("measured 2.5x as fast as FP32 without TF32")
    assert "--tf32" in gain_text(report)
    report.speed.tf32 = True
    assert "as FP32 with TF32" in gain_text(report) and "--tf32" not in gain_text(report)
