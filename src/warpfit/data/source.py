"""The `x` and `mask` of a decomposition: checked at once, and placed on a device later."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from warpfit.data import checks
from warpfit.data.arrays import (
    Array,
    as_array,
    float_type,
    home_of,
    memory_order,
    needs_copy,
    to_tensor,
    transposed,
)
from warpfit.data.coordinates import Coordinates, as_coordinates
from warpfit.data.dense import DenseOperand
from warpfit.data.entries import Entries, coalesced
from warpfit.data.masked import MaskedOperand
from warpfit.data.operand import Operand, times_power_of_two
from warpfit.data.sparse_operand import HoledOperand, SparseOperand, StoredOperand
from warpfit.data.standard import Standard
from warpfit.ops.csr import index_type
from warpfit.ops.observed import slab_cells
from warpfit.ops.survey import survey
from warpfit.runtime.memory import require
from warpfit.runtime.precision import Precision
from warpfit.runtime.slabs import slabs

_LESS = "Use less data, another device or dtype='float32'"


def _first(test: Callable[[Tensor], Tensor], x: Tensor, mask: Tensor | None) -> list[int]:
    for slab in slabs(x.shape, slab_cells(x)):
        found = test(x[slab]) if mask is None else test(x[slab]) & mask[slab]
        if found.any():
            break
    inside = np.unravel_index(int(found.byte().argmax()), found.shape)
    return [int(i + (part.start or 0)) for i, part in zip(inside, slab, strict=True)]


def _exponent_for(peak: float, dtype: torch.dtype) -> int:
    """The power of two to divide by, so that sums of squares stay in range."""
    safe = torch.finfo(dtype).max ** 0.3
    return math.frexp(peak)[1] if peak > safe or 0 < peak < 1 / safe else 0


class Source:
    """`name` is the argument's, for errors. Unless `signed`, negative values are refused."""

    def __init__(self, x: Any, mask: Any, name: str = "x", *, signed: bool = True) -> None:
        self._name, self._signed, self._sparse = name, signed, as_coordinates(x, name)
        hidden = None
        if self._sparse is None:
            if isinstance(x, (list, tuple)) and any(map(np.ma.isMaskedArray, x)):
                x = np.ma.stack(x)
            if np.ma.isMaskedArray(x):
                x, hidden = x.data, x.mask if np.ma.is_masked(x) else None
            self.values = checks.as_tensor_of_order_2_or_more(x, name)
        else:
            self.values = self._sparse.values
        self.shape = tuple(self.values.shape if self._sparse is None else self._sparse.shape)
        checks.refuse_complex(self.values, name)
        if 0 in self.shape:
            raise ValueError(f"{name} is empty: its shape is {self.shape}")
        self.home = home_of(self.values)
        self.stored_only = isinstance(mask, str)
        if self.stored_only and mask != "stored":
            raise ValueError(f"mask must be an array of booleans or 'stored', not {mask!r}")
        if self.stored_only and self._sparse is None:
            raise ValueError(f"mask='stored' is for a sparse {name}, but this one is dense")
        self._mask = None if mask is None or self.stored_only else self._checked_mask(mask)
        if hidden is not None:
            given = self._mask.numpy(force=True) if isinstance(self._mask, Tensor) else self._mask
            self._mask = ~hidden if given is None else ~hidden & given

    def _checked_mask(self, mask: Any) -> Array:
        array = as_array(mask, "mask")
        if tuple(array.shape) != self.shape:
            raise ValueError(
                f"mask must have the shape of {self._name}, {self.shape}, not {tuple(array.shape)}"
            )
        if array.dtype in (bool, torch.bool):
            return array
        observed = array == 1
        if not (observed | (array == 0)).all():
            raise ValueError("mask must hold only True or 1 for observed cells, and False or 0")
        return observed

    def operand(
        self,
        dtype: torch.dtype,
        device: torch.device,
        precision: Precision,
        budget: int | None,
        standard: Standard | None = None,
    ) -> Operand:
        """`standard` centres and scales the data, and learns whatever it does not know yet."""
        if self._sparse is None:
            operand = self._dense_operand(dtype, device, precision, budget, standard)
        elif standard:
            return self.densified(dtype, device, budget).operand(
                dtype, device, precision, budget, standard
            )
        else:
            operand = self._sparse_operand(self._sparse, dtype, device, budget)
        if operand.missing and not operand.missing.seen[0].any():
            raise ValueError(f"{self._name} has no observed cell: all are missing")
        return operand

    def densified(self, dtype: torch.dtype, device: torch.device, budget: int | None) -> "Source":
        if self._sparse is None:
            return self
        remedy = "Centring, scaling and holding out cells need the data dense. Use less of it"
        require(2 * math.prod(self.shape) * dtype.itemsize, device, remedy, budget)
        places, values = self._sparse.place(self._name, dtype, device)
        indices, values = coalesced(torch.stack(places), values)
        cells = values.new_full(self.shape, math.nan if self.stored_only else 0)
        cells[*indices] = values
        return Source(cells, self._mask, self._name, signed=self._signed)

    def _exponent(self, peak: float, dtype: torch.dtype) -> int:
        narrowed = (float_type(self.values), dtype) == (torch.float64, torch.float32)
        if narrowed and peak < 1e-31 and (peak > 0 or self._has_any_value()):
            raise ValueError(
                f"the values of {self._name} are too small for float32. Scale them, or use float64"
            )
        return _exponent_for(peak, dtype)

    def _has_any_value(self) -> bool:
        """Whether an observed cell is not zero in float64."""
        return self.operand(torch.float64, torch.device("cpu"), "highest", None).squared_norm > 0

    def _infinite_at(self, place: list[int], dtype: torch.dtype) -> ValueError:
        kind = str(dtype).removeprefix("torch.")
        return ValueError(
            f"{self._name} has infinity, or a value too large for {kind}, at {place}. Replace or "
            "rescale it"
        )

    def _negative_at(self, place: list[int], value: Tensor) -> ValueError:
        return ValueError(  # scikit-learn's checks look for the first words
            f"Negative values in data: {self._name} has {float(value):.6g} at {place}, but must "
            "not be negative. Use values that are not centred, or clip them at 0"
        )

    def _dense_operand(
        self,
        dtype: torch.dtype,
        device: torch.device,
        precision: Precision,
        budget: int | None,
        standard: Standard | None,
    ) -> Operand:
        modes, cells = memory_order(self.values), math.prod(self.shape)
        array = self.values.detach() if isinstance(self.values, Tensor) else self.values
        stored = transposed(array, modes)
        copied = needs_copy(stored, dtype, device)
        given = None if self._mask is None else transposed(self._mask, modes)
        allocated = cells * dtype.itemsize * copied
        allocated += cells * (given is not None and needs_copy(given, torch.bool, device))
        require(allocated, device, _LESS, budget)
        x = to_tensor(stored, dtype, device)
        mask = None if given is None else to_tensor(given, torch.bool, device)

        peak, squared_norm, has_nan, least = survey(x, mask)
        axes = [modes.index(mode) for mode in range(x.ndim)]
        if peak == math.inf:
            cell = _first(Tensor.isinf, x, mask)
            raise self._infinite_at([cell[axis] for axis in axes], dtype)
        if least < 0 and not self._signed:
            cell = _first(lambda cells: cells < 0, x, mask)
            raise self._negative_at([cell[axis] for axis in axes], x[*cell])
        if has_nan and mask is not None:
            require(cells, device, _LESS, budget, allocated)
            mask, allocated = x.isnan().logical_not_().logical_and_(mask), allocated + cells
        if mask is not None and mask.all():
            mask = None

        complete = mask is None and not has_nan
        exponent = self._exponent(peak, dtype)
        if (exponent or standard) and not copied:
            remedy = "Centre and scale x in place beforehand, to values near 1"
            require(x.nbytes, device, remedy, budget, allocated)
            x, allocated = x.clone(), allocated + x.nbytes
        if standard:
            standard.apply(x, mask, modes, peak)
            peak, squared_norm, _, least = survey(x, mask)
            if peak == math.inf:
                raise ValueError(f"{self._name} overflows once it is centred and scaled")
            exponent = _exponent_for(peak, dtype)
        if exponent:
            times_power_of_two(x, -exponent)
        setting = (x, modes, precision, math.ldexp(peak, -exponent))
        operand = DenseOperand(*setting) if complete else MaskedOperand(*setting, mask)
        operand.exponent, operand.allocated = exponent, allocated
        operand.extremes = (math.ldexp(least, -exponent), math.ldexp(peak, -exponent))
        if not exponent:
            operand.squared_norm = squared_norm
        return operand

    def _sparse_operand(
        self, x: Coordinates, dtype: torch.dtype, device: torch.device, budget: int | None
    ) -> Operand:
        holes = None
        if self._mask is not None:
            holes = (~to_tensor(self._mask, torch.bool, device)).nonzero().T
        count, order = (
            math.prod(x.values.shape) + (0 if holes is None else holes.shape[1]),
            len(x.shape),
        )
        index = index_type(max(*x.shape, count))
        # A sorted copy for each mode, twice that for counting missing cells, and room to sort.
        copies = order * (2 if self.stored_only else 1) + 1
        allocated = count * (copies * (order * index.itemsize + dtype.itemsize) + 24)
        require(allocated, device, _LESS, budget)
        places, values = x.place(self._name, dtype, device)
        indices = torch.stack([place.to(index) for place in places])
        if holes is not None:  # NaN swallows whatever is stored there
            indices = torch.cat([indices, holes.to(index)], 1)
            values = torch.cat([values, values.new_full(holes.shape[1:], math.nan)])
        indices, values = coalesced(indices, values)

        if values.isinf().any():
            raise self._infinite_at(indices[:, values.isinf()][:, 0].tolist(), dtype)
        hidden = values.isnan()
        holes, complete = indices[:, hidden], not hidden.any()
        if not complete:
            indices, values = indices[:, ~hidden], values[~hidden]
        least, most = map(float, values.aminmax()) if len(values) else (0.0, 0.0)
        if least < 0 and not self._signed:
            raise self._negative_at(indices[:, values < 0][:, 0].tolist(), values[values < 0][0])
        if len(values) + holes.shape[1] < math.prod(x.shape):
            least = min(least, 0)
        if exponent := self._exponent(peak := max(-least, most), dtype):
            values = times_power_of_two(values.clone(), -exponent)
        entries = Entries(indices.contiguous(), values, x.shape)
        operand: SparseOperand
        if self.stored_only:
            operand = StoredOperand(entries)
        else:
            operand = (
                SparseOperand(entries) if complete else HoledOperand(entries, holes.contiguous())
            )
        operand.exponent, operand.allocated = exponent, allocated
        operand.extremes = (math.ldexp(least, -exponent), math.ldexp(peak, -exponent))
        return operand
