from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
import torch
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d

from warpfit.data.inputs import checks
from warpfit.data.inputs.arrays import to_numpy
from warpfit.data.inputs.checked import CheckedInput
from warpfit.data.inputs.sparse import is_sparse
from warpfit.data.inputs.wrappers import is_instance
from warpfit.decomposition.options import warn_of_unseen_slices
from warpfit.estimators.base import as_samples, legacy_generator
from warpfit.estimators.nmf.base import BaseNMF
from warpfit.estimators.nmf.options import INITS, init_for, operand_of, settings_of, warn_unless
from warpfit.runtime.memory import working_on
from warpfit.runtime.precision import Precision
from warpfit.runtime.progress import progress_bar
from warpfit.runtime.warning import keeping_filters
from warpfit.solvers.driver import Driver
from warpfit.solvers.nmf.problem import Problem, Settings
from warpfit.solvers.nmf.search import best_fit
from warpfit.solvers.subspace import unit_rows


@keeping_filters()
def _classes(y: Any, samples: int) -> dict[Any, np.ndarray]:
    """The rows of each class, in sorted order."""
    if y is None:
        raise ValueError("SemiSupervisedNMF requires y to be passed, but the target y is None")
    on_device = isinstance(y, torch.Tensor) or is_instance(y, "cupy", "ndarray")
    labels = column_or_1d(to_numpy(y) if on_device else np.asarray(y), warn=True)
    if any(label is None or (label == label) is not True for label in labels.tolist()):
        raise ValueError("y has a missing label. Give -1 to a sample that has no class")
    if len(labels) != samples:
        raise ValueError(f"y has {len(labels)} labels, but X has {samples} samples")
    labelled = np.flatnonzero((labels != -1) & (labels.astype(str) != "-1"))
    if not len(labelled):
        raise ValueError("y has no labelled sample: all are -1. Use NMF")
    check_classification_targets(labels[labelled])
    return {name: labelled[labels[labelled] == name] for name in np.unique(labels[labelled])}


def _rows(x: Any, rows: np.ndarray) -> Any:
    if isinstance(x, torch.Tensor):
        return x.index_select(0, torch.from_numpy(rows).to(x.device))
    return x[rows]


@dataclass(eq=False, repr=False)
class SemiSupervisedNMF(BaseNMF):
    """Non-negative matrix factorisation with components for each class.

    The samples of each class are factorised alone, and the components of all classes are
    joined. `transform` then encodes any sample, labelled or not, on all of them. A sample
    mostly uses the components of its own class, which makes W a good input for a classifier.

    Parameters
    ----------
    n_components_per_class : int, default=2
        The number of components that are fitted to each class.
    init : {"nndsvd", "nndsvda", "nndsvdar", "random"}, default=None
        The first start of each class. "nndsvd" is built from the leading singular vectors, and
        has many zeros, which only "cd" can move. "nndsvda" fills those from the data's mean,
        and "nndsvdar" with small random values. None is "nndsvda", or "random" for a class
        with more components than samples or features.
    solver : {"cd", "mu", "additive"}, default="cd"
        The update rule. "cd" is coordinate descent (HALS), for the Frobenius loss. "mu" is the
        multiplicative update, for any loss. "additive" goes `step` times as far as that would,
        for the Frobenius and Kullback-Leibler losses.
    beta_loss : {"frobenius", "kullback-leibler", "itakura-saito"} or float, default="frobenius"
        The β-divergence to minimise, by name or as β itself; the names stand for 2, 1 and 0.
        With a β of 0 or less, the data may have no zeros.
    tol : float, default=1e-4
        The stopping tolerance, which is tested every ten iterations. "cd" stops when the
        projected gradient is `0.3 * tol` of the first. The other solvers stop when ten
        iterations lower the error by at most `tol` times the first error. With 0, exactly
        `max_iter` iterations run.
    max_iter : int, default=200
        The most iterations for each class.
    random_state : int, numpy.random.Generator or numpy.random.RandomState, default=None
        Decides the random starts. One seed gives the same starts on every device.
    verbose : int, default=0
        1 always shows a progress bar, and -1 never does. With 0, long fits at a terminal or in
        a notebook have one.
    step : float, default=1.5
        The step length of `solver="additive"`, above 0 and below 2. At 1 the step is that of
        the multiplicative update.
    n_init : int, default=1
        The number of starts for each class. The first follows `init`, and the others are
        random. The one with the lowest loss is kept.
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

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted labels, without -1.
    components_ : ndarray of shape (n_components_, n_features_in_)
        `n_components_per_class` rows of length 1 for each class, in the order of `classes_`.
    n_components_ : int
        The number of components of all classes together.
    n_iter_ : int
        The most iterations that any class took.
    n_features_in_ : int
        The number of features in the fit.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Their names. It is set only if they are all strings.

    Warns
    -----
    ConvergenceWarning
        If a class reaches `max_iter`, and `tol` is above 0.

    See Also
    --------
    NMF : One set of components for all samples, with penalties and streaming.

    References
    ----------
    Lopes, N. and Ribeiro, B. (2011). A fast optimized semi-supervised non-negative matrix
    factorization algorithm. International Joint Conference on Neural Networks (IJCNN).

    Examples
    --------
    The last sample has no label. It uses the component of class 1:

    >>> import numpy as np
    >>> import warpfit as wf
    >>> X = np.array([[4.0, 1, 0], [8, 2, 0], [0, 1, 3], [0, 2, 6], [0, 3, 9]])
    >>> y = [0, 0, 1, 1, -1]
    >>> model = wf.SemiSupervisedNMF(1, random_state=0).fit(X, y)
    >>> model.components_.round(2)
    array([[0.97, 0.24, 0.  ],
           [0.  , 0.32, 0.95]])
    >>> model.transform(X).argmax(1)
    array([0, 0, 1, 1, 1])
    """

    _fitted_attributes = ("classes_", "components_", "n_components_", "n_features_in_", "n_iter_")

    n_components_per_class: int = 2
    _: KW_ONLY
    init: str | None = None
    solver: str = "cd"
    beta_loss: str | float = "frobenius"
    tol: float = 1e-4
    max_iter: int = 200
    random_state: Any = None
    verbose: int = 0
    step: float = 1.5
    n_init: int = 1
    dtype: Any = None
    precision: Precision = "highest"
    device: str | torch.device = "auto"

    def _settings(self) -> Settings:
        return settings_of(self.solver, self.beta_loss, self.tol, self.max_iter, self.step)

    def fit(self, X: Any, y: Any) -> Self:
        """Learn components for each class.

        Parameters
        ----------
        X : array or sparse matrix of shape (n_samples, n_features)
            Non-negative data from NumPy, SciPy, pandas, xarray, AnnData, torch or CuPy. NaN and
            the masked cells of a `numpy.ma` array are missing. The absent cells of a sparse matrix
            are zeros.
        y : array of shape (n_samples,)
            Each sample's class, as a number or a string. A label of -1 leaves a sample out of the
            fit.

        Returns
        -------
        self : SemiSupervisedNMF
            The fitted estimator.
        """
        settings, count = self._settings(), checks.starts(self.n_init)
        rank = checks.at_least(self.n_components_per_class, "n_components_per_class", 1)
        init, rng = checks.one_of(self.init, "init", INITS), legacy_generator(self.random_state)
        source, samples = self._source(X), as_samples(X)
        classes = _classes(y, source.shape[0])
        device = source.device_for(self.device, rank, settings.likely_sweeps)
        placement = source.placement(self.dtype, device, self.precision, None)
        bases, fits = [], []
        with working_on(device):
            # Checked whole, so that an error gives a place in X.
            warn_of_unseen_slices(operand_of(source, placement, rank, settings), source, [1])
            if is_sparse(samples):
                samples = (
                    samples.to_sparse_coo() if isinstance(X, torch.Tensor) else samples.tocsr()
                )
            with progress_bar("NMF classes", len(classes), self._progress) as update:
                for done, (name, rows) in enumerate(classes.items()):
                    update(done, "")
                    part = CheckedInput(_rows(samples, rows), None, f"class {name} of X")
                    problem = Problem(operand_of(part, placement, rank, settings), settings)
                    start = init_for(init, rank, part.shape)
                    best = best_fit(problem, rank, count, start, rng, Driver())
                    bases.append(unit_rows(best.factors[1])[0])
                    fits.append(best._replace(factors=[]))
        self._check_features(X, samples, reset=True)
        self.classes_, self.components_ = np.array([*classes]), torch.cat(bases).numpy(force=True)
        self.n_components_, self.n_iter_ = len(self.components_), max(f.n_iter for f in fits)
        warn_unless(all(fitted.converged for fitted in fits), settings)
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags
