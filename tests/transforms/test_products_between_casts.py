"""What TensorRT-RTX makes of products between Casts, read from real builds. Nothing runs on a GPU."""

import re
from typing import NamedTuple

import numpy as np
import onnx
import pytest

from castguard.analysis.cost.engine import kernel_rows
from castguard.base.errors import GraphError
from castguard.base.options import DEFAULTS
from castguard.graph.model_file import save_model
from castguard.graph.products import fused_operands
from castguard.targets.base import target_for
from castguard.targets.tensorrt.backend import TensorRTBackend
from castguard.targets.tensorrt.shapes import Profile
from castguard.transforms.lowering import accumulate_in_fp32
from castguard.transforms.workarounds import shield_fp32_products
from graphs import graph_of, model_of, ops_of, rows, run_truly, weights

rtx = pytest.mark.needs("tensorrt_rtx")


class Engine(NamedTuple):
    layout: object
    # The type in which each ONNX node's kernel multiplies.
    types: dict
    # From the engine file's undocumented text: each GEMM's accumulator, then each fused product's.
    gemms: list
    attention: list

    @property
    def cost(self):
        """The kernels, the weights' bytes, and the bytes moved."""
        tensors = [t for kernel in self.layout.kernels for t in (*kernel.inputs, *kernel.outputs)]
        moved = sum(np.prod(t.dims) * (2 if t.type == "fp16" else 4) for t in tensors)
        return len(self.layout.kernels), self.layout.weight_bytes, moved


@pytest.fixture
def build(tmp_path):
    def run(graph):
        backend = TensorRTBackend("tensorrt-rtx", target_for(DEFAULTS), tmp_path)
        layout = backend.build(graph, [Profile({}, {})], path := tmp_path / "engine").layout
        text = path.read_bytes().decode("latin-1")
        return Engine(
            layout,
            {node: row.type for row in kernel_rows(graph, layout) for node in row.nodes},
            [{"0": "fp16", "2": "fp32"}[n] for n in re.findall(r"accumulation_type=(\d)", text)],
            re.findall(r"fmha::Ampere_hmma_(fp\d+)_traits,", text),
        )

    return run


def half(seed, *shape):
    return weights(seed, shape=shape).astype(np.float16)


def widened(graph, *names):
    accumulate_in_fp32(graph, names)
    return graph


def block():
    text = """(float16[1,64,128] x) => (float16[1,64,128] y) {
        [q] q = MatMul(x, Q) [k] k = MatMul(x, K) [v] v = MatMul(x, U)
        q4 = Reshape(q, heads) k4 = Reshape(k, heads) v4 = Reshape(v, heads)
        qt = Transpose<perm=[0,2,1,3]>(q4) kt = Transpose<perm=[0,2,3,1]>(k4) vt = Transpose<perm=[0,2,1,3]>(v4)
        [scores] s = MatMul(qt, kt) z = Mul(s, scale) p = Softmax(z) [mix] a = MatMul(p, vt)
        at = Transpose<perm=[0,2,1,3]>(a) flat = Reshape(at, merged)
        [up] h = MatMul(flat, A) b = Add(h, bias) g = Gelu(b) [down] d = MatMul(g, B) y = Add(d, flat) }"""
    return graph_of(
        text,
        opset=20,
        heads=np.array([0, 64, 4, 32]),
        merged=np.array([0, 64, 128]),
        scale=np.float16(32**-0.5),
        bias=half(9, 128),
        **{name: half(seed, 128, 128) for seed, name in enumerate("QKUAB")},
    )


@rtx
@pytest.mark.parametrize(
    ("names", "gemms", "attention"),
    [
        ("scores", "16 16 16", "32 16"),
        ("mix", "16 16 16", "16 32"),
        ("scores mix", "16 16 16", "32 32"),
        ("q k v", "32 16 16", "16 16"),
        ("up", "16 32 16", "16 16"),
        ("q k v scores mix up down", "32 32 32", "32 32"),
    ],
)
def test_fp32_accumulators_cost_no_kernel_and_no_byte(build, names, gemms, attention):
    engine = build(widened(block(), *names.split()))
    assert engine.cost == build(block()).cost
    assert {engine.types[name] for name in names.split()} == {"fp16"}
    assert engine.gemms == [f"fp{bits}" for bits in gemms.split()]
    assert engine.attention == [f"fp{bits}" for bits in attention.split()]


@rtx
def test_one_of_three_merged_projections_leaves_their_kernel(build):
    plain, engine = build(block()), build(widened(block(), "v"))
    assert plain.gemms == ["fp16"] * 3 and plain.attention == engine.attention == ["fp16"] * 2
    assert sorted(engine.gemms) == ["fp16"] * 3 + ["fp32"]
    assert len(engine.layout.kernels) == len(plain.layout.kernels) + 1


@rtx
@pytest.mark.parametrize("product", ['Einsum<equation="ab,bc->ac">(x, H)', "Gemm(x, H, bias)"])
def test_other_matrix_products_add_in_fp16_until_they_ask(build, product):
    def graph():
        text = f"(float16[64,128] x) => (float16[64,128] y) {{ [dot] y = {product} }}"
        return graph_of(text, H=half(0, 128, 128), bias=half(1, 128))

    plain, wide = build(graph()), build(widened(graph(), "dot"))
    assert (plain.gemms, wide.gemms) == (["fp16"], ["fp32"]) and plain.cost == wide.cost


@rtx
def test_the_attention_op_adds_only_its_scores_in_fp32_until_it_asks(build):
    def graph():
        heads = "float16[1,4,64,32]"
        text = f"({heads} q, {heads} k, {heads} v) => ({heads} y) {{ [op] y = Attention(q, k, v) }}"
        return graph_of(text, opset=23)

    plain, wide = build(graph()), build(widened(graph(), "op"))
    assert (plain.attention, wide.attention) == (["fp32", "fp16"], ["fp32", "fp32"])
    assert plain.cost == wide.cost


@rtx
def test_large_results_get_no_guard_that_would_undo_the_fusion(convert):
    text = """(float[1,2,64,32] q, float[1,2,32,64] k, float[1,2,64,32] v) => (float[1,2,64,32] y) {
        s = MatMul(q, k) z = Mul(s, scale) p = Softmax(z) a = MatMul(p, v) y = MatMul(a, W) }"""
    shapes = {"q": (1, 2, 64, 32), "k": (1, 2, 32, 64), "v": (1, 2, 64, 32)}
    data = {name: rows(seed, 10, shape) for seed, (name, shape) in enumerate(shapes.items())}
    model = model_of(text, scale=np.float32(1e-3), W=weights(scale=100))
    options = {"backends": ["tensorrt-rtx"], "verify": "final", "probes": False, "stress": "off"}
    report = convert(model, data, accumulate="fp32", **options).report
    assert report.passed and len(report.plan.wide_sums) == 3
    assert (report.speed.engine.fused_attentions, report.speed.engine.fp32_heavy_kernels) == (1, 0)


@rtx
def test_a_clip_before_the_cast_down_gives_an_fp32_kernel(build):
    text = """(float16[64,128] x) => (float16[64,128] y) {
        a = Cast<to=1>(x) b = Cast<to=1>(H) [dot] s = MatMul(a, b) c = Clip(s, low, high) y = Cast<to=10>(c) }"""
    graph = graph_of(text, H=half(0, 128, 128), low=np.float32(-65504), high=np.float32(65504))
    (dot,) = (node for node in graph.nodes if node.name == "dot")
    assert build(graph).types["dot"] == "fp32" and fused_operands(dot)[0].dtype == np.float32


def between_casts(steps, result="float16[A,B,C,D]", last="Cast<to=10>(d)"):
    text = f"(float16[2,32,32,32] x) => ({result} y) {{ a = Cast<to=1>(x) {steps} y = {last} }}"
    return graph_of(
        text,
        K=weights(1, shape=(32, 32, 3, 3)),
        exact=half(1, 32, 32, 3, 3).astype(np.float32),
        depthwise=weights(2, shape=(32, 1, 3, 3)),
        bias=weights(3, shape=(32, 1, 1)),
        pads=np.array([0, 0, 1, 1, 0, 0, 1, 1]),
        H=half(4, 32, 32).astype(np.float32),
    )


FOLDED = [
    "[op] d = Conv(a, K)",
    "[op] d = Conv(a, exact)",
    "[op] d = Conv<group=32>(a, depthwise)",
    "[op] d = ConvTranspose(a, K)",
    "p = Pad(a, pads) [op] c = Conv(p, K) b = Add(c, bias) d = Transpose<perm=[0,1,3,2]>(b)",
    "[op] d = MatMul(a, W)",
    "w = Add(W, V) [op] d = MatMul(a, w)",
    '[op] d = Einsum<equation="abcd,de->abce">(a, W)',
]


@rtx
@pytest.mark.parametrize("steps", FOLDED)
def test_an_fp32_product_between_casts_is_fp16_in_the_engine_until_it_is_shielded(build, steps):
    graph = between_casts(steps)
    assert build(graph).types["op"] == "fp16"
    assert [node.name for node in shield_fp32_products(graph)] == ["op"]
    assert build(graph).types["op"] == "fp32"


@pytest.mark.parametrize("steps", [FOLDED[0], FOLDED[5]])
def test_a_shield_changes_no_value_and_is_added_once(steps, tmp_path):
    feed = {"x": rows(shape=(2, 32, 32, 32)).astype(np.float16)}
    feed["x"][0, 0, 0, :3] = np.nan, np.inf, -0.0
    save_model(graph := between_casts(steps), tmp_path / "before.onnx")
    assert shield_fp32_products(graph) and not shield_fp32_products(graph)
    save_model(graph, tmp_path / "after.onnx")
    before, after = (onnx.load(tmp_path / f"{name}.onnx") for name in ("before", "after"))
    assert ops_of(after).count("Neg") == 2
    np.testing.assert_array_equal(run_truly(after, feed), run_truly(before, feed))


@rtx
@pytest.mark.parametrize(
    ("steps", "rest"),
    [
        ("[op] c = Conv(a, K) d = Relu(c)", ()),
        ("r = Relu(a) [op] d = Conv(r, K)", ()),
        ("[op] d = Conv(a, K)", ("float[A,B,C,D]", "Identity(d)")),
        ("[op] c = MatMul(a, W) d = Add(c, bias)", ()),
    ],
)
def test_a_product_with_fp32_on_one_side_needs_no_shield(build, steps, rest):
    graph = between_casts(steps, *rest)
    assert not shield_fp32_products(graph) and build(graph).types["op"] == "fp32"


@rtx
def test_a_matmul_whose_weights_fit_fp16_loses_nothing_and_is_left_to_fold(build):
    graph = between_casts("[op] d = MatMul(a, H)")
    assert not shield_fp32_products(graph)
    engine = build(graph)
    assert engine.types["op"] == "fp16" and engine.gemms == ["fp32"]


@rtx
@pytest.mark.parametrize(("op", "gates"), [("LSTM", 4), ("GRU", 3)])
def test_an_fp32_recurrent_op_after_a_cast_builds_only_when_it_is_shielded(build, op, gates):
    text = f"""(float16[2,16,32] x) => (float[2,1,16,32] y) {{
        a = Cast<to=1>(x) [op] y = {op}<hidden_size=32>(a, R, R) }}"""
    graph = graph_of(text, R=rows(0, 0.1, (1, gates * 32, 32)))
    with pytest.raises(GraphError, match="shape inference"):
        build(graph)
    assert shield_fp32_products(graph)
    gemms = [kernel for kernel in build(graph).layout.kernels if kernel.kind == "gemm"]
    assert {kernel.outputs[0].type for kernel in gemms} == {"fp32"}


@rtx
@pytest.mark.usefixtures("no_gpu")
def test_without_a_gpu_no_kernel_name_shows_an_accumulator(build):
    for graph in widened(block(), "up", "mix"), between_casts(FOLDED[0]):
        assert {row.accumulator for row in kernel_rows(graph, build(graph).layout)} == {None}


@rtx
@pytest.mark.parametrize("is_shielded", [True, False])
def test_an_excluded_conv_is_fp32_in_the_engine_or_else_the_run_fails(
    convert, monkeypatch, is_shielded
):
    if not is_shielded:
        monkeypatch.setattr("castguard.transforms.workarounds.shield_fp32_products", lambda _: [])
    text = """(float[1,32,16,16] x) => (float[1,32,10,10] y) {
        a = Conv(x, K) [kept] b = Conv(a, K) y = Conv(b, K) }"""
    model, data = model_of(text, K=weights(shape=(32, 32, 3, 3))), rows(shape=(1, 32, 16, 16))
    report = convert(model, data, exclude=["kept"], backends=["tensorrt-rtx"]).report
    assert report.passed == is_shielded == report.speed.engine.fp32_heavy_kernels
    assert ("'kept' low-precision kernels" in report.verdict) != is_shielded


@rtx
def test_attentions_that_share_a_bias_stay_in_one_type_and_build(convert):
    layers = " ".join(
        f"q{i} = MatMul(x{i}, W) k{i} = Transpose<perm=[0,1,3,2]>(x{i}) s{i} = MatMul(q{i}, k{i})"
        f" [bias{i}] b{i} = Add(s{i}, bias) [mask{i}] m{i} = Add(b{i}, mask)"
        f" [softmax{i}] p{i} = Softmax(m{i}) a{i} = MatMul(p{i}, x{i}) x{i + 1} = MatMul(a{i}, V)"
        for i in range(2)
    )
    inputs = "float[1,4,64,32] x0, float[1,4,64,64] bias, float[1,1,1,64] mask"
    model = model_of(f"({inputs}) => (float[1,4,64,32] x2) {{ {layers} }}")
    shapes = {"x0": (1, 4, 64, 32), "bias": (1, 4, 64, 64), "mask": (1, 1, 1, 64)}
    data = {name: rows(1, 0.3, shape) for name, shape in shapes.items()}
    run = convert(model, data, exclude=["bias0|mask0|softmax0"], backends=["tensorrt-rtx"])
    assert run.result.passed and {"bias1", "mask1", "softmax1"} <= run.kept.keys()
    plain = convert(model, data, backends=["tensorrt-rtx"]).report.speed.engine
    assert run.report.speed.engine.fused_attentions == plain.fused_attentions
    assert "bias1" not in convert(model, data, exclude=["bias0"], target="onnxruntime").kept


def test_an_accumulator_behind_a_transposed_batch_loads_in_onnx_runtime(convert):
    model = model_of(
        "(float[2,16,32] x) => (float[16,2,32] y) { s = Sigmoid(x) t = Transpose<perm=[1,0,2]>(s) [product] y = MatMul(t, W) }"
    )
    run = convert(model, [{"x": rows(shape=(2, 16, 32))}], accumulate="fp32")
    assert run.result.passed and run.report.low_precision_share == 1
