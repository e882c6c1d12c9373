"""A least-squares step for each row of a factor, with its own normal matrix or a bound."""

from torch import Tensor

from warpfit.ops.nnls import SETTLED
from warpfit.ops.row_step import config, reference


def row_step(
    normal: Tensor,
    target: Tensor,
    current: Tensor,
    *,
    nonnegative: bool,
    relaxation: float,
    damping: float,
    passes: int = config.PASSES,
    settled: float = SETTLED,
) -> tuple[Tensor, Tensor]:
    """The new rows, and each model's fall of a·normal·a − 2 target·a. All is float64.

    `target` and `current` are `(models, rows, rank)`, and `normal` is
    `(models, 1 or rows, rank, rank)`. `relaxation`, from 1 to 2, stretches the step, and `damping`
    is relative to a normal matrix's mean diagonal. `passes` and `settled` are as in `nnls`.
    """
    settings = (nonnegative, relaxation, damping, passes, settled)
    spec = config.spec_for(rank := target.shape[2], target.device)
    # One factorisation for all rows is less work than one for each, unless launches are the cost.
    if spec is None or (normal.shape[1] == 1 and not nonnegative and config.is_long(target.shape)):
        return reference.row_step(normal, target, current, *settings)
    from warpfit.ops.row_step import gpu

    return gpu.row_step(normal, target, current, *settings, config.plan(rank, spec))
