"""Matrices of dense blocks, laid out as rows of cells with no sort."""

import torch
from torch import Tensor

from warpfit.ops import csr
from warpfit.ops.csr import Csr


def pointers_of_cells(pointers: Tensor, down: int, across: int) -> Tensor:
    return csr.pointers_from(pointers.diff().repeat_interleave(down) * across, pointers.dtype)


def _lines(x: Csr, down: int) -> Tensor:
    """Where each line of each block comes, among all such lines row by row."""
    rows = csr.expand_pointers(x.pointers, len(x.columns))
    lengths, steps = x.pointers.diff()[rows], torch.arange(down, device=rows.device)
    first = torch.arange(len(rows), device=rows.device).add_(x.pointers[rows], alpha=down - 1)
    return first[:, None] + lengths[:, None] * steps


def as_csr(x: Csr) -> Csr:
    """A checked matrix of blocks, in the order of its blocks."""
    _, down, across = x.values.shape
    shape = (x.shape[0] * down, x.shape[1] * across)
    index = csr.index_type(max(x.values.numel(), *shape), x.pointers.dtype)
    columns, values = (x.values.new_empty(x.values.numel(), dtype=t) for t in (index, None))
    lines, steps = _lines(x, down), torch.arange(across, dtype=index, device=columns.device)
    columns.view(-1, across)[lines] = x.columns.to(index)[:, None, None] * across + steps
    values.view(-1, across)[lines] = x.values
    return Csr(pointers_of_cells(x.pointers.to(index), down, across), columns, values, shape)
