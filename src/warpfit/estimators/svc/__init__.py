import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import ClassifierMixin
from torch import Tensor

from warpfit.data.inputs import checks
from warpfit.data.inputs.arrays import like
from warpfit.estimators.base.dense import DenseEstimator, on_host, require_shapes
from warpfit.estimators.base.targets import as_sample_weight, encode_classes
from warpfit.estimators.svc.options import (
    KERNELS,
    cache_bytes,
    class_weights,
    kernel_for,
    most_steps,
)
from warpfit.runtime.memory import parse_budget, require
from warpfit.runtime.precision import Precision
from warpfit.solvers.driver import warn_of_doubtful_fit
from warpfit.solvers.kernel_space import Kernel, KernelSpace
from warpfit.solvers.svm.fit import fit_pairs
from warpfit.solvers.svm.plan import COPIES
from warpfit.solvers.svm.votes import by_pair, ranking, votes

_CELLS_AT_ONCE = 1 << 24
_GAP_SLACK = 1.01  # a GPU compares gradients by their leading bits


@dataclass(eq=False, repr=False)
class SVC(ClassifierMixin, DenseEstimator):
    """A support vector classifier, on a GPU or a CPU.

    It solves LIBSVM's problem by sequential minimal optimisation (SMO), with one machine for each
    pair of classes. The parameters and attributes are those of scikit-learn's `SVC`, with the same
    signs and order.

    Parameters
    ----------
    C : float, default=1.0
        The penalty for a sample on the wrong side of the margin. A larger one follows the training
        data more closely.
    kernel : {"rbf", "linear", "poly", "sigmoid", "ukf"}, default="rbf"
        The kernel function of two samples `x` and `y`:

        - "rbf": `exp(-gamma * ‖x - y‖²)`
        - "linear": `x·y`
        - "poly": `(gamma * x·y + coef0) ** degree`
        - "sigmoid": `tanh(gamma * x·y + coef0)`
        - "ukf", the universal kernel function: `(1 + gamma * ‖x - y‖²) ** -degree`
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
        least 1 GB. The cache never takes more than the whole kernel matrix, or half of the free
        memory.
    class_weight : dict, "balanced" or None, default=None
        A factor on `C` for each class. A class that the dict leaves out gets 1. "balanced" is
        inversely proportional to the class's size. A class with no weight is never predicted.
    max_iter : int, default=-1
        The most SMO steps for a pair of classes. -1 is ten million, or 100 for each sample if that
        is more.
    decision_function_shape : {"ovr", "ovo"}, default="ovr"
        Whether `decision_function` has a column for each class, or for each pair of classes.
    break_ties : bool, default=False
        Whether a tie in the votes goes to the class with the greater decision value, rather than to
        the first. It needs `decision_function_shape="ovr"`.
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

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The class labels, sorted.
    class_weight_ : ndarray of shape (n_classes,)
        Each class's factor on `C`.
    support_ : ndarray of shape (n_vectors,)
        The rows of the training data that are support vectors, class by class.
    support_vectors_ : ndarray of shape (n_vectors, n_features)
        The support vectors.
    n_support_ : ndarray of shape (n_classes,)
        The number of support vectors in each class.
    dual_coef_ : ndarray of shape (n_classes - 1, n_vectors)
        Each support vector's signed coefficient against each of the other classes.
    intercept_ : ndarray of shape (n_pairs,)
        The constant of each pair's decision function. The pairs go (0, 1), (0, 2), ..., (1, 2), and
        so on.
    coef_ : ndarray of shape (n_pairs, n_features)
        The features' weights for each pair. It exists only for the linear kernel.
    kernel_ : dict
        The kernel's `kind`, `gamma`, `coef0` and `degree`, as they were used.
    n_iter_ : ndarray of shape (n_pairs,)
        The SMO steps that each pair took.
    fit_status_ : int
        0 if every pair reached `tol`, and otherwise 1.
    n_features_in_ : int
        The number of features in the training data.
    feature_names_in_ : ndarray of shape (n_features,)
        The features' names. It exists only if the training data's columns were named by text.

    Warns
    -----
    ConvergenceWarning
        If the fit stops short of `tol`.

    See Also
    --------
    RBFClassifier : Gaussian units at fewer centres, which can also learn incrementally.

    Notes
    -----
    There is no precomputed kernel and no `probability`. For probabilities, use scikit-learn's
    `CalibratedClassifierCV(wf.SVC(), ensemble=False)`.

    GPUMLib writes the "ukf" kernel as `a * (‖x - y‖² + b²) ** -c`. For that, take `gamma=1 / b**2`
    and `degree=c`, and multiply `C` by `a / b ** (2 * c)`.

    Standardise features that are in different units. Float32 data is computed in float64 where
    rounding would show, unless `precision` is lowered.

    The training data is held dense in the device's memory, with up to three working copies. New
    data goes through in blocks. NaN and infinity are refused, and so is data whose spread is beyond
    about 10^±36 in float32 or 10^±144 in float64.

    References
    ----------
    C.-C. Chang and C.-J. Lin (2011). LIBSVM: a library for support vector machines. ACM
    Transactions on Intelligent Systems and Technology 2(3), 27.
    https://doi.org/10.1145/1961189.1961199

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
        *("n_features_in_", "classes_", "class_weight_", "support_", "support_vectors_"),
        *("n_support_", "dual_coef_", "intercept_", "kernel_", "n_iter_", "fit_status_"),
    )

    _: KW_ONLY
    C: float = 1.0
    kernel: str = "rbf"
    degree: float = 3
    gamma: float | str = "scale"
    coef0: float = 0.0
    shrinking: bool = True
    tol: float = 1e-3
    cache_size: float | None = None
    class_weight: Any = None
    max_iter: int = -1
    decision_function_shape: str = "ovr"
    break_ties: bool = False
    random_state: Any = None
    verbose: int = 0
    max_memory: float | str | None = None
    dtype: Any = None
    precision: Precision = "highest"
    device: str | torch.device = "auto"

    @property
    def _fitted_dtype(self) -> torch.dtype:
        return checks.solver_dtype(self.support_vectors_, None)

    @property
    def _class_slices(self) -> list[slice]:
        """Each class's rows among the support vectors."""
        return [slice(*ends) for ends in pairwise([0, *self.n_support_.cumsum().tolist()])]

    @property
    def coef_(self) -> np.ndarray:
        """The features' weights for each pair of classes, if the kernel is linear."""
        if self.kernel_["kind"] != "linear":
            raise AttributeError("coef_ is only available when using a linear kernel")
        # A pair's coefficients sum to zero, so a shift changes nothing but the rounding.
        vectors = self.support_vectors_.astype(np.float64) - self.support_vectors_[:1]
        parts = np.stack([self.dual_coef_[:, span] @ vectors[span] for span in self._class_slices])
        return by_pair(torch.from_numpy(parts).permute(2, 0, 1)).T.numpy()

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train a machine for each pair of classes.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training data: NumPy, SciPy sparse, pandas, torch or CuPy.
        y : array-like of shape (n_samples,)
            The class of each sample, as a number or a text.
        sample_weight : array-like of shape (n_samples,), default=None
            A factor on `C` for each sample. A sample of weight zero is left out.

        Returns
        -------
        self
            The fitted estimator.
        """
        with self._fitting(X, fresh=True) as x:
            self._decision_options()
            self.classes_, labels = encode_classes(y, len(x))
            weights = as_sample_weight(sample_weight, len(x))
            self.class_weight_ = class_weights(self.class_weight, self.classes_, labels)
            bounds = checks.positive(self.C, "C") * self.class_weight_[labels]
            self._solve(x, labels, bounds if weights is None else bounds * weights)
        if self.fit_status_:
            message = f"SVC stopped after {self.n_iter_.max()} steps, short of tol={self.tol}"
            warn_of_doubtful_fit(f"{message}. Scale X, lower C, or raise tol or max_iter")
        return self

    def _check_size(self, nbytes: int) -> None:
        held = COPIES * nbytes
        require(0, torch.device("cpu"), "", parse_budget(self.max_memory), held)

    def _solve(self, x: Tensor, labels: np.ndarray, bounds: np.ndarray) -> None:
        kernel = kernel_for(x, self.kernel, self.gamma, self.coef0, self.degree)
        tol, count = checks.positive(self.tol, "tol"), len(self.classes_)
        order = np.argsort(labels, kind="stable")
        order = order[bounds[order] > 0]
        if np.count_nonzero(sizes := np.bincount(labels[order], minlength=count)) < 2:
            raise ValueError("fewer than 2 classes have samples with a weight above zero")
        require(8 * count * len(x) + 32 * count**2, x.device, "Use fewer classes")
        placed = torch.from_numpy(order).to(x.device)
        space = KernelSpace(x[placed], kernel, self.precision, bounds.max())
        solution = fit_pairs(
            *(space, sizes, torch.from_numpy(bounds[order]).to(x.device)),
            tol=tol,
            most_steps=most_steps(self.max_iter, len(x)),
            cache_bytes=cache_bytes(self.cache_size),
            budget=parse_budget(self.max_memory),
            progress=self._progress,
        )
        if not math.isfinite(solution.intercepts.sum() + solution.gaps.sum()):
            raise ValueError("the kernel overflows on X. Scale X, or lower gamma, degree or C")
        used, sign = solution.coefficients.any(0), -1 if count == 2 else 1
        self.support_ = on_host(placed[used].int())
        self.support_vectors_ = on_host(x[placed[used]])
        self.n_support_ = np.bincount(labels[self.support_], minlength=count).astype(np.int32)
        self.dual_coef_ = on_host(sign * solution.coefficients[:, used])
        self.intercept_ = on_host(sign * solution.intercepts)
        self.kernel_, self.n_iter_ = kernel._asdict(), on_host(solution.steps)
        self.fit_status_ = int(solution.gaps.max() > _GAP_SLACK * tol)
        if kernel.kind == "linear":
            self.intercept_ -= self.coef_ @ on_host(space.frame.origin)

    def _decision_options(self) -> tuple[bool, bool]:
        """Whether to rank the classes, and whether to break ties."""
        shape = checks.one_of(
            self.decision_function_shape, "decision_function_shape", ["ovr", "ovo"]
        )
        if checks.flag(self.break_ties, "break_ties") and shape == "ovo":
            raise ValueError("break_ties must be False when decision_function_shape is 'ovo'")
        return shape == "ovr", self.break_ties

    def _margins(self, template: Tensor) -> Callable[[Tensor], Tensor]:
        """The decision function of each pair of classes, without its intercept."""
        if self.kernel_["kind"] == "linear" or len(self.support_) == 0:
            shape = (len(self.intercept_), self.n_features_in_)
            weights = self.coef_ if len(self.support_) else np.zeros(shape)
            normals = torch.tensor(weights, device=template.device)
            return lambda x: x.double() @ normals.T
        vectors, weight = template.new_tensor(self.support_vectors_), abs(self.dual_coef_).max()
        space = KernelSpace(vectors, Kernel(**self.kernel_), self.precision, weight)
        coefficients = torch.tensor(self.dual_coef_.T, device=template.device)
        spans = self._class_slices

        def margins(x: Tensor) -> Tensor:
            points = space.points(x)
            return by_pair(torch.stack([space.combine(points, coefficients, s) for s in spans], 1))

        return margins

    def _map_decisions(self, X: Any, finish: Callable[[Tensor], Tensor]) -> Tensor:
        """Apply `finish` to the decision values of all pairs of classes, in blocks of rows."""

        def prepare(template: Tensor) -> Callable[[Tensor], Tensor]:
            margins = self._margins(template)
            intercepts = torch.tensor(self.intercept_, device=template.device)

            def decide(x: Tensor) -> Tensor:
                if not (decisions := (margins(x) + intercepts).to(template)).isfinite().all():
                    raise ValueError("the kernel overflows on X. Scale X as the training data was")
                return finish(decisions)

            step = max(_CELLS_AT_ONCE // len(self.classes_) ** 2, 1)
            return lambda x: torch.cat([decide(rows) for rows in x.split(step)])

        return self._map_blocks(X, prepare)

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
        ranked, _ = self._decision_options()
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
        _, break_ties = self._decision_options()

        def choose(decisions: Tensor) -> Tensor:
            if decisions.shape[1] == 1:
                return (decisions[:, 0] >= 0).long()
            return (ranking if break_ties else votes)(decisions).argmax(1)

        chosen = self._map_decisions(X, choose)
        return self.classes_[chosen.numpy(force=True)]

    def _check_fitted_shapes(self) -> None:
        count, vectors = len(self.classes_), int(self.n_support_.sum())
        pairs = math.comb(count, 2)
        require_shapes(
            "the support vectors and their coefficients",
            [self.n_support_, self.support_vectors_, self.dual_coef_, self.intercept_],
            [(count,), (vectors, self.n_features_in_), (count - 1, vectors), (pairs,)],
        )
        checks.one_of(Kernel(**self.kernel_).kind, "the kernel", KERNELS)
