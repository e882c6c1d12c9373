"""Check the `rank`, `rel_error` and `init` of `tucker`, and make its start."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from warpfit.data.inputs import checks
from warpfit.data.inputs.arrays import times_power_of_two
from warpfit.data.inputs.checked import CheckedInput
from warpfit.data.operands.protocols import TtmOperand
from warpfit.decomposition.options import init_arrangement, init_array, init_factor, init_parts
from warpfit.ops.multilinear import Matrices, converted, mode_product
from warpfit.ops.orthonormalise import orthonormalise
from warpfit.solvers.subspace import positive_parts, unit_rows
from warpfit.solvers.tucker import start
from warpfit.solvers.tucker.hooi import Hooi
from warpfit.solvers.tucker.nonnegative import Nonnegative
from warpfit.solvers.tucker.start import Ranks
from warpfit.solvers.tucker.sweeps import Sweeper

_FILLING_SWEEPS = 10


class InitialModel(NamedTuple):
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


def check_init(init: Any, source: CheckedInput, ranks: Ranks) -> InitialModel | None:
    if (parts := init_parts(init, "core")) is None:
        return None
    # A list of matrices in second place makes a pair; a matrix written as lists does not.
    is_pair = len(parts) == 2 and isinstance(parts[1], (list, tuple))
    is_pair = is_pair and all(np.ndim(row) != 1 for row in parts[1] if isinstance(row, list))
    core, factors = parts if is_pair else (None, parts)
    if getattr(core, "ndim", None) == 1:
        raise ValueError("init is a CP model. Pass a Tucker model, or only the factors")
    if len(factors) != len(shape := source.shape):
        raise ValueError(f"init has {len(factors)} factors, but x has {len(shape)} modes")
    sizes = tuple(rank or size for rank, size in zip(ranks, shape, strict=True))
    modes, orders = arrangement = init_arrangement(init, source)
    if core is not None:
        own_sizes = tuple(sizes[modes.index(own)] for own in range(len(modes)))
        core = init_array(core, "init's core", own_sizes).permute(modes)
        for mode, order in enumerate(orders):
            if order is not None and modes[mode] in getattr(init, "whole_modes", ()):
                core, orders[mode] = core.index_select(mode, torch.from_numpy(order)), None
    return InitialModel(
        core if core is None else core.contiguous(),
        [
            None if rank is None else init_factor(factors, arrangement, source, mode, rank)
            for mode, rank in enumerate(ranks)
        ],
    )


def begin(
    operand: TtmOperand,
    ranks: Ranks,
    init: InitialModel | str,
    bounded: Sequence[int],
    rng: np.random.Generator,
) -> tuple[Sweeper, TtmOperand]:
    """A sweeper, and the operand with a first guess in any missing cells."""
    if init == "svd":
        return _from_svd(operand, ranks, bounded)
    if not isinstance(init, InitialModel):
        init = InitialModel(None, start.random_factors(operand, ranks, rng))
    core, factors = init.core, _zeroed(converted(init.factors, operand.device), operand)
    if core is not None:
        core = times_power_of_two(core.to(operand.device, copy=True), -operand.exponent)
    if core is not None and operand.missing:
        for mode, seen in enumerate(operand.missing.seen):
            if factors[mode] is None:
                core.movedim(mode, 0)[~seen] = 0
        filled = operand.missing.filled(core, factors)
    else:
        filled = start.filled_with_mean(operand)
    if bounded:
        return _bounded(operand, filled, core, factors, bounded), filled
    bases = [f if f is None else orthonormalise(unit_rows(f)[0]) for f in factors]
    return Hooi(bases, operand.squared_norm), filled


def resume(
    operand: TtmOperand, core: Tensor, factors: Matrices, bounded: Sequence[int]
) -> tuple[Sweeper, TtmOperand]:
    """The same, from where a sweep left the model."""
    sweeper = (
        Nonnegative(operand, factors, bounded) if bounded else Hooi(factors, operand.squared_norm)
    )
    sweeper.core = core
    return sweeper, operand.missing.filled(core, factors) if operand.missing else operand


def _from_svd(
    operand: TtmOperand, ranks: Ranks, bounded: Sequence[int]
) -> tuple[Sweeper, TtmOperand]:
    filled = start.filled_with_mean(operand)
    free = Hooi(start.hosvd(filled, ranks, operand.squared_norm), operand.squared_norm)
    if not bounded:
        return free, filled
    if operand.missing:  # the parts that a bounded fit starts with decide where it ends
        for _ in range(_FILLING_SWEEPS):
            next(free.sweeps(filled, 1))
            filled = operand.missing.filled(free.core, free.factors)
    factors = [
        start.nonnegative_basis(factor) if factor is not None and mode in bounded else factor
        for mode, factor in enumerate(operand.shards.joined(free.factors))
    ]
    return _bounded(operand, filled, None, factors, bounded), filled


def _bounded(
    operand: TtmOperand,
    filled: TtmOperand,
    core: Tensor | None,
    factors: Matrices,
    bounded: Sequence[int],
) -> Nonnegative:
    """The core is kept only if the factors are within their bounds."""
    units = [*factors]
    for mode, factor in enumerate(factors):
        if factor is not None:
            units[mode], lengths = unit_rows(factor)
            if (mode in bounded and (factor < 0).any()) or not lengths.all():
                units[mode], core = positive_parts(factor), None
            elif core is not None:
                core = mode_product(core, lengths.diag(), mode)
    if core is not None and len(bounded) == len(factors):
        core = core.clamp(min=0)
    units = [f if f is None else unit_rows(f)[0] for f in _zeroed(units, operand)]
    sweeper = Nonnegative(operand, units, bounded)
    sweeper.start_core(filled, core)
    return sweeper


def _zeroed(factors: Matrices, operand: TtmOperand) -> Matrices:
    """With zero loadings for slices that have no observed cell."""
    if (missing := operand.missing) is None:
        return factors
    return [f if f is None else f * missing.seen[mode] for mode, f in enumerate(factors)]
