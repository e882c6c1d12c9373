"""`als_update` for models of several ranks, each with its own held-out blocks."""

import torch
from torch import Tensor

from warpfit.ops.als_update.models import Models
from warpfit.ops.fold_update.layout import Blocks
from warpfit.runtime.device import spec_of

LARGEST_RANK = 64  # three matrices must fit in shared memory
MOST_CLASSES = 16


def applies(rank: int, classes: int, device: torch.device) -> bool:
    """Elsewhere `als_update.by_rows` does the same, with a normal matrix for each row."""
    compiled = device.type == "cpu" or spec_of(device) is not None
    return compiled and rank <= LARGEST_RANK and classes <= MOST_CLASSES


def fold_update(
    models: Models, blocks: Blocks, mode: int, product: Tensor, gain: Tensor, nonnegative: bool
) -> None:
    """It keeps `blocks.grams` up to date, in place of `models.grams`."""
    if (spec := spec_of(product.device)) is None:
        from warpfit.ops.fold_update import cpu

        return cpu.fold_update(models, blocks, mode, product, gain, nonnegative)
    from warpfit.ops.fold_update import gpu

    return gpu.fold_update(models, blocks, mode, product, gain, nonnegative, spec)
