"""Tensor and matrix learning on its own GPU kernels. Only the names in `__all__` are public."""

import sys

import lazy_loader

__version__ = "0.1.0"

# Names load on first use, so that `warpfit --help` does not wait for PyTorch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

# A pickle names the module that a class or function was in. Older releases had these.
for _former in (
    *("kernels", "kernels.blas", "kernels.gemm", "kernels.sparse", "kernels.tensor"),
    *("kernels.vector", "estimators.mbp_search", "estimators.semi_supervised"),
    "estimators.svc",
):
    sys.modules[f"{__name__}.{_former}"] = sys.modules[__name__]
