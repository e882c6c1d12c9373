import torch
from torch import Tensor

from warpfit.ops.khatri_rao import khatri_rao
from warpfit.ops.observed import Observed
from warpfit.runtime.slabs import slabs

_SLAB_ELEMENTS = 1 << 19


def residual(
    x: Tensor, outer: Tensor, middle: Tensor, inner: Tensor, observed: Observed | None
) -> Tensor:
    total = outer.new_zeros(())
    for i, j, k in slabs(x.shape, _SLAB_ELEMENTS):
        error = x[i, j, k].flatten(0, 1).to(torch.float64, copy=True)
        error.addmm_(khatri_rao([outer[:, i], middle[:, j]]).T, inner[:, k], alpha=-1)
        if observed is not None:
            error.masked_fill_(~observed.where(x, (i, j, k)).flatten(0, 1), 0)
        total += error.view(-1).dot(error.view(-1))
    return total
