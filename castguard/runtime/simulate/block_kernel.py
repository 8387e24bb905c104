"""The machine code of `block_sums`: a matrix product that rounds its running sums to FP16.

No BLAS does this, and NumPy would take twenty times as long as one. LLVM compiles these loops for
this CPU in a few hundredths of a second. As in a BLAS, a tile of sums stays in vector registers.
"""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

from llvmlite import binding, ir

# A tile of the result. One task is a strip of tiles, for which the right operand is packed once.
_ROWS, COLUMNS, STRIP_ROWS = 6, 16, 384

_INT, _FLOAT, _POINTER = ir.IntType(64), ir.FloatType(), ir.PointerType()
_VECTOR = ir.VectorType(_FLOAT, COLUMNS)
# FP16's step is the same for all values below the first, and those from the second overflow.
_LEAST_POWER, _MOST_POWER = 2.0**-14, 2.0**16
# Times a power of two, it gives a number whose last bit is FP16's step at that power.
_SHIFT = 1.5 * 2**13
# It takes FP16's overflow to FP32's.
_UP = 2.0**112


class Product(NamedTuple):
    """The arguments of `add_strips`: addresses, then counts. The loops check no index.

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
    first_strip: Any
    end_strip: Any


class Compiled(NamedTuple):
    # Takes the fields of a `Product`, and returns the largest magnitude that any sum had.
    add_strips: Callable[..., float]
    # Rounds FP32 values in place. Takes their address, and their number, which is at least 1.
    round_values: Callable[[int, int], None]
    # It owns the code.
    engine: Any


@cache
def compiled(uses_extensions: bool = True) -> Compiled:
    """Compile the loops for this CPU, or for any CPU of its architecture."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_default_triple()
    features = binding.get_host_cpu_features().flatten() if uses_extensions else ""
    cpu = binding.get_host_cpu_name() if uses_extensions else ""
    converts = "+f16c" in features or target.name in ("aarch64", "arm64")
    module = ir.Module()
    _Writer(module, "add_strips", _FLOAT, len(Product._fields), converts).add_strips()
    _Writer(module, "round_values", ir.VoidType(), 2, converts).round_values()
    machine = target.create_target_machine(cpu, features, jit=True)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(str(module)), machine)
    engine.finalize_object()

    def function(name: str, result: Any, arguments: int) -> Any:
        kind = ctypes.CFUNCTYPE(result, *[ctypes.c_int64] * arguments)
        return kind(engine.get_function_address(name))

    add_strips = function("add_strips", ctypes.c_float, len(Product._fields))
    return Compiled(add_strips, function("round_values", None, 2), engine)


class _Writer(ir.IRBuilder):  # type: ignore[misc]
    """Writes one function of 64-bit integers. If the CPU `converts`, it has FP16 Casts."""

    def __init__(self, module: Any, name: str, result: Any, arguments: int, converts: bool) -> None:
        function = ir.Function(module, ir.FunctionType(result, [_INT] * arguments), name)
        super().__init__(function.append_basic_block())
        self._converts = converts

    def add_strips(self) -> None:
        p = Product(*self.function.args)
        down, across = self._count(p.height, STRIP_ROWS), self._count(p.width, COLUMNS)

        def strip(number: Any, peaks: Any) -> list[Any]:
            rest, left = (
                self.udiv(number, across),
                self.mul(self.urem(number, across), _INT(COLUMNS)),
            )
            n, top = self.udiv(rest, down), self.mul(self.urem(rest, down), _INT(STRIP_ROWS))
            self._pack(p, n, self._indices(left, COLUMNS, p.width))

            def tile(first: Any, peaks: Any) -> list[Any]:
                rows = self._indices(first, _ROWS, p.height)
                starts = (self.mul(self.add(self.mul(n, p.height), i), across) for i in rows)
                places = [self._at(self._moved(p.sums, left), i, _VECTOR) for i in starts]
                return self._add_tile(p, n, rows, places, peaks)

            bottom = self._least(self.add(top, _INT(STRIP_ROWS)), p.height)
            return self._loop(top, bottom, _INT(_ROWS), tile, [peaks])

        (peaks,) = self._loop(p.first_strip, p.end_strip, _INT(1), strip, [_VECTOR(0.0)])
        peak = _FLOAT(0)
        for lane in range(COLUMNS):
            peak = self._larger(self.extract_element(peaks, _INT(lane)), peak)
        self.ret(peak)

    def _pack(self, p: Product, n: Any, columns: list[Any]) -> None:
        """Copy these columns of the right operand into the panel."""
        matrix = self._moved(p.b_memory, self._entry(p.b_starts, n))
        offsets = [self._entry(p.b_columns, j) for j in columns]
        is_run = ir.IntType(1)(1)
        for lane, offset in enumerate(offsets):
            is_run = self.and_(
                is_run, self.icmp_signed("==", self.sub(offset, offsets[0]), _INT(lane))
            )

        def copy_run(k: Any) -> list[Any]:
            row = self._at(self._moved(matrix, self._entry(p.b_rows, k)), offsets[0], _FLOAT)
            self.store(self._read(row, _VECTOR), self._at(p.panel, k, _VECTOR), align=4)
            return []

        def gather(k: Any) -> list[Any]:
            row, values = self._moved(matrix, self._entry(p.b_rows, k)), _VECTOR(0.0)
            for lane, offset in enumerate(offsets):
                value = self._read(self._at(row, offset, _FLOAT), _FLOAT)
                values = self.insert_element(values, value, _INT(lane))
            self.store(values, self._at(p.panel, k, _VECTOR), align=4)
            return []

        with self.if_else(is_run) as branches:
            for branch, copy in zip(branches, (copy_run, gather), strict=True):
                with branch:
                    self._loop(_INT(0), p.depth, _INT(1), copy)

    def _add_tile(self, p: Product, n: Any, rows: list[Any], places: list[Any], peaks: Any) -> Any:
        """Add these rows times the panel to the sums at `places`. Returns the new peaks."""
        matrix = self._moved(p.a_memory, self._entry(p.a_starts, n))
        lefts = [self._moved(matrix, self._entry(p.a_rows, i)) for i in rows]

        def add_term(k: Any, *sums: Any) -> list[Any]:
            column, right = (
                self._entry(p.a_columns, k),
                self._read(self._at(p.panel, k, _VECTOR), _VECTOR),
            )
            factors = (
                self._spread(self._read(self._at(row, column, _FLOAT), _FLOAT)) for row in lefts
            )
            terms = [self.fmul(factor, right, flags=["contract"]) for factor in factors]
            return [self.fadd(*pair, flags=["contract"]) for pair in zip(sums, terms, strict=True)]

        def add_block(first: Any, peaks: Any, *sums: Any) -> list[Any]:
            end = self._least(self.add(first, p.block), p.depth)
            rounded = list(map(self._to_fp16, self._loop(first, end, _INT(1), add_term, sums)))
            largest = _VECTOR(0.0)
            for each in rounded:
                largest = self._larger(self._masked(each, 0x7FFFFFFF), largest)
            return [self._larger(largest, peaks), *rounded]

        earlier = [self._read(place, _VECTOR) for place in places]
        peaks, *sums = self._loop(_INT(0), p.depth, p.block, add_block, [peaks, *earlier])
        for each, place in zip(sums, places, strict=True):
            self.store(each, place, align=4)
        return [peaks]

    def round_values(self) -> None:
        address, count = self.function.args
        whole = self.and_(count, _INT(-COLUMNS))
        for start, end, kind in (_INT(0), whole, _VECTOR), (whole, count, _FLOAT):

            def round_one(index: Any, kind: Any = kind) -> list[Any]:
                place = self._at(address, index, _FLOAT)
                self.store(self._to_fp16(self._read(place, kind)), place, align=4)
                return []

            with self.if_then(self.icmp_signed("<", start, end)):
                self._loop(start, end, _INT(COLUMNS if kind is _VECTOR else 1), round_one)
        self.ret_void()

    def _to_fp16(self, value: Any) -> Any:
        """Return the nearest FP16 value, in FP32."""
        kind = value.type
        if self._converts:
            return self.fpext(self.fptrunc(value, _like(kind, ir.HalfType())), kind)
        power = self._larger(self._masked(value, 0x7F800000), kind(_LEAST_POWER))
        power = self.select(
            self.fcmp_ordered("<", power, kind(_MOST_POWER)), power, kind(_MOST_POWER)
        )
        shift, words = self.fmul(power, kind(_SHIFT)), _like(kind, ir.IntType(32))
        rounded = self.fmul(
            self.fmul(self.fsub(self.fadd(value, shift), shift), kind(_UP)), kind(1 / _UP)
        )
        # A negative value that rounds to zero keeps its sign.
        parts = (self.bitcast(each, words) for each in (rounded, self._masked(value, 1 << 31)))
        return self.bitcast(self.or_(*parts), kind)

    def _loop(
        self, start: Any, end: Any, step: Any, body: Callable[..., Any], values: Sequence[Any] = ()
    ) -> list[Any]:
        """Run `values = body(index, *values)` for a range that is not empty, and return them."""
        before, inside, after = self.block, self.append_basic_block(), self.append_basic_block()
        self.branch(inside)
        self.position_at_end(inside)
        carried = [self.phi(each.type) for each in (start, *values)]
        results = [*body(*carried)]
        following = self.add(carried[0], step)
        for phi, first, later in zip(carried, (start, *values), (following, *results), strict=True):
            phi.add_incoming(first, before)
            phi.add_incoming(later, self.block)
        self.cbranch(self.icmp_signed("<", following, end), inside, after)
        self.position_at_end(after)
        return results

    def _indices(self, first: Any, count: int, size: Any) -> list[Any]:
        """Return consecutive indices. Past the edge the last repeats, and gives the same sums."""
        last = self.sub(size, _INT(1))
        return [self._least(self.add(first, _INT(index)), last) for index in range(count)]

    def _count(self, size: Any, part: int) -> Any:
        return self.udiv(self.add(size, _INT(part - 1)), _INT(part))

    def _at(self, address: Any, index: Any, kind: Any) -> Any:
        return self.gep(self.inttoptr(address, _POINTER), [index], source_etype=kind)

    def _moved(self, address: Any, floats: Any) -> Any:
        return self.add(address, self.mul(floats, _INT(4)))

    def _read(self, place: Any, kind: Any) -> Any:
        return self.load(place, typ=kind, align=4)

    def _entry(self, table: Any, index: Any) -> Any:
        return self._read(self._at(table, index, _INT), _INT)

    def _spread(self, value: Any) -> Any:
        vector = self.insert_element(_VECTOR(0.0), value, _INT(0))
        return self.shuffle_vector(vector, vector, _like(_VECTOR, ir.IntType(32))(0))

    def _masked(self, value: Any, bits: int) -> Any:
        words = _like(value.type, ir.IntType(32))
        return self.bitcast(self.and_(self.bitcast(value, words), words(bits)), value.type)

    def _least(self, first: Any, second: Any) -> Any:
        return self.select(self.icmp_signed("<", first, second), first, second)

    def _larger(self, first: Any, second: Any) -> Any:
        """Return the larger, or `second` if `first` is NaN."""
        return self.select(self.fcmp_ordered(">", first, second), first, second)


def _like(kind: Any, element: Any) -> Any:
    """Return the vector of `element` if `kind` is a vector, and else `element`."""
    return ir.VectorType(element, COLUMNS) if kind == _VECTOR else element
