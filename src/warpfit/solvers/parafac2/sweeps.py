"""A sweep updates a, b and c, and then the projections. So those are always the best ones."""

from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from warpfit.data.inputs.work import is_small, sweep_work
from warpfit.data.operands.dense import DenseOperand
from warpfit.ops import ragged
from warpfit.ops.ragged.config import NO_WEIGHT
from warpfit.runtime.cuda.graph import Graphs
from warpfit.solvers.als.compiled import LoopSweeper, as_matrices
from warpfit.solvers.als.settings import Settings
from warpfit.solvers.als.state import State
from warpfit.solvers.als.sweeps import OperandSweeper, Sweeper
from warpfit.solvers.als.updates import Equations
from warpfit.solvers.parafac2 import polar
from warpfit.solvers.parafac2.slices import Projected

_A_POLAR_FACTOR = 100  # multiplications, over the cube of the rank
_MOST_SHARING = 4  # that PyTorch's passes gain on the loop, for many starts


class _Sweeper(OperandSweeper):
    def __init__(self, data: Projected, state: State, settings: Settings, graphs: Graphs) -> None:
        self._data = data
        super().__init__([cast(Any, data)], state, settings, graphs)
        self._scores, self._bases, self._crossed = self._projected()

    def _workspace(self, settings: Settings) -> int:
        return self._data.workspace(len(self._models.weights))

    def _projected(self) -> tuple[Tensor, Tensor, Tensor]:
        """Z; the matrices that take it to the projections; and each slice's Z_kᵀ P_k."""
        (a, b, c), weights = self._factors, self._models.weights + NO_WEIGHT
        scores = self._data.scores(c)
        roots = polar.roots_of(grams := ragged.grams(scores, self._data.runs))
        bases = polar.bases(roots, polar.rotations(roots, a.mT * weights[:, None], b.double()))
        return scores, bases, grams @ bases

    def _product_for_a(self) -> Tensor:
        return (self._crossed * self._factors[1][:, None]).sum(3).mT

    def _update(self, mode: int, product: Tensor, log: Tensor) -> None:
        placed = product.to(self._data.dtype, memory_format=torch.contiguous_format).contiguous()
        self._updates[mode](self._models, Equations(mode, placed, None), log[mode])

    def _sweep(self, sweeps: int) -> None:
        (a, b, c), data = self._factors, self._data
        for log in self._log[:sweeps]:
            self._update(0, self._product_for_a(), log)
            self._update(1, (self._crossed * a.mT[..., None]).sum(1), log)
            mixes = self._bases @ (b.mT[:, None].double() * a.mT[:, :, None])
            rows = ragged.products(self._scores, mixes, data.runs)
            self._update(2, next(data.matrix.mttkrps([rows, c], [1])), log)
            kept = self._scores, self._bases, self._crossed
            for old, new in zip(kept, self._projected(), strict=True):
                old.copy_(new)
            # Only the model's overlap with the data changes. Both are taken from the same Z.
            earlier = rows.mul_(self._scores).sum(2, dtype=torch.float64)
            rises = (self._product_for_a() * a).sum(2) - earlier
            log[2] += 2 * (rises * self._models.weights).sum(1)
            self._log_penalty(log[-1])


def polar_work(data: Projected) -> int:
    """The multiplications of a sweep's projections."""
    return _A_POLAR_FACTOR * data.shape[0] * data.shape[1] ** 3


def sweeper_for(data: Projected, state: State, settings: Settings, graphs: Graphs) -> Sweeper:
    """A small dense fit on a CPU takes a compiled loop, whose calls cost less than PyTorch's."""
    matrix, rank = data.matrix, data.shape[1]
    sharing = min(1 + len(state.traces) // (2 * torch.get_num_threads()), _MOST_SHARING)
    work = sweep_work(matrix.shape, None, rank) + polar_work(data)
    if not (
        data.device.type == "cpu"
        and isinstance(matrix, DenseOperand)
        and is_small(sharing * work, incomplete=False)
        and data.budget.make_room(16 * matrix.shape[0] * matrix.shape[1])
    ):
        return _Sweeper(data, state, settings, graphs)
    from warpfit.ops.small_fits.parafac2 import sweeps

    others, bounded = (
        np.array([[1, 2], [0, 2], [0, 1]]),
        np.array([u.nonnegative for u in settings.updates]),
    )
    plan = np.cumsum([0, *data.shape]), data.runs.starts, others, bounded
    loop = partial(sweeps, as_matrices(matrix, [0, 1], 1), plan)
    return LoopSweeper([loop] * len(state.traces), state, settings.ridge, work)
