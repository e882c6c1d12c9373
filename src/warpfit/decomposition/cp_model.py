"""The result of `cp`."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from warpfit.constraints import Constraint
from warpfit.data.operands.protocols import FullOperand
from warpfit.decomposition.model import Decomposition
from warpfit.ops.reconstruct import reconstruct
from warpfit.solvers.als.updates import rule_for
from warpfit.solvers.loadings import cp_loadings
from warpfit.solvers.poisson.search import loadings_of
from warpfit.solvers.subspace import unit_rows


@dataclass(eq=False, repr=False, kw_only=True)
class CPModel(Decomposition):
    """The result of `cp`: a sum of weighted outer products.

    It unpacks as `weights, factors = model`, so TensorLy's functions take it. For those that
    need TensorLy's own class, use `tensorly.cp_tensor.CPTensor(model)`. The weights and factors
    are torch or CuPy, on the data's device, for such data, and otherwise NumPy. After centring
    or scaling, they and `rel_error` describe the centred and scaled data.

    Attributes
    ----------
    weights : array of shape (rank,)
        The size of each component, the largest first. With `fixed_modes`, the components keep
        the order of `init`.
    factors : list of arrays of shape (size, rank)
        A matrix for each mode, with a column for each component. A column has length 1, or 0
        if its weight is zero. Its largest entry is positive, except in the first mode that is
        not fixed, non-negative or unimodal, which takes the signs. Fixed factors are as given.
    rank : int
        The number of components.
    shape : tuple of int
        The shape of the data.
    rel_error : float
        `‖x - model‖ / ‖x‖` over the observed cells, summed in float64; 0 for all-zero data.
        Where a sparse tensor's absent cells are zeros, a value under about 1e-7 is lost in
        rounding.
    explained_variance : float
        `1 - rel_error**2`: the share of the observed cells' sum of squares that the model explains.
    component_variance : ndarray of shape (rank,) or None
        Each component's sum of squares over the observed cells, as a share of the data's.
        Components overlap, so these need not add up to `explained_variance`. It is None in a
        model that was saved without it.
    history : ndarray of shape (n_iter,)
        `rel_error` after each sweep. For a Poisson fit it is the lowest deviance so far, which is
        taken every ten sweeps. Sweeps on a sketch of the data have the lowest error so far on the
        data itself, or under a bound a close estimate of that.
    n_iter : int
        The number of sweeps that ran, on the data and on any sketch of it. With missing cells or
        constraints, the SVD start has some more.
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
    loss : {"squared", "poisson"}
        What the fit minimised. `rel_error` and the variances are those of the squared error
        either way.
    deviance : float or None
        For a Poisson fit, `2 * sum(x * log(x / model) - x + model)` over the observed cells: twice
        the log-likelihood that the model lacks beside a perfect one. Lower is better.
    constraints : dict or None
        Those of the fit, by the number of their mode.
    center : ndarray or None
        The means that were subtracted from the data, in float64. It broadcasts against it.
    scale : ndarray or None
        What the data was then divided by, likewise.
    ridge : float
        The penalty on the squared weights: the one that was given, or the one that the fit
        chose to keep the model from growing in the missing cells.
    recurrence : ndarray of shape (rank,) or None
        For each component, the share of the starts, the best included, that found one like it:
        with a congruence (the absolute product of their cosines in each mode) of 0.9 or more.
        A component near `1 / n_init` belongs to its start, not to the data. It is None after a
        single start.

    See Also
    --------
    cp : Fit one.
    diagnose : Each slice's leverage and residual.
    gene_modules : The entries of a mode that stand out in each component.
    plot.factors : Draw the components.
    save : Write it to a file.

    Examples
    --------
    >>> import numpy as np
    >>> import warpfit as wf
    >>> x = np.einsum("i,j,k->ijk", [3.0, 4.0], [0.6, 0.8], [1.0, 0.0])
    >>> model = wf.cp(x, 1, random_state=0)
    >>> weights, factors = model
    >>> weights.round(3), factors[0].round(3).tolist()
    (array([5.]), [[0.6], [0.8]])
    >>> np.allclose(model.to_dense(), x)
    True

    A new slice that is twice the first one gets twice its loading:

    >>> model.transform(2 * x[:1]).round(3)
    array([[1.2]])
    """

    weights: Any
    ridge: float = 0.0
    recurrence: np.ndarray | None = None
    component_variance: np.ndarray | None = None
    loss: str = "squared"
    deviance: float | None = None
    constraints: dict[int, Constraint] | None = None

    @property
    def rank(self) -> int:
        return len(self.weights)

    @property
    def _weights_or_core(self) -> Any:
        return self.weights

    @property
    def _takes_negatives(self) -> bool:
        return self.loss != "poisson"

    @property
    def _kind(self) -> str:
        return "Poisson CP" if self.loss == "poisson" else "CP"

    @property
    def _figure(self) -> tuple[str, float]:
        return super()._figure if self.deviance is None else ("deviance", self.deviance)

    def _require_free(self, mode: int) -> None:
        if constraint := (self.constraints or {}).get(mode):
            raise ValueError(
                f"transform cannot add slices along mode {mode}, whose constraint {constraint} "
                "ties them to each other. Fit them with the other modes in fixed_modes"
            )

    def _reconstruct(self, weights: Tensor, *factors: Tensor) -> Tensor:
        return reconstruct([factor.T for factor in (factors[0] * weights, *factors[1:])])

    def _loadings(self, operand: FullOperand, mode: int) -> Tensor:
        scales, factors = self._float64(self.weights, operand.device), []
        for m, factor in enumerate(self.factors):
            if m == mode:
                factors.append(scales.new_zeros(self.rank, operand.shape[mode]))
            else:
                rows, lengths = unit_rows(self._float64(factor, operand.device).T)
                factors.append(rows)
                scales = scales * lengths
        if self.loss == "poisson":
            scaled = loadings_of(operand, factors, mode)
        else:
            ridges = torch.full_like(scales, self.ridge)
            for m, constraint in (self.constraints or {}).items():
                ridges += rule_for(constraint, False, 1).penalties(factors[m])
            scaled = cp_loadings(operand, factors, mode, ridges, mode in self.nonnegative)
        return (scaled / scales).where(scales != 0, 0)
