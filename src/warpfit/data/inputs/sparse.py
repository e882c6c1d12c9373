"""Turn users' sparse matrices into CSR, and results back into the kind that came in.

The libraries' own conversions are avoided where they would follow unchecked indices, add repeats
in a narrow type, or reorder the user's arrays.
"""

import sys
from functools import cache
from typing import Any, NamedTuple

import scipy
import torch
from torch import Tensor

from warpfit.data.inputs.arrays import Array, as_array, is_sparse_of, like, to_tensor
from warpfit.data.inputs.wrappers import unwrapped
from warpfit.ops import bsr, csr
from warpfit.ops.csr import Csr
from warpfit.runtime.device import KERNEL_DTYPES
from warpfit.runtime.warning import keeping_filters

CUPY = "cupyx.scipy.sparse"
_TORCH_FORMATS = {
    torch.sparse_csr: "csr",
    torch.sparse_csc: "csc",
    torch.sparse_bsr: "bsr",
    torch.sparse_bsc: "bsc",
    torch.sparse_coo: "coo",
}


class Stored(NamedTuple):
    """A sparse matrix's arrays, neither copied nor checked."""

    format: str
    indices: tuple[Array, Array]  # rows and columns for "coo"; else pointers and indices
    values: Array
    shape: tuple[int, int]

    @property
    def index_type(self) -> torch.dtype:
        first, second = self.indices
        narrow = first.itemsize == second.itemsize == 4
        return csr.index_type(max(self.shape), torch.int32 if narrow else torch.int64)


def is_sparse(x: Any) -> bool:
    if isinstance(x, Tensor):
        return x.layout in _TORCH_FORMATS
    return is_sparse_of(x, "scipy.sparse") or is_sparse_of(x, CUPY)


def as_sparse(x: Any, name: str) -> Stored:
    if not is_sparse(x := unwrapped(x, name)):
        remedy = f"{name}.to_sparse_csr()" if isinstance(x, Tensor) else f"csr_array({name})"
        raise TypeError(
            f"{name} must be a SciPy, torch or CuPy sparse matrix, not {type(x).__name__}. "
            f"For a dense one pass {remedy}, and for a file warpfit.read({name})"
        )
    if isinstance(x, Tensor):
        return _from_torch(x, _TORCH_FORMATS[x.layout], name)
    if len(x.shape) != 2:
        raise ValueError(f"{name} must be a matrix, but has shape {x.shape}")
    if x.format not in ("csr", "csc", "bsr", "coo"):
        x = x.tocoo()
    parts = (x.row, x.col, x.data) if x.format == "coo" else (x.indptr, x.indices, x.data)
    first, second, values = (as_array(part, name) for part in parts)
    return Stored(x.format, (first, second), values, (int(x.shape[0]), int(x.shape[1])))


def _from_torch(x: Tensor, format: str, name: str) -> Stored:
    shape = tuple(x.shape)
    if len(shape) != 2 or x.dense_dim():
        raise ValueError(
            f"{name} must be a matrix, but has {len(shape)} axes, {x.dense_dim()} of them dense"
        )
    if x.requires_grad:
        x = x.detach()
    if format == "coo":
        return Stored(format, (x._indices()[0], x._indices()[1]), x._values(), shape)
    if format[-1] == "r":
        return Stored(format, (x.crow_indices(), x.col_indices()), x.values(), shape)
    return Stored(format, (x.ccol_indices(), x.row_indices()), x.values(), shape)


def ready_csr(x: Any) -> Csr | None:
    """A real CSR tensor that needs no conversion and no gradient, in a few microseconds."""
    if type(x) is not Tensor or x.layout is not torch.sparse_csr or x.requires_grad:
        return None
    pointers, columns, values, shape = x.crow_indices(), x.col_indices(), x.values(), x.shape
    if len(shape) != 2 or not pointers.stride() == columns.stride() == values.stride() == (1,):
        return None
    rows, width = shape
    is_ready = (
        values.dtype in KERNEL_DTYPES
        and not values.is_neg()
        and pointers.dtype is columns.dtype
        and pointers.dtype in (torch.int32, torch.int64)
        and max(rows, width) < 2**31
        and pointers.numel() == rows + 1
        and columns.numel() == values.numel()
    )
    return Csr(pointers, columns, values, (rows, width)) if is_ready else None


def _placed(array: Array, dtype: torch.dtype, device: torch.device) -> Tensor:
    if isinstance(array, Tensor) and (array.dtype, array.device) == (dtype, device):
        return array.contiguous().resolve_conj().resolve_neg()
    return to_tensor(array, dtype, device).resolve_conj()


def _arrays(
    x: Stored, name: str, dtype: torch.dtype, index: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor, Tensor, tuple[int, int]]:
    """Both arrays of indices and the values, of fitting lengths; and the shape in blocks."""
    first, second = _placed(x.indices[0], index, device), _placed(x.indices[1], index, device)
    values = _placed(x.values, dtype, device)
    blocked, by_rows = x.format in ("bsr", "bsc"), x.format[-1] != "c"
    block = tuple(values.shape[1:]) if blocked and values.ndim == 3 else (1, 1)
    grid = (x.shape[0] // block[0], x.shape[1] // block[1])
    entries = second.numel()
    expected = entries if x.format == "coo" else grid[not by_rows] + 1
    found = (first.shape, second.shape, values.shape)
    if found != ((expected,), (entries,), (entries, *block) if blocked else (entries,)):
        raise ValueError(
            f"{name} is malformed: arrays of shapes {', '.join(str(tuple(s)) for s in found)} do "
            f"not make a {x.shape[0]} x {x.shape[1]} {x.format.upper()} matrix"
        )
    return first, second, values, grid


def to_blocks(
    x: Stored, name: str, dtype: torch.dtype, index: torch.dtype, device: torch.device
) -> Csr:
    """BSR input, checked."""
    blocks = Csr(*_arrays(x, name, dtype, index, device))
    csr.check_pointers(blocks.pointers, len(blocks.columns), name)
    csr.check_indices(blocks.columns, blocks.shape[1], name, "block column")
    return blocks


def to_entries(
    x: Stored, name: str, dtype: torch.dtype, index: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    """The checked row, column and value of each entry, in the order that they are stored."""
    first, second, values, grid = _arrays(x, name, dtype, index, device)
    if x.format != "coo":
        csr.check_pointers(first, len(second), name)
        first = csr.expand_pointers(first, len(second))
    rows, columns = (second, first) if x.format[-1] == "c" else (first, second)
    blocked = x.format in ("bsr", "bsc")
    csr.check_indices(rows, grid[0], name, "block row" if blocked else "row")
    csr.check_indices(columns, grid[1], name, "block column" if blocked else "column")
    if blocked:
        down, across = (torch.arange(size, dtype=index, device=device) for size in values.shape[1:])
        rows = (rows[:, None, None] * len(down) + down[:, None]).expand_as(values).flatten()
        columns = (columns[:, None, None] * len(across) + across).expand_as(values).flatten()
    return rows, columns, values.flatten()


def to_csr(
    x: Stored, name: str, dtype: torch.dtype, index: torch.dtype, device: torch.device
) -> Csr:
    """CSR input keeps its memory and its order, and only the lengths of its arrays are checked."""
    if x.format == "csr":
        return Csr(*_arrays(x, name, dtype, index, device))
    if x.format == "bsr":
        return bsr.as_csr(to_blocks(x, name, dtype, index, device))
    return csr.from_entries(*to_entries(x, name, dtype, index, device), x.shape)


@cache
def _spend_warnings() -> None:
    """PyTorch warns at its first CSR tensor, of things that our caller has not done."""
    with keeping_filters("Sparse "):
        torch.sparse_csr_tensor([0, 1], [0], [1.0], (1, 1), device="cpu")


def sparse_like(c: Csr, template: Any) -> Any:
    """An ordered matrix as CSR of the template's library, on its device."""
    if isinstance(template, Tensor):
        _spend_warnings()
        return torch.sparse_csr_tensor(
            c.pointers, c.columns, c.values, c.shape, device=template.device, check_invariants=False
        )
    library = sys.modules[CUPY] if is_sparse_of(template, CUPY) else scipy.sparse
    is_matrix = isinstance(template, library.spmatrix)
    arrays = tuple(like(part, template) for part in (c.values, c.columns, c.pointers))
    result = (library.csr_matrix if is_matrix else library.csr_array)(arrays, shape=c.shape)
    if c.columns.numel() >= 2**31 and result.indptr.itemsize < 8:
        raise ValueError("the product has too many entries for CuPy's indices. Pass torch matrices")
    result.has_canonical_format = True
    return result
