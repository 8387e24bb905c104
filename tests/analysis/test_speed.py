"""Engine cost. Claims about TensorRT are checked against real builds."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from castguard.analysis.cost.engine import engine_of
from castguard.analysis.cost.layout import kernels_of, parse_log
from castguard.analysis.cost.work import Sizes
from castguard.analysis.ranges import Ranges
from castguard.runtime.worker import Worker
from graphs import LINEAR, graph_of, model_of, rows, weights

RTX = {"backends": ["tensorrt-rtx"], "verify": "final"}
BLOCK = """(float[N,64,128] x) => (float[N,64,128] y{more}) {{
    q = MatMul(x, Q) k = MatMul(x, K) v = MatMul(x, U)
    q4 = Reshape(q, heads) k4 = Reshape(k, heads) v4 = Reshape(v, heads)
    qt = Transpose<perm=[0,2,1,3]>(q4) kt = Transpose<perm=[0,2,3,1]>(k4) vt = Transpose<perm=[0,2,1,3]>(v4)
    [scores] s = MatMul(qt, kt) z = Mul(s, scale) [softmax] p = Softmax(z) [mix] a = MatMul(p, vt)
    at = Transpose<perm=[0,2,1,3]>(a) flat = Reshape(at, merged)
    [out] o = MatMul(flat, O) r = Add(o, x) n = LayerNormalization(r, g) [last] y = MatMul(n, L) }}"""
TOKENS = {"x": rows(shape=(3, 64, 128))}


def block(more=""):
    return model_of(
        BLOCK.format(more=more),
        heads=np.array([0, 64, 4, 32]),
        merged=np.array([0, 64, 128]),
        scale=np.float32(32**-0.5),
        g=np.ones(128, np.float32),
        **{name: weights(seed, shape=(128, 128)) for seed, name in enumerate("QKUOL")},
    )


@pytest.mark.needs("tensorrt_rtx")
def test_the_compilers_kernels_stand_beside_fp32s_and_agree_with_the_prediction(convert):
    report = convert(block(), TOKENS, **RTX).report
    predicted = convert(block(), TOKENS).report.speed
    ours, fp32 = report.speed.engine, report.speed.fp32_engine
    assert (ours.source, fp32.source, predicted.engine.source) == (
        "compiled",
        "compiled",
        "predicted",
    )
    assert (ours.fused_attentions, fp32.fused_attentions, ours.attentions) == (1, 0, 1)
    assert ours.fp32_heavy_kernels == 0 and fp32.fp32_heavy_kernels == fp32.heavy_kernels > 0
    assert ours.weight_bytes == pytest.approx(5 * 128 * 128 * 2, rel=0.05)
    assert ours.activation_bytes > 0 and ours.moved_bytes < fp32.moved_bytes / 2
    assert predicted.engine.moved_bytes == pytest.approx(ours.moved_bytes, rel=0.25)
    assert predicted.fp32_engine.moved_bytes == pytest.approx(fp32.moved_bytes, rel=0.25)
    (attention,) = (row for row in report.stages[-1].checks[1].kernels if "softmax" in row.nodes)
    assert {"scores", "mix"} <= set(attention.nodes) and attention.type == "fp16"


@pytest.mark.parametrize(
    "backend", ["simulate", pytest.param("tensorrt-rtx", marks=pytest.mark.needs("tensorrt_rtx"))]
)
@pytest.mark.parametrize(
    ("more", "exclude", "why"),
    [
        ("", ["^mix$", "^softmax$"], "'mix' is FP32 (excluded)"),
        (", float[N,4,64,64] p", [], "reads 'p"),
    ],
)
def test_an_attention_that_lost_its_fusion_is_named(convert, backend, more, exclude, why):
    options = {"backends": [backend], "verify": "final", "probes": False, "exclude": exclude}
    report = convert(block(more), TOKENS, **options).report
    (lost,) = report.speed.unfused
    assert lost.softmax == "softmax" and why in lost.why
    assert (report.low_precision_share < 1) == bool(exclude)


@pytest.mark.needs("tensorrt_rtx")
def test_an_engine_without_a_readable_log_falls_back_on_the_prediction(convert, monkeypatch):
    call = Worker.call

    def without_layout(self, method, *arguments):
        answer = call(self, method, *arguments)
        return replace(answer, layout=None) if method == "build" else answer

    monkeypatch.setattr(Worker, "call", without_layout)
    report = convert(model_of(LINEAR), rows(), **RTX).report
    assert report.passed and report.speed.engine.source == "predicted"
    assert report.speed.engine.engine_bytes > 0


@pytest.mark.parametrize("text", ["", "Layers:", "Layers:\nName: a, Kind: new"])
def test_a_log_of_another_form_gives_no_layout(text):
    assert parse_log([text]) is None


def test_the_inspectors_layers_are_matched_by_metadata():
    half = {"Name": "t", "Dimensions": [2, 3], "Format/Datatype": "Row major linear FP16 format"}
    layer = {
        "Name": "k",
        "LayerType": "gemm",
        "Inputs": [half],
        "Metadata": "[ONNX Layer: a[0]]\x1f[ONNX Layer: b]",
    }
    (kernel,) = kernels_of([{"Name": "s", "LayerType": "signal"}, layer])
    assert kernel.nodes == ["a[0]", "b"] and kernel.inputs == [("t", (2, 3), "fp16")]


def test_each_choice_has_the_verdict_that_its_flag_gives(convert):
    model = model_of(
        "(float[N,32] x) => (float[N,32] y) { u = Add(x, big) d = Sub(u, big) y = MatMul(d, W) }",
        big=np.float32(700),
    )
    plain, chosen, fp32 = convert(model, rows()).report.speed.choices
    assert (plain.passed, chosen.passed, fp32.passed) == (False, True, True)
    assert plain.flag == "--plain" and not convert(model, rows(), plain=True).report.passed
    assert convert(model, rows(), exclude=[".*"]).report.speed.estimated_gain == fp32.estimated_gain


@pytest.mark.needs("modelopt")
def test_quantization_that_gains_nothing_says_so(convert):
    report = convert(model_of(LINEAR), rows(shape=(16, 32)), quantize="int8", probes=False).report
    assert report.passed and not report.gained and report.verdict.startswith("Nothing was gained")


@pytest.mark.needs("tensorrt_rtx")
@pytest.mark.parametrize("taken", [[True] * 4, [True, False, False, False]])
def test_a_branch_counts_as_often_as_it_runs_and_its_kernels_know_their_nodes(convert, taken):
    model = model_of(
        """(float[64,128] x, bool c) => (float[64,128] y) {
        y = If(c) <then_branch = t () => (float[64,128] a) { [up] h = MatMul(x, U) r = Relu(h) [down] a = MatMul(r, D) },
                   else_branch = e () => (float[64,128] b) { [same] b = MatMul(x, S) }> }""",
        U=weights(1, shape=(128, 1024)),
        D=weights(2, shape=(1024, 128)),
        S=weights(3, shape=(128, 128)),
    )
    model.graph.node[0].attribute[0].g.node[0].name = "up | a name like the parser's"
    data = [{"x": rows(i, shape=(64, 128)), "c": np.array(c)} for i, c in enumerate(taken)]
    report, predicted = convert(model, data, **RTX).report, convert(model, data).report
    engine = report.speed.engine
    assert engine.source == "compiled" and engine.heavy_kernels == 3
    assert engine.moved_bytes == pytest.approx(predicted.speed.engine.moved_bytes, rel=0.25)
    named = {node for row in report.stages[-1].checks[1].kernels for node in row.nodes}
    assert {"up | a name like the parser's", "down", "same"} <= named


@pytest.mark.needs("tensorrt_rtx")
def test_the_result_of_a_branch_that_does_not_run_is_not_moved(convert):
    def moved(columns):
        model = model_of(
            """(float[64,128] x, bool c) => (float[64,n] y) {
            y = If(c) <then_branch = t () => (float[64,n] a) { a = MatMul(x, U) },
                       else_branch = e () => (float[64,128] b) { b = MatMul(x, S) }> }""",
            U=weights(1, shape=(128, columns)),
            S=weights(2, shape=(128, 128)),
        )
        data = [{"x": rows(i, shape=(64, 128)), "c": np.array(False)} for i in range(2)]
        engine = convert(model, data, **RTX).report.speed.engine
        assert engine.source == "compiled"
        return engine.moved_bytes

    assert moved(8192) == pytest.approx(moved(256), rel=0.05)


@pytest.mark.parametrize(
    ("steps", "stored", "bits"),
    [
        ("w = Identity(K)", np.float16, 16),
        ("q = QuantizeLinear(K, s) w = DequantizeLinear(q, s)", np.float16, 8),
        ("q = QuantizeLinear(K, s) d = DequantizeLinear(q, s) w = Transpose(d)", np.float16, 8),
        ("w = DequantizeLinear(K, s)", np.int8, 8),
        ("w = DequantizeLinear(K, s)", ml_dtypes.float8_e4m3fn, 8),
        ("w = DequantizeLinear(K, s)", ml_dtypes.int4, 4),
    ],
)
def test_predicted_weights_cost_the_bits_that_the_engine_stores(steps, stored, bits):
    text = f"(float16[1,64] x) => (float16[1,64] y) {{ {steps} y = MatMul(x, w) }}"
    graph = graph_of(text, opset=21, K=np.ones((64, 64), stored), s=np.float16(1))
    engine = engine_of(graph, Sizes([Ranges()], 1))
    assert sum(kernel.weights for kernel in engine.kernels) == 64 * 64 * bits / 8
    assert engine.figures.weight_bytes == pytest.approx(64 * 64 * bits / 8, abs=2)
