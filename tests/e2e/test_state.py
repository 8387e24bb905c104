import re

import numpy as np
import onnx_graphsurgeon as gs
import onnxruntime
import pytest

from castguard import InputError
from castguard.data.rollout import StateRollout
from castguard.runtime.session import Session
from castguard.verify.decode import record_stream
from castguard.verify.diagnose.explain import FailingSample
from graphs import (
    FP16,
    FP32,
    LINEAR,
    graph_of,
    model_of,
    nodes_of,
    rows,
    samples_of,
    types_of,
    weights,
)

DECODER = """(int64[N,S] tokens, float[N,T] mask, int64[N,S] positions, float[N,P,32] past_k) => (float[N,S,32] y, float[N,T,32] next_k) {
    e = Gather(E, tokens) p = Gather(Q, positions) x = Add(e, p) k = MatMul(x, W) next_k = Concat<axis=1>(past_k, k)
    t = Transpose<perm=[0,2,1]>(next_k) s = MatMul(x, t) m = Unsqueeze(mask, axes) u = Mul(s, m) a = Softmax(u) y = MatMul(a, next_k) }"""
TABLES = {"E": weights(1, 2), "Q": weights(2, 2, (64, 32)), "axes": np.array([1])}


def step(past, new=1):
    return {
        "tokens": np.arange(3 * new).reshape(3, new) + 2,
        "mask": np.ones((3, past + new), np.float32),
        "positions": np.tile(np.arange(past, past + new), (3, 1)),
        "past_k": rows(1, 0.4, (3, past, 32)),
    }


@pytest.mark.parametrize("data", [step(4), step(0, 3)], ids=["decoding", "prompt"])
def test_a_cache_is_fp16_and_never_cast(convert, converter, data):
    run = convert(
        model_of(DECODER, **TABLES),
        data,
        state={"next_*": "past_*"},
        state_steps=12,
        converter=converter,
    )
    assert (types_of(run.model)["past_k"], types_of(run.model)["next_k"]) == (FP16, FP16)
    casts = [node for node in nodes_of(run.model.graph) if node.op_type == "Cast"]
    assert not {"past_k", "next_k"} & {
        name for node in casts for name in (*node.input, *node.output)
    }
    assert run.report.data.also == ["12 fed-back steps"]


def test_masks_grow_positions_advance_and_tokens_change():
    feed = step(4)
    fresh = feed | {"tokens": feed["tokens"] + 9}
    outputs = {"next_k": rows(shape=(3, 5, 32))}
    rollout = StateRollout(graph_of(DECODER, **TABLES).inputs, {"next_k": "past_k"}, iter([fresh]))
    after = rollout.next_feed(feed, outputs)
    assert after["past_k"] is outputs["next_k"] and after["mask"].shape == (3, 6)
    assert (after["positions"].tolist(), after["tokens"].tolist()) == (
        [[5]] * 3,
        [[11], [12], [13]],
    )


def test_drift_that_one_step_hides_keeps_the_state_in_fp32(convert):
    model = model_of(
        "(float[1,32] x, float[1,32] total) => (float[1,32] sum) { h = MatMul(x, W) [add] sum = Add(total, h) }"
    )
    data = {"x": rows(1, 0.2, (1, 32)), "total": np.full((1, 32), 1024, np.float32)}
    options = {"state": {"sum": "total"}, "max_error": 1e-3}
    assert types_of(convert(model, data, state_steps=1, **options).model)["sum"] == FP16
    run = convert(model, data, state_steps=64, **options)
    assert (types_of(run.model)["sum"], types_of(run.model)["total"]) == (FP32, FP32)
    assert run.report.low_precision_share == 1


def test_a_wrong_pair_is_refused(convert):
    with pytest.raises(InputError, match="Did you mean 'past_k'"):
        convert(model_of(DECODER, **TABLES), step(4), state={"next_k": "past"})
    with pytest.raises(InputError, match="when its state is fed back"):
        convert(model_of(DECODER, **TABLES), step(4), state={"next_k": "past_k"}, state_steps=99)


@pytest.mark.parametrize("name", ["hidden", "hidden.npz"])
def test_an_encoders_results_calibrate_its_decoder(convert, tmp_path, name):
    data = {"x": rows(), "ids": np.arange(6)}
    encoder = convert(model_of(LINEAR), data, save_outputs=tmp_path / name, save_as={"y": "memory"})
    decoder = model_of(
        "(float[N,32] memory, int64[N] ids) => (float[N,32] z) { e = Gather(W, ids) z = Add(memory, e) }"
    )
    report = convert(decoder, tmp_path / name).report
    assert report.data.samples == 6 and report.ranges["ids"].maximum == 5
    assert report.ranges["memory"].maximum == encoder.report.ranges["y"].maximum
    with pytest.raises(InputError, match="would overwrite"):
        convert(model_of(LINEAR), data, save_outputs=tmp_path / name)


def test_lengths_advance_with_the_state():
    inputs = [gs.Variable(name) for name in ("k", "last", "total", "seed")]
    feed = {"k": np.zeros((1, 5)), "last": np.array([5]), "total": np.array(6), "seed": np.array(9)}
    after = StateRollout(inputs, {"k2": "k"}, iter([feed])).next_feed(
        feed, {"k2": np.zeros((1, 6))}
    )
    assert [after[name].tolist() for name in ("last", "total", "seed")] == [[6], 7, 9]


def test_recorded_steps_read_back_as_they_were_fed(tmp_path):
    graph = graph_of(DECODER, **TABLES)
    data = [step(4), step(4) | {"tokens": step(4)["tokens"] + 9}]
    samples = samples_of(data, graph, tmp_path)
    steps = record_stream(graph, samples, {"next_k": "past_k"}, 3, 3, tmp_path)
    for index, feed in enumerate(steps.feeds()):
        assert np.array_equal(Session(graph).run(feed)["y"], steps.expected.get(index)["y"])
    assert [feed["tokens"][0].tolist() for feed in steps.feeds()] == [[2], [11], [2], [11]]


STREAM = "(float[1,32] x, float[1,{n}] {old}) => (float[1,32] y, float[1,{n}] {new}) {{ h = MatMul(x, W) {text} }}"
RATES = np.geomspace(1e-4, 1e-1, 32, dtype=np.float32)
UPDATES = {
    "a slow decay": (
        32,
        "u = Softplus(h) kept = Mul({old}, decay) gain = Mul(u, rate) {new} = Add(kept, gain) y = MatMul({new}, V)",
    ),
    "a slow gate": (
        32,
        "g = Sub(h, nine) z = Sigmoid(g) u = Softplus(h) d = Sub(u, {old}) e = Mul(z, d) {new} = Add({old}, e) y = MatMul({new}, V)",
    ),
    "a counter": (1, "{new} = Add({old}, one) s = Log({new}) u = Div(h, s) y = MatMul(u, V)"),
}


def streaming(kind, old="a", new="b"):
    size, text = UPDATES[kind]
    text = STREAM.format(n=size, old=old, new=new, text=text.format(old=old, new=new))
    constants = {"decay": 1 - RATES, "rate": RATES, "one": np.float32(1), "nine": np.float32(9)}
    feeds = [
        {"x": rows(n, shape=(1, 32)), old: np.full((1, size), 1 + n / 8, np.float32)}
        for n in range(8)
    ]
    return model_of(text, **constants), feeds


@pytest.mark.parametrize("kind", UPDATES)
def test_an_update_is_recognised_and_stays_in_fp32(convert, converter, kind):
    run = convert(*streaming(kind), converter=converter)
    assert run.report.passed and run.report.low_precision_share == 1
    assert run.report.data.also == ["32 fed-back steps of 'b=a'"]
    assert run.report.plan.nodes["Add_b"].reason == "updates state"


@pytest.mark.parametrize("kind", UPDATES)
def test_an_update_in_fp16_fails_though_its_first_steps_are_close(convert, check_pair, kind):
    model, feeds = streaming(kind)
    assert not convert(model, feeds, include=".").report.passed
    assert not check_pair(
        model, convert(model, feeds, include=".", max_error=10).model, feeds
    ).passed


def test_an_error_that_grows_past_the_last_step_fails(convert, monkeypatch):
    model, feeds = streaming("a slow decay")
    options = {"include": ".", "max_error": 1e-2}
    assert re.search(r"fed-back step \d{3}", convert(model, feeds, **options).report.verdict)
    monkeypatch.setattr("castguard.verify.reference.STREAM_WORK", 0)
    assert "still grows at step 32" in convert(model, feeds, **options).report.verdict


@pytest.mark.parametrize(
    ("old", "new", "is_recorded", "is_found"),
    [
        ("h0", "hn", False, True),
        ("cache_in", "cache_out", False, True),
        ("a", "b", True, True),
        ("a", "b", False, False),
    ],
)
def test_state_behind_a_layer_is_found_by_its_name_or_in_the_data(
    convert, old, new, is_recorded, is_found
):
    text = f"r = MatMul({old}, U) s = Add(h, r) {new} = Tanh(s) y = MatMul({new}, V)"
    model = model_of(STREAM.format(n=32, old=old, new=new, text=text), U=weights(3, 0.5))
    feeds = [{"x": rows(n, shape=(1, 32)), old: rows(n + 9, 0.3, (1, 32))} for n in range(4)]
    if is_recorded:
        feeds[1][old] = onnxruntime.InferenceSession(model.SerializeToString()).run(
            [new], feeds[0]
        )[0]
    report = convert(model, feeds).report
    assert report.passed and report.low_precision_share == 1 and bool(report.data.also) == is_found


def test_what_only_reads_the_state_is_not_taken_for_it(convert):
    text = "y = Sub(h, a) step = Mul(y, rate) b = Add(a, step)"
    model = model_of(STREAM.format(n=32, old="a", new="b", text=text), rate=RATES)
    report = convert(model, {"x": rows(1, shape=(1, 32)), "a": rows(2, shape=(1, 32))}).report
    assert report.data.also == ["32 fed-back steps of 'b=a'"]


def test_a_residual_model_has_no_state(convert):
    text = """(float[1,32] image_in, float[1,32] style) => (float[1,32] image_out, float[1,32] code) {
        code = MatMul(style, W) h = MatMul(image_in, V) r = Mul(h, code) image_out = Add(image_in, r) }"""
    run = convert(
        model_of(text), {"image_in": rows(1, shape=(1, 32)), "style": rows(2, shape=(1, 32))}
    )
    assert not run.report.data.also


def test_a_refinement_that_runs_away_is_no_state(convert):
    text = "p = MatMul(a, U) s = Add(h, p) r = Tanh(s) d = MatMul(r, V) b = Add(a, d) y = Relu(d)"
    model = model_of(STREAM.format(n=32, old="a", new="b", text=text), U=weights(3))
    report = convert(
        model, [{"x": rows(n, shape=(1, 32)), "a": rows(n + 9, shape=(1, 32))} for n in range(4)]
    ).report
    assert report.low_precision_share == 1 and not report.data.also


def test_an_integer_counter_is_fed_back_with_its_sum_wherever_they_stand(convert):
    text = """(float[1,32] sum, int64[1] n, float[1,32] x) => (float[1,32] new_sum, int64[1] m, float[1,32] y) {
        h = MatMul(x, W) p = Abs(h) new_sum = Add(sum, p) m = Add(n, one) c = Cast<to=1>(m) mean = Div(new_sum, c)
        d = Sub(p, mean) y = MatMul(d, V) }"""
    feeds = [
        {"sum": np.full((1, 32), n, np.float32), "n": np.array([n]), "x": rows(n, shape=(1, 32))}
        for n in range(8)
    ]
    model = model_of(text, one=np.array([1]))
    run = convert(model, feeds)
    assert run.report.data.also == ["32 fed-back steps of 'new_sum=sum', 'm=n'"]
    assert run.report.low_precision_share == 1 and run.kept["Add_new_sum"] == "updates state"
    without = convert(model, feeds, state_steps=0).report
    assert not without.data.also and not any("--state-steps" in w for w in without.warnings)


def test_a_settled_mean_may_gather_the_errors_of_many_steps(convert):
    model = model_of(
        STREAM.format(
            n=32, old="a", new="b", text="y = Sub(h, a) step = Mul(y, rate) b = Add(a, step)"
        ),
        rate=np.float32(1e-3),
    )
    inputs = [3 + rows(n, shape=(1, 32)) for n in range(32)]
    mean = np.mean(inputs, 0) @ weights(10)
    report = convert(model, [{"x": x, "a": mean} for x in inputs]).report
    assert report.data.also and report.low_precision_share == 1 and report.fit.first_miss is None


def test_a_diagnosis_follows_the_step_that_it_names(tmp_path):
    graph = graph_of(DECODER, **TABLES)
    samples = samples_of([step(4)], graph, tmp_path)
    steps = record_stream(graph, samples, {"next_k": "past_k"}, 3, 3, tmp_path)
    followed = FailingSample(steps, 2).feed
    assert (
        followed["past_k"].shape == [*steps.feeds()][2]["past_k"].shape != step(4)["past_k"].shape
    )
