"""The leading left singular vectors of a mode's unfolding, which is never formed."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from warpfit.data.operand import Operand

_OVERSAMPLING = 8
_ITERATIONS = 2
# Below this share of the largest, an eigenvalue of a float32 Gram matrix is rounding noise.
_RESOLVED = 1e-6


def signs(rows: Tensor) -> Tensor:
    """For each row, as a column, the sign that makes its largest entry positive."""
    largest = rows.gather(-1, rows.abs().argmax(-1, keepdim=True))
    return torch.ones_like(largest).copysign(largest)


def scramble(rows: int, size: int, seed: int) -> Tensor:
    """Rows of length 1 that are orthogonal to nothing in particular, and always the same."""
    values = np.random.default_rng(seed).random((rows, size))
    return normalize(torch.from_numpy(values).sub_(0.5))


def _eigenpairs(symmetric: Tensor, cutoff: float) -> tuple[Tensor, Tensor]:
    """Eigenvalues above `cutoff` times the largest, descending, and their vectors as rows."""
    values, vectors = torch.linalg.eigh(symmetric)
    count = int((values > cutoff * values[-1]).sum())
    return values.flip(0)[:count], vectors.T.flip(0)[:count]


def leading_subspace(operand: Operand, mode: int, count: int) -> Tensor:
    """Up to `count` orthonormal float64 rows: fewer if the unfolding's rank is lower.

    They are on the host, which is quicker than a GPU at algebra this small.
    """
    size, width = operand.shape[mode], count + _OVERSAMPLING
    scale = operand.squared_norm or 1
    if size <= 2 * _ITERATIONS * width:  # the whole Gram matrix costs no more than iterating
        basis = _eigenpairs(operand.gram(mode).cpu() / scale, _RESOLVED)[1]
    else:
        basis = scramble(width, size, mode)
        for _ in range(_ITERATIONS):
            image = operand.gram(mode, basis.to(operand.device, operand.dtype)).cpu() / scale
            values, vectors = _eigenpairs(image @ image.T, _RESOLVED**2)
            basis = values.rsqrt()[:, None] * vectors @ image
            if len(basis) == 0:
                break
    return basis[:count] * signs(basis[:count])
