"""Detectors as they are exported: each forgives what rounding does, and fails real damage."""

import numpy as np
import pytest

from graphs import graph_of, rows, weights
from verdicts import changed, judged, rounded, times

F = np.float32
HEAD = "a = MatMul(x, B) u = Sigmoid(a) b = Mul(u, pixels) c = MatMul(x, S) d = Add(c, rare) s = Sigmoid(d)"
CONSTANTS = {
    "B": weights(1, shape=(32, 4)),
    "S": weights(2, 2, (32, 3)),
    "K": weights(3, shape=(32, 6)),
    "pixels": F(640),
    "rare": F(-5),
    "last": np.array([-1]),
    "zero": np.array([0]),
    "one": np.array([1]),
    "two": np.array(2),
    "most": np.array([99]),
    "overlap": F([0.5]),
    "least": F([0.3]),
}
IMAGE = {"image": np.zeros((1, 3, 64, 64), F)}
FEEDS = [{"x": rows(seed, shape=(1, 200, 32))} | IMAGE for seed in range(3)]
BLANK = {"x": np.zeros((1, 200, 32), F)} | IMAGE
# Leaves the boxes `kept`, their scores `sure`, and their anchors `j`.
NMS = """m = ReduceMax(s, last) t = Transpose<perm=[0,2,1]>(m) i = NonMaxSuppression(b, t, most, overlap, least)
    j = Gather<axis=1>(i, two) q = Squeeze(b, zero) kept = Gather(q, j) f = Reshape(m, last) sure = Gather(f, j)"""


def detector(tail, outputs="float[] y", **constants):
    text = f"(float[N,200,32] x, float[1,3,64,64] image) => ({outputs}) {{ {HEAD} {tail} }}"
    return graph_of(text, **CONSTANTS | constants)


def plus(where, amount, name="y"):
    return changed(name, where, lambda values: values + amount)


def is_forgiven(graph, damage=rounded, feeds=FEEDS):
    verdict = judged(graph, feeds, damage)
    return verdict.passed and any(each.task == "detect" for each in verdict.outputs)


def fails(graph, damage, feeds=FEEDS):
    return not judged(graph, feeds, damage).passed


def without(pick):
    return lambda outputs: {n: v[~pick(outputs["sure"])] for n, v in outputs.items()}


def test_classes_count_only_where_there_is_an_object():
    graph = detector(
        "o = ReduceMax(s, last) k = MatMul(x, K) l = Sigmoid(k) y = Concat<axis=2>(b, o, l)"
    )

    def stray(outputs):
        outputs["y"][outputs["y"][..., 4] < 0.1, 5:] = 0.9
        return outputs

    assert is_forgiven(graph, stray)
    assert fails(graph, times(0.8, where=np.s_[..., 4])) and fails(
        graph, times(0.8, where=np.s_[..., 5:])
    )


def test_a_rare_first_class_is_no_objectness():
    graph = detector("y = Concat<axis=2>(b, s)", rare=F([-5.5, -3.5, -3.5]))

    def lose_the_others(outputs):
        outputs["y"][outputs["y"][..., 4] < 0.1, 5:] = 0
        return outputs

    assert is_forgiven(graph) and fails(graph, lose_the_others)


@pytest.mark.parametrize(("boxes", "pixel"), [("b", 1), ("u", 1 / 640)])
def test_heads_may_be_stacked_and_images_batched(boxes, pixel):
    graph = detector(
        f"""n = Neg(a) v = Sigmoid(n) w = {"Mul(v, pixels)" if boxes == "b" else "Identity(v)"} e = Sub(rare, c) r = Sigmoid(e)
        g = Concat<axis=2>({boxes}, s) h = Concat<axis=2>(w, r) y = Concat<axis=1>(g, h)"""
    )
    feeds = [{"x": rows(shape=(4, 200, 32))} | IMAGE]
    assert is_forgiven(graph, feeds=feeds)
    assert fails(graph, plus(np.s_[3, 200:, 0], 12 * pixel), feeds)


@pytest.mark.parametrize("label", ["l = Cast<to=1>(n)", "z = Cast<to=1>(n) l = Floor(z)"])
@pytest.mark.parametrize("count", [5, 30])
def test_the_best_rows_with_a_float_label(label, count):
    graph = detector(
        f"""o = Concat<axis=2>(b, s) p, e = Split<axis=2>(o, sizes) m = Flatten(e) v, i = TopK(m, count)
        r = Div(i, three) k = Mod(i, three) j = Add(k, first) n = Unsqueeze(j, last) {label}
        q = Squeeze(p, zero) g = Gather(q, r) w = Unsqueeze(v, last) y = Concat<axis=2>(g, w, l)""",
        sizes=np.array([4, 3]),
        count=np.array([count]),
        three=np.array(3),
        first=np.array(70),
    )
    assert is_forgiven(graph) and is_forgiven(graph, plus(np.s_[:, -1, :4], 300))
    assert fails(graph, plus(np.s_[:, 0, 5], 1)) and fails(graph, plus(np.s_[..., :4], 12))
    assert fails(graph, times(0.8, where=np.s_[..., 4]))


def test_rows_of_equal_score_cannot_all_be_near_ties():
    graph = detector(
        "m = ReduceMax<keepdims=0>(s, last) sure, i = TopK(m, count) q = Squeeze(b, zero) kept = Gather(q, i)",
        "float[] kept, float[] sure",
        count=np.array([12]),
        rare=F(4),
    )
    assert is_forgiven(graph) and fails(graph, plus(..., 12, "kept"))


def test_offsets_from_anchors_are_judged_by_their_own_size():
    graph = detector(
        "offsets = Mul(a, five) e = Add(c, empty) p = Softmax(e)",
        "float[] offsets, float[] p",
        five=F(5),
        empty=F([5, 0, 0]),
    )
    assert is_forgiven(graph, times(1.002, "offsets"))
    assert fails(graph, times(1.05, "offsets")) and fails(graph, times(0.8, "p"))


@pytest.mark.parametrize("kind", ["int64", "float"])
def test_labels_and_masks_follow_their_rows(kind):
    graph = detector(
        f"""{NMS} g = ArgMax<axis=2, keepdims=0>(s) h = Reshape(g, last) l = Gather(h, j) labels = Cast<to={7 if kind == "int64" else 1}>(l)
        k = MatMul(x, K) o = Squeeze(k, zero) e = Gather(o, j) masks = Reshape(e, square) count = Shape(j)""",
        f"float[] kept, {kind}[] labels, float[] sure, float[] masks, int64[1] count",
        square=np.array([-1, 1, 2, 3]),
    )
    feeds = [BLANK, *FEEDS]

    def fewer(outputs):
        del outputs["count"]
        left = without(lambda scores: scores < 0.325)(outputs)
        return {n: v[::-1] for n, v in left.items()} | {"count": np.array([len(left["sure"])])}

    assert is_forgiven(graph, fewer, feeds)
    for damage in (plus(..., 1, "labels"), times(0.9, "masks"), plus(..., 1, "count")):
        assert fails(graph, damage, feeds)


def test_a_batch_of_one_with_as_many_rows_as_it_found():
    graph = detector(
        f"{NMS} boxes = Unsqueeze(kept, zero) scores = Unsqueeze(sure, zero)",
        "float[] scores, float[] boxes",
    )
    assert is_forgiven(graph, feeds=[BLANK, *FEEDS]) and judged(graph, [BLANK], rounded).passed
    assert fails(graph, times(0.8, "scores"), [BLANK, *FEEDS])


def test_a_row_may_go_only_at_the_graphs_own_threshold():
    graph = detector(NMS, "float[] kept, float[] sure", rare=F(-150), S=30 * CONSTANTS["S"])
    assert is_forgiven(graph)
    assert fails(graph, without(lambda scores: scores == scores.min(initial=1)), FEEDS[1:])


@pytest.mark.parametrize(
    ("tail", "start"),
    [
        ("n = Gather<axis=1>(i, zero) z = Cast<to=1>(n) y = Concat<axis=1>(z, sorted, v)", 1),
        ("o = Concat<axis=1>(sorted, v) y = Pad(o, pads)", 0),
    ],
)
def test_one_table_after_an_nms(tail, start):
    graph = detector(
        f"{NMS} v = Unsqueeze(sure, last) sorted = MatMul(kept, corners) {tail}",
        pads=np.array([0, 0, 5, 0]),
        corners=np.triu(np.ones((4, 4), F)) / 2,
    )
    feeds = [BLANK, *FEEDS]
    assert is_forgiven(graph, lambda o: {"y": o["y"][np.abs(o["y"][:, -1] - 0.3) > 0.025]}, feeds)
    assert fails(graph, plus(np.s_[:, start + 3], 12), feeds)


def test_keypoints_and_mask_coefficients_count_on_detections():
    graph = detector(
        """k = MatMul(x, K) l = Sigmoid(k) xy, seen = Split<axis=2>(l, sizes) p = Mul(xy, pixels)
        y = Concat<axis=2>(b, s, p, seen, k)""",
        sizes=np.array([4, 2]),
    )

    def stray(outputs):
        outputs["y"][outputs["y"][..., 4:7].max(-1) < 0.1, 7:] *= 0.5
        return outputs

    assert is_forgiven(graph, stray) and is_forgiven(graph, plus(np.s_[..., 7:11], 1))
    assert fails(graph, plus(np.s_[..., 7], 12))
    assert fails(graph, times(0.8, where=np.s_[..., 11:13])) and fails(
        graph, times(0.8, where=np.s_[..., 13:])
    )


@pytest.mark.parametrize(
    ("tail", "outputs"),
    [("y = Concat<axis=2>(b, s)", "float[] y"), ("y = Identity(b)", "float[] y, float[] s")],
)
@pytest.mark.parametrize("why", ["no image", "every row scores"])
def test_a_regression_beside_a_confidence_is_no_detector(tail, outputs, why):
    graph = detector(tail, outputs, rare=F(-5 if why == "no image" else 1))
    feeds = [{"x": feed["x"]} for feed in FEEDS] if why == "no image" else FEEDS
    graph.inputs = graph.inputs[: len(feeds[0])]
    verdict = judged(graph, feeds, times(1.03, where=np.s_[..., :4]))
    assert not verdict.passed and not any(each.task for each in verdict.outputs)


def test_nan_among_fewer_detections_is_reported_as_nan():
    def damage(outputs):
        fewer = {name: values[:-1] for name, values in outputs.items()}
        return fewer | {"kept": fewer["kept"] * np.nan}

    verdict = judged(detector(NMS, "float[] kept, float[] sure"), FEEDS, damage)
    assert not verdict.passed and not verdict.worst.is_finite
