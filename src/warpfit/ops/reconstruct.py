"""The dense tensor that CP factors stand for: one vendor matrix product."""

from collections.abc import Sequence

from torch import Tensor

from warpfit.ops.khatri_rao import khatri_rao
from warpfit.ops.tiling import around


def reconstruct(factors: Sequence[Tensor]) -> Tensor:
    """The sum of the outer products of the rows of `factors (rank, size)`."""
    shape = [factor.shape[1] for factor in factors]
    cut = min(range(1, len(shape)), key=lambda mode: sum(around(shape, mode, mode)))
    return (khatri_rao(factors[:cut]).T @ khatri_rao(factors[cut:])).view(shape)
