"""PyTorch modules, and the engines behind the estimators. Only `__all__` is public."""

from warpfit.nn.compression import compress
from warpfit.nn.nes import NES
from warpfit.nn.tucker_conv import TuckerConv2d
from warpfit.nn.tucker_linear import TuckerLinear

__all__ = ["NES", "TuckerConv2d", "TuckerLinear", "compress"]
