from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import Tags
from torch import Tensor
from torch.nn.functional import one_hot

from warpfit.data.inputs import checks
from warpfit.data.inputs.arrays import like
from warpfit.estimators.base import legacy_generator, targets
from warpfit.estimators.base.dense import Dense, auto_or, on_host, require_shapes
from warpfit.ops.distances import nearest
from warpfit.runtime.memory import require
from warpfit.runtime.precision import Precision
from warpfit.solvers import rbf
from warpfit.solvers.kernel_space import KernelSpace

_GROWTH = 10


class _Network(Dense):
    _fitted: ClassVar[tuple[str, ...]] = (
        *("n_features_in_", "centers_", "widths_", "coef_", "intercept_", "n_iter_"),
        *("center_targets_", "center_counts_"),
    )
    _usual_error: ClassVar[float]
    n_centers: int
    width_scale: float
    alpha: float
    max_iter: int
    max_centers: int | str
    novel_error: float | str
    novel_distance: float | str
    centers_: np.ndarray
    center_targets_: np.ndarray
    center_counts_: np.ndarray

    def __init__(
        self,
        n_centers: int = 100,
        *,
        width_scale: float = 1.0,
        alpha: float = 1e-3,
        max_iter: int = 20,
        max_centers: int | str = "auto",
        novel_error: float | str = "auto",
        novel_distance: float | str = "auto",
        random_state: Any = None,
        verbose: int = 0,
        dtype: Any = None,
        precision: Precision = "highest",
        device: str | torch.device = "auto",
    ) -> None:
        self._keep_parameters(locals())

    @property
    def _fitted_dtype(self) -> torch.dtype:
        return checks.solver_dtype(self.centers_, None)

    def _place_units(self, centres: Tensor, x: Tensor) -> KernelSpace:
        if len(centres) > 1:
            spacings = rbf.spacings(centres)
        else:  # a lone unit covers the data
            spacings = (x - centres).double().square().sum(1).mean(0, keepdim=True).sqrt()
        scale = checks.positive(self.width_scale, "width_scale")
        self.centers_, self.widths_ = on_host(centres), scale * on_host(spacings + (spacings == 0))
        return rbf.gaussian_units(centres, self.widths_, self.precision)

    def _fit_outputs(self, units: KernelSpace, x: Tensor, y: Tensor, shares: Tensor) -> None:
        """Then each centre remembers the outputs there, to stand for the samples nearest to it."""
        points, alpha = units.points(x), checks.positive(self.alpha, "alpha")
        weights, bias = rbf.ridge(units, points, y, alpha, shares)
        self.coef_, self.intercept_ = on_host(weights.T), on_host(bias)
        self.center_targets_ = on_host(units.combine(units.centres, weights) + bias)
        labels = on_host(nearest(points, units.centres))
        self.center_counts_ = np.bincount(labels, on_host(shares), len(weights))

    def _fit(self, x: Tensor, y: Tensor) -> None:
        count = min(checks.at_least(self.n_centers, "n_centers", 1), len(x))
        max_iter = checks.at_least(self.max_iter, "max_iter", 1)
        checks.positive(self.alpha, "alpha"), checks.positive(self.width_scale, "width_scale")
        rbf.require_room(count, x.device)
        rng = legacy_generator(self.random_state)
        centres, self.n_iter_ = rbf.find_centres(
            x, count, rng, max_iter, self.precision, self._progress
        )
        self._fit_outputs(self._place_units(centres, x), x, y, y.new_ones(len(y)))

    def _with_novel(self, centres: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """`centres`, then the samples that become centres."""
        count = checks.at_least(self.n_centers, "n_centers", 1)
        most = auto_or(checks.at_least, self.max_centers, "max_centers", 1)
        error = auto_or(checks.non_negative, self.novel_error, "novel_error")
        distance = auto_or(checks.non_negative, self.novel_distance, "novel_distance")
        if len(centres):
            low, high = torch.cat([y, y.new_tensor(self.center_targets_)]).aminmax(dim=0)
            limit = self._usual_error * (high - low) if error is None else error
            wrong = ((self._outputs(x)(x) - y).abs() > limit).any(1)
            x = x[wrong]
        most = most or _GROWTH * count
        if distance is None:  # the first few, two at least, set the distance for the rest
            first = max(count, 2)
            centres = rbf.grown(centres, x, 0.0, min(first, most))
            distance = float(rbf.spacings(centres[:first]).median()) if len(centres) > 1 else 0.0
        return rbf.grown(centres, x, distance, most)

    def _allocate(self, x: Tensor, y: Tensor, *, fresh: bool) -> None:
        """A step of the resource-allocating network."""
        if fresh:
            self.centers_, self.center_targets_, self.n_iter_ = on_host(x[:0]), on_host(y[:0]), 0
            self.center_counts_ = np.zeros(0)
        known = x.new_tensor(self.centers_)
        centres = self._with_novel(known, x, y)
        rbf.require_room(len(centres), x.device)
        shares = torch.cat([y.new_tensor(self.center_counts_), y.new_ones(len(y))])
        x, y = torch.cat([known, x]), torch.cat([y.new_tensor(self.center_targets_), y])
        self._fit_outputs(self._place_units(centres, x), x, y, shares)

    def _outputs(self, template: Tensor) -> Callable[[Tensor], Tensor]:
        weights, bias = (
            torch.tensor(p, device=template.device) for p in (self.coef_.T, self.intercept_)
        )
        centres = template.new_tensor(self.centers_)
        size = abs(self.coef_).max() / (np.ptp(self.center_targets_, axis=0).max() or 1)
        units = rbf.gaussian_units(centres, self.widths_, self.precision, size)
        return lambda x: units.combine(units.points(x), weights) + bias

    def _check_fitted_shapes(self) -> None:
        count, outputs = len(self.centers_), len(self.intercept_)
        require_shapes(
            "the centres and weights",
            [self.centers_, self.widths_, self.coef_, self.center_targets_, self.center_counts_],
            [(count, self.n_features_in_), (count,), (outputs, count), (count, outputs), (count,)],
        )


class RBFClassifier(ClassifierMixin, _Network):
    """A network of Gaussian units for classes, on a GPU or a CPU. See docs/distances.md.

    Args:
        n_centers: The units that `fit` places by k-means, if there are so many distinct samples.
        width_scale: A unit's width is this times the RMS distance to its three nearest centres.
        alpha: The ridge on the output weights.
        max_iter: The most rounds of k-means.
        max_centers: The most that `partial_fit` grows to. "auto" is ten times `n_centers`.
        novel_error, novel_distance: In `partial_fit`, a sample becomes a centre if an output is
            out by more than the one, and every centre is further away than the other.
        verbose, dtype, precision, device: As for `KMeans`.
    """

    _fitted = (*_Network._fitted, "classes_")
    _usual_error = 0.25

    def _wanted(self, y: np.ndarray, x: Tensor) -> Tensor:
        """1 for a sample's class, and 0 for the others. Two classes share an output: −1 or 1."""
        require(24 * len(x) * (count := len(self.classes_)), x.device, "Use fewer classes")
        labels = torch.from_numpy(targets.positions(y, self.classes_)).to(x.device)
        return (one_hot(labels, count) if count > 2 else 2 * labels[:, None] - 1).double()

    def fit(self, X: Any, y: Any) -> Self:
        """Train on `X (samples, features)` and a class for each sample."""
        with self._fitting(X, fresh=True) as x:
            self.classes_ = targets.several_classes(y := targets.single_labels(y, len(x)))
            self._fit(x, self._wanted(y, x))
        return self

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """Learn more samples, with new centres for the novel. A first call needs all `classes`."""
        fresh = targets.first_call(self, classes)
        with self._fitting(X, fresh=fresh) as x:
            y = targets.single_labels(y, len(x))
            if fresh:
                self.classes_ = targets.several_classes(y, classes)
            targets.require_same_classes(y, classes, self.classes_)
            self._allocate(x, self._wanted(y, x), fresh=fresh)
        return self

    def decision_function(self, X: Any) -> Any:
        """An output for each class. Two classes have one, which is positive for the second."""
        return like(self._mapped(X, self._outputs).squeeze(1), X)

    def predict(self, X: Any) -> np.ndarray:
        """The class with the greatest output."""
        chosen = targets.chosen_classes(self._mapped(X, self._outputs))
        return self.classes_[chosen.numpy(force=True)]

    def _check_fitted_shapes(self) -> None:
        super()._check_fitted_shapes()
        count = len(self.classes_)
        require_shapes("intercept_", [self.intercept_], [(count if count > 2 else 1,)])


class RBFRegressor(RegressorMixin, _Network):
    """A network of Gaussian units for one or more numbers. The parameters are `RBFClassifier`'s."""

    _usual_error = 0.02

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _wanted(self, y: Any, x: Tensor) -> Tensor:
        values = targets.as_targets(y, len(x), numeric=True).reshape(len(x), -1)
        return torch.tensor(np.ascontiguousarray(values), device=x.device)

    def fit(self, X: Any, y: Any) -> Self:
        """Train on `X (samples, features)` and `y (samples,)` or `(samples, outputs)`."""
        with self._fitting(X, fresh=True) as x:
            self._fit(x, self._wanted(y, x))
        return self

    def partial_fit(self, X: Any, y: Any) -> Self:
        """Learn more samples, with new centres for the novel."""
        fresh = not hasattr(self, "coef_")
        with self._fitting(X, fresh=fresh) as x:
            wanted = self._wanted(y, x)
            if not fresh and wanted.shape[1] != len(self.coef_):
                raise ValueError(f"y has {wanted.shape[1]} columns, but had {len(self.coef_)}")
            self._allocate(x, wanted, fresh=fresh)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """A float64 for each sample, or a row of them after a fit to several."""
        return self._mapped(X, self._outputs, torch.float64).squeeze(1).numpy(force=True)
