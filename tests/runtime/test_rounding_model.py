"""The verdict comes from the simulator, and its explanation from Lockstep. They must agree."""

import numpy as np
import onnx
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from random_graphs import cases

import castguard
from castguard.base.errors import GraphError
from castguard.runtime.session import Session
from castguard.runtime.simulate.rounding_model import simulated
from castguard.runtime.simulate.simulator import Simulator
from castguard.verify.diagnose import lockstep
from graphs import graph_of, model_of, rows, weights

TYPES = {"float16": 10, "bfloat16": 16}
COUNTING = """(float x) => (float y) {{ h = Cast<to={to}>(x)
    [count] r = Loop("", yes, h) <body = l (int64 i, bool c, {kind} s) => (bool more, {kind} t)
    {{ t = Add(s, one) more = Less(t, end) }}> y = Cast<to=1>(r) }}"""


def counting(build, dtype, end):
    """Counts up to `end`. In FP16, 2048 + 1 is 2048."""
    kind, to = ("float16", 10) if dtype is np.float16 else ("float", 1)
    return build(COUNTING.format(to=to, kind=kind), yes=True, one=dtype(1), end=dtype(end))


def stepped(reference, candidate, feed):
    """Each tensor's value, which must not depend on whether results are rounded in place."""

    def values(keeps_exact):
        steps = lockstep.Lockstep(reference, candidate, Simulator(), keeps_exact).run(feed)
        return {result.tensor.name: result.value for step in steps for result in step.outputs}

    np.testing.assert_equal(values(keeps_exact=False), found := values(keeps_exact=True))
    return found


def with_retyped(case, kind):
    """The case's graph, and the same with every float in low precision."""
    dtype = onnx.helper.tensor_dtype_to_np_dtype(TYPES[kind])
    wide = {t.name: onnx.numpy_helper.to_array(t) for t in case.model.graph.initializer}
    narrow = {name: v.astype(dtype) if v.dtype == np.float32 else v for name, v in wide.items()}
    text = case.text.replace("float[", f"{kind}[").replace("to=1>", f"to={TYPES[kind]}>")
    return graph_of(case.text, opset=22, **wide), graph_of(text, opset=22, **narrow)


@settings(
    max_examples=40,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(cases(scales=(1, 1, 300, 1e-4)), st.sampled_from(list(TYPES)))
def test_lockstep_gives_the_simulators_outputs(case, kind):
    reference, candidate = with_retyped(case, kind)
    got = stepped(reference, candidate, case.feed())
    for name, expected in Session(simulated(candidate)).run(case.feed()).items():
        np.testing.assert_array_equal(got[name], expected)


@pytest.mark.parametrize("kind", TYPES)
def test_both_read_a_large_table_alike(kind):
    text = (
        "(T[6,32] x, int64[6] i) => (T[6,32] y) { e = Gather(W, i) a = Add(x, e) y = MatMul(a, W) }"
    )
    table = weights().astype(onnx.helper.tensor_dtype_to_np_dtype(TYPES[kind]))
    reference = graph_of(text.replace("T[", "float["), opset=22)
    candidate = graph_of(text.replace("T[", f"{kind}["), opset=22, W=table)
    feed = {"x": rows(), "i": np.arange(6)}
    expected = Session(simulated(candidate)).run(feed)["y"]
    np.testing.assert_array_equal(stepped(reference, candidate, feed)["y"], expected)


def test_check_ends_on_a_loop_that_fp16_keeps_going(tmp_path):
    paths = tmp_path / "fp32.onnx", tmp_path / "fp16.onnx"
    for path, dtype in zip(paths, (np.float32, np.float16), strict=True):
        onnx.save(counting(model_of, dtype, 2100), path)
    result = castguard.check(*paths, {"x": np.float32(2000)}, backends=["simulate"])
    assert not result.passed
    assert "Loop count has not ended after 100,000 iterations" in result.model_dump_json()


def test_a_final_verification_ends_on_a_loop_that_fp16_keeps_going(convert):
    model = counting(model_of, np.float32, 2100)
    options = {"include_op": ["Add"], "search_time": 0, "verify": "final"}
    report = convert(model, {"x": np.float32(2000)}, **options).report
    assert not report.passed and "the Loop count has not ended" in report.verdict


def test_only_a_low_precision_loop_is_limited(monkeypatch):
    reference, candidate = (counting(graph_of, t, 1200) for t in (np.float32, np.float16))
    feed = {"x": np.zeros((), np.float32)}
    assert stepped(reference, candidate, feed)["y"] == 1200
    monkeypatch.setattr(lockstep, "MAX_ITERATIONS", 1100)
    assert stepped(reference, reference, feed)["y"] == 1200
    with pytest.raises(GraphError, match="has not ended"):
        stepped(reference, candidate, feed)
