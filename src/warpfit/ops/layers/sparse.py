"""Sparse samples as a training step reads them: by their entries, or made dense batch by batch."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from warpfit.ops import csr
from warpfit.ops.sparse_rows import SparseRows


def _with_ones(x: SparseRows) -> SparseRows:
    pointers = x.pointers + torch.arange(len(x) + 1, device=x.device)
    places = torch.arange(len(x.values), device=x.device).add_(x.rows)
    count = len(x.values) + len(x)
    columns = x.columns.new_full((count,), x.shape[1]).index_copy_(0, places, x.columns)
    values = x.values.new_ones(count).index_copy_(0, places, x.values)
    return SparseRows(pointers, columns, values, (len(x), x.shape[1] + 1))


@dataclass(frozen=True, eq=False)
class SparseBatch:
    """A step's rows of `source`, or their transpose, as the left factor of a product."""

    source: SparseRows
    size: int
    transposed: bool = False

    @classmethod
    def of(cls, x: SparseRows, size: int) -> "SparseBatch":
        """With a last column of ones, for the biases."""
        return cls(_with_ones(x), size)

    @property
    def T(self) -> "SparseBatch":
        return replace(self, transposed=not self.transposed)

    @property
    def shape(self) -> tuple[int, int]:
        width = self.source.shape[1]
        return (width, self.size) if self.transposed else (self.size, width)

    @property
    def entries(self) -> int:
        """Of an average step."""
        return self.size * len(self.source.values) // len(self.source)

    def stacked(self, batches: SparseRows) -> SparseRows:
        """Several steps' factors, one above the other, from those steps' rows of `source`."""
        if not self.transposed:
            return batches
        width = self.source.shape[1]
        height = len(batches) // self.size * width
        index = csr.index_type(height)  # short keys sort quicker
        keys = (batches.rows // self.size).mul_(width).add_(batches.columns).to(index)
        keys, order = keys.sort(stable=True)
        starts = torch.arange(height + 1, dtype=index, device=keys.device)
        entries = batches.rows[order].remainder_(self.size), batches.values[order]
        return SparseRows(torch.searchsorted(keys, starts), *entries, (height, self.size))


@dataclass(frozen=True, eq=False)
class FilledRows:
    """Sparse rows whose absent cells are their column's `fill`, so that they can be centred."""

    sparse: SparseRows
    fill: Tensor

    @classmethod
    def of(cls, x: SparseRows) -> "FilledRows":
        return cls(x, x.values.new_zeros(x.shape[1]))

    @property
    def shape(self) -> tuple[int, int]:
        return self.sparse.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.fill.dtype

    @property
    def device(self) -> torch.device:
        return self.fill.device

    def __len__(self) -> int:
        return len(self.sparse)

    def __getitem__(self, rows: Any) -> "FilledRows":
        return FilledRows(self.sparse[rows], self.fill)

    def __matmul__(self, matrix: Tensor) -> Tensor:
        above = replace(self.sparse, values=self.sparse.values - self.fill[self.sparse.columns])
        return (above @ matrix).add_(self.fill @ matrix)

    def split(self, step: int) -> list["FilledRows"]:
        return [FilledRows(part, self.fill) for part in self.sparse.split(step)]

    def standardised(self, mean: Tensor, scale: Tensor) -> "FilledRows":
        x, scale = self.sparse, scale.expand_as(mean)
        values = (x.values - mean[x.columns]).div_(scale[x.columns])
        return FilledRows(replace(x, values=values), (self.fill - mean).div_(scale))

    def to_dense(self) -> Tensor:
        x = self.sparse
        return self.fill.repeat(len(x), 1).index_put_((x.rows, x.columns), x.values)


Loadable = Tensor | FilledRows  # what a step can copy a dense batch from
Inputs = Loadable | SparseRows
