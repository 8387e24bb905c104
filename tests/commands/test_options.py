"""Each option is honoured, refused, or said to have no effect."""

import inspect

import numpy as np
import pytest

import castguard
from castguard import BuildRequest, InputError
from graphs import LINEAR, model_of, rows

MODEL, X = model_of(LINEAR), {"x": rows()}


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        (
            {"passes": "plan,autocast", "opset": 20},
            "--opset has no effect without the pass 'prepare'.",
        ),
        (
            {"passes": "prepare", "exclude_op": ["Relu"]},
            "--exclude-op has no effect without the pass 'plan'.",
        ),
        ({"seed": 5}, "--seed has no effect with --calib."),
        ({"passes": "prepare", "headroom": 2}, "--headroom has no effect without the pass 'plan'."),
        (
            {"passes": "plan", "overflow": "flag"},
            "--overflow has no effect without the pass 'autocast'.",
        ),
        ({"plain": True, "data_max": 9}, "--data-max has no effect with --plain."),
        ({"plain": True, "search_time": 9}, "--search-time has no effect with --plain."),
        ({"no_quantize": "first"}, "--no-quantize has no effect without --quantize."),
        ({"metric_drop": 0.1}, "--metric-drop has no effect without --metric."),
        ({"state_steps": 5}, "--state-steps has no effect without --state."),
        (
            {"target": "onnxruntime", "tf32": True},
            "--tf32 has no effect without TensorRT or ort-cuda.",
        ),
    ],
)
def test_an_option_that_nothing_reads_gets_a_warning(convert, options, warning):
    assert warning in convert(MODEL, X, **options).report.warnings


@pytest.mark.parametrize(
    "options",
    [
        {"headroom": "4"},
        {"max_error": "0.1"},
        {"backend_timeout": None},
        {"batch_size": 1.5},
        {"tf32": "false"},
        {"state": ["y=x"]},
        {"criteria": [abs]},
        {"min_share": "110%"},
        {"metric": "checks.py"},
        {"metric_drop": "-1%"},
        {"workspace_size": "2T"},
    ],
)
def test_a_keyword_of_the_wrong_type_is_bad_input(convert, options):
    with pytest.raises(InputError, match=r"cannot be|is not a criterion"):
        convert(MODEL, X, **options)


def test_none_means_empty_and_any_iterable_is_a_list(convert):
    run = convert(MODEL, X, include=None, state=None, shape=None, exclude=iter(["second"]))
    assert run.kept["second"] == "excluded"


def test_a_request_takes_an_array_as_one_models_data():
    assert len(BuildRequest("model.onnx", "bundle", calib=np.ones((4, 32))).calib) == 1


def test_random_inputs_take_the_least_shape_if_no_other_is_given(convert):
    warnings = convert(MODEL, None, random_inputs=True, min_shapes={"x": (8, 32)}).report.warnings
    assert not any("outside the profile" in warning for warning in warnings)


def test_the_type_of_an_input_that_is_also_an_output_cannot_change(convert):
    model = model_of("(float[N,32] x) => (float[N,32] y, float[N,32] x) { y = MatMul(x, W) }")
    with pytest.raises(InputError, match="both an input and an output"):
        convert(model, X, io_type={"x": "fp16"})


@pytest.mark.parametrize(
    ("quantize", "warns"),
    [(None, True), pytest.param("int8", False, marks=pytest.mark.needs("modelopt"))],
)
def test_beside_a_plan_only_the_quantizer_searches(convert, quantize, warns):
    plan = convert(MODEL, X).result.folder / "plan.json"
    warnings = convert(MODEL, X, plan=plan, quantize=quantize, search_time=9).report.warnings
    assert ("--search-time has no effect with --plan." in warnings) == warns


def test_passes_and_progress_may_be_given_by_position():
    result = castguard.run(MODEL, X, None, ["prepare"], backends=["simulate"])
    assert result.report.stages[0].name == "prepare" and result.report.plan is None
    steps = []
    assert castguard.scan(MODEL, X, None, steps.append).passed and steps
    assert castguard.check(MODEL, MODEL, X, None, None, None, steps.append).passed
    assert "checking in simulation" in steps


@pytest.mark.parametrize("function", [castguard.run, castguard.check, castguard.scan])
def test_a_signature_lists_the_options_with_their_types(function):
    parameter = inspect.signature(function).parameters["batch_size"]
    assert (parameter.kind, parameter.annotation) == (parameter.KEYWORD_ONLY, int | None)


def fit(session):
    return float(np.square(session.run(None, {"x": rows()})[0]).mean())


@pytest.mark.parametrize("budget", [{}, {"max_error": 0.1}, {"task": "tensor"}])
def test_held_out_samples_give_a_bound_only_under_a_limit(convert, budget):
    report = convert(MODEL, X, metric=fit, **budget).report
    assert report.passed and (report.unseen is not None) == bool(budget)
