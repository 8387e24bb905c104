import numpy as np
import pytest

from castguard import Cosine, Custom, InputError, MaxError, Tolerance, TopK
from castguard.verify.error import energy
from graphs import LINEAR, graph_of, model_of, rows
from verdicts import verdict_on

PLAIN = graph_of("(float[N] x) => (float[N] y) { y = Neg(x) }")
COUNTS = graph_of("(int64[N] x) => (int64[N] y) { y = Neg(x) }")


def verdict(pairs, *criteria, graph=PLAIN):
    named = [[v if isinstance(v, dict) else {"y": np.asarray(v)} for v in pair] for pair in pairs]
    return verdict_on(graph, named, criteria=criteria)


def test_a_stated_budget_applies_to_a_small_sample_too():
    pairs = [(rows(i, 100), rows(i, 100)) for i in range(50)] + [(rows(), rows() * 1.05)]
    assert verdict(pairs).passed
    result = verdict(pairs, MaxError(1e-2))
    assert not result.passed and result.worst.worst_sample == 50
    assert result.error == pytest.approx(0.05, rel=1e-3)


@pytest.mark.parametrize("channels_first", [False, True])
def test_scores_cannot_hide_behind_boxes(channels_first):
    detections = np.abs(rows(shape=(1, 50, 5))) * np.float32([300, 300, 80, 80, 0.3])
    broken = detections * np.float32([1, 1, 1, 1, 0])
    pair = [a.transpose(0, 2, 1) if channels_first else a for a in (detections, broken)]
    result = verdict([pair])
    assert result.error == pytest.approx(1) and "channel 4" in result.worst.detail


def test_the_small_end_of_a_smooth_spectrum_cannot_hide():
    reference = rows(shape=(40, 32)) * np.geomspace(1e3, 1e-5, 32, dtype=np.float32)
    assert verdict([(reference, reference * 1.001)]).passed
    assert not verdict([(reference, reference * (np.arange(32) < 20))]).passed


def test_a_dead_channel_may_become_zero():
    reference = rows(shape=(40, 32))
    reference[:, 7:9] *= np.float32([1e-30, 1e-7])
    assert verdict([(reference, reference.astype(np.float16))]).passed


def test_values_that_are_small_by_chance_are_no_channel():
    reference = rows(shape=(1, 1000))
    assert verdict([(reference, reference + rows(2, 1e-3, (1, 1000)))]).passed


@pytest.mark.parametrize(
    ("reference", "candidate", "passes"),
    [
        ([1.0, np.nan, -np.inf], [1.0, np.nan, -np.inf], True),
        ([1.0, 2.0], [1.0, np.nan], False),
        ([1.0, np.inf], [1.0, 65504.0], False),
        ([0.0, 0.0], [0.0, 1e-9], False),
        ([0.0, 0.0], [0.0, -0.0], True),
        ([1.0, 2.0], [[1.0, 2.0]], False),
        ([10**9, 5], [10**9 + 1, 5], False),
        ([True, False], [True, False], True),
        (np.zeros((0, 3)), np.zeros((0, 3)), True),
    ],
)
def test_what_must_match(reference, candidate, passes):
    assert verdict([(reference, candidate)]).passed == passes


@pytest.mark.parametrize(
    ("criterion", "good", "bad"),
    [
        (Tolerance(rtol=0.1, atol=0.5), [[4.85, 2.6, 1.0]], [[4.0, 2.0, 1.7]]),
        (Cosine(0.999), [[8.0, 4.0, 2.0]], [[4.0, 2.0, 1.5]]),
        (TopK(2), [[5.0, 9.0, 0.0]], [[4.0, 0.9, 1.0]]),
        (Custom(lambda a, b: bool(b.sum() > a.sum())), [[9.0, 0.0, 0.0]], [[4.0, 2.0, 1.0]]),
        (Custom(lambda a, b: abs(a - b).max() / 3), [[6.0, 2.0, 1.0]], [[8.0, 2.0, 1.0]]),
    ],
)
def test_a_criterion_replaces_the_default(criterion, good, bad):
    reference = [[4.0, 2.0, 1.0]]
    assert verdict([(reference, good)], criterion).passed
    assert not verdict([(reference, bad)], criterion).passed
    assert not verdict([(reference, good)], criterion, MaxError(1e-2)).passed


def test_top_k_agreement_is_pooled():
    pairs = [([2.0, 1.0], [2.0, 1.0])] * 9 + [([2.0, 1.0], [1.0, 2.0])]
    assert verdict(pairs, TopK(1, 0.9)).passed and not verdict(pairs, TopK(1, 0.95)).passed


def test_criteria_for_one_output():
    graph = graph_of("(float[N] x) => (float[N] a, float[N] b) { a = Neg(x) b = Abs(x) }")
    pair = ({"a": np.ones(3), "b": np.ones(3)}, {"a": np.ones(3) * 1.05, "b": np.ones(3)})
    assert verdict([pair], MaxError(1e-3), MaxError(0.1, output="a"), graph=graph).passed
    assert not verdict([pair], MaxError(0.1, output="b"), graph=graph).passed
    with pytest.raises(InputError, match="matches no output"):
        verdict([pair], MaxError(0.1, output="c"), graph=graph)


def test_an_integer_output_gets_a_tolerance_only_by_name():
    pair = ([100, 7], [101, 7])
    assert not verdict([pair], Tolerance(atol=1), graph=COUNTS).passed
    assert verdict([pair], Tolerance(atol=1, output="y"), graph=COUNTS).passed


@pytest.mark.parametrize(
    "text",
    [
        "(float[1,9] x) => (float[1,3] scores, int64[1,3] labels) { scores, labels = TopK(x, k) }",
        "(float[1,9,4] b, float[1,1,9] x) => (float[1,K] scores, int64[1,K] labels) { picks = NonMaxSuppression(b, x, k)"
        " labels = Reshape(picks, row) f = Cast<to=1>(labels) scores = Sqrt(f) }",
    ],
    ids=["topk", "nms"],
)
def test_selected_rows_match_as_sets_but_keep_together(text):
    graph = graph_of(text, k=np.array([3]), row=np.array([1, -1]))
    reference = {"scores": np.array([[0.9, 0.5001, 0.5]]), "labels": np.array([[3, 8, 1]])}
    swapped = {"scores": np.array([[0.9, 0.5002, 0.5]]), "labels": np.array([[3, 1, 8]])}
    assert verdict([(reference, swapped)], graph=graph).passed
    assert not verdict(
        [(reference, reference | {"labels": np.array([[8, 3, 1]])})], graph=graph
    ).passed
    assert not verdict(
        [(reference, reference | {"labels": np.array([[3, 8, 2]])})], graph=graph
    ).passed


def test_random_ops_draw_alike_in_both_runs(convert, converter):
    model = model_of(LINEAR.replace("[act] a = Relu(h)", "n = RandomNormalLike(h) a = Add(h, n)"))
    run = convert(model, [{"x": rows(1)}, {"x": rows(2)}], converter=converter)
    assert run.report.error < 2e-3 and run.report.low_precision_share == 1
    assert "draws random numbers" in run.report.warnings[0]
    assert not any(
        node.attribute for node in run.model.graph.node if node.op_type == "RandomNormalLike"
    )


def test_a_reference_that_is_not_repeatable_is_named(convert, monkeypatch):
    # Without its fixed seed, the random op stands for any kernel that is not deterministic.
    monkeypatch.setattr("castguard.runtime.session.is_random", lambda node: False)
    model = model_of("(float[1,32] x) => (float[1,32] y) { y = RandomNormalLike(x) }")
    assert any(
        "not repeatable: 'y'" in warning for warning in convert(model, rows()).report.warnings
    )


def test_the_order_of_a_sort_or_of_bare_indices_counts():
    sort = graph_of("(float[1,3] x) => (float[1,3] y) { y, i = TopK(x, k) }", k=np.array([3]))
    assert not verdict([([[3.0, 2.0, 1.0]], [[2.0, 3.0, 1.0]])], graph=sort).passed
    ranks = graph_of("(float[1,9] x) => (int64[1,3] y) { v, y = TopK(x, k) }", k=np.array([3]))
    assert not verdict([([[3, 2, 1]], [[2, 3, 1]])], graph=ranks).passed


def test_logits_cannot_hide_behind_suppressed_ones():
    reference = rows(shape=(1, 5000))
    reference[0, :3] = -1e4
    assert not verdict([(reference, reference + rows(2, 0.02, (1, 5000)))]).passed


@pytest.mark.parametrize("criteria", [[], [MaxError(1e-2)]])
@pytest.mark.parametrize("masks", [(-995, -1005), (-1e4, -1e9)])
def test_logits_are_judged_beside_uneven_masks(masks, criteria):
    reference = rows(shape=(1, 5000))
    candidate = reference + rows(2, 0.015, (1, 5000))
    reference[0, :20] = candidate[0, :20] = np.tile(masks, 10)
    assert not verdict([(reference, candidate)], *criteria).passed
    assert verdict([(reference, reference * np.float32(1.001))], *criteria).passed


def test_a_large_negative_whole_number_is_no_mask():
    graph = graph_of("(int64[3] i) => (float[3] y) { y = Cast<to=1>(i) }")
    pair = {"y": np.float32([-5001, 1, 2])}, {"y": np.float32([-5000, 1, 2])}
    assert "1 of 3 whole numbers differ" in verdict_on(graph, [pair]).worst.detail


@pytest.mark.parametrize("scale", [1e-30, 1e-12, 1, 1e18, 1e30])
def test_the_energy_of_a_long_tensor_holds_at_any_scale(scale):
    values = (np.random.default_rng(0).standard_normal(100_003) * scale).astype(np.float32)
    assert energy(values) == pytest.approx(np.square(values, dtype=float).sum(), rel=1e-6, abs=0)
