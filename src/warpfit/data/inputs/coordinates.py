"""Users' sparse tensors, of any order, as lists of entries."""

from typing import Any, NamedTuple

import scipy
import torch
from torch import Tensor

from warpfit.data.inputs.arrays import Array, as_array, to_tensor
from warpfit.data.inputs.sparse import Stored, as_sparse, is_sparse, to_csr
from warpfit.data.inputs.wrappers import unwrapped
from warpfit.ops import csr


class Coordinates(NamedTuple):
    """A sparse tensor's arrays, neither copied nor checked. A matrix may be in any format."""

    indices: tuple[Array, ...] | Stored
    values: Array
    shape: tuple[int, ...]

    def place(
        self, name: str, dtype: torch.dtype, device: torch.device
    ) -> tuple[list[Tensor], Tensor]:
        """Checked indices for each mode, all of one type, and the values."""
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


def as_coordinates(x: Any, name: str) -> Coordinates | None:
    """None if `x` is not sparse."""
    if not is_sparse(x := unwrapped(x, name)):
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
    stored = as_sparse(x, name)
    return Coordinates(stored, stored.values, shape)
