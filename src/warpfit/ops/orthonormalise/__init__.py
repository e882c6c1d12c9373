"""Orthonormal rows: a full set, even from dependent rows."""

from torch import Tensor

from warpfit.ops.dispatch import spec_on
from warpfit.ops.orthonormalise import cholesky, config, reference


def orthonormalise(rows: Tensor) -> Tensor:
    """For float64 `(count, size)`, count ≤ size, with entries of at most about 1.

    The first k rows of the result span the first k of `rows`. Their signs are arbitrary.
    """
    spec = spec_on("orthonormalise", rows.device)
    if spec is None:
        return reference.orthonormalise(rows)
    if len(rows) > config.MOST_ROWS:
        return cholesky.orthonormalise(rows)
    from warpfit.ops.orthonormalise import gpu

    return gpu.orthonormalise(rows.contiguous(), spec)
