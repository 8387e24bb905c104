"""Large outputs are compared in pieces, and long lists without meeting each pair of rows."""

import tracemalloc

import numpy as np
import pytest

from castguard.verify.selections import nearest
from graphs import graph_of, rows
from verdicts import changed, judged, rounded, verdict_on

ATTENTION = "(float[1,4,512,512] x) => (float[1,4,512,512] y) { y = Softmax(x) }"
SCORES = {"x": rows(scale=3, shape=(1, 4, 512, 512))}


@pytest.mark.parametrize("place", [(0, 0, 0, 0), (0, 2, 7, 300), (0, 3, 511, 511)])
def test_one_wrong_probability_shows_in_any_piece(place):
    verdict = judged(graph_of(ATTENTION), [SCORES], changed("y", place, lambda p: p + 0.06))
    assert verdict.budget_ratio == pytest.approx(2, rel=1e-4)


@pytest.mark.parametrize("options", [{}, {"task": ["tokens"]}, {"max_error": 0.01}])
def test_a_comparison_makes_no_stack_of_copies(options):
    graph, powers = graph_of(ATTENTION), np.exp(SCORES["x"])
    outputs = {"y": powers / powers.sum(-1, keepdims=True)}
    pairs = [(outputs, rounded(outputs))]
    tracemalloc.start()
    try:
        assert verdict_on(graph, pairs, **options).passed
        assert tracemalloc.get_traced_memory()[1] < 3 * powers.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("fields", [1, 2, 5, 40])
@pytest.mark.parametrize("noise", [1e-4, 0.3])
def test_rows_get_the_partners_that_a_full_search_gives(fields, noise):
    pool = rows(1, shape=(700, fields)).astype(float)
    moved = pool[::-1] + rows(2, noise, pool.shape)
    gaps = (((moved[:, None] - pool) / np.abs(pool).max(0)) ** 2).sum(-1)
    expected = np.zeros(len(pool), int)
    for row in np.argsort(gaps.min(1), kind="stable"):
        expected[row] = gaps[row].argmin()
        gaps[:, expected[row]] = np.inf
    assert (nearest(moved, pool)[0] == expected).all()
