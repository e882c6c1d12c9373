"""Neighbouring floats, as a rule eight, as one value in a compiled loop: a SIMD vector.

`+`, `-`, `*` and `/` work lane by lane, and repeat a number in every lane. Numba's own vector
loops test their arrays for overlap and handle remainders, so they are slow to compile, and slow
where they are short.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

WIDTH = 8
REGISTER_BYTES = 64 if binding.get_host_cpu_features().get("avx512f") else 32
_INT = ir.IntType(32)
_WORDS, _FRACTION_BITS, _BIAS = ir.VectorType(ir.IntType(64), WIDTH), 52, 1023
_LOG_2 = (
    355 / 512,
    -2.1219444005469058e-4,
)  # in two parts, so that multiples of the first are exact


class Lanes(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any, width: int = WIDTH) -> None:
        self.dtype, self.width = dtype, width
        super().__init__(f"Lanes({dtype}, {width})")


@register_model(Lanes)
class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Lanes) -> None:
        element = manager.lookup(kind.dtype).get_value_type()
        super().__init__(manager, kind, ir.VectorType(element, kind.width))


def _spread(context: Any, builder: Any, value: Any, kind: Any, wanted: Lanes) -> Any:
    if isinstance(kind, Lanes):
        return value
    blank = context.get_value_type(wanted)(ir.Undefined)
    first = builder.insert_element(blank, context.cast(builder, value, kind, wanted.dtype), _INT(0))
    return builder.shuffle_vector(first, blank, ir.VectorType(_INT, wanted.width)(None))


def _lane_by_lane(emit: Callable[..., Any]) -> Callable[..., Any]:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values, signature.args, strict=True)
        return emit(builder, *(_spread(context, builder, *p, signature.return_type) for p in pairs))

    return generate


def _among(*kinds: Any) -> Lanes | None:
    return next((kind for kind in kinds if isinstance(kind, Lanes)), None)


def _define(name: str, instruction: str) -> None:
    generate = _lane_by_lane(lambda b, *two: getattr(b, instruction)(*two, flags=["contract"]))
    for function in (getattr(operator, name), getattr(operator, f"i{name}")):
        type_callable(function)(lambda _: lambda left, right: _among(left, right))
        for kinds in [(Lanes, Lanes), (Lanes, types.Number), (types.Number, Lanes)]:
            lower_builtin(function, *kinds)(generate)


for _names in [("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv")]:
    _define(*_names)


def _address(kind: Lanes, context: Any, builder: Any, signature: Any, values: Any) -> Any:
    (array, index, *_), (cells, places, *_) = signature.args, values
    pairs = zip(cgutils.unpack_tuple(builder, places), index, strict=True)
    indices = [context.cast(builder, place, kind, types.intp) for place, kind in pairs]
    cells = context.make_array(array)(context, builder, cells)
    first = cgutils.get_item_pointer(context, builder, array, cells, indices)
    return builder.bitcast(first, context.get_value_type(kind).as_pointer())


def _loading(kind: Lanes, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, *call: Any) -> Any:
        return builder.load(_address(kind, context, builder, *call), align=1)

    return kind(array, index), generate


@intrinsic
def load(typing: Any, array: Any, index: Any) -> Any:
    """From a contiguous `array` at `index`, a tuple, on. All eight must lie within the array."""
    return _loading(Lanes(array.dtype), array, index)


@intrinsic
def load_register(typing: Any, array: Any, index: Any) -> Any:
    """The same for as many as make REGISTER_BYTES."""
    return _loading(Lanes(array.dtype, 8 * REGISTER_BYTES // array.dtype.bitwidth), array, index)


@intrinsic
def store(typing: Any, array: Any, index: Any, value: Any) -> Any:
    kind = _among(value) or Lanes(array.dtype)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        lanes = _spread(context, builder, values[2], value, kind)
        builder.store(lanes, _address(kind, context, builder, signature, values), align=1)

    return types.void(array, index, value), generate


@intrinsic
def zeros(typing: Any, like: Any) -> Any:
    """Of an array's type, or like other lanes."""
    kind = _among(like) or Lanes(like.dtype)
    return kind(like), lambda context, *_: context.get_value_type(kind)(None)


def _select(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), then, otherwise)


@intrinsic
def if_greater(typing: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    kind: Any = _among(a, b, then, otherwise)
    return kind(a, b, then, otherwise), _lane_by_lane(_select)


@intrinsic
def larger(typing: Any, a: Any, b: Any) -> Any:
    kind: Any = _among(a, b)
    return kind(a, b), _lane_by_lane(lambda builder, a, b: _select(builder, a, b, a, b))


@intrinsic
def total(typing: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        terms = [builder.extract_element(values[0], _INT(lane)) for lane in range(lanes.width)]
        while half := len(terms) // 2:
            terms = [*map(builder.fadd, terms[:half], terms[half:])]
        return terms[0]

    return lanes.dtype(lanes), generate


def emit_call(name: str, builder: Any, lanes: Any) -> Any:
    """Of one of LLVM's functions."""
    kind, suffix = ir.FunctionType(lanes.type, [lanes.type]), lanes.type.element.intrinsic_name
    name = f"llvm.{name}.v{lanes.type.count}{suffix}"
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [lanes])


def emit_exponent(builder: Any, lanes: Any) -> Any:
    """Of float64 lanes, rounded down. It is −1023 under the normal range, and 1024 over it."""
    bits = builder.lshr(builder.bitcast(lanes, _WORDS), _WORDS(_FRACTION_BITS))
    field = builder.trunc(builder.and_(bits, _WORDS(2 * _BIAS + 1)), ir.VectorType(_INT, WIDTH))
    return builder.sitofp(builder.sub(field, field.type(_BIAS)), lanes.type)


def emit_scaling(builder: Any, lanes: Any, powers: Any) -> Any:
    """Float64 lanes times whole powers of two, in two steps since those may be out of range."""
    most, least = (powers.type(sign * 2.0 * (_BIAS - 1)) for sign in (1, -1))
    powers = _select(builder, powers, least, powers, least)
    powers = _select(builder, powers, most, most, powers)
    whole = builder.sext(builder.fptosi(powers, ir.VectorType(_INT, WIDTH)), _WORDS)
    for step in (half := builder.ashr(whole, _WORDS(1)), builder.sub(whole, half)):
        bits = builder.shl(builder.add(step, _WORDS(_BIAS)), _WORDS(_FRACTION_BITS))
        lanes = builder.fmul(lanes, builder.bitcast(bits, lanes.type))
    return lanes


def _emit_decay(builder: Any, lanes: Any) -> Any:
    """exp(−x) is 2ⁿ times a short series. It stops short of underflow, where a CPU is slow."""
    vector, is_wide = lanes.type, isinstance(lanes.type.element, ir.DoubleType)
    bits, fraction, bias, terms = (64, _FRACTION_BITS, _BIAS, 14) if is_wide else (32, 23, 127, 8)
    words = ir.VectorType(ir.IntType(bits), vector.count)

    def multiply_add(a: Any, b: Any, c: Any) -> Any:
        return builder.fadd(builder.fmul(a, b, flags=["contract"]), c, flags=["contract"])

    most = vector(0.6 * bias)
    rest = builder.fneg(_select(builder, lanes, most, most, lanes))
    rounding = vector(1.5 * 2**fraction + bias)  # which leaves n, with the bias, in the last bits
    rounded = multiply_add(rest, vector(1 / math.log(2)), rounding)
    for part in _LOG_2:
        rest = multiply_add(builder.fsub(rounded, rounding), vector(-part), rest)
    series = vector(1 / math.factorial(terms - 1))
    for power in reversed(range(terms - 1)):
        series = multiply_add(series, rest, vector(1 / math.factorial(power)))
    scale = builder.shl(builder.bitcast(rounded, words), words(fraction))
    return builder.fmul(series, builder.bitcast(scale, vector))


def _unary(emit: Callable[..., Any]) -> Any:
    return intrinsic(lambda typing, lanes: (lanes(lanes), _lane_by_lane(emit)))


absolute, root = _unary(partial(emit_call, "fabs")), _unary(partial(emit_call, "sqrt"))
exponent, decay = _unary(emit_exponent), _unary(_emit_decay)


@intrinsic
def times_power_of_two(typing: Any, lanes: Any, power: Any) -> Any:
    return lanes(lanes, power), _lane_by_lane(emit_scaling)


def emit_prefetch(builder: Any, address: Any) -> None:
    """Ask for a cache line. It is harmless past the end of an array."""
    flags = [_INT(flag) for flag in (0, 2, 1)]  # to read, into L2, as data
    arguments = [builder.bitcast(address, ir.IntType(8).as_pointer()), *flags]
    kind = ir.FunctionType(ir.VoidType(), [value.type for value in arguments])
    builder.call(builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=kind), arguments)
