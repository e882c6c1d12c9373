"""MTTKRP over the entries of a sparse tensor."""

from collections.abc import Sequence

from torch import Tensor

from warpfit.ops.dispatch import runs_loops, spec_for
from warpfit.ops.sparse_mttkrp import config, reference
from warpfit.ops.spmm.matrix import Term
from warpfit.runtime.device import KERNEL_DTYPES


def sparse_mttkrp(
    rows: Tensor,
    indices: Sequence[Tensor],
    values: Tensor,
    factors: Sequence[Tensor],
    size: int,
    *,
    rows_rise: bool,
) -> Tensor:
    """`(size, columns)`: each value times its row of each factor, added to its row of the result.

    `rows`, `values` and each of `indices` are contiguous vectors, and the indices are of one type.
    `factors` are `(their size, columns)`. Unless the rows rise, a GPU adds with atomics.
    """
    if len(values) and values.dtype in KERNEL_DTYPES and factors[0].shape[1]:
        spec = spec_for("sparse_mttkrp", values)
        if spec is not None and len(factors) <= config.MOST_FACTORS:
            from warpfit.ops.sparse_mttkrp import gpu

            return gpu.sparse_mttkrp(rows, indices, values, factors, size, rows_rise, spec)
        if runs_loops(values.device):
            from warpfit.ops.sparse_mttkrp import cpu

            return cpu.sparse_mttkrp(rows, indices, values, factors, size, rows_rise)
    return reference.sparse_mttkrp(rows, indices, values, factors, size)


def model_sums(
    indices: Tensor, values: Tensor, factors: Sequence[Tensor], mode: int, term: Term, scale: float
) -> Tensor:
    """The MTTKRP `(models, rank, size)` of the entries' quotients by CP models.

    The entries are sorted by `mode`, and count `scale` times. For "loss" it is `(models, 1, size)`:
    each slice's sum of the terms alone.
    """
    if len(values):
        spec, width = spec_for("sparse_mttkrp", values), factors[0].shape[1] * values.itemsize
        if spec and len(factors) <= config.MOST_FACTORS and width <= config.LONGEST_MODEL:
            from warpfit.ops.sparse_mttkrp import gpu

            return gpu.model_sums(indices, values, factors, mode, term, scale, spec)
        if runs_loops(values.device):
            from warpfit.ops.sparse_mttkrp import cpu

            return cpu.model_sums(indices, values, factors, mode, term, scale)
    return reference.model_sums(indices, values, factors, mode, term, scale)
