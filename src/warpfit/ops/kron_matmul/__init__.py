"""`left @ x @ right.T` for each of many small matrices x."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from warpfit.ops.dispatch import spec_on
from warpfit.ops.kron_matmul import config, reference
from warpfit.runtime.device import KERNEL_DTYPES

Product = Callable[[Tensor, Tensor, Tensor, Tensor | None, Tensor], None]


def prepare(
    count: int,
    given: tuple[int, int],
    made: tuple[int, int],
    transposed: bool,
    dtype: torch.dtype,
    device: torch.device,
) -> Product:
    """A function `(x, left, right, bias, out)` of contiguous tensors, with the samples end to end.

    With `transposed` it takes the factors' transposes.
    """
    spec = spec_on("kron_matmul", device, dtype) if dtype in KERNEL_DTYPES else None
    if not (spec and (plan := config.plan(count, given, made, dtype.itemsize, spec))):
        return partial(reference.kron_matmul, given, transposed)
    from warpfit.ops.kron_matmul import gpu

    launch = gpu.launcher(plan, given + made, transposed, dtype, device, spec)

    def by_kernel(x: Tensor, left: Tensor, right: Tensor, bias: Tensor | None, out: Tensor) -> None:
        offsets = 0 if bias is None else bias.data_ptr()
        launch(x.data_ptr(), left.data_ptr(), right.data_ptr(), offsets, out.data_ptr(), count)

    return by_kernel
