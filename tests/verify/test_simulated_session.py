"""SimulatedSession beside a real session: the same refusals, defaults, metadata and noise."""

import numpy as np
import onnxruntime
import pytest

from castguard import InputError, SimulatedSession
from graphs import model_of, rows, weights

HALF = "(float16[N,32] x, int64[1] unused) => (float16[N,32] y) { y = MatMul(x, H) }"
X, UNUSED = rows().astype(np.float16), np.zeros(1, np.int64)
GOOD = {"x": X, "unused": UNUSED}


def sessions(model):
    content = model.SerializeToString()
    real = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return real, SimulatedSession(content)


@pytest.fixture(scope="module")
def pair():
    model = model_of(HALF, H=weights(0).astype(np.float16))
    model.metadata_props.add(key="labels", value="a b")
    return sessions(model)


@pytest.mark.parametrize(
    ("outputs", "feed"),
    [
        (None, GOOD | {"x": X.astype(np.float32)}),
        (None, GOOD | {"unused": UNUSED.astype(np.int32)}),
        (None, GOOD | {"x": X[0]}),
        (None, GOOD | {"x": X[:, :8]}),
        (None, GOOD | {"mask": X}),
        (None, {"x": X}),
        (["z"], GOOD),
    ],
)
def test_a_bad_call_raises_the_same_error(pair, outputs, feed):
    with pytest.raises(Exception, match=r"(?i)invalid|unexpected|missing") as real:
        pair[0].run(outputs, feed)
    with pytest.raises(real.type):
        pair[1].run(outputs, feed)


def test_what_a_real_session_takes_is_taken(pair):
    feed = {"x": onnxruntime.OrtValue.ortvalue_from_numpy(X), "unused": [0]}
    (real,), (simulated,) = (session.run(["y"], feed) for session in pair)
    assert simulated.dtype == np.float16 and np.allclose(real, simulated, atol=0.02)
    assert pair[1].get_modelmeta().custom_metadata_map == {"labels": "a b"}
    real, simulated = ([(i.name, i.type, i.shape) for i in each.get_inputs()] for each in pair)
    assert real == simulated


def test_a_model_whose_types_disagree_is_refused():
    with pytest.raises(InputError, match="would refuse the model"):
        SimulatedSession(model_of("(float16[N,32] x) => (float16[N,32] y) { y = MatMul(x, W) }"))


def test_a_feed_overrides_a_default():
    model = model_of(
        "(float[2] x, float[1] k) => (float[2] y) { y = Mul(x, k) }", k=np.float32([2])
    )
    x = np.float32([1, 2])
    for session in sessions(model):
        assert session.run(None, {"x": x, "k": np.float32([5])})[0].tolist() == [5, 10]
        assert session.run(None, {"x": x})[0].tolist() == [2, 4]


@pytest.mark.parametrize("target", ["tensorrt", "onnxruntime"])
@pytest.mark.parametrize("seed", ["", "<seed=3.0>"])
def test_each_call_and_each_node_draws_its_own_noise(target, seed):
    text = f"""(float16[N,32] x) => (float16[N,32] a, float16[N,32] b) {{
        h = MatMul(x, H)  a = RandomUniformLike{seed}(h)  b = RandomUniformLike(h) }}"""
    session = SimulatedSession(model_of(text, H=weights(0).astype(np.float16)), target=target)
    drawn = [values.tobytes() for _ in range(3) for values in session.run(None, {"x": X})]
    assert len(set(drawn)) == 6
