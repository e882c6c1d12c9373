from dataclasses import KW_ONLY, dataclass, replace
from os import PathLike
from typing import Any, Self

import torch
from torch import Tensor

from warpfit.data.inputs import checks
from warpfit.data.inputs.alignment import aligned_factor
from warpfit.data.inputs.arrays import like
from warpfit.data.inputs.checked import CheckedInput, Placement
from warpfit.data.storage.checkpoint import Checkpoint, checkpoint_for
from warpfit.decomposition.options import warn_of_unseen_slices
from warpfit.estimators.base import legacy_generator
from warpfit.estimators.nmf.base import BaseNMF
from warpfit.estimators.nmf.options import (
    INITS,
    as_result,
    init_for,
    nonnegative_factor,
    operand_of,
    settings_of,
    warn_unless,
)
from warpfit.runtime.memory import working_on
from warpfit.runtime.precision import Precision
from warpfit.runtime.warning import warn
from warpfit.solvers.driver import Driver
from warpfit.solvers.nmf.encode import polished
from warpfit.solvers.nmf.problem import Problem, Settings
from warpfit.solvers.nmf.search import best_fit


def _custom_start(W: Any, H: Any, rank: int | None, source: CheckedInput) -> list[Tensor]:
    if W is None or H is None:
        raise ValueError("init='custom' needs both W and H, as in fit_transform(X, W=W, H=H)")
    rank, shape = rank or len(checks.as_matrix(H, "H")), source.shape
    W, H = aligned_factor(W, source.labels[0], 0, "W"), aligned_factor(H, source.labels[1], 1, "H")
    w, h = (
        nonnegative_factor(W, "W", (shape[0], rank)),
        nonnegative_factor(H, "H", (rank, shape[1])),
    )
    if not (w.any() and h.any()):
        raise ValueError("W and H must each have a value above zero")
    return [w.T, h]


@dataclass(eq=False, repr=False)
class NMF(BaseNMF):
    """Non-negative matrix factorisation, `X ≈ W @ H`, on a GPU or a CPU.

    It finds a few non-negative components (the rows of H, kept as `components_`), and writes
    each sample as a non-negative mix of them (a row of W). It takes the place of
    `sklearn.decomposition.NMF`, in pipelines and grid searches too. X may be dense or sparse,
    and NaN is a missing cell, which `inverse_transform` predicts.

    Parameters
    ----------
    n_components : int, "auto" or None, default="auto"
        The number of components. None takes the number of features. So does "auto", except
        that with `init="custom"` it takes the number of rows of H.
    init : {"nndsvd", "nndsvda", "nndsvdar", "random", "custom"}, default=None
        The first start. "nndsvd" is built from the leading singular vectors, and has many
        zeros, which only "cd" can move. "nndsvda" fills those from the data's mean, and
        "nndsvdar" with small random values. "custom" takes the `W` and `H` that are given to
        `fit`. None is "nndsvda", or "random" if there are more components than samples or
        features.
    solver : {"cd", "mu", "additive"}, default="cd"
        The update rule:

        - "cd" is coordinate descent (HALS), with two to six over-relaxed passes for each
          factor. It takes only the Frobenius loss.
        - "mu" is the multiplicative update, for any loss.
        - "additive" goes `step` times as far as the multiplicative update would, but shrinks
          no entry below 1e-4 of itself. It takes the Frobenius and Kullback-Leibler losses.
    beta_loss : {"frobenius", "kullback-leibler", "itakura-saito"} or float, default="frobenius"
        The β-divergence to minimise, by name or as β itself; the names stand for 2, 1 and 0.
        With a β of 0 or less, the data may have no zeros.
    tol : float, default=1e-4
        The stopping tolerance, which is tested every ten iterations. "cd" stops when the
        projected gradient is `0.3 * tol` of the first. The other solvers stop when ten
        iterations lower the error by at most `tol` times the first error. With 0, exactly
        `max_iter` iterations run.
    max_iter : int, default=200
        The most iterations. An iteration updates W and H.
    random_state : int, numpy.random.Generator or numpy.random.RandomState, default=None
        Decides the random starts and the order under `shuffle`. One seed gives the same starts
        on every device.
    alpha_W : float, default=0.0
        The strength of the penalty on W, which is
        `alpha_W * n_features * (l1_ratio * W.sum() + (1 - l1_ratio) * (W**2).sum() / 2)`, as
        in scikit-learn.
    alpha_H : float or "same", default="same"
        The strength of the same penalty on H, with `n_samples` in place of `n_features`.
        "same" takes `alpha_W`.
    l1_ratio : float, default=0.0
        The share of the penalties that is L1, from 0 to 1. L1 makes the factors sparse.
    verbose : int, default=0
        1 always shows a progress bar, and -1 never does. With 0, long fits at a terminal or in
        a notebook have one.
    shuffle : bool, default=False
        Whether "cd" takes the components in a new random order in each iteration.
    step : float, default=1.5
        The step length of `solver="additive"`, above 0 and below 2. At 1 the step is that of
        the multiplicative update.
    n_init : int, default=1
        The number of starts. The first follows `init`, and the others are random. They are
        fitted side by side, and the one with the lowest penalised loss is kept.
    dtype : {"float32", "float64"}, default=None
        The type of the arithmetic and of the result. None takes float64 for float64 data and
        for integers beyond 65,536, and otherwise float32. That is about twice as fast on a CPU
        or a data-centre GPU, and gains far more on an RTX card.
    precision : {"highest", "high", "fast"}, default="highest"
        The accuracy of float32 products on a GPU. "highest" is that of float32, and "high" is
        the same here. "fast" rounds products to about 1e-3, so the error stalls near that.
    device : str or torch.device, default="auto"
        "cpu", "cuda" or "cuda:N". "auto" is the device of a torch or CuPy input. Other input
        goes to the GPU if there is one, unless a CPU core would finish in the two seconds or
        so that it takes to start the GPU. A fitted model also works where its GPU is absent.
    max_memory : int or str, default=None
        The most memory to allocate: bytes, or a string such as "4GB". None goes by what the
        device has free. Data that does not fit is streamed, and starts that do not fit
        together run in groups.
    checkpoint : str or path, default=None
        A file in which the fit saves its state at intervals. If it exists, the same call
        resumes from it; one of other data or settings is refused. The file stays after the
        fit. It is not a model, so `load` does not open it. Set it back to None before you fit
        the estimator to other data, as a grid search does.

    Attributes
    ----------
    components_ : ndarray of shape (n_components_, n_features_in_)
        H, with a component in each row.
    n_components_ : int
        The number of components.
    reconstruction_err_ : float
        The root of twice the loss over the observed cells, without the penalties. For the
        Frobenius loss that is `‖X - W @ H‖`.
    n_iter_ : int
        The number of iterations of the start that was kept.
    n_features_in_ : int
        The number of features in the fit.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Their names. It is set only if they are all strings.

    Warns
    -----
    ConvergenceWarning
        If `max_iter` is reached and `tol` is above 0.
    UserWarning
        If the penalties make every component zero, or a sample or a feature has no observed
        cell.

    See Also
    --------
    consensus_nmf : The components that recur across many starts.
    SemiSupervisedNMF : Components for each class of samples.
    select_rank : Choose `n_components`, with `model="nmf"`.

    Notes
    -----
    It differs from scikit-learn's `NMF` in these ways:

    - The unit of the data does not matter. "nndsvda" and "nndsvdar" fill zeros as scikit-learn
      would if the largest value were 1. On larger values, scikit-learn often stops early at a
      high error, where this estimator runs longer and may warn.
    - "cd" gets further in each iteration, so its iterates differ. Without penalties, it gives
      a component the same length in W and in H. From one start, those of "mu" are the same.
    - Unless `tol=0`, a fit ends by solving for W as `transform` does, so the two agree. For β
      below 1, the fit keeps its own W where that of `transform` is worse.
    - A component that is zero in W or in H is zero in both.
    - Integers up to 65,536 become float32.

    Where most cells are missing, predictions can be far off. A small penalty, such as
    `alpha_W=0.01`, helps. With missing cells, "cd" keeps `n_components**2` numbers for each
    sample or feature, and its GPU kernels reach 64 components; above that, use "mu".

    Sparse data takes time in proportion to its entries under the Frobenius and
    Kullback-Leibler losses. Other losses, and "mu" or "additive" with NaN, visit every cell.
    For a divergence, the GPU kernels reach 256 components, or 128 to 192 in float64, with NaN or
    with another β. More components work, but more slowly.

    References
    ----------
    Cichocki, A. and Phan, A.-H. (2009). Fast local algorithms for large scale nonnegative
    matrix and tensor factorizations. IEICE Transactions on Fundamentals E92-A(3), 708-721.
    https://doi.org/10.1587/transfun.E92.A.708

    Févotte, C. and Idier, J. (2011). Algorithms for nonnegative matrix factorization with the
    β-divergence. Neural Computation 23(9), 2421-2456. https://doi.org/10.1162/NECO_a_00168

    Boutsidis, C. and Gallopoulos, E. (2008). SVD based initialization: a head start for
    nonnegative matrix factorization. Pattern Recognition 41(4), 1350-1362.

    Examples
    --------
    Four samples mix two components. One cell is missing, and the model predicts it:

    >>> import numpy as np
    >>> import warpfit as wf
    >>> mixes = np.array([[1.0, 0], [0, 1], [1, 1], [2, 3]])
    >>> X = mixes @ np.array([[2, 1, 0, 0], [0, 0, 1, 3]])
    >>> X[3, 3] = np.nan
    >>> model = wf.NMF(2, random_state=0)
    >>> W = model.fit_transform(X)
    >>> W.shape, model.components_.shape
    ((4, 2), (2, 4))
    >>> model.inverse_transform(W)[3].round(1)
    array([4., 2., 3., 9.])
    """

    _fitted_attributes = (
        "components_",
        "n_components_",
        "n_features_in_",
        "n_iter_",
        "reconstruction_err_",
    )

    n_components: int | str | None = "auto"
    _: KW_ONLY
    init: str | None = None
    solver: str = "cd"
    beta_loss: str | float = "frobenius"
    tol: float = 1e-4
    max_iter: int = 200
    random_state: Any = None
    alpha_W: float = 0.0
    alpha_H: float | str = "same"
    l1_ratio: float = 0.0
    verbose: int = 0
    shuffle: bool = False
    step: float = 1.5
    n_init: int = 1
    dtype: Any = None
    precision: Precision = "highest"
    device: str | torch.device = "auto"
    max_memory: int | str | None = None
    checkpoint: str | PathLike[str] | None = None

    def _settings(self) -> Settings:
        alpha_W = checks.non_negative(self.alpha_W, "alpha_W")
        same = isinstance(self.alpha_H, str) and checks.one_of(
            self.alpha_H, "alpha_H", ["same"], "a number"
        )
        alpha_H = alpha_W if same else checks.non_negative(self.alpha_H, "alpha_H")
        if checks.non_negative(self.l1_ratio, "l1_ratio") > 1:
            raise ValueError(f"l1_ratio must be from 0 to 1, not {self.l1_ratio}")
        return replace(
            settings_of(self.solver, self.beta_loss, self.tol, self.max_iter, self.step),
            alphas=(alpha_W, alpha_H),
            l1_ratio=float(self.l1_ratio),
            shuffle=checks.flag(self.shuffle, "shuffle"),
        )

    def _start(self, W: Any, H: Any, source: CheckedInput) -> tuple[int, str | list[Tensor]]:
        """The rank, and a method or the user's factors."""
        shape = source.shape
        rank = None if self.n_components == "auto" else shape[1]
        if self.n_components not in ("auto", None):
            rank = checks.at_least(self.n_components, "n_components", 1)
        if checks.one_of(self.init, "init", [*INITS, "custom"]) == "custom":
            start = _custom_start(W, H, rank, source)
            return len(start[1]), start
        if W is not None or H is not None:
            warn("W and H are ignored unless init='custom'", RuntimeWarning)
        if self.init == "nndsvd" and self.solver != "cd":
            warn(f"solver {self.solver!r} cannot move the zeros of init='nndsvd'. Use 'nndsvda'")
        rank = rank or shape[1]
        return rank, init_for(self.init, rank, shape)

    def fit(self, X: Any, y: Any = None, W: Any = None, H: Any = None) -> Self:
        """Learn the components of X.

        Parameters
        ----------
        X : array or sparse matrix of shape (n_samples, n_features)
            Non-negative data from NumPy, SciPy, pandas, xarray, AnnData, torch or CuPy. NaN and
            the masked cells of a `numpy.ma` array are missing. The absent cells of a sparse matrix
            are zeros. A memory map, an HDF5 data set or a sharded `DTensor` serves for data that is
            larger than the device.
        y : None, default=None
            Not used. It is accepted so that the estimator works in a pipeline.
        W : array of shape (n_samples, n_components), default=None
            The start for W, which `init="custom"` needs. With another `init` it is ignored, and
            gives a warning.
        H : array of shape (n_components, n_features), default=None
            The start for the components, likewise. Neither `W` nor `H` is changed.

        Returns
        -------
        self : NMF
            The fitted estimator.
        """
        self._fit(X, W, H)
        return self

    def fit_transform(self, X: Any, y: Any = None, W: Any = None, H: Any = None) -> Any:
        """Learn the components of X, and return its W.

        Parameters
        ----------
        X : array or sparse matrix of shape (n_samples, n_features)
            Non-negative data from NumPy, SciPy, pandas, xarray, AnnData, torch or CuPy. NaN and
            the masked cells of a `numpy.ma` array are missing. The absent cells of a sparse matrix
            are zeros. A memory map, an HDF5 data set or a sharded `DTensor` serves for data that is
            larger than the device.
        y : None, default=None
            Not used. It is accepted so that the estimator works in a pipeline.
        W : array of shape (n_samples, n_components), default=None
            The start for W, which `init="custom"` needs. With another `init` it is ignored, and
            gives a warning.
        H : array of shape (n_components, n_features), default=None
            The start for the components, likewise. Neither `W` nor `H` is changed.

        Returns
        -------
        W : array of shape (n_samples, n_components)
            How much of each component each sample uses. It is dense: torch or CuPy, on the device
            of `X`, for such input, and otherwise NumPy.
        """
        return like(self._fit(X, W, H), X)

    def _checkpoint(self, source: CheckedInput, placement: Placement, **start: Any) -> Checkpoint:
        return checkpoint_for(
            self.checkpoint,
            source.shards.group,
            self.random_state,
            method="NMF",
            shape=source.shape,
            **start,
            n_init=checks.starts(self.n_init),
            **vars(self._settings()),
            dtype=placement.dtype,
            precision=self.precision,
        )

    def _fit(self, X: Any, W: Any, H: Any) -> Tensor:
        settings, n_init, source = self._settings(), checks.starts(self.n_init), self._source(X)
        (rank, init), group = self._start(W, H, source), source.shards.group
        rng = group.broadcast(legacy_generator(self.random_state))
        device = source.device_for(self.device, rank, n_init * settings.likely_sweeps)
        placement = source.placement(self.dtype, device, self.precision, self.max_memory)
        saving = self._checkpoint(source, placement, n_components=rank, init=init)
        with working_on(device), saving.resuming():
            operand = operand_of(source, saving.adopt(placement, self.dtype), rank, settings)
            warn_of_unseen_slices(operand, source, [0, 1])
            problem = Problem(operand, settings, None if isinstance(init, str) else init[1])
            driver = Driver(self._progress, None, saving, group)
            best = best_fit(problem, rank, n_init, init, rng, driver)
            (w, h), divergence = polished(problem, best, self._progress)
            w = as_result(problem.in_users_units(w, 0).T, operand.dtype)
            h = as_result(problem.in_users_units(h, 1), operand.dtype)
        self._check_features(X, source, reset=True)
        self.components_, self.n_components_ = h.numpy(force=True), rank
        self.n_iter_, self.reconstruction_err_ = best.n_iter, problem.error(divergence)
        if any(settings.alphas) and operand.squared_norm and not w.any():
            warn("the penalties made every component zero. Lower alpha_W and alpha_H")
        else:
            warn_unless(best.converged, settings)
        return w
