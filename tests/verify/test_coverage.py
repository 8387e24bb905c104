"""What the data does not check is not lowered, or does not pass."""

import numpy as np
import onnx
import pytest
from candidates import lowered

from graphs import FP16, LINEAR, error, heavy_types, model_of, rows, run_ort, run_truly, weights

F = np.float32
# FP16 rounds the offset's sum coarsely, and these weights then take the offset away.
CENTRED = weights() - weights().mean(0)
FRAGILE = "a = Add(x, big) [fragile] h = MatMul(a, C)"
CONSTANTS = {"C": CENTRED, "big": F(500), "limit": F(7), "flat": np.array([-1])}
ENDINGS = {
    "constant": "(float[N,32] y) {{ {} s = Sub(h, limit) y = Relu(s) }}",
    "empty": "(float[K] y) {{ {} k = Greater(h, limit) r = Reshape(k, flat) y = Compress(h, r) }}",
    "a constant part": "(float[N,64] y) {{ {} s = Sub(h, limit) r = Relu(s) y = Concat<axis=1>(x, r) }}",
    "a closed gate": "(float[N,32] y) {{ {} s = Sub(h, limit) r = Relu(s) y = Add(x, r) }}",
}
SOUND = "[sound] h = MatMul(x, W)"


def ending(name, start):
    return model_of(f"(float[N,32] x) => {ENDINGS[name].format(start)}", **CONSTANTS)


@pytest.mark.parametrize("name", ENDINGS)
def test_the_last_tensor_that_varies_is_judged(convert, check_pair, name):
    model, unseen = ending(name, FRAGILE), {"x": rows(5, 6)}
    run = convert(model, rows(), target="onnxruntime")
    assert [output.name for output in run.model.graph.output] == ["y"]
    assert error(run_ort(model, unseen)[0], run_truly(run.model, unseen)[0]) < 1e-3
    assert not check_pair(model, lowered(model), rows(), stress="off").passed


@pytest.mark.parametrize("name", ENDINGS)
def test_a_sound_layer_before_it_is_lowered_and_passes_a_check(convert, check_pair, name):
    model = ending(name, SOUND)
    run = convert(model, rows(), target="onnxruntime")
    assert heavy_types(run.model) == {FP16} and "judged too" in run.report.data.also[0]
    assert check_pair(model, run.model, rows(), target="onnxruntime").passed


def test_low_precision_io_leaves_an_inner_output_alone(convert):
    run = convert(ending("constant", SOUND), rows(), low_precision_io=True)
    assert "judged too" in run.report.data.also[0] and set(run.report.plan.io_types) == {"x", "y"}


def test_stated_budgets_and_replayed_plans_work_beside_an_inner_output(convert):
    model = ending("constant", SOUND)
    first = convert(model, rows(), max_error=5e-3, low_precision_io=True)
    again = convert(model, rows(), plan=first.result.folder / "plan.json")
    assert first.model == again.model
    assert convert(model, rows(), max_error=1e-6).report.low_precision_share == 0


@pytest.mark.needs("tensorrt_rtx")
def test_an_engine_has_no_inner_output(convert):
    run = convert(ending("constant", SOUND), rows(), build=True, builder="tensorrt-rtx")
    manifest = (run.result.folder / "bundle/manifest.json").read_text()
    assert run.result.passed and '"y"' in manifest and '"s"' not in manifest


@pytest.mark.parametrize("value", [0, 1, np.nan])
def test_a_dummy_sample_lowers_nothing_and_passes_no_conversion(convert, check_pair, value):
    model, dummy = model_of(LINEAR), np.full((2, 32), value, F)
    report = convert(model, dummy).report
    assert report.passed and not report.gained and report.low_precision_share == 0
    assert "one value throughout" in report.warnings[0]
    for failed in (
        convert(model, dummy, plain=True).report,
        check_pair(model, lowered(model), dummy),
    ):
        assert not failed.passed and "The data does not check 'first'" in failed.verdict


TOWERS = """(float[N,32] x, float[N,32] z, float[1] t) => (float[N,32] y) {
    [fed] a = MatMul(x, W) [idle] b = MatMul(z, V) c = Mul(t, row) [set] d = MatMul(c, V) y = Sum(a, b, d) }"""


def test_only_the_layers_of_a_dummy_input_stay_fp32(convert):
    data = {"x": rows(), "z": np.zeros((6, 32), F), "t": F([0.5])}
    run = convert(model_of(TOWERS, row=rows(shape=(1, 32))), data)
    assert run.kept["idle"] == "not checked" and not {"fed", "set"} & run.kept.keys()


def test_state_that_starts_from_zeros_is_no_dummy(convert):
    model = model_of(
        "(float[N,32] x, float[N,32] state) => (float[N,32] next_state) {"
        " a = MatMul(x, W) b = MatMul(state, V) c = Add(a, b) next_state = Tanh(c) }",
        V=weights(2, 0.3),
    )
    run = convert(model, {"x": rows(), "state": np.zeros((6, 32), F)})
    assert heavy_types(run.model) == {FP16}


def test_a_layer_whose_result_is_always_nan_stays_fp32(convert):
    x = rows()
    x[:, 3] = np.nan
    run = convert(model_of(LINEAR), x)
    assert (
        run.report.low_precision_share == 0 and "is NaN on every sample" in run.report.warnings[0]
    )


def test_an_ignored_output_needs_no_check(convert):
    model = model_of(
        "(float[N,32] x, float[N,32] z) => (float[N,32] y, float[N,32] u) { y = MatMul(x, W) u = MatMul(z, V) }"
    )
    run = convert(model, {"x": rows(), "z": np.zeros((6, 32), F)}, ignore_output="u")
    assert heavy_types(run.model) == {FP16}


def branches(other, condition="bool c", test=""):
    return model_of(
        f"""(float[N,32] x, {condition}) => (float[N,32] y) {{ {test} y = If(c) <
        then_branch = t () => (float[N,32] p) {{ p = MatMul(x, W) }},
        else_branch = e () => (float[N,32] h) {{ {other} }}> }}""",
        **CONSTANTS,
    )


def test_a_branch_that_only_a_stress_input_takes_is_held_to_the_budget(convert, check_pair):
    data = {"x": rows(), "c": np.array(True)}
    other, model = data | {"c": np.array(False)}, branches(FRAGILE)
    run = convert(model, data)
    assert run.report.low_precision_share == 0.5
    assert error(run_ort(model, other)[0], run_truly(run.model, other)[0]) < 1e-2
    plain = convert(model, data, plain=True).result
    assert not plain.passed and "'c' = False" in plain.report.verdict
    assert not check_pair(model, onnx.load(plain.folder / "rejected.onnx"), data).passed


def test_a_branch_that_nothing_takes_stays_fp32_though_its_values_are_bounded(convert):
    model = branches("s = Sigmoid(x) [far] h = MatMul(s, V)")
    run = convert(model, {"x": rows(), "c": np.array(True)}, stress="off")
    assert "far" in run.kept and "no sample takes its branch" in run.report.warnings[0]


PADDED = """(float[N,T,32] x, float[N,1,T] keep) => (float[N,T,32] y) {
    q = MatMul(x, W) k = Transpose<perm=[0,2,1]>(x) s = MatMul(q, k) off = Sub(keep, one) m = Mul(off, far)
    t = Add(s, m) p = Softmax(t) y = MatMul(p, x) }"""


def test_an_empty_row_in_a_batch_is_mended_or_fails(convert):
    model = model_of(PADDED, one=F(1), far=F(10000), W=weights(scale=0.3))
    data = {"x": rows(shape=(4, 8, 32)), "keep": F(np.tri(8)[1::2, None])}
    empty = data | {"keep": data["keep"] * 0}
    run = convert(model, data)
    assert heavy_types(run.model) == {FP16}
    assert error(run_ort(model, empty)[0], run_truly(run.model, empty)[0]) < 2e-2
    plain = convert(model, data, plain=True).report
    assert not plain.passed and plain.verdict.startswith("On masks that are all 0")


SUMS = {
    "MatMul": "t = Transpose(h) [sum] y = MatMul(t, h)",
    "Gemm": "[sum] y = Gemm<transA=1>(h, h)",
    "Einsum": '[sum] y = Einsum<equation="ti,tj->ij">(h, h)',
    "Einsum of one": '[sum] s = Einsum<equation="ti->i">(h) y = Mul(s, V)',
    "Scatter": 'i = Sub(at, at) [sum] y = ScatterND<reduction="add">(V, i, h)',
}


@pytest.mark.parametrize("length", [1, 12])
@pytest.mark.parametrize("op", SUMS)
def test_a_sum_along_a_free_axis_stays_fp32_whichever_op_makes_it(convert, op, length):
    model = model_of(
        f"(float[T,32] x, int64[T,1] at) => (float[32,32] y) {{ m = MatMul(x, W) h = Abs(m) {SUMS[op]} }}"
    )
    data = [{"x": rows(n, shape=(length, 32)), "at": np.arange(length)[:, None]} for n in range(4)]
    run = convert(model, data)
    assert "sum" in run.kept and "MatMul_m" not in run.kept


HIDING = {
    "one value of 0": ("(float[N,1] y) {{ {} m = ReduceMax(h) s = Sub(m, limit) y = Relu(s) }}", 1),
    "a floor": ("(float[N,32] y) {{ {} y = Max(h, floor) }}", 6),
    "a floor, reshaped": ("(float[K] y) {{ {} f = Max(h, floor) y = Reshape(f, flat) }}", 6),
    "an arm that is never chosen": (
        "(float[N,32] y) {{ {} far = Greater(x, limit) y = Where(far, h, x) }}",
        6,
    ),
}


@pytest.mark.parametrize("name", HIDING)
def test_other_endings_that_hide_an_error(convert, name):
    text, count = HIDING[name]
    floor = np.linspace(7, 8, 32, dtype=F)
    model = model_of(f"(float[N,32] x) => {text.format(FRAGILE)}", floor=floor, **CONSTANTS)
    run, unseen = convert(model, rows()[:count], target="onnxruntime"), {"x": rows(5, 6)}
    assert error(run_ort(model, unseen)[0], run_truly(run.model, unseen)[0]) < 1e-3


def test_two_dummy_samples_check_no_more_than_one(convert):
    data = F([[0], [1]]).repeat(32, 1)
    assert convert(model_of(LINEAR), data).report.low_precision_share == 0


def test_an_empty_row_is_mended_where_the_mask_comes_as_lengths(convert):
    made = "n = Unsqueeze(length, axes) is_kept = Less(places, n) keep = Cast<to=1>(is_kept) q = "
    text = PADDED.replace("float[N,1,T] keep", "int64[N] length").replace("q = ", made)
    constants = {"axes": np.array([1, 2]), "places": np.arange(8), "W": weights(scale=0.3)}
    model = model_of(text.replace("N,T", "N,8"), one=F(1), far=F(10000), **constants)
    data = {"x": rows(shape=(4, 8, 32)), "length": np.array([2, 4, 6, 8])}
    empty = data | {"length": data["length"] * 0}
    assert error(run_ort(model, empty)[0], run_truly(convert(model, data).model, empty)[0]) < 2e-2


def test_a_check_holds_a_branch_to_the_budget_whatever_its_nodes_are_called(check_pair):
    candidate = lowered(model := branches(FRAGILE))
    (choice,) = (node for node in candidate.graph.node if node.op_type == "If")
    for node in (node for attribute in choice.attribute for node in attribute.g.node):
        node.name = f"other/{node.name}"
    report = check_pair(model, candidate, {"x": rows(), "c": np.array(True)})
    assert not report.passed and "'c' = False" in report.verdict


def test_positions_do_not_make_data_of_a_dummy(convert):
    model = model_of(
        "(float[1,8,32] x, int64[1,8] at) => (float[1,8,32] y) {"
        " p = Gather(V, at) s = Add(x, p) y = MatMul(s, W) }"
    )
    at = np.arange(8)[None]
    assert convert(model, {"x": np.zeros((1, 8, 32), F), "at": at}).report.low_precision_share == 0
    assert convert(model, {"x": rows(shape=(1, 8, 32)), "at": at}).report.low_precision_share == 1


def test_an_ignored_output_does_not_stand_in_for_a_constant_one(convert):
    text = "(float[N,32] x) => (float[N,32] y, float[N,32] s) { h = MatMul(x, W) s = Sub(h, limit) y = Relu(s) }"
    run = convert(model_of(text, limit=F(7)), rows(), ignore_output="s")
    assert run.result.passed and run.report.data.also[0].startswith("'h' judged too")
