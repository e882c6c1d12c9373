"""Where the rows of the kernel matrix come from."""

from typing import NamedTuple

from torch import Tensor

from warpfit.ops.distances import pairwise
from warpfit.ops.distances.points import Function, Points

_CELLS_AT_ONCE = 1 << 22


class Computed(NamedTuple):
    """From the samples."""

    x: Points
    function: Function

    @property
    def like(self) -> Tensor:
        """A cell for each sample, of the matrix's type and on its device."""
        return self.x.norms

    def fill(self, samples: Tensor, rows: Tensor, slots: Tensor) -> None:
        pairwise(self.x, self.x, self.function, samples, (rows, slots))


class Precomputed(NamedTuple):
    """From the user's matrix, whose rows and columns are taken in that `order`."""

    cells: Tensor
    order: Tensor

    @property
    def like(self) -> Tensor:
        return self.cells[0, : len(self.order)]

    def fill(self, samples: Tensor, rows: Tensor, slots: Tensor) -> None:
        step = _CELLS_AT_ONCE // len(self.cells) + 1
        for some, places in zip(self.order[samples].split(step), slots.split(step), strict=True):
            rows[places] = self.cells[some[:, None], self.order]


KernelMatrix = Computed | Precomputed
