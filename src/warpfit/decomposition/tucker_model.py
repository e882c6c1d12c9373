"""The result of `tucker`."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from warpfit.data.inputs import checks
from warpfit.data.inputs.arrays import as_array
from warpfit.data.operands.protocols import FullOperand
from warpfit.decomposition.model import Decomposition
from warpfit.ops.multilinear import grams, mode_product, mode_products, unfold, without
from warpfit.runtime.memory import require
from warpfit.solvers.loadings import projections, tucker_loadings
from warpfit.solvers.subspace import unit_rows


@dataclass(eq=False, repr=False, kw_only=True)
class TuckerModel(Decomposition):
    """The result of `tucker`: a core tensor times a factor matrix along each mode.

    It unpacks as `core, factors = model`, so TensorLy's functions take it. The core and factors
    are torch or CuPy, on the data's device, for such data, and otherwise NumPy. After centring
    or scaling, they and `rel_error` describe the centred and scaled data.

    Attributes
    ----------
    core : array of shape `rank`
        Along each compressed mode its slices are orthogonal, and sorted by falling norm. In a
        non-negative fit they are only sorted.
    factors : list of arrays of shape (size, rank)
        A matrix for each mode, with orthonormal columns whose largest entry is positive. In a
        non-negative fit the columns only have length 1. A rank above the number of slices that
        have an observed cell leaves shorter columns.
    rank : tuple of int
        The shape of the core.
    shape : tuple of int
        The shape of the data.
    rel_error : float
        `‖x - model‖ / ‖x‖` over the observed cells, summed in float64; 0 for all-zero data.
        Where a sparse tensor's absent cells are zeros, a value under about 1e-7 is lost in
        rounding.
    explained_variance : float
        `1 - rel_error**2`: the share of the observed cells' sum of squares that the model explains.
    component_variance : list of ndarray
        For each mode, the part of `explained_variance` that each of its components has, in
        proportion to its sum of squares over all cells.
    history : ndarray of shape (n_iter,)
        `rel_error` after each sweep.
    n_iter : int
        The number of sweeps that ran.
    converged : bool
        Whether the stopping test was met.
    mode_names : tuple of str or None
        Each mode's name from the data, or None. An argument that takes a mode takes its name.
    labels : tuple of ndarray or None
        Each mode's labels from the data, or None.
    coords : tuple of dict
        For each mode, the data's other coordinates along it by name, such as a patient's
        status. It is empty if the data had none.
    nonnegative : tuple of int
        The modes whose factors were kept non-negative.
    center : ndarray or None
        The means that were subtracted from the data, in float64. It broadcasts against it.
    scale : ndarray or None
        What the data was then divided by, likewise.
    whole_modes : tuple of int
        The modes that were left uncompressed, by a rank of None. Their factors are identity
        matrices, and their slices of the core keep their order.

    See Also
    --------
    tucker : Fit one.
    plot.factors : Draw the factors.
    save : Write it to a file.

    Examples
    --------
    Compress the rows and columns of ten images, and then encode one more:

    >>> import numpy as np
    >>> import warpfit as wf
    >>> images = 1 / (1 + np.indices((11, 30, 30)).sum(0))
    >>> model = wf.tucker(images[:10], (None, 4, 4))
    >>> model.core.shape, model.whole_modes
    ((10, 4, 4), (0,))
    >>> round(float(np.linalg.norm(model.to_dense() - images[:10])), 2)
    0.01
    >>> model.transform(images[10:]).shape
    (1, 4, 4)
    """

    core: Any
    whole_modes: tuple[int, ...] = ()

    @property
    def rank(self) -> tuple[int, ...]:
        return tuple(self.core.shape)

    @property
    def component_variance(self) -> list[np.ndarray]:
        host = torch.device("cpu")
        core = self._float64(self.core, host)
        core = core / (float(core.abs().max()) or 1)
        own = grams(
            [
                None if mode in self.whole_modes else self._float64(factor, host).T
                for mode, factor in enumerate(self.factors)
            ]
        )
        shares = []
        for mode, gram in enumerate(own):
            squares = unfold(mode_products(core, without(own, mode)) * core, mode).sum(1)
            squares *= 1 if gram is None else gram.diagonal()
            shares.append(squares.numpy() * self.explained_variance / (float(squares.sum()) or 1))
        return shares

    @property
    def _weights_or_core(self) -> Any:
        return self.core

    def _reconstruct(self, core: Tensor, *factors: Tensor) -> Tensor:
        matrices = [None if m in self.whole_modes else f for m, f in enumerate(factors)]
        return mode_products(core, matrices)

    def _loadings(self, operand: FullOperand, mode: int) -> Tensor:
        device, whole = operand.device, mode in self.whole_modes
        ranks = self.rank[:mode] + self.rank[mode + 1 :]
        factors = [
            None if m == mode or m in self.whole_modes else self._float64(factor, device).T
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
                core = self._without_noise_slices(self._float64(self.core, device), mode)
            for m, factor in enumerate(factors):
                if factor is not None:
                    factors[m], lengths = unit_rows(factor)
                    core = mode_product(core, lengths.diag(), m)
            scale = math.sqrt(operand.squared_norm or 1) / (float(core.abs().max()) or 1)
            bounded = len(self.nonnegative) == core.ndim if whole else mode in self.nonnegative
            rows = scale * tucker_loadings(operand, scale * core, factors, mode, bounded)
        return rows.view(-1, *ranks).movedim(0, mode) if whole else rows

    def _without_noise_slices(self, core: Tensor, mode: int) -> Tensor:
        """Too high a rank leaves slices of rounding noise, which would get huge loadings."""
        noise = torch.finfo(checks.solver_dtype(as_array(self.core, "the model"), None)).eps
        norms = (unfold(core, mode) / (float(core.abs().max()) or 1)).norm(dim=1)
        kept = norms > max(100 * noise, 1e-11) * norms.max()
        return mode_product(core, kept.double().diag(), mode)
