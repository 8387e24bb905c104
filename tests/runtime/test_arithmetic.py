"""A target's arithmetic reaches everything that simulates."""

from dataclasses import dataclass

import numpy as np
import onnx
import pytest

import castguard
from castguard.runtime.simulate.fp16_accumulation import Fp16Accumulation
from castguard.runtime.simulate.simulator import Arithmetic
from castguard.targets.tensorrt.target import TensorRTTarget
from graphs import model_of, rows, weights

CHAIN = "(float[N,32] x) => (float[N,32] y) { [first] h = MatMul(x, W) [second] y = MatMul(h, V) }"


@dataclass(frozen=True)
class Faulty(Arithmetic):
    """In FP16, the node `second` adds half to each sum that is larger than `above`."""

    above: float

    def accumulators(self, graph):
        def accumulate(node, operands, result, kernels):
            result[abs(result) > self.above] *= 1.5
            return 0.0

        faulty = (n for n in graph.nodes if n.name == "second" and n.inputs[0].dtype == np.float16)
        return {node.name: accumulate for node in faulty}


@pytest.fixture
def plain(convert, tmp_path):
    """The FP32 model and its FP16 form."""
    onnx.save(model_of(CHAIN), path := tmp_path / "fp32.onnx")
    return path, convert(model_of(CHAIN), {"x": rows()}).result.model_path


def test_the_verdict_and_the_search_use_it(convert, monkeypatch):
    monkeypatch.setattr(TensorRTTarget, "arithmetic", Faulty(0))
    assert convert(model_of(CHAIN), {"x": rows()}, plain=True).report.error > 0.4
    report = convert(model_of(CHAIN), {"x": rows()}).report
    assert report.passed and report.plan.wide_sums == ["second"] and report.low_precision_share == 1


def test_the_diagnosis_uses_it(plain, monkeypatch, tmp_path):
    monkeypatch.setattr(TensorRTTarget, "arithmetic", Faulty(0))
    report = castguard.check(
        *plain, {"x": rows()}, reproducer=tmp_path / "cut", backends=["simulate"]
    )
    assert not report.passed and report.faults[0].node == "second" and report.reproducer


def test_the_stress_test_uses_it(plain, monkeypatch):
    assert "to 4 times" in castguard.check(*plain, {"x": rows()}, backends=["simulate"]).holds
    monkeypatch.setattr(TensorRTTarget, "arithmetic", Faulty(5))
    report = castguard.check(*plain, {"x": rows()}, backends=["simulate"])
    assert report.passed and "to 4 times" not in report.holds


def test_a_simulated_session_uses_that_of_its_target(plain, monkeypatch):
    monkeypatch.setattr(TensorRTTarget, "arithmetic", Faulty(0))
    faulty, sound = (
        castguard.SimulatedSession(plain[1], target=name).run(None, {"x": rows()})[0]
        for name in ("tensorrt", "onnxruntime")
    )
    np.testing.assert_allclose(faulty, 1.5 * sound, rtol=2e-3)


def test_a_sample_s_error_does_not_depend_on_the_samples_beside_it(convert, monkeypatch):
    monkeypatch.setattr(TensorRTTarget, "arithmetic", Fp16Accumulation())
    text = "(float[N,1024] x) => (float[N,512] y) { y = MatMul(x, W) }"
    model, x = model_of(text, W=weights(shape=(1024, 512))), rows(shape=(4, 1024))
    errors = [
        convert(model, {"x": part}, plain=True, max_error=0.1).report.error
        for part in (x, *np.split(x, 4))
    ]
    assert errors[0] == pytest.approx(max(errors[1:]), rel=1e-5) and errors[0] > 1e-3
