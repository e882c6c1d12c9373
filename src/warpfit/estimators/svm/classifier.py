import math
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import ClassifierMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from warpfit.data.inputs import checks
from warpfit.data.inputs.arrays import like
from warpfit.estimators.base import legacy_generator
from warpfit.estimators.base.on_device import require_shapes
from warpfit.estimators.base.targets import as_sample_weight, encode_classes
from warpfit.estimators.svm.base import BaseSVM
from warpfit.estimators.svm.options import bounds_for, class_weights
from warpfit.runtime.memory import require
from warpfit.solvers.svm.pairs import fit_pairs
from warpfit.solvers.svm.probability import couple
from warpfit.solvers.svm.votes import by_pair, ranking, votes

_NO_PROBABILITIES = (False, "deprecated")  # the second is scikit-learn's default


def _has_probabilities(model: "SVC") -> bool:
    if model.probability in _NO_PROBABILITIES:
        raise AttributeError("predict_proba needs probability=True")
    return True


@dataclass(eq=False, repr=False, kw_only=True)
class SVC(ClassifierMixin, BaseSVM):
    """A support vector classifier, on a GPU or a CPU.

    It solves LIBSVM's problem by sequential minimal optimisation (SMO), with one machine for each
    pair of classes. The parameters and attributes are those of scikit-learn's `SVC`, with the same
    signs and order.

    Parameters
    ----------
    C : float, default=1.0
        The penalty for a sample on the wrong side of the margin. A larger one follows the training
        data more closely. `np.inf` allows none there, so the classes must be separable.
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
        The most SMO steps for a pair of classes. -1 is ten million, or 100 for each sample if that
        is more.
    random_state : int, numpy.random.Generator, numpy.random.RandomState or None, default=None
        Seeds the folds of `probability`. The same seed gives the folds that scikit-learn draws.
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
    probability : bool, default=False
        Whether to provide `predict_proba`. Each pair of classes then gets a sigmoid, fitted to its
        decision values in a five-fold cross-validation. The folds are solved side by side.
    class_weight : dict, "balanced" or None, default=None
        A factor on `C` for each class. A class that the dict leaves out gets 1. "balanced" is
        inversely proportional to the class's size. A class with no weight is never predicted.
    decision_function_shape : {"ovr", "ovo"}, default="ovr"
        Whether `decision_function` has a column for each class, or for each pair of classes.
    break_ties : bool, default=False
        Whether a tie in the votes goes to the class with the greater decision value, rather than to
        the first. It needs `decision_function_shape="ovr"`.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The class labels, sorted.
    class_weight_ : ndarray of shape (n_classes,)
        Each class's factor on `C`.
    support_ : ndarray of shape (n_vectors,)
        The rows of the training data that are support vectors, class by class.
    support_vectors_ : ndarray of shape (n_vectors, n_features)
        The support vectors. Those of sparse data are stored sparse, and made dense when this is
        read. It is empty if the kernel is precomputed or a function.
    n_support_ : ndarray of shape (n_classes,)
        The number of support vectors in each class.
    dual_coef_ : ndarray of shape (n_classes - 1, n_vectors)
        Each support vector's signed coefficient against each of the other classes.
    intercept_ : ndarray of shape (n_pairs,)
        The constant of each pair's decision function. The pairs go (0, 1), (0, 2), ..., (1, 2), and
        so on.
    coef_ : ndarray of shape (n_pairs, n_features)
        The features' weights for each pair. It exists only for the linear kernel.
    probA_, probB_ : ndarray of shape (n_pairs,)
        With `probability`, a pair's first class has the chance `1 / (1 + exp(A * f + B))`, where
        `f` is its decision value, taken as positive for that class. Otherwise they are empty.
    kernel_ : dict
        The kernel's `kind`, `gamma`, `coef0` and `degree`, as they were used.
    n_iter_ : ndarray of shape (n_pairs,)
        The SMO steps that each pair took.
    fit_status_ : int
        0 if every pair reached `tol`, and otherwise 1.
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
    SVR : The same for numbers.
    RBFClassifier : Gaussian units at fewer centres, which can also learn incrementally.

    Notes
    -----
    `predict` goes by the pairs' votes, so near a boundary it may differ from the most probable
    class. `CalibratedClassifierCV(wf.SVC(), ensemble=False)` gives probabilities that it follows.

    GPUMLib writes the "ukf" kernel as `a * (‖x - y‖² + b²) ** -c`. For that, take `gamma=1 / b**2`
    and `degree=c`, and multiply `C` by `a / b ** (2 * c)`.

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

    T.-F. Wu, C.-J. Lin and R. C. Weng (2004). Probability estimates for multi-class classification
    by pairwise coupling. Journal of Machine Learning Research 5, 975–1005.

    Examples
    --------
    >>> import warpfit as wf
    >>> from sklearn.datasets import load_iris
    >>> x, y = load_iris(return_X_y=True)
    >>> model = wf.SVC(C=10).fit(x[::2], y[::2])
    >>> round(model.score(x[1::2], y[1::2]), 2)
    0.97
    """

    _fitted_attributes = (
        *BaseSVM._fitted_attributes,
        *("classes_", "class_weight_", "probA_", "probB_"),
    )
    probA_ = probB_ = np.zeros(0)  # the first release had none

    probability: bool = False
    class_weight: Any = None
    decision_function_shape: str = "ovr"
    break_ties: bool = False

    def _by_machine(self, parts: Tensor) -> Tensor:
        return by_pair(parts)

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train a machine for each pair of classes.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training data: NumPy, SciPy sparse, pandas, torch or CuPy. For a precomputed
            kernel, its matrix of shape (n_samples, n_samples).
        y : array-like of shape (n_samples,)
            The class of each sample, as a number or a text.
        sample_weight : array-like of shape (n_samples,), default=None
            A factor on `C` for each sample. A sample of weight zero is left out.

        Returns
        -------
        self
            The fitted estimator.
        """
        with self._training(X) as x:
            _ = self._ranks_classes, checks.flag(self.break_ties, "break_ties")  # before the work
            self.classes_, labels = encode_classes(y, len(x))
            weights, count = as_sample_weight(sample_weight, len(x)), len(self.classes_)
            self.class_weight_ = class_weights(self.class_weight, self.classes_, labels)
            factors = self.class_weight_[labels]
            bounds = bounds_for(self.C, factors if weights is None else factors * weights)
            order = np.argsort(labels, kind="stable")
            order = order[bounds[order] > 0]
            if np.count_nonzero(sizes := np.bincount(labels[order], minlength=count)) < 2:
                raise ValueError("fewer than 2 classes have samples with a weight above zero")
            require(8 * count * len(x) + 32 * count**2, x.device, "Use fewer classes")
            solver = partial(fit_pairs, sizes=sizes, seed=self._seed_of_folds())
            solution = self._solve(x, order, bounds, solver, labels)
            self.n_iter_, (self.probA_, self.probB_) = solution.steps, solution.sigmoids
            if count == 2:  # scikit-learn's one decision value is positive for the second
                self.dual_coef_, self.intercept_ = -self.dual_coef_, -self.intercept_
        return self

    def _seed_of_folds(self) -> int | None:
        if self.probability in _NO_PROBABILITIES:
            return None
        checks.flag(self.probability, "probability")
        return int(legacy_generator(self.random_state).randint(2**31 - 1))

    @property
    def _ranks_classes(self) -> bool:
        shape = self.decision_function_shape
        return checks.one_of(shape, "decision_function_shape", ["ovr", "ovo"]) == "ovr"

    def decision_function(self, X: Any) -> Any:
        """Compute the decision values of each sample.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Samples with the features of the training data.

        Returns
        -------
        array of shape (n_samples,), (n_samples, n_classes) or (n_samples, n_pairs)
            Two classes give one value, which is positive for the second. More give a column for
            each class, with its votes and a fraction that breaks ties. With
            `decision_function_shape="ovo"` they give a column for each pair, which is positive for
            its first class. A torch or CuPy array for such input, and otherwise NumPy.
        """
        ranked = self._ranks_classes
        result = self._map_decisions(X, lambda d: ranking(d) if ranked and d.shape[1] > 1 else d)
        return like(result.squeeze(1), X)

    def predict(self, X: Any) -> np.ndarray:
        """Predict the class that wins the most of its pairs.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Samples with the features of the training data.

        Returns
        -------
        ndarray of shape (n_samples,)
            One of `classes_` for each sample.
        """
        if (break_ties := checks.flag(self.break_ties, "break_ties")) and not self._ranks_classes:
            raise ValueError("break_ties must be False when decision_function_shape is 'ovo'")

        def choose(decisions: Tensor) -> Tensor:
            if decisions.shape[1] == 1:
                return (decisions[:, 0] >= 0).long()
            return (ranking if break_ties else votes)(decisions).argmax(1)

        chosen = self._map_decisions(X, choose)
        return self.classes_[chosen.numpy(force=True)]

    def _probabilities(self, X: Any) -> Tensor:
        check_is_fitted(self)
        if not len(self.probA_):
            raise NotFittedError("the model was fitted with probability=False. Fit it again")
        slopes = -self.probA_ if len(self.classes_) == 2 else self.probA_
        # A class of no weight has no support vector, and no chance.
        is_possible = (self.n_support_ > 0) | (len(self.support_) == 0)
        pairs = np.flatnonzero(is_possible[np.array(np.triu_indices(len(is_possible), 1))].all(0))
        arrays = slopes[pairs], self.probB_[pairs], pairs, np.flatnonzero(is_possible)

        def finish(decisions: Tensor) -> Tensor:
            a, b, contested, possible = (torch.tensor(v, device=decisions.device) for v in arrays)
            found = couple((a * decisions[:, contested] + b).neg_().sigmoid_())
            return found.new_zeros(len(found), len(is_possible)).index_copy_(1, possible, found)

        return self._map_decisions(X, finish)

    @available_if(_has_probabilities)
    def predict_proba(self, X: Any) -> Any:
        """Estimate the probability of each class. It needs `probability=True`.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Samples with the features of the training data.

        Returns
        -------
        array of shape (n_samples, n_classes)
            A column for each of `classes_`. A torch or CuPy array for such input, and otherwise
            NumPy.
        """
        return like(self._probabilities(X), X)

    @available_if(_has_probabilities)
    def predict_log_proba(self, X: Any) -> Any:
        """Estimate the logarithm of each class's probability. It needs `probability=True`.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Samples with the features of the training data.

        Returns
        -------
        array of shape (n_samples, n_classes)
            The logarithm of `predict_proba`.
        """
        return like(self._probabilities(X).log_(), X)

    def _check_fitted_shapes(self) -> None:
        pairs = math.comb(count := len(self.classes_), 2)
        self._check_shapes_for(count, count - 1, pairs)
        shape = (pairs if len(self.probA_) else 0,)
        require_shapes("probA_ and probB_", [self.probA_, self.probB_], [shape] * 2)
