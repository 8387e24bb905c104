"""Upgrades that ONNX's version converter gets wrong, against NumPy written to the old definition."""

import numpy as np
import pytest

from castguard import InputError, Pass
from castguard.analysis.ranges import Ranges, measure
from graphs import BF16, error, model_of, rows, run_ort, types_of

X = rows(shape=(4, 4, 4))
B = np.float32([0.5, 1, 2, 3])
CUBE = "(float[4,4,4] x) => (float[4,4,4] y) {{ {} }}"


@pytest.mark.parametrize(
    ("opset", "body", "expected"),
    [
        (6, "y = Add<broadcast=1, axis=1>(x, B)", X + B[:, None]),
        (6, "y = Mul<broadcast=1, axis=0>(x, B)", X * B[:, None, None]),
        (6, "y = Sub<broadcast=1, axis=2>(x, B)", X - B),
        (6, "y = Div<broadcast=1>(x, B)", X / B),
        (6, "a = Abs(x) y = Pow<broadcast=1, axis=1>(a, B)", abs(X) ** B[:, None]),
        (6, "y = PRelu(x, B)", np.where(X > 0, X, X * B[:, None])),
        (
            6,
            "a = Add(x, x) y = Hardmax(a)",
            np.eye(16)[X.reshape(4, 16).argmax(1)].reshape(X.shape),
        ),
        (11, "y = Hardmax<axis=0>(x)", np.eye(64)[X.argmax()].reshape(X.shape)),
        (11, "y = Hardmax<axis=-1>(x)", np.eye(4)[X.argmax(-1)]),
    ],
)
def test_old_broadcasts_and_flattening(convert, opset, body, expected):
    result = convert(model_of(CUBE.format(body), opset, B=B), {"x": X}).model
    assert error(expected, run_ort(result, {"x": X})[0]) < 5e-3


def test_a_bias_for_each_channel_of_an_image(convert):
    text = "(float[1,4,3,5] x) => (float[1,4,3,5] y) { y = Add<broadcast=1, axis=1>(x, B) }"
    feed = {"x": rows(shape=(1, 4, 3, 5))}
    result = convert(model_of(text, 6, B=B), feed).model
    assert error(feed["x"] + B[:, None, None], run_ort(result, feed)[0]) < 5e-3


def test_a_resize_that_shrinks_one_axis_and_grows_another(convert):
    text = '(float[1,1,6,6] x) => (float[1,1,4,9] y) { y = Resize<mode="nearest">(x, k) }'
    model, feed = (
        model_of(text, 10, k=np.float32([1, 1, 0.7, 1.5])),
        {"x": rows(shape=(1, 1, 6, 6))},
    )
    assert error(run_ort(model, feed)[0], run_ort(convert(model, feed).model, feed)[0]) < 1e-3


def test_a_scale_for_each_group_becomes_one_for_each_channel(convert):
    model = model_of(CUBE.format("y = GroupNormalization<num_groups=2>(x, g, g)"), 18, g=B[2:])
    result = convert(model, {"x": X}, opset=21).model
    assert error(run_ort(model, {"x": X})[0], run_ort(result, {"x": X})[0]) < 5e-3


@pytest.mark.parametrize(("opset", "kept"), [(11, 13), (17, 17)])
def test_bf16_stays_at_an_opset_for_which_the_runtime_has_kernels(convert, opset, kept):
    text = "(float[4,4,4] x) => (float[4,4,1] y) { h = MatMul(x, W) y = GlobalLpPool(h) }"
    model = model_of(text, opset, W=X[0])
    run = convert(model, {"x": X}, precision="bf16")
    assert run.model.opset_import[0].version == kept and types_of(run.model)["h"] == BF16
    assert any("Ops without BF16 stay FP32" in warning for warning in run.report.warnings)
    with pytest.raises(InputError, match=r"from opset .* to 22.*GlobalLpPool"):
        convert(model, {"x": X}, opset=22)


def test_an_input_that_a_later_opset_made_optional_may_be_missing(convert):
    model = model_of("(float[4,4] x) => (float[4,4] y) { y = Gemm(x, W) }", 9, W=X[0])
    result = convert(model, {"x": X[1]}).model
    assert error(X[1] @ X[0], run_ort(result, {"x": X[1]})[0]) < 5e-3


def test_a_softmax_that_the_upgrade_wraps_gets_true_ranges_without_another_run(convert):
    seen = {}

    class Look(Pass):
        name = "look"

        def run(self, graph, context):
            seen["derived"] = context.get(Ranges)
            seen["measured"] = measure(graph, [context.reference.samples])

    model = model_of(CUBE.format("a = Mul(x, B) s = Softmax<axis=1>(a) y = Mul(s, B)"), 11, B=B)
    convert(model, {"x": X}, passes=["prepare", Look()])
    derived, measured = (
        {name: (each.minimum, each.maximum, each.count) for name, each in ranges.tensors.items()}
        for ranges in seen.values()
    )
    assert len(derived.keys() - {"x", "a", "s", "y"}) == 2 and derived.items() <= measured.items()


def test_a_wrapped_softmax_is_no_branch_that_stress_inputs_reach(convert):
    reached = []

    class Look(Pass):
        name = "look"

        def run(self, graph, context):
            reached.extend(context.stressed_ranges(graph).stress_test.reached)

    body = """p = Softmax<axis=1>(x) s = Mul(p, p) top = ReduceMax<keepdims=0>(s) is_past = Greater(top, two)
    y = If(is_past) <then_branch = t () => (float[4,4,4] u) { u = Neg(s) },
                     else_branch = e () => (float[4,4,4] v) { v = Abs(s) }>"""
    model = model_of(CUBE.format(body), 11, two=np.float32(2))
    report = convert(model, {"x": X}, passes=["prepare", Look()]).report
    assert not report.stages[-1].failure and reached == []


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax"])
def test_an_old_softmax_that_a_branch_reads_is_upgraded(convert, op):
    body = f"""s = {op}<axis=1>(x) top = ReduceMax<keepdims=0>(s) is_past = Greater(top, two)
    y = If(is_past) <then_branch = t () => (float[4,4,4] u) {{ u = Neg(s) }},
                     else_branch = e () => (float[4,4,4] v) {{ v = Abs(s) }}>"""
    model = model_of(CUBE.format(body), 11, two=np.float32(2))
    (expected,), (got,) = (run_ort(m, {"x": X}) for m in (model, convert(model, {"x": X}).model))
    assert error(expected, got) < 5e-3
