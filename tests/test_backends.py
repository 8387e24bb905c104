import numpy as np
import pytest

from castguard import InputError
from castguard.backends.base import Unavailable
from castguard.backends.profile import profile_of
from castguard.backends.tensorrt import TensorRT
from castguard.backends.worker import spawn
from castguard.errors import GraphError
from graphs import LINEAR, model_of, rows, weights

X = {"x": rows()}
NEEDS_SCALING = model_of(LINEAR, W=weights(scale=1e5), V=weights(2, 1e-5))
# TensorRT has no determinant.
UNSUPPORTED = model_of(
    "(float[N,4,4] x) => (float[N] y) { h = MatMul(x, M) [volume] y = Det(h) }",
    M=weights(shape=(4, 4)),
)


@pytest.fixture
def no_gpu(tmp_path):
    backend = TensorRT(tmp_path, rtx=True)
    backend.start()
    if backend.runs:
        pytest.skip("describes a machine without a GPU")


@pytest.mark.needs("tensorrt_rtx")
@pytest.mark.parametrize(("precision", "layers"), [("fp16", "2 FP16"), ("bf16", "2 BF16")])
def test_each_pass_is_built_and_reported_as_not_run(convert, no_gpu, precision, layers):
    report = convert(NEEDS_SCALING, X, backends=[], precision=precision).report
    first, last = (stage.checks[1] for stage in report.stages if stage.checks)
    assert (last.backend, last.status, last.passed, last.error) == (
        "tensorrt-rtx",
        "built",
        None,
        None,
    )
    assert (
        "heavy layers 2 FP32" in first.detail
        and f"heavy layers {layers}" in last.detail
        and "not run" in last.detail
    )
    assert report.verdict.startswith("Within budget on simulate;")


@pytest.mark.needs("tensorrt_rtx")
def test_an_input_that_is_a_shape_gets_a_profile(convert):
    model = model_of(
        "(float[N,32] x, int64[2] s) => (float[A,B] y) { h = MatMul(x, W) y = Reshape(h, s) }"
    )
    data = [{"x": rows(shape=(n, 32)), "s": np.array([2 * n, 16])} for n in (1, 3)]
    report = convert(model, data, backends=["tensorrt-rtx"]).report
    assert report.passed, report.verdict


@pytest.mark.needs("tensorrt_rtx")
def test_a_refusal_fails_the_run_only_if_the_backend_was_asked_for(convert, no_gpu):
    data = rows(shape=(1, 4, 4))
    asked = convert(UNSUPPORTED, data, backends=["tensorrt-rtx"]).report
    assert (
        not asked.passed
        and "Refused on tensorrt-rtx" in asked.verdict
        and "volume" in asked.verdict
    )
    default = convert(UNSUPPORTED, data, backends=[]).report
    assert default.passed and default.stages[-1].checks[1].status == "unavailable"


def test_a_missing_backend_is_an_error_by_name_and_a_row_by_default(convert, monkeypatch):
    monkeypatch.setattr(TensorRT, "is_installed", False)
    with pytest.raises(InputError, match=r'tensorrt cannot start.*"tensorrt" extra'):
        convert(model_of(LINEAR), X, backends=["tensorrt"])
    checks = convert(model_of(LINEAR), X, backends=[]).report.stages[-1].checks
    assert [(check.backend, check.status) for check in checks] == [
        ("simulate", "ran"),
        ("tensorrt", "unavailable"),
    ]


def test_profiles_span_the_data():
    profile = profile_of(
        {"x": np.zeros(shape), "k": np.array([k])}
        for shape, k in [((2, 9), 4), ((1, 30), 7), ((3, 5), 5)]
    )
    assert profile.shapes["x"] == ((1, 5), (2, 9), (3, 30))
    assert profile.values == {"k": ((4,), (4,), (7,))}


def test_a_workers_error_and_its_death_are_both_reported():
    with spawn("code:InteractiveInterpreter", {}) as worker:
        assert worker.call("runsource", "print('noise')") is False
        with pytest.raises(GraphError, match="no attribute 'absent'"):
            worker.call("absent")
        with pytest.raises(GraphError, match="died with status 3"):
            worker.call("runsource", "import os; os._exit(3)")


@pytest.mark.parametrize("name", ["tensorrt", "tensorrt-rtx"])
@pytest.mark.parametrize(
    "options", [{}, {"precision": "bf16", "low_precision_io": True}], ids=["fp16", "bf16 io"]
)
def test_on_a_gpu_each_pass_runs_and_is_compared(convert, tmp_path, name, options):
    backend = TensorRT(tmp_path, rtx=name == "tensorrt-rtx")
    try:
        backend.start()
    except Unavailable as reason:
        pytest.skip(str(reason))
    if not backend.runs:
        pytest.skip("needs an NVIDIA GPU")
    report = convert(NEEDS_SCALING, X, backends=[name], **options).report
    first, last = (stage.checks[1] for stage in report.stages if stage.checks)
    assert first.status == last.status == "ran" and report.passed
    assert first.error < last.error


@pytest.mark.needs("tensorrt_rtx")
def test_a_loop_that_passes_its_condition_through_builds(convert):
    model = model_of(
        '(float[6,32] x) => (float[6,32] y) { n = Constant<value=int64 {2}>() y = Loop(n, "", x)'
        " <body = l (int64 i, bool k, float[6,32] s) => (bool k, float[6,32] s2) { s2 = MatMul(s, W) }> }"
    )
    report = convert(model, X, backends=["tensorrt-rtx"]).report
    assert report.passed, report.verdict


@pytest.mark.needs("tensorrt_rtx")
def test_ops_that_tensorrt_lacks_in_bf16_stay_fp32(convert):
    model = model_of(
        "(float[1,4,4,4] x) => (float[1,4,4,4] y) { c = Conv(x, K) h = HardSwish(c) t = ConvTranspose(h, K) y = LpNormalization(t) }",
        K=weights(shape=(4, 4, 1, 1)),
    )
    run = convert(
        model, rows(shape=(1, 4, 4, 4)), precision="bf16", backends=["tensorrt-rtx"], verify="final"
    )
    assert run.result.passed and len(run.kept) == 3
