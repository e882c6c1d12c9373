"""Tucker layers for PyTorch, network compression, and training with no backward pass.

- `TuckerLinear`, `TuckerConv1d`, `TuckerConv2d`, `TuckerConv3d` and `TuckerEmbedding` replace
  PyTorch's layers of those names. They hold the weight as a Tucker model, and never build it.
- `compress` copies a trained network, with Tucker layers in place of its own. `restore` opens a
  saved copy.
- `NES` is an optimiser that needs only forward passes, so the loss may have no gradient.

Only these names are public.

Examples
--------
>>> import torch
>>> import warpfit as wf
>>> layer = wf.nn.TuckerLinear((28, 28), (16, 32), rank=8)  # for torch.nn.Linear(784, 512)
>>> layer(torch.ones(5, 784)).shape
torch.Size([5, 512])
"""

from warpfit.nn.compression import compress
from warpfit.nn.compression.restoring import restore
from warpfit.nn.nes import NES
from warpfit.nn.tucker_conv import TuckerConv1d, TuckerConv2d, TuckerConv3d
from warpfit.nn.tucker_embedding import TuckerEmbedding
from warpfit.nn.tucker_linear import TuckerLinear

__all__ = [
    "NES",
    "TuckerConv1d",
    "TuckerConv2d",
    "TuckerConv3d",
    "TuckerEmbedding",
    "TuckerLinear",
    "compress",
    "restore",
]
