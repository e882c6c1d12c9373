"""Ranks of PARAFAC2, by bi-cross-validation, which needs no missing cell and keeps sparse data so.

A fold's model is fitted without some columns. Their loadings then come from all but some rows, and
predict those. Every cell is held out once.
"""

import numpy as np
import torch

from warpfit.analysis.rank.in_turn import Family
from warpfit.analysis.rank.table import for_folds
from warpfit.data.operands.centred import CentredOperand
from warpfit.data.operands.dense import DenseOperand
from warpfit.data.operands.protocols import FullOperand
from warpfit.data.operands.sparse import SparseOperand
from warpfit.decomposition.parafac2_fit import comparable
from warpfit.ops.ragged.runs import Runs
from warpfit.solvers.als.settings import Settings
from warpfit.solvers.als.state import State
from warpfit.solvers.driver import Driver
from warpfit.solvers.loadings import solve_rows
from warpfit.solvers.parafac2.fit import search
from warpfit.solvers.parafac2.slices import Projected


class Parafac2Family(Family):
    def __init__(
        self,
        matrix: FullOperand,
        runs: Runs,
        folds: int,
        settings: Settings,
        rng: np.random.Generator,
    ) -> None:
        assert isinstance(matrix, (DenseOperand, SparseOperand, CentredOperand))
        self._matrix, self._runs, self._settings, self._rng = matrix, runs, settings, rng
        self._budget = matrix.budget.after(
            matrix.copy_bytes, "It holds the data twice. Use less of it"
        )
        self._folds = range(folds)
        self._rows, self._columns = (
            torch.from_numpy(rng.permutation(size) % folds).to(matrix.device)
            for size in matrix.shape
        )
        nothing = [
            torch.zeros(1, size, dtype=torch.float64, device=matrix.device) for size in matrix.shape
        ]
        self._squares = matrix.slice_sums(nothing[0][:, 0], [*nothing], 1)[1]

    def operand(self, rank: int) -> Projected:
        return Projected(self._matrix, self._runs, rank)

    def comparable(self, fit: State) -> State:
        return comparable(fit)

    def fits(self, rank: int, count: int) -> list[State]:
        return search(self.operand(rank), count, "random", self._settings, self._rng, Driver())

    def _profiles(self, fold: int, rank: int, count: int) -> torch.Tensor:
        """U, from the columns of the other folds."""
        kept = (self._columns != fold).nonzero()[:, 0]
        training = self._matrix.taken(1, kept, len(kept))
        training.budget = self._budget
        data = Projected(training, self._runs, rank)
        best = search(data, count, "random", for_folds(self._settings), self._rng, Driver())[0]
        a, b, c = (factor[0] for factor in best.factors)
        return data.rows(data.projections(best.weights[0], [a, b, c]), a, b)

    def _held_out(self, fold: int, rank: int, count: int) -> float:
        matrix, held = self._matrix, self._columns == fold
        profiles = self._profiles(fold, rank, count)
        parts = torch.stack([profiles * (self._rows == part) for part in self._folds]).to(
            matrix.dtype
        )
        unread = parts.new_empty(len(parts), rank, len(held))
        products = next(matrix.mttkrps([parts, unread], [1]))[..., held].mT.double()
        normals, error = parts.double() @ parts.double().mT, self._squares[held].sum()
        for normal, product in zip(normals, products, strict=True):
            others = (normals.sum(0) - normal)[None], products.sum(0) - product
            c = solve_rows(*others, 2 in self._settings.nonnegative, matrix.noise)
            error = error + ((c @ normal - 2 * product) * c).sum()
        return max(float(error), 0)

    def held_out(self, rank: int, count: int) -> np.ndarray:
        errors = [self._held_out(fold, rank, count) for fold in self._folds]
        return np.array(errors) / (self._matrix.squared_norm or 1)
