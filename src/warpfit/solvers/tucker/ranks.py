"""ST-HOSVD that chooses its ranks, so that what it leaves out stays within a bound."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from warpfit.data.operands.dense import DenseOperand
from warpfit.data.operands.partitioned import PartitionedOperand
from warpfit.data.operands.protocols import TtmOperand
from warpfit.ops.multilinear import unfold
from warpfit.solvers.subspace import eigenpairs
from warpfit.solvers.tucker.start import iterated_basis

_LONG_MODE = 1024  # whose Gram matrix is too large to decompose whole
_LARGEST_RANK = 2048  # that is sought along such a mode
_SLAB_ELEMENTS = 1 << 22
# A Gram matrix knows its eigenvalues to its rounding error times the whole, not times each.
_MARGIN = 100

Reserve = Callable[[int], None]  # raises unless so many more bytes can be had
Spectrum = tuple[Tensor, Tensor]  # falling squared singular values, and their vectors as rows


def _leading(operand: TtmOperand, mode: int, spare: float, reserve: Reserve) -> Spectrum:
    """Enough of the spectrum to leave out well under `spare`."""
    size, count = operand.shape[mode], 32
    while True:
        reserve(48 * count * (size + count) + operand.gram_workspace(mode, count))
        basis = iterated_basis(operand, mode, count, operand.squared_norm)
        values, turn = eigenpairs(operand.gram(mode, basis.to(operand.dtype)) @ basis.T)
        excess = operand.squared_norm - float(values.sum()) - 0.8 * spare
        if count == size or excess <= 0:
            return values, turn @ basis
        # The further values are no larger than about the last, so it takes at least this many.
        least = count + excess / max(2 * float(values[-1]), excess / size)
        if least > _LARGEST_RANK:
            raise ValueError(
                f"rel_error would take a rank above {_LARGEST_RANK} along mode {mode}. Raise it, "
                "or give a rank"
            )
        count = min(2 * math.ceil(least), size, _LARGEST_RANK)


def _fine(operand: TtmOperand, mode: int, share: float, reserve: Reserve) -> Spectrum:
    """From an unfolding in float64, without squaring it if that would lose `share` of the whole."""
    cells = math.prod(operand.shape)
    can_unfold = isinstance(operand, DenseOperand) or (
        not isinstance(operand, PartitionedOperand) and operand.budget.make_room(32 * cells)
    )
    if cells > _SLAB_ELEMENTS and not can_unfold:
        raise ValueError(
            "rel_error is too small for a large sparse, streamed or sharded tensor of this dtype. "
            "It must be above about 1e-2 in float32 and 1e-6 in float64"
        )
    reserve(
        cells * operand.dtype.itemsize
        + 32 * min(cells, _SLAB_ELEMENTS + 4 * operand.shape[mode] ** 2)
    )
    size = operand.shape[mode]
    fibres = unfold(operand.ttm_chain([None] * len(operand.shape)), mode).T
    slabs = map(Tensor.double, fibres.split(max(_SLAB_ELEMENTS // size, 4 * size)))
    if share > _MARGIN * torch.finfo(torch.float64).eps and size <= len(fibres):
        grams = (slab.T @ slab for slab in slabs)
        return eigenpairs(sum(grams, next(grams)))
    triangle = fibres[:0].double()
    for slab in slabs:
        triangle = torch.linalg.qr(torch.cat([triangle, slab]), mode="r").R
    _, values, vectors = torch.linalg.svd(triangle, full_matrices=False)
    return values.square(), vectors


def bases_within(operand: TtmOperand, allowed: float, reserve: Reserve) -> list[Tensor | None]:
    """Orthonormal factors whose model has a squared error of at most `allowed`."""
    whole, order = operand.squared_norm or 1, len(operand.shape)
    factors: list[Tensor | None] = [None] * order
    # Short modes go first: they are cheap, and shrink the data for the long ones.
    for turn, mode in enumerate(sorted(range(order), key=operand.shape.__getitem__)):
        spare, unseen = allowed / (order - turn), 0.0
        if operand.squared_norm and spare < _MARGIN * operand.noise * whole:
            values, vectors = _fine(operand, mode, spare / whole, reserve)
        elif operand.shape[mode] <= _LONG_MODE:
            reserve(32 * operand.shape[mode] ** 2)
            values, vectors = eigenpairs(operand.gram(mode))
            unseen = 4 * operand.noise * operand.squared_norm
        else:
            values, vectors = _leading(operand, mode, spare, reserve)
            unseen = (1 + 4 * operand.noise) * operand.squared_norm - float(values.sum())
        left_out = torch.nn.functional.pad(values[1:].flip(0).cumsum(0).flip(0), (0, 1)) + unseen
        rank = min(1 + int((left_out > spare).sum()), len(values))
        allowed -= max(float(left_out[rank - 1]), 0)
        factors[mode] = basis = vectors[:rank].contiguous()
        if turn < order - 1:
            if isinstance(operand, DenseOperand):
                reserve(operand.gram_workspace(mode, rank))
            operand = operand.truncated(mode, basis.to(operand.dtype))
    return factors
