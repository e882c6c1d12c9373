from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from warpfit.data.inputs import checks
from warpfit.data.operands.columns import Columns
from warpfit.data.operands.frame import Frame
from warpfit.estimators.base import legacy_generator
from warpfit.estimators.base.centres import VectorQuantiser, nearest_distances, nearest_labels
from warpfit.estimators.base.on_device import auto_or, on_host, require_shapes
from warpfit.ops.distances import nearest
from warpfit.ops.distances.points import Points
from warpfit.ops.shift import extremes
from warpfit.ops.sparse_rows import Rows, stacked
from warpfit.runtime.memory import require
from warpfit.runtime.precision import Precision
from warpfit.solvers.som import TOUCHING, Grid, batch_map, online

_SMALLEST_RADIUS = 0.01  # at which the neighbours' weights are already zero
# The online rule orders a map in so many samples a unit, while its rate falls to a tenth.
_SAMPLES_PER_UNIT = 30
_RATE_DECAY = 0.1


def _two_nearest(x: Points, units: Points, scale: float) -> Tensor:
    best = nearest(x, units)
    return torch.stack([best, nearest(x, units, excluded=best)], 1)


@dataclass(eq=False, repr=False)
class SOM(VectorQuantiser):
    """A self-organising (Kohonen) map, on a GPU or a CPU.

    A map is a grid of units, each with a weight vector in the space of the data. Training moves
    each sample's nearest unit, and that unit's neighbours on the grid, towards the sample. So
    similar samples end up close together on the grid. `fit` uses the batch rule, and `partial_fit`
    the online rule.

    Parameters
    ----------
    shape : pair of int, default=(10, 10)
        The grid's rows and columns.
    topology : {"rectangular", "hexagonal"}, default="rectangular"
        The layout of the grid. In a hexagonal one, odd rows are half a step to the right.
    init : "random" or array-like, default="random"
        The first weights. "random" draws them from the samples. An array has the shape of
        `weights_` or of `cluster_centers_`.
    max_iter : int, default=50
        The epochs of `fit`, which runs them all.
    sigma : float or "auto", default="auto"
        The first radius of the Gaussian neighbourhood, in steps of the grid. It falls geometrically
        to `final_sigma`, and cannot be below that. "auto" is half the longer side.
    final_sigma : float, default=0.2
        The last radius. A value near 1 gives a smoother map, with fewer topographic errors and a
        larger quantisation error.
    learning_rate : float, default=0.5
        The first learning rate of `partial_fit`, above 0 and at most 1. `fit` has no rate.
    random_state : int, numpy.random.Generator, numpy.random.RandomState or None, default=None
        Seeds the first weights. An int gives the same start on every device, and the same result on
        the same device.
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
    weights_ : ndarray of shape (rows, columns, n_features)
        The units' weights, as they lie on the grid.
    cluster_centers_ : ndarray of shape (n_units, n_features)
        The same weights, with a row for each unit. A unit's number is `row * columns + column`.
    labels_ : ndarray of shape (n_samples,)
        The best matching unit of each sample in the last call of `fit` or `partial_fit`.
    shape_ : ndarray of shape (2,)
        The rows and columns of the fitted grid.
    topology_ : str
        The topology of the fitted grid.
    n_iter_ : int
        The epochs that `fit` ran, or 0 if there was only `partial_fit`.
    n_samples_seen_ : int
        The samples given to `fit` and to each `partial_fit` since.
    n_features_in_ : int
        The number of features in the training data.
    feature_names_in_ : ndarray of shape (n_features,)
        The features' names. It exists only if the training data's columns were named by text.

    See Also
    --------
    KMeans : Centres with no grid.
    plot.u_matrix : A figure of each unit's mean distance to those that share a side with it.

    Notes
    -----
    The data is centred and scaled inside, so its origin and unit do not matter. The features'
    relative scales do: standardise those that are in different units.

    The training data is held in the device's memory, with two working copies. Sparse data stays
    sparse unless an eighth of it is filled, but the centres are dense. New data goes through in
    blocks. NaN and infinity are refused, and so is data whose spread is beyond about 10^±36 in
    float32 or 10^±144 in float64.

    In float32, centres that are closer to each other than about 0.1 % of their distance from the
    data's median cannot be told apart.

    References
    ----------
    T. Kohonen (1982). Self-organized formation of topologically correct feature maps. Biological
    Cybernetics 43, 59–69. https://doi.org/10.1007/BF00337288

    Examples
    --------
    A chain of four units spreads itself along a line, in order.

    >>> import numpy as np
    >>> import warpfit as wf
    >>> x = np.linspace(0, 8, 400)[:, None]
    >>> som = wf.SOM((1, 4), random_state=0).fit(x)
    >>> sorted(som.weights_.ravel().round().tolist())
    [1.0, 3.0, 5.0, 7.0]
    >>> round(som.quantization_error(x), 1), som.topographic_error(x)
    (0.5, 0.0)
    """

    _fitted_attributes = (
        *("n_features_in_", "cluster_centers_", "shape_", "topology_", "labels_"),
        *("n_iter_", "n_samples_seen_"),
    )

    shape: Any = (10, 10)
    _: KW_ONLY
    topology: str = "rectangular"
    init: Any = "random"
    max_iter: int = 50
    sigma: float | str = "auto"
    final_sigma: float = 0.2
    learning_rate: float = 0.5
    random_state: Any = None
    verbose: int = 0
    dtype: Any = None
    precision: Precision = "highest"
    device: str | torch.device = "auto"

    @property
    def _grid(self) -> Grid:
        check_is_fitted(self)
        return Grid(*self.shape_.tolist(), hexagonal=self.topology_ == "hexagonal")  # type: ignore[misc]

    @property
    def weights_(self) -> np.ndarray:
        """`cluster_centers_` on the grid: `(rows, columns, features)`."""
        return self.cluster_centers_.reshape(*self.shape_, -1)

    def _start(self, x: Rows) -> Rows:
        """The initial weights. It also sets `shape_` and `topology_`."""
        if np.ndim(self.shape) != 1 or len(self.shape) != 2:
            raise ValueError(f"shape must be (rows, columns), such as (10, 10), not {self.shape!r}")
        rows, columns = (checks.at_least(side, "each side of shape", 1) for side in self.shape)
        self.topology_ = checks.one_of(self.topology, "topology", ["rectangular", "hexagonal"])
        width = x.shape[1] if isinstance(x, Tensor) else len(Columns.of(x).used)
        needed = 80 * rows * columns * (width + 4) + 96 * max(rows, columns) ** 2
        require(needed, x.device, "Use a smaller shape")
        self.shape_, count = np.array([rows, columns]), rows * columns
        if isinstance(self.init, str):
            checks.one_of(self.init, "init", ["random"], "an array")
            chosen = legacy_generator(self.random_state).randint(len(x), size=count)
            return x[torch.from_numpy(chosen)]
        init = self.init if hasattr(self.init, "shape") else np.asarray(self.init)
        on_grid = tuple(init.shape[:-1]) == (rows, columns)
        return self._given_start(init.reshape(count, -1) if on_grid else init, count, x)

    def _radii(self, progress: np.ndarray) -> np.ndarray:
        """The neighbourhood's radius at each `progress`, from 0 to 1."""
        last = checks.positive(self.final_sigma, "final_sigma")
        first = auto_or(checks.positive, self.sigma, "sigma") or max(self.shape_.max() / 2, last)
        if first < last:
            raise ValueError(f"sigma={first} must be at least final_sigma={last}. Lower that too")
        return np.maximum(first * (last / first) ** progress, _SMALLEST_RADIUS)

    def _store_units(self, frame: Frame, units: Tensor, x: Rows) -> None:
        self.cluster_centers_ = frame.leave(units, x.dtype).numpy()
        self.labels_ = on_host(self._measure_training_data(x, nearest_labels))

    def fit(self, X: Any, y: Any = None) -> Self:
        """Train a new map by the batch rule.

        In each epoch, every unit moves to the mean of the samples, weighted by how near their best
        matching units are to it on the grid.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training data: NumPy, SciPy sparse, pandas, torch or CuPy.
        y : None, default=None
            Ignored. It is there for scikit-learn's pipelines.

        Returns
        -------
        self
            The fitted estimator.
        """
        with self._fitting(X, fresh=True) as x:
            self.n_iter_ = checks.at_least(self.max_iter, "max_iter", 1)
            start = self._start(x)
            frame = self._frame_for(x, len(start), start)
            units = frame.points(start, self.precision).values.to_dense()
            radii = self._radii(np.linspace(0, 1, self.n_iter_))
            batch_map(frame.points(x, self.precision), units, self._grid, radii, self._progress)
            self._store_units(frame, units, x)
            self.n_samples_seen_: int = len(x)
        return self

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Train further by the online rule, one sample at a time.

        The rows are taken in order, so shuffle them. Over the first 30 samples for each unit, the
        radius falls to `final_sigma` and the learning rate to a tenth. They then stay there, and
        after a `fit` they start there.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training data: NumPy, SciPy sparse, pandas, torch or CuPy.
        y : None, default=None
            Ignored. It is there for scikit-learn's pipelines.

        Returns
        -------
        self
            The fitted estimator.
        """
        fresh = not hasattr(self, "cluster_centers_")
        with self._fitting(X, fresh=fresh) as x:
            if (rate := checks.positive(self.learning_rate, "learning_rate")) > 1:
                raise ValueError(f"learning_rate must be at most 1, not {rate}")
            if fresh:
                self.n_iter_ = self.n_samples_seen_ = 0
            start = self._start(x) if fresh else x.new_tensor(self.cluster_centers_)
            seen = self.n_samples_seen_ + np.arange(len(x))
            progress = np.minimum(seen / (_SAMPLES_PER_UNIT * len(start)) + self.n_iter_, 1)
            extent = stacked([start, extremes(x)]) if isinstance(x, Tensor) else x
            frame = self._frame_for(extent, len(start), start)
            units, rates = frame.enter(start).to_dense(), rate * _RATE_DECAY**progress
            online(frame.enter(x), units, self._grid, rates, self._radii(progress))
            self._store_units(frame, units, x)
            self.n_samples_seen_ += len(x)
        return self

    def fit_predict(self, X: Any, y: Any = None) -> np.ndarray:
        """Train a new map, and find each training sample's best matching unit.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training data: NumPy, SciPy sparse, pandas, torch or CuPy.
        y : None, default=None
            Ignored. It is there for scikit-learn's pipelines.

        Returns
        -------
        ndarray of shape (n_samples,)
            `labels_`: each sample's unit, as `row * columns + column`.
        """
        return self.fit(X).labels_

    def quantization_error(self, x: Any) -> float:
        """Measure how closely the units follow the data.

        Parameters
        ----------
        x : array-like or sparse matrix of shape (n_samples, n_features)
            Samples with the features of the training data.

        Returns
        -------
        float
            The mean Euclidean distance from a sample to its best matching unit.
        """
        return float(self._map_blocks(x, self._prepare_measure(nearest_distances)).double().mean())

    def topographic_error(self, x: Any) -> float:
        """Measure how well the grid keeps neighbours together.

        Parameters
        ----------
        x : array-like or sparse matrix of shape (n_samples, n_features)
            Samples with the features of the training data.

        Returns
        -------
        float
            The share of samples whose two nearest units have neither a side nor a corner in common.
        """
        both = self._map_blocks(x, self._prepare_measure(_two_nearest)).numpy(force=True)
        best, second = self._grid.places()[both.T]
        return float(np.mean(np.linalg.norm(best - second, axis=1) > TOUCHING))

    def score(self, X: Any, y: Any = None) -> float:
        """Score the map on `X`. Higher is better.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Samples with the features of the training data.
        y : None, default=None
            Ignored. It is there for scikit-learn's pipelines.

        Returns
        -------
        float
            Minus the quantisation error.
        """
        return -self.quantization_error(X)

    def _check_fitted_shapes(self) -> None:
        shape = (self._grid.size, self.n_features_in_)
        require_shapes("cluster_centers_", [self.cluster_centers_], [shape])
