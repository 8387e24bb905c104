"""The compiled loops that add as an FP16 accumulator does, against plain NumPy."""

import os
from functools import partial

import numpy as np
import pytest

from castguard.runtime.simulate import block_sums
from castguard.runtime.simulate.block_sums import add_products, round_to_fp16
from graphs import error, rows

each_block = pytest.mark.parametrize("block", [1, 8, 16])


@pytest.fixture(autouse=True, params=[True, False], ids=["this-cpu", "any-cpu"])
def cpu(request, monkeypatch):
    monkeypatch.setattr(
        block_sums, "compiled", partial(block_sums.compiled, uses_extensions=request.param)
    )


def eighths(seed, shape):
    """FP32 holds every sum of these products exactly, and FP16 few of them."""
    return np.random.default_rng(seed).integers(-100, 100, shape).astype(np.float32) / 8


def in_numpy(a, b, block, start=0):
    """The sums and their peak, if each block of exact products is added and rounded once."""
    total, peak = start, 0
    for k in range(0, a.shape[-1], block):
        exact = a[..., k : k + block].astype(np.float64) @ b[..., k : k + block, :]
        with np.errstate(all="ignore"):
            total = (total + exact).astype(np.float16)
        peak = max(peak, float(abs(total).max()))
    return total.astype(np.float32), peak


def compiled(a, b, block, start=0):
    sums = np.full((*a.shape[:-1], b.shape[-1]), start, np.float32)
    return sums, add_products(sums, a, b, block)


def assert_as_in_numpy(*arguments):
    np.testing.assert_equal(compiled(*arguments), in_numpy(*arguments))


def assert_rounded_as_numpy_does(values):
    rounded = np.array(values, np.float32)
    with np.errstate(over="ignore"):
        expected = rounded.astype(np.float16).astype(np.float32)
    round_to_fp16(rounded)
    np.testing.assert_array_equal(rounded, expected)
    np.testing.assert_array_equal(np.signbit(rounded), np.signbit(expected))


def test_each_fp16_value_each_tie_and_their_neighbours_round_as_in_numpy():
    finite = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (finite + np.append(finite[1:], np.float32(65536))) / 2
    points = np.concatenate([finite, ties, -finite, -ties])
    for values in points, np.nextafter(points, np.inf), np.nextafter(points, -np.inf):
        assert_rounded_as_numpy_does(values)


def test_values_beyond_fp16_become_infinite_or_zero_and_nan_stays():
    powers = np.append(2.0 ** np.arange(-149, 128), [np.finfo(np.float32).max, np.inf, np.nan])
    assert_rounded_as_numpy_does([*powers, *-powers, *powers * 0.9999])


@each_block
@pytest.mark.parametrize(
    ("height", "depth", "width"),
    # A tile is 6 by 16, and a strip has 384 rows. A narrow result is computed transposed.
    [
        (1, 1, 1),
        (3, 7, 5),
        (384, 128, 64),
        (385, 129, 65),
        (255, 263, 130),
        (70, 41, 3),
        (300, 9, 1),
    ],
)
def test_a_product_of_any_size_is_rounded_after_each_block(block, height, depth, width):
    assert_as_in_numpy(eighths(1, (height, depth)), eighths(2, (depth, width)), block)


@each_block
@pytest.mark.parametrize("width", [2, 70])
def test_a_batch_goes_on_from_the_sums_that_it_is_given(block, width):
    a, b = eighths(1, (2, 3, 5, 37)), eighths(2, (2, 3, 37, width))
    assert_as_in_numpy(a, b, block, eighths(3, (2, 3, 5, width)))


@pytest.mark.parametrize(
    "view",
    [
        np.asfortranarray,
        lambda x: x[:, ::-1, ::-1],
        lambda x: np.repeat(x, 2, axis=-1)[..., 1::2],
        lambda x: np.broadcast_to(x[:1, :, :1], x.shape),
    ],
    ids=["transposed", "reversed", "strided", "broadcast"],
)
def test_an_operand_may_be_any_view(view):
    assert_as_in_numpy(view(eighths(1, (2, 9, 140))), view(eighths(2, (2, 140, 67))), 8)


@each_block
@pytest.mark.parametrize("cores", [1, 3, 64])
def test_the_sums_do_not_depend_on_the_number_of_cores(block, cores, monkeypatch):
    monkeypatch.setattr(block_sums, "_WORTH_A_THREAD", 1)
    monkeypatch.setattr(os, "cpu_count", lambda: cores)
    a, b = eighths(1, (2, 260, 40)), eighths(2, (2, 40, 70))
    # The peak is in the last tile.
    a[-1, -1], b[-1, :, -1] = 16, 16
    assert_as_in_numpy(a, b, block)


@each_block
def test_ordinary_fp16_operands_nearly_always_give_the_exact_result(block):
    """The loops add a block in FP32, so a sum within an FP32 step of a tie may go either way."""
    a, b = (rows(seed, shape=(96, 96)).astype(np.float16).astype(np.float32) for seed in (1, 2))
    sums, exact = compiled(a, b, block)[0], in_numpy(a, b, block)[0]
    assert (sums == exact).mean() > 0.99 and error(exact, sums) < error(a @ b, exact) / 10


@each_block
def test_a_sum_of_ones_stalls_once_a_block_is_half_a_step(block):
    ones = np.ones((1, 40_000), np.float32)
    assert compiled(ones, ones.T, block)[0] == 2048 * block


@each_block
def test_subnormal_sums_are_kept(block):
    a, b = eighths(1, (5, 50)) / 2**12, eighths(2, (50, 6)) / 2**13
    assert 0 < in_numpy(a, b, block)[1] < np.finfo(np.float16).tiny
    assert_as_in_numpy(a, b, block)


@pytest.mark.parametrize(("block", "found"), [(1, np.inf), (8, np.inf), (16, 0)])
def test_a_partial_sum_overflows_for_good_unless_it_cancels_within_its_block(block, found):
    a, b = np.float32([[100] * 8 + [-100] * 8]), np.full((16, 1), 100, np.float32)
    assert compiled(a, b, block) == (found, found)


@each_block
def test_nan_and_infinity_stay_in_their_own_rows(block):
    a, b = eighths(1, (5, 130)), abs(eighths(2, (130, 70))) + 1
    a[0, 3], a[1, 3], a[2, 3], a[2, 129] = np.nan, -np.inf, np.inf, -np.inf
    sums, peak = compiled(a, b, block)
    np.testing.assert_array_equal(sums[:3].T, [[np.nan, -np.inf, np.nan]] * 70)
    np.testing.assert_array_equal(sums[3:], in_numpy(a[3:], b, block)[0])
    assert peak == np.inf


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((2, 4, 6), (2, 5, 3)),
        ((2, 5, 5), (2, 5, 3)),
        ((2, 4, 5), (2, 5, 2)),
        ((2, 4, 5), (1, 5, 3)),
    ],
)
def test_operands_that_do_not_fit_the_sums_are_refused_before_the_loops(left, right):
    with pytest.raises(ValueError):
        add_products(np.zeros((2, 4, 3), np.float32), eighths(1, left), eighths(2, right), 8)


def test_operands_of_another_type_are_refused():
    with pytest.raises(ValueError):
        add_products(
            np.zeros((2, 2), np.float32), np.ones((2, 2), np.float16), eighths(1, (2, 2)), 8
        )
