from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import scipy.sparse
import torch
from sklearn.base import ClusterMixin
from torch import Tensor

from warpfit.data.inputs import checks
from warpfit.data.operands.frame import Frame
from warpfit.estimators.base import as_samples, legacy_generator
from warpfit.estimators.base.centres import VectorQuantiser, nearest_distances, nearest_labels
from warpfit.estimators.base.on_device import auto_or, on_host
from warpfit.estimators.base.targets import as_sample_weight
from warpfit.ops.clusters import ClusterSums, squared_errors
from warpfit.ops.distances import prepare_for
from warpfit.ops.distances.points import Points
from warpfit.ops.sparse_rows import Rows
from warpfit.runtime.precision import Precision
from warpfit.runtime.warning import warn
from warpfit.solvers.driver import warn_of_doubtful_fit
from warpfit.solvers.kmeans import start
from warpfit.solvers.kmeans.lloyd import lloyd, tolerance_for

_RANDOM_RUNS = 10
# Each with its number of runs for n_init="auto".
_STARTS = {"k-means++": (start.plus_plus, 1), "random": (start.at_random, _RANDOM_RUNS)}
_ROUNDINGS = 10  # a squared distance's error, in units of eps times the squared norm


def _labels_and_errors(x: Points, centres: Points, scale: float) -> Tensor:
    labels = nearest_labels(x, centres, scale)
    errors = squared_errors(x.values, centres.values, labels).double().sqrt_().div_(scale)
    return torch.stack([labels.double(), errors], 1)


def _inertia(errors: Tensor, weights: np.ndarray | None) -> float:
    squares = errors.double().square()
    return float(squares.sum() if weights is None else squares @ squares.new_tensor(weights))


def _shares(weights: np.ndarray | None, like: Tensor) -> Tensor | None:
    return None if weights is None else like.new_tensor(weights / weights.max())


def _is_below_rounding(
    centres: np.ndarray, origin: np.ndarray, sizes: np.ndarray, inertias: np.ndarray
) -> bool:
    """Whether rounding may have hidden a better clustering.

    A cluster must be as tight as the rounding error of its squared distances. Then either another
    centre is as near, or one could be spared for less than what such clusters hold.
    """
    offsets = centres.astype(float) - origin
    noise = _ROUNDINGS * np.finfo(centres.dtype).eps * np.square(offsets).sum(1)
    if not (tight := (inertias > 0) & (inertias < sizes * noise)).any():
        return False
    from sklearn.neighbors import NearestNeighbors

    gaps = NearestNeighbors(n_neighbors=1).fit(offsets).kneighbors()[0][:, 0] ** 2
    return bool((gaps < noise)[tight].any() or (sizes * gaps).min() < inertias[tight].sum())


@dataclass(eq=False, repr=False)
class KMeans(ClusterMixin, VectorQuantiser):
    """k-means clustering, on a GPU or a CPU.

    It looks for the centres that minimise the sum of squared distances from each sample to its
    nearest centre, by Lloyd's algorithm. The parameters and attributes are those of scikit-learn's
    `KMeans`. The same seed gives the same start as there, and so the same clusters, unless rounding
    breaks a tie the other way.

    Parameters
    ----------
    n_clusters : int, default=8
        The number of clusters. It cannot exceed the number of samples.
    init : {"k-means++", "random"}, array-like or callable, default="k-means++"
        The first centres. "k-means++" draws samples that lie far apart, and "random" draws any
        samples. An array of shape (n_clusters, n_features) gives the centres themselves. A function
        gives them when it is called as `init(X, n_clusters, random_state=generator)`.
    n_init : int or "auto", default="auto"
        The number of starts, of which the one with the lowest inertia is kept. "auto" is 10 for
        "random" or a function, and 1 for "k-means++". Given centres make one start.
    max_iter : int, default=300
        The most iterations from each start.
    tol : float, default=1e-4
        A start ends when the sum of the centres' squared moves in one iteration is at most `tol`
        times the features' mean variance.
    random_state : int, numpy.random.Generator, numpy.random.RandomState or None, default=None
        Seeds the starts. An int gives the same starts on every device, and the same result on the
        same device.
    verbose : int, default=0
        1 shows a progress bar, 0 shows one only for a long fit at a terminal, and -1 never does.
    copy_x : bool, default=True
        Ignored: the input is never changed.
    algorithm : str, default="lloyd"
        Ignored: scikit-learn's other algorithm finds the same clusters.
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
    cluster_centers_ : ndarray of shape (n_clusters, n_features)
        The centres.
    labels_ : ndarray of shape (n_samples,)
        The cluster of each sample in the last call of `fit` or `partial_fit`.
    inertia_ : float
        The sum of those samples' squared distances to their centres, weighted by `sample_weight`.
    n_iter_ : int
        The iterations that the best start took.
    n_features_in_ : int
        The number of features in the training data.
    feature_names_in_ : ndarray of shape (n_features,)
        The features' names. It exists only if the training data's columns were named by text.

    Warns
    -----
    ConvergenceWarning
        If a cluster ends empty. An empty cluster takes the sample that is furthest from its centre,
        so this usually means that there are too few distinct samples.
    UserWarning
        If clusters are so tight that float32's rounding may have hidden a better result.

    See Also
    --------
    SOM : Centres that are ordered on a grid.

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
    S. P. Lloyd (1982). Least squares quantization in PCM. IEEE Transactions on Information Theory
    28(2), 129–137. https://doi.org/10.1109/TIT.1982.1056489

    D. Arthur and S. Vassilvitskii (2007). k-means++: the advantages of careful seeding. Proceedings
    of the 18th ACM-SIAM Symposium on Discrete Algorithms.

    Examples
    --------
    >>> import warpfit as wf
    >>> x = [[0.0, 0.0], [0.0, 1.0], [9.0, 4.0], [9.0, 6.0]]
    >>> model = wf.KMeans(2, random_state=0).fit(x)
    >>> sorted(model.cluster_centers_.round(2).tolist())
    [[0.0, 0.5], [9.0, 5.0]]
    >>> round(model.inertia_, 2)
    2.5
    """

    _fitted_attributes = (
        *("n_features_in_", "cluster_centers_", "labels_", "inertia_", "n_iter_"),
        "_cluster_weights",
    )
    _cluster_weights = np.zeros(0)  # of all the samples so far. The first release kept none

    n_clusters: int = 8
    _: KW_ONLY
    init: Any = "k-means++"
    n_init: int | str = "auto"
    max_iter: int = 300
    tol: float = 1e-4
    random_state: Any = None
    verbose: int = 0
    copy_x: bool = True
    algorithm: str = "lloyd"
    dtype: Any = None
    precision: Precision = "highest"
    device: str | torch.device = "auto"

    def _start_from_init(self, X: Any, x: Rows, frame: Frame, rng: np.random.RandomState) -> Tensor:
        """The centres that `init` is, or gives."""
        given, count = self.init, int(self.n_clusters)
        if callable(given):
            samples = X.tocsr() if scipy.sparse.issparse(X) else as_samples(X)
            given = given(samples, count, random_state=rng)
        return frame.points(self._given_start(given, count, x), self.precision).values

    def _find_centres(
        self, X: Any, x: Rows, weights: np.ndarray | None
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the frame's origin, and for sparse data `_labels_and_errors`."""
        count = checks.at_least(self.n_clusters, "n_clusters", 1)
        runs = auto_or(lambda count, _: checks.starts(count), self.n_init, "n_init")
        max_iter = checks.at_least(self.max_iter, "max_iter", 1)
        tol, rng = checks.non_negative(self.tol, "tol"), legacy_generator(self.random_state)
        if len(x) < count:
            raise ValueError(f"n_clusters={count} is more than n_samples={len(x)}. Use fewer")
        frame = self._frame_for(x, count)
        points = frame.points(x, self.precision)
        shares = _shares(weights, points.norms)
        if isinstance(self.init, str):
            choice = checks.one_of(self.init, "init", [*_STARTS], "an array or a function")
            draw, default_runs = _STARTS[choice]
            begin, runs = partial(draw, points, shares, count, rng), runs or default_runs
        else:
            begin = partial(self._start_from_init, X, x, frame, rng)
            runs = (runs or _RANDOM_RUNS) if callable(self.init) else 1
        centres, self.n_iter_ = lloyd(
            *(points, shares, count, begin),
            runs=runs,
            max_iter=max_iter,
            tolerance=tolerance_for(points, x.shape[1], tol),
            progress=self._progress,
        )
        self.cluster_centers_ = frame.leave(centres, x.dtype).numpy()
        if not points.is_sparse:
            return frame.origin, None
        # New sparse data would be in float64 too, and in the same columns.
        stored = frame.rounded(centres, x.dtype)
        return frame.origin, _labels_and_errors(points, prepare_for(points, stored), frame.scale)

    def _means(self, x: Rows, labels: Tensor, weights: np.ndarray | None) -> np.ndarray:
        """Of each cluster's members in `x`, in float64. That of no members is finite."""
        frame = self._frame_for(x, count := len(self.cluster_centers_))
        members = ClusterSums(frame.points(x, "fast"), _shares(weights, frame.origin), count)
        members.assign(labels)
        sums = members.sums()
        return frame.leave((sums[:, :-1] / sums[:, -1:]).nan_to_num_(0), torch.float64).numpy()

    def _label(self, measured: Tensor, weights: np.ndarray | None) -> tuple[Tensor, Tensor]:
        """Set `labels_` and `inertia_`. Returns the labels, and the distances to the centres."""
        labels, errors = measured.T
        self.labels_, self.inertia_ = on_host(labels := labels.int()), _inertia(errors, weights)
        return labels, errors

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Find the clusters.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training data: NumPy, SciPy sparse, pandas, torch or CuPy.
        y : None, default=None
            Ignored. It is there for scikit-learn's pipelines.
        sample_weight : array-like of shape (n_samples,), default=None
            How much each sample counts. None gives each a weight of 1.

        Returns
        -------
        self
            The fitted estimator.
        """
        with self._fitting(X, fresh=True) as x:
            weights = as_sample_weight(sample_weight, len(x))
            origin, measured = self._find_centres(X, x, weights)
            if measured is None:
                measured = self._measure_training_data(x, _labels_and_errors)
            (labels, errors), count = self._label(measured, weights), len(self.cluster_centers_)
            sizes = labels.bincount(minlength=count).numpy(force=True)
            totals = sizes if weights is None else np.bincount(self.labels_, weights, count)
            self._cluster_weights, occupied = totals.astype(float), np.count_nonzero(sizes)
            too_tight = False
            if origin.dtype == torch.float32 and occupied > 1:
                inertias = errors.new_zeros(count).index_add_(0, labels, errors.square())
                arrays = self.cluster_centers_, on_host(origin), sizes, on_host(inertias)
                too_tight = _is_below_rounding(*arrays)
        if occupied < self.n_clusters:
            message = f"only {occupied} of the {self.n_clusters} clusters have samples"
            warn_of_doubtful_fit(f"{message}. X may have too few distinct rows")
        elif too_tight:
            message = "some clusters are too tight, beside the spread of X, for float32"
            warn(f"{message}. Use dtype='float64'")
        return self

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Learn from one more batch of samples.

        The first call is a `fit`. In later ones each sample joins its nearest cluster for good, and
        each centre moves to the mean of all that have joined it, as in scikit-learn's
        `MiniBatchKMeans`. No new cluster is found, so the first batch should be a fair sample.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The batch: NumPy, SciPy sparse, pandas, torch or CuPy.
        y : None, default=None
            Ignored. It is there for scikit-learn's pipelines.
        sample_weight : array-like of shape (n_samples,), default=None
            How much each sample counts. None gives each a weight of 1.

        Returns
        -------
        self
            The fitted estimator.
        """
        if not hasattr(self, "cluster_centers_"):
            return self.fit(X, sample_weight=sample_weight)
        with self._fitting(X, fresh=False) as x:
            weights, count = as_sample_weight(sample_weight, len(x)), len(self.cluster_centers_)
            if self.n_clusters != count:
                raise ValueError("n_clusters cannot change once the model is fitted. Fit afresh")
            labels = self._measure_training_data(x, nearest_labels)
            added = np.bincount(on_host(labels), weights, count).astype(float)
            earlier: np.ndarray = self._cluster_weights
            earlier = earlier if len(earlier) else np.bincount(self.labels_, minlength=count)
            self._cluster_weights = totals = earlier + added
            centres = self._means(x, labels, weights)
            centres -= self.cluster_centers_
            centres *= np.divide(added, totals, out=added, where=added > 0)[:, None]
            centres += self.cluster_centers_
            self.cluster_centers_ = centres.astype(self.cluster_centers_.dtype, copy=False)
            self._label(self._measure_training_data(x, _labels_and_errors), weights)
        return self

    def _check_fitted_shapes(self) -> None:
        super()._check_fitted_shapes()
        if self._cluster_weights.shape not in [(0,), (len(self.cluster_centers_),)]:
            raise ValueError("the clusters' weights do not match the centres")

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Score the clusters on `X`. Higher is better.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Samples with the features of the training data.
        y : None, default=None
            Ignored. It is there for scikit-learn's pipelines.
        sample_weight : array-like of shape (n_samples,), default=None
            How much each sample counts. None gives each a weight of 1.

        Returns
        -------
        float
            Minus the inertia of `X`: its sum of squared distances to the nearest centres.
        """
        errors = self._map_blocks(X, self._prepare_measure(nearest_distances))
        return -_inertia(errors, as_sample_weight(sample_weight, len(errors)))
