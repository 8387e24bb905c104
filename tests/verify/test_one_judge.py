"""`run`, `check` and the stress test judge alike, and judge the graph that ships."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest

import castguard
from castguard.planning.search.driver import SearchDriver
from graphs import LINEAR, error, model_of, rows, run_ort, run_truly, weights

ROW = "(float[N,32] x) => (float[N,32] y)"
SOFTMAX = f"{ROW} {{ h = MatMul(x, W) [exp] e = Exp(h) s = ReduceSum(e, last) y = Div(e, s) }}"
LABELS = (
    "(float[N,32] x) => (int64[N] y) { [layer] h = MatMul(x, W) y = ArgMax<axis=1, keepdims=0>(h) }"
)
# FP16 is about 0.02 off here: over its own budget, and within INT8's.
CANCELLING = "p = MatMul(x, W) q = MatMul(x, V) d = Sub(p, q)"
NEARLY_EQUAL = {"W": weights(1), "V": weights(1) + weights(2) / 60}


def stress_section(report):
    (section,) = (s for stage in report.stages for s in stage.sections if s.title == "Holds")
    return section


def checked(tmp_path, model, candidate, data, **options):
    onnx.save(model, path := tmp_path / "reference.onnx")
    return castguard.check(path, candidate, data, backends=["simulate"], **options)


def test_a_plain_model_that_gives_nan_on_larger_inputs_says_so(convert, tmp_path):
    model, data = model_of(SOFTMAX, last=np.array([-1])), {"x": rows(scale=2)}
    run = convert(model, data, plain=True)
    assert np.isnan(run_truly(run.model, {"x": data["x"] * 4})[0]).any()
    assert "to 4 times" not in stress_section(run.report).summary
    assert any("NaN or Inf" in w and "Exp 'exp'" in w for w in run.report.warnings)
    by_check = checked(tmp_path, model, run.result.model_path, data)
    assert by_check.holds == stress_section(run.report).summary
    assert "to 4 times" in stress_section(convert(model, data).report).summary


def test_an_edited_plan_is_stressed_as_it_ships(convert):
    model, data = model_of(SOFTMAX, last=np.array([-1])), {"x": rows(scale=2)}
    plan = convert(model, data, plain=True).result.folder / "plan.json"
    assert "to 4 times" not in stress_section(convert(model, data, plan=plan).report).summary


def test_integer_outputs_are_compared_on_the_stress_inputs(convert, tmp_path):
    model, data = model_of(LABELS, W=weights() * 100), {"x": rows(scale=150)}
    run = convert(model, data, plain=True, passes="prepare,plan,autocast")
    larger = {"x": data["x"] * 4}
    assert (run_ort(model, larger)[0] != run_truly(run.model, larger)[0]).any()
    report = checked(tmp_path, model, run.result.model_path, data)
    assert report.passed and "to 4 times" not in report.holds
    assert any("'y' is far from FP32" in w and "MatMul 'layer'" in w for w in report.warnings)


def test_an_overflow_that_leaves_one_label_right_is_not_claimed(convert, tmp_path):
    model = model_of(LABELS.replace("N", "1"), W=weights() * 11000)
    data = {"x": rows(shape=(64, 32))}
    run = convert(model, data, plain=True, passes="prepare,plan,autocast")
    summary = stress_section(run.report).summary
    assert "to 4 times" not in summary and "MatMul 'layer' overflows first" in summary


def test_the_stress_inputs_are_compared_with_the_reference_after_a_user_s_pass(convert):
    class ClipAtSix(castguard.Pass):
        name = "clip-at-six"

        def run(self, graph, context):
            (relu,) = (node for node in graph.nodes if node.op == "Relu")
            relu.op = "Clip"
            relu.inputs += [gs.Constant(f"end{end}", np.array(end, np.float16)) for end in (0, 6)]

    model = model_of(f"{ROW} {{ h = MatMul(x, W) r = Relu(h) y = MatMul(r, V) }}")
    run = convert(model, {"x": rows() * 1.5}, passes=["prepare", "plan", "autocast", ClipAtSix()])
    assert run.result.passed and "2^-10 to 1 times" in stress_section(run.report).summary


def test_an_output_that_shrinks_with_the_square_of_its_input_is_lowered(convert):
    model = model_of("(float[3,4,5] x, float[3,4,5] z) => (float[3,4,5] y) { y = Mul(x, z) }")
    assert not convert(model, {"x": rows(shape=(3, 4, 5)), "z": rows(2, shape=(3, 4, 5))}).kept


def test_an_ignored_output_is_ignored_on_the_stress_inputs(convert):
    text = "(float[N,32] x) => (float[N,32] h, float[N,32] e) { h = MatMul(x, W) e = Exp(h) }"
    run = convert(model_of(text), {"x": rows(scale=2)}, plain=True, ignore_output=["e"])
    assert dict(stress_section(run.report).rows)["inputs 4 times as large"].startswith(
        "the outputs are"
    )
    assert not [warning for warning in run.report.warnings if warning.startswith("On ")]


@pytest.mark.parametrize(
    ("ending", "options"),
    [
        ("b = DequantizeLinear(B, one) y = Add(d, b)", {}),
        ("w = DequantizeLinear(Q, one) y = MatMul(d, w)", {}),
        ("y = Identity(d)", {"io_type": {"y": "bf16"}}),
    ],
    ids=["a quantized bias", "a layer that the reference has quantized too", "a BF16 output"],
)
def test_check_has_the_budget_of_run(convert, tmp_path, ending, options):
    constants = {"B": np.zeros(32, np.int8), "Q": np.eye(32, dtype=np.int8), "one": np.float32(1)}
    model = model_of(f"{ROW} {{ {CANCELLING} {ending} }}", **NEARLY_EQUAL, **constants)
    run = convert(model, {"x": rows()}, plain=True, **options)
    report = checked(tmp_path, model, run.result.folder / "rejected.onnx", {"x": rows()})
    assert 1e-2 < report.error == run.report.error < 5e-2 and not report.passed


@pytest.mark.needs("modelopt")
def test_quantized_layers_that_the_reference_lacks_widen_the_budget(convert, tmp_path):
    model = model_of("(float[N,4,32] x) => (float[N,4,32] y) { y = MatMul(x, W) }")
    run = convert(model, data := rows(shape=(6, 4, 32)), quantize="fp8")
    report = checked(tmp_path, model, run.result.model_path, data)
    assert report.passed and report.error == run.report.error > 1e-2 and report.precision == "fp8"
    saved = {"y": run_ort(model, {"x": data})[0]}
    alone = castguard.check(
        None, run.result.model_path, data, reference_outputs=saved, backends=["simulate"]
    )
    assert alone.passed and not alone.holds


@pytest.mark.needs("modelopt")
def test_asking_for_int8_does_not_loosen_a_model_that_gets_none(convert):
    model, data = model_of(f"{ROW} {{ {CANCELLING} y = Neg(d) }}", **NEARLY_EQUAL), {"x": rows()}
    run = convert(model, data, quantize="int8")
    assert run.report.quantization.pairs == 0
    assert error(run_ort(model, data)[0], run_truly(run.model, data)[0]) < 1e-2
    assert not convert(model, data, quantize="int8", plain=True).result.passed


def test_no_sample_that_chose_an_accumulator_counts_as_held_out(convert, monkeypatch):
    deciding, trial = set(), SearchDriver.trial

    def spy(self, plan, backend, samples=None):
        deciding.update(samples or ())
        return trial(self, plan, backend, samples)

    monkeypatch.setattr(SearchDriver, "trial", spy)
    text = (
        "(float[N,6000] x) => (float[N,4] y) { [long] h = MatMul(x, W) [short] y = MatMul(h, V) }"
    )
    model = model_of(text, W=np.ones((6000, 4), np.float32), V=weights(shape=(4, 4)))
    report = convert(model, {"x": abs(rows(shape=(12, 6000))) / 4}, accumulate="fp16").report
    assert report.passed and report.plan.wide_sums == ["long"]
    assert deciding and report.fit.unseen == 4 <= 12 - len(deciding)


@pytest.mark.parametrize("option", ["data_max", "init_max", "search_time"])
def test_plain_says_which_options_it_ignores(convert, option):
    warnings = convert(model_of(LINEAR), {"x": rows()}, plain=True, **{option: 5}).report.warnings
    assert f"--{option.replace('_', '-')} has no effect with --plain." in warnings
