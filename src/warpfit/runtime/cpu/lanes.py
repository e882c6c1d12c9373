"""Eight neighbouring floats as one value in a compiled loop: a SIMD vector.

`+`, `-`, `*` and `/` work lane by lane, and repeat a number in every lane. Numba's own vector
loops test their arrays for overlap and handle remainders, so they are slow to compile, and slow
where they are short.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

WIDTH = 8
_INT = ir.IntType(32)
_WORDS, _FRACTION_BITS, _BIAS = ir.VectorType(ir.IntType(64), WIDTH), 52, 1023


class Lanes(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Lanes({dtype})")


@register_model(Lanes)
class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Lanes) -> None:
        element = manager.lookup(kind.dtype).get_value_type()
        super().__init__(manager, kind, ir.VectorType(element, WIDTH))


def _spread(context: Any, builder: Any, value: Any, kind: Any, wanted: Lanes) -> Any:
    if isinstance(kind, Lanes):
        return value
    blank = context.get_value_type(wanted)(ir.Undefined)
    first = builder.insert_element(blank, context.cast(builder, value, kind, wanted.dtype), _INT(0))
    return builder.shuffle_vector(first, blank, ir.VectorType(_INT, WIDTH)(None))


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


def _address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    (array, index, *_), (cells, places, *_) = signature.args, values
    pairs = zip(cgutils.unpack_tuple(builder, places), index, strict=True)
    indices = [context.cast(builder, place, kind, types.intp) for place, kind in pairs]
    cells = context.make_array(array)(context, builder, cells)
    first = cgutils.get_item_pointer(context, builder, array, cells, indices)
    return builder.bitcast(first, context.get_value_type(Lanes(array.dtype)).as_pointer())


@intrinsic
def load(typing: Any, array: Any, index: Any) -> Any:
    """From a contiguous `array` at `index`, a tuple, on. All eight must lie within the array."""

    def generate(context: Any, builder: Any, *call: Any) -> Any:
        return builder.load(_address(context, builder, *call), align=1)

    return Lanes(array.dtype)(array, index), generate


@intrinsic
def store(typing: Any, array: Any, index: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        lanes = _spread(context, builder, values[2], value, Lanes(array.dtype))
        builder.store(lanes, _address(context, builder, signature, values), align=1)

    return types.void(array, index, value), generate


@intrinsic
def zeros(typing: Any, like: Any) -> Any:
    """Of an array's type."""
    kind = Lanes(like.dtype)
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
        terms = [builder.extract_element(values[0], _INT(lane)) for lane in range(WIDTH)]
        while half := len(terms) // 2:
            terms = [*map(builder.fadd, terms[:half], terms[half:])]
        return terms[0]

    return lanes.dtype(lanes), generate


def emit_call(name: str, builder: Any, lanes: Any) -> Any:
    """Of one of LLVM's functions."""
    kind, suffix = ir.FunctionType(lanes.type, [lanes.type]), lanes.type.element.intrinsic_name
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{WIDTH}{suffix}")
    return builder.call(function, [lanes])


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


def _unary(emit: Callable[..., Any]) -> Any:
    return intrinsic(lambda typing, lanes: (lanes(lanes), _lane_by_lane(emit)))


absolute, root = _unary(partial(emit_call, "fabs")), _unary(partial(emit_call, "sqrt"))
exponent = _unary(emit_exponent)


@intrinsic
def times_power_of_two(typing: Any, lanes: Any, power: Any) -> Any:
    return lanes(lanes, power), _lane_by_lane(emit_scaling)


def emit_prefetch(builder: Any, address: Any) -> None:
    """Ask for a cache line. It is harmless past the end of an array."""
    flags = [_INT(flag) for flag in (0, 2, 1)]  # to read, into L2, as data
    arguments = [builder.bitcast(address, ir.IntType(8).as_pointer()), *flags]
    kind = ir.FunctionType(ir.VoidType(), [value.type for value in arguments])
    builder.call(builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=kind), arguments)
