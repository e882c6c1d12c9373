"""Small products for each of many runs of rows, such as PARAFAC2's slices, which differ in length.

`z` is contiguous, `(models, rank, rows)`. The arithmetic is in float64 whatever its type.
"""

import torch
from torch import Tensor

from warpfit.ops.dispatch import runs_loops, spec_on
from warpfit.ops.ragged import config, reference
from warpfit.ops.ragged.runs import Runs
from warpfit.runtime.device import DeviceSpec


def spec_for(rank: int, device: torch.device) -> DeviceSpec | None:
    return spec_on("ragged", device) if rank <= config.LARGEST_RANK else None


def grams(z: Tensor, runs: Runs) -> Tensor:
    """`(models, runs, rank, rank)`, in float64."""
    if spec := spec_for(z.shape[1], z.device):
        from warpfit.ops.ragged import gpu

        return gpu.grams(z, runs, spec)
    if runs_loops(z.device):
        from warpfit.ops.ragged import cpu

        return cpu.grams(z, runs)
    return reference.grams(z, runs)


def products(z: Tensor, matrices: Tensor, runs: Runs) -> Tensor:
    """Each row times its run's matrix, from float64 `matrices (models, runs, rank, rank)`."""
    if spec := spec_for(z.shape[1], z.device):
        from warpfit.ops.ragged import gpu

        return gpu.products(z, matrices.contiguous(), runs, spec)
    if runs_loops(z.device):
        from warpfit.ops.ragged import cpu

        return cpu.products(z, matrices.contiguous(), runs)
    return reference.products(z, matrices, runs)
