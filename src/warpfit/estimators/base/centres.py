"""What `KMeans` and `SOM` share: each sample belongs to its nearest centre."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from warpfit.data.inputs import checks
from warpfit.data.inputs.arrays import like
from warpfit.data.inputs.samples import Samples
from warpfit.data.operands.frame import Frame
from warpfit.estimators.base import as_samples
from warpfit.estimators.base.dense import (
    DenseTransformer,
    Prepare,
    prediction_dtype,
    require_shapes,
)
from warpfit.ops.clusters import squared_errors
from warpfit.ops.distances import nearest, pairwise
from warpfit.ops.distances.points import Points
from warpfit.runtime.memory import require

# A function of samples, centres, and the factor by which their `Frame` has scaled distances.
Measure = Callable[[Points, Points, float], Tensor]
_TIE = 4e-15
_CELLS_AT_ONCE = 1 << 26


def nearest_labels(x: Points, centres: Points, scale: float) -> Tensor:
    if x.values.is_cpu:  # its rounding depends on the batch, so break ties by the index
        tie_breaker = 1 + _TIE * torch.arange(len(centres), dtype=torch.float64)
        centres = replace(centres, norms=centres.norms * tie_breaker)
    return nearest(x, centres)


def nearest_distances(x: Points, centres: Points, scale: float) -> Tensor:
    """Each sample's distance to its centre."""
    return squared_errors(x.values, centres.values, nearest(x, centres)).sqrt_().div_(scale)


def _distances(x: Points, centres: Points, scale: float) -> Tensor:
    remedy = "Transform fewer samples at once, or use predict"
    require(len(x) * len(centres) * x.values.itemsize, x.values.device, remedy)
    return pairwise(x, centres).sqrt_().div_(scale)


class VectorQuantiser(DenseTransformer):
    """Represents each sample by the nearest row of `cluster_centers_`."""

    cluster_centers_: np.ndarray
    labels_: np.ndarray

    @property
    def _fitted_dtype(self) -> torch.dtype:
        return checks.solver_dtype(self.cluster_centers_, None)

    @property
    def _n_features_out(self) -> int:
        return len(self.cluster_centers_)

    def _given_start(self, init: Any, count: int, x: Tensor) -> Tensor:
        self._check_column_order(init, "init")
        start = Samples(as_samples(init, "init"), "init").place(x.dtype, x.device)
        if start.shape != (count, x.shape[1]):
            raise ValueError(
                f"init must have shape {(count, x.shape[1])}, not {tuple(start.shape)}"
            )
        return start

    def _prepare_measure(self, measure: Measure) -> Prepare:
        def prepare(template: Tensor) -> Callable[[Tensor], Tensor]:
            frame = Frame.around(values := template.new_tensor(self.cluster_centers_))
            centres = frame.points(values, self.precision)
            return lambda x: measure(frame.points(x, self.precision), centres, frame.scale)

        return prepare

    def _measure_training_data(self, x: Tensor, measure: Measure) -> Tensor:
        """`measure` of the training data, bit for bit as it would be of new data."""
        wide = prediction_dtype(x.dtype, x.device)
        function = self._prepare_measure(measure)(x.new_empty(0, dtype=wide))
        blocks = x.split(max(_CELLS_AT_ONCE // x.shape[1], 1))
        return torch.cat([function(block.to(wide)) for block in blocks])

    def predict(self, X: Any) -> np.ndarray:
        """Find the nearest centre to each sample.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Samples with the features of the training data.

        Returns
        -------
        ndarray of shape (n_samples,)
            A row of `cluster_centers_` for each sample. In a `SOM` that is the best matching unit,
            as `row * columns + column`.
        """
        return self._map_blocks(X, self._prepare_measure(nearest_labels)).numpy(force=True)

    def transform(self, X: Any) -> Any:
        """Measure the Euclidean distance from each sample to each centre.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Samples with the features of the training data.

        Returns
        -------
        array of shape (n_samples, n_centres)
            A column for each row of `cluster_centers_`. A torch or CuPy array for such input, and
            otherwise NumPy.
        """
        return like(self._map_blocks(X, self._prepare_measure(_distances)), X)

    def _check_fitted_shapes(self) -> None:
        centres = self.cluster_centers_
        require_shapes("cluster_centers_", [centres], [(len(centres), self.n_features_in_)])
        if self.labels_.max() >= len(centres):
            raise ValueError(f"labels_ go beyond the {len(centres)} centres")
