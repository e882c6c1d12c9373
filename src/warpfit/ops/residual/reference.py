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
    axis: int | None,
) -> Tensor:
    total = outer.new_zeros(() if axis is None else (3, x.shape[axis])).double()
    for slab in slabs(x.shape, _SLAB_ELEMENTS):
        (i, j, k), cells = slab, x[slab]
        model = (khatri_rao([outer[:, i], middle[:, j]]).T @ inner[:, k]).view(cells.shape)
        known = None if observed is None else observed.where(x, slab)
        if known is not None:
            cells = cells.where(known, model)
        if filled is not None:
            filled[slab] = cells
        error = model.sub_(cells)
        if axis is None:
            total += error.view(-1).dot(error.view(-1))
            continue
        sums, others = total[:, slab[axis]], [other for other in range(3) if other != axis]
        data = cells.to(error.dtype) if known is None else cells.mul_(known)
        sums[0] += error.square_().sum(others)
        sums[1] += data.square().sum(others)
        sums[2] += cells.numel() // cells.shape[axis] if known is None else known.sum(others)
    return total
