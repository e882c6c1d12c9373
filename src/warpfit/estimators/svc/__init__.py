import math
import warnings
from collections.abc import Callable
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import ClassifierMixin
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

from warpfit.data.inputs import checks
from warpfit.data.inputs.arrays import like
from warpfit.estimators.base.dense import Dense, on_host, require_shapes
from warpfit.estimators.base.targets import positions, several_classes, single_labels, weights_of
from warpfit.estimators.svc import options as options
from warpfit.runtime.memory import parse_budget, require
from warpfit.runtime.precision import Precision
from warpfit.solvers.kernel_space import Kernel, KernelSpace
from warpfit.solvers.svm.fit import fit_pairs
from warpfit.solvers.svm.plan import COPIES
from warpfit.solvers.svm.votes import by_pair, ranking, votes

_CELLS_AT_ONCE = 1 << 24
_GAP_SLACK = 1.01  # a GPU compares slopes by their leading bits


class SVC(ClassifierMixin, Dense):
    """A support vector classifier on a GPU or a CPU, with scikit-learn's parameters and attributes.

    See docs/distances.md.

    Args:
        kernel: "linear", "poly", "rbf", "sigmoid", or "ukf": (1 + gamma ‖x − y‖²) ** −degree.
        cache_size: The most megabytes of kernel rows. None chooses by the data's size.
        max_iter: The most steps for a pair of classes. −1 is 10⁷, or 100 a sample if that is more.
        max_memory: The most that the fit may allocate, in bytes or as "4GB".
        shrinking, random_state: As they would not change the result, they are ignored.
        verbose, dtype, precision, device: As for `KMeans`.
    """

    _fitted = (
        *("n_features_in_", "classes_", "class_weight_", "support_", "support_vectors_"),
        *("n_support_", "dual_coef_", "intercept_", "kernel_", "n_iter_", "fit_status_"),
    )
    C: float
    kernel: str
    degree: float
    gamma: float | str
    coef0: float
    tol: float
    cache_size: float | None
    class_weight: Any
    max_iter: int
    decision_function_shape: str
    break_ties: bool
    max_memory: float | str | None

    def __init__(
        self,
        *,
        C: float = 1.0,
        kernel: str = "rbf",
        degree: float = 3,
        gamma: float | str = "scale",
        coef0: float = 0.0,
        shrinking: bool = True,
        tol: float = 1e-3,
        cache_size: float | None = None,
        class_weight: Any = None,
        max_iter: int = -1,
        decision_function_shape: str = "ovr",
        break_ties: bool = False,
        random_state: Any = None,
        verbose: int = 0,
        max_memory: float | str | None = None,
        dtype: Any = None,
        precision: Precision = "highest",
        device: str | torch.device = "auto",
    ) -> None:
        self._keep_parameters(locals())

    @property
    def _fitted_dtype(self) -> torch.dtype:
        return checks.solver_dtype(self.support_vectors_, None)

    @property
    def _spans(self) -> list[slice]:
        """Of each class among the support vectors."""
        return [slice(*ends) for ends in pairwise([0, *self.n_support_.cumsum().tolist()])]

    @property
    def coef_(self) -> np.ndarray:
        """Of a linear kernel: the features' weights for each pair of classes."""
        if self.kernel_["kind"] != "linear":
            raise AttributeError("coef_ is only available when using a linear kernel")
        # A pair's coefficients sum to zero, so a shift changes nothing but the rounding.
        vectors = self.support_vectors_.astype(np.float64) - self.support_vectors_[:1]
        parts = np.stack([self.dual_coef_[:, span] @ vectors[span] for span in self._spans])
        return by_pair(torch.from_numpy(parts).permute(2, 0, 1)).T.numpy()

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train on `X (samples, features)` and a class for each. A weight multiplies `C`."""
        with self._fitting(X, fresh=True) as x:
            self._decision_options()
            self.classes_ = several_classes(y := single_labels(y, len(x)))
            labels, weights = positions(y, self.classes_), weights_of(sample_weight, len(x))
            self.class_weight_ = options.class_weights(self.class_weight, self.classes_, labels)
            bounds = checks.positive(self.C, "C") * self.class_weight_[labels]
            self._solve(x, labels, bounds if weights is None else bounds * weights)
        if self.fit_status_:
            message = f"SVC stopped after {self.n_iter_.max()} steps, short of tol={self.tol}"
            warnings.warn(
                f"{message}. Scale X, lower C, or raise tol or max_iter", ConvergenceWarning, 2
            )
        return self

    def _check_size(self, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        held = COPIES * math.prod(shape) * dtype.itemsize
        require(0, torch.device("cpu"), "", parse_budget(self.max_memory), held)

    def _solve(self, x: Tensor, labels: np.ndarray, bounds: np.ndarray) -> None:
        kernel = options.kernel_for(x, self.kernel, self.gamma, self.coef0, self.degree)
        tol, count = checks.positive(self.tol, "tol"), len(self.classes_)
        order = np.argsort(labels, kind="stable")
        order = order[bounds[order] > 0]
        if np.count_nonzero(sizes := np.bincount(labels[order], minlength=count)) < 2:
            raise ValueError("fewer than 2 classes have samples with a weight above zero")
        require(8 * count * len(x) + 32 * count**2, x.device, "Use fewer classes")
        placed = torch.from_numpy(order).to(x.device)
        space = KernelSpace(x[placed], kernel, self.precision, bounds.max())
        machines = fit_pairs(
            *(space, sizes, torch.from_numpy(bounds[order]).to(x.device)),
            tol=tol,
            most_steps=options.most_steps(self.max_iter, len(x)),
            cache_bytes=options.cache_bytes(self.cache_size),
            budget=parse_budget(self.max_memory),
            progress=self._progress,
        )
        if not math.isfinite(machines.intercepts.sum() + machines.gaps.sum()):
            raise ValueError("the kernel overflows on X. Scale X, or lower gamma, degree or C")
        used, sign = machines.coefficients.any(0), -1 if count == 2 else 1
        self.support_ = on_host(placed[used].int())
        self.support_vectors_ = on_host(x[placed[used]])
        self.n_support_ = np.bincount(labels[self.support_], minlength=count).astype(np.int32)
        self.dual_coef_ = on_host(sign * machines.coefficients[:, used])
        self.intercept_ = on_host(sign * machines.intercepts)
        self.kernel_, self.n_iter_ = kernel._asdict(), on_host(machines.steps)
        self.fit_status_ = int(machines.gaps.max() > _GAP_SLACK * tol)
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
        """For each pair of classes, without its intercept."""
        if self.kernel_["kind"] == "linear" or len(self.support_) == 0:
            shape = (len(self.intercept_), self.n_features_in_)
            weights = self.coef_ if len(self.support_) else np.zeros(shape)
            slopes = torch.tensor(weights, device=template.device)
            return lambda x: x.double() @ slopes.T
        vectors, weight = template.new_tensor(self.support_vectors_), abs(self.dual_coef_).max()
        space = KernelSpace(vectors, Kernel(**self.kernel_), self.precision, weight)
        coefficients, spans = torch.tensor(self.dual_coef_.T, device=template.device), self._spans

        def margins(x: Tensor) -> Tensor:
            points = space.points(x)
            return by_pair(torch.stack([space.combine(points, coefficients, s) for s in spans], 1))

        return margins

    def _decided(self, X: Any, finish: Callable[[Tensor], Tensor]) -> Tensor:
        """`finish` takes the decisions of all the pairs."""

        def prepare(template: Tensor) -> Callable[[Tensor], Tensor]:
            margins = self._margins(template)
            intercepts = torch.tensor(self.intercept_, device=template.device)

            def decide(x: Tensor) -> Tensor:
                if not (decisions := (margins(x) + intercepts).to(template)).isfinite().all():
                    raise ValueError("the kernel overflows on X. Scale X as the training data was")
                return finish(decisions)

            step = max(_CELLS_AT_ONCE // len(self.classes_) ** 2, 1)
            return lambda x: torch.cat([decide(rows) for rows in x.split(step)])

        return self._mapped(X, prepare)

    def decision_function(self, X: Any) -> Any:
        """A number for each sample if there are two classes, positive for the second.

        Otherwise a column for each class, or with "ovo" for each pair of classes.
        """
        ranked, _ = self._decision_options()
        result = self._decided(X, lambda d: ranking(d) if ranked and d.shape[1] > 1 else d)
        return like(result.squeeze(1), X)

    def predict(self, X: Any) -> np.ndarray:
        """The class that wins most of its pairs."""
        _, break_ties = self._decision_options()

        def choose(decisions: Tensor) -> Tensor:
            if decisions.shape[1] == 1:
                return (decisions[:, 0] >= 0).long()
            return (ranking if break_ties else votes)(decisions).argmax(1)

        chosen = self._decided(X, choose)
        return self.classes_[chosen.numpy(force=True)]

    def _check_fitted_shapes(self) -> None:
        count, vectors = len(self.classes_), int(self.n_support_.sum())
        require_shapes(
            "the support vectors and their coefficients",
            [self.n_support_, self.support_vectors_, self.dual_coef_, self.intercept_],
            [
                (count,),
                (vectors, self.n_features_in_),
                (count - 1, vectors),
                (math.comb(count, 2),),
            ],
        )
        checks.one_of(Kernel(**self.kernel_).kind, "the kernel", options.KERNELS)
