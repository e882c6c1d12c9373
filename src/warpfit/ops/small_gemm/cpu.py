"""A loop compiled for each shape, which holds a row of the result in vector registers."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic
from torch import Tensor

from warpfit.ops.layout import Layout, lines_of
from warpfit.ops.small_gemm.reference import Scalar, is_zero
from warpfit.runtime.cpu.jit import compiled
from warpfit.runtime.cpu.lanes import emit_prefetch
from warpfit.runtime.cpu.threads import in_ranges

_ELEMENTS_PER_PART = 1 << 20  # enough to repay waking a thread


@intrinsic(prefer_literal=True)
def _row(typing: Any, a: Any, b: Any, c: Any, starts: Any, scalars: Any, recipe: Any) -> Any:
    """One row of c. Written as LLVM vectors, since Numba leaves loops this short scalar."""
    if not isinstance(recipe, numba.types.StringLiteral):
        return None
    n, k, a_column, b_row, b_column, c_column, accumulate = map(int, recipe.literal_value.split())

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        element = context.get_value_type(a.dtype)
        vector = ir.VectorType(element, n)
        align = a.dtype.bitwidth // 8
        a_start, b_start, c_start = (
            builder.gep(
                context.make_array(signature.args[i])(context, builder, values[i]).data,
                [builder.extract_value(values[3], i)],
            )
            for i in range(3)
        )

        def at(start: ir.Value, offset: int) -> ir.Value:
            return builder.gep(start, [ir.IntType(64)(offset)])

        def gather(scalars: list[ir.Value]) -> ir.Value:
            result = vector(ir.Undefined)
            for j, scalar in enumerate(scalars):
                result = builder.insert_element(result, scalar, ir.IntType(32)(j))
            return result

        def load_row(start: ir.Value, step: int) -> ir.Value:
            if step == 1:
                return builder.load(builder.bitcast(start, vector.as_pointer()), align=align)
            return gather([builder.load(at(start, j * step)) for j in range(n)])

        def add_product(total: ir.Value | None, scalar: ir.Value, row: ir.Value) -> ir.Value:
            term = builder.fmul(gather([scalar] * n), row, flags=["contract"])
            return term if total is None else builder.fadd(total, term, flags=["contract"])

        def add_term(total: ir.Value | None, which: int, row: ir.Value) -> ir.Value:
            """Times alpha or beta. A zero leaves out the row, which may be NaN."""
            scalar = builder.extract_value(values[4], which)
            is_zero = builder.fcmp_ordered("==", scalar, element(0))
            return add_product(total, scalar, builder.select(is_zero, vector(None), row))

        total = None
        for s in range(k):
            left = builder.load(at(a_start, s * a_column))
            total = add_product(total, left, load_row(at(b_start, s * b_row), b_column))
        total = add_term(None, 0, total)
        if accumulate:
            total = add_term(total, 1, load_row(c_start, c_column))
        if c_column == 1:
            builder.store(total, builder.bitcast(c_start, vector.as_pointer()), align=align)
        else:
            for j in range(n):
                entry = builder.extract_element(total, ir.IntType(32)(j))
                builder.store(entry, at(c_start, j * c_column))

    return numba.void(a, b, c, starts, scalars, recipe), generate


@intrinsic
def _prefetch(typing: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        data = context.make_array(array)(context, builder, values[0]).data
        emit_prefetch(builder, builder.gep(data, [values[1]]))

    return numba.void(array, index), generate


@cache
def _loop(m: int, a_row: int, c_row: int, recipe: str, real: str) -> Callable[..., None]:
    n, k = map(int, recipe.split()[:2])
    line = 64 // np.dtype(real).itemsize
    # The processor's own prefetching stops at each page, so a core would wait for memory.
    ahead = 1 + 64 * line // max(m * k, k * n, m * n)

    def loop(buffers: Any, steps: Any, first: int, stop: int) -> None:
        a, b, c, alphas, betas = buffers
        for p in range(first, stop):
            scalars = alphas[p * steps[3]], betas[p * steps[4]]
            for place in range(0, m * k, line):
                _prefetch(a, (p + ahead) * steps[0] + place)
            for place in range(0, k * n, line):
                _prefetch(b, (p + ahead) * steps[1] + place)
            for place in range(0, m * n, line):
                _prefetch(c, (p + ahead) * steps[2] + place)
            for i in range(m):
                starts = (p * steps[0] + i * a_row, p * steps[1], p * steps[2] + i * c_row)
                _row(a, b, c, starts, scalars, recipe)  # type: ignore[call-arg]

    # The name picks the cache file. Processes that compile into one file can mix up their code.
    loop.__qualname__ = "_".join(["loop", real, *map(str, (m, a_row, c_row)), *recipe.split()])
    return compiled()(loop)


def _buffer_and_step(scalar: Scalar, real: np.dtype) -> tuple[np.ndarray, int]:
    if isinstance(scalar, Tensor):
        return Layout.of(scalar).buffer(scalar), scalar.stride(0)
    return np.array([scalar], real), 0


def gemm(layouts: Sequence[Layout], starts: Sequence[Tensor], alpha: Scalar, beta: Scalar) -> None:
    """For real layouts with one batch axis. alpha and beta are numbers, or vectors along it."""
    (a, b, c), (x, y, z) = layouts, starts
    if not lines_of(c).are_rows:  # make the vectors run along c's memory
        a, b, c, x, y = b.transposed, a.transposed, c.transposed, y, x
    (count, m, n), k = c.shape, a.shape[2]
    recipe = (n, k, a.strides[2], *b.strides[1:], c.strides[2], int(not is_zero(beta)))
    real = (out := c.buffer(z)).dtype
    (alphas, alpha_step), (betas, beta_step) = (_buffer_and_step(s, real) for s in (alpha, beta))
    run = partial(
        _loop(m, a.strides[1], c.strides[1], " ".join(map(str, recipe)), real.type.__name__),
        (a.buffer(x), b.buffer(y), out, alphas, betas),
        (a.strides[0], b.strides[0], c.strides[0], alpha_step, beta_step),
    )
    in_ranges(run, count, count * (m * k + k * n + m * n) // _ELEMENTS_PER_PART)
