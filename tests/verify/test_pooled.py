"""A quantized model is judged over the whole set, after NMS or pooling."""

import numpy as np
import pytest

from castguard.verify.evaluator import default_limits
from graphs import graph_of, rows
from verdicts import verdict_on

POOLED = default_limits("fp16", is_quantized=True)


def judge(
    reference, candidate, task, feeds=None, body="y = Identity(x)", limits=POOLED, **constants
):
    shape = ",".join("?" * (reference.ndim - 1))
    graph = graph_of(f"(float[1,{shape}] x) => (float[1,{shape}] y) {{ {body} }}", **constants)
    pairs = [
        ({"y": a[None].astype("f")}, {"y": b[None].astype("f")})
        for a, b in zip(reference, candidate, strict=True)
    ]
    feeds = feeds or [{"x": each["y"]} for each, _ in pairs]
    return verdict_on(graph, pairs, feeds, limits, task=task).worst


def logits(count, lead=3.0):
    values = rows(scale=0.1, shape=(count, 10))
    values[:, 0] += lead
    return values


@pytest.mark.parametrize(("changed", "passes"), [(4, True), (6, False)])
def test_one_label_in_a_hundred_may_change(changed, passes):
    new = logits(500)
    new[:changed, 1] += 4
    found = judge(logits(500), new, ["classify"])
    assert (found.passed, found.too_few) == (passes, "")
    assert f"{changed} of 500 clear ones changed" in found.figure


@pytest.mark.parametrize(
    ("lead", "noise", "passes"), [(3, 0.1, True), (3, 0.6, False), (1, 0.25, False)]
)
def test_few_labels_that_all_stay_are_judged_by_their_noise(lead, noise, passes):
    old = logits(16, lead)
    new = old + rows(3, noise, old.shape)
    new[:, 0] = np.maximum(new[:, 0], new[:, 1:].max(1) + 0.01)
    found = judge(old, new, ["classify"])
    assert found.passed == passes and found.too_few == "16 clear labels, where it takes 100"


def heads(count=30):
    """Rows of centre, size and two scores, with one object that two anchors see."""
    head = np.zeros((count, 1200, 6))
    head[..., :4] = np.random.default_rng(0).uniform(40, 300, (count, 1200, 4))
    head[:, 0, 4], head[:, 1] = np.linspace(0.6, 0.9, count), head[:, 0]
    head[:, 1, 4] = 0.5
    return head


def test_a_raw_score_that_nms_drops_does_not_fail_a_detector():
    new = heads()
    new[3, 1, 4] = 0.3
    assert judge(heads(), new, ["detect"]).figure.startswith("AP 1.000 on 30 detections")
    assert judge(heads(), new, ["detect"]).passed
    assert not judge(heads(), new, ["detect"], limits=POOLED.__class__(0.1)).passed


@pytest.mark.parametrize(
    ("where", "change", "figure"),
    [
        (np.s_[:3, :2, 4], lambda x: 0 * x, "AP 0.900"),
        # An overlap of 0.8264 passes seven of the ten thresholds.
        (np.s_[:, :2, 2:4], lambda x: 1.1 * x, "AP 0.700"),
        (np.s_[:, :2, 4:], lambda x: x[..., ::-1], "AP 0.000"),
        (np.s_[:, :2, 4], lambda x: x - 0.2, "AP 1.000"),
    ],
)
def test_lost_moved_relabelled_or_faded_detections_fail(where, change, figure):
    new = heads()
    new[where] = change(new[where])
    found = judge(heads(), new, ["detect"])
    assert not found.passed and found.figure.startswith(figure)


@pytest.mark.parametrize(("pages", "figure", "passes"), [(1, "0.975", True), (3, "0.925", False)])
def test_masks_are_pooled_over_the_pages(pages, figure, passes):
    old = np.zeros((10, 1, 64, 64))
    old[..., :32, :32] = 1
    new = old.copy()
    new[:pages, :, :16, :16] = 0
    found = judge(old, new, ["segment"])
    assert found.passed == passes and figure in found.figure


def test_a_thin_class_cannot_vanish():
    old = np.zeros((8, 2, 64, 64))
    old[:, 0], old[:, 1, :2] = 1, 1
    assert not judge(old, old * np.array([1, 0])[:, None, None], ["segment"]).passed


NORM = {"body": "y = LayerNormalization(x, g)", "g": np.ones(64, "f")}
TOKENS = rows(shape=(8, 12, 64)) + rows(1, shape=(8, 1, 64))


@pytest.mark.parametrize(("spoiled", "passes"), [(np.s_[:, 8:], True), (np.s_[:, :4], False)])
def test_hidden_states_are_pooled_without_their_padding(spoiled, passes):
    new, mask = TOKENS.copy(), (np.arange(12) < 8).astype(np.int64)[None]
    new[spoiled] = 0
    feeds = [{"x": each[None], "types": 1 - mask, "mask": mask} for each in TOKENS]
    found = judge(TOKENS, new, [], feeds, **NORM)
    assert (found.task, found.passed) == ("embed", passes)


@pytest.mark.parametrize(
    "change", [lambda x: np.concatenate([x[:, :1], x[:, :0:-1]], 1), lambda x: x / 2]
)
def test_tokens_that_only_pool_alike_fail(change):
    found = judge(TOKENS, change(TOKENS), [], **NORM)
    assert not found.passed and "mean cosine 1.0000" in found.figure


@pytest.mark.parametrize(("lines", "passes"), [(1, True), (5, False)])
def test_one_character_in_a_hundred_may_change(lines, passes):
    frames = np.tile([0, 3, 0, 5, 0, 7, 0, 9], (50, 2))
    wrong = frames.copy()
    wrong[:lines, 1] = 4
    found = judge(*(10 * np.eye(12)[each] for each in (frames, wrong)), ["ctc"])
    assert found.passed == passes and f"{lines} of 400 characters" in found.figure
