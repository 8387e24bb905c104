"""Multiply matrices as a GPU with an FP16 accumulator does.

A tensor core adds a block of exact products to its running sum, and rounds that sum to FP16.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from castguard.base.dtypes import FP32, Array
from castguard.base.threads import in_parts
from castguard.runtime.machine_code import compiled
from castguard.runtime.simulate.block_kernel import COLUMNS, ROWS, AddStrips, RoundValues

# Fewer products, or roundings, do not pay for waking a thread.
_WORTH_A_THREAD, _ROUNDINGS_WORTH_A_THREAD = 2**21, 2**19
# So many rows of the left operand stay in the cache while the panels go by.
_MOST_STRIP_ROWS = 384


class _Offsets(NamedTuple):
    """Where a stack of matrices lies in a view: element (n, i, j) is at the sum of the three."""

    starts: Array
    rows: Array
    columns: Array


def add_products(sums: Array, left: Array, right: Array, block: int) -> float:
    """Add `left @ right` to `sums`, rounding after each `block` of products. Return the peak sum.

    `sums` is (*batch, M, N) and contiguous. The operands may be any FP32 views whose axes after
    the batch flatten to (M, K) and (K, N), such as the windows of an image.
    """
    *batch, rows, columns = sums.shape
    if not (sums.size and left.size):
        return 0.0
    a = _offsets(left.shape, left.strides, len(batch), rows)
    b = _offsets(right.shape, right.strides, len(batch), len(a.columns))
    fits = {len(a.starts), len(b.starts)} == {math.prod(batch)} and len(b.columns) == columns
    if not fits or {sums.dtype, left.dtype, right.dtype} != {FP32}:
        raise ValueError(f"cannot multiply {left.shape} by {right.shape}")
    stack = sums.reshape(-1, rows, columns)
    if columns < min(rows, COLUMNS):
        # Much of each tile would be empty, so compute the transpose.
        b, a = (each._replace(rows=each.columns, columns=each.rows) for each in (a, b))
        stack, left, right = stack.mT, right, left
    _, height, width = stack.shape
    padded = stack
    if width % COLUMNS or not stack.flags.c_contiguous:
        padded = np.empty((len(stack), height, width + -width % COLUMNS), FP32)
        padded[..., :width], padded[..., width:] = stack, stack[..., -1:]
    addresses = [each.ctypes.data for each in (padded, left, *a, right, *b)]
    # Strips of equal height give each thread equal work.
    down = math.ceil(height / _MOST_STRIP_ROWS)
    strip_rows = ROWS * math.ceil(height / down / ROWS)
    sizes, add_strips = (height, len(b.rows), width, block, strip_rows), compiled(AddStrips)

    def add(strips: slice) -> float:
        panel = np.empty((len(b.rows), COLUMNS), FP32)
        return add_strips(*addresses, panel.ctypes.data, *sizes, strips.start, strips.stop)

    strips = len(stack) * math.ceil(height / strip_rows) * math.ceil(width / COLUMNS)
    peak = max(in_parts(add, strips, sums.size * len(b.rows) // _WORTH_A_THREAD))
    if padded is not stack:
        stack[...] = padded[..., :width]
    return peak


def round_to_fp16(flat: Array) -> None:
    """Round contiguous FP32 values in place."""
    run, parts = compiled(RoundValues), flat.size // _ROUNDINGS_WORTH_A_THREAD
    in_parts(lambda part: run(flat[part].ctypes.data, part.stop - part.start), flat.size, parts)


@lru_cache(maxsize=128)
def _offsets(shape: tuple[int, ...], strides: tuple[int, ...], batch: int, rows: int) -> _Offsets:
    """Return the offsets of a view with that many `batch` axes, in elements."""
    sizes = [math.prod(shape[batch:end]) for end in range(batch, len(shape) + 1)]
    split, offsets = batch + sizes.index(rows), []
    for axes in (range(batch), range(batch, split), range(split, len(shape))):
        flat = np.zeros(1, np.int64)
        for axis in axes:
            along = np.arange(shape[axis], dtype=np.int64) * (strides[axis] // FP32.itemsize)
            flat = np.add.outer(flat, along).reshape(-1)
        offsets.append(flat)
    return _Offsets(*offsets)
