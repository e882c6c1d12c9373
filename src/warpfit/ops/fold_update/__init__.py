"""`als_update` for models of several ranks, each with its own held-out blocks."""

import torch
from torch import Tensor

from warpfit.ops.als_update.models import Models
from warpfit.ops.dispatch import spec_on
from warpfit.ops.fold_update.layout import Blocks, shared_memory
from warpfit.runtime.device import is_gpu

LARGEST_RANK = 64
MOST_CLASSES = 16
_STATIC_BYTES = 64  # of the kernel's shared memory


def applies(rank: int, classes: int, device: torch.device) -> bool:
    """Elsewhere `als_update.by_rows` does the same, with a normal matrix for each row."""
    spec = spec_on("fold_update", device)
    compiled = (
        shared_memory(rank) + _STATIC_BYTES <= spec.shared_memory if spec else not is_gpu(device)
    )
    return compiled and rank <= LARGEST_RANK and classes <= MOST_CLASSES


def fold_update(
    models: Models, blocks: Blocks, mode: int, product: Tensor, gain: Tensor, nonnegative: bool
) -> None:
    """It keeps `blocks.grams` up to date, in place of `models.grams`."""
    if (spec := spec_on("fold_update", product.device)) is None:
        from warpfit.ops.fold_update import cpu

        return cpu.fold_update(models, blocks, mode, product, gain, nonnegative)
    from warpfit.ops.fold_update import gpu

    return gpu.fold_update(models, blocks, mode, product, gain, nonnegative, spec)
