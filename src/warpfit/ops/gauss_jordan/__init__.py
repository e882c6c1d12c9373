"""Inverses of positive definite float64 matrices that are too large for one block.

Unlike the vendor's routines, they never wait for the device, and a graph can record them.
"""

from torch import Tensor

from warpfit.ops.dispatch import spec_on
from warpfit.ops.gauss_jordan import reference


def _eliminated(matrices: Tensor, shifts: Tensor, *, triangular: bool) -> Tensor:
    if (spec := spec_on("gauss_jordan", matrices.device)) is None:
        return reference.eliminated(matrices, shifts, triangular)
    from warpfit.ops.gauss_jordan import gpu

    return gpu.eliminated(matrices, shifts, triangular, spec)


def inverse(matrices: Tensor, shifts: Tensor) -> Tensor:
    """Of contiguous `matrices (count, n, n)`, with `shifts (count,)` added to their diagonals."""
    return _eliminated(matrices, shifts, triangular=False)


def inverse_root(matrices: Tensor, shifts: Tensor) -> Tensor:
    """The same for their lower Cholesky factors."""
    return _eliminated(matrices, shifts, triangular=True)
