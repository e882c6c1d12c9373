"""The result of `tucker`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from warpfit.data.inputs import checks
from warpfit.data.inputs.arrays import as_array
from warpfit.data.operands.protocols import Operand
from warpfit.decomposition.model import Decomposition
from warpfit.ops.multilinear import mode_product, mode_products, unfold
from warpfit.runtime.memory import require
from warpfit.solvers.loadings import projections, tucker_loadings
from warpfit.solvers.subspace import unit_rows


@dataclass(eq=False, repr=False, kw_only=True)
class TuckerModel(Decomposition):
    """A core times a factor along each mode. It unpacks as TensorLy's: `core, factors = model`.

    Attributes:
        core: of shape `rank`.
        factors: a matrix `(size, rank)` for each mode. Columns are orthonormal, or only of length 1
            in a non-negative fit.
        rel_error, history, n_iter, converged, mode_names, labels, nonnegative, center, scale: as in
            `CPModel`.
        whole_modes: those that were left alone. Their factors are identity matrices, and along
            them `transform` gives the new slices of the core.
    """

    core: Any
    whole_modes: tuple[int, ...] = ()

    @property
    def rank(self) -> tuple[int, ...]:
        return tuple(self.core.shape)

    @property
    def _scales(self) -> Any:
        return self.core

    def _dense(self, scales: Tensor, factors: Sequence[Tensor]) -> Tensor:
        return mode_products(
            scales, [None if m in self.whole_modes else f for m, f in enumerate(factors)]
        )

    def _loadings(self, operand: Operand, mode: int) -> Tensor:
        device, whole = operand.device, mode in self.whole_modes
        ranks = self.rank[:mode] + self.rank[mode + 1 :]
        factors = [
            None if m == mode or m in self.whole_modes else self._wide(factor, device).T
            for m, factor in enumerate(self.factors)
        ]
        if whole and not (self.nonnegative or operand.missing):
            rows = projections(operand, factors, mode).clone()
        else:
            if whole:  # each cell of a slice of the core is a loading
                count = math.prod(ranks)
                systems = operand.shape[mode] if operand.missing else 1
                require(40 * systems * count**2, device, "Transform fewer slices at a time")
                core = torch.eye(count, dtype=torch.float64, device=device)
                core = core.view(count, *ranks).movedim(0, mode)
            else:
                core = self._without_noise(self._wide(self.core, device), mode)
            for m, factor in enumerate(factors):
                if factor is not None:
                    factors[m], lengths = unit_rows(factor)
                    core = mode_product(core, lengths.diag(), m)
            scale = math.sqrt(operand.squared_norm or 1) / (float(core.abs().max()) or 1)
            bounded = len(self.nonnegative) == core.ndim if whole else mode in self.nonnegative
            rows = scale * tucker_loadings(operand, scale * core, factors, mode, bounded)
        return rows.view(-1, *ranks).movedim(0, mode) if whole else rows

    def _without_noise(self, core: Tensor, mode: int) -> Tensor:
        """Too high a rank leaves slices of rounding noise, which would get huge loadings."""
        noise = torch.finfo(checks.solver_dtype(as_array(self.core, "the model"), None)).eps
        norms = (unfold(core, mode) / (float(core.abs().max()) or 1)).norm(dim=1)
        return mode_product(
            core, (norms > max(100 * noise, 1e-11) * norms.max()).double().diag(), mode
        )
