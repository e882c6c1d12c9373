from torch import Tensor

from warpfit.ops.khatri_rao import khatri_rao
from warpfit.ops.observed import Observed
from warpfit.runtime.slabs import slabs

_SLAB_ELEMENTS = 1 << 19


def residual(
    x: Tensor,
    outer: Tensor,
    middle: Tensor,
    inner: Tensor,
    observed: Observed | None,
    filled: Tensor | None,
) -> Tensor:
    total = outer.new_zeros(()).double()
    for i, j, k in slabs(x.shape, _SLAB_ELEMENTS):
        cells = x[i, j, k]
        model = (khatri_rao([outer[:, i], middle[:, j]]).T @ inner[:, k]).view(cells.shape)
        if observed is not None:
            cells = cells.where(observed.where(x, (i, j, k)), model)
        if filled is not None:
            filled[i, j, k] = cells
        error = model.sub_(cells)
        total += error.view(-1).dot(error.view(-1))
    return total
