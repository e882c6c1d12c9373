"""Samples x features as a dense tensor or as sparse rows, with no infinity."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from warpfit.data.inputs import checks
from warpfit.data.inputs.arrays import as_array, home_of, needs_copy, to_tensor
from warpfit.data.inputs.coordinates import as_coordinates
from warpfit.data.inputs.integers import has_integers_beyond
from warpfit.data.inputs.sparse import Stored, to_csr
from warpfit.ops import csr
from warpfit.ops.sparse_rows import ENTRY_BYTES, Rows, SparseRows
from warpfit.runtime.memory import require

_CELLS_AT_ONCE = 1 << 26
_CELLS_AN_ENTRY = 8  # a fuller matrix is quicker dense, and hardly larger


class Samples:
    """Checked at once, and placed on a device later. `name` is the argument's, for errors.

    With `keep_sparse`, a sparse matrix that is thin enough becomes `SparseRows`.
    """

    def __init__(
        self,
        x: Any,
        name: str = "X",
        first_row: int = 0,
        *,
        allow_nan: bool = False,
        keep_sparse: bool = False,
    ) -> None:
        self._allow_nan = allow_nan
        self._given, self._name, self._first_row = x, name, first_row
        self._sparse = as_coordinates(x, name)
        self.values = as_array(x, name) if self._sparse is None else self._sparse.values
        self.shape, self.home = tuple(x.shape), home_of(self.values)
        checks.refuse_complex(self.values, name)
        if 0 in self.shape:
            raise ValueError(f"{name} is empty: its shape is {self.shape}")
        self.stays_sparse = (
            keep_sparse
            and self._sparse is not None
            and _CELLS_AN_ENTRY * math.prod(self.values.shape) < math.prod(self.shape)
        )

    def dtype_for(self, requested: Any, limit: int) -> torch.dtype:
        """Resolve `dtype=`. None takes float64 for integers beyond `limit`."""
        if requested is None and has_integers_beyond(limit, self.values):
            return torch.float64
        return checks.solver_dtype(self.values, requested)

    def nbytes(self, dtype: torch.dtype) -> int:
        """Once placed."""
        if self.stays_sparse:
            return ENTRY_BYTES * math.prod(self.values.shape) + 8 * self.shape[0]
        return math.prod(self.shape) * dtype.itemsize

    def rows(self, dtype: torch.dtype, device: torch.device, copies: int = 0) -> Rows:
        """As `place`, unless it stays sparse."""
        if not (self.stays_sparse and self._sparse):
            return self.place(dtype, device, copies)
        require((1 + copies) * self.nbytes(dtype), device, "Use fewer samples at once")
        if isinstance(stored := self._sparse.indices, Stored):
            csr.check(matrix := to_csr(stored, self._name, dtype, torch.int64, device), self._name)
            x = SparseRows(*csr.ordered(matrix).indexed_by(torch.int64))
        else:
            (rows, columns), values = self._sparse.place(self._name, dtype, device)
            x = SparseRows.from_entries(rows, columns, values, self.shape)
        if len(x.values) and not all(map(math.isfinite, x.values.aminmax())):
            first = int(x.values.isfinite().byte().argmin())
            raise self._not_finite(x.values[first], int(x.rows[first]), int(x.columns[first]))
        return x

    def place(self, dtype: torch.dtype, device: torch.device, copies: int = 0) -> Tensor:
        """Dense, with room for so many working `copies`. It may share the input's memory."""
        values = self.values.detach() if isinstance(self.values, Tensor) else self.values
        copies += self._sparse is not None or needs_copy(values, dtype, device)
        remedy = f"{self._name} is held dense. Use fewer features, or fewer samples at once"
        require(copies * math.prod(self.shape) * dtype.itemsize, device, remedy)
        if self._sparse is None:
            x = to_tensor(values, dtype, device)
        else:
            indices, entries = self._sparse.place(self._name, dtype, device)
            x = entries.new_zeros(self.shape).index_put_(tuple(indices), entries, accumulate=True)
        finite = x.nan_to_num(0, math.inf, -math.inf) if self._allow_nan else x
        if not all(map(math.isfinite, finite.aminmax())):
            row = int((finite.amax(1).isfinite() & finite.amin(1).isfinite()).byte().argmin())
            column = int(finite[row].isfinite().byte().argmin())
            raise self._not_finite(finite[row, column], row, column)
        return x

    def _not_finite(self, value: Tensor, row: int, column: int) -> ValueError:
        place = [self._first_row + row, column]
        if value.isnan():
            return ValueError(f"{self._name} has NaN at {place}. Impute or drop the missing values")
        kind = str(value.dtype).removeprefix("torch.")
        return ValueError(
            f"{self._name} has infinity, or a value too large for {kind}, at {place}. Replace or "
            "rescale it"
        )

    def blocks(self, dtype: torch.dtype, device: torch.device) -> Iterator[Rows]:
        """Some rows at a time, so that sparse or large data is never dense on the device whole."""
        if self.stays_sparse:
            entries = max(math.prod(self.values.shape), 1)
            yield from self.rows(dtype, device).split(_CELLS_AT_ONCE * self.shape[0] // entries + 1)
            return
        x, rows = self._given, max(_CELLS_AT_ONCE // self.shape[1], 1)
        if rows >= self.shape[0] or (isinstance(x, Tensor) and self._sparse is not None):
            yield self.place(dtype, device)  # PyTorch cannot slice a sparse matrix
            return
        x = x if self._sparse is None else x.tocsr()
        for first in range(0, self.shape[0], rows):
            block = Samples(x[first : first + rows], self._name, first, allow_nan=self._allow_nan)
            yield block.place(dtype, device)
