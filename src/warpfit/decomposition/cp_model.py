"""The result of `cp`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from warpfit.data.operands.protocols import Operand
from warpfit.decomposition.model import Decomposition
from warpfit.ops.reconstruct import reconstruct
from warpfit.solvers.loadings import cp_loadings
from warpfit.solvers.subspace import unit_rows


@dataclass(eq=False, repr=False, kw_only=True)
class CPModel(Decomposition):
    """A sum of weighted outer products. It unpacks as TensorLy's: `weights, factors = model`.

    Attributes:
        weights: `(rank,)`, largest first.
        factors: a matrix `(size, rank)` for each mode, with columns of length 1.
        rel_error: ‖x − model‖ / ‖x‖ over the observed cells.
        history: `rel_error` after each sweep, as a NumPy array.
        n_iter: the number of sweeps.
        converged: whether the stopping test was met.
        mode_names, labels: for each mode, its name and labels from xarray or pandas, or None.
        nonnegative, ridge: the bounded modes and the penalty of the fit, which `transform` keeps.
        center, scale: what was taken off the data and what it was then divided by, as NumPy arrays
            that broadcast against it, or None.
        recurrence: for each component, the share of the starts that found it; None after one start.
    """

    weights: Any
    ridge: float = 0.0
    recurrence: np.ndarray | None = None

    @property
    def rank(self) -> int:
        return len(self.weights)

    @property
    def _scales(self) -> Any:
        return self.weights

    def _dense(self, scales: Tensor, factors: Sequence[Tensor]) -> Tensor:
        return reconstruct([factor.T for factor in (factors[0] * scales, *factors[1:])])

    def _loadings(self, operand: Operand, mode: int) -> Tensor:
        scales, factors = self._wide(self.weights, operand.device), []
        for m, factor in enumerate(self.factors):
            if m == mode:
                factors.append(scales.new_zeros(self.rank, operand.shape[mode]))
            else:
                rows, lengths = unit_rows(self._wide(factor, operand.device).T)
                factors.append(rows)
                scales = scales * lengths
        scaled = cp_loadings(operand, factors, mode, self.ridge, mode in self.nonnegative)
        return (scaled / scales).where(scales != 0, 0)
