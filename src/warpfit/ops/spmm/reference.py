import torch
from torch import Tensor

from warpfit.ops.divergence import Divergence
from warpfit.ops.spmm.matrix import SparseMatrix, Term

_SLAB_ELEMENTS = 1 << 24


def spmm(x: SparseMatrix, own: Tensor, other: Tensor, term: Term, scale: float) -> Tensor:
    models, rank, _ = other.shape
    out, loss = other.new_zeros(models, rank, x.shape[0]), other.new_zeros(models).double()
    step = max(_SLAB_ELEMENTS // (models * rank), 1)
    slabs = (part.split(step) for part in (x.rows, x.columns, x.values))
    for rows, columns, values in zip(*slabs, strict=True):
        dense, cells = other[..., columns], values * scale
        weights = cells
        if term != "plain":
            model = (own[..., rows] * dense).sum(1, keepdim=True)
            weights = Divergence(1, scale).gradient_parts(cells, model)[0]
        if term == "loss":
            loss += (torch.xlogy(cells, weights) - cells).sum((1, 2), dtype=torch.float64)
        else:
            out.index_add_(2, rows, weights * dense)
    return loss if term == "loss" else out
