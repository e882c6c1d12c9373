"""Orthonormal rows by Householder reflections, which give a full set even from dependent rows."""

from torch import Tensor

from warpfit.ops.orthonormalise import config, reference
from warpfit.runtime.device import spec_of


def orthonormalise(rows: Tensor) -> Tensor:
    """For float64 `(count, size)`, count ≤ size, with entries of at most about 1.

    The first k rows of the result span the first k of `rows`. Their signs are arbitrary.
    """
    spec = spec_of(rows.device)
    if spec is None or len(rows) > config.MOST_ROWS:
        return reference.orthonormalise(rows)
    from warpfit.ops.orthonormalise import gpu

    return gpu.orthonormalise(rows.contiguous(), spec)
