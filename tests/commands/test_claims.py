"""Each claim of a report is true, and no report gives a sample away."""

import re
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from candidates import lowered

import castguard
from castguard.base.text import outward
from graphs import LINEAR, error, model_of, rows, run_ort, run_truly, weights

F = np.float32


def test_a_result_that_is_estimated_slower_is_no_gain(convert):
    tiny = convert(model_of(LINEAR), rows()).report
    assert max(tiny.speed.estimated_gain) < 1
    assert tiny.passed and not tiny.gained and "slower than in FP32" in tiny.verdict
    wide = model_of(
        "(float[1,4096,1024] x) => (float[1,4096,1024] y) { y = MatMul(x, L) }",
        L=weights(shape=(1024, 1024)),
    )
    assert convert(
        wide, rows(shape=(1, 4096, 1024)), target="onnxruntime", stress="off"
    ).report.gained


def test_copies_of_a_sample_count_once(convert):
    copies = np.tile(rows(), (10, 1))
    report = convert(model_of(LINEAR), copies, validation=np.r_[rows(), rows(2)]).report
    assert "60 samples (6 distinct)" in report.data.description
    assert report.unseen.startswith("12 samples")


@pytest.mark.parametrize(
    "growth",
    [
        "e = Exp(h)",
        "two = Constant<value_float=2.0>() e = Pow(two, h)",
        "s = Mul(h, h) c = Mul(s, h) e = Add(c, h)",
    ],
)
def test_the_first_overflow_is_measured_where_growth_is_not_linear(convert, growth):
    model = model_of(
        f"(float[1,32] x) => (float[1,32] y) {{ h = MatMul(x, W) {growth} m = MatMul(e, V) y = MatMul(m, W) }}"
    )
    x = rows(scale=0.05, shape=(1, 32))
    run = convert(model, x, plain=True)
    (size,) = re.findall(
        r"overflows first, at about (\S+) times", run.report.stages[-1].sections[0].summary
    )
    for factor, is_finite in ((0.9, True), (1.3, False)):
        assert (
            np.isfinite(run_truly(run.model, {"x": x * F(float(size) * factor)})[0]).all()
            == is_finite
        )


@pytest.mark.needs("tensorrt_rtx")
def test_a_model_that_the_only_builder_refuses_does_not_pass(convert):
    model = model_of(
        "(float[N,32] x) => (float[N,4000] y) { h = MatMul(x, L) y, i = TopK(h, k) }",
        L=weights(shape=(32, 5000)),
        k=np.array([4000]),
    )
    report = convert(model, rows(), backends=[], exclude=[".*"]).report
    assert not report.passed and "Refused on tensorrt-rtx" in report.verdict
    assert "(TopK)" in report.verdict and report.verdict.endswith("allowed (3840).)")


@pytest.mark.needs("tensorrt_rtx")
@pytest.mark.parametrize(
    "gap",
    [
        "i = NonZero(x)",
        "b = Reshape(y, boxes) s = ReduceMax<keepdims=0>(b, last) c = Unsqueeze(s, first)"
        " i = NonMaxSuppression(b, c, most)",
    ],
)
def test_the_build_line_names_tensorrt_for_a_gap_of_tensorrt_rtx(convert, gap):
    constants = {"boxes": [1, -1, 4], "last": [2], "first": [0], "most": [5]}
    model = model_of(
        f"(float[N,32] x) => (float[N,32] y, int64[J,K] i) {{ y = MatMul(x, W) {gap} }}",
        **{name: np.array(values) for name, values in constants.items()},
    )
    report = convert(model, rows(), backends=[], verify="final").report
    assert report.passed and "--builder=tensorrt " in report.commands["castguard"]


@pytest.mark.parametrize(
    ("ends", "rounded"),
    [
        ((4321.25, 8765.5), (4300, 8800)),
        ((-0.012345, -0.00111), (-0.013, -0.0011)),
        ((37, 87), (30, 90)),
        ((47.0, 83.0), (40, 90)),
        ((0, 255), (0, 255)),
        ((-65300.0, 65510.0), (-65504, 65535)),
        ((-(2**62), 2**31 - 9), (-47 * 10**17, 2**31 - 1)),
    ],
)
def test_a_range_is_rounded_outward_but_not_past_a_types_limit(ends, rounded):
    assert outward(*ends) == rounded


@pytest.mark.parametrize("command", ["run", "scan", "check"])
def test_no_report_holds_a_value_of_the_data(tmp_path, command):
    model = model_of(
        "(float[N,1] pay, int64[N,1] id, float[N,32] x) => (float[N,32] y, int32[N,1] n) {"
        " s = Mul(pay, k) h = MatMul(x, W) y = Add(h, s) n = Cast<to=6>(id) }",
        k=F(1e-4),
    )
    data = {
        "pay": F([[73219.5], [41873.25]]),
        "id": np.array([[918273], [564738]]),
        "x": rows()[:2],
    }
    quick = {"backends": ["simulate"]}
    if command == "run":
        castguard.run(model, data, tmp_path, converter="builtin", **quick)
    elif command == "scan":
        castguard.scan(model, data, tmp_path)
    else:
        assert not castguard.check(model, lowered(model), data, tmp_path, **quick).passed
    texts = [path.read_text() for path in tmp_path.iterdir() if path.suffix != ".onnx"]
    assert texts and not re.search(
        r"(?<![\d.])(7\.?32[12]|4\.?187|9\.?182|5\.?647)", " ".join(texts)
    )


HEAT = "(float[N,32] x, float heat) => (float[N,32] y) { h = MatMul(x, W) y = Div(h, heat) }"


@pytest.mark.parametrize("form", ["mapping", "iterator", "folder"])
def test_an_input_with_a_default_stays_an_input_if_the_data_feeds_it(
    convert, check_pair, tmp_path, form
):
    model, feed = model_of(HEAT, heat=F(2)), {"x": rows(), "heat": np.array(0.5, F)}
    for name, values in feed.items():
        np.save(tmp_path / f"{name}.npy", values)
    (folder := Path(tmp_path, "data")).mkdir()
    for path in tmp_path.glob("*.npy"):
        path.rename(folder / path.name)
    data = {"mapping": feed, "iterator": iter([{"x": rows(3)}, feed]), "folder": folder}[form]
    run = convert(model, data)
    # TensorRT would take an input that kept its default for a constant.
    assert "heat" not in {tensor.name for tensor in run.model.graph.initializer}
    assert error(run_ort(model, feed)[0], run_ort(run.model, feed)[0]) < 1e-2
    assert not run.report.warnings
    assert check_pair(model, run.model, feed).passed and check_pair(model, run.model, rows()).passed
    assert not check_pair(model, convert(model, rows()).model, feed).passed


def test_for_onnx_runtime_it_keeps_its_default(convert):
    model = model_of(HEAT, heat=F(2))
    run = convert(model, {"x": rows(), "heat": np.array(0.5, F)}, target="onnxruntime")
    session = onnxruntime.InferenceSession(
        run.result.model_path, providers=["CPUExecutionProvider"]
    )
    assert [tensor.name for tensor in session.get_overridable_initializers()] == ["heat"]
    assert error(run_ort(model, {"x": rows()})[0], session.run(None, {"x": rows()})[0]) < 1e-2
