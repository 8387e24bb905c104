"""How stress inputs are made, what is said of them, and what `check` and `scan` do with them."""

import numpy as np
import onnx
import pytest
from unseen_cases import CASES

import castguard
from castguard.analysis.stress.inputs import Inputs, Lengths
from graphs import FP16, FP32, LINEAR, graph_of, heavy_types, model_of, node_types, rows, weights

F = np.float32
SUM = "(float[1,T,32] x) => (float[1,32] y) { h = MatMul(x, W) r = Abs(h) [sum] s = ReduceSum<keepdims=0>(r, t) [layer] y = MatMul(s, V) }"
BRANCHED = """(float[N,32] x, {0}) => (float[N,32] y) {{ {1}
    y = If(c) <then_branch = t () => (float[N,32] a) {{ [taken] a = MatMul(x, W) }},
               else_branch = e () => (float[N,32] b) {{ [other] b = MatMul(x, V) }}> }}"""


def holds(run):
    (section,) = (s for stage in run.report.stages for s in stage.sections if s.title == "Holds")
    return section


def doubled(signature, seed, **roles):
    graph = graph_of(f"({signature}) => (float y) {{ y = Constant<value_float=0.0>() }}")
    lengths = Lengths(graph, seed, Inputs(**roles), True, {})
    return lengths.resized({axis: 2 * axis.size for axis in lengths.growing})


@pytest.mark.parametrize("new", [1, 3])
def test_a_cache_its_mask_and_the_positions_grow_together(new):
    seed = {
        "ids": np.full((1, new), 9),
        "mask": np.ones((1, 5 + new), np.int64),
        "positions": 5 + np.arange(new)[None],
        "past": rows(shape=(1, 2, 5, 4)),
    }
    signature = "int64[B,S] ids, int64[B,A] mask, int64[B,S] positions, float[B,2,P,4] past"
    feed = doubled(signature, seed, masks={"mask": (0, 1)}, integers=["ids", "positions"])
    now = 1 if new == 1 else 6
    assert feed["past"].shape == (1, 2, 10, 4) and feed["mask"].shape == (1, 10 + now)
    assert feed["ids"].tolist() == [[9] * now]
    assert feed["positions"].tolist() == [list(range(10, 10 + now))]


def test_lengths_and_shapes_follow_their_axes():
    seed = {"x": rows(shape=(1, 3, 6, 8)), "size": np.array([6, 8]), "n": np.array([8])}
    feed = doubled("float[B,3,H,L] x, int64[2] size, int64[B] n", seed, integers=["size", "n"])
    assert feed["x"].shape == (1, 3, 12, 16)
    assert (feed["size"].tolist(), feed["n"].tolist()) == ([12, 16], [16])


def test_a_token_that_equals_the_length_is_no_length():
    feed = doubled("int64[B,T] ids", {"ids": np.array([[3, 0, 3]])}, integers=["ids"])
    assert feed["ids"].tolist() == [[3, 0, 3, 3, 0, 3]]


def test_a_sound_model_is_left_as_it_was(convert):
    stressed, without = (convert(model_of(LINEAR), {"x": rows()}, stress=s) for s in ("on", "off"))
    assert stressed.model.graph == without.model.graph


def test_headroom_is_not_counted_twice(convert):
    run = convert(model_of(LINEAR), {"x": rows(scale=2500)}, passes=["plan", "autocast"])
    assert not run.kept


def test_it_says_how_far_the_result_passes_and_what_overflows_first(convert):
    feed = {"x": rows(shape=(1, 16, 32))}
    summary = holds(convert(model_of(SUM, t=np.array([1])), feed)).summary
    assert summary.startswith(
        "finite and close to FP32 for inputs from 2^-10 to 4 times the calibrated size"
    )
    assert (
        "lengths up to 4,096;" in summary
        and "'layer' overflows first, at about a length" in summary
    )


def test_the_profile_sets_the_length_and_a_long_one_is_extrapolated(convert):
    model, feed = model_of(SUM, t=np.array([1])), {"x": rows(shape=(1, 16, 32))}
    short = convert(model, feed, max_shapes={"x": (1, 100, 32)})
    assert "lengths up to 100;" in holds(short).summary and not short.report.plan.scales
    long = convert(model, feed, max_shapes={"x": (1, 10**7, 32)})
    assert (
        "; no overflow for lengths up to 10,000,000 (extrapolated from 32)" in holds(long).summary
    )
    assert 10**7 * 2.0 ** long.report.plan.scales["s"] < 65504


def test_an_input_that_was_not_simulated_is_not_called_close(convert):
    text = "(int64[N] ids) => (float[N,32] y) { e = Gather(W, ids) y = MatMul(e, V) }"
    summary = holds(convert(model_of(text), {"ids": np.arange(8)})).summary
    assert summary == "no overflow for the largest rows of tables"


@pytest.mark.parametrize("simulated_work", [0, 10**12])
def test_pairs_that_saturate_are_not_said_to_take_larger_inputs(
    convert, monkeypatch, request, simulated_work
):
    monkeypatch.setattr("castguard.verify.stress.SIMULATED_WORK", simulated_work)
    text = "(float[N,4,32] x) => (float[N,4,32] y) { [first] a = MatMul(x, W) [second] b = MatMul(a, V) [third] y = MatMul(b, U) }"
    plan = request.path.parents[1] / "formats/plan-3.json"
    run = convert(model_of(text, U=weights(3)), rows(shape=(6, 4, 32)), plan=plan)
    summary = holds(run).summary
    assert run.result.passed and "4 times" not in summary and "overflow" not in summary
    assert ("silent inputs" in summary) == bool(simulated_work)


def test_a_stress_input_that_fp32_cannot_take_is_left_out(convert):
    text = "(float[N,32] x) => (float[N,32] y) { r = Sqrt(x) y = MatMul(r, W) }"
    run = convert(model_of(text), {"x": abs(rows())})
    assert dict(holds(run).rows)["inputs shifted down"] == "left out: 'y' is NaN in FP32 too"
    assert heavy_types(run.model) == {FP16}


def test_validation_data_makes_no_stress_input(convert):
    run = convert(model_of(LINEAR), {"x": rows()}, validation={"x": rows(2, 9000)})
    assert run.model.graph == convert(model_of(LINEAR), {"x": rows()}).model.graph


def test_a_node_that_the_user_lowers_gets_a_warning(convert):
    case = CASES["a level from a box's area"]
    run = convert(model_of(case.text, **case.constants), case.calibration, include=[".*"])
    assert run.result.passed
    assert any("4 times as large" in w and "Mul 'Mul_area'" in w for w in run.report.warnings)
    assert "to 4 times" not in holds(run).summary


@pytest.mark.parametrize(
    ("declared", "test", "value"),
    [
        ("bool c", "", True),
        ("int64 rate", "k = Constant<value_int=16000>() c = Equal(rate, k)", 16000),
    ],
)
def test_a_switch_is_set_to_reach_the_other_branch(convert, declared, test, value):
    feed = {"x": rows(), declared.split()[1]: np.array(value)}
    run = convert(model_of(BRANCHED.format(declared, test)), feed)
    assert heavy_types(run.model) == {FP16}
    assert not run.report.warnings


def test_a_branch_that_nothing_reaches_stays_fp32_and_counts_in_the_share(convert):
    text = BRANCHED.format("float gain", "k = Constant<value_float=1e6>() c = Less(gain, k)")
    run = convert(model_of(text), {"x": rows(), "gain": np.array(2, F)})
    assert node_types(run.model)["other"] == FP32
    assert run.report.low_precision_share == pytest.approx(0.5)


@pytest.fixture
def areas(tmp_path, convert):
    """A model, its data, and its conversions without and with the stress test."""
    case = CASES["a level from a box's area"]
    onnx.save(model := model_of(case.text, **case.constants), path := tmp_path / "model.onnx")
    results = [convert(model, case.calibration, stress=s).result.model_path for s in ("off", "on")]
    return path, case.calibration, *results


def test_check_warns_of_what_breaks_only_on_a_stress_input(areas):
    model, data, brittle, sound = areas
    report = castguard.check(model, brittle, data, backends=["simulate"])
    assert report.passed
    assert any("NaN or Inf" in w and "Mul 'Mul_area'" in w for w in report.warnings)
    for candidate, stress in ((sound, "on"), (brittle, "off")):
        report = castguard.check(model, candidate, data, backends=["simulate"], stress=stress)
        assert not [warning for warning in report.warnings if warning.startswith("On ")]
        assert ("to 4 times" in report.holds) == (stress == "on")


def test_scan_warns_of_a_cast_that_only_a_stress_input_overflows_and_run_widens_it(
    tmp_path, convert
):
    text = "(float[1,T,32] x) => (float[1,32] y) { r = Abs(x) s = ReduceSum<keepdims=0>(r, t) [down] h = Cast<to=10>(s) y = Cast<to=1>(h) }"
    onnx.save(model := model_of(text, t=np.array([1])), path := tmp_path / "model.onnx")
    feed = {"x": rows(scale=30, shape=(1, 16, 32))}
    report = castguard.scan(path, feed)
    assert report.passed and "On a length of 4,096, the Cast 'down' meets" in report.warnings[0]
    assert not castguard.scan(path, feed, stress="off").warnings
    assert {row.node: row.action for row in convert(model, feed).report.casts}["down"] == "widened"


@pytest.mark.parametrize("headroom", [1, 4])
def test_data_with_infinities_is_varied_too(convert, headroom):
    model = model_of("(double[4] x) => (float[4] y) { y = Cast<to=1>(x) }")
    run = convert(model, {"x": np.array([0.4, np.inf, np.nan, -np.inf])}, headroom=headroom)
    assert run.report.passed
