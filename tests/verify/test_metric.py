"""--metric cannot pass by accident."""

import numpy as np
import pytest

from castguard import InputError
from graphs import model_of, rows, weights

CENTRED = weights() - weights().mean(0)
# In FP16 the offset rounds the input away, before the weights cancel it.
MODEL = model_of(
    "(float[N,32] x) => (float[N,32] y) { a = Add(x, big) y = MatMul(a, W) }",
    W=CENTRED,
    big=np.float32(1000),
)
X = rows(shape=(16, 32))
TRUTH = X @ CENTRED + rows(7, 0.05, (16, 32))


def loss(session):
    return float(np.square(session.run(None, {"x": X})[0] - TRUTH).mean())


@pytest.mark.parametrize("sign", [1, -1])
def test_a_loss_fails_a_ruined_model_with_either_sign(convert, sign):
    report = convert(MODEL, X, metric=lambda session: sign * loss(session), include=".").report
    assert not report.passed and ("may move by" in report.verdict) == (sign == 1)


def test_a_miss_rate_that_noise_lowers_fails_a_detector_that_finds_nothing(check_pair):
    text = "(float[N,32] x) => (float[N,32] y) { l = MatMul(x, W) s = Add(l, B) y = Sigmoid(s) }"
    is_event = X @ weights() > 1

    def misses(session):
        return (session.run(None, {"x": X})[0][is_event] < 0.5).mean()

    pair = [model_of(text, W=weights(), B=np.float32(bias)) for bias in (-2, -30)]
    assert not check_pair(*pair, X, metric=misses).passed


def test_a_metric_that_noise_lowers_may_rise(convert):
    def roughness(session):
        (y,) = session.run(None, {"x": X})
        error = np.abs(y - X @ CENTRED).mean()
        return 1 + error if error < 0.5 else 0.0

    assert convert(MODEL, X, metric=roughness, include=".").report.passed


@pytest.mark.parametrize(
    ("metric", "cause"),
    [
        (lambda session: 0.9, "never runs the session"),
        (lambda session: 0.9 + 0 * loss(session), "cannot show damage"),
        (lambda session: float(loss(session) > 0.5), "gives 0 in FP32"),
    ],
)
def test_a_metric_that_cannot_fall_is_refused(convert, metric, cause):
    with pytest.raises(InputError, match=cause):
        convert(MODEL, X, metric=metric)


def test_the_summary_claims_only_the_data_that_the_metric_read(cli, workspace):
    (workspace / "app.py").write_text(
        "import numpy as np\n"
        "def size(session): return session.run(None, {'x': np.eye(32, dtype='f')})[0].std()"
    )
    status, summary, _ = cli("--metric", "app.py:size", "--verbose")
    summary = " ".join(summary.split())
    assert status == 0 and "on 1 feed of its own" in summary and "on 6 samples" not in summary
    assert "as --metric reads its own data" in summary
