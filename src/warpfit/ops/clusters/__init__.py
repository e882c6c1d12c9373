"""Sums over the members of each cluster. They are the same from run to run."""

import torch
from torch import Tensor

from warpfit.ops.sparse_mttkrp import sparse_mttkrp

_CELLS_AT_ONCE = 1 << 24
_CELLS_IN_CACHE = 1 << 18


def cluster_sums(
    x: Tensor, labels: Tensor, count: int, weights: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Each cluster's weighted sum of rows, and its weight as a column."""
    if x.is_cpu:
        from warpfit.ops.clusters import cpu

        return cpu.cluster_sums(
            x, labels, count, x.new_ones(len(x)) if weights is None else weights
        )
    keys = labels.short() if count <= 1 << 15 else labels  # a radix sort passes over each byte
    rows, order = keys.sort(stable=True)
    rows = rows.long()
    if weights is None:
        shares = x.new_ones(len(x))
        totals = torch.searchsorted(rows, torch.arange(count + 1, device=x.device)).diff()[:, None]
    else:
        shares = weights[order]
        totals = sparse_mttkrp(rows, [rows], shares, [x.new_ones(count, 1)], count, rows_rise=True)
    return sparse_mttkrp(rows, [order], shares, [x], count, rows_rise=True), totals.to(x.dtype)


def squared_errors(x: Tensor, centres: Tensor, labels: Tensor) -> Tensor:
    """From each row to its centre. Taken from differences, they are right even when tiny."""
    step = max((_CELLS_IN_CACHE if x.is_cpu else _CELLS_AT_ONCE) // x.shape[1], 1)
    blocks = zip(x.split(step), labels.split(step), strict=True)
    return torch.cat(
        [centres.index_select(0, own).sub_(rows).square_().sum(1) for rows, own in blocks]
    )
