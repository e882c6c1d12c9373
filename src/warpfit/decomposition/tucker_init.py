"""Check the `rank`, `rel_error` and `init` of `tucker`, and make its start."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from warpfit.data import checks
from warpfit.data.operand import Operand, times_power_of_two
from warpfit.decomposition.options import init_array, init_parts
from warpfit.ops.multilinear import Matrices, converted, mode_product
from warpfit.ops.orthonormalise import orthonormalise
from warpfit.solvers.subspace import positive_parts, unit_rows
from warpfit.solvers.tucker import start
from warpfit.solvers.tucker.fit import Sweeper
from warpfit.solvers.tucker.hooi import Hooi
from warpfit.solvers.tucker.nonnegative import Nonnegative
from warpfit.solvers.tucker.start import Ranks


class Given(NamedTuple):
    core: Tensor | None
    factors: Matrices  # (rank, size)


def check_ranks(rank: Any, shape: tuple[int, ...]) -> Ranks:
    is_list = isinstance(rank, Iterable) and not isinstance(rank, str)
    ranks = list(rank) if is_list else [rank] * len(shape)
    if len(ranks) != len(shape):
        raise ValueError(f"rank has {len(ranks)} entries, but x has {len(shape)} modes")
    if all(entry is None for entry in ranks):
        raise ValueError("rank leaves every mode alone, so there is nothing to fit")
    for mode, size in enumerate(shape):
        if ranks[mode] is not None:
            ranks[mode] = checks.at_least(ranks[mode], f"the rank of mode {mode}", 1)
            if ranks[mode] > size:
                raise ValueError(
                    f"the rank of mode {mode} is {ranks[mode]}, but x has only {size} slices along "
                    f"it. Give a rank for each mode, with at most {size} or None there"
                )
    return ranks


def check_init(init: Any, shape: tuple[int, ...], ranks: Ranks) -> Given | None:
    if (parts := init_parts(init, "core")) is None:
        return None
    # A list of matrices in second place makes a pair; a matrix written as lists does not.
    is_pair = len(parts) == 2 and isinstance(parts[1], (list, tuple))
    is_pair = is_pair and all(np.ndim(row) != 1 for row in parts[1] if isinstance(row, list))
    core, factors = parts if is_pair else (None, parts)
    if len(factors) != len(shape):
        raise ValueError(f"init has {len(factors)} factors, but x has {len(shape)} modes")
    sizes = tuple(rank or size for rank, size in zip(ranks, shape, strict=True))
    return Given(
        None if core is None else init_array(core, "init's core", sizes),
        [
            None
            if rank is None
            else init_array(factors[m], f"init's factor {m}", (shape[m], rank)).T
            for m, rank in enumerate(ranks)
        ],
    )


def begin(
    operand: Operand,
    ranks: Ranks,
    init: Given | str,
    bounded: Sequence[int],
    rng: np.random.Generator,
) -> tuple[Sweeper, Operand]:
    """A sweeper, and the operand with a first guess in any missing cells."""
    core, seen = None, operand.missing.seen if operand.missing else None
    if isinstance(init, Given):
        factors = converted(init.factors, operand.device)
        if init.core is not None:
            core = times_power_of_two(init.core.to(operand.device, copy=True), -operand.exponent)
    elif init == "random":
        factors = start.random_factors(operand, ranks, rng)
    if core is not None and operand.missing:
        first = operand.missing.filled(core, _zeroed(factors, seen))
    else:
        first = start.filled_with_mean(operand)
    if isinstance(init, str) and init == "svd":
        factors = start.hosvd(first, ranks, operand.squared_norm)
        if not bounded:
            return Hooi(factors, operand.squared_norm), first
        factors = [
            start.nonnegative_basis(f) if f is not None and mode in bounded else f
            for mode, f in enumerate(factors)
        ]

    for mode, factor in enumerate(factors):
        if factor is None:
            continue
        rows, lengths = unit_rows(factor)
        if not bounded:
            rows = orthonormalise(rows)
        elif (mode in bounded and (rows < 0).any()) or not lengths.all():
            rows, core = positive_parts(rows), None
        elif core is not None:
            core = mode_product(core, lengths.diag(), mode)
        factors[mode] = rows
    if not bounded:
        return Hooi(factors, operand.squared_norm), first
    if core is not None and len(bounded) == len(ranks):
        core = core.clamp(min=0)
    factors = [f if f is None else unit_rows(f)[0] for f in _zeroed(factors, seen)]
    return Nonnegative(first, core, factors, bounded, operand.squared_norm), first


def _zeroed(factors: Matrices, seen: Sequence[Tensor] | None) -> Matrices:
    """With zero loadings for slices that have no observed cell."""
    return [f if f is None or not seen else f * seen[mode] for mode, f in enumerate(factors)]
