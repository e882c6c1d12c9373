"""Self-organising maps: the grid, and the batch and online rules."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from warpfit.data.operands.columns import Columns
from warpfit.ops.clusters import ClusterSums
from warpfit.ops.distances import can_replay, nearest, prepare_for
from warpfit.ops.distances.points import Points
from warpfit.ops.online_map import online_map
from warpfit.ops.sparse_rows import Rows, SparseRows
from warpfit.runtime.cuda.graph import Graphs
from warpfit.solvers.driver import Driver, Method, Step
from warpfit.solvers.kmeans.lloyd import ROUND_BYTES

TOUCHING = 1.5  # units that are closer on either grid share a side or a corner
_OUT_OF_REACH = 1e-200  # a unit whose neighbourhood weighs less stays where it is
_WORK_A_CALL = 1 << 28  # so that Ctrl-C is soon heard
_PASS_COST = 8  # of setting a column aside, beside that of a sample's step in it


class Grid(NamedTuple):
    """Units go row by row. In a hexagonal grid, odd rows are half a step to the right."""

    rows: int
    columns: int
    hexagonal: bool

    @property
    def size(self) -> int:
        return self.rows * self.columns

    def places(self) -> np.ndarray:
        """`(units, 2)`: down and across, with 1 between neighbours."""
        row, column = np.divmod(np.arange(self.size), self.columns)
        if self.hexagonal:
            return np.column_stack([row * math.sqrt(0.75), column + row % 2 / 2])
        return np.column_stack([row, column]).astype(float)


class _Blur:
    """A Gaussian is a product of one down and one across, so no units × units matrix is needed."""

    def __init__(self, grid: Grid, device: torch.device) -> None:
        (down, row), (across, column) = (np.unique(p, return_inverse=True) for p in grid.places().T)
        self._cells = torch.from_numpy(row * len(across) + column).to(device)
        self._squares = [torch.from_numpy((p - p[:, None]) ** 2).to(device) for p in (down, across)]

    def __call__(self, values: Tensor, sharpness: Tensor) -> Tensor:
        down, across = ((-sharpness * squares).exp_() for squares in self._squares)
        lattice = values.new_zeros(len(down) * len(across), values.shape[1])
        lattice = down @ lattice.index_copy_(0, self._cells, values).view(len(down), -1)
        lattice = across @ lattice.view(len(down), len(across), -1)
        return lattice.flatten(0, 1).index_select(0, self._cells)


class _BatchMap(Method[Tensor]):
    title = "SOM"

    def __init__(self, x: Points, units: Tensor, grid: Grid, radii: np.ndarray) -> None:
        self._x, self._units, self._radii, self.max_iter = x, units, radii, len(radii)
        self._sums = ClusterSums(x, None, len(units))
        self._blur = _Blur(grid, units.device)
        self._sharpness = units.new_zeros((), dtype=torch.float64)

    def _epoch(self) -> None:
        x, units = self._x, self._units
        self._sums.assign(nearest(x, prepare_for(x, units)))
        near = self._blur(self._sums.sums(), self._sharpness)
        units.copy_(torch.where(near[:, -1:] > _OUT_OF_REACH, near[:, :-1] / near[:, -1:], units))

    def stepper(self, graphs: Graphs) -> Step:
        def step(count: int) -> None:
            self._sharpness.item()  # the queue holds one epoch, so that Ctrl-C is soon heard
            self._sharpness.fill_(0.5 / (radius := self._radii[self.n_iter]) ** 2)
            self.note = f"radius {radius:.3g}"
            replay()

        units, workspace = self._units, ROUND_BYTES * len(self._x) + 64 * self._units.numel()
        replay = graphs.replay(
            self._epoch, units.device, capture=can_replay(self._x), workspace=workspace
        )
        return step

    def finish(self, models: list[int]) -> list[Tensor]:
        return [self._units]


def batch_map(
    x: Points, units: Tensor, grid: Grid, radii: np.ndarray, progress: bool | None
) -> None:
    """An epoch for each radius: each unit goes to the mean of the samples in its neighbourhood."""
    Driver(progress).fit(_BatchMap(x, units, grid, radii))


def _online_sparse(units: Tensor, places: Tensor, x: SparseRows, schedule: Tensor) -> None:
    """Where no sample has an entry, a unit only shrinks. So one column stands for all those."""
    columns = Columns.of(x)
    narrow = columns.narrow(units)
    rest = narrow[:, -1:].clone()
    online_map(narrow, places, columns.narrow(x).to_dense(), schedule)
    units.mul_((narrow[:, -1:] / rest).nan_to_num_(0))[:, columns.used] = narrow[:, :-1]


def online(x: Rows, units: Tensor, grid: Grid, rates: np.ndarray, radii: np.ndarray) -> None:
    """With a rate and a radius for each sample."""
    places, schedule = x.new_tensor(grid.places()), x.new_tensor(np.c_[rates, 0.5 / radii**2])
    step = min(max(_WORK_A_CALL // units.numel(), 1), 1 << 16)
    if isinstance(x, SparseRows):  # more samples have more columns, and share a pass over the rest
        step = math.isqrt(_PASS_COST * x.shape[1] * len(x) // (len(x.values) + len(x))) + 1
    rule: Any = online_map if isinstance(x, Tensor) else _online_sparse
    for samples, settings in zip(x.split(step), schedule.split(step), strict=True):
        rule(units, places, samples, settings)
        units[0, 0].item()
