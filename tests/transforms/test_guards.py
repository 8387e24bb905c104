import numpy as np
import pytest

from castguard.base import dtypes
from graphs import LINEAR, error, model_of, node_types, ops_of, rows, run_ort, run_truly

UNSCALED = ["scan-casts", "guard-casts", "plan", "autocast", "specialize"]
NAMES = {
    1: "float",
    2: "uint8",
    3: "int8",
    5: "int16",
    6: "int32",
    7: "int64",
    10: "float16",
    12: "uint32",
}


def one_cast(source, target):
    return model_of(
        f"({NAMES[source]}[4] x) => ({NAMES[target]}[4] y) {{ [narrow] y = Cast<to={target}>(x) }}"
    )


def array(code, values):
    return np.array(values, dtypes.from_onnx(code))


# source, target, values that trip it, what saturation gives, overflows
TRIPS = [
    (7, 6, [2**31, -(2**40), 2**31 - 1, 2**62], [2**31 - 1, -(2**31), 2**31 - 1, 2**31 - 1], 3),
    (1, 6, [3e9, -3e9, 2**31, 7.9], [2147483520, -(2**31), 2147483520, 7], 3),
    (1, 2, [256, -1, 255.9, -0.9], [255, 0, 255, 0], 2),
    (7, 12, [2**32, -1, 2**31 + 1, 5], [2**32 - 1, 0, 2**31 + 1, 5], 2),
    (12, 6, [2**31, 2**32 - 1, 0, 5], [2**31 - 1, 2**31 - 1, 0, 5], 2),
    (6, 12, [-1, 5, 0, -7], [0, 5, 0, 0], 2),
    (5, 3, [300, -300, 127, -128], [127, -128, 127, -128], 2),
    (2, 3, [200, 127, 0, 128], [127, 127, 0, 127], 2),
    (1, 10, [1e6, -7e4, 65504, 1], [65504, -65504, 65504, 1], 2),
]
trips = pytest.mark.parametrize(("source", "target", "values", "saturated", "overflows"), TRIPS)


def guarded(convert, source, target, overflow):
    safe = [2000, 1, 2, 3] if target == 10 else [0, 1, 2, 3]
    return convert(one_cast(source, target), {"x": array(source, safe)}, overflow=overflow)


@trips
def test_saturate_keeps_the_interface_and_saturates(
    convert, source, target, values, saturated, overflows
):
    run = guarded(convert, source, target, "saturate")
    (got,) = run_ort(run.model, {"x": array(source, values)})
    assert got.tolist() == saturated
    assert [(guard.cast, guard.stub) for guard in run.report.guards] == [("narrow", "saturate")]
    assert run.report.casts[0].action == "clipped"


@trips
def test_flag_counts(convert, source, target, values, saturated, overflows):
    model = guarded(convert, source, target, "flag").model
    got, counts = run_ort(model, {"x": array(source, values)})
    assert (got.tolist(), counts.tolist()) == (saturated, [[overflows, 0]])
    assert run_ort(model, {"x": array(source, [0, 1, 2, 3])})[1].tolist() == [[0, 0]]


@trips
def test_assert_names_the_cast(convert, source, target, values, saturated, overflows):
    model = guarded(convert, source, target, "assert").model
    assert run_ort(model, {"x": array(source, [0, 1, 2, 3])})[0].tolist() == [0, 1, 2, 3]
    with pytest.raises(Exception, match="overflow or NaN in Cast narrow"):
        run_ort(model, {"x": array(source, values)})


def test_nan_is_counted_and_asserted(convert):
    feed = {"x": np.float32([np.nan, np.nan, np.inf, 0])}
    assert run_ort(guarded(convert, 1, 6, "flag").model, feed)[1].tolist() == [[1, 2]]
    with pytest.raises(Exception, match="Cast narrow"):
        run_ort(guarded(convert, 1, 6, "assert").model, {"x": np.float32([np.nan, 0, 0, 0])})


def test_none_only_suggests_a_threshold(convert):
    run = guarded(convert, 1, 6, "none")
    assert ops_of(run.model) == ["Cast"]
    assert run.report.casts[0].threshold == (-(2**31), 2147483520)


NESTED = {
    "If": (
        "y = If(go) <then_branch = t () => (int32[4] a) { [narrow] a = Cast<to=6>(x) },"
        " else_branch = e () => (int32[4] b) { b = Constant<value=int32[4] {0,0,0,0}>() }>",
        2,
    ),
    "Loop": (
        "n = Constant<value=int64 {3}>() z = Constant<value=int32[4] {0,0,0,0}>()"
        " y, every = Loop(n, go, z) <body = l (int64 i, bool k, int32[4] s) => (bool k2, int32[4] s2, int64 o)"
        " { k2 = Identity(k) [narrow] s2 = Cast<to=6>(x) o = Identity(i) }>",
        6,
    ),
    "Scan": (
        "y = Scan<num_scan_inputs=1, body = l (int64 e) => (int32 o) { [narrow] o = Cast<to=6>(e) }>(x)",
        2,
    ),
}


@pytest.mark.parametrize("op", NESTED)
def test_flags_leave_nested_graphs(convert, op):
    body, expected = NESTED[op]
    model = model_of(f"(int64[4] x, bool go) => (int32[4] y) {{ {body} }}")
    run = convert(model, {"x": np.arange(4), "go": np.array(True)}, overflow="flag")
    got, counts = run_ort(run.model, {"x": np.array([2**40, 1, 2, -(2**40)]), "go": np.array(True)})
    assert got.tolist() == [2**31 - 1, 1, 2, -(2**31)]
    assert counts.tolist() == [[expected, 0]]


def test_new_casts_near_the_limit_get_a_guard_and_share_the_flag_output(convert, converter):
    model = model_of(
        "(float[N,32] x, int64[N] n) => (float[N,32] y, int32[N] m) { y = MatMul(x, W) [own] m = Cast<to=6>(n) }"
    )
    data = {"x": rows(scale=1000), "n": np.arange(6)}
    run = convert(model, data, converter=converter, overflow="flag", passes=UNSCALED)
    assert [output.name for output in run.model.graph.output] == ["y", "m", "castguard_overflows"]
    x = rows()
    x[0, :3] = 1e6
    counts = run_truly(run.model, {"x": x, "n": np.array([2**40, 0, 0, 0, 0, 0])})[2]
    assert {guard.cast == "own": counts[guard.row, 0] for guard in run.report.guards} == {
        True: 1,
        False: 3,
    }
    assert [
        cast.threshold for cast in run.report.casts if cast.added and cast.action == "clipped"
    ] == [(-65504, 65504)]


@pytest.mark.needs("tensorrt_rtx")
def test_the_flag_stub_builds_in_tensorrt_rtx(convert):
    model = model_of(
        "(float[N,32] x, int64[N] n) => (int32[N,32] y, int32[N] m) { h = Abs(x) y = Cast<to=6>(h) m = Cast<to=6>(n) }"
    )
    run = convert(
        model,
        {"x": rows(), "n": np.arange(6)},
        overflow="flag",
        backends=["tensorrt-rtx"],
        verify="final",
    )
    assert len(run.report.guards) == 2
    assert run.result.passed, run.report.verdict


def test_no_guard_where_proved_or_far_inside(convert):
    assert convert(model_of(LINEAR), {"x": rows()}).report.guards == []
    proved = model_of(
        "(float[N,32] x) => (int32[2] s, uint8[N,32] y) { d = Shape(x) s = Cast<to=6>(d) p = Sigmoid(x) q = Mul(p, k) y = Cast<to=2>(q) }",
        k=np.float32(255),
    )
    assert convert(proved, {"x": rows()}).report.guards == []


def test_converting_twice_adds_no_second_clip(convert):
    once = guarded(convert, 7, 6, "saturate").model
    assert ops_of(convert(once, {"x": np.arange(4)}).model) == ops_of(once)
    assert ops_of(once)[-2:] == ["Clip", "Cast"]


def test_only_the_overflowing_cast_is_widened(convert):
    model = model_of(
        "(float[4] x, float[4] w) => (float[4] y, float[4] z) { [bad] a = Cast<to=10>(x) [root] b = Sqrt(a) y = Cast<to=1>(b)"
        " [fine] c = Cast<to=10>(w) [neg] d = Neg(c) z = Cast<to=1>(d) }"
    )
    feed = {"x": np.float32([1e6, 4, 9, 16]), "w": np.float32([1, 2, 3, 4])}
    run = convert(model, feed, passes=["scan-casts", "ranges", "guard-casts"])
    assert (node_types(run.model)["root"], node_types(run.model)["neg"]) == (1, 10)
    assert run_truly(run.model, feed)[0].tolist() == [1000, 2, 3, 4]
    assert {cast.node: cast.action for cast in run.report.casts if cast.seen} == {"bad": "widened"}
    assert "'bad'" in run.report.reference_differences[0]


HASH = "(int64[4] x) => (int32[4] y) { [wrap] a = Cast<to=6>(x) y = Mod(a, k) }"
BIG_IDS = {"x": np.array([2**33 + 5, 2**35, 7, 2**31])}


def test_a_wrap_fails_until_the_user_says_what_it_is(convert, check_pair):
    model = model_of(HASH, k=np.int32(1000))
    result = convert(model, BIG_IDS).result
    for report in (result.report, check_pair(model, model, BIG_IDS)):
        assert not report.passed
        assert "--widen wrap" in report.verdict and "--trust wrap" in report.verdict
    assert not (result.folder / "model.onnx").exists()
    assert check_pair(model, model, BIG_IDS, trust="wrap").passed


def test_a_wrap_is_widened_and_the_output_keeps_its_type(convert):
    run = convert(model_of(HASH, k=np.int32(1000)), BIG_IDS, widen="wrap")
    (got,) = run_ort(run.model, BIG_IDS)
    assert got.dtype == np.int32
    assert got.tolist() == (BIG_IDS["x"] % 1000).tolist()
    assert run.report.guards == []


def test_a_trusted_wrap_is_left_alone(convert):
    model = model_of(HASH, k=np.int32(1000))
    run = convert(model, BIG_IDS, trust="wrap")
    assert run_ort(run.model, BIG_IDS)[0].tolist() == run_ort(model, BIG_IDS)[0].tolist()
    assert (ops_of(run.model), run.report.reference_differences) == (["Cast", "Mod"], [])


def test_a_trusted_float_cast_still_rounds(convert):
    model = model_of(
        "(float[N,32] x) => (float[N,32] y) { [q] a = Cast<to=10>(x) b = Cast<to=1>(a) [rest] y = Sub(x, b) }"
    )
    run = convert(model, {"x": rows()}, trust="q")
    assert error(run_truly(model, {"x": rows()})[0], run_truly(run.model, {"x": rows()})[0]) == 0


def test_a_clip_never_passes_a_wrap_that_cannot_be_widened(convert):
    run = convert(one_cast(7, 6), BIG_IDS, widen="narrow")
    assert not run.result.passed and "Over budget" in run.report.verdict


def test_int64_max_still_means_to_the_end(convert):
    model = model_of(
        "(float[5] x) => (float[K] y) { [end] e = Cast<to=6>(big) y = Slice(x, start, e) }",
        big=np.array([2**63 - 1]),
        start=np.int32([1]),
    )
    feed = {"x": np.float32([1, 2, 3, 4, 5])}
    run = convert(model, feed, overflow="assert")
    assert run_ort(run.model, feed)[0].tolist() == [2, 3, 4, 5]
    assert (run.report.casts[0].risk, run.report.warnings) == ("harmless", [])


def test_no_assertion_where_the_calibration_data_would_trip_it(convert):
    model = model_of(
        "(float[4] x) => (int64[4] y) { l = Log(x) n = Cast<to=7>(l) small = Less(x, one) y = Where(small, zero, n) }",
        one=np.float32(1),
        zero=np.array(0),
    )
    feed = {"x": np.float32([0, 1, 10, 100])}
    run = convert(model, feed, overflow="assert")
    assert run_ort(run.model, feed)[0].tolist() == [0, 0, 2, 4]
    assert not run.report.guards


@trips
def test_by_default_an_overflow_fills_the_outputs(
    convert, source, target, values, saturated, overflows
):
    model = guarded(convert, source, target, None).model
    assert [output.name for output in model.graph.output] == ["y"]
    assert run_ort(model, {"x": array(source, [0, 1, 2, 3])})[0].tolist() == [0, 1, 2, 3]
    (got,) = run_ort(model, {"x": array(source, values)})
    if target == 10:
        assert np.isnan(got).all()
    elif target == 6:
        assert got.tolist() == [-(2**31)] * 4
    else:
        # No value of these types looks wrong, so the model stays as its author wrote it.
        assert ops_of(model) == ["Cast"]


@pytest.mark.parametrize("op", NESTED)
def test_an_overflow_in_a_nested_graph_reaches_the_outputs(convert, op):
    model = model_of(f"(int64[4] x, bool go) => (int32[4] y) {{ {NESTED[op][0]} }}")
    run = convert(model, {"x": np.arange(4), "go": np.array(True)})
    (got,) = run_ort(run.model, {"x": np.array([2**40, 1, 2, 3]), "go": np.array(True)})
    assert got.tolist() == [-(2**31)] * 4


LOOKUP = """(int64[N] ids, float[N,32] x) => (float[N,32] y, float[N,32] z, bool[N,32] hit, float[N,32] apart) {
    [narrow] i = Cast<to=6>(ids) k = Mod(i, size) e = Gather(V, k) y = MatMul(e, W) z = Add(y, x)
    hit = Greater(z, x) apart = MatMul(x, W) }"""


@pytest.mark.parametrize(
    "backend", ["simulate", pytest.param("tensorrt-rtx", marks=pytest.mark.needs("tensorrt_rtx"))]
)
def test_only_the_outputs_after_a_guard_show_its_overflow(convert, backend):
    data = {"ids": np.arange(6), "x": rows()}
    run = convert(model_of(LOOKUP, size=np.int32(29)), data, backends=[backend])
    y, z, hit, apart = run_ort(run.model, data | {"ids": np.arange(6) + 2**32})
    assert np.isnan(y).all() and np.isnan(z).all() and hit.dtype == bool
    assert np.array_equal(apart, run_ort(run.model, data)[3])


def test_a_large_input_is_rescaled_and_needs_no_guard(convert):
    model, outlier = model_of(LINEAR), rows(scale=3000)
    outlier[0, 0] = 2e5
    run = convert(model, {"x": rows(scale=3000)})
    assert not run.report.guards
    assert error(run_ort(model, {"x": outlier})[0], run_truly(run.model, {"x": outlier})[0]) < 1e-2


def test_a_cast_moves_past_light_ops_that_make_its_values_small(convert):
    model = model_of("(float[N,32] x) => (float[N,32] y) { [squash] t = Tanh(x) y = MatMul(t, W) }")
    run = convert(model, {"x": rows(scale=3000)})
    assert not run.report.guards and run.kept == {"squash": "too large"}


@pytest.mark.parametrize("gap", [np.nan, np.inf])
def test_a_gap_that_the_data_has_trips_no_guard_and_an_outlier_still_does(convert, gap):
    model = model_of(
        "(float[4] x) => (float16[4] y) { [narrow] h = Cast<to=10>(x) a = Abs(x) ok = Less(a, far)"
        " y = Where(ok, h, zero) }",
        far=np.float32(1e30),
        zero=np.float16(0),
    )
    run = convert(model, {"x": np.float32([2000, 1, gap, 3])}, passes=["guard-casts"])
    assert run_ort(run.model, {"x": np.float32([gap, 1, 2, 3])})[0].tolist() == [0, 1, 2, 3]
    assert np.isnan(run_ort(run.model, {"x": np.float32([gap, 1e6, 2, 3])})[0]).all()


def test_before_a_softmax_a_guard_saturates_downward_and_gives_nan_upward(convert):
    model = model_of(
        "(float[4] x) => (float16[4] y) { [narrow] h = Cast<to=10>(x) y = Softmax(h) }"
    )
    run = convert(model, {"x": np.float32([-10000, 1, 2, 3])}, passes=["guard-casts"])
    assert ops_of(run.model) == ["Clip", "Cast", "Softmax"]
    assert run_truly(run.model, {"x": np.float32([-1e9] * 4)})[0].tolist() == [0.25] * 4
    assert np.isnan(run_truly(run.model, {"x": np.float32([1e6, 2e6, 0, 0])})[0]).all()


def test_nan_that_the_model_tests_for_trips_no_guard_though_the_data_lacks_it(convert):
    model = model_of(
        "(float[4] x) => (int32[4] y) { gap = IsNaN(x) n = Cast<to=6>(x) y = Where(gap, zero, n) }",
        zero=np.int32(0),
    )
    run = convert(model, {"x": np.float32([1, 2, 3, 4])})
    assert run_ort(run.model, {"x": np.float32([1, np.nan, 3, 4])})[0].tolist() == [1, 0, 3, 4]
    assert run_ort(run.model, {"x": np.float32([1, 1e12, 3, 4])})[0].max() == -(2**31)
