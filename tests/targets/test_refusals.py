"""A pass means that the engine builds, and a refusal names its node. These are real builds."""

import subprocess
import sys

import numpy as np
import psutil
import pytest

from castguard.base.errors import GraphError, Refusal
from castguard.base.options import Options
from castguard.graph.model_file import ModelFile
from castguard.graph.weights import weight_bytes
from castguard.targets.backends import create_backend
from castguard.targets.base import target_for
from castguard.targets.tensorrt.backend import TensorRTBackend, _with_shared_weights
from castguard.targets.tensorrt.profile import profile_of
from graphs import LINEAR, model_of, rows, weights

pytestmark = [pytest.mark.needs("tensorrt_rtx"), pytest.mark.usefixtures("no_gpu")]

# It parses, but has no kernel for an FP32 attention with one query.
NEVER_BUILDS = """(float[1,2,1,32] x, float[1,2,32,32] k) => (float[1,2,1,32] y) {
    a = Relu(x)  b = Tanh(a)  c = Neg(b)  [lone] d = Attention(c, k, k)  e = Relu(d)  y = Add(e, a) }"""
# The state starts as a scalar, which the parser cannot slice. Its error has no node.
GROWING_STATE = """(float[4,32] x) => (float[4,32] y, int64[2,K] z)
    <int64 n = {2}, bool go = {1}, int64[1] one = {1}, int64[1] end = {32}, float start = {0}> {
    h = MatMul(x, W)
    y = Loop(n, go, start) <body = step (int64 i, bool c, float[] s) => (bool d, float[] t) {
        d = Identity(c)  sum = Add(s, h)  late = Greater(i, n)
        r = If(late) <then_branch = a () => (float[] u) { [inner] u = Slice(s, one, end, one) },
                      else_branch = b () => (float[] v) { v = Identity(sum) }>
        t = Add(sum, r) }>
    z = NonZero(y) }"""


@pytest.fixture
def builder(tmp_path):
    backend = create_backend("tensorrt-rtx", target_for(Options()), tmp_path)
    backend.start()
    yield backend
    backend.stop()


def test_bisection_names_a_node_that_only_the_builder_refuses(builder):
    graph = ModelFile(model_of(NEVER_BUILDS, opset=23)).graph
    feed = {"x": np.ones((1, 2, 1, 32), "f"), "k": np.ones((1, 2, 32, 32), "f")}
    # The second time, the earlier answer is tried first.
    for _ in range(2):
        with pytest.raises(Refusal, match=r"'lone' \(Attention\)"), builder.load(graph, [feed]):
            pass


def test_an_fp32_engine_that_is_only_compiled_has_the_kernels_of_a_whole_one(builder, tmp_path):
    """Two blocks, each with merged projections and a lone one of the same shape."""
    block = "q{0} = MatMul(x{0}, Q{0}) k{0} = MatMul(x{0}, K{0}) m{0} = Mul(q{0}, k{0}) x{1} = MatMul(m{0}, O{0})"
    text = f"(float[N,256] x0) => (float[N,256] x2) {{ {block.format(0, 1)} {block.format(1, 2)} }}"
    names = ["Q0", "K0", "O0", "Q1", "K1", "O1"]
    matrices = {name: weights(seed, shape=(256, 256)) for seed, name in enumerate(names)}
    graph, feeds = ModelFile(model_of(text, **matrices)).graph, [{"x0": rows(shape=(4, 256))}]
    assert 2 * weight_bytes(_with_shared_weights(graph)) == weight_bytes(graph)
    whole = builder.build(graph, [profile_of(feeds)], tmp_path / "engine")
    with builder.load(graph, feeds):
        compiled = builder.built[graph]
    assert compiled.bytes is None and whole.bytes == (tmp_path / "engine").stat().st_size
    assert compiled.layout.weight_bytes == pytest.approx(whole.layout.weight_bytes, rel=1e-3)
    kernels = [[(k.kind, k.nodes) for k in each.layout.kernels] for each in (compiled, whole)]
    assert kernels[0] == kernels[1] and len(kernels[0]) > 3


def test_no_process_outlasts_its_build(builder):
    with builder.load(ModelFile(model_of(LINEAR)).graph, [{"x": rows()}]):
        assert not any("tensorrt" in child.cmdline()[-1] for child in psutil.Process().children())


def test_the_builders_process_imports_nothing_heavy():
    code = "import sys, castguard.targets.tensorrt.builder; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"numpy", "onnx", "pydantic"}.isdisjoint(modules)


def test_a_nested_node_is_named_and_a_later_gap_of_tensorrt_rtx_is_no_excuse(convert):
    report = convert(model_of(GROWING_STATE), [{"x": rows()[:4]}], backends=[]).report
    assert not report.passed and report.stages[-1].checks[1].refused_node == "inner"
    assert "'inner' (Slice)" in report.verdict and "the pass" not in report.verdict
    assert "without 'inner'" in report.next_step


def test_a_gap_of_tensorrt_rtx_passes_with_a_line_for_tensorrt(convert):
    text = "(float[1,32] x) => (float[1,32] y, int64[2,K] z) { y = MatMul(x, W) [find] z = NonZero(x) }"
    report = convert(model_of(text), rows(), backends=[]).report
    assert report.passed and "--builder=tensorrt " in report.build_command
    assert any("lacks the NonZero of 'find'" in warning for warning in report.warnings)


def test_the_rows_of_builds_in_the_background_reach_each_pass(convert):
    model = model_of("(float[1,32] x) => (float[1,32] y) { y = MatMul(x, W) unused = Relu(x) }")
    stages = [s for s in convert(model, rows(), backends=[]).report.stages if s.changed]
    assert len(stages) > 1
    for stage in stages:
        assert [(c.backend, c.status) for c in stage.checks] == [
            ("simulate", "ran"),
            ("tensorrt-rtx", "built"),
        ]


def test_a_dynamically_quantized_export_asks_for_the_fp32_one(convert):
    text = """(float[N,32] x) => (float[N,32] y) { q, s, z = DynamicQuantizeLinear(x)
        p = MatMulInteger(q, I, z)  f = Cast<to=1>(p)  y = Mul(f, s) }"""
    report = convert(
        model_of(text, I=np.eye(32, dtype=np.int8)), [{"x": rows()}], backends=[]
    ).report
    assert not report.passed and "FP32" in report.next_step and "simulate" not in report.next_step


def test_one_rotary_table_for_a_whole_batch_builds(convert):
    text = """(float[2,2,8,32] x) => (float[2,2,8,32] y) { h = MatMul(x, W)  y = RotaryEmbedding(h, C, S) }"""
    angles = rows(shape=(1, 8, 16))
    model = model_of(text, opset=23, C=np.cos(angles), S=np.sin(angles))
    report = convert(model, [{"x": rows(shape=(2, 2, 8, 32))}], backends=[]).report
    assert report.passed and report.stages[-1].checks[1].status == "built"


def test_an_fp32_engine_for_one_shape_is_no_baseline(convert, monkeypatch):
    build = TensorRTBackend._build

    def refusing_fp32_ranges(self, graph, profiles, *rest):
        if profiles != [profiles[-1].pinned()] and all(node.op != "Cast" for node in graph.nodes):
            raise GraphError("no kernel")
        return build(self, graph, profiles, *rest)

    monkeypatch.setattr(TensorRTBackend, "_build", refusing_fp32_ranges)
    feeds = [{"x": rows(shape=(1, length, 32))} for length in (3, 9)]
    model = model_of("(float[1,S,32] x) => (float[1,S,32] y) { y = MatMul(x, W) }")
    speed = convert(model, feeds, backends=["tensorrt-rtx"]).report.speed
    assert (speed.engine.source, speed.fp32_engine.source) == ("compiled", "predicted")
    # Like is compared with like.
    assert speed.estimated_gain == convert(model, feeds).report.speed.estimated_gain


def test_a_conv_whose_bias_comes_through_an_identity_builds(convert):
    """TorchScript's exporter stores equal biases once, and gives each later Conv an Identity."""
    text = """(float[N,8,16,16] x) => (float[N,8,14,14] y) {
        h = Conv<pads=[1,1,1,1]>(x, K, B)  same = Identity(B)  y = Conv(h, K, same) }"""
    model = model_of(text, K=rows(2, 0.1, (8, 8, 3, 3)), B=rows(3, 0.1, (8,)))
    report = convert(model, rows(shape=(2, 8, 16, 16)), backends=["tensorrt-rtx"]).report
    assert report.passed and "heavy layers 2 FP16" in report.final_checks[1].detail
