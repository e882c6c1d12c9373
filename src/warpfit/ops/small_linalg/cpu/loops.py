"""The loop around a traced elimination. It is compiled for each job, size, type and layout."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from warpfit.ops.small_linalg.cpu.elimination import Elimination
from warpfit.ops.small_linalg.cpu.stacks import Form, Stack
from warpfit.ops.small_linalg.jobs import Job
from warpfit.runtime.cpu.jit import compiled
from warpfit.runtime.cpu.lanes import WIDTH
from warpfit.runtime.cpu.tracing import INDEX, Symbol, Trace

_MOST_UNROLLED = 8  # rows, and columns of b. Larger code is slow to compile, and no faster.


@intrinsic(prefer_literal=True)
def _eliminate(typing: Any, stacks: Any, start: Any, stop: Any, recipe: Any) -> Any:
    if not isinstance(recipe, numba.types.StringLiteral):
        return None
    job, *words = recipe.literal_value.split("_with_")
    forms = [Form._make(map(int, word.split("_"))) for word in words]
    n, sides = forms[0].rows, forms[2].columns if job.startswith(("solve", "inv")) else 0

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        trace, real = Trace(builder, max(n, sides) <= _MOST_UNROLLED), stacks[0][0].dtype

        def stack(place: int) -> Stack:
            arrays = cgutils.unpack_tuple(builder, builder.extract_value(values[0], place))
            data, numbers = (
                context.make_array(kind)(context, builder, array).data
                for kind, array in zip(stacks[place], arrays, strict=True)
            )
            places = (
                builder.gep(numbers, [INDEX(k)]) for k in range(2 * forms[place].batch_axes + 2)
            )
            known = [Symbol(builder, builder.load(at)) for at in places]
            return Stack(trace, forms[place], data, context.get_value_type(real), known)

        operands, start, stop = [*map(stack, range(4))], *(Symbol(builder, x) for x in values[1:3])
        first_failure = cgutils.alloca_once_value(builder, stop.code)
        for first in trace.loop(start, stop, WIDTH):
            for operand in operands:
                operand.seek(first, stop)
            method = Elimination(trace, job, n, sides, forms[0].parts, real.bitwidth == 32)
            if (failed := method.run(*operands)) is not None:
                lanes = builder.zext(builder.bitcast(failed.code, ir.IntType(WIDTH)), INDEX)
                with cgutils.if_unlikely(builder, builder.icmp_unsigned("!=", lanes, INDEX(0))):
                    earlier = Symbol(builder, builder.load(first_failure))
                    own = first + Symbol(builder, builder.cttz(lanes, cgutils.true_bit))
                    builder.store((earlier > own).choose(own, earlier).code, first_failure)
        return builder.load(first_failure)

    return numba.int64(stacks, start, stop, recipe), generate


@cache
def loop_for(job: Job, forms: tuple[Form, ...], real: str) -> Callable[..., int]:
    """It takes a, b, x and the logarithms, and a range of matrices. It returns the first that
    failed, or the end of the range.
    """
    recipe = "_with_".join([job, *("_".join(str(int(n)) for n in form) for form in forms)])

    def loop(stacks: Any, start: int, stop: int) -> int:
        return _eliminate(stacks, start, stop, recipe)  # type: ignore[call-arg]

    # The name picks the cache file. Processes that compile into one file can mix up their code.
    loop.__qualname__ = f"{real}_{recipe}"
    return compiled()(loop)
