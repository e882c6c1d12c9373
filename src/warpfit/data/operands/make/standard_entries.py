"""Centring and scaling of a sparse tensor's entries. The absent cells' part is an offset."""

import math
from collections.abc import Callable, Iterator
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from warpfit.data.inputs.arrays import times_power_of_two
from warpfit.data.operands.entries import sums_by


class Piece(NamedTuple):
    indices: Tensor  # in the whole of this process's data
    values: Tensor
    holes: Tensor


class StandardEntries:
    """`Standardisable` entries. Each cell is its `changed` value, or zero, less any `offset`.

    A slice that has no absent cell is centred in its entries, where a large mean cannot cancel.
    """

    def __init__(
        self,
        pieces: Callable[[], Iterator[Piece]],
        shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
        stored_only: bool,
    ) -> None:
        self._pieces, self._stored_only = pieces, stored_only
        self.shape, self.dtype, self.device = shape, dtype, device
        self._edits: list[tuple[Callable[[Tensor, Tensor], Tensor], int, Tensor]] = []
        self.offset: list[Tensor] = []  # a vector for each mode

    def changed(self, indices: Tensor, values: Tensor) -> Tensor:
        for operation, mode, vector in self._edits:
            values = operation(values, vector[indices[mode]]).to(self.dtype)
        return values

    def scaled_offset(self, exponent: int) -> list[Tensor]:
        """Over 2**exponent. The first vector takes all the size, so that squares stay in range."""
        peaks = [float(vector.abs().max()) for vector in self.offset]
        first, *others = (vector / peak for vector, peak in zip(self.offset, peaks, strict=True))
        return [first * math.ldexp(math.prod(peaks), -exponent), *others]

    def _offset_at(self, indices: Tensor) -> Tensor:
        picked = (vector[own] for vector, own in zip(self.offset, indices, strict=False))
        return reduce(Tensor.mul, picked, indices.new_full((), bool(self.offset)).double())

    def _counts(self, mode: int) -> tuple[Tensor, Tensor]:
        """Of each slice's observed cells, and of the absent ones among those."""
        size = self.shape[mode]
        stored, holes = torch.zeros(2, size, dtype=torch.float64, device=self.device)
        for piece in self._pieces():
            stored += piece.indices[mode].bincount(minlength=size)
            holes += piece.holes[mode].bincount(minlength=size)
        observed = stored if self._stored_only else math.prod(self.shape) / size - holes
        return observed, observed - stored

    def sums(self, mode: int, power: int, exponent: int) -> Tensor:
        def total(indices: Tensor, values: Tensor) -> Tensor:
            terms = times_power_of_two(values.expand(indices.shape[1]).clone(), -exponent)
            return sums_by(indices[mode], terms.pow_(power), self.shape[mode])

        observed, absent = self._counts(mode)
        stored, unstored = torch.zeros(2, len(observed), dtype=torch.float64, device=self.device)
        if self.offset:
            powers = [vector**power for vector in self.scaled_offset(exponent)]
            unstored += powers.pop(mode) * math.prod(float(own.sum()) for own in powers)
            unstored *= (-1) ** power
        for indices, values, holes in self._pieces():
            offsets = self._offset_at(indices)
            stored += total(indices, self.changed(indices, values).double() - offsets)
            if self.offset:
                unstored -= total(indices, -offsets) + total(holes, -self._offset_at(holes))
        return torch.stack([stored + unstored * (absent > 0), observed])

    def _along_mode(self, values: Tensor) -> tuple[int, Tensor]:
        mode = max(range(values.ndim), key=values.shape.__getitem__)
        return mode, values.flatten().expand(self.shape[mode])

    def subtract(self, centres: Tensor) -> None:
        mode, vector = self._along_mode(centres)
        is_full = self._counts(mode)[1] == 0
        self._edits.append((torch.sub, mode, vector * is_full))
        if (rest := vector * ~is_full).any():
            self.offset = [
                rest if m == mode else rest.new_ones(n) for m, n in enumerate(self.shape)
            ]

    def divide(self, scales: Tensor) -> None:
        mode, vector = self._along_mode(scales)
        self._edits.append((torch.div, mode, vector))
        if self.offset:
            self.offset[mode] = self.offset[mode] / vector

    def extremes(self) -> tuple[float, float]:
        """Bounds on the least and the largest cell."""
        found = [] if self._stored_only else [0.0]
        if self.offset:
            corners = torch.cartesian_prod(*(torch.stack(v.aminmax()) for v in self.offset))
            found += (-corners.prod(1)).tolist()
        for indices, values, _ in self._pieces():
            if len(values):
                found += map(
                    float, (self.changed(indices, values) - self._offset_at(indices)).aminmax()
                )
        return min(found, default=math.inf), max(found, default=0.0)
