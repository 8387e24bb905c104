"""The loops of `block_sums`: a matrix product that rounds its running sums to FP16.

No BLAS does this, and NumPy would take twenty times as long as one. As in a BLAS, a tile of sums
stays in vector registers.
"""

from functools import partial, reduce
from typing import Any, NamedTuple

from llvmlite import ir

from castguard.runtime.machine_code import FLOAT, INT, WORD, Function, like

# A tile of the result. The right operand is packed once for a strip of tiles.
ROWS, COLUMNS = 6, 16
_VECTOR = ir.VectorType(FLOAT, COLUMNS)

# FP16's step is the same for all values below the first, and those from the second overflow.
_LEAST_POWER, _MOST_POWER = 2.0**-14, 2.0**16
# Times a power of two, it gives a number whose last bit is FP16's step at that power.
_SHIFT = 1.5 * 2**13
# It takes FP16's overflow to FP32's.
_UP = 2.0**112


class Product(NamedTuple):
    """The arguments of `AddStrips`: addresses, then counts. The loops check no index.

    Element (n, i, j) of an operand is at `memory[starts[n] + rows[i] + columns[j]]`. The sums are
    contiguous, and `width` is padded there to whole tiles. `panel` is room for `depth` vectors.
    """

    sums: Any
    a_memory: Any
    a_starts: Any
    a_rows: Any
    a_columns: Any
    b_memory: Any
    b_starts: Any
    b_rows: Any
    b_columns: Any
    panel: Any
    height: Any
    depth: Any
    width: Any
    block: Any
    strip_rows: Any
    first_strip: Any
    end_strip: Any


class RoundValues(Function):
    """Rounds FP32 values to FP16 in place. It takes their address and their number."""

    arguments = 2

    def write(self, *arguments: Any) -> Any:
        address, count = arguments

        def round_one(kind: Any, index: Any) -> None:
            place = self.at(address, index)
            self.store(self.to_fp16(self.read(place, kind)), place, align=4)

        whole = self.and_(count, INT(-COLUMNS))
        self.loop(INT(0), whole, INT(COLUMNS), partial(round_one, _VECTOR))
        self.loop(whole, count, INT(1), partial(round_one, FLOAT))
        return FLOAT(0)

    def to_fp16(self, value: Any) -> Any:
        """Return the nearest FP16 value, in FP32. Not every CPU has an instruction for it."""
        kind, words = value.type, like(value.type, WORD)
        if "+f16c" in self.features or self.target.name in ("aarch64", "arm64"):
            return self.fpext(self.fptrunc(value, like(kind, ir.HalfType())), kind)
        power = self.larger(self.masked(value, 0x7F800000), kind(_LEAST_POWER))
        shift = self.fmul(self.smaller(power, kind(_MOST_POWER)), kind(_SHIFT))
        rounded = self.fsub(self.fadd(value, shift), shift)
        rounded = self.fmul(self.fmul(rounded, kind(_UP)), kind(1 / _UP))
        # A negative value that rounds to zero keeps its sign.
        parts = (self.bitcast(each, words) for each in (rounded, self.masked(value, 1 << 31)))
        return self.bitcast(self.or_(*parts), kind)


class AddStrips(RoundValues):
    """Adds some strips of a `Product`, and returns the largest magnitude that any sum had."""

    arguments = len(Product._fields)

    def write(self, *arguments: Any) -> Any:
        p = Product(*arguments)
        down = self.udiv(self.add(p.height, self.sub(p.strip_rows, INT(1))), p.strip_rows)
        across = self.udiv(self.add(p.width, INT(COLUMNS - 1)), INT(COLUMNS))

        def strip(number: Any, peaks: Any) -> list[Any]:
            rest = self.udiv(number, across)
            left = self.mul(self.urem(number, across), INT(COLUMNS))
            n, top = self.udiv(rest, down), self.mul(self.urem(rest, down), p.strip_rows)
            self._pack(p, n, self._indices(left, COLUMNS, p.width))

            def tile(first: Any, peaks: Any) -> list[Any]:
                rows = self._indices(first, ROWS, p.height)
                starts = (self.mul(self.add(self.mul(n, p.height), i), across) for i in rows)
                places = [self.at(self._moved(p.sums, left), i, _VECTOR) for i in starts]
                return [self._add_tile(p, n, rows, places, peaks)]

            bottom = self._least(self.add(top, p.strip_rows), p.height)
            return self.loop(top, bottom, INT(ROWS), tile, [peaks])

        (peaks,) = self.loop(p.first_strip, p.end_strip, INT(1), strip, [_VECTOR(0.0)])
        return reduce(self.larger, self.lanes(peaks))

    def _pack(self, p: Product, n: Any, columns: list[Any]) -> None:
        """Copy these columns of the right operand into the panel."""
        matrix = self._moved(p.b_memory, self._entry(p.b_starts, n))
        offsets = [self._entry(p.b_columns, j) for j in columns]
        adjacent = (self.add(offsets[0], INT(lane)) for lane in range(COLUMNS))
        is_run = reduce(self.and_, map(partial(self.icmp_signed, "=="), offsets, adjacent))

        def copy(as_one: bool, k: Any) -> None:
            row = self._moved(matrix, self._entry(p.b_rows, k))
            values = self.read(self.at(row, offsets[0]), _VECTOR) if as_one else _VECTOR(0.0)
            for lane, offset in enumerate(() if as_one else offsets):
                values = self.insert_element(values, self.read(self.at(row, offset)), INT(lane))
            self.store(values, self.at(p.panel, k, _VECTOR), align=4)

        with self.if_else(is_run) as branches:
            for branch, as_one in zip(branches, (True, False), strict=True):
                with branch:
                    self.loop(INT(0), p.depth, INT(1), partial(copy, as_one))

    def _add_tile(self, p: Product, n: Any, rows: list[Any], places: list[Any], peaks: Any) -> Any:
        """Add these rows times the panel to the sums at `places`. Returns the new peaks."""
        matrix = self._moved(p.a_memory, self._entry(p.a_starts, n))
        lefts = [self._moved(matrix, self._entry(p.a_rows, i)) for i in rows]

        def add_term(k: Any, *sums: Any) -> list[Any]:
            column = self._entry(p.a_columns, k)
            right = self.read(self.at(p.panel, k, _VECTOR), _VECTOR)
            factors = (self.spread(self.read(self.at(row, column)), _VECTOR) for row in lefts)
            terms = [self.fmul(factor, right, flags=["contract"]) for factor in factors]
            return [self.fadd(*pair, flags=["contract"]) for pair in zip(sums, terms, strict=True)]

        def add_block(first: Any, peaks: Any, *sums: Any) -> list[Any]:
            end = self._least(self.add(first, p.block), p.depth)
            rounded = list(map(self.to_fp16, self.loop(first, end, INT(1), add_term, sums)))
            largest = _VECTOR(0.0)
            for each in rounded:
                largest = self.larger(self.masked(each, 0x7FFFFFFF), largest)
            return [self.larger(largest, peaks), *rounded]

        earlier = [self.read(place, _VECTOR) for place in places]
        peaks, *sums = self.loop(INT(0), p.depth, p.block, add_block, [peaks, *earlier])
        for each, place in zip(sums, places, strict=True):
            self.store(each, place, align=4)
        return peaks

    def _indices(self, first: Any, count: int, size: Any) -> list[Any]:
        """Return consecutive indices. Past the edge the last repeats, and gives the same sums."""
        last = self.sub(size, INT(1))
        return [self._least(self.add(first, INT(index)), last) for index in range(count)]

    def _moved(self, address: Any, floats: Any) -> Any:
        return self.add(address, self.mul(floats, INT(4)))

    def _entry(self, table: Any, index: Any) -> Any:
        return self.read(self.at(table, index, INT), INT)

    def _least(self, first: Any, second: Any) -> Any:
        return self.select(self.icmp_signed("<", first, second), first, second)
