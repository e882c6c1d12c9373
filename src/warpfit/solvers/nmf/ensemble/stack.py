"""Models of several ranks side by side. Each factor's components are the rows of one array."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from warpfit.ops.nmf_update.factor import DEAD
from warpfit.ops.tiling import ceil_div, smallest_tile
from warpfit.runtime.device import is_gpu

_TILES = (16, 64, 128)


def padded(columns: int, device: torch.device) -> int:
    """The columns of a product. Each width of a GPU's tile is a kernel to compile."""
    if not is_gpu(device):
        return columns
    tile = smallest_tile(columns, _TILES)
    return tile * ceil_div(columns, tile)


class Layout:
    """Where each model lies among the components, and among the entries of the Gram matrices."""

    def __init__(self, ranks: Sequence[int], device: torch.device) -> None:
        self.ranks, self.device = np.asarray(ranks), device
        self.runs = [(rank, len([*run])) for rank, run in groupby(map(int, ranks))]
        self.columns, self.gram_entries = int(self.ranks.sum()), int((self.ranks**2).sum())
        firsts = np.cumsum(self.ranks**2) - self.ranks**2
        diagonals = [first + np.arange(r) * (r + 1) for first, r in zip(firsts, ranks, strict=True)]
        self.diagonal = torch.from_numpy(np.concatenate(diagonals)).to(device)
        self._lasts = torch.from_numpy(np.cumsum([self.ranks, self.ranks**2], 1) - 1).to(device)

    def places_of(self, models: Sequence[int], power: int = 1) -> Tensor:
        """Of those models' components, or with a `power` of 2 of their Gram matrices' entries."""
        wanted = np.repeat(np.isin(np.arange(len(self.ranks)), models), self.ranks**power)
        return torch.from_numpy(np.flatnonzero(wanted)).to(self.device)

    def sums(self, terms: Tensor, power: int = 1) -> Tensor:
        """Each model's, of a term for each component, or for each entry of a Gram matrix."""
        running = terms.cumsum(0, dtype=torch.float64)[self._lasts[power - 1]]
        return running.diff(prepend=running.new_zeros(1))

    def split(self, rows: Tensor) -> list[Tensor]:
        """`(models, rank, size)` for each run of one rank. Rows of padding are left out."""
        parts = rows[: self.columns].split([rank * models for rank, models in self.runs])
        return [p.unflatten(0, (m, rank)) for p, (rank, m) in zip(parts, self.runs, strict=True)]


class Stack:
    """One factor. The data is multiplied by its `multipliers`: its units, or its moves."""

    def __init__(self, layout: Layout, values: Tensor, multipliers: Tensor) -> None:
        self.layout, self.values, self.multipliers = layout, values, multipliers
        self.grams = values.new_zeros(layout.gram_entries, dtype=torch.float64)
        self.gradient_norms = self.grams.new_zeros(len(layout.ranks), 2)
        grams = self.grams.split([models * rank**2 for rank, models in layout.runs])
        # For each run, the fields of a `Factor`.
        self.runs = [
            *zip(
                layout.split(values),
                layout.split(multipliers),
                [g.view(-1, rank, rank) for g, (rank, _) in zip(grams, layout.runs, strict=True)],
                self.gradient_norms.split([models for _, models in layout.runs]),
                strict=True,
            )
        ]

    @property
    def squares(self) -> Tensor:
        """Each component's squared length."""
        return self.grams[self.layout.diagonal]

    @property
    def lengths(self) -> Tensor:
        """As a column."""
        return (squares := self.squares[:, None]).sqrt().masked_fill_(squares <= DEAD, 0)

    @property
    def inverse_lengths(self) -> Tensor:
        """The same, but 0 for a component of zero."""
        return self.lengths.reciprocal_().nan_to_num_(posinf=0)

    def refresh_grams(self) -> None:
        for values, _, gram, _ in self.runs:
            torch.bmm(wide := values.double(), wide.mT, out=gram)

    def normalise(self) -> None:
        """Make the multipliers the units."""
        units = self.multipliers[: len(self.values)]
        torch.mul(self.values, self.inverse_lengths.to(units.dtype), out=units)
