"""Attentions with a padding mask, as PyTorch's two exporters write them."""

import numpy as np
import pytest

import castguard
from castguard.planning.search.stress import error_to_aim_at
from castguard.verify.stress import CLOSE, Outcome
from graphs import error, model_of, rows, run_ort

GUARD = "[test] n = IsNaN(p) [guard] w = Where(n, zero, p)"
BUILT = {"backends": ["tensorrt-rtx"], "probes": False}
rtx = pytest.mark.needs("tensorrt_rtx")


def attention(guard, lowest=-3.4e38):
    text = f"""(float[N,2,S,64] x, bool[N,1,1,S] keep) => (float[N,2,S,64] y) {{
        q = MatMul(x, Q) t = Transpose<perm=[0,1,3,2]>(x) s = MatMul(q, t) m = Where(keep, zero, low)
        [mask] a = Add(s, m) [softmax] p = Softmax(a) {guard or "w = Identity(p)"}
        o = MatMul(w, x) y = MatMul(o, V) }}"""
    matrices = {"Q": rows(2, 0.125, (64, 64)), "V": rows(3, 0.125, (64, 64))}
    return model_of(text, 20, zero=np.float32(0), low=np.float32(lowest), **matrices)


def feed(scale, lengths=(32, 20, 9)):
    keep = np.arange(32) < np.array(lengths)[:, None, None, None]
    return {"x": rows(1, scale, (len(lengths), 2, 32, 64)), "keep": keep}


def simulated_error(converted, model, data):
    got = castguard.SimulatedSession(converted).run(None, data)[0]
    return error(run_ort(model, data)[0], got)


@pytest.mark.parametrize("guard", ["", GUARD])
def test_an_empty_row_is_right_with_larger_scores_than_calibration_had(convert, guard):
    """The calibrated scores stay below 16, which the saturated mask swallows."""
    model, data = attention(guard), feed(0.6)
    run = convert(model, data)
    assert 8 < run.report.ranges["s"].maximum < 16 and run.report.low_precision_share == 1
    assert simulated_error(run.model, model, feed(0.8, [0])) < 0.01


def test_small_scores_leave_the_mask_s_add_in_low_precision(convert):
    assert {"mask", "softmax"}.isdisjoint(convert(attention(""), feed(0.3)).kept)


@rtx
@pytest.mark.parametrize("guard", ["", GUARD])
def test_that_repair_keeps_the_fusion_and_adds_no_kernel(convert, guard):
    runs = [convert(attention(guard), feed(scale), **BUILT) for scale in (0.3, 0.6)]
    before, after = (run.report.speed.engine for run in runs)
    assert "mask" in runs[1].kept and (after.source, after.fused_attentions) == ("compiled", 1)
    assert after.kernels <= before.kernels


@rtx
@pytest.mark.parametrize("excluded", ["softmax", "softmax|test|guard", "mask|softmax|test|guard"])
def test_an_fp32_softmax_with_a_guard_against_nan_builds_and_fuses(convert, converter, excluded):
    model = attention(GUARD, -np.inf)
    run = convert(model, feed(0.3), exclude=[excluded], converter=converter, **BUILT)
    assert run.result.passed and run.report.speed.engine.source == "compiled"
    assert run.report.speed.engine.fused_attentions == 1
    # The guard makes zeros of the empty row's NaN.
    assert simulated_error(run.model, model, feed(0.3, [0, 5])) < 0.01


def test_a_repair_that_makes_a_broken_output_close_counts():
    """An output whose task fails has an error of at least CLOSE, however small its real one is."""
    assert 0.038 < error_to_aim_at(Outcome(False, CLOSE), 0.038, is_cheap=True) < CLOSE
    assert 0.09 < error_to_aim_at(Outcome(False, 1.0), 0.09, is_cheap=True) < CLOSE
    assert error_to_aim_at(Outcome(False, 1.0), CLOSE, is_cheap=True) is None
    assert error_to_aim_at(Outcome(True, 0.05), 0.038, is_cheap=True) is None


def test_heavy_ops_buy_a_close_output_and_no_more():
    broken = Outcome(False, CLOSE)
    assert error_to_aim_at(broken, 0.0, is_cheap=False) == CLOSE / 2
    assert error_to_aim_at(broken, 0.0, is_cheap=True) < 0.01


def test_an_empty_row_beyond_the_calibrated_int8_ranges_fails(convert):
    """The values lie around 3, so a centred scale does not reach the empty row's zeros."""
    data = feed(0.1, [32, 20, 9, 30] * 4)
    data["x"] += 3
    report = convert(attention(GUARD, -np.inf), data, quantize="int8").report
    assert not report.passed and report.quantization.pairs
    assert report.verdict.startswith("On masks that are all 0")
    assert "masked" not in report.stages[-1].sections[-1].summary
