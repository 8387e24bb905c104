"""The user's lists, the rules, and both converters."""

import json
import re

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from castguard import InputError
from castguard.base.errors import ConversionError
from castguard.runtime.worker import SharedWorker
from castguard.transforms import lowering, modelopt
from graphs import (
    BF16,
    FP16,
    FP32,
    LINEAR,
    error,
    model_of,
    node_types,
    ops_of,
    rows,
    run_truly,
    types_of,
    weights,
)

X = {"x": rows()}
ROW = "(float[N,32] x) => (float[N,32] y)"
ADDS = f"{ROW} {{ [Add_1] a = Add(x, x) [mm] b = MatMul(a, W) [Add_10] c = Add(b, b) [out] y = MatMul(c, V) }}"
AXES = np.array([1])


@pytest.mark.parametrize(("precision", "code"), [("fp16", FP16), ("bf16", BF16)])
def test_everything_goes_low_between_two_casts(convert, converter, precision, code):
    run = convert(model_of(LINEAR), X, converter=converter, precision=precision)
    assert ops_of(run.model) == ["Cast", "MatMul", "Relu", "MatMul", "Cast"]
    assert {tensor.data_type for tensor in run.model.graph.initializer} == {code}
    assert run.report.conversion.converter == converter


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"exclude": "Add_1"}, {"Add_1"}),
        ({"exclude": "^Add"}, {"Add_1", "Add_10"}),
        ({"exclude_op": "Add", "include": "Add_10"}, {"Add_1"}),
        ({"exclude": ".", "include_op": "MatMul"}, {"Add_1", "Add_10"}),
    ],
)
def test_lists_are_honoured(convert, converter, options, expected):
    types = node_types(convert(model_of(ADDS), X, converter=converter, **options).model)
    assert {name for name in ("Add_1", "mm", "Add_10", "out") if types[name] == FP32} == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"exclude": "Ad_10"}, "matches no node. Did you mean 'Add_10'"),
        ({"include": "outt"}, "Did you mean 'out'"),
        ({"exclude_op": "Mul"}, "Did you mean 'MatMul'"),
        ({"exclude": "Add_("}, "neither a name nor a regular expression"),
        ({"trust": "mm"}, "matches no Cast"),
        ({"io_type": {"z": "fp16"}}, "matches no float input or output"),
        ({"headroom": 0.5}, "--headroom is 0.5"),
        ({"precison": "fp16"}, "Did you mean 'precision'"),
        ({"opset": 99}, "knows up to"),
    ],
)
def test_options_that_cannot_be_honoured(convert, options, expected):
    with pytest.raises(InputError, match=re.escape(expected)):
        convert(model_of(ADDS), X, **options)


def test_including_an_op_without_low_precision_is_an_error(convert):
    with pytest.raises(InputError, match="Celu does not take fp16"):
        convert(model_of(LINEAR.replace("Relu", "Celu")), X, include="act")


def test_an_inclusion_overrides_the_rules_and_the_verdict_says_what_came_of_it(convert):
    model = model_of(f"{ROW} {{ [square] s = Mul(x, x) [root] y = Sqrt(s) }}")
    run = convert(model, rows(scale=300), include=".")
    assert not run.result.passed and "NaN or Inf" in run.report.verdict
    assert "model.onnx" not in run.report.files and "rejected.onnx" in run.report.files


def test_limits(convert):
    model = model_of(LINEAR, V=weights(scale=100))
    assert convert(model, X).kept == {}
    assert convert(model, X, data_max=50).kept == {"second": "above --data-max"}
    assert convert(model, X, init_max=10).kept == {"second": "above --init-max"}
    unscaled = ["prepare", "plan", "autocast"]
    assert convert(model, X, headroom=1000, passes=unscaled).kept == {"second": "too large"}
    assert convert(model, X, opset=21).model.opset_import[0].version == 21


@pytest.mark.parametrize(
    ("options", "expected", "casts"),
    [({"low_precision_io": True}, (FP16, FP16), 0), ({"io_type": {"^y": "fp16"}}, (FP32, FP16), 1)],
)
def test_io_types(convert, converter, options, expected, casts):
    model = convert(model_of(LINEAR), X, converter=converter, **options).model
    assert (types_of(model)["x"], types_of(model)["y"]) == expected
    assert ops_of(model).count("Cast") == casts


def test_a_cast_from_bool_may_feed_both_precisions(convert, converter):
    model = model_of(
        "(float[N,32] x, bool[N,32] keep) => (float[N,32] y) { k = Cast<to=1>(keep) [high] a = Mul(x, k)"
        " h = MatMul(a, W) [low] b = Mul(h, k) y = MatMul(b, V) }"
    )
    result = convert(model, X | {"keep": rows(3) > 0}, converter=converter, exclude="high").model
    assert (node_types(result)["high"], node_types(result)["low"]) == (FP32, FP16)
    assert "Identity" not in ops_of(result)


def test_no_weight_changes_sign(convert, converter):
    values = weights()
    values[0, :4] = [-1e-9, 1e-9, -4e-8, -1e-30]
    run = convert(model_of(LINEAR, W=values), X, converter=converter)
    stored = next(numpy_helper.to_array(t) for t in run.model.graph.initializer if t.name == "W")
    np.testing.assert_array_equal(np.signbit(stored), np.signbit(values))
    assert any(
        "3 of 1,024 values in 'W' round to zero" in f.message
        for f in run.report.stages[-1].findings
    )


@pytest.mark.parametrize("low", [10, 1], ids=["mixed model", "fp32 export"])
def test_an_authors_fp32_island_survives(convert, converter, low):
    dtype = np.float16 if low == 10 else np.float32
    model = model_of(
        f"{ROW} {{ a = Cast<to={low}>(x) [before] h = MatMul(a, W) u = Cast<to=1>(h) [exp] e = Exp(u) [soft] s = Softplus(e)"
        f" d = Cast<to={low}>(s) [after] m = MatMul(d, V) y = Cast<to=1>(m) }}",
        W=weights(1).astype(dtype),
        V=weights(2).astype(dtype),
    )
    types = node_types(convert(model, X, converter=converter).model)
    assert [types[name] for name in ("before", "exp", "soft", "after")] == [FP16, FP32, FP32, FP16]


def test_a_rescaled_reciprocal_root_survives_a_zero_row(convert):
    model = model_of(
        f"{ROW} {{ h = MatMul(x, W) s = Pow(h, two) m = ReduceMean(s, axes) e = Add(m, eps) r = Sqrt(e) i = Reciprocal(r) n = Mul(h, i) y = MatMul(n, V) }}",
        two=np.float32(2),
        axes=AXES,
        eps=np.float32(1e-12),
    )
    assert not run_truly(convert(model, X).model, {"x": np.zeros((1, 32), np.float32)})[0].any()


def test_fused_norms_and_softmax_stay_low(convert):
    model = model_of(
        f"{ROW} {{ h = MatMul(x, W) n = LayerNormalization<epsilon=1e-12>(h, g) s = Softmax(n) y = MatMul(s, V) }}",
        g=np.ones(32, np.float32),
    )
    assert convert(model, X).kept == {}


def test_a_sum_over_a_free_axis_holds_for_longer_inputs(convert):
    model = model_of(
        "(float[1,T,32] x) => (float[1,32] y) { h = MatMul(x, W) a = Abs(h) s = ReduceSum<keepdims=0>(a, axes)"
        " d = Shape<start=1, end=2>(x) n = Cast<to=1>(d) m = Div(s, n) y = MatMul(m, V) }",
        axes=AXES,
    )
    long = {"x": rows(2, 4, (1, 70_000, 32))}
    result = convert(model, rows(1, 4, (1, 8, 32))).model
    assert error(run_truly(model, long)[0], run_truly(result, long)[0]) < 1e-2


def test_layers_that_decide_a_length_stay_exact(convert):
    model = model_of(
        "(float[1,32] x) => (float[T,32] y) { [duration] d = MatMul(x, D) e = Exp(d) c = Ceil(e) n = Cast<to=7>(c) k = Reshape(n, one)"
        " s = Concat<axis=0>(k, one) [body] h = MatMul(x, W) y = Tile(h, s) }",
        D=weights(shape=(32, 1)),
        one=np.array([1]),
    )
    kept = convert(model, rows()).kept
    assert kept["duration"] == "decides a length or shape" and "body" not in kept


ATTENTION = (
    "(float[N,4,32] x, float[N,1,4] mask) => (float[N,4,32] y) { q = MatMul(x, W) k = Transpose<perm=[0,2,1]>(x) s = MatMul(q, k)"
    " t = Mul(s, scale) c = Where(causal, t, least) [masked] m = Add(c, mask) [softmax] p = Softmax(m) y = MatMul(p, x) }"
)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_attention_stays_low_under_two_masks_of_the_least_float(convert, converter, precision):
    least = np.finfo(np.float32).min
    mask = np.zeros((3, 1, 4), np.float32)
    mask[1, 0, 2:] = least
    model = model_of(ATTENTION, scale=np.float32(0.2), causal=np.tri(4, dtype=bool), least=least)
    run = convert(
        model, {"x": rows(shape=(3, 4, 32)), "mask": mask}, converter=converter, precision=precision
    )
    assert run.kept == {} and run.result.passed


def test_a_huge_constant_that_is_not_a_mask_is_not_saturated(convert):
    model = model_of(
        f"{ROW} {{ h = MatMul(x, W) p = Greater(x, zero) [fill] y = Where(p, h, big) }}",
        zero=np.float32(0),
        big=np.float32(-1e9),
    )
    run = convert(model, X)
    assert run.kept["fill"] == "too large"
    assert run_truly(run.model, X)[0].min() == -1e9


def test_a_lone_light_node_between_fp32_nodes_is_not_worth_two_casts(convert):
    assert convert(model_of(LINEAR), X, exclude_op="MatMul").kept["act"] == "saves Casts"


@pytest.mark.needs("modelopt")
@pytest.mark.parametrize("fault", ["crashes", "ignores the plan"])
def test_only_auto_gives_way_to_builtin(convert, monkeypatch, fault):
    def lower(graph, low_precision_nodes, low):
        if fault == "crashes":
            raise ConversionError("boom")
        lowering.lower(graph, {*low_precision_nodes, "first"}, low)

    monkeypatch.setattr(modelopt, "lower", lower)
    reason = "boom" if fault == "crashes" else "did not give 'first' the planned type"
    auto = convert(model_of(LINEAR), X, converter="auto", exclude="first")
    assert auto.report.conversion.converter == "builtin" and reason in auto.report.conversion.reason
    assert node_types(auto.model)["first"] == FP32
    named = convert(model_of(LINEAR), X, converter="autocast", exclude="first").report
    assert not named.passed and "'autocast' failed" in named.verdict and reason in named.verdict


@pytest.mark.needs("modelopt")
def test_autocast_gives_the_same_bytes_in_every_process(convert, monkeypatch):
    names, autocast_worker = list("abcdefgh"), "castguard.transforms.autocast_worker"
    inputs = ", ".join(f"float[N,32] {name}" for name in names)
    nodes = f"s = Sum({', '.join(names)}) y = MatMul(s, W)"
    model, files = model_of(f"({inputs}) => (float[N,32] y) {{ {nodes} }}"), set()
    for seed in "12":
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        monkeypatch.setattr(modelopt, "AUTOCAST", SharedWorker(autocast_worker))
        run = convert(model, dict.fromkeys(names, rows()), converter="autocast")
        files.add(run.model.SerializeToString())
    assert len(files) == 1


def test_without_modelopt(convert, monkeypatch):
    monkeypatch.setattr(modelopt, "installed_version", lambda: None)
    assert (
        convert(model_of(LINEAR), X, converter="auto").report.conversion.reason
        == "ModelOpt is not installed"
    )
    with pytest.raises(InputError, match="needs ModelOpt"):
        convert(model_of(LINEAR), X, converter="autocast")


def test_a_replayed_plan_gives_the_same_model_whatever_the_data(convert):
    model = model_of(
        f"{ROW} {{ h = MatMul(x, W) n = LayerNormalization(h, g) [last] y = MatMul(n, V) }}",
        W=weights(scale=1e5),
        g=np.ones(32, np.float32),
    )
    first = convert(model, X, exclude="last", io_type={"x": "fp16"})
    again = convert(model, rows(5, 0.01), plan=first.result.folder / "plan.json")
    assert first.report.plan.scales and again.model == first.model


def test_a_plan_for_another_model_or_release_is_refused(convert, tmp_path):
    path = convert(model_of(LINEAR), X).result.folder / "plan.json"
    with pytest.raises(InputError, match="for another model"):
        convert(model_of(ADDS), X, plan=path)
    with pytest.raises(InputError, match="already decides"):
        convert(model_of(LINEAR), X, plan=path, exclude="act")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match="Upgrade castguard"):
        convert(model_of(LINEAR), X, plan=path)


@pytest.mark.needs("modelopt")
def test_the_printed_exclusions_steer_plain_autocast(convert, tmp_path):
    from modelopt.onnx.autocast import convert_to_mixed_precision

    exclusions = convert(model_of(ADDS), X, exclude="Add_1").report.autocast_exclusions
    onnx.save(model_of(ADDS), path := tmp_path / "plain.onnx")
    types = node_types(
        convert_to_mixed_precision(
            str(path), nodes_to_exclude=exclusions, data_max=np.inf, keep_io_types=True
        )
    )
    assert (types["Add_1"], types["Add_10"]) == (FP32, FP16)
