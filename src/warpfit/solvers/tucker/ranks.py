"""ST-HOSVD that chooses its ranks, so that what it leaves out stays within a bound."""

import torch
from torch import Tensor

from warpfit.data.dense import DenseOperand
from warpfit.data.operand import Operand
from warpfit.ops.multilinear import unfold
from warpfit.solvers.tucker.start import iterated_basis

_LONG_MODE = 1024  # whose Gram matrix is too large to decompose whole
_SLAB_ELEMENTS = 1 << 22
# A Gram matrix knows its eigenvalues to its rounding error times the whole, not times each.
_MARGIN = 100

Spectrum = tuple[Tensor, Tensor]  # falling squared singular values, and their vectors as rows


def _of_gram(gram: Tensor) -> Spectrum:
    values, vectors = torch.linalg.eigh(gram)
    return values.flip(0), vectors.T.flip(0)


def _leading(operand: Operand, mode: int, spare: float) -> Spectrum:
    """Enough of the spectrum to leave out well under `spare`."""
    size, count = operand.shape[mode], 32
    while True:
        basis = iterated_basis(operand, mode, min(count, size), operand.squared_norm)
        values, turn = _of_gram(operand.gram(mode, basis.to(operand.dtype)) @ basis.T)
        if count >= size or operand.squared_norm - float(values.sum()) <= spare * 0.8:
            return values, turn @ basis
        count *= 2


def _fine(operand: Operand, mode: int, share: float) -> Spectrum:
    """From an unfolding in float64, without squaring it if that would lose `share` of the whole."""
    if not isinstance(operand, DenseOperand):
        raise ValueError(
            "rel_error is too small for a sparse tensor of this dtype. It must be above about "
            "1e-2 in float32 and 1e-6 in float64"
        )
    size = operand.shape[mode]
    fibres = unfold(operand.ttm_chain([None] * len(operand.shape)), mode).T
    slabs = map(Tensor.double, fibres.split(max(_SLAB_ELEMENTS // size, 4 * size)))
    if share > _MARGIN * torch.finfo(torch.float64).eps and size <= len(fibres):
        grams = (slab.T @ slab for slab in slabs)
        return _of_gram(sum(grams, next(grams)))
    triangle = fibres[:0].double()
    for slab in slabs:
        triangle = torch.linalg.qr(torch.cat([triangle, slab]), mode="r").R
    _, values, vectors = torch.linalg.svd(triangle, full_matrices=False)
    return values.square(), vectors


def bases_within(operand: Operand, allowed: float) -> list[Tensor | None]:
    """Orthonormal factors whose model has a squared error of at most `allowed`."""
    whole, order = operand.squared_norm or 1, len(operand.shape)
    factors: list[Tensor | None] = [None] * order
    # Short modes go first: they are cheap, and shrink the data for the long ones.
    for turn, mode in enumerate(sorted(range(order), key=operand.shape.__getitem__)):
        spare, unseen = allowed / (order - turn), 0.0
        if operand.squared_norm and spare < _MARGIN * operand.noise * whole:
            values, vectors = _fine(operand, mode, spare / whole)
        elif operand.shape[mode] <= _LONG_MODE:
            values, vectors = _of_gram(operand.gram(mode))
            unseen = 4 * operand.noise * operand.squared_norm
        else:
            values, vectors = _leading(operand, mode, spare)
            unseen = (1 + 4 * operand.noise) * operand.squared_norm - float(values.sum())
        left_out = torch.nn.functional.pad(values[1:].flip(0).cumsum(0).flip(0), (0, 1)) + unseen
        rank = min(1 + int((left_out > spare).sum()), len(values))
        allowed -= max(float(left_out[rank - 1]), 0)
        factors[mode] = basis = vectors[:rank].contiguous()
        if turn < order - 1:
            operand = operand.truncated(mode, basis.to(operand.dtype))
    return factors
