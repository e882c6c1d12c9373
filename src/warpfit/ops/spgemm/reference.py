"""Expand every product, sort, and add up. Blocks of rows keep the expansion small."""

from collections.abc import Iterator

import torch
from torch import Tensor

from warpfit.ops import csr
from warpfit.ops.csr import Csr
from warpfit.ops.spgemm.selection import Selection, above
from warpfit.runtime import memory

_BYTES_A_PRODUCT = 160  # indices, values, and the sorts' own copies
_BYTES_AN_ENTRY = 32  # for each entry and row of a, while the products are counted
_AMPLE_BYTES = 1 << 30


def _products(a: Csr, b: Csr, budget: int | None) -> Iterator[tuple[range, Tensor, Tensor, Tensor]]:
    """For each block of rows: each product's row in the block, and its entries of a and b."""
    device, rows = a.values.device, a.shape[0]
    counts = b.pointers[1:][a.columns] - b.pointers[a.columns]
    before_entry = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
    before_row = before_entry[a.pointers]
    held = _BYTES_AN_ENTRY * (len(counts) + rows)
    longest = _BYTES_A_PRODUCT * int(before_row.diff().max())
    memory.require(longest, device, "Use the CPU", budget, held)
    limit = max(longest, _AMPLE_BYTES if budget is None else budget - held) // _BYTES_A_PRODUCT
    for block in csr.runs_of_rows(before_row, limit):
        first, stop = int(a.pointers[block.start]), int(a.pointers[block.stop])
        in_a = first + torch.repeat_interleave(counts[first:stop].long())
        turn = torch.arange(len(in_a), device=device) + before_entry[first] - before_entry[in_a]
        row = torch.repeat_interleave(before_row[block.start : block.stop + 1].diff())
        yield block, row, in_a, b.pointers[a.columns[in_a]] + turn


def _cells(x: Csr) -> Tensor:
    """A number for each entry's place, which rises if the matrix is ordered."""
    return csr.expand_pointers(x.pointers, len(x.columns)).long() * x.shape[1] + x.columns


def _largest(c: Csr, top_k: int) -> Csr:
    rows = csr.expand_pointers(c.pointers, len(c.columns))
    # Sorts tell zeros and NaNs apart by their signs on some devices.
    plain = (
        c.values.masked_fill(c.values.isnan(), torch.nan) + 0
        if c.values.is_floating_point()
        else c.values
    )
    order = plain.argsort(descending=True, stable=True)
    order = order[rows[order].argsort(stable=True)]
    kept = torch.zeros_like(rows, dtype=torch.bool)
    kept[order] = torch.arange(len(rows), device=rows.device) - c.pointers[rows] < top_k
    return csr.where(c, kept)


def multiply(a: Csr, b: Csr, budget: int | None, selection: Selection) -> Csr:
    """For checked matrices."""
    parts, (mask, top_k, threshold) = [], selection
    for block, row, in_a, in_b in _products(a, b, budget):
        products, shape = a.values[in_a] * b.values[in_b], (len(block), b.shape[1])
        part = csr.sort_entries(row, b.columns[in_b], products, shape)
        if mask is not None:
            part = csr.where(part, torch.isin(_cells(part), _cells(csr.slice_rows(mask, block))))
        part = above(part if top_k is None else _largest(part, top_k), threshold)
        parts.append(part.indexed_by(b.columns.dtype))
    return csr.stack(parts)


def derivative(a: Csr, b: Csr, c: Csr, by: str, budget: int | None) -> Tensor:
    sums, cells = torch.zeros_like(a.values if by == "a" else b.values), _cells(c)
    for block, row, in_a, in_b in _products(a, b, budget):
        wanted = (block.start + row) * c.shape[1] + b.columns[in_b]
        in_c = torch.searchsorted(cells, wanted).clamp_(max=len(cells) - 1)
        own, others = (in_a, b.values[in_b]) if by == "a" else (in_b, a.values[in_a])
        sums.index_add_(0, own, (others * c.values[in_c]).where(cells[in_c] == wanted, 0))
    return sums
