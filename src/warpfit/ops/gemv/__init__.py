"""A matrix of any strides times a vector, with a bias and an activation."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from warpfit.ops.dispatch import spec_on
from warpfit.ops.gemv import config, reference
from warpfit.ops.layout import Layout
from warpfit.runtime.device import KERNEL_DTYPES

Product = Callable[[Tensor, Tensor, Tensor | None, Tensor], None]


def prepare(a: Layout, activation: str, dtype: torch.dtype, device: torch.device) -> Product:
    """A function `(a, x, bias, out)` of contiguous vectors; `a` says where its layout begins."""
    spec = spec_on("gemv", device, dtype) if dtype in KERNEL_DTYPES else None
    if spec is None or 0 in a.shape:
        return lambda start, x, bias, out: reference.gemv(a.view(start), x, bias, activation, out)
    from warpfit.ops.gemv import gpu

    @cache
    def launch_for(address_bits: int) -> Product:
        plan = config.plan(a, dtype.itemsize, address_bits, spec)
        return gpu.prepare(plan, activation, dtype, device)

    def by_kernel(start: Tensor, x: Tensor, bias: Tensor | None, out: Tensor) -> None:
        launch_for((start.data_ptr() | x.data_ptr()) & 15)(start, x, bias, out)

    return by_kernel
