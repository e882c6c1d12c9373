"""One mode's least-squares loadings for new slices, with the rest of a model fixed."""

from collections.abc import Sequence
from functools import partial, reduce

import torch
from torch import Tensor

from warpfit.data.operands.protocols import MttkrpOperand, TtmOperand
from warpfit.ops.multilinear import Matrices, converted, grams, normal_matrix, unfold, without
from warpfit.ops.nnls import SETTLED
from warpfit.ops.row_step import row_step

_REFINEMENTS = 3  # each undoes more of the damping's pull towards zero
_PASSES = 2000


def solve_rows(
    normal: Tensor, target: Tensor, nonnegative: bool, noise: float, settled: float = SETTLED
) -> Tensor:
    """`(rows, rank)`, for one normal matrix or one for each row. `settled` is as in `nnls`."""
    sizes = normal.diagonal(0, 1, 2).amax(0).clamp(min=1e-290).sqrt()
    problem = ((normal / sizes / sizes[:, None])[None], (target / sizes)[None])
    step = partial(row_step, *problem, relaxation=1.0, damping=max(4 * noise, 1e-13) * len(sizes))
    rows = torch.zeros_like(problem[1])
    for _ in range(_REFINEMENTS):
        rows, _ = step(rows, nonnegative=False)
    if nonnegative:
        rows, _ = step(rows.clamp(min=0), nonnegative=True, passes=_PASSES, settled=settled)
    return rows[0] / sizes


def cp_loadings(
    operand: MttkrpOperand, factors: Sequence[Tensor], mode: int, ridge: Tensor, nonnegative: bool
) -> Tensor:
    """`factors` are float64 rows of length 1. That of `mode` only gives its shape.

    Each component has its `ridge`.
    """
    models = [factor[None].to(operand.dtype).contiguous() for factor in factors]
    target = next(operand.mttkrps(models, [mode]))[0].T.double()
    if operand.missing is None:
        normal = reduce(Tensor.mul, (f @ f.T for m, f in enumerate(factors) if m != mode))[None]
    else:
        normal = next(operand.missing.row_grams(models, [mode]))[0]
        ridge = ridge * operand.missing.observed_share
    normal.diagonal(0, 1, 2).add_(ridge)
    return solve_rows(normal, target, nonnegative, operand.noise)


def projections(operand: TtmOperand, factors: Matrices, mode: int) -> Tensor:
    """Each slice on the other modes' factors, as a float64 row."""
    return unfold(
        operand.ttm_chain(converted(without(factors, mode), operand.dtype)), mode
    ).double()


def tucker_loadings(
    operand: TtmOperand, core: Tensor, factors: Matrices, mode: int, nonnegative: bool
) -> Tensor:
    """`factors` are float64 rows of length 1, and the core is of about the size of the data."""
    slices = unfold(core, mode)
    target = projections(operand, factors, mode) @ slices.T
    normal = normal_matrix(core, grams(without(factors, mode)), mode)[None]
    if operand.missing is not None:
        # One slice of the core, put in the missing cells, shows what they take from its column.
        spread = [*factors[:mode], core.new_ones(1, len(target)), *factors[mode + 1 :]]
        fillings = (operand.missing.filled(part, spread) for part in core.split(1, mode))
        lost = [projections(filled, factors, mode) @ slices.T - target for filled in fillings]
        normal = (normal - torch.stack(lost, 2)) * operand.missing.seen[mode][:, None, None]
    return solve_rows(normal, target, nonnegative, operand.noise)
