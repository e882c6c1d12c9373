"""A sparse matrix, or its quotient by a low-rank model, times that model's other factor."""

from torch import Tensor
from torch.nn.functional import pad

from warpfit.ops.dispatch import runs_loops, spec_for
from warpfit.ops.spmm import config, reference
from warpfit.ops.spmm.matrix import SparseMatrix, Term
from warpfit.ops.tiling import ceil_div


def spmm(x: SparseMatrix, own: Tensor, other: Tensor, term: Term, scale: float = 1.0) -> Tensor:
    """The sum over each row's entries, times `scale`, of their `term` and a slice of `other`.

    `own`, `other` and the result are `(models, rank, size)`, along rows, columns and rows. For
    "loss", the result is each model's sum of the terms alone, in float64.
    """
    if term != "plain" or (len(other) == 1 and other.shape[1] * other.itemsize <= config.BAND):
        return _by_models(x, own, other, term, scale)
    # With no model in the terms, all components share each read of the entries, in wide bands.
    models, rank, depth = other.shape
    bands = ceil_div(models * rank * other.itemsize, config.BAND)
    width, columns = ceil_div(models * rank, bands), other.flatten(0, 1)
    if bands * width > len(columns):
        columns = pad(columns, (0, 0, 0, bands * width - len(columns)))
    sums = _by_models(x, own, columns.view(bands, width, depth), term, scale)
    return sums.flatten(0, 1)[: models * rank].view(models, rank, -1)


def _by_models(x: SparseMatrix, own: Tensor, other: Tensor, term: Term, scale: float) -> Tensor:
    if (spec := spec_for("spmm", other)) is not None:
        models, rank, _ = other.shape
        plan = config.plan(x.shape, len(x.values), rank * other.itemsize, models, spec)
        if plan is not None:
            from warpfit.ops.spmm import gpu

            return gpu.spmm(x, own, other, term, scale, plan, spec)
    if runs_loops(other.device):
        from warpfit.ops.spmm import cpu

        return cpu.spmm(x, own, other, term, scale)
    return reference.spmm(x, own, other, term, scale)
