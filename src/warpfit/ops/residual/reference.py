import torch
from torch import Tensor

from warpfit.ops.khatri_rao import khatri_rao
from warpfit.runtime.slabs import slabs

_SLAB_ELEMENTS = 1 << 19


def residual(
    x: Tensor, outer: Tensor, middle: Tensor, inner: Tensor, mask: Tensor | None, skip_nan: bool
) -> Tensor:
    total = outer.new_zeros(())
    for i, j, k in slabs(x.shape, _SLAB_ELEMENTS):
        error = x[i, j, k].flatten(0, 1).to(torch.float64, copy=True)
        error.addmm_(khatri_rao([outer[:, i], middle[:, j]]).T, inner[:, k], alpha=-1)
        if mask is not None or skip_nan:
            hidden = x[i, j, k].isnan() if mask is None else ~mask[i, j, k]
            error.masked_fill_(hidden.flatten(0, 1), 0)
        total += error.view(-1).dot(error.view(-1))
    return total
