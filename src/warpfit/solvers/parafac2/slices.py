"""Ragged slices as ALS sees them: a tensor of slices × rank × columns."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from warpfit.data.operands.dense import DenseOperand
from warpfit.data.operands.protocols import FullOperand, Operand
from warpfit.ops import ragged
from warpfit.ops.ragged.runs import Runs
from warpfit.solvers.parafac2 import polar


class Projected(Operand):
    """`matrix` has the slices' rows end to end. Factors are a, b and c, as `Models` has them.

    `beyond` is the squared norm of any part of the data that it leaves out.
    """

    def __init__(self, matrix: FullOperand, runs: Runs, rank: int, beyond: float = 0) -> None:
        self._beyond = beyond
        self.matrix, self.runs, self.shape = matrix, runs, (len(runs), rank, matrix.shape[1])
        self.dtype, self.device, self.noise = matrix.dtype, matrix.device, matrix.noise
        self.exponent, self.budget = matrix.exponent, matrix.budget
        self.capturable = matrix.capturable and polar.has_kernels(rank, matrix.device)

    @property
    def squared_norm(self) -> float:
        return self.matrix.squared_norm + self._beyond

    def scores(self, c: Tensor) -> Tensor:
        """Z, as `(models, rank, rows)`."""
        unread = c.new_empty(*c.shape[:2], self.matrix.shape[0])
        return next(self.matrix.mttkrps([unread, c], [0]))

    def roots(self, c: Tensor) -> Tensor:
        """Each slice's L, for one model."""
        scores = self.scores(c[None].to(self.device, self.dtype).contiguous())
        return polar.roots_of(ragged.grams(scores, self.runs))

    def within(self, basis: Tensor) -> "Projected":
        """For models whose c lies in the span of `rank` orthonormal rows, and is given in them.

        It is in float64, in which a fit can go on for longer.
        """
        rank = len(basis)
        squares = self.roots(basis)[0].mT.reshape(-1, rank)
        matrix = DenseOperand(squares.contiguous(), [0, 1], "highest")
        matrix.budget, runs = self.budget, Runs(np.full(len(self.runs), rank), self.device)
        return Projected(matrix, runs, rank, max(self.squared_norm - matrix.squared_norm, 0))

    def projections(self, weights: Tensor, factors: Sequence[Tensor]) -> Tensor:
        """The best for one model: `(rank, rows)`, in float64."""
        a, b, c = (factor[None] for factor in factors)
        loadings, z = a.mT.double() * weights, self.scores(c.to(self.dtype).contiguous())
        return polar.orthonormal(z, loadings, b.double(), self.runs)[0]

    def rows(self, projections: Tensor, a: Tensor, b: Tensor) -> Tensor:
        """U, as `(rank, rows)`. With c it makes a CP model of the matrix."""
        mixes = b.T.double() * a.T[:, None]
        return ragged.products(projections[None], mixes[None], self.runs)[0]

    def squared_residual(self, weights: Tensor, factors: Sequence[Tensor]) -> float:
        a, b, c = factors
        rows = self.rows(self.projections(weights, factors), a, b)
        return self.matrix.squared_residual(weights, [rows, c]) + self._beyond

    def squared_residuals(self, models: Sequence[tuple[Tensor, Sequence[Tensor]]]) -> list[float]:
        return [self.squared_residual(*model) for model in models]

    def workspace(self, models: int) -> int:
        """An upper estimate of the bytes that a fit of so many models allocates."""
        (slices, rank, width), rows = self.shape, self.matrix.shape[0]
        long = (5 * self.dtype.itemsize + 8) * models * rank * rows + 24 * rank * rows
        small = 8 * models * rank * (rank * (10 * slices + rows // 256) + 12 * (slices + width))
        return long + small + self.matrix.mttkrp_workspace(models * rank, [0, 1])
