"""One tensor's unfolding times the transpose of another's, with neither unfolded."""

from functools import reduce

from torch import Tensor

from warpfit.ops.dispatch import spec_for
from warpfit.ops.gram import config, reference
from warpfit.ops.ttm import ttm
from warpfit.runtime.precision import Precision

_SLAB_ELEMENTS = 1 << 21


def gram(x: Tensor, y: Tensor, precision: Precision) -> Tensor:
    """`(rows, columns)` from contiguous `x (before, rows, after)`, `y (before, columns, after)`."""
    spec = spec_for("gram", x)
    if spec is None or x.numel() == 0 or y.numel() == 0:
        return reference.gram(x, y)
    if x.shape[2] == 1 and 4 * y.shape[1] <= x.shape[1]:
        # This is a ttm along the first axis. Its kernel is faster, but copies y: so, in slabs.
        step = max(_SLAB_ELEMENTS // y.shape[1], 1)
        slabs = zip(x[..., 0].split(step), y[..., 0].split(step), strict=True)
        return reduce(Tensor.add_, (ttm(a[None], b.T, precision)[0].T for a, b in slabs))
    from warpfit.ops.gram import gpu

    return gpu.gram(x, y, config.plan(x.shape, y.shape[1], x.dtype, precision, spec))
