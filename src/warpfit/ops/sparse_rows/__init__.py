"""Sparse samples, with as much of a tensor's interface as the estimators need."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import import_module
from types import ModuleType
from typing import Any

import scipy
import torch
from torch import Tensor

from warpfit.ops import csr
from warpfit.ops.csr import Csr
from warpfit.ops.dispatch import runs_loops
from warpfit.ops.sparse_mttkrp import sparse_mttkrp
from warpfit.runtime.memory import empty

ENTRY_BYTES = 24  # at most: a value, its column and its row


def _loops_on(device: torch.device) -> ModuleType | None:
    return import_module(f"{__name__}.cpu") if runs_loops(device) else None


@dataclass(frozen=True, eq=False)
class SparseRows:
    """CSR with 64-bit indices, whose columns rise within each row."""

    pointers: Tensor
    columns: Tensor
    values: Tensor
    shape: tuple[int, int]

    @classmethod
    def from_entries(
        cls, rows: Tensor, columns: Tensor, values: Tensor, shape: tuple[int, int]
    ) -> "SparseRows":
        """In any order. Repeats add up."""
        return cls(*csr.from_entries(rows, columns, values, shape).indexed_by(torch.int64))

    @classmethod
    def from_dense(cls, x: Tensor) -> "SparseRows":
        rows, columns = x.nonzero().T.contiguous()
        pointers = torch.searchsorted(rows, torch.arange(len(x) + 1, device=x.device))
        return cls(pointers, columns, x[rows, columns], (len(x), x.shape[1]))

    @classmethod
    def _of_arrays(cls, arrays: Sequence[Any], shape: tuple[int, int]) -> "SparseRows":
        pointers, columns, values = map(torch.from_numpy, arrays)
        return cls(pointers, columns, values, shape)

    @property
    def as_csr(self) -> Csr:
        return Csr(self.pointers, self.columns, self.values, self.shape)

    @cached_property
    def arrays(self) -> tuple[Any, Any, Any]:
        """The pointers, columns and values, for a compiled loop."""
        return self.pointers.numpy(), self.columns.numpy(), self.values.numpy()

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def is_cpu(self) -> bool:
        return self.values.is_cpu

    @property
    def itemsize(self) -> int:
        return self.values.itemsize

    @property
    def nbytes(self) -> int:
        return ENTRY_BYTES * len(self.values) + self.pointers.nbytes

    @cached_property
    def rows(self) -> Tensor:
        """The row of each entry."""
        return csr.expand_pointers(self.pointers, len(self.values))

    @cached_property
    def transposed(self) -> "SparseRows":
        if loops := _loops_on(self.device):
            pointers, *entries = self.arrays
            arrays = loops.transpose(pointers[:-1], pointers[1:], *entries, self.shape[1])
            return self._of_arrays(arrays, self.shape[::-1])
        return self.from_entries(self.columns, self.rows, self.values, self.shape[::-1])

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> "SparseRows":
        """A slice with no step, or the numbers of some rows, counted from 0."""
        if isinstance(rows, slice):
            span = range(len(self))[rows]
            return (
                self if len(span) == len(self) else SparseRows(*csr.slice_rows(self.as_csr, span))
            )
        rows = torch.as_tensor(rows, dtype=torch.int64, device=self.device).contiguous()
        shape = (len(rows), self.shape[1])
        if loops := _loops_on(self.device):
            return self._of_arrays(loops.take(self.arrays, rows.numpy()), shape)
        entries, pointers = csr.entries_in_rows(self.pointers, rows)
        return SparseRows(pointers, self.columns[entries], self.values[entries], shape)

    def __matmul__(self, matrix: Tensor) -> Tensor:
        """The same bits in every run."""
        if loops := _loops_on(self.device):
            return loops.multiply(self.arrays, matrix)
        return sparse_mttkrp(
            self.rows, [self.columns], self.values, [matrix], len(self), rows_rise=True
        )

    def split(self, step: int) -> list["SparseRows"]:
        return [self[first : first + step] for first in range(0, len(self), step)]

    def to(self, dtype: torch.dtype) -> "SparseRows":
        return self if dtype == self.dtype else replace(self, values=self.values.to(dtype))

    def new_tensor(self, values: Any) -> Tensor:
        """A dense tensor of this type, on this device."""
        return self.values.new_tensor(values)

    def plus(self, cells: Tensor, columns: Any) -> "SparseRows":
        """With dense `cells` added to those `columns`."""
        more, columns = self.from_dense(cells), torch.as_tensor(columns, device=self.device)
        entries = (
            (self.rows, more.rows),
            (self.columns, columns[more.columns]),
            (self.values, more.values),
        )
        rows, columns, values = map(torch.cat, entries)
        return self.from_entries(rows, columns, values, self.shape)

    def row_sums(self, terms: Tensor) -> Tensor:
        """Of a term for each entry."""
        if loops := _loops_on(self.device):
            return torch.from_numpy(loops.row_sums(self.pointers.numpy(), terms.numpy()))
        ones, first = terms.new_ones(1, 1), torch.zeros_like(self.columns)
        return sparse_mttkrp(self.rows, [first], terms, [ones], len(self), rows_rise=True)[:, 0]

    def to_dense(self) -> Tensor:
        cells = self.values.new_zeros(self.shape)
        return cells.put_(torch.add(self.columns, self.rows, alpha=self.shape[1]), self.values)

    def to_scipy(self) -> Any:
        """A copy on the host, with 32-bit indices where they suffice."""
        x = self.as_csr.indexed_by(csr.index_type(max(*self.shape, len(self.values)))).to("cpu")
        arrays = x.values.numpy(), x.columns.numpy(), x.pointers.numpy()
        return scipy.sparse.csr_array(arrays, self.shape, copy=True)


Rows = Tensor | SparseRows


def stacked(parts: Sequence[Rows]) -> Rows:
    """One above the other. It is sparse if any part is."""
    if len(tensors := [x for x in parts if isinstance(x, Tensor)]) == len(parts):
        return torch.cat(tensors)
    sparse = [SparseRows.from_dense(x) if isinstance(x, Tensor) else x for x in parts]
    return SparseRows(*csr.stack([x.as_csr for x in sparse]))


def taken(x: Rows, rows: Tensor) -> Rows:
    """`x[rows]`, which PyTorch copies cell by cell on a CPU."""
    if isinstance(x, SparseRows):
        return x[rows]
    return torch.index_select(x, 0, rows, out=empty((len(rows), x.shape[1]), x))
