"""Users' sparse tensors, of any order, as lists of entries."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import scipy
import torch
from torch import Tensor

from warpfit.data.inputs.arrays import Array, as_array, to_numpy, to_tensor
from warpfit.data.inputs.disk import DiskArray
from warpfit.data.inputs.disk_matrix import DiskMatrix
from warpfit.data.inputs.sparse import Stored, as_sparse, is_sparse, to_csr
from warpfit.data.inputs.wrappers import unwrapped
from warpfit.ops import csr


class Coordinates(NamedTuple):
    """A sparse tensor's arrays, neither copied nor checked. A matrix may be in any format."""

    indices: tuple[Array, ...] | Stored | DiskMatrix
    values: Any  # an `Array`, or for a `DiskMatrix` a `DiskArray`
    shape: tuple[int, ...]

    def place(
        self, name: str, dtype: torch.dtype, device: torch.device
    ) -> tuple[list[Tensor], Tensor]:
        """Checked indices for each mode, all of one type, and the values."""
        if isinstance(self.indices, DiskMatrix):
            return _of_matrix(as_sparse(self.indices[:], name)).place(name, dtype, device)
        if isinstance(self.indices, Stored):
            x = to_csr(self.indices, name, dtype, self.indices.index_type, device)
            csr.check(x, name)
            return [csr.expand_pointers(x.pointers, len(x.values)), x.columns], x.values
        narrow = all(index.itemsize == 4 for index in self.indices)
        index_type = torch.int32 if narrow else torch.int64
        indices = [to_tensor(index, index_type, device) for index in self.indices]
        if {index.shape for index in indices} != {(len(self.values),)}:
            raise ValueError(f"{name} is malformed: it must have one index a mode for each value")
        for mode, (index, size) in enumerate(zip(indices, self.shape, strict=True)):
            csr.check_indices(index, size, name, f"mode-{mode} slice")
        return indices, to_tensor(self.values, dtype, device)

    def pieces(
        self, name: str, dtype: torch.dtype, device: torch.device, size: int | None
    ) -> Iterator[tuple[list[Tensor], Tensor]]:
        """The same, about `size` entries at a time. A matrix of blocks comes whole."""
        x, count = self.indices, self.values.shape[0]
        if size is None or size >= count or getattr(x, "format", "") in ("bsr", "bsc"):
            yield self.place(name, dtype, device)
        elif isinstance(x, DiskMatrix) or (isinstance(x, Stored) and x.format != "coo"):
            axis = int(x.format == "csc")
            for first, lines in _runs_of_lines(x, size, name):
                places, values = _of_matrix(lines).place(name, dtype, device)
                places[axis] = places[axis] + first
                yield places, values
        else:
            for first in range(0, count, size):
                some = slice(first, first + size)
                indices = tuple(
                    index[some] for index in (x.indices if isinstance(x, Stored) else x)
                )
                yield Coordinates(indices, self.values[some], self.shape).place(name, dtype, device)


def _of_matrix(stored: Stored) -> Coordinates:
    return Coordinates(stored, stored.values, stored.shape)


def _runs_of_lines(x: Stored | DiskMatrix, size: int, name: str) -> Iterator[tuple[int, Stored]]:
    """Rows of CSR or columns of CSC, with the number of each run's first."""
    pointers = x.pointers if isinstance(x, DiskMatrix) else to_numpy(x.indices[0])
    if isinstance(x, Stored):
        csr.check_pointers(torch.tensor(pointers), len(x.values), name)
    inner = pointers.searchsorted(range(pointers[0] + size, pointers[-1], size)).tolist()
    for first, stop in pairwise(sorted({0, *inner, len(pointers) - 1})):
        if isinstance(x, DiskMatrix):
            yield first, as_sparse(x[first:stop], name)
            continue
        shape = (stop - first, x.shape[1]) if x.format == "csr" else (x.shape[0], stop - first)
        entries, own = slice(pointers[first], pointers[stop]), pointers[first : stop + 1]
        yield (
            first,
            Stored(x.format, (own - own[0], x.indices[1][entries]), x.values[entries], shape),
        )


def as_coordinates(x: Any, name: str) -> Coordinates | None:
    """None if `x` is not sparse."""
    if isinstance(x := unwrapped(x, name), DiskMatrix):
        entries = range(x.pointers[0], x.pointers[-1])
        return Coordinates(x, DiskArray(x.values, (entries,), (0,)), x.shape)
    if not is_sparse(x):
        return None
    shape = tuple(map(int, x.shape))
    if len(shape) < 2:
        raise ValueError(f"{name} must have at least 2 modes, but has shape {shape}")
    if isinstance(x, Tensor):
        x = x.detach()
        if x.is_sparse and not x.dense_dim():
            return Coordinates(tuple(x._indices()), x._values(), shape)
        if len(shape) > 2:
            raise TypeError(f"{name} must be in COO format, and sparse along every mode")
    elif scipy.sparse.issparse(x) and x.format == "coo":
        indices = tuple(as_array(index, name) for index in x.coords)
        return Coordinates(indices, as_array(x.data, name), shape)
    return _of_matrix(as_sparse(x, name))
