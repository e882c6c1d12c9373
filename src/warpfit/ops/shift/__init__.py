"""Moving dense rows into a frame. PyTorch is slow at these steps on a CPU if the rows are short."""

import numpy as np
import torch
from torch import Tensor

from warpfit.ops.dispatch import runs_loops
from warpfit.runtime.memory import empty


def extremes(x: Tensor) -> Tensor:
    """Two rows: each column's least cell, and its greatest."""
    if runs_loops(x.device):
        from warpfit.ops.shift import cpu

        return cpu.extremes(x.contiguous())
    return torch.stack([x.amin(0), x.amax(0)])


def medians(x: Tensor) -> Tensor:
    """Of each column: the lower one."""
    if not x.is_cpu:
        return x.median(0).values
    middle = (len(x) - 1) // 2
    return torch.from_numpy(np.partition(x.numpy(), middle, 0)[middle].copy())


def shifted(x: Tensor, origin: Tensor, scale: float, width: int) -> Tensor:
    """`(x − origin) · scale` in the type of `origin`, with columns of zeros up to `width`."""
    out = empty((len(x), width), origin)
    if runs_loops(x.device):
        from warpfit.ops.shift import cpu

        cpu.shift(x.contiguous(), origin, scale, out)
        return out
    torch.sub(x, origin, out=out[:, : len(origin)])
    out[:, len(origin) :] = 0
    return out.mul_(scale)
