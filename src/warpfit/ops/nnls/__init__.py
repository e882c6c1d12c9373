"""Many small non-negative least-squares problems, by coordinate descent: HALS, row by row."""

from torch import Tensor

from warpfit.ops.dispatch import runs_loops, spec_on
from warpfit.ops.nnls import reference

SETTLED = 1e-24
LARGEST_RANK = 1024  # for the kernel, whose rows leave the registers from about 512


def nnls(
    normal: Tensor,
    gradient: Tensor,
    current: Tensor,
    inverse: Tensor,
    passes: int,
    settled: float = SETTLED,
) -> Tensor:
    """A step d ≥ −current that raises 2 gradient·d − d·normal·d, for each row. All is float64.

    `gradient` and `current` are `(models, rows, rank)`. `normal` is
    `(models, 1 or rows, rank, rank)`, and `inverse` holds the reciprocals of its diagonals, or
    less. A row makes up to `passes`, and stops once one moves it by less than `settled` of its
    whole step, in squares.
    """
    arrays = [part.contiguous() for part in (normal, gradient, current, inverse)]
    spec = spec_on("nnls", gradient.device)
    if spec is not None and gradient.shape[2] <= LARGEST_RANK:
        from warpfit.ops.nnls import gpu

        return gpu.nnls(*arrays, passes=passes, settled=settled, spec=spec)
    if runs_loops(gradient.device):
        from warpfit.ops.nnls import cpu

        return cpu.nnls(*arrays, passes=passes, settled=settled)
    return reference.nnls(normal, gradient, current, inverse, passes, settled)
