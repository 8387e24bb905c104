"""A pass means that the engine builds, and a refusal names its node. These are real builds."""

import numpy as np
import pytest

from castguard.base.errors import Refusal
from castguard.base.options import Options
from castguard.graph.model_file import ModelFile
from castguard.targets.backends import create_backend
from castguard.targets.base import target_for
from graphs import model_of, rows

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
