"""The result of `parafac2`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from warpfit.data.inputs import checks
from warpfit.data.inputs.alignment import order_of
from warpfit.data.inputs.arrays import as_array, like, times_power_of_two, to_numpy
from warpfit.data.inputs.checked import Placement
from warpfit.data.inputs.slices import Slices, as_slices
from warpfit.data.operands.make import make_operand
from warpfit.data.operands.make.standardisation import Standardisation
from warpfit.data.operands.protocols import Operand
from warpfit.decomposition.cp_model import CPModel
from warpfit.decomposition.mode import Mode
from warpfit.decomposition.model import Decomposition
from warpfit.ops import ragged
from warpfit.ops.ragged.runs import Runs
from warpfit.products.inputs import common_device, common_dtype
from warpfit.runtime.memory import working_on
from warpfit.solvers.parafac2.encode import loadings_of
from warpfit.solvers.parafac2.slices import Projected


def split_rows(rows: Tensor, sizes: np.ndarray, template: Any) -> list[Any]:
    """A matrix for each slice, of the kind of `template`. They share one array."""
    whole, stops = like(rows.contiguous(), template), np.cumsum(sizes).tolist()
    return [whole[first:stop] for first, stop in zip([0, *stops], stops, strict=False)]


def refuse_missing(slices: Slices, matrix: Operand) -> None:
    if matrix.missing:
        ones = [torch.ones(1, 1, n, dtype=matrix.dtype, device=matrix.device) for n in matrix.shape]
        raise slices.missing_in(int(next(matrix.missing.mask_mttkrps(ones, [0])).argmin()))


@dataclass(eq=False, repr=False, kw_only=True)
class Parafac2Model(Decomposition):
    """The result of `parafac2`: slice k is `projections[k] @ b @ diag(weights * a[k]) @ c.T`.

    It unpacks as `weights, (a, b, c), projections = model`, so TensorLy's functions, such as
    `parafac2_to_slices`, take it. The arrays are torch or CuPy, on the data's device, for such
    data, and otherwise NumPy. Its three modes are the slices, the rows of all slices end to end,
    and the columns. So `loadings(1)` has each `projections[k] @ b`: the slices' own profiles.

    Attributes
    ----------
    weights : array of shape (rank,)
        The size of each component, the largest first.
    factors : list of three arrays
        `a (slices, rank)`, `b (rank, rank)` and `c (columns, rank)`, with columns of length 1. The
        signs make `a` mostly positive, and the largest entry of each column of `c`.
    projections : list of arrays of shape (rows, rank)
        One for each slice, with orthonormal columns.
    rank : int
        The number of components.
    shape : tuple of int
        The numbers of slices, of all their rows, and of columns.
    rel_error : float
        `‖x - model‖ / ‖x‖` over all slices, summed in float64; 0 for all-zero data.
    explained_variance : float
        `1 - rel_error**2`.
    component_variance : ndarray of shape (rank,)
        Each component's sum of squares, as a share of the data's. Components overlap, so these
        need not add up to `explained_variance`.
    history : ndarray of shape (n_iter,)
        `rel_error` after each sweep.
    n_iter : int
        The number of sweeps over the data. The SVD start has many more, on a small copy.
    converged : bool
        Whether the stopping test was met.
    mode_names : tuple of str
        Each mode's name from the data, or else "slice", "row" and "column".
    labels : tuple of ndarray or None
        Each mode's labels from the data, or None. The rows of one matrix with no labels have their
        places in it.
    coords : tuple of dict
        For each mode, what else the data knows of it, by name. A coordinate of the rows that is
        constant in every slice, such as a patient's status, is one of the slices too.
    groups : ndarray or None
        If the data was one matrix, the number of each of its rows' slices.
    nonnegative : tuple of int
        The modes whose factors were kept non-negative: 0 for `a`, and 2 for `c`.
    center : ndarray of shape (1, columns) or None
        The means that were subtracted from the columns, in float64.
    scale : ndarray of shape (1, columns) or None
        What they were then divided by.
    ridge : float
        The penalty on the squared weights.
    recurrence : ndarray of shape (rank,) or None
        For each component, the share of the starts that found one like it in `a` and `c`, with a
        congruence of 0.9 or more. It is None after a single start.

    See Also
    --------
    parafac2 : Fit one.
    diagnose : Each slice's leverage and residual.
    plot.factors : Draw the components.
    save : Write it to a file.

    Examples
    --------
    >>> import numpy as np
    >>> import warpfit as wf
    >>> slices = [np.outer([3.0, 0.0], [0.6, 0.8]), np.outer([0.0, 0.0, 4.0], [0.6, 0.8])]
    >>> weights, (a, b, c), projections = model = wf.parafac2(slices, 1)
    >>> weights.round(3), a.round(3).tolist(), [p.shape for p in projections]
    (array([5.]), [[0.6], [0.8]], [(2, 1), (3, 1)])
    >>> np.allclose(model.to_dense()[1], slices[1])
    True
    >>> model.transform([2 * slices[0]]).round(3)
    array([[1.2]])
    """

    weights: Any
    projections: list[Any]
    component_variance: np.ndarray
    groups: np.ndarray | None = None
    ridge: float = 0.0
    recurrence: np.ndarray | None = None

    @property
    def rank(self) -> int:
        return len(self.weights)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.factors[0]), int(self._sizes.sum()), len(self.factors[2])

    @property
    def _weights_or_core(self) -> Any:
        return self.weights

    @property
    def _kind(self) -> str:
        return "PARAFAC2"

    @property
    def _sizes(self) -> np.ndarray:
        return np.array([*map(len, self.projections)])

    def _rows(self, loadings: Any) -> Tensor:
        """Each `projections[k] @ b * loadings[k]`, end to end and in float64."""
        device = common_device(self._arrays())
        parts = [torch.as_tensor(as_array(own, "the model")) for own in self.projections]
        rows = self._float64(torch.cat(parts).T, device)
        mixes = self._float64(self.factors[1], device) * self._float64(loadings, device)[:, None]
        with working_on(device):
            return ragged.products(rows[None], mixes[None], Runs(self._sizes, device))[0].T

    def _mode(self, mode: int) -> Mode:
        if mode != 1:
            return super()._mode(mode)
        slices, ones = self._mode(0), np.ones(tuple(self.factors[0].shape))
        of_slices = {slices.title: slices.entries.repeat(self._sizes)}
        profiles = to_numpy(self._rows(ones).to(common_dtype(self._arrays())))
        coords = of_slices | (self.coords[1] if self.coords else {})
        return Mode(1, self.mode_names[1], self.labels[1], profiles, coords, self._sizes)

    def _as_matrix(self) -> CPModel:
        """The model of all slices end to end."""
        rows = self._rows(self.factors[0]).to(common_dtype(self._arrays()))
        return CPModel(
            weights=self.weights,
            factors=[like(rows, self.weights), self.factors[2]],
            **{key: vars(self)[key] for key in ("rel_error", "history", "n_iter", "converged")},
            mode_names=self.mode_names[1:],
            labels=self.labels[1:],
            center=self.center,
            scale=self.scale,
        )

    def to_dense(self) -> list[Any]:
        """Build the slices that the model stands for, with any centring and scaling undone.

        Returns
        -------
        slices : list of arrays
            A matrix for each slice, of the same kind as the factors.

        Raises
        ------
        MemoryError
            If they do not fit in memory.
        """
        cells = torch.as_tensor(as_array(self._as_matrix().to_dense(), "the model"))
        return split_rows(cells, self._sizes, self.weights)

    def _slices(self, x: Any, groups: Any, name: str) -> Slices:
        """With their columns in the model's order."""
        found = as_slices(x, groups, name)
        if (width := found.matrix.shape[1]) != self.shape[2]:
            raise ValueError(f"{name} must have the model's {self.shape[2]} columns, not {width}")
        order = order_of(found.labels[2], self.labels[2], f"along the columns, {name}")
        return found if order is None else found.with_columns(order)

    def transform(  # type: ignore[override]
        self,
        new: Any,
        *,
        groups: Any = None,
        projections: bool = False,
        device: str | torch.device = "auto",
    ) -> Any:
        """Find the loadings of new slices, such as new patients, with `b` and `c` fixed.

        They are the rows that the slices would add to `a`, each with its best projection. The fit's
        `nonnegative` and `ridge` still hold, so on the fitted data the result is close to `a`.

        Parameters
        ----------
        new : list of matrices, or one matrix
            In any form that `parafac2` takes, with the model's columns. If those have labels, they
            may come in any order. It gets the fit's `center` and `scale`.
        groups : array or str, default=None
            For one matrix, each row's slice, as in `parafac2`.
        projections : bool, default=False
            Whether to return the new slices' projections too.
        device : str or torch.device, default="auto"
            "cpu", "cuda" or "cuda:N". "auto" is the device of a torch or CuPy input. Other
            input goes to the GPU if there is one, unless the job is small.

        Returns
        -------
        loadings : array of shape (n_slices, rank)
            A row for each slice, in the order that `parafac2` would give them. It is torch or CuPy
            for such input, and otherwise NumPy.
        projections : list of arrays of shape (rows, rank)
            Only if they are asked for.
        """
        (slices := self._slices(new, groups, "new")).require_rank(self.rank)
        source, dtype = slices.matrix, checks.solver_dtype(self._arrays()[0], None)
        chosen = source.device_for(device, self.rank, sweeps=1)
        runs, standard = (
            Runs(slices.sizes, chosen),
            Standardisation(None, None, self.center, self.scale),
        )
        with working_on(chosen):
            matrix = make_operand(
                source,
                Placement(dtype, chosen),
                standard,
                lambda x: Projected(x, runs, self.rank).workspace(1),
            )
            refuse_missing(slices, matrix)
            data, weights = Projected(matrix, runs, self.rank), self._float64(self.weights, chosen)
            b, c = (self._float64(factor, chosen).T for factor in self.factors[1:])
            scaled = loadings_of(data, b, c, self.ridge, 0 in self.nonnegative)
            a = times_power_of_two((scaled / weights).where(weights != 0, 0), matrix.exponent)
            loadings = like(a.to(dtype).contiguous(), source.original)
            if not projections:
                return loadings
            rows = data.projections(torch.ones_like(weights), [scaled.T, b, c]).T.to(dtype)
            return loadings, split_rows(rows, slices.sizes, source.original)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.weights, self.factors, self.projections))

    def __getitem__(self, index: int) -> Any:
        return (*self,)[index]

    def __len__(self) -> int:
        return 3
