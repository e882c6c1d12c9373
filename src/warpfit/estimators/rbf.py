from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.base import ClassifierMixin, MultiOutputMixin, RegressorMixin
from torch import Tensor
from torch.nn.functional import one_hot

from warpfit.data.inputs import checks
from warpfit.data.inputs.arrays import like, to_tensor
from warpfit.data.operands.columns import Columns
from warpfit.estimators.base import legacy_generator, targets
from warpfit.estimators.base.on_device import DeviceEstimator, auto_or, on_host, require_shapes
from warpfit.ops.distances import nearest
from warpfit.ops.sparse_rows import Rows, stacked
from warpfit.runtime.memory import require
from warpfit.runtime.precision import Precision
from warpfit.solvers import rbf
from warpfit.solvers.kernel_space import KernelSpace

_GROWTH = 10  # max_centers="auto" over n_centers


@dataclass(eq=False, repr=False)
class BaseRBF(DeviceEstimator):
    """The parameters and the fit that `RBFClassifier` and `RBFRegressor` share."""

    _fitted_attributes: ClassVar[tuple[str, ...]] = (
        *("n_features_in_", "centers_", "widths_", "coef_", "intercept_", "n_iter_"),
        *("center_targets_", "center_counts_"),
    )
    _default_novel_error: ClassVar[float]  # novel_error="auto", as a share of the targets' range
    _keeps_sparse = True
    _working_copies = 2

    n_centers: int = 100
    _: KW_ONLY
    width_scale: float = 1.0
    alpha: float = 1e-3
    max_iter: int = 20
    max_centers: int | str = "auto"
    novel_error: float | str = "auto"
    novel_distance: float | str = "auto"
    random_state: Any = None
    verbose: int = 0
    dtype: Any = None
    precision: Precision = "highest"
    device: str | torch.device = "auto"

    @property
    def _fitted_dtype(self) -> torch.dtype:
        return checks.solver_dtype(self.centers_, None)

    @contextmanager
    def _fitting_in_used_columns(self, X: Any, *, fresh: bool) -> Iterator[Rows]:
        """Centres are dense. Meanwhile they and sparse data have only the features that occur."""
        with self._fitting(X, fresh=fresh) as x:
            if isinstance(x, Tensor):
                yield x
                return
            known = x[:0].to_dense() if fresh else to_tensor(self.centers_, x.dtype, x.device)
            columns = Columns.of(stacked([known, x]))
            most = len(known) + min(checks.at_least(self.n_centers, "n_centers", 1), len(x))
            remedy = "Centres are dense. Use fewer, or fewer features"
            require(most * x.shape[1] * x.itemsize, torch.device("cpu"), remedy)
            self.centers_: np.ndarray = on_host(columns.narrow(known))
            yield columns.narrow(x)
            self.centers_ = columns.widen(torch.from_numpy(self.centers_)).numpy()

    def _place_units(self, centres: Tensor, x: Rows) -> KernelSpace:
        # A lone unit covers the data.
        spacings = rbf.spacings(centres) if len(centres) > 1 else rbf.spread_around(centres, x)
        scale = checks.positive(self.width_scale, "width_scale")
        self.centers_, self.widths_ = on_host(centres), scale * on_host(spacings + (spacings == 0))
        return rbf.gaussian_units(centres, self.widths_, x, self.precision)

    def _fit_outputs(self, units: KernelSpace, x: Rows, y: Tensor, counts: Tensor) -> None:
        """Solve for the output weights.

        Each centre then stores the outputs at its place, so that in `partial_fit` it can stand
        for the samples that were nearest to it.
        """
        points, alpha = units.points(x), checks.positive(self.alpha, "alpha")
        weights, bias = rbf.ridge(units, points, y, alpha, counts)
        self.coef_, self.intercept_ = on_host(weights.T), on_host(bias)
        self.center_targets_ = on_host(units.combine(units.centres, weights) + bias)
        labels = on_host(nearest(points, units.centres))
        self.center_counts_: np.ndarray = np.bincount(labels, on_host(counts), len(weights))

    def _fit(self, x: Rows, y: Tensor) -> None:
        count = min(checks.at_least(self.n_centers, "n_centers", 1), len(x))
        max_iter = checks.at_least(self.max_iter, "max_iter", 1)
        checks.positive(self.alpha, "alpha"), checks.positive(self.width_scale, "width_scale")
        rbf.require_memory(count, x)
        rng = legacy_generator(self.random_state)
        centres, self.n_iter_ = rbf.find_centres(
            x, count, rng, max_iter, self.precision, self._progress
        )
        self._fit_outputs(self._place_units(centres, x), x, y, y.new_ones(len(y)))

    def _add_novel_centres(self, centres: Tensor, x: Rows, y: Tensor) -> Tensor:
        """`centres`, then the samples that become centres."""
        count = checks.at_least(self.n_centers, "n_centers", 1)
        max_centers = auto_or(checks.at_least, self.max_centers, "max_centers", 1)
        error = auto_or(checks.non_negative, self.novel_error, "novel_error")
        distance = auto_or(checks.non_negative, self.novel_distance, "novel_distance")
        if len(centres):
            low, high = torch.cat([y, y.new_tensor(self.center_targets_)]).aminmax(dim=0)
            limit = self._default_novel_error * (high - low) if error is None else error
            wrong = ((self._outputs(x)(x) - y).abs() > limit).any(1)
            x = x[wrong.nonzero()[:, 0]]
        max_centers = max_centers or _GROWTH * count
        if distance is None:  # the first few, two at least, set the distance for the rest
            first = max(count, 2)
            centres = rbf.add_distant_rows(centres, x, 0.0, min(first, max_centers))
            distance = float(rbf.spacings(centres[:first]).median()) if len(centres) > 1 else 0.0
        return rbf.add_distant_rows(centres, x, distance, max_centers)

    def _partial_fit(self, x: Rows, y: Tensor, *, fresh: bool) -> None:
        """A step of the resource-allocating network."""
        if fresh:
            self.centers_ = on_host(x[:0].to_dense())
            self.center_targets_ = on_host(y[:0])
            self.n_iter_ = 0
            self.center_counts_ = np.zeros(0)
        known = x.new_tensor(self.centers_)
        centres = self._add_novel_centres(known, x, y)
        rbf.require_memory(len(centres), x)
        counts = torch.cat([y.new_tensor(self.center_counts_), y.new_ones(len(y))])
        x, y = stacked([known, x]), torch.cat([y.new_tensor(self.center_targets_), y])
        self._fit_outputs(self._place_units(centres, x), x, y, counts)

    def _outputs(self, template: Rows) -> Callable[[Rows], Tensor]:
        weights, bias = (
            torch.tensor(p, device=template.device) for p in (self.coef_.T, self.intercept_)
        )
        centres = to_tensor(self.centers_, template.dtype, template.device)
        size = abs(self.coef_).max() / (np.ptp(self.center_targets_, axis=0).max() or 1)
        units = rbf.gaussian_units(centres, self.widths_, template, self.precision, size)
        return lambda x: units.combine(units.points(x), weights) + bias

    def _check_fitted_shapes(self) -> None:
        count, outputs = len(self.centers_), len(self.intercept_)
        require_shapes(
            "the centres and weights",
            [self.centers_, self.widths_, self.coef_, self.center_targets_, self.center_counts_],
            [(count, self.n_features_in_), (count,), (outputs, count), (count, outputs), (count,)],
        )


class RBFClassifier(ClassifierMixin, BaseRBF):
    """A radial basis function network for classification, on a GPU or a CPU.

    Each hidden unit gives `exp(-d² / (2σ²))`, where `d` is the distance to its centre. `fit` places
    the centres by k-means, and finds the output weights by ridge least squares. `partial_fit` adds
    centres where they are needed.

    Each class has an output, whose target is 1 for that class and 0 for the others. Two classes
    share one output, with targets of -1 and 1.

    Parameters
    ----------
    n_centers : int, default=100
        The number of units that `fit` places. There are fewer if the data has fewer distinct
        samples.
    width_scale : float, default=1.0
        A unit's σ is this times the root mean square distance from its centre to the three nearest
        centres. Try 2 or 3 for smooth targets.
    alpha : float, default=1e-3
        The ridge penalty on the output weights, as in scikit-learn's `Ridge`. It must be above 0.
        The bias is not penalised.
    max_iter : int, default=20
        The most iterations of k-means. More seldom raise the accuracy.
    max_centers : int or "auto", default="auto"
        The most units that `partial_fit` grows to. "auto" is ten times `n_centers`.
    novel_error : float or "auto", default="auto"
        In `partial_fit`, a sample can become a centre only if an output is wrong by more than this,
        in the outputs' units. "auto" is 25 % of the targets' range.
    novel_distance : float or "auto", default="auto"
        In `partial_fit`, a sample can become a centre only if every centre is further away than
        this, in the data's units. "auto" is 0 until there are `n_centers` centres, and then the
        median of their σ at `width_scale=1`.
    random_state : int, numpy.random.Generator, numpy.random.RandomState or None, default=None
        Seeds k-means. An int gives the same start on every device, and the same result on the same
        device.
    verbose : int, default=0
        1 shows a progress bar, 0 shows one only for a long fit at a terminal, and -1 never does.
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
    centers_ : ndarray of shape (n_units, n_features)
        The units' centres.
    widths_ : ndarray of shape (n_units,)
        The units' σ.
    coef_ : ndarray of shape (n_outputs, n_units)
        The output weights.
    intercept_ : ndarray of shape (n_outputs,)
        The outputs' biases.
    center_targets_ : ndarray of shape (n_units, n_outputs)
        The network's outputs at each centre. In `partial_fit` they stand for earlier samples.
    center_counts_ : ndarray of shape (n_units,)
        The number of earlier samples that each centre stands for.
    n_iter_ : int
        The iterations of k-means, or 0 if there was only `partial_fit`.
    n_features_in_ : int
        The number of features in the training data.
    feature_names_in_ : ndarray of shape (n_features,)
        The features' names. It exists only if the training data's columns were named by text.

    See Also
    --------
    RBFRegressor : The same network for numbers.
    SVC : Gaussian kernels at the support vectors.

    Notes
    -----
    The data is centred and scaled inside, so its origin and unit do not matter. The features'
    relative scales do: standardise those that are in different units. Float32 data is computed in
    float64 where rounding would show, unless `precision` is lowered.

    The training data is held in the device's memory, with two working copies. Sparse data stays
    sparse unless an eighth of it is filled, but the centres are dense. New data goes through in
    blocks. NaN and infinity are refused, and so is data whose spread is beyond about 10^±36 in
    float32 or 10^±144 in float64. A fit also needs 32 bytes times the square of the number of
    centres.

    References
    ----------
    J. Moody and C. J. Darken (1989). Fast learning in networks of locally-tuned processing units.
    Neural Computation 1(2), 281–294. https://doi.org/10.1162/neco.1989.1.2.281

    J. Platt (1991). A resource-allocating network for function interpolation. Neural Computation
    3(2). https://doi.org/10.1162/neco.1991.3.2.213

    Examples
    --------
    No straight line separates two rings.

    >>> import warpfit as wf
    >>> from sklearn.datasets import make_circles
    >>> x, y = make_circles(200, noise=0.05, factor=0.4, random_state=0)
    >>> model = wf.RBFClassifier(20, random_state=0).fit(x[:100], y[:100])
    >>> model.score(x[100:], y[100:])
    1.0
    """

    _fitted_attributes = (*BaseRBF._fitted_attributes, "classes_")
    _default_novel_error = 0.25

    def _targets(self, y: Any, x: Rows, classes: Any = None, *, fresh: bool) -> Tensor:
        """1 for a sample's class, and 0 for the others. Two classes share an output: −1 or 1."""
        y = targets.as_class_labels(y, len(x))
        if fresh:
            self.classes_ = targets.two_or_more_classes(y, classes)
        targets.require_same_classes(y, classes, self.classes_)
        require(24 * len(x) * (count := len(self.classes_)), x.device, "Use fewer classes")
        labels = torch.from_numpy(targets.encode_labels(y, self.classes_)).to(x.device)
        return (one_hot(labels, count) if count > 2 else 2 * labels[:, None] - 1).double()

    def fit(self, X: Any, y: Any) -> Self:
        """Place the centres by k-means, and fit the output weights.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training data: NumPy, SciPy sparse, pandas, torch or CuPy.
        y : array-like of shape (n_samples,)
            The class of each sample, as a number or a text.

        Returns
        -------
        self
            The fitted estimator.
        """
        with self._fitting_in_used_columns(X, fresh=True) as x:
            self._fit(x, self._targets(y, x, fresh=True))
        return self

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """Learn from more samples, as a resource-allocating network.

        A sample becomes a new centre if an output is wrong by more than `novel_error` and every
        centre is further than `novel_distance`. The widths are then set afresh. The weights are
        fitted to the new samples and to `center_targets_`, so what was learnt before is kept and
        noise averages out.

        It works with or without a `fit` before it. A call costs the cube of the number of centres,
        so prefer batches to single samples.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training data: NumPy, SciPy sparse, pandas, torch or CuPy.
        y : array-like of shape (n_samples,)
            The class of each sample, as a number or a text.
        classes : array-like of shape (n_classes,), default=None
            Every class that any call will see. The first call needs it, unless `fit` came before.

        Returns
        -------
        self
            The fitted estimator.
        """
        fresh = targets.is_first_partial_fit(self, classes)
        with self._fitting_in_used_columns(X, fresh=fresh) as x:
            self._partial_fit(x, self._targets(y, x, classes, fresh=fresh), fresh=fresh)
        return self

    def decision_function(self, X: Any) -> Any:
        """Compute the network's outputs.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Samples with the features of the training data.

        Returns
        -------
        array of shape (n_samples, n_classes) or (n_samples,)
            An output for each class. Two classes have one, which is positive for the second. A
            torch or CuPy array for such input, and otherwise NumPy.
        """
        return like(self._map_blocks(X, self._outputs).squeeze(1), X)

    def predict(self, X: Any) -> np.ndarray:
        """Predict the class with the greatest output.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Samples with the features of the training data.

        Returns
        -------
        ndarray of shape (n_samples,)
            One of `classes_` for each sample.
        """
        chosen = targets.predicted_classes(self._map_blocks(X, self._outputs))
        return self.classes_[chosen.numpy(force=True)]

    def _check_fitted_shapes(self) -> None:
        super()._check_fitted_shapes()
        count = len(self.classes_)
        require_shapes("intercept_", [self.intercept_], [(count if count > 2 else 1,)])


class RBFRegressor(MultiOutputMixin, RegressorMixin, BaseRBF):
    """A radial basis function network for regression, on a GPU or a CPU.

    Each hidden unit gives `exp(-d² / (2σ²))`, where `d` is the distance to its centre. `fit` places
    the centres by k-means, and finds the output weights by ridge least squares. `partial_fit` adds
    centres where they are needed. There may be one target or several.

    Parameters
    ----------
    n_centers : int, default=100
        The number of units that `fit` places. There are fewer if the data has fewer distinct
        samples.
    width_scale : float, default=1.0
        A unit's σ is this times the root mean square distance from its centre to the three nearest
        centres. Try 2 or 3 for smooth targets.
    alpha : float, default=1e-3
        The ridge penalty on the output weights, as in scikit-learn's `Ridge`. It must be above 0.
        The bias is not penalised.
    max_iter : int, default=20
        The most iterations of k-means. More seldom raise the accuracy.
    max_centers : int or "auto", default="auto"
        The most units that `partial_fit` grows to. "auto" is ten times `n_centers`.
    novel_error : float or "auto", default="auto"
        In `partial_fit`, a sample can become a centre only if an output is wrong by more than this,
        in the outputs' units. "auto" is 2 % of the targets' range.
    novel_distance : float or "auto", default="auto"
        In `partial_fit`, a sample can become a centre only if every centre is further away than
        this, in the data's units. "auto" is 0 until there are `n_centers` centres, and then the
        median of their σ at `width_scale=1`.
    random_state : int, numpy.random.Generator, numpy.random.RandomState or None, default=None
        Seeds k-means. An int gives the same start on every device, and the same result on the same
        device.
    verbose : int, default=0
        1 shows a progress bar, 0 shows one only for a long fit at a terminal, and -1 never does.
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
    centers_ : ndarray of shape (n_units, n_features)
        The units' centres.
    widths_ : ndarray of shape (n_units,)
        The units' σ.
    coef_ : ndarray of shape (n_outputs, n_units)
        The output weights.
    intercept_ : ndarray of shape (n_outputs,)
        The outputs' biases.
    center_targets_ : ndarray of shape (n_units, n_outputs)
        The network's outputs at each centre. In `partial_fit` they stand for earlier samples.
    center_counts_ : ndarray of shape (n_units,)
        The number of earlier samples that each centre stands for.
    n_iter_ : int
        The iterations of k-means, or 0 if there was only `partial_fit`.
    n_features_in_ : int
        The number of features in the training data.
    feature_names_in_ : ndarray of shape (n_features,)
        The features' names. It exists only if the training data's columns were named by text.

    See Also
    --------
    RBFClassifier : The same network for classes.
    MLPRegressor : A network that also learns its hidden layers from the targets.

    Notes
    -----
    The data is centred and scaled inside, so its origin and unit do not matter. The features'
    relative scales do: standardise those that are in different units. Float32 data is computed in
    float64 where rounding would show, unless `precision` is lowered.

    The training data is held in the device's memory, with two working copies. Sparse data stays
    sparse unless an eighth of it is filled, but the centres are dense. New data goes through in
    blocks. NaN and infinity are refused, and so is data whose spread is beyond about 10^±36 in
    float32 or 10^±144 in float64. A fit also needs 32 bytes times the square of the number of
    centres.

    References
    ----------
    J. Moody and C. J. Darken (1989). Fast learning in networks of locally-tuned processing units.
    Neural Computation 1(2), 281–294. https://doi.org/10.1162/neco.1989.1.2.281

    J. Platt (1991). A resource-allocating network for function interpolation. Neural Computation
    3(2). https://doi.org/10.1162/neco.1991.3.2.213

    Examples
    --------
    >>> import numpy as np
    >>> import warpfit as wf
    >>> x = np.linspace(0, 2 * np.pi, 200)[:, None]
    >>> model = wf.RBFRegressor(20, width_scale=2, random_state=0).fit(x, np.sin(x[:, 0]))
    >>> model.predict([[np.pi / 6], [np.pi / 2]]).round(2).tolist()
    [0.5, 1.0]
    """

    _default_novel_error = 0.02

    def _targets(self, y: Any, x: Rows) -> Tensor:
        values = targets.as_targets(y, len(x), numeric=True).reshape(len(x), -1)
        return torch.tensor(np.ascontiguousarray(values), device=x.device)

    def fit(self, X: Any, y: Any) -> Self:
        """Place the centres by k-means, and fit the output weights.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training data: NumPy, SciPy sparse, pandas, torch or CuPy.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            The values to predict.

        Returns
        -------
        self
            The fitted estimator.
        """
        with self._fitting_in_used_columns(X, fresh=True) as x:
            self._fit(x, self._targets(y, x))
        return self

    def partial_fit(self, X: Any, y: Any) -> Self:
        """Learn from more samples, as a resource-allocating network.

        A sample becomes a new centre if an output is wrong by more than `novel_error` and every
        centre is further than `novel_distance`. The widths are then set afresh. The weights are
        fitted to the new samples and to `center_targets_`, so what was learnt before is kept and
        noise averages out.

        It works with or without a `fit` before it. A call costs the cube of the number of centres,
        so prefer batches to single samples.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training data: NumPy, SciPy sparse, pandas, torch or CuPy.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            The values to predict.

        Returns
        -------
        self
            The fitted estimator.
        """
        fresh = not hasattr(self, "coef_")
        with self._fitting_in_used_columns(X, fresh=fresh) as x:
            values = self._targets(y, x)
            if not fresh and values.shape[1] != len(self.coef_):
                raise ValueError(f"y has {values.shape[1]} columns, but had {len(self.coef_)}")
            self._partial_fit(x, values, fresh=fresh)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Predict the targets of each sample.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Samples with the features of the training data.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_outputs)
            The predictions, in float64. They have one axis if there is one output.
        """
        return self._map_blocks(X, self._outputs, torch.float64).squeeze(1).numpy(force=True)
