"""Which node `check` names where the candidate was edited, or its budgets differ by output."""

import numpy as np
import onnx
import pytest
from candidates import lowered, renumbered

import castguard
from castguard.commands.cli.main import main
from graphs import LINEAR, model_of, rows, run_ort, weights
from hard_cases import ROW

SIGMOID = f"{ROW} {{ y = Sigmoid(x) }}"


@pytest.fixture
def judged(workspace):
    def run(reference, candidate, x=None, **options):
        onnx.save(reference, "model.onnx")
        onnx.save(candidate, "edited.onnx")
        data = {"x": rows() if x is None else x}
        return castguard.check("model.onnx", "edited.onnx", data, backends=["simulate"], **options)

    return run


def causes(report):
    return [(f.node or f.tensor, f.kind) for f in report.faults if f.role == "cause"]


@pytest.mark.parametrize("scale, kind", [(200, "overflow"), (1e-4, "underflow")])
@pytest.mark.parametrize("output", ["a", "b"])
def test_a_tight_budget_does_not_put_rounding_first(judged, scale, kind, output):
    ends = "(float[N,32] x) => (float[N,32] a, float[N,32] b)"
    reference = f"{ends} {{ a = Relu(x) h = MatMul(x, W) [square] s = Mul(h, h) b = Sqrt(s) }}"
    candidate = (
        f"{ends} {{ a = Relu(x) l = Cast<to=10>(x) h = MatMul(l, W) [square] s = Mul(h, h) "
        "t = Sqrt(s) b = Cast<to=1>(t) }"
    )
    report = judged(
        model_of(reference),
        model_of(candidate, W=weights(10).astype(np.float16)),
        rows(scale=scale),
        criteria=[castguard.MaxError(1e-6, output=output)],
    )
    assert causes(report)[0] == ("square", kind)
    assert output == "b" or len(causes(report)) == 1


@pytest.mark.parametrize(
    "old, new",
    [
        ("[act] a = Relu(h)", "[extra] b = Tanh(h) a = Relu(b)"),
        ("[act] a = Relu(h)", "[extra] i = Cast<to=6>(h) b = Cast<to=1>(i) a = Relu(b)"),
        ("y = MatMul(a, V)", "t = MatMul(a, V) [extra] y = Tanh(t)"),
    ],
)
def test_an_added_node_is_named_and_not_the_one_after_it(judged, old, new):
    candidate = lowered(model_of(LINEAR.replace(old, new)))
    report = judged(model_of(LINEAR), candidate, reproducer="cut")
    assert causes(report) == [("extra", "divergence")] and "extra" in report.reproducer.nodes
    # Without names the nodes after it may lose their counterparts too, and only the stretch is known.
    fault = judged(model_of(LINEAR), renumbered(candidate)).culprit
    assert fault.op == report.culprit.op or f"from {report.culprit.op} 'n2' on" in fault.advice


def test_a_missing_last_node_is_not_laid_to_the_cast_s_rounding(judged):
    reference = model_of(LINEAR.replace("y = MatMul(a, V)", "t = MatMul(a, V) [last] y = Tanh(t)"))
    fault = judged(reference, lowered(model_of(LINEAR))).culprit
    assert fault.reference_node == "last" and "missing node" in fault.advice


@pytest.mark.parametrize("shape", ["N,1,32", "N,16"])
def test_an_input_of_another_shape_is_the_cause(judged, shape):
    report = judged(model_of(SIGMOID), lowered(model_of(SIGMOID.replace("N,32", shape))))
    assert causes(report) == [("x", "crash")] and shape.replace(",", ", ") in report.culprit.detail
    assert not any("--batch-size" in warning for warning in report.warnings)


def test_integers_in_place_of_floats_are_the_cause(judged):
    taking = model_of("(int32[N,32] x) => (float[N,32] y) { f = Cast<to=1>(x) y = Sigmoid(f) }")
    assert causes(judged(model_of(SIGMOID), taking)) == [("x", "lost-resolution")]
    assert judged(model_of(SIGMOID), taking, np.rint(rows())).passed
    giving = "(float[N,32] x) => (uint8[N,32] y) { s = Sigmoid(x) [q] y = QuantizeLinear(s, S) }"
    report = judged(model_of(SIGMOID), model_of(giving, S=np.float32(1 / 255)))
    assert causes(report) == [("q", "divergence")] and not report.warnings


def test_a_renamed_random_node_draws_the_reference_s_numbers(judged):
    model = model_of(f"{ROW} {{ [noise] r = RandomUniformLike(x) y = Add(x, r) }}")
    assert judged(model, renumbered(lowered(model))).passed


def test_a_renamed_output_beside_an_extra_one(judged):
    text = LINEAR.replace("] y)", "] out, float[N,32] h)").replace("y =", "out =")
    report = judged(model_of(LINEAR), lowered(model_of(text)))
    assert report.passed and "'out' is 'y'" in report.warnings[0]


def test_what_may_be_a_slip_gets_a_warning(judged):
    model = model_of(LINEAR)
    assert "Is it the converted model?" in judged(model, model).warnings[0]
    saved = {"logits": run_ort(model, {"x": rows()})[0]}
    report = judged(model, lowered(model), reference_outputs=saved)
    assert report.warnings == ["The saved array 'logits' is taken for the output 'y'."]
    mixed = lowered(model)
    mixed.graph.initializer[1].CopyFrom(model.graph.initializer[1])
    assert "no reproducer" in judged(model, mixed, reproducer="cut").warnings[-1]


def test_a_flag_may_stand_between_the_models(workspace):
    onnx.save(lowered(onnx.load("model.onnx")), "fp16.onnx")
    arguments = ["model.onnx", "--calib", "calib.npz", "fp16.onnx", "--backend", "simulate"]
    assert main(["check", *arguments]) == 0
