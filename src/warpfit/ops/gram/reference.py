import torch
from torch import Tensor

_SLAB_ELEMENTS = 1 << 20


def gram(x: Tensor, y: Tensor) -> Tensor:
    total = x.new_zeros(x.shape[1], y.shape[1])
    # einsum copies what it unfolds, so it gets a slab at a time.
    step = max(_SLAB_ELEMENTS // max(x[:1].numel(), y[:1].numel(), 1), 1)
    for x_slab, y_slab in zip(x.split(step), y.split(step), strict=True):
        total += torch.einsum("bia,bja->ij", x_slab, y_slab)
    return total
