import ml_dtypes
import numpy as np
import pytest

from castguard.base.errors import GraphError
from castguard.graph import walk
from castguard.graph.compare import Fingerprints
from castguard.runtime.session import Session, Stepper
from castguard.runtime.simulate import rounding_model as simulate
from graphs import error, graph_of, model_of, rows, run_ort, run_truly, weights

TYPES = {"float16": (10, np.float16), "bfloat16": (16, ml_dtypes.bfloat16)}
BODIES = {
    "chain": "b = Mul(a, a) c = Add(b, a) d = Abs(c) e = Sqrt(d) r = Sub(e, a)",
    "if": "b = Mul(a, a) r = If(go) <then_branch = t () => (T[6,32] u) { d = Add(b, a) u = Mul(d, b) },"
    " else_branch = e () => (T[6,32] v) { v = Neg(b) }>",
    "loop": "n = Constant<value=int64 {5}>() r = Loop(n, go, a) <body = l (int64 i, bool k, T[6,32] s)"
    " => (bool k2, T[6,32] s2) { k2 = Identity(k) p = Mul(s, a) s2 = Add(p, a) }>",
    "scan": "z = Gather(a, first) last, r = Scan<num_scan_inputs=1, body = l (T[32] s, T[32] e)"
    " => (T[32] s2, T[32] o) { s2 = Add(s, e) o = Mul(s2, e) }>(z, a)",
}


def simulated(text, feed, **arguments):
    return Session(simulate.simulated(graph_of(text, **arguments))).run(feed)["y"]


def test_the_cpu_provider_hides_an_overflow_that_the_simulator_finds():
    text = "(float[2] x) => (float[2] y) { h = Cast<to=10>(x) s = Mul(h, h) r = Sqrt(s) y = Cast<to=1>(r) }"
    feed = {"x": np.float32([3, 300])}
    assert run_ort(model_of(text), feed)[0].tolist() == [3, 300]
    assert run_truly(model_of(text), feed)[0].tolist() == [3, np.inf]
    assert simulated(text, feed).tolist() == [3, np.inf]


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("body", BODIES)
def test_agrees_with_onnx_reference_bit_for_bit(body, kind):
    inner = BODIES[body].replace("T[", f"{kind}[")
    text = f"(float[6,32] x, bool go) => (float[6,32] y) {{ a = Cast<to={TYPES[kind][0]}>(x) {inner} y = Cast<to=1>(r) }}"
    feed, extra = {"x": rows(), "go": np.array(True)}, {"opset": 22, "first": np.array(0)}
    (expected,) = run_truly(model_of(text, **extra), feed)
    np.testing.assert_array_equal(simulated(text, feed, **extra), expected)
    (unrounded,) = run_truly(
        model_of(text.replace(kind, "float").replace(f"to={TYPES[kind][0]}", "to=1"), **extra), feed
    )
    assert error(unrounded, expected) > 1e-5


@pytest.mark.parametrize("kind", TYPES)
def test_low_inputs_outputs_and_weights(kind):
    low = TYPES[kind][1]
    text = f"({kind}[6,32] x, int64[6] i) => ({kind}[6,32] y) {{ e = Gather(W, i) a = Add(x, e) y = MatMul(a, W) }}"
    table, picks = weights().astype(low), np.arange(6)
    added = (rows().astype(low) + table[picks]).astype(np.float32)
    expected = (added @ table.astype(np.float32)).astype(low).astype(np.float32)
    got = simulated(text, {"x": rows(), "i": picks}, opset=22, W=table)
    constants = walk.all_constants(simulate.simulated(graph_of(text, opset=22, W=table)))
    assert [constant.dtype for constant in constants] == [low]
    assert (got == expected).mean() > 0.98
    np.testing.assert_array_equal(got, got.astype(low).astype(np.float32))


def test_the_start_up_proof_notices_lost_roundings(monkeypatch):
    monkeypatch.setattr(simulate, "_round_output", lambda *arguments: None)
    with pytest.raises(GraphError, match="drops the simulator's roundings"):
        simulate.prove_roundings_survive.__wrapped__()


def test_fingerprints_ignore_inner_names_and_nothing_else():
    text = "(float[2] x) => (float[2] y) { h = LeakyRelu<alpha=0.1>(x) y = Sub(h, k) }"
    fingerprints = Fingerprints()

    def of(text, k=1):
        return fingerprints.of(graph_of(text, k=np.float32(k)))

    assert of(text) == of(text.replace("h =", "g =").replace("(h,", "(g,"))
    variants = [
        of(text),
        of(text, k=2),
        of(text.replace("0.1", "0.2")),
        of(text.replace("h, k", "k, h")),
    ]
    assert len(set(variants)) == 4


def test_a_loop_that_rounding_keeps_from_ending_fails_its_check(convert):
    """In FP16, 2048 + 1 is 2048."""
    model = model_of(
        '(float x) => (float y) { [count] y = Loop("", yes, x) <body = l (int64 i, bool c, float s) =>'
        " (bool more, float t) { [step] t = Add(s, one) more = Less(t, end) }> }",
        yes=np.array(True),
        one=np.float32(1),
        end=np.float32(2100),
    )
    data = {"x": np.float32(2000)}
    assert convert(model, data).result.passed
    report = convert(model, data, include=["step"], search_time=0).report
    assert not report.passed and "the Loop count has not ended" in report.verdict


def test_a_whole_run_and_a_stepped_one_agree_bit_for_bit():
    """A model that takes the phase of noise turns the last bit into an error of 0.5."""
    graph = graph_of(
        "(float[1,N,9] x) => (float[1,N,1] y) { y = MatMul(x, W) }", W=weights(shape=(9, 1))
    )
    feed = {"x": rows(shape=(1, 5000, 9))}
    assert np.array_equal(Session(graph).run(feed)["y"], Stepper(graph).run(feed)["y"])
