import torch
from torch import Tensor

from warpfit.ops import small_linalg
from warpfit.ops.nnls import SETTLED, nnls
from warpfit.ops.row_step.config import PASSES, TINY

_MANY = 1024  # systems, which repay a compiled loop. A GPU has its own kernel for small ones.


def times(normal: Tensor, rows: Tensor) -> Tensor:
    """Each row times its normal matrix. The shapes are those of `row_step`."""
    return rows @ normal[:, 0] if normal.shape[1] == 1 else (normal @ rows[..., None])[..., 0]


def _solve(systems: Tensor, sides: Tensor) -> Tensor:
    if systems.is_cpu and systems.shape[0] * systems.shape[1] >= _MANY:
        return small_linalg.run_once("solve", systems, sides)[0]
    if not systems.is_cpu and systems.shape[1] > 1:  # twice as fast, unless rounding spoils one
        roots, failures = torch.linalg.cholesky_ex(systems)
        if not failures.any():
            return torch.cholesky_solve(sides, roots)
    return torch.linalg.solve_ex(systems, sides).result


def row_step(
    normal: Tensor,
    target: Tensor,
    current: Tensor,
    nonnegative: bool,
    relaxation: Tensor | float,
    damping: Tensor | float,
    passes: int = PASSES,
    settled: float = SETTLED,
) -> tuple[Tensor, Tensor]:
    """Here `relaxation` and `damping` may also be `(models, 1, 1)`."""
    shared = normal.shape[1] == 1

    def gain_of(step: Tensor) -> Tensor:
        return (step * (2 * gradient - times(normal, step))).sum(2, keepdim=True)

    gradient = target - times(normal, current)
    diagonal = normal.diagonal(0, 2, 3)
    damped = diagonal.abs() + (damping * diagonal.abs().mean(2, keepdim=True) + TINY)
    if nonnegative:
        step = nnls(normal, gradient, current, damped.reciprocal(), passes, settled)
        step = step.where(target.any(2, keepdim=True), -current)  # exactly, for a slice of zeros
        stretched = torch.maximum(relaxation * step, -current)
        gain, other = gain_of(step), gain_of(stretched)
        # The bound may spoil a stretched step. Keep it if it gains half of what it should.
        better = 2 * other >= relaxation * (2 - relaxation) * gain
        step, gain = stretched.where(better, step), other.where(better, gain)
    else:
        system = normal.diagonal_scatter(damped, 0, 2, 3)
        solved = _solve(system, gradient.mT[:, None] if shared else gradient[..., None])
        step = relaxation * (solved[:, 0].mT if shared else solved[..., 0])
        gain = gain_of(step)
    return current + step, gain.sum((1, 2))
