"""Each target names its arithmetic, and that reaches everything that simulates."""

import numpy as np
import onnx
import pytest
from candidates import lowered

import castguard
from castguard import InputError
from graphs import BF16, FP16, LINEAR, error, model_of, rows, run_ort, weights

# In an FP16 accumulator, a sum of ones stalls at 2048 times the block.
TERMS = 40_000
# Not quite all ones, which would be a dummy sample.
ONES = {"x": np.float32([[0, 2, *[1] * (TERMS - 2)]])}
COUNTING = model_of(
    "(float[1,40000] x) => (float[1,1] y) { [sum] y = MatMul(x, W) }",
    W=np.ones((TERMS, 1), np.float32),
)
TOTALS = {"tensorrt": 16384, "webgpu": 2048, "onnxruntime": TERMS}
PRODUCT = "(float[N,K] x) => (float[N,M] y) { [sum] y = MatMul(x, W) }"


@pytest.fixture
def judged(tmp_path):
    """Run `check` on a model and its plain conversion."""

    def run(model, data, to=FP16, **options):
        onnx.save(model, fp32 := tmp_path / "fp32.onnx")
        onnx.save(lowered(model, to), low := tmp_path / "low.onnx")
        return castguard.check(fp32, low, data, backends=["simulate"], **options)

    return run


@pytest.mark.parametrize(
    ("options", "total", "words"),
    [
        ({}, 16384, "8 products at a time, and FP32 ones"),
        ({"gpu": "A100"}, 16384, "8 products"),
        ({"gpu": "H100"}, 32768, "16 products"),
        ({"precision": "bf16"}, 39936, "FP32 accumulators"),
        ({"target": "onnxruntime"}, TERMS, "FP32 accumulators"),
        ({"target": "webgpu"}, 2048, "one product at a time"),
        ({"accumulate": "fp16"}, 2048, "one product at a time, and FP32 ones"),
        ({"accumulate": "fp16", "target": "onnxruntime"}, 2048, "one product at a time"),
    ],
    ids=str,
)
def test_the_verdict_is_in_the_arithmetic_that_the_report_names(convert, options, total, words):
    report = convert(COUNTING, ONES, plain=True, **options).report
    assert report.error == pytest.approx(1 - total / TERMS)
    assert report.passed == (words == "FP32 accumulators")
    assert words in report.stages[-1].checks[0].arithmetic


def test_a_gpu_that_is_not_in_the_table_is_refused(convert):
    with pytest.raises(InputError, match="--gpu has no figures for 'Voodoo'"):
        convert(COUNTING, ONES, gpu="Voodoo")


def test_the_summary_names_the_arithmetic(cli):
    status, out, _ = cli("--gpu", "H100", "--verbose")
    assert status == 0 and "FP16 accumulators that add 16 products" in out


@pytest.mark.parametrize(("target", "total"), TOTALS.items())
def test_a_simulated_session_uses_that_of_its_target(target, total):
    session = castguard.SimulatedSession(lowered(COUNTING), target=target)
    assert session.run(None, ONES)[0] == total


def test_check_and_its_diagnosis_use_that_of_tensorrt(judged, tmp_path):
    report = judged(COUNTING, ONES, reproducer=tmp_path / "cut")
    assert not report.passed and report.error == pytest.approx(1 - 16384 / TERMS)
    assert [report.culprit.node] == report.reproducer.nodes == ["sum"]
    assert "8 products" in report.checks[0].arithmetic


def test_check_gives_a_bf16_candidate_fp32_sums(judged):
    report = judged(COUNTING, ONES, BF16)
    assert report.passed and report.checks[0].arithmetic == "FP32 accumulators"


@pytest.mark.parametrize("target", TOTALS)
def test_the_search_goes_on_until_the_model_passes_in_it(convert, target):
    session = castguard.SimulatedSession(
        convert(COUNTING, ONES, target=target).model, target=target
    )
    assert session.run(None, ONES)[0] == TERMS


def test_the_stress_test_uses_it(convert, judged):
    # The partial sums reach 40,960, and the result is 2,048.
    matrix = np.repeat(np.float32([[640], [-608]]), 64, axis=0)
    model, data = (
        model_of(PRODUCT, W=matrix),
        {"x": np.repeat(np.float32([[1], [0.5]]), 128, axis=1)},
    )
    data["x"][:, 0] = 0.75
    assert "to 4 times" in judged(model, {"x": data["x"] / 4}).holds
    checked = judged(model, data)
    assert checked.passed and "to 4 times" not in checked.holds
    for target in TOTALS:
        report = convert(model, data, plain=True, target=target).report
        holds = report.stages[-1].sections[-1].summary
        assert report.passed and ("to 4 times" in holds) == (target == "onnxruntime")


def test_a_pass_for_tensorrt_must_hold_with_fp32_accumulators_too(convert, judged):
    """The weight -4098 rounds to -4096. An FP16 accumulator makes up for it by dropping the ones."""
    matrix = np.zeros((40, 1), np.float32)
    matrix[::8, 0] = 4096, 1, 1, -4098, 8
    model, data = model_of(PRODUCT, W=matrix), {"x": np.float32([[1] * 39 + [0]])}
    assert castguard.SimulatedSession(lowered(model)).run(None, data) == run_ort(model, data)
    assert convert(model, data, plain=True, target="webgpu").report.passed
    assert not convert(model, data, plain=True).report.passed
    repaired = castguard.SimulatedSession(convert(model, data).model, target="onnxruntime")
    assert repaired.run(None, data)[0] == 8
    report = judged(model, data)
    assert not report.passed and report.checks[0].error == 0.25
    assert "with FP32 accumulators" in report.checks[0].detail


def test_the_search_mends_a_miss_that_shows_only_with_fp32_accumulators(convert):
    """The sum of the test above, beside a product that is sound and must keep its FP16."""
    matrix = np.zeros((40, 32), np.float32)
    matrix[::8] = np.float32([4096, 1, 1, -4098, 8])[:, None]
    matrix[1] = np.arange(32) / 32
    text = "(float[N,40] x) => (float[N,32] y) { [fragile] h = MatMul(x, L) y = MatMul(h, V) }"
    run = convert(model_of(text, L=matrix), {"x": np.float32([[1] * 39 + [0]])})
    assert run.result.passed and "fragile" in run.kept and run.report.low_precision_share > 0.4


def test_a_sample_s_error_does_not_depend_on_the_samples_beside_it(convert):
    model, x = model_of(PRODUCT, W=weights(shape=(1024, 512))), rows(shape=(4, 1024))
    errors = [
        convert(model, {"x": part}, plain=True, max_error=0.1).report.error
        for part in (x, *np.split(x, 4))
    ]
    assert errors[0] == pytest.approx(max(errors[1:]), rel=1e-5) and errors[0] > 1e-3


def test_a_run_is_repeatable_and_a_simulated_session_repeats_its_error(convert):
    model, data = model_of(LINEAR), {"x": rows(shape=(1, 32))}
    first, second = convert(model, data), convert(model, data)
    assert first.model == second.model and first.report.error == second.report.error
    (simulated,) = castguard.SimulatedSession(first.model).run(None, data)
    assert error(run_ort(model, data)[0], simulated) == pytest.approx(first.report.error, rel=1e-3)


def counting_conv(shape):
    """A Conv that adds 20,000 ones, and its data."""
    ones = np.ones((1, *shape), np.float32)
    text = f"(float{list(ones.shape)} x) => (float{[1] * ones.ndim} y) {{ [sum] y = Conv(x, K) }}"
    return model_of(text, K=ones), {"x": ones}


@pytest.mark.parametrize(
    ("shape", "options", "device", "total"),
    [
        ((200, 10, 10), {"target": "dla-orin"}, "DLA", 20_000),
        ((200, 10, 10), {"target": "dla-woa"}, "DLA", 20_000),
        ((8, 50, 50), {"target": "dla-orin"}, "GPU", 16384),
        ((2000, 10), {"target": "dla-orin"}, "unknown", 16384),
        ((2000, 10), {"target": "dla-orin", "gpu_fallback": False}, "unknown", 20_000),
    ],
    ids=str,
)
def test_a_dla_adds_in_fp32_and_what_may_fall_back_to_the_gpu_in_fp16(
    convert, shape, options, device, total
):
    report = convert(*counting_conv(shape), plain=True, low_precision_io=True, **options).report
    assert [row.device for row in report.dla.nodes if row.node == "sum"] == [device]
    assert report.error == pytest.approx(1 - total / 20_000)
    arithmetic = report.stages[-1].checks[0].arithmetic
    assert "unconfirmed" in arithmetic and ("on the GPU" in arithmetic) == report.dla.gpu_fallback


@pytest.mark.parametrize("shape", [(8, 50, 50), (2000, 10)], ids=["GPU", "unknown"])
def test_a_sum_that_stalls_beside_a_dla_is_repaired(convert, shape):
    model, data = counting_conv(shape)
    converted = convert(model, data, target="dla-orin").model
    assert castguard.SimulatedSession(converted).run(None, data)[0] == 20_000
