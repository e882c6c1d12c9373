"""The rank-1 update a += alpha · outer(x, y), for a matrix of any strides."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from warpfit.ops.dispatch import spec_on
from warpfit.ops.ger import config, reference
from warpfit.ops.layout import Layout, lines_of
from warpfit.runtime.device import KERNEL_DTYPES

Update = Callable[[Tensor, Tensor, Tensor, complex], None]


def prepare(a: Layout, dtype: torch.dtype, device: torch.device) -> Update:
    """A function `(a, x, y, alpha)` of contiguous vectors."""
    spec = spec_on("ger", device, dtype) if dtype in KERNEL_DTYPES else None
    if spec is None or 0 in a.shape:
        return reference.ger
    from warpfit.ops.ger import gpu

    lines = lines_of(a)

    @cache
    def launch_for(address_bits: int) -> Callable[..., None]:
        return gpu.prepare(config.plan(lines, dtype.itemsize, address_bits, spec), dtype, device)

    def by_kernel(matrix: Tensor, x: Tensor, y: Tensor, alpha: complex) -> None:
        across, along = (x, y) if lines.are_rows else (y, x)
        p, q = matrix.data_ptr(), along.data_ptr()
        launch_for((p | q) & 15)(p, across.data_ptr(), q, alpha.real)

    return by_kernel
