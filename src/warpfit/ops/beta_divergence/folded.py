"""The same for a CP model of a tensor, read as a matrix: the axes before a cut by the rest.

Each side's factor is the Khatri-Rao product of its axes' factors.
"""

import math
from collections.abc import Sequence

from torch import Tensor

from warpfit.ops import beta_divergence
from warpfit.ops.beta_divergence import reference
from warpfit.ops.divergence import Divergence
from warpfit.ops.khatri_rao import khatri_rao
from warpfit.ops.observed import Observed
from warpfit.ops.tiling import add_splits, around
from warpfit.ops.ttv import ttv
from warpfit.runtime.precision import Precision

# Numbers for each one of a side's factor. The side that is summed over is packed for the kernel.
_OWN_COPIES, _OTHER_COPIES = 5, 10


def _cut_for(shape: Sequence[int], axis: int) -> tuple[int, int]:
    """The numbers that it takes for each component, and the cut that takes the fewest."""

    def numbers(cut: int) -> int:
        sides = math.prod(shape[:cut]), math.prod(shape[cut:])
        return _OWN_COPIES * sides[axis >= cut] + _OTHER_COPIES * sides[axis < cut]

    return min((numbers(cut), cut) for cut in range(1, len(shape)))


def workspace(shape: Sequence[int], columns: int) -> int:
    """In numbers."""
    return (columns + 8) * max(_cut_for(shape, axis)[0] for axis in range(len(shape)))


def _folded(
    x: Tensor, factors: Sequence[Tensor], axis: int
) -> tuple[Tensor, list[Tensor], int, range]:
    """The matrix and its two factors; the side that has `axis`, and all of that side's axes."""
    cut = _cut_for(x.shape, axis)[1]
    sides = [khatri_rao(factors[:cut]), khatri_rao(factors[cut:])]
    own = range(cut) if axis < cut else range(cut, x.ndim)
    return x.view(sides[0].shape[2], -1), sides, int(axis >= cut), own


def _as_matrix(observed: Observed | None, matrix: Tensor) -> Observed | None:
    if observed is None or observed.mask is None:
        return observed
    return observed._replace(mask=observed.mask.view(matrix.shape))


def gradient_parts(
    x: Tensor,
    factors: Sequence[Tensor],
    axis: int,
    loss: Divergence,
    precision: Precision,
    observed: Observed | None,
) -> tuple[Tensor, Tensor]:
    matrix, sides, side, own = _folded(x, factors, axis)
    observed = _as_matrix(observed, matrix)
    parts = beta_divergence.gradient_parts(matrix, sides, side, loss, precision, observed)
    if len(own) == 1:
        return parts

    def contracted(terms: Tensor) -> Tensor:
        sums, sizes = add_splits(terms).flatten(0, 1), [x.shape[a] for a in own]
        is_shared = sums.shape[1] < math.prod(sizes)
        for other in (a for a in reversed(own) if a != axis):
            vectors, place = factors[other].flatten(0, 1), other - own.start
            if is_shared:
                sums = sums * vectors.sum(1, keepdim=True)
            else:
                sums = ttv(sums.contiguous().view(-1, *around(sizes, place, place + 1)), vectors)
            del sizes[place]
        return sums.view(1, *factors[axis].shape[:2], -1)

    return contracted(parts[0]), contracted(parts[1])


def divergence(
    x: Tensor, factors: Sequence[Tensor], loss: Divergence, observed: Observed | None
) -> Tensor:
    matrix, sides, _, _ = _folded(x, factors, 0)
    return beta_divergence.divergence(matrix, sides, loss, _as_matrix(observed, matrix))


def slice_divergences(
    x: Tensor, factors: Sequence[Tensor], axis: int, loss: Divergence, observed: Observed | None
) -> Tensor:
    """`(models, size)`, in float64."""
    matrix, sides, side, own = _folded(x, factors, axis)
    sums = reference.slice_divergences(matrix, sides, side, loss, _as_matrix(observed, matrix))
    place = axis - own.start
    return sums.view(-1, *around([x.shape[a] for a in own], place, place + 1)).sum((1, 3))
