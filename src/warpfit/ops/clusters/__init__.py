"""Sums over the members of each cluster, and the members' distances to their centres."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from warpfit.ops.clusters import gpu, reference
from warpfit.ops.clusters.config import roundings_for
from warpfit.ops.dispatch import runs_loops, spec_for
from warpfit.ops.distances.points import NOISE, Points
from warpfit.ops.sparse_rows import Rows, SparseRows
from warpfit.runtime.memory import require

_CELLS_AT_ONCE = 1 << 24


class ClusterSums:
    """Each cluster's weighted sum of rows, and its weight. No cell or weight is beyond ±1.

    Each term is cut into a few *digits*: multiples of fixed units, so short that any sum of them is
    exact in float64. The order of adding then does not matter, and subtracting leaves no trace. So
    only the samples whose label changes are read, and equal labels give equal sums to the bit.
    """

    def __init__(self, points: Points, weights: Tensor | None, count: int) -> None:
        self._x = x = points.values
        self._weights, self._roundings = weights, roundings_for(points, weights)
        self._spec = spec_for("cluster_sums", points.norms)
        shape = (count, len(self._roundings), x.shape[1] + 1)
        copies = gpu.copies_for(len(x), shape) if self._spec else 1
        require(8 * count * shape[2] * (copies * shape[1] + 6), x.device, "Use fewer centres")
        self._digits = self._roundings.new_zeros(copies, *shape)
        self.labels = torch.full((len(x),), -1, dtype=torch.int32, device=x.device)

    @cached_property
    def arrays(self) -> tuple[Any, ...]:
        """All that a compiled loop needs to move samples."""
        from warpfit.ops.clusters import cpu

        return cpu.as_arrays(self._x, self._weights, self._roundings, self.labels, self._digits)

    def assign(self, labels: Tensor) -> None:
        """Move the samples to these clusters."""
        terms = self._x, self._weights, self._roundings
        if self._spec is not None:
            gpu.move(*terms, self.labels, labels, self._digits, self._spec)
        elif runs_loops(labels.device):
            from warpfit.ops.clusters import cpu

            cpu.move_rows(*self.arrays[:-1], labels.numpy(), self.arrays[-1])
        else:
            reference.move(*terms, self.labels, labels, self._digits[0])

    def sums(self) -> Tensor:
        """A row for each cluster, in float64, whose last cell is its weight."""
        return (self._digits.sum(0) if len(self._digits) > 1 else self._digits[0]).sum(1)

    def average(self, before: Tensor, centres: Tensor, summary: Tensor) -> None:
        """Set `centres` to the means. That of an empty cluster stays as it was `before`.

        `summary` gets the sum of the squared moves, and the number of empty clusters.
        """
        if self._spec is None and runs_loops(centres.device):
            from warpfit.ops.clusters import cpu

            cpu.average(self.arrays[-1], before.numpy(), centres.numpy(), summary.numpy())
        else:
            reference.average(self.sums(), before, centres, summary)


def squared_errors(x: Rows, centres: Tensor, labels: Tensor) -> Tensor:
    """From each row to its centre. Those of dense rows are right even when tiny.

    Dense rows and the centres are contiguous and of one type, and the labels are int32.
    """
    if isinstance(x, Tensor) and (spec := spec_for("cluster_sums", x)):
        return gpu.squared_errors(x, centres, labels, spec)
    noise = NOISE * torch.finfo(x.dtype).eps  # of a centre's squares where a sparse row has none
    if runs_loops(x.device):
        from warpfit.ops.clusters import cpu

        return cpu.squared_errors(x, centres, labels, noise)
    if isinstance(x, SparseRows):
        places = labels.long().mul_(x.shape[1]).repeat_interleave(x.pointers.diff()).add_(x.columns)
        met, norms = centres.take(places), centres.square().sum(1)[labels]
        unmet = norms - x.row_sums(met.square())
        unmet *= unmet > noise * norms
        return x.row_sums(met.sub_(x.values).square_()).add_(unmet)
    step = max(_CELLS_AT_ONCE // x.shape[1], 1)
    blocks = zip(x.split(step), labels.split(step), strict=True)
    return torch.cat(
        [centres.index_select(0, own).sub_(rows).square_().sum(1) for rows, own in blocks]
    )
