"""Take all the statistics of FP32 values in one pass. NumPy needs ten, and most of a run's time."""

import math
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from castguard.base.dtypes import Array
from castguard.runtime.machine_code import FLOAT, INT, WORD, Function, compiled, like

_DOUBLE, _VECTOR = ir.DoubleType(), ir.VectorType(FLOAT, 8)
# Neighbours often share an exponent, and would wait for each other at one counter.
_HISTOGRAMS = 4


class Sweep(NamedTuple):
    """The sums are of differences from the first value. Only `exponents` holds with NaN or Inf."""

    minimum: float
    maximum: float
    smallest_nonzero: float
    zeros: float
    total: float
    squares: float
    # By FP32 exponent field.
    exponents: Array


def sweep(values: Array) -> Sweep:
    """Return the statistics of 1 to 2**24 contiguous FP32 values."""
    counts, figures = np.zeros((_HISTOGRAMS, 256), np.int32), np.empty(6)
    compiled(_Sweeper)(values.ctypes.data, values.size, counts.ctypes.data, figures.ctypes.data)
    return Sweep._make([*figures.tolist(), counts.sum(0, np.int32)])


class _Sweeper(Function):
    arguments = 4

    def write(self, *arguments: Any) -> Any:
        address, count, counts, figures = arguments
        first = self.fpext(self.read(self.at(address, INT(0))), _DOUBLE)
        joins = (self.smaller, self.larger, self.smaller, self.fadd, self.fadd, self.fadd)

        def add(kind: Any, index: Any, *so_far: Any) -> list[Any]:
            for lane in range(getattr(kind, "count", 1)):
                bits = self.read(self.at(address, self.add(index, INT(lane))), WORD)
                field = self.zext(self.and_(self.lshr(bits, WORD(23)), WORD(255)), INT)
                counter = self.at(counts, self.add(field, INT(lane % _HISTOGRAMS * 256)), WORD)
                self.store(self.add(self.read(counter, WORD), WORD(1)), counter)
            value, wide = self.read(self.at(address, index), kind), like(kind, _DOUBLE)
            is_zero = self.fcmp_ordered("==", value, kind(0.0))
            nonzero = self.select(is_zero, kind(math.inf), self.masked(value, 0x7FFFFFFF))
            zeros = self.select(is_zero, kind(1.0), kind(0.0))
            origin = first if kind is FLOAT else self.spread(first, wide)
            step = self.fsub(self.fpext(value, wide), origin)
            new = (value, value, nonzero, zeros, step, self.fmul(step, step))
            return [join(*pair) for join, *pair in zip(joins, new, so_far, strict=True)]

        start = [_VECTOR(each) for each in (math.inf, -math.inf, math.inf, 0.0)]
        start += [like(_VECTOR, _DOUBLE)(0.0)] * 2
        whole = self.and_(count, INT(-_VECTOR.count))
        vectors = self.loop(INT(0), whole, INT(_VECTOR.count), partial(add, _VECTOR), start)
        found = list(map(reduce, joins, map(self.lanes, vectors)))
        for index, each in enumerate(self.loop(whole, count, INT(1), partial(add, FLOAT), found)):
            self.store(self.fpext(each, _DOUBLE), self.at(figures, INT(index), _DOUBLE))
        return FLOAT(0)
