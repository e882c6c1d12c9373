from typing import Any, Self

import numpy as np
import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from warpfit.data.inputs import checks
from warpfit.data.operands.frame import Frame
from warpfit.estimators.base import legacy_generator
from warpfit.estimators.base.centres import Centres, errors_of, labels_of
from warpfit.estimators.base.dense import auto_or, on_host, require_shapes
from warpfit.ops.distances import nearest
from warpfit.ops.distances.points import Points
from warpfit.runtime.memory import require
from warpfit.runtime.precision import Precision
from warpfit.solvers.som import TOUCHING, Grid, batch_map, online

_SMALLEST_RADIUS = 0.01  # at which neighbours feel nothing
# The online rule orders a map in so many samples a unit, while its rate falls to a tenth.
_SAMPLES_A_UNIT = 30
_RATE_FALL = 0.1


def _two_nearest(x: Points, units: Points, scale: float) -> Tensor:
    best = nearest(x, units)
    return torch.stack([best, nearest(x, units, excluded=best)], 1)


class SOM(Centres):
    """A self-organising map, on a GPU or a CPU. See docs/distances.md.

    Args:
        shape: The grid's rows and columns.
        topology: "rectangular" or "hexagonal".
        init: "random" for samples, or the weights to start from.
        max_iter: The epochs of `fit`.
        sigma: The first radius of the Gaussian neighbourhood. "auto" is half the longer side.
        final_sigma: The last. Larger gives a smoother map, and smaller one closer to the data.
        learning_rate: The first rate of `partial_fit`.
        verbose, dtype, precision, device: As for `KMeans`.
    """

    _fitted = (
        *("n_features_in_", "cluster_centers_", "shape_", "topology_", "labels_"),
        *("n_iter_", "n_samples_seen_"),
    )
    shape: Any
    topology: str
    max_iter: int
    sigma: float | str
    final_sigma: float
    learning_rate: float
    n_samples_seen_: int

    def __init__(
        self,
        shape: Any = (10, 10),
        *,
        topology: str = "rectangular",
        init: Any = "random",
        max_iter: int = 50,
        sigma: float | str = "auto",
        final_sigma: float = 0.2,
        learning_rate: float = 0.5,
        random_state: Any = None,
        verbose: int = 0,
        dtype: Any = None,
        precision: Precision = "highest",
        device: str | torch.device = "auto",
    ) -> None:
        self._keep_parameters(locals())

    @property
    def _grid(self) -> Grid:
        check_is_fitted(self)
        return Grid(*self.shape_.tolist(), hexagonal=self.topology_ == "hexagonal")  # type: ignore[misc]

    @property
    def weights_(self) -> np.ndarray:
        """`cluster_centers_` on the grid: `(rows, columns, features)`."""
        return self.cluster_centers_.reshape(*self.shape_, -1)

    def _start(self, x: Tensor) -> Tensor:
        """It sets the grid too."""
        if np.ndim(self.shape) != 1 or len(self.shape) != 2:
            raise ValueError(f"shape must be (rows, columns), such as (10, 10), not {self.shape!r}")
        rows, columns = (checks.at_least(side, "each side of shape", 1) for side in self.shape)
        self.topology_ = checks.one_of(self.topology, "topology", ["rectangular", "hexagonal"])
        needed = 80 * rows * columns * (x.shape[1] + 4) + 96 * max(rows, columns) ** 2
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
        """For `progress` from 0 to 1."""
        last = checks.positive(self.final_sigma, "final_sigma")
        first = auto_or(checks.positive, self.sigma, "sigma") or max(self.shape_.max() / 2, last)
        if first < last:
            raise ValueError(f"sigma={first} must be at least final_sigma={last}. Lower that too")
        return np.maximum(first * (last / first) ** progress, _SMALLEST_RADIUS)

    def _keep(self, units: Tensor, x: Tensor) -> None:
        self.cluster_centers_ = on_host(units)
        self.labels_ = on_host(self._measured(x, labels_of))

    def fit(self, X: Any, y: Any = None) -> Self:
        """Train on `X (samples, features)` by the batch rule. `y` is ignored."""
        with self._fitting(X, fresh=True) as x:
            self.n_iter_ = checks.at_least(self.max_iter, "max_iter", 1)
            frame = Frame.around(x)
            units = frame.points(self._start(x), self.precision).values
            radii = self._radii(np.linspace(0, 1, self.n_iter_))
            batch_map(frame.points(x, self.precision), units, self._grid, radii, self._progress)
            self._keep(frame.leave(units), x)
            self.n_samples_seen_ = len(x)
        return self

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Go on by the online rule, through the rows of `X` in order."""
        fresh = not hasattr(self, "cluster_centers_")
        with self._fitting(X, fresh=fresh) as x:
            if (rate := checks.positive(self.learning_rate, "learning_rate")) > 1:
                raise ValueError(f"learning_rate must be at most 1, not {rate}")
            if fresh:
                self.n_iter_ = self.n_samples_seen_ = 0
            start = self._start(x) if fresh else x.new_tensor(self.cluster_centers_)
            seen = self.n_samples_seen_ + np.arange(len(x))
            progress = np.minimum(seen / (_SAMPLES_A_UNIT * len(start)) + self.n_iter_, 1)
            frame = Frame.around(torch.cat([start, x.amin(0)[None], x.amax(0)[None]]))
            units, rates = frame.enter(start), rate * _RATE_FALL**progress
            online(frame.enter(x), units, self._grid, rates, self._radii(progress))
            self._keep(frame.leave(units), x)
            self.n_samples_seen_ += len(x)
        return self

    def fit_predict(self, X: Any, y: Any = None) -> np.ndarray:
        """Fit, and give each sample's best unit."""
        return self.fit(X).labels_

    def quantization_error(self, x: Any) -> float:
        """The mean distance from a sample to its best unit."""
        return float(self._mapped(x, self._measuring(errors_of)).double().mean())

    def topographic_error(self, x: Any) -> float:
        """The share of samples whose two best units do not touch on the grid."""
        both = self._mapped(x, self._measuring(_two_nearest)).numpy(force=True)
        best, second = self._grid.places()[both.T]
        return float(np.mean(np.linalg.norm(best - second, axis=1) > TOUCHING))

    def score(self, X: Any, y: Any = None) -> float:
        """Minus the quantisation error."""
        return -self.quantization_error(X)

    def _check_fitted_shapes(self) -> None:
        shape = (self._grid.size, self.n_features_in_)
        require_shapes("cluster_centers_", [self.cluster_centers_], [shape])
