"""The squared distance from a tensor to a CP model, summed cell by cell in float64."""

from collections.abc import Sequence

from torch import Tensor

from warpfit.ops.khatri_rao import khatri_rao
from warpfit.ops.residual import config, reference
from warpfit.ops.tiling import around
from warpfit.runtime.device import card_for


def residual(x: Tensor, weights: Tensor, factors: Sequence[Tensor]) -> Tensor:
    """‖x − model‖² for float64 `weights (rank,)` and `factors (rank, size)`. The rank may be 0."""
    first, stop = config.three_groups(x.shape)
    rows = [factor.double() for factor in factors]
    outer = khatri_rao([weights[:, None], *rows[:first]]).contiguous()
    middle = khatri_rao(rows[first:stop]).contiguous()
    inner = khatri_rao(rows[stop:]).contiguous()
    x = x.view(around(x.shape, first, stop))
    if card_for(x) is None:
        return reference.residual(x, outer, middle, inner)
    from warpfit.ops.residual import gpu

    return gpu.residual(x, outer, middle, inner, config.plan(x.shape, x.itemsize))
