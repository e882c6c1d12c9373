"""The leading left singular vectors of a mode's unfolding, which is never formed."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from warpfit.data.operands.protocols import SvdOperand

_OVERSAMPLING = 8
_ITERATIONS = 2
_FILL = 0.05


def signs(rows: Tensor) -> Tensor:
    """For each row, as a column, the sign that makes its largest entry positive."""
    largest = rows.gather(-1, rows.abs().argmax(-1, keepdim=True))
    return torch.ones_like(largest).copysign(largest)


def unit_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The rows at length 1, or 0, and their lengths."""
    lengths = rows.norm(dim=1)
    return (rows / lengths.where(lengths > 0, 1)[:, None]).contiguous(), lengths


def positive_parts(rows: Tensor) -> Tensor:
    """Each row's larger side, with a little everywhere so that no entry starts at its bound."""
    upper, lower = rows.clamp(min=0), (-rows).clamp(min=0)
    larger = upper.where(upper.norm(dim=1, keepdim=True) >= lower.norm(dim=1, keepdim=True), lower)
    return normalize(
        normalize(larger) + _FILL * scramble(len(rows), rows.shape[1], 0).abs().to(rows.device)
    )


def scramble(rows: int, size: int, seed: int) -> Tensor:
    """Rows of length 1 that are orthogonal to nothing in particular, and always the same."""
    values = np.random.default_rng(seed).random((rows, size)) - 0.5
    return torch.from_numpy(values / np.linalg.norm(values, axis=1, keepdims=True))


def eigenpairs(symmetric: Tensor) -> tuple[Tensor, Tensor]:
    """Eigenvalues, descending, and their vectors as rows."""
    values, vectors = torch.linalg.eigh(symmetric)
    return values.flip(0), vectors.T.flip(0)


def _singular_pairs(wide: Tensor, cutoff: float) -> tuple[Tensor, Tensor]:
    """Singular values and right vectors, right down to `cutoff` times the largest value."""
    if cutoff**2 < 100 * torch.finfo(wide.dtype).eps:
        return torch.linalg.svd(wide, full_matrices=False)[1:]
    squares, left = eigenpairs(wide @ wide.T)  # quicker, with half the digits
    return squares.clamp(min=0).sqrt(), normalize(left @ wide, eps=1e-300)


def _iterates(size: int, count: int) -> bool:
    """Whether subspace iteration costs less than the whole Gram matrix."""
    return size > 2 * _ITERATIONS * (count + _OVERSAMPLING)


def bytes_needed(operand: SvdOperand, mode: int, count: int) -> int:
    """What `leading_subspace` allocates, as far as it grows with the data."""
    size = operand.shape[mode]
    width = count + _OVERSAMPLING if _iterates(size, count) else 1
    return operand.gram_workspace(mode, width) + 4 * operand.dtype.itemsize * width * size


def leading_subspace(operand: SvdOperand, mode: int, count: int) -> Tensor:
    """Up to `count` orthonormal float64 rows: fewer if the rest would be rounding noise.

    They are on the host, which is quicker than a GPU at algebra this small.
    """
    size, scale, cutoff = operand.shape[mode], operand.squared_norm or 1, 8 * operand.noise

    def resolved(values: Tensor, vectors: Tensor) -> Tensor:
        return vectors[: int((values > cutoff * values.abs().max()).sum())]

    # A product of two slices is observed less often than a square, so the diagonal is too large.
    excess = torch.zeros(size, dtype=torch.float64, device="cpu")
    if operand.missing:
        excess = (1 - operand.missing.observed_share) * operand.missing.slice_squares(mode).cpu()

    if _iterates(size, count):
        basis = scramble(count + _OVERSAMPLING, size, mode)
        for _ in range(_ITERATIONS):
            if len(basis):
                image = operand.gram(mode, basis.to(operand.device, operand.dtype)).cpu()
                basis = resolved(*_singular_pairs((image - basis * excess) / scale, cutoff))
    else:
        basis = resolved(*eigenpairs((operand.gram(mode).cpu() - excess.diag()) / scale))
    # A Gram matrix in float32 loses components a thousand times fainter than the first.
    if operand.original and len(basis) < min(count, size):
        return leading_subspace(operand.original, mode, count)
    return basis[:count] * signs(basis[:count])
