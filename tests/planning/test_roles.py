"""KeepFp32 by role: each graph is calibrated on tame data and must hold on what it never saw."""

import numpy as np
import pytest

from castguard.graph.canonicalize import canonicalize
from castguard.graph.protobuf import import_model
from castguard.runtime.session import Session
from castguard.runtime.simulate.rounding_model import simulated
from graphs import (
    FP16,
    FP32,
    error,
    heavy_types,
    model_of,
    node_types,
    rows,
    run_ort,
    run_truly,
    weights,
)

F = np.float32
CONSTANTS = {
    "eps": F(1e-12),
    "small": F(1e-4),
    "almost": F(1 - 1e-4),
    "one": F(1),
    "zero": F(0),
    "big": F(-1e9),
    "axes": np.array([1]),
    "first": np.array(0),
    "g": np.ones(32, F),
}
TAME = {"x": rows()}
ZERO_ROW = {"x": rows() * F([[0], [1], [1], [1], [1], [1]])}
LARGER = {"x": rows() * F(3.9)}
SATURATED = {"x": rows() * F([[40], [1], [1], [1], [1], [1]])}

AFTER_A_LAYER = {
    "an epsilon behind an Identity": (
        "n = ReduceL2(h, axes) e = Identity(eps) d = Max(n, e) u = Div(h, d) y = MatMul(u, V)",
        ZERO_ROW,
    ),
    "an epsilon that is squared": (
        "s = ReduceSumSquare(h, axes) e = Mul(small, small) a = Add(s, e) d = Sqrt(a) u = Div(h, d) y = MatMul(u, V)",
        ZERO_ROW,
    ),
    "an epsilon before a sum": (
        "p = Abs(h) q = Add(p, eps) s = ReduceSum(q, axes) u = Div(q, s) y = MatMul(u, V)",
        ZERO_ROW,
    ),
    "a bound just short of one": (
        "p = Sigmoid(h) c = Clip(p, small, almost) o = Sub(one, c) r = Div(c, o) l = Log(r) y = MatMul(l, V)",
        SATURATED,
    ),
    "a minimum just short of one": (
        "p = Sigmoid(h) c = Min(p, almost) o = Sub(one, c) l = Log(o) y = MatMul(l, V)",
        SATURATED,
    ),
    "what a squared tanh lacks of one": (
        "p = Tanh(h) s = Mul(p, p) o = Sub(one, s) a = Add(o, eps) l = Log(a) y = MatMul(l, V)",
        {"x": rows() * F(1.8)},
    ),
    "softplus spelled out": ("e = Exp(h) a = Add(one, e) l = Log(a) y = MatMul(l, V)", LARGER),
    "the log of a softmax": ("p = Softmax(h) l = Log(p) y = MatMul(l, V)", LARGER),
}


def assert_holds(convert, text, calibration, unseen, **constants):
    model = model_of(text, **CONSTANTS | constants)
    result = convert(model, calibration).model
    assert heavy_types(result) == {FP16}
    assert error(run_ort(model, unseen)[0], run_truly(result, unseen)[0]) < 1e-2


@pytest.mark.parametrize("name", AFTER_A_LAYER)
def test_singularities(convert, name):
    body, unseen = AFTER_A_LAYER[name]
    assert_holds(
        convert, f"(float[N,32] x) => (float[N,32] y) {{ h = MatMul(x, W) {body} }}", TAME, unseen
    )


def test_dividing_by_a_count(convert):
    text = "(float[N,32] x, int64[N,1] n) => (float[N,32] y) { h = MatMul(x, W) c = Cast<to=1>(n) d = Div(h, c) y = Mul(d, k) }"
    feed = {"x": rows(scale=100), "n": np.full((6, 1), 20)}
    assert_holds(convert, text, feed, feed | {"n": np.full((6, 1), 100_000)}, k=F(100))


def test_a_bias_that_grows_with_the_position(convert):
    text = (
        "(float[N,32] x, int64[N,32] pos) => (float[N,32] y) { h = MatMul(x, W) p = Cast<to=1>(pos) b = Mul(p, slope)"
        " s = Add(h, b) a = Softmax(s) y = MatMul(a, V) }"
    )
    early = np.tile(np.arange(32), (6, 1))
    assert_holds(convert, text, TAME | {"pos": early}, TAME | {"pos": early + 8000}, slope=F(0.3))


def test_angles_from_a_table(convert):
    text = "(float[N,32] x, int64[N] pos) => (float[N,32] y) { a = Gather(T, pos) s = Sin(a) h = MatMul(x, W) y = Mul(h, s) }"
    table = np.outer(np.arange(3000), np.geomspace(1, 1e-3, 32)).astype(F)
    assert_holds(
        convert, text, TAME | {"pos": np.arange(6)}, TAME | {"pos": np.arange(2990, 2996)}, T=table
    )


def test_a_no_data_marker_is_compared_exactly(convert):
    text = "(float[N,32] x) => (float[N,32] y) { gap = Equal(x, marker) v = Where(gap, zero, x) y = MatMul(v, W) }"
    unseen = rows()
    unseen[0, :2] = [-9999, -10001]
    assert_holds(convert, text, TAME, {"x": unseen}, marker=F(-9999))


def test_a_loops_accumulator(convert):
    text = (
        "(float[32] x, int64 n, bool go) => (float[32] y) { y = Loop(n, go, g) <body = l (int64 i, bool k, float[32] s)"
        " => (bool k, float[32] s2) { h = MatMul(x, W) a = Abs(h) s2 = Add(s, a) }> }"
    )
    feed = {"x": rows()[0], "n": np.array(3), "go": np.array(True)}
    assert_holds(convert, text, feed, feed | {"n": np.array(3000)})


def test_a_mask_that_calibration_never_used(convert):
    text = (
        "(float[N,32] x, float[N,32] pad) => (float[N,32] y) { h = MatMul(x, W) m = Mul(pad, big) s = Add(h, m)"
        " p = Sigmoid(s) y = Mul(p, s) }"
    )
    assert_holds(
        convert, text, TAME | {"pad": np.zeros((6, 32), F)}, TAME | {"pad": (rows(4) > 0).astype(F)}
    )


def test_table_rows_that_calibration_never_picked(convert):
    table = weights(scale=300)
    table[20:] *= 3000
    text = "(int64[N] i) => (float[N,32] y) { e = Gather(E, i) h = LayerNormalization(e, g) y = MatMul(h, W) }"
    assert_holds(convert, text, {"i": np.arange(6)}, {"i": np.arange(18, 24)}, E=table)


def test_the_attention_op_stays_low_under_a_mask(convert):
    model = model_of(
        "(float[1,2,4,8] q, float[4,4] mask) => (float[1,2,4,8] y) { y = Attention(q, q, q, mask) }",
        opset=23,
    )
    mask = np.where(np.tri(4), 0, np.finfo(F).min).astype(F)
    assert (
        convert(model, {"q": rows(shape=(1, 2, 4, 8)), "mask": mask}).report.low_precision_share
        == 1
    )


@pytest.mark.parametrize(
    ("squares", "scale"),
    [
        ("p = Mul(h, h) s = ReduceMean(p, axes)", 30),
        ("p = Pow(h, two) s = ReduceSum(p, axes)", 12),
        ("s = ReduceSumSquare(h, axes)", 12),
    ],
)
def test_a_square_gets_the_square_of_the_headroom(convert, squares, scale):
    text = f"(float[N,32] x) => (float[N,32] y) {{ h = MatMul(x, W) {squares} r = Sqrt(s) u = Div(h, r) y = MatMul(u, V) }}"
    assert_holds(convert, text, {"x": rows(1, scale)}, {"x": rows(1, 3.9 * scale)}, two=F(2))


@pytest.mark.parametrize(
    ("body", "factor", "heavy"),
    [
        (
            "p = Mul(e, e) s = ReduceMean(p, axes) r = Sqrt(s) u = Div(e, r) y = MatMul(u, W)",
            300,
            FP16,
        ),
        ("h = MatMul(e, V) y = LayerNormalization(h, g)", 1e4, FP16),
        ("h = MatMul(e, V) y = LayerNormalization(h, g)", 50, FP16),
    ],
)
def test_rows_of_a_table_that_no_sample_picked(convert, body, factor, heavy):
    table = rows(shape=(100, 32))
    table[90] *= factor
    text = f"(int64[N] i) => (float[N,32] y) {{ e = Gather(table, i) {body} }}"
    model = model_of(text, **CONSTANTS, table=table, V=weights(scale=8))
    result, unseen = convert(model, {"i": np.arange(8)}).model, {"i": np.array([90])}
    assert heavy_types(result) == {heavy}
    (got,) = Session(simulated(canonicalize(import_model(result)))).run(unseen).values()
    assert error(run_ort(model, unseen)[0], got) < 1e-2


def test_an_epsilon_that_reaches_a_log_through_a_filter_bank(convert):
    text = "(float[N,32] x) => (float[N,32] y) { p = Mul(x, x) q = Add(p, eps) h = MatMul(q, bank) l = Log(h) [layer] y = MatMul(l, V) }"
    model = model_of(text, **CONSTANTS, bank=abs(weights()))
    result = convert(model, TAME).model
    assert node_types(result)["layer"] == FP16
    assert error(run_ort(model, ZERO_ROW)[0], run_truly(result, ZERO_ROW)[0]) < 1e-2


def test_the_layer_that_gives_an_oscillator_its_pitch(convert):
    text = """(float[T,32] x) => (float[T,32] y) {
        [pitch] p = MatMul(x, tuning) f = Softplus(p) phase = CumSum(f, first) s = Sin(phase)
        h = MatMul(x, W) v = Mul(h, s) [layer] y = MatMul(v, V) }"""
    model = model_of(text, **CONSTANTS, tuning=weights(shape=(32, 1)))
    result, long = convert(model, TAME).model, {"x": np.tile(rows(), (400, 1))}
    assert [node_types(result)[name] for name in ("pitch", "layer")] == [FP32, FP16]
    assert error(run_ort(model, long)[0], run_truly(result, long)[0]) < 1e-2


@pytest.mark.parametrize(
    ("batch", "kept"), [("6", "before an FP32 output"), ("N", "long reduction")]
)
def test_a_sum_over_computed_axes_is_long_only_if_some_axis_is_free(convert, batch, kept):
    text = f"(float[{batch},32] x, int64[1] k) => (float[A,B] y) {{ h = MatMul(x, W) [sum] y = ReduceSum(h, k) }}"
    assert (
        convert(model_of(text), TAME | {"k": np.array([1])}, search_time=0).kept.get("sum") == kept
    )
