"""Tensor times vector, once for each component: the lower levels of a dimension tree."""

from torch import Tensor

from warpfit.ops.dispatch import spec_for
from warpfit.ops.ttv import config, reference


def ttv(partial: Tensor, factor: Tensor) -> Tensor:
    """Contract `partial (columns, before, depth, after)` with `factor (columns, depth)`.

    Both are contiguous. The result is `(columns, before, after)`.
    """
    spec = spec_for("ttv", partial)
    if spec is None:
        return reference.ttv(partial, factor)
    from warpfit.ops.ttv import gpu

    return gpu.ttv(partial, factor, config.plan(partial.shape, partial.itemsize, spec))
