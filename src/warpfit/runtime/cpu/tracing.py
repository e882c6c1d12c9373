"""Write a loop's LLVM code by running Python on symbols, for sizes that are known when it compiles.

Small loops are unrolled whole, so their arrays live in registers. Numba's own unrolling stops
short of that.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from warpfit.runtime.cpu.lanes import WIDTH, emit_call, emit_exponent, emit_scaling

INDEX, DOUBLES = ir.IntType(64), ir.VectorType(ir.DoubleType(), WIDTH)


def _operator(for_reals: str, for_integers: str, reflected: bool = False) -> Callable[..., Any]:
    def apply(self: "Symbol", other: Any) -> Any:
        if isinstance(other, Complex):
            return NotImplemented
        pair = (self.code, self.coded(other))[:: -1 if reflected else 1]
        if self.code.type == DOUBLES:
            return self.of(getattr(self.builder, for_reals)(*pair, flags=["contract"]))
        return self.of(getattr(self.builder, for_integers)(*pair))

    return apply


@dataclass(frozen=True)
class Symbol:
    """An index, or a vector of float64 or of truth values. Numbers mix with it."""

    builder: ir.IRBuilder
    code: ir.Value

    __add__ = __radd__ = _operator("fadd", "add")
    __mul__ = __rmul__ = _operator("fmul", "mul")
    __sub__, __rsub__ = _operator("fsub", "sub"), _operator("fsub", "sub", reflected=True)
    __truediv__, __rtruediv__ = _operator("fdiv", ""), _operator("fdiv", "", reflected=True)
    __floordiv__, __mod__ = _operator("", "udiv"), _operator("", "urem")
    __or__ = _operator("", "or_")

    def of(self, code: ir.Value) -> "Symbol":
        return Symbol(self.builder, code)

    def coded(self, other: Any) -> ir.Value:
        return other.code if isinstance(other, Symbol) else self.code.type(other)

    def __gt__(self, other: Any) -> "Symbol":
        builder = self.builder
        compare = builder.fcmp_ordered if self.code.type == DOUBLES else builder.icmp_signed
        return self.of(compare(">", self.code, self.coded(other)))

    def __neg__(self) -> "Symbol":
        return self.of(self.builder.fneg(self.code))

    def __abs__(self) -> "Symbol":
        return self.apply("fabs")

    def apply(self, name: str) -> "Symbol":
        """One of LLVM's functions, such as sqrt or log."""
        return self.of(emit_call(name, self.builder, self.code))

    def choose(self, if_true: Any, if_false: Any) -> Any:
        """By these truth values. `if_false` must be a symbol."""
        if isinstance(if_false, Complex):
            parts = (if_true.real, if_false.real), (if_true.imag, if_false.imag)
            return Complex(*(self.choose(*part) for part in parts))
        return self.of(self.builder.select(self.code, if_false.coded(if_true), if_false.code))

    def exponent(self) -> "Symbol":
        return self.of(emit_exponent(self.builder, self.code))

    def scaled(self, power: "Symbol") -> "Symbol":
        return self.of(emit_scaling(self.builder, self.code, power.code))

    # With these, code that is written for complex numbers takes real ones too.
    @property
    def real(self) -> "Symbol":
        return self

    def conjugate(self) -> "Symbol":
        return self

    def size(self) -> "Symbol":
        return abs(self)

    def parts(self) -> list["Symbol"]:
        return [self]


@dataclass(frozen=True)
class Complex:
    real: Symbol
    imag: Symbol

    def __sub__(self, other: "Complex") -> "Complex":
        return Complex(self.real - other.real, self.imag - other.imag)

    def __neg__(self) -> "Complex":
        return Complex(-self.real, -self.imag)

    def __mul__(self, other: Any) -> "Complex":
        a, b = self.parts()
        if isinstance(other, Complex):
            return Complex(a * other.real - b * other.imag, a * other.imag + b * other.real)
        return Complex(a * other, b * other)

    def __truediv__(self, other: Symbol) -> "Complex":
        return Complex(self.real / other, self.imag / other)

    def conjugate(self) -> "Complex":
        return Complex(self.real, -self.imag)

    def scaled(self, power: Symbol) -> "Complex":
        return Complex(self.real.scaled(power), self.imag.scaled(power))

    def size(self) -> Symbol:
        """Near enough to its magnitude, with no square to overflow."""
        return 0.5 * abs(self.real) + 0.5 * abs(self.imag)

    def parts(self) -> list[Symbol]:
        return [self.real, self.imag]


Number = Symbol | Complex


def number_of(parts: Sequence[Symbol]) -> Number:
    return Complex(*parts) if parts[1:] else parts[0]


class Trace:
    """The code that is being written."""

    def __init__(self, builder: ir.IRBuilder, unrolled: bool) -> None:
        self.builder, self.unrolled = builder, unrolled

    def symbol(self, value: Any, kind: ir.Type = INDEX) -> Symbol:
        return value if isinstance(value, Symbol) else Symbol(self.builder, kind(value))

    def loop(self, start: Any, stop: Any, step: int = 1) -> Iterator[Any]:
        """It yields one symbol, and what is done with that is the loop's body."""
        bounds = (self.symbol(bound).code for bound in (start, stop, step))
        with cgutils.for_range_slice(self.builder, *bounds) as (index, _):
            yield Symbol(self.builder, index)

    def range(self, start: Any, stop: Any) -> Iterator[Any]:
        return iter(range(start, stop)) if self.unrolled else self.loop(start, stop)


class Cells:
    """An array of numbers on the stack. Whatever changes within a loop must be in one."""

    def __init__(self, trace: Trace, rows: int = 1, columns: int = 1) -> None:
        self._trace, self._shape = trace, (rows, columns)
        self._known: dict[tuple, Any] = {}
        self._memory: list[ir.Value] = []

    def _addresses(self, place: tuple) -> list[ir.Value]:
        offset = self._trace.symbol(place[0] * self._shape[1] + place[1]).code
        return [self._trace.builder.gep(part, [offset]) for part in self._memory]

    def __getitem__(self, place: tuple) -> Any:
        if self._trace.unrolled:
            return self._known[place]
        builder = self._trace.builder
        return number_of([Symbol(builder, builder.load(at)) for at in self._addresses(place)])

    def __setitem__(self, place: tuple, value: Number) -> None:
        if self._trace.unrolled:
            self._known[place] = value
            return
        builder, (rows, columns) = self._trace.builder, self._shape
        if not self._memory:
            with builder.goto_entry_block():
                self._memory = [builder.alloca(x.code.type, rows * columns) for x in value.parts()]
        for part, address in zip(value.parts(), self._addresses(place), strict=True):
            builder.store(part.code, address)
