import numpy as np
import onnx
import pytest

from graphs import FP16, error, heavy_types, model_of, ops_of, rows, run_ort, run_truly, weights

ROW = "(float[N,32] x) => (float[N,32] y)"
IMAGE = "(float[N,4,4,2] x) => (float[N,4,4,2] y)"
HUGE, TINY = weights(1, 1e5), weights(1, 1e-7)
KERNEL, FOUR = weights(2, 1e5, (4, 4, 1, 1)), np.float32([1, 2, 3, 4])
CONSTANTS = {
    "g": np.ones(32, np.float32),
    "axes": np.array([1]),
    "two": np.float32(2),
    "one": np.float32(1),
    "eps": np.float32(1e8),
    "bias": rows(7, 1e5, (32,)),
    "four": FOUR,
    "wide": FOUR * np.float32(1e9),
    "top": np.float32(9e4),
}

# The graph, its weights, and how many Mul nodes the scaling may add.
GRAPHS = {
    "cancels at a fused norm": (
        f"{ROW} {{ h = Gemm(x, W, bias) n = LayerNormalization<epsilon=1e8>(h, g) y = MatMul(n, V) }}",
        {"W": HUGE},
        0,
    ),
    "cancels at a decomposed norm": (
        f"{ROW} {{ h = MatMul(x, W) s = Pow(h, two) m = ReduceMean(s, axes) e = Add(m, eps) r = Sqrt(e) i = Div(one, r) n = Mul(h, i) y = MatMul(n, V) }}",
        {"W": HUGE},
        0,
    ),
    "the next weights undo it": (
        f"{ROW} {{ h = MatMul(x, W) a = Add(h, bias) r = Relu(a) c = Min(r, top) y = MatMul(c, V) }}",
        {"W": HUGE, "V": weights(2, 1e-5)},
        0,
    ),
    "underflow": (
        f"{ROW} {{ h = MatMul(x, W) n = LayerNormalization<epsilon=1e-14>(h, g) y = MatMul(n, V) }}",
        {"W": TINY},
        0,
    ),
    "a whole residual stream": (
        f"{ROW} {{ a = MatMul(x, V) n = LayerNormalization(a, g) h = MatMul(n, W) b = Add(a, h) m = LayerNormalization(b, g)"
        " k = MatMul(m, W) c = Add(b, k) o = LayerNormalization(c, g) y = MatMul(o, V) }",
        {"W": HUGE, "V": weights(2, 30)},
        0,
    ),
    "a weight shared with an unscaled user": (
        f"{ROW} {{ big = Mul(x, top) h = MatMul(big, W) n = LayerNormalization(h, g) y = MatMul(n, W) }}",
        {},
        0,
    ),
    "an output is restored": (f"{ROW} {{ y = MatMul(x, W) }}", {"W": HUGE}, 1),
    "a non-linear op gets true values": (
        f"{ROW} {{ h = MatMul(x, W) a = Abs(h) y = Log(a) }}",
        {"W": np.abs(HUGE)},
        1,
    ),
    "a product of activations": (
        "(float[6,32] x) => (float[6,6] y) { h = MatMul(x, W) t = Transpose(h) y = MatMul(h, t) }",
        {"W": weights(1, 200)},
        2,
    ),
    "einsum": (
        f'{ROW} {{ h = Einsum<equation="ij,jk->ik">(x, W) n = LayerNormalization(h, g) y = MatMul(n, V) }}',
        {"W": HUGE},
        0,
    ),
    "batch norm": (
        f"{IMAGE} {{ c = Conv(x, K, four) y = BatchNormalization(c, four, four, four, wide) }}",
        {"K": KERNEL},
        0,
    ),
    "instance norm": (
        f"{IMAGE} {{ c = Conv(x, K) y = InstanceNormalization(c, four, four) }}",
        {"K": KERNEL},
        0,
    ),
    "inside a loop": (
        '(float[6,32] x) => (float[6,32] y) { n = Constant<value=int64 {2}>() y = Loop(n, "", x) <body = l (int64 i, bool k, float[6,32] s)'
        " => (bool k2, float[6,32] s2) { k2 = Identity(k) h = MatMul(s, W) s2 = LayerNormalization(h, g) }> }",
        {"W": HUGE},
        0,
    ),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_fp32_results_are_unchanged_and_the_heavy_ops_go_low(convert, name):
    text, own, added = GRAPHS[name]
    model = model_of(text, **CONSTANTS, **own)
    shape = (6, 4, 4, 2) if text.startswith(IMAGE) else (6, 32)
    calibration, held_out = ({"x": np.abs(rows(seed, shape=shape))} for seed in (1, 2))
    run = convert(model, calibration, keep_passes=True)
    stage = next(stage for stage in run.report.stages if stage.name == "rescale")
    scaled = onnx.load(run.result.folder / stage.snapshot)
    assert stage.checks[0].error < 1e-6
    assert error(run_ort(model, held_out)[0], run_ort(scaled, held_out)[0]) < 1e-6
    assert ops_of(scaled).count("Mul") - ops_of(model).count("Mul") == added
    assert heavy_types(run.model) == {FP16}


def test_scaling_leaves_headroom_for_unseen_data(convert):
    model = model_of(f"{ROW} {{ y = MatMul(x, W) }}", W=weights(1, 6e3))
    larger = {"x": rows(2, 30)}
    assert (
        error(run_ort(model, larger)[0], run_truly(convert(model, rows()).model, larger)[0]) < 2e-3
    )


def test_nothing_is_scaled_without_need(convert):
    for precision, scale in (("fp16", 100), ("bf16", 1e9)):
        run = convert(
            model_of(f"{ROW} {{ y = MatMul(x, W) }}", W=weights(1, scale)),
            rows(),
            precision=precision,
        )
        assert not next(stage for stage in run.report.stages if stage.name == "rescale").changed


def test_a_table_is_not_copied_for_the_one_reader_that_is_rescaled(convert):
    text = """(int64[N] i) => (float[N,32] y, float[N,32] z) {
        e = Gather(table, i) h = MatMul(e, W) r = Add(e, h) y = LayerNormalization(r, g)
        f = Gather(table, i) z = MatMul(f, V) }"""
    table, feed = rows(scale=100, shape=(500, 32)), {"i": np.arange(8)}
    model = model_of(text, table=table, W=weights(scale=800), g=np.ones(32, np.float32))
    result = convert(model, feed).model
    assert [t.data_type for t in result.graph.initializer if t.dims == [500, 32]] == [FP16]
    assert heavy_types(result) == {FP16}
    assert max(map(error, run_ort(model, feed), run_truly(result, feed))) < 1e-2


@pytest.mark.parametrize(
    "norm",
    [
        "SkipLayerNormalization<epsilon=1e8>(h, k, g, g, bias)",
        'SkipLayerNormalization(h, k, g, "", bias)',
        "SkipSimplifiedLayerNormalization(h, x, g, bias)",
    ],
)
def test_a_skip_norm_absorbs_the_scale_exactly(convert, norm):
    text = f"""(float[1,6,32] x) => (float[1,6,32] y) {{
        h = MatMul(x, W) k = MatMul(x, U) n = com.microsoft.{norm} y = MatMul(n, V) }}"""
    constants = {"W": HUGE, "U": weights(3, 4e5), "g": CONSTANTS["g"], "bias": CONSTANTS["bias"]}
    model = model_of(text, domains=', "com.microsoft": 1', **constants)
    calibration, held_out = ({"x": rows(seed, shape=(1, 6, 32))} for seed in (1, 2))
    run = convert(model, calibration, keep_passes=True, target="onnxruntime")
    stage = next(stage for stage in run.report.stages if stage.name == "rescale")
    scaled = onnx.load(run.result.folder / stage.snapshot)
    np.testing.assert_array_equal(run_ort(scaled, held_out), run_ort(model, held_out))
    assert run.result.passed and "too large" not in run.kept.values()
