"""What holds for every graph. CASTGUARD_EXAMPLES=500 tries more than the quick default."""

import os
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import HealthCheck, Phase, assume, given, settings
from random_graphs import EXACT, SMOOTH, cases
from unseen_cases import run_simulated

import castguard
from castguard.analysis.bounds import Bounds
from castguard.graph.canonicalize import canonicalize
from castguard.graph.protobuf import import_model
from castguard.runtime.session import Session, Stepper
from castguard.runtime.simulate.rounding_model import simulated
from graphs import FP16, FP32, error, nodes_of, ops_of, run_ort, run_truly, types_of

seeded = settings(
    max_examples=int(os.environ.get("CASTGUARD_EXAMPLES", 25)),
    derandomize=True,
    database=None,
    phases=[Phase.generate, Phase.shrink],
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


def converted(model, feed, **options):
    """The report, and the model after each pass that changed it."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        onnx.save(model, folder / "input.onnx")
        options = {"converter": "builtin", "backends": ["simulate"], "probes": False} | options
        report = castguard.run(
            folder / "input.onnx", feed, folder, keep_passes=True, **options
        ).report
        assert not report.stages[-1].failure
        return report, {s.name: onnx.load(folder / s.snapshot) for s in report.stages if s.snapshot}


def finite_outputs(case):
    outputs = run_ort(case.model, case.feed())
    assume(all(np.isfinite(values).all() for values in outputs))
    return outputs


@seeded
@given(cases())
def test_each_pass_leaves_a_valid_graph_with_the_same_inputs_and_outputs(case):
    model = case.model
    for after in converted(model, case.feed())[1].values():
        onnx.checker.check_model(after, full_check=True)
        assert len(run_ort(after, case.feed())) == len(model.graph.output)
        assert (after.graph.input, after.graph.output) == (model.graph.input, model.graph.output)


@seeded
@given(cases())
def test_what_passes_is_within_its_budget_in_true_fp16(case):
    assume("Cast<to=10>" not in case.text)
    expected = finite_outputs(case)
    # At a step, such as a Cast to an integer, the last bit of FP32 can part the two runtimes.
    in_numpy = run_truly(case.model, case.feed())
    assume(all(not e.any() or error(e, n) < 1e-4 for e, n in zip(expected, in_numpy, strict=True)))
    report, models = converted(case.model, case.feed())
    assert report.passed, report.verdict
    got = run_truly([case.model, *models.values()][-1], case.feed())
    assert all(
        error(e, g) < 1e-2 if e.any() else not g.any() for e, g in zip(expected, got, strict=True)
    )


@pytest.mark.parametrize("plain", [False, True])
@seeded
@given(cases(SMOOTH, scales=(1, 1, 1, 30, 300, 1e-2)))
def test_the_result_passes_as_far_as_the_report_says(plain, case):
    finite_outputs(case)
    report, models = converted(case.model, case.feed(), plain=plain)
    said = [s.summary for stage in report.stages for s in stage.sections if s.title == "Holds"]
    assume(report.passed and "from 2^-10 to 4 times" in said[0])
    model, usual = [case.model, *models.values()][-1], run_ort(case.model, case.feed())
    for factor in (2**-9.5, 2**-7, 0.1, 2.5, 3.9):
        feed = {"x": case.feed()["x"] * np.float32(factor)}
        every = zip(run_ort(case.model, feed), run_simulated(model, feed), usual, strict=True)
        for expected, got, calibrated in every:
            size = max(
                np.linalg.norm(expected.astype(float)),
                np.linalg.norm(calibrated.astype(float)) / 64,
            )
            assert np.linalg.norm(got.astype(float) - expected) <= 0.1 * size, factor


@seeded
@given(cases())
def test_rescaling_and_untripped_guards_keep_the_fp32_result(case):
    assume("Cast<to=10>" not in case.text)
    expected = finite_outputs(case)
    passes = ["prepare", "scan-casts", "ranges", "guard-casts", "rescale"]
    for after in converted(case.model, case.feed(), passes=passes)[1].values():
        for first, second in zip(expected, run_ort(after, case.feed()), strict=True):
            # Powers of two are exact, but ONNX Runtime may fuse the two graphs differently.
            np.testing.assert_allclose(second, first, rtol=1e-5, atol=1e-6 * np.abs(first).max())


@seeded
@given(cases())
def test_proved_bounds_hold_for_any_input(case):
    assume("Cast<to=10>" not in case.text)
    graph = canonicalize(import_model(case.model))
    bounds, seen = Bounds(graph), []

    def observe(node, made, live):
        seen.extend((tensor, live[tensor]) for tensor in made)

    for factor in (1e-6, 1, 1e6):
        Stepper(graph, observe).run({"x": case.feed(7)["x"] * np.float32(factor)})
    assert seen
    for tensor, values in seen:
        low, high = bounds.of(tensor)
        # ONNX Runtime's approximations of Tanh and Sigmoid overshoot by a last bit or two.
        slack = 1e-6 * max(abs(low), abs(high))
        assert not ((values < low - slack) | (values > high + slack)).any(), tensor.name


@seeded
@given(cases(EXACT))
def test_the_simulator_agrees_with_onnx_reference_bit_for_bit(case):
    finite_outputs(case)
    model = [case.model, *converted(case.model, case.feed(), search_time=0)[1].values()][-1]
    unseen = case.feed(5)
    got = Session(simulated(canonicalize(import_model(model)))).run(unseen)
    for first, second in zip(run_truly(model, unseen), got.values(), strict=True):
        np.testing.assert_array_equal(second, first)


@pytest.mark.parametrize(
    "converter", ["builtin", pytest.param("auto", marks=pytest.mark.needs("modelopt"))]
)
@seeded
@given(cases())
def test_both_converters_honour_the_plan(converter, case):
    report, models = converted(
        case.model, case.feed(), converter=converter, search_time=0, target="onnxruntime"
    )
    model = [case.model, *models.values()][-1]
    types, nodes = types_of(model), {node.name: node for node in nodes_of(model.graph)}
    for name, decision in report.plan.nodes.items():
        if decision.op != "Identity" and name not in report.plan.wide_sums:
            floats = {types[t] for t in (*nodes[name].input, *nodes[name].output)} & {FP16, FP32}
            assert floats == {FP16 if decision.type == "fp16" else FP32}, name


@seeded
@given(cases())
def test_converting_twice_adds_nothing(case):
    finite_outputs(case)
    report, models = converted(case.model, case.feed())
    assume(report.passed)
    once = [case.model, *models.values()][-1]
    twice = [once, *converted(once, case.feed())[1].values()][-1]
    assert not Counter(ops_of(twice)) - Counter(ops_of(once))
