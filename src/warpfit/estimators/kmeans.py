import warnings
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import ClusterMixin
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

from warpfit.data.inputs import checks
from warpfit.data.operands.frame import Frame
from warpfit.estimators.base import legacy_generator
from warpfit.estimators.base.centres import Centres, errors_of, labels_of
from warpfit.estimators.base.dense import auto_or, on_host
from warpfit.estimators.base.targets import weights_of
from warpfit.ops.clusters import squared_errors
from warpfit.ops.distances.points import Points
from warpfit.runtime.precision import Precision
from warpfit.solvers.kmeans import start
from warpfit.solvers.kmeans.lloyd import lloyd, tolerance_for

# Each with its number of runs for n_init="auto".
_STARTS = {"k-means++": (start.plus_plus, 1), "random": (start.at_random, 10)}
_ROUNDINGS = 10


def _labels_and_errors(x: Points, centres: Points, scale: float) -> Tensor:
    labels = labels_of(x, centres, scale)
    errors = squared_errors(x.values, centres.values, labels).double().sqrt_().div_(scale)
    return torch.stack([labels.double(), errors], 1)


def _inertia(errors: Tensor, weights: np.ndarray | None) -> float:
    squares = errors.double().square()
    return float(squares.sum() if weights is None else squares @ squares.new_tensor(weights))


def _is_blurred(centres: Tensor, origin: Tensor, labels: Tensor, errors: Tensor) -> bool:
    """Whether rounding may have hidden a better clustering.

    A cluster must be as tight as the rounding error of its squared distances. Then either another
    centre is as near, or one could be spared for less than what such clusters hold.
    """
    sizes = labels.bincount(minlength=len(centres))
    inertias = errors.new_zeros(len(centres)).index_add_(0, labels, errors.square())
    noise = (
        _ROUNDINGS * torch.finfo(centres.dtype).eps * (centres - origin).double().square().sum(1)
    )
    if not (tight := (inertias > 0) & (inertias < sizes * noise)).any():
        return False
    from sklearn.neighbors import NearestNeighbors

    search = NearestNeighbors(n_neighbors=1).fit(on_host(centres.double() - origin))
    gaps = noise.new_tensor(search.kneighbors()[0][:, 0]).square()
    return bool((gaps < noise)[tight].any() or (sizes * gaps).min() < inertias[tight].sum())


class KMeans(ClusterMixin, Centres):
    """k-means on a GPU or a CPU, with scikit-learn's parameters and attributes.

    See docs/distances.md.

    Args:
        init: "k-means++", "random", or the centres to start from.
        n_init: Starts, of which the best is kept. "auto" is 10 for "random" and otherwise 1.
        tol: It stops once the centres' squared shift is this much of the features' mean variance.
        copy_x, algorithm: As they would not change the result, they are ignored.
        dtype: "float32" or "float64". None keeps float64, takes it for integers beyond 4,096, and
            makes all else float32.
        verbose, precision, device: As for `NMF`.
    """

    _fitted = ("n_features_in_", "cluster_centers_", "labels_", "inertia_", "n_iter_")
    n_clusters: int
    n_init: int | str
    max_iter: int
    tol: float

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = "k-means++",
        n_init: int | str = "auto",
        max_iter: int = 300,
        tol: float = 1e-4,
        random_state: Any = None,
        verbose: int = 0,
        copy_x: bool = True,
        algorithm: str = "lloyd",
        dtype: Any = None,
        precision: Precision = "highest",
        device: str | torch.device = "auto",
    ) -> None:
        self._keep_parameters(locals())

    def _find_centres(self, x: Tensor, weights: np.ndarray | None) -> Frame:
        count = checks.at_least(self.n_clusters, "n_clusters", 1)
        runs = auto_or(lambda count, _: checks.starts(count), self.n_init, "n_init")
        max_iter = checks.at_least(self.max_iter, "max_iter", 1)
        tol, rng = checks.non_negative(self.tol, "tol"), legacy_generator(self.random_state)
        if len(x) < count:
            raise ValueError(f"n_clusters={count} is more than n_samples={len(x)}. Use fewer")
        frame = Frame.around(x)
        points = frame.points(x, self.precision)
        shares = None if weights is None else x.new_tensor(weights / weights.max())
        if isinstance(self.init, str) or callable(self.init):
            draw, usual = _STARTS[checks.one_of(self.init, "init", [*_STARTS], "an array")]
            begin, runs = partial(draw, points, shares, count, rng), runs or usual
        else:
            given = frame.points(self._given_start(self.init, count, x), self.precision)
            begin, runs = partial(Tensor.clone, given.values), 1
        centres, self.n_iter_ = lloyd(
            *(points, shares, count, begin),
            runs=runs,
            max_iter=max_iter,
            tolerance=tolerance_for(points, x.shape[1], tol),
            progress=self._progress,
        )
        self.cluster_centers_ = on_host(frame.leave(centres))
        return frame

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Cluster `X (samples, features)`. `y` is ignored."""
        with self._fitting(X, fresh=True) as x:
            weights = weights_of(sample_weight, len(x))
            origin = self._find_centres(x, weights).origin
            labels, errors = self._measured(x, _labels_and_errors).T
            self.labels_, self.inertia_ = on_host(labels.int()), _inertia(errors, weights)
            found = int(labels.int().bincount().count_nonzero())
            is_blurred = (
                x.dtype == torch.float32
                and found > 1
                and _is_blurred(x.new_tensor(self.cluster_centers_), origin, labels.long(), errors)
            )
        if found < self.n_clusters:
            message = f"only {found} of the {self.n_clusters} clusters have samples"
            warnings.warn(f"{message}. X may have too few distinct rows", ConvergenceWarning, 2)
        elif is_blurred:
            message = "some clusters are too tight, beside the spread of X, for float32"
            warnings.warn(f"{message}. Use dtype='float64'", stacklevel=2)
        return self

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Minus the inertia of `X`: its sum of squared distances to the nearest centres."""
        errors = self._mapped(X, self._measuring(errors_of))
        return -_inertia(errors, weights_of(sample_weight, len(errors)))
