"""The Khatri-Rao product. It only writes its result, so broadcasting serves on every device."""

from collections.abc import Sequence
from functools import reduce

from torch import Tensor


def khatri_rao(matrices: Sequence[Tensor], axis: int = -1) -> Tensor:
    """Kronecker products along the negative `axis`, the first matrix varying slowest."""

    def pair(slow: Tensor, fast: Tensor) -> Tensor:
        return (slow.unsqueeze(axis) * fast.unsqueeze(axis - 1)).flatten(axis - 1, axis)

    return reduce(pair, matrices)
