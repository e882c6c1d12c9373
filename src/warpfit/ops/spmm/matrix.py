from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from warpfit.ops.tiling import ceil_div

# What stands for an entry x, with m the model there: x, x / m, or x·log(x / m) − x.
Term = Literal["plain", "quotient", "loss"]


class SparseMatrix:
    """Entries in order of their row and then their column, with no repeats."""

    def __init__(
        self, rows: Tensor, columns: Tensor, values: Tensor, shape: tuple[int, int]
    ) -> None:
        self.rows, self.columns, self.values, self.shape = rows, columns, values, shape
        self._starts: dict[int, Tensor] = {}

    def starts(self, width: int) -> Tensor:
        """`(panels + 1, rows)`: where each row enters each panel of `width` columns, and ends."""
        if width not in self._starts:
            rows, panels = self.shape[0], ceil_div(self.shape[1], width)
            runs = self.rows.long().mul(panels).add_(self.columns // width)
            numbers = torch.arange(rows * panels + 1, device=runs.device)
            firsts = torch.searchsorted(runs, numbers).to(self.rows.dtype)
            self._starts[width] = firsts.as_strided((panels + 1, rows), (1, panels)).contiguous()
        return self._starts[width]

    def double(self) -> "SparseMatrix":
        wide = SparseMatrix(self.rows, self.columns, self.values.double(), self.shape)
        wide._starts = self._starts
        return wide

    @cached_property
    def _pointers(self) -> Tensor:
        return self.starts(self.shape[1]).cpu()

    def write_rows(self, first: int, out: Tensor) -> None:
        """Put the entries of rows from `first` on in the dense `out`, as many as it holds."""
        part = slice(int(self._pointers[0, first]), int(self._pointers[1, first + len(out) - 1]))
        out[self.rows[part] - first, self.columns[part]] = self.values[part]
