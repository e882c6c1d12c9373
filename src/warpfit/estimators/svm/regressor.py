from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import RegressorMixin
from torch import Tensor

from warpfit.data.inputs import checks
from warpfit.estimators.base.targets import as_sample_weight, as_targets
from warpfit.estimators.svm.base import BaseSVM
from warpfit.estimators.svm.options import bounds_for
from warpfit.solvers.svm.regression import fit_tube


@dataclass(eq=False, repr=False, kw_only=True)
class SVR(RegressorMixin, BaseSVM):
    """Support vector regression, on a GPU or a CPU.

    It solves LIBSVM's ε-SVR by sequential minimal optimisation (SMO): the flattest function whose
    errors beyond `epsilon` are small. The parameters and attributes are those of scikit-learn's
    `SVR`.

    Parameters
    ----------
    C : float, default=1.0
        The penalty for each unit of an error beyond `epsilon`. A larger one follows the training
        data more closely. `np.inf` allows no such error.
    kernel : str or callable, default="rbf"
        The kernel function of two samples `x` and `y`:

        - "rbf": `exp(-gamma * ‖x - y‖²)`
        - "linear": `x·y`
        - "poly": `(gamma * x·y + coef0) ** degree`
        - "sigmoid": `tanh(gamma * x·y + coef0)`
        - "ukf", the universal kernel function: `(1 + gamma * ‖x - y‖²) ** -degree`
        - "precomputed": `X` has the kernel's value for each sample and each training sample
        - a function, which returns that matrix as `kernel(X, training_data)`
    degree : float, default=3
        The exponent: a whole number from 0 to 1,000 for "poly", and any number from 0 for "ukf".
    gamma : float or {"scale", "auto"}, default="scale"
        The kernel's scale. "scale" is `1 / (n_features * X.var())`, and "auto" is `1 / n_features`.
    coef0 : float, default=0.0
        The constant term of "poly" and "sigmoid".
    shrinking : bool, default=True
        Ignored, as it would not change the result.
    tol : float, default=1e-3
        The fit ends when no pair of samples violates the optimality (KKT) conditions by more than
        this.
    cache_size : float or None, default=None
        The most megabytes of kernel rows to keep. None is 32 times the size of the data, and at
        least 1 GB; for sparse data on a CPU, 4 times and 0.5 GB. The cache never takes more than
        the whole kernel matrix, or half of the free memory.
    max_iter : int, default=-1
        The most SMO steps. -1 is ten million, or 100 for each sample if that is more.
    random_state : int, numpy.random.Generator, numpy.random.RandomState or None, default=None
        It has no effect, as the fit draws no random numbers.
    verbose : int, default=0
        1 shows a progress bar, 0 shows one only for a long fit at a terminal, and -1 never does.
    max_memory : int, str or None, default=None
        A bound on the cache and the working copies of the data together, in bytes or as a size such
        as "4GB". None leaves it to the free memory.
    dtype : {"float32", "float64"} or None, default=None
        The type to compute in. None keeps float64, takes float64 for integers beyond 4,096, and
        makes all else float32. "float32" is up to three times quicker on a large job.
    precision : {"highest", "high", "fast"}, default="highest"
        The accuracy of float32 matrix products on a GPU. "highest" is as accurate as float32
        itself. The others give up digits for speed.
    device : str or torch.device, default="auto"
        "cpu", "cuda" or "cuda:N". "auto" is where a torch or CuPy input lives, and for other input
        the GPU if there is one. A model that was fitted on a GPU also predicts without one.
    epsilon : float, default=0.1
        The largest error that costs nothing, in the target's units.

    Attributes
    ----------
    support_ : ndarray of shape (n_vectors,)
        The rows of the training data that are support vectors.
    support_vectors_ : ndarray of shape (n_vectors, n_features)
        The support vectors. Those of sparse data are stored sparse, and made dense when this is
        read. It is empty if the kernel is precomputed or a function.
    n_support_ : ndarray of shape (1,)
        The number of support vectors.
    dual_coef_ : ndarray of shape (1, n_vectors)
        Each support vector's coefficient.
    intercept_ : ndarray of shape (1,)
        The constant of the function.
    coef_ : ndarray of shape (1, n_features)
        The features' weights. It exists only for the linear kernel.
    kernel_ : dict
        The kernel's `kind`, `gamma`, `coef0` and `degree`, as they were used.
    n_iter_ : int
        The SMO steps taken.
    fit_status_ : int
        0 if the fit reached `tol`, and otherwise 1.
    shape_fit_ : tuple
        The shape of the training data.
    n_features_in_ : int
        The number of features in the training data; or of its samples, if the kernel is precomputed
        or a function.
    feature_names_in_ : ndarray of shape (n_features,)
        The features' names. It exists only if the training data's columns were named by text.

    Warns
    -----
    ConvergenceWarning
        If the fit stops short of `tol`.

    See Also
    --------
    SVC : The same for classes.
    RBFRegressor : Gaussian units at fewer centres, with one target or several.

    Notes
    -----
    `C`, `epsilon` and `tol` are in the target's units, and their defaults suit a standard deviation
    near 1. Scale other targets, for example with scikit-learn's `TransformedTargetRegressor`.

    Standardise features that are in different units. Float32 data is computed in float64 where
    rounding would show, unless `precision` is lowered. Sparse data always is.

    The training data is held in the device's memory, with three working copies. Sparse data stays
    sparse unless an eighth of it is filled. New data goes through in blocks. NaN and infinity are
    refused, and so is data whose spread is beyond about 10^±36 in float32 or 10^±144 in float64.

    A model whose kernel is a function holds its training data. It can be pickled, but not saved.

    References
    ----------
    C.-C. Chang and C.-J. Lin (2011). LIBSVM: a library for support vector machines. ACM
    Transactions on Intelligent Systems and Technology 2(3), 27.
    https://doi.org/10.1145/1961189.1961199

    Examples
    --------
    >>> import numpy as np
    >>> import warpfit as wf
    >>> x = np.linspace(0, 2 * np.pi, 200)[:, None]
    >>> model = wf.SVR(C=10, epsilon=0.01).fit(x, np.sin(x[:, 0]))
    >>> model.predict([[np.pi / 6], [np.pi / 2]]).round(1).tolist()
    [0.5, 1.0]
    """

    epsilon: float = 0.1

    def _by_machine(self, parts: Tensor) -> Tensor:
        return parts[:, 0]

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the function.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training data: NumPy, SciPy sparse, pandas, torch or CuPy. For a precomputed
            kernel, its matrix of shape (n_samples, n_samples).
        y : array-like of shape (n_samples,)
            The value to predict for each sample.
        sample_weight : array-like of shape (n_samples,), default=None
            A factor on `C` for each sample. A sample of weight zero is left out.

        Returns
        -------
        self
            The fitted estimator.
        """
        with self._training(X) as x:
            epsilon = checks.non_negative(self.epsilon, "epsilon")
            y = as_targets(y, len(x), numeric=True, single=True)
            weights = as_sample_weight(sample_weight, len(x))
            bounds = bounds_for(self.C, np.ones(len(x)) if weights is None else weights)
            order = np.flatnonzero(bounds)
            solver = partial(fit_tube, targets=y[order], epsilon=epsilon)
            self.n_iter_ = int(
                self._solve(x, order, bounds, solver, np.zeros(len(x), int)).steps[0]
            )
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Predict the target of each sample.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Samples with the features of the training data.

        Returns
        -------
        ndarray of shape (n_samples,)
            The predictions, in float64.
        """
        return self._map_decisions(X, Tensor.flatten, torch.float64).numpy(force=True)

    def _check_fitted_shapes(self) -> None:
        self._check_shapes_for(1, 1, 1)
