"""Sparse matrices from files: checked, and left on the disk until some rows are read."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import scipy

from warpfit.data.inputs.disk import left_on_disk, unreadable
from warpfit.data.inputs.wrappers import Labelled, is_instance, unwrapped

_CLOSED = "the AnnData's file is closed. Open it again, and keep it open during the call"


def checked_sparse(matrix: Any) -> Any:
    if matrix.dtype.kind not in "biufc":
        raise ValueError("its values are not numbers")
    # SciPy would follow bad indices, and crash. Its own check skips a matrix with no entries.
    if hasattr(matrix, "indptr"):
        matrix.check_format(full_check=True)
        if (matrix.indptr[1:] < matrix.indptr[:-1]).any():
            raise ValueError("indptr must be a non-decreasing sequence")
    return getattr(scipy.sparse, f"{matrix.format}_array")(matrix)


@dataclass(frozen=True)
class DiskMatrix:
    """CSR or CSC, whose `indices` and `values` are HDF5 data sets."""

    format: str
    pointers: np.ndarray
    indices: Any
    values: Any
    shape: tuple[int, int]
    ndim = 2

    @classmethod
    def of(cls, group: Any, format: str, shape: Any) -> Self:
        """From a group as AnnData writes it."""
        if not group:
            raise ValueError(_CLOSED)
        rows, columns = map(int, shape)
        pointers, indices, values = group["indptr"][()], group["indices"], group["data"]
        lines = rows if format == "csr" else columns
        if not (
            pointers.shape == (lines + 1,)
            and pointers[0] == 0
            and (pointers[1:] >= pointers[:-1]).all()
            and indices.shape == values.shape == (pointers[-1],)
        ):
            raise ValueError(f"the arrays in {group.name} do not make a sparse matrix of its shape")
        return cls(format, pointers.astype(np.int64), indices, values, (rows, columns))

    @property
    def nnz(self) -> int:
        return int(self.pointers[-1] - self.pointers[0])

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    @property
    def T(self) -> Self:
        other = "csc" if self.format == "csr" else "csr"
        return replace(self, format=other, shape=(self.shape[1], self.shape[0]))

    def narrowed(self, first: int, stop: int) -> Self:
        """To these rows of CSR or columns of CSC, which stay on the disk."""
        if self.format == "csc":
            return self.T.narrowed(first, stop).T
        shape = stop - first, self.shape[1]
        return replace(self, pointers=self.pointers[first : stop + 1], shape=shape)

    def __getitem__(self, lines: slice) -> Any:
        """Some rows of CSR, or some columns of CSC, in SciPy."""
        if self.format == "csc":
            return self.T[lines].T
        if not self.values:
            raise ValueError(_CLOSED)
        rows = self.narrowed(*lines.indices(self.shape[0])[:2])
        first, stop = rows.pointers[[0, -1]]
        try:
            parts = self.values[first:stop], self.indices[first:stop], rows.pointers - first
            return checked_sparse(scipy.sparse.csr_array(parts, rows.shape))
        except (OSError, ValueError) as error:
            raise unreadable(self.values, error) from None


def contents_of(x: Any, name: str) -> Any:
    """As `unwrapped`, but what HDF5 holds stays there, a backed AnnData's sparse matrix too."""
    is_backed = is_instance(x, "anndata", "AnnData") and x.isbacked
    values = x.X if is_backed else x.values if isinstance(x, Labelled) else x
    if hasattr(values, "to_memory") and hasattr(values, "group"):
        return DiskMatrix.of(values.group, values.format, values.shape)
    return left_on_disk(unwrapped(x if values is None else values, name))
