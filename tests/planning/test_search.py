import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from castguard.analysis import effort
from castguard.base.formats.plan import Decision, Plan
from castguard.planning.search.segments import Segments
from castguard.runtime.session import Session
from castguard.runtime.simulate.rounding_model import simulated
from castguard.runtime.simulate.simulator import Simulator
from castguard.transforms.fp32_graph import strip_precision
from castguard.transforms.lowering import draft
from graphs import (
    FP16,
    FP32,
    LINEAR,
    error,
    graph_of,
    model_of,
    node_types,
    rows,
    run_truly,
    weights,
)

LAYERS = 12


def deep_model(noisy_layer=None, shape="N,32"):
    """A residual network. The noisy layer adds and removes an offset, which costs it its last bits."""
    body, constants = [], {"offset": np.float32(700)}
    for i in range(LAYERS):
        constants[f"W{i}"] = weights(i, 0.5)
        body.append(f"[mm{i}] h{i} = MatMul(x{i}, W{i}) t{i} = Tanh(h{i})")
        if i == noisy_layer:
            body.append(
                f"[up] u = Add(t{i}, offset) [down] d = Sub(u, offset) x{i + 1} = Add(x{i}, d)"
            )
        else:
            body.append(f"x{i + 1} = Add(x{i}, t{i})")
    return model_of(
        f"(float[{shape}] x0) => (float[{shape}] x{LAYERS}) {{ {' '.join(body)} }}", **constants
    )


def test_only_the_culprit_is_raised_and_the_plan_is_repeatable(convert):
    model, unseen = deep_model(noisy_layer=7), {"x0": rows(2)}
    run = convert(model, rows())
    assert run.report.low_precision_share == 1
    assert {"up", "down"} <= run.kept.keys() and len(run.kept) <= 4
    assert "the error that is allowed" in run.report.plan.nodes["up"].evidence
    assert error(run_truly(model, unseen)[0], run_truly(run.model, unseen)[0]) < 1e-2
    assert convert(model, rows()).report.plan == run.report.plan


def test_without_search_the_same_model_misses(convert):
    run = convert(deep_model(noisy_layer=7), rows(), search_time=0)
    assert not run.result.passed and run.result.model_path is None


def test_a_tighter_budget_raises_a_part(convert):
    budget = convert(deep_model(), rows()).report.error / 3
    run = convert(deep_model(), rows(), max_error=budget)
    assert run.result.passed and run.report.error <= budget
    assert 0 < run.report.low_precision_share < 1
    assert "check with --validation" in run.report.warnings[0]


def test_a_budget_that_only_fp32_meets_says_so(convert):
    run = convert(deep_model(), rows(), max_error=1e-6)
    assert run.result.passed and run.report.low_precision_share == 0
    assert not run.report.gained and "FP16 misses the budget" in run.report.verdict


def test_running_out_of_time_is_reported(convert):
    run = convert(deep_model(noisy_layer=7), rows(), search_time=1e-6)
    assert any("--search-time" in warning for warning in run.report.warnings)


def test_the_search_reaches_into_a_loop(convert):
    model = model_of(
        '(float[6,32] x) => (float[6,32] y) { n = Constant<value=int64 {2}>() y = Loop(n, "", x) <body = l (int64 i, bool k, float[6,32] s)'
        " => (bool k2, float[6,32] s2) { k2 = Identity(k) [mm] h = MatMul(s, W) [up] u = Add(h, offset) s2 = Sub(u, offset) }> }",
        offset=np.float32(700),
    )
    types = node_types(convert(model, rows()).model)
    assert (types["mm"], types["up"]) == (FP16, FP32)


def test_one_fragile_sample_among_many_is_repaired(convert):
    model = model_of(
        "(float[N,32] x) => (float[N,32] y) { [up] u = Add(x, one) d = Sub(u, one) y = MatMul(d, W) }",
        one=np.float32(1),
    )
    x = rows(shape=(60, 32))
    x[41] *= 0.002
    run = convert(model, x, max_error=1e-2)
    assert "up" in run.kept and run.report.low_precision_share == 1 and run.result.passed


def test_validation_data_decides_the_verdict_but_not_the_plan(convert):
    model = model_of("(float[N,32] x) => (float[N,32] y) { s = Mul(x, x) y = MatMul(s, W) }")
    run = convert(model, rows(), validation=rows(2, 1000))
    assert run.kept == {} and not run.result.passed
    assert "validation sample" in run.report.verdict


def test_nothing_is_promoted_for_a_budget_that_fp32_misses_too(convert):
    run = convert(model_of(LINEAR), {"x": rows()}, max_error=1e-6, include=["first"])
    assert not run.report.passed and not run.kept
    assert any("no plan helps" in warning for warning in run.report.warnings)


def test_memory_bound_ops_are_promoted_before_any_heavy_op(convert):
    by_hand = convert(deep_model(), rows(), exclude=[".*"], include_op=["MatMul"]).report.error
    assert convert(deep_model(), rows()).report.error > 1.2 * by_hand
    run = convert(deep_model(), rows(), max_error=1.3 * by_hand)
    assert run.result.passed and run.report.low_precision_share == 1


def with_accumulators(run):
    return {name for name, each in run.report.plan.nodes.items() if each.accumulator}


def with_one_long_sum():
    return model_of(
        "(float[N,4096] x) => (float[N,32] y) { [long] h = MatMul(x, L) t = Tanh(h) a = MatMul(t, W) y = MatMul(a, V) }",
        L=rows(3, 1 / 64, (4096, 32)),
    )


def test_an_error_in_the_sums_is_mended_there_and_nowhere_else(convert):
    run = convert(with_one_long_sum(), rows(shape=(8, 4096)), max_error=2e-3)
    assert run.result.passed and run.report.low_precision_share == 1
    assert with_accumulators(run) == {"long"} and not run.kept


def test_an_einsum_gets_an_accumulator_too(convert):
    model = model_of(
        '(float[N,4096] x) => (float[N,32] y) { [long] y = Einsum<equation="nk,km->nm">(x, L) }',
        L=rows(3, 1 / 64, (4096, 32)),
    )
    run = convert(model, rows(shape=(8, 4096)), max_error=2e-3)
    assert run.result.passed and with_accumulators(run) == {"long"}
    assert run.report.low_precision_share == 1


def test_projections_of_one_tensor_get_their_accumulators_together(convert):
    model = model_of(
        "(float[N,4096] x) => (float[N,32] y) { [q] a = MatMul(x, Q) [k] b = MatMul(x, K) s = Add(a, b) y = MatMul(s, V) }",
        Q=rows(3, 1 / 64, (4096, 32)),
        K=rows(4, 1e-3, (4096, 32)),
    )
    run = convert(model, rows(shape=(8, 4096)), max_error=2e-3)
    assert with_accumulators(run) == {"q", "k"}
    assert "shares a kernel with q" in run.report.plan.nodes["k"].evidence


def test_a_small_convolution_goes_to_fp32_before_the_memory_bound_ops(convert):
    body = " ".join(f"h{i} = MatMul(x{i}, W) t{i} = Tanh(h{i}) x{i + 1} = Add(x{i}, t{i})" for i in range(4))  # fmt: skip
    model = model_of(
        f"(float[N,2048,1] x) => (float[N,512,32] y) {{ [stem] c = Conv(x, K) r = Transpose<perm=[0,2,1]>(c) x0 = Mul(r, P) {body} y = MatMul(x4, V) }}",
        K=rows(3, 1 / 45, (32, 2048, 1)),
        P=rows(4, 1, (512, 32)),
    )
    run = convert(model, rows(shape=(8, 2048, 1)), max_error=2.5e-3)
    needed = {name for name, why in run.kept.items() if why == "needed for the budget"}
    assert run.result.passed and needed == {"stem"}


@pytest.mark.parametrize(("samples", "is_bought"), [(9, False), (2, True)])
def test_margin_costs_traffic_only_if_held_out_samples_cannot_vouch(convert, samples, is_bought):
    """Every sample has the same error, and a residual stream in FP32 moves more bytes."""
    model, data = deep_model(shape="N,1024,32"), rows(shape=(samples, 1024, 32))
    plain = convert(model, data, accumulate="fp32")
    run = convert(model, data, max_error=plain.report.error / 0.8, accumulate="fp32")
    assert run.result.passed and (run.kept != plain.kept) == is_bought


def test_attention_is_promoted_last(convert):
    model = model_of(
        "(float[N,16,32] x) => (float[N,16,32] y) { t = Transpose<perm=[0,2,1]>(x) [scores] s = MatMul(x, t)"
        " p = Softmax(s) [mix] a = MatMul(p, x) h = MatMul(a, W) i = MatMul(h, V) j = MatMul(i, W) y = MatMul(j, V) }"
    )
    data = rows(scale=0.2, shape=(4, 16, 32))
    alone = convert(model, data, exclude=[".*"], include=["scores|mix"]).report.error
    run = convert(model, data, max_error=1.5 * alone)
    assert run.result.passed and run.report.low_precision_share < 1
    assert run.report.speed.engine.fused_attentions == 1


def test_a_slow_machine_gives_the_same_plan(convert, monkeypatch):
    plan = convert(deep_model(noisy_layer=7), rows()).report.plan
    # Two seconds for each look at the clock, which stays inside --search-time.
    ticks = itertools.count(step=2)
    monkeypatch.setattr(effort, "time", SimpleNamespace(monotonic=lambda: next(ticks)))
    assert convert(deep_model(noisy_layer=7), rows()).report.plan == plan


def test_light_ops_before_an_fp32_output_stay_fp32(convert):
    model = model_of(
        "(float[N,32] x) => (float[N,32] y) { [inner] t = Tanh(x) h = MatMul(t, W) [bias] a = Add(h, b) [last] y = Sigmoid(a) }",
        b=rows(shape=32),
    )
    assert convert(model, rows()).kept == {"last": "before an FP32 output"}
    assert convert(model, rows(), low_precision_io=True).kept == {}


def test_segments_give_the_whole_graphs_results_and_rerun_only_what_changed(monkeypatch):
    body = " ".join(
        f"[m{i}] h{i} = MatMul(x{i}, W) t{i} = Tanh(h{i}) x{i + 1} = Add(x{i}, t{i})"
        for i in range(40)
    )
    graph = graph_of(
        f"(float[N,32] x0) => (float[N,32] x40, float[N,32] t3, float[N,32] x0) {{ {body} }}"
    )
    fp32, feed = strip_precision(graph, ()), {"x0": rows()}
    pieces, runs, run = Segments(fp32, Simulator()), [], Session.run
    monkeypatch.setattr(Session, "run", lambda *given: runs.append(1) or run(*given))
    counts = []
    for low in (["m2", "m20"], ["m2", "m20", "m39"], ["m2", "m20"]):
        decision = Decision(op="MatMul", type="fp16", reason="allowed")
        plan = Plan(precision="fp16", nodes=dict.fromkeys(low, decision))
        expected = run(Session(simulated(draft(fp32, plan))), feed)
        got = pieces.runner(plan)(feed)
        assert all(np.array_equal(got[name], expected[name]) for name in ("x40", "t3", "x0"))
        counts.append(len(runs))
    assert counts == [4, 5, 5]


def test_a_segment_runs_though_its_inputs_have_lost_their_shapes():
    """Behind the cut, ONNX Runtime infers that the sizes of the Resize are empty."""
    chain = " ".join(f"x{i + 1} = Tanh(x{i})" for i in range(60))
    graph = graph_of(
        f"""(float[1,2,4,4] x0) => (float[1,2,8,8] y, float[1,2,4,4] x60) {{ {chain}
        s = Shape(x24) lead = Slice(s, zero, two, zero) wide = Cast<to=7>(rest)
        sizes = Concat<axis=0>(lead, wide) y = Resize(image, , , sizes) }}""",
        zero=np.array([0]),
        two=np.array([2]),
        rest=np.float32([8, 8]),
        image=rows(shape=(1, 2, 4, 4)),
    )
    feed, plan = {"x0": rows(shape=(1, 2, 4, 4))}, Plan(precision="fp16", nodes={})
    got = Segments(strip_precision(graph, ()), Simulator()).runner(plan)(feed)
    np.testing.assert_array_equal(got["y"], Session(graph).run(feed)["y"])
