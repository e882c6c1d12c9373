"""Expand every product, sort, and add up. Blocks of rows keep the expansion small."""

import torch

from warpfit.ops import csr
from warpfit.ops.csr import Csr
from warpfit.runtime import memory

_BYTES_A_PRODUCT = 160  # indices, values, and the sorts' own copies
_BYTES_AN_ENTRY = 32  # for each entry and row of a, while the products are counted
_AMPLE_BYTES = 1 << 30


def multiply(a: Csr, b: Csr, budget: int | None) -> Csr:
    """For checked matrices."""
    device, (rows, width) = a.values.device, (a.shape[0], b.shape[1])
    counts = b.pointers[1:][a.columns] - b.pointers[a.columns]
    before_entry = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
    before_row = before_entry[a.pointers]
    held = _BYTES_AN_ENTRY * (len(counts) + rows)
    longest = _BYTES_A_PRODUCT * int(before_row.diff().max())
    memory.require(longest, device, "Use the CPU", budget, held)
    limit = max(longest, _AMPLE_BYTES if budget is None else budget - held) // _BYTES_A_PRODUCT

    parts, top = [], 0
    while top < rows:
        bottom = int(torch.searchsorted(before_row, before_row[top] + limit, right=True)) - 1
        first, stop = int(a.pointers[top]), int(a.pointers[bottom])
        entry = first + torch.repeat_interleave(counts[first:stop].long())
        turn = torch.arange(len(entry), device=device) + before_entry[first] - before_entry[entry]
        place = b.pointers[a.columns[entry]] + turn
        row = torch.repeat_interleave(before_row[top : bottom + 1].diff())
        products = a.values[entry] * b.values[place]
        part = csr.sort_entries(row, b.columns[place], products, (bottom - top, width))
        parts.append((part.pointers.diff(), part.columns.to(b.columns.dtype), part.values))
        top = bottom
    lengths, columns, values = map(torch.cat, zip(*parts, strict=True))
    index = csr.index_type(len(values), a.pointers.dtype)
    pointers = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    return Csr(pointers.to(index), columns.to(index), values, (rows, width))
