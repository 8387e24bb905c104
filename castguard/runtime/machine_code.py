"""Write a loop in LLVM's IR and compile it for this CPU, where NumPy would need many passes."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from llvmlite import binding, ir

INT, WORD, FLOAT = ir.IntType(64), ir.IntType(32), ir.FloatType()


class Function(ir.IRBuilder):  # type: ignore[misc]
    """A function of 64-bit integers, such as addresses, that returns a float. It frees the GIL."""

    arguments: int

    def __init__(self, uses_extensions: bool) -> None:
        """It is for this CPU if it `uses_extensions`, and else for any of its architecture."""
        kind = ir.FunctionType(FLOAT, [INT] * self.arguments)
        super().__init__(ir.Function(ir.Module(), kind, "run").append_basic_block())
        self.target = binding.Target.from_default_triple()
        self.features = binding.get_host_cpu_features().flatten() if uses_extensions else ""
        self.ret(self.write(*self.function.args))
        cpu = binding.get_host_cpu_name() if uses_extensions else ""
        machine = self.target.create_target_machine(cpu, self.features, jit=True)
        module = binding.parse_assembly(str(self.module))
        self._engine = binding.create_mcjit_compiler(module, machine)
        self._engine.finalize_object()
        signature = ctypes.CFUNCTYPE(ctypes.c_float, *[ctypes.c_int64] * self.arguments)
        self.run: Callable[..., float] = signature(self._engine.get_function_address("run"))

    def write(self, *arguments: Any) -> Any:
        """Write the body, and return its result."""
        raise NotImplementedError

    def loop(
        self, start: Any, end: Any, step: Any, body: Callable[..., Any], values: Sequence[Any] = ()
    ) -> list[Any]:
        """Run `values = body(index, *values)` over a range, and return the last values."""
        before, test = self.block, self.append_basic_block()
        inside, after = self.append_basic_block(), self.append_basic_block()
        self.branch(test)
        self.position_at_end(test)
        carried = [self.phi(each.type) for each in (start, *values)]
        self.cbranch(self.icmp_signed("<", carried[0], end), inside, after)
        self.position_at_end(inside)
        following = [self.add(carried[0], step), *(body(*carried) or ())]
        for phi, first, later in zip(carried, (start, *values), following, strict=True):
            phi.add_incoming(first, before)
            phi.add_incoming(later, self.block)
        self.branch(test)
        self.position_at_end(after)
        return carried[1:]

    def at(self, address: Any, index: Any, kind: Any = FLOAT) -> Any:
        return self.gep(self.inttoptr(address, ir.PointerType()), [index], source_etype=kind)

    def read(self, place: Any, kind: Any = FLOAT) -> Any:
        return self.load(place, typ=kind, align=4)

    def lanes(self, vector: Any) -> list[Any]:
        return [self.extract_element(vector, INT(lane)) for lane in range(vector.type.count)]

    def spread(self, value: Any, kind: Any) -> Any:
        """Return a vector of this `kind` with `value` in each lane."""
        vector = self.insert_element(kind(None), value, INT(0))
        return self.shuffle_vector(vector, vector, like(kind, WORD)(None))

    def masked(self, value: Any, bits: int) -> Any:
        words = like(value.type, WORD)
        return self.bitcast(self.and_(self.bitcast(value, words), words(bits)), value.type)

    def larger(self, first: Any, second: Any) -> Any:
        """Return the larger float, or `second` if `first` is NaN."""
        return self.select(self.fcmp_ordered(">", first, second), first, second)

    def smaller(self, first: Any, second: Any) -> Any:
        return self.select(self.fcmp_ordered("<", first, second), first, second)


@cache
def compiled(function: type[Function], uses_extensions: bool = True) -> Callable[..., float]:
    """Compile a function once. That takes a few hundredths of a second."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    # The code lives as long as its writer.
    writer = function(uses_extensions)
    return lambda *arguments: writer.run(*arguments)


def like(kind: Any, element: Any) -> Any:
    """Return a vector of `element` as long as `kind`, or `element` if `kind` is no vector."""
    return ir.VectorType(element, kind.count) if isinstance(kind, ir.VectorType) else element
