"""Sparse samples may have millions of features, of which a model needs only those that occur."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from warpfit.ops import csr
from warpfit.ops.shift import extremes
from warpfit.ops.sparse_rows import Rows, SparseRows
from warpfit.runtime.cpu.views import library_and_views

_LONGEST_TABLE = 1 << 24  # with a cell for each feature, which is many times quicker than a search


def _is_used(x: Tensor) -> Tensor:
    return extremes(x).any(0) if len(x) else x.new_zeros(x.shape[1], dtype=torch.bool)


@dataclass(frozen=True, eq=False)
class Columns:
    """The `used` ones of so many `features`, and then one for the length of all the rest of a row.

    That keeps every distance and dot product between any row and one that has no such rest.
    """

    used: Tensor
    features: int

    @classmethod
    def of(cls, x: Rows) -> Self:
        if isinstance(x, Tensor):
            return cls(_is_used(x).nonzero()[:, 0], x.shape[1])
        if x.shape[1] > _LONGEST_TABLE:
            return cls(x.columns.unique(), x.shape[1])
        occurs = x.columns.new_zeros(x.shape[1], dtype=torch.bool)
        _, (flags, columns) = library_and_views(occurs, x.columns)
        flags[columns] = True
        return cls(occurs.nonzero()[:, 0], x.shape[1])

    @cached_property
    def _table(self) -> Tensor:
        numbers = torch.arange(len(self.used), device=self.used.device)
        return numbers.new_full([self.features], len(numbers)).index_copy_(0, self.used, numbers)

    def _places(self, columns: Tensor) -> Tensor:
        """Among the used ones. The others come after them."""
        if self.features <= _LONGEST_TABLE:
            return self._table.index_select(0, columns)
        places = torch.searchsorted(self.used, columns)
        is_used = torch.nn.functional.pad(self.used, (0, 1), value=-1)[places] == columns
        return places.where(is_used, len(self.used))

    def narrow(self, x: Any) -> Any:
        """Dense or sparse rows, as they are given."""
        last = len(self.used)
        if isinstance(x, Tensor):
            rest = x[:, _is_used(x).index_fill_(0, self.used, False)].double()
            return torch.cat(
                [x.index_select(1, self.used), rest.norm(dim=1, keepdim=True).to(x.dtype)], 1
            )
        narrow = SparseRows(x.pointers, self._places(x.columns), x.values, (len(x), last + 1))
        if not len(x.values) or int(narrow.columns.max()) < last:
            return narrow
        is_rest = narrow.columns == last
        lengths = x.row_sums(x.values.square() * is_rest).sqrt_()
        return SparseRows(*csr.where(narrow.as_csr, ~is_rest)).plus(lengths[:, None], [last])

    def widen(self, x: Tensor) -> Tensor:
        """Narrow rows with no rest, on the host. Pages of zeros there take no memory."""
        narrow = x[:, : len(self.used)].numpy(force=True)
        wide = np.zeros((len(x), self.features), narrow.dtype)
        wide[:, self.used.numpy(force=True)] = narrow
        return torch.from_numpy(wide)
