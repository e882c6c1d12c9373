"""Matrices in compressed sparse rows: their record, their checks, and how to put one in order."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import scipy
import torch
from torch import Tensor


class Csr(NamedTuple):
    """Contiguous tensors on one device. Both index tensors are int32, or both int64.

    In a matrix of blocks, each value is a block, and `shape` counts blocks.
    """

    pointers: Tensor
    columns: Tensor
    values: Tensor
    shape: tuple[int, int]

    def indexed_by(self, dtype: torch.dtype) -> "Csr":
        if self.pointers.dtype == dtype:
            return self
        return self._replace(pointers=self.pointers.to(dtype), columns=self.columns.to(dtype))

    def to(self, device: torch.device | str) -> "Csr":
        return Csr(
            self.pointers.to(device), self.columns.to(device), self.values.to(device), self.shape
        )


def index_type(largest: int, least: torch.dtype = torch.int32) -> torch.dtype:
    return least if largest < 2**31 else torch.int64


def check_pointers(pointers: Tensor, entries: int, name: str) -> None:
    first, last = int(pointers[0]), int(pointers[-1])
    if (first, last) != (0, entries):
        raise ValueError(
            f"{name} is malformed: its index pointers must run from 0 to its {entries} entries, "
            f"but run from {first} to {last}"
        )
    if (falls := pointers[1:] < pointers[:-1]).any():
        i = int(falls.nonzero()[0])
        raise ValueError(
            f"{name} is malformed: its index pointers fall from {int(pointers[i])} to "
            f"{int(pointers[i + 1])} at position {i + 1}"
        )


def check_indices(indices: Tensor, size: int, name: str, axis: str) -> None:
    for extreme in map(int, indices.aminmax() if len(indices) else ()):
        if not 0 <= extreme < size:
            raise ValueError(
                f"{name} is malformed: it has {size} {axis}s, but an entry in {axis} {extreme}. "
                "Indices count from 0"
            )


def check(x: Csr, name: str) -> None:
    check_pointers(x.pointers, len(x.columns), name)
    check_indices(x.columns, x.shape[1], name, "column")


def expand_pointers(pointers: Tensor, entries: int) -> Tensor:
    """The row of each entry."""
    return torch.repeat_interleave(pointers.diff(), output_size=entries)


def pointers_from(lengths: Tensor, least: torch.dtype) -> Tensor:
    pointers = lengths.new_zeros(len(lengths) + 1, dtype=index_type(int(lengths.sum()), least))
    torch.cumsum(lengths, 0, dtype=pointers.dtype, out=pointers[1:])
    return pointers


def empty(shape: tuple[int, int], like: Csr) -> Csr:
    pointers = like.pointers.new_zeros(shape[0] + 1)
    return Csr(pointers, like.columns.new_zeros(0), like.values.new_zeros(0), shape)


def identity(x: Csr) -> Csr:
    """The one that multiplies `x` from the left."""
    rows = x.shape[0]
    steps = torch.arange(rows + 1, dtype=x.pointers.dtype, device=x.pointers.device)
    return Csr(steps, steps[:rows], x.values.new_ones(rows), (rows, rows))


def ordered(x: Csr) -> Csr:
    """A checked matrix with rising columns in each row. Repeated entries add up."""
    in_order = torch.ones(len(x.columns) + 1, dtype=torch.bool, device=x.columns.device)
    in_order[1:-1] = x.columns[1:] > x.columns[:-1]
    in_order[x.pointers] = True
    if in_order.all():
        return x
    return from_entries(expand_pointers(x.pointers, len(x.columns)), x.columns, x.values, x.shape)


def from_entries(rows: Tensor, columns: Tensor, values: Tensor, shape: tuple[int, int]) -> Csr:
    """The ordered matrix of checked entries. Repeats add up, and zeros stay."""
    dtype = index_type(max(*shape, len(values)), columns.dtype)
    if values.is_cpu:  # SciPy sorts by counting, which is many times faster
        x = scipy.sparse.csr_array((values.numpy(), (rows.numpy(), columns.numpy())), shape)
        pointers, columns, values = map(torch.from_numpy, (x.indptr, x.indices, x.data))
        return Csr(pointers, columns, values, shape).indexed_by(dtype)
    return sort_entries(rows, columns, values, shape).indexed_by(dtype)


def sort_places(rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Rows and columns in order; that order; and which entries then start a new place."""
    # Two sorts, since one key for both indices could overflow.
    order = columns.argsort(stable=True)
    rows, by_row = rows[order].sort(stable=True)
    columns, is_new = columns[order := order[by_row]], torch.ones_like(rows, dtype=torch.bool)
    is_new[1:] = (rows[1:] != rows[:-1]) | (columns[1:] != columns[:-1])
    return rows, columns, order, is_new


def sort_entries(rows: Tensor, columns: Tensor, values: Tensor, shape: tuple[int, int]) -> Csr:
    """`from_entries` for any device, with 64-bit indices."""
    rows, columns, order, is_new = sort_places(rows, columns)
    values = values[order]
    if not is_new.all():
        rows, columns = rows[is_new], columns[is_new]
        sums = torch.zeros_like(columns, dtype=values.dtype)
        values = sums.index_add_(0, is_new.cumsum(0) - 1, values)
    pointers = torch.searchsorted(rows.long(), torch.arange(shape[0] + 1, device=rows.device))
    return Csr(pointers, columns.long(), values, shape)


def where(x: Csr, kept: Tensor) -> Csr:
    """Only the entries that are flagged."""
    entries = kept.nonzero()[:, 0]
    pointers = torch.searchsorted(entries, x.pointers, out_int32=x.pointers.dtype == torch.int32)
    return Csr(pointers, x.columns[entries], x.values[entries], x.shape)


def take_columns(x: Csr, columns: Tensor) -> Csr:
    """Only these rising columns, numbered from 0."""
    numbers = torch.searchsorted(columns, x.columns).clamp_(max=len(columns) - 1)
    narrow = Csr(x.pointers, numbers.to(columns.dtype), x.values, (x.shape[0], len(columns)))
    return narrow if (kept := columns[numbers] == x.columns).all() else where(narrow, kept)


def entries_in_rows(pointers: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The entries of some rows, end to end; and the pointers of those rows among them."""
    own = pointers_from(pointers[rows + 1] - pointers[rows], pointers.dtype)
    entries = (pointers[rows] - own[:-1]).repeat_interleave(own.diff())
    return entries.add_(torch.arange(len(entries), device=rows.device)), own


def slice_rows(x: Csr, rows: range) -> Csr:
    pointers = x.pointers[rows.start : rows.stop + 1]
    entries = slice(first := int(pointers[0]), int(pointers[-1]))
    return Csr(pointers - first, x.columns[entries], x.values[entries], (len(rows), x.shape[1]))


def runs_of_rows(cost_before: Tensor, limit: int) -> Iterator[range]:
    """All the rows, in runs whose cost is within a limit that each row alone keeps."""
    top = 0
    while top < len(cost_before) - 1:
        bottom = int(torch.searchsorted(cost_before, cost_before[top] + limit, right=True)) - 1
        yield range(top, bottom)
        top = bottom


def stack(parts: Sequence[Csr]) -> Csr:
    """One above the other."""
    lengths = torch.cat([part.pointers.diff() for part in parts])
    pointers = pointers_from(lengths, lengths.dtype)
    columns = torch.cat([part.columns for part in parts]).to(pointers.dtype)
    values = torch.cat([part.values for part in parts])
    return Csr(pointers, columns, values, (len(lengths), parts[0].shape[1]))


def own_pattern(x: Csr) -> Csr:
    """A copy, since the caller may change its arrays later. Of the values, only the type stays."""
    return Csr(x.pointers.clone(), x.columns.clone(), x.values[:0].clone(), x.shape)


def same_sizes(x: Csr, y: Csr) -> bool:
    same_columns = x.columns.shape == y.columns.shape and x.columns.dtype == y.columns.dtype
    return x.shape == y.shape and same_columns


def same_pattern(x: Csr, y: Csr) -> bool:
    """Whether the same places are stored in the same order."""
    return same_sizes(x, y) and x.pointers.equal(y.pointers) and x.columns.equal(y.columns)
