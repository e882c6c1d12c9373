"""Turn the solver's Tucker model into the user's: order, signs and units."""

import torch
from torch import Tensor

from warpfit.data.operand import Operand
from warpfit.ops.multilinear import converted, mode_product, unfold
from warpfit.solvers.subspace import signs
from warpfit.solvers.tucker.fit import Sweeper
from warpfit.solvers.tucker.hooi import Hooi

_SMALL_CORE = 1 << 16  # which the host turns sooner than a card


def standard_form(operand: Operand, sweeper: Sweeper) -> tuple[Tensor, list[Tensor | None]]:
    """The core and `(rank, size)` factors, rounded to the operand's type, in its units.

    Along each mode the slices of the core fall in norm. For orthonormal factors they are also
    orthogonal. The largest entry of a factor's row is positive.
    """
    place = torch.device("cpu") if sweeper.core.numel() <= _SMALL_CORE else operand.device
    core, factors = sweeper.core.to(place), converted(sweeper.factors, place)
    for mode, factor in enumerate(factors):
        if factor is None:
            continue
        slices = unfold(core, mode)
        if isinstance(sweeper, Hooi):
            turn = torch.linalg.eigh(slices @ slices.T).eigenvectors.T.flip(0)
        else:
            order = slices.norm(dim=1).argsort(descending=True, stable=True)
            turn = torch.eye(len(order), dtype=core.dtype, device=place)[order]
        turned = turn @ factor
        flips = signs(turned)
        core, turned = mode_product(core, turn * flips, mode), turned * flips
        factors[mode] = turned * operand.missing.seen[mode].to(place) if operand.missing else turned
    return core.to(operand.dtype), converted(factors, operand.dtype)
