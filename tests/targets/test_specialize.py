import itertools

import numpy as np
import pytest

from graphs import BF16, FP32, LINEAR, error, model_of, node_types, ops_of, rows, run_ort, run_truly

X = {"x": rows()}
RELU6 = "(float[N,32] x) => (float[N,32] y) { m = MatMul(x, W) a = Add(m, B) [clip] y = Clip(a, low, high) }"
INDEXED = model_of(
    "(float[N,32] x, int64[N,1] k) => (float[N,32] y, int32[N,1] n) { y = MatMul(x, W) [narrow] n = Cast<to=6>(k) }"
)
INDEXES = X | {"k": np.ones((6, 1), np.int64)}
COMPUTED_BOUNDS = model_of(
    "(float[N,32] x) => (float[N,32] y) { high = Cast<to=1>(two) low = Neg(high) [clip] c = Clip(x, low, high) y = MatMul(c, W) }",
    two=np.int64(2),
)


def relu6(low):
    return model_of(RELU6, B=np.ones(32, np.float32), low=np.float32(low), high=np.float32(1.5))


def makers_of(model):
    return {name: node for node in model.graph.node for name in node.output}


def test_a_clipped_relu_after_a_linear_layer_keeps_its_upper_bound(convert):
    model = convert(relu6(0), X).model
    assert [op for op in ops_of(model) if op != "Cast"] == ["MatMul", "Add", "Min", "Clip"]
    assert error(run_ort(relu6(0), X)[0], run_truly(model, X)[0]) < 2e-3
    assert ops_of(convert(model, X).model).count("Min") == 1


def test_other_clips_and_other_targets_are_left_alone(convert):
    assert "Min" not in ops_of(convert(relu6(-1), X).model)
    assert "Min" not in ops_of(convert(relu6(0), X, target="onnxruntime").model)


def test_a_nan_that_calibration_met_goes_past_the_clip(convert):
    model = model_of(
        "(float[N,32] x) => (float[N,32] y) { r = Sqrt(x) y = Clip(r, low, high) }",
        low=np.float32(0.25),
        high=np.float32(1),
    )
    converted = convert(model, X).model
    assert {"IsNaN", "Where"} <= set(ops_of(converted))
    assert np.array_equal(np.isnan(run_truly(converted, X)[0]), X["x"] < 0)
    assert "IsNaN" not in ops_of(convert(model, {"x": np.abs(X["x"])}).model)


def test_computed_bounds_become_constants(convert):
    model = convert(COMPUTED_BOUNDS, X).model
    (clip,) = (node for node in model.graph.node if node.name == "clip")
    assert set(clip.input[1:]) <= {tensor.name for tensor in model.graph.initializer}
    assert error(run_ort(COMPUTED_BOUNDS, X)[0], run_truly(model, X)[0]) < 2e-3


@pytest.mark.needs("tensorrt_rtx")
def test_the_parser_then_takes_the_clip_as_one_layer(convert):
    report = convert(COMPUTED_BOUNDS, X, backends=["tensorrt-rtx"]).report
    details = {stage.name: stage.checks[1].detail for stage in report.stages if stage.changed}
    assert "Clips parsed as two layers: 'clip'" in details["autocast"]
    assert "two layers" not in details["specialize"]


@pytest.mark.needs("tensorrt_rtx")
def test_a_guard_stays_next_to_its_cast_and_its_matmul_and_is_one_layer(convert, converter):
    options = {"passes": ["plan", "autocast", "specialize"], "backends": ["tensorrt-rtx"]}
    run = convert(model_of(LINEAR), {"x": rows(scale=1000)}, converter=converter, **options)
    makers = makers_of(run.model)
    cast = makers[next(node for node in run.model.graph.node if node.name == "first").input[0]]
    assert (makers[cast.input[0]].op_type, cast.op_type) == ("Clip", "Cast")
    assert "two layers" not in run.report.stages[-1].checks[1].detail


def test_it_warns_of_ops_and_types_that_tensorrt_lacks(convert):
    model = model_of(
        "(float[N,4,4] x, uint32[N] u) => (float[N] y, float[N] v) { [volume] y = Det(x) [wide] v = Cast<to=1>(u) }"
    )
    data = {"x": rows(shape=(1, 4, 4)), "u": np.ones(1, np.uint32)}
    warnings = " ".join(convert(model, data).report.warnings)
    assert "no Det without a plugin: 'volume'" in warnings and "no type uint32: 'wide'" in warnings
    assert "TensorRT" not in " ".join(convert(model, data, target="onnxruntime").report.warnings)


def test_for_onnx_runtime_an_integer_overflow_stops_the_model(convert):
    model = convert(INDEXED, INDEXES, target="onnxruntime").model
    assert run_ort(model, INDEXES)[1].tolist() == INDEXES["k"].tolist()
    with pytest.raises(Exception, match="overflow or NaN in Cast narrow"):
        run_ort(model, INDEXES | {"k": np.full((6, 1), 2**31)})


@pytest.mark.parametrize(
    ("options", "result"),
    [({"overflow": "saturate"}, 2**31 - 1), ({"assert_integers": False}, -(2**31))],
)
def test_the_assertion_can_be_declined(convert, options, result):
    model = convert(INDEXED, INDEXES, target="onnxruntime", **options).model
    assert run_ort(model, INDEXES | {"k": np.full((6, 1), 2**31)})[1].max() == result


def test_for_onnx_runtime_only_ops_with_a_kernel_are_lowered(convert):
    model = model_of(
        "(float[N,32] x) => (float[N,32] y) { [dot] h = MatMul(x, W) [act] a = LeakyRelu(h) y = MatMul(a, V) }"
    )
    types = node_types(convert(model, X, precision="bf16", target="onnxruntime").model)
    assert (types["dot"], types["act"]) == (BF16, FP32)
    assert node_types(convert(model, X, precision="bf16").model)["act"] == BF16


@pytest.mark.parametrize("residual", ["Relu(b)", "Add(b, h)"])
@pytest.mark.parametrize(
    "kept", ["".join(parts) for n in range(1, 5) for parts in itertools.combinations("1234", n)]
)
def test_onnx_runtime_loads_a_layer_norm_of_any_mix_of_types(convert, kept, residual):
    model = model_of(
        "(float[N,32] x) => (float[N,32] y) { [part1] h = MatMul(x, W)"
        " [part2a] m = ReduceMean(h, last) [part2b] d = Sub(h, m)"
        " [part3a] p = Pow(d, two) [part3b] v = ReduceMean(p, last) [part3c] e = Add(v, eps) [part3d] s = Sqrt(e) [part3e] n = Div(d, s)"
        f" [part4a] k = Mul(n, G) [part4b] b = Add(k, G) r = {residual} y = MatMul(r, V) }}",
        last=np.array([-1]),
        two=np.float32(2),
        eps=np.float32(1e-3),
        G=rows(shape=(32,)),
    )
    lowered = f"part[^{kept}]|_y"
    converted = convert(
        model, X, exclude=[f"part[{kept}]"], include=[lowered], search_time=0, probes=False
    ).model
    for run in (run_ort, run_truly):
        assert error(run_ort(model, X)[0], run(converted, X)[0]) < 5e-3


@pytest.mark.needs("tensorrt_rtx")
def test_a_converted_scan_builds(convert):
    text = """(float[32] s0, float[6,32] x) => (float[32] y, float[6,32] z) {
        y, z = Scan<num_scan_inputs=1, body = b (float[32] s, float[32] e) => (float[32] n, float[32] o)
            { t = Add(s, e) a = MatMul(t, W) n = Tanh(a) o = Identity(n) }>(s0, x) }"""
    feed = X | {"s0": rows()[0]}
    run = convert(model_of(text), feed, backends=["tensorrt-rtx"])
    assert run.report.passed and run.report.low_precision_share == 1
    assert sorted(ops_of(convert(run.model, feed).model)) == sorted(ops_of(run.model))
