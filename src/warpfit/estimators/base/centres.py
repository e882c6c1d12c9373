"""What `KMeans` and `SOM` share: each sample belongs to its nearest centre."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from warpfit.data.inputs import checks
from warpfit.data.inputs.arrays import like, to_tensor
from warpfit.data.inputs.samples import Samples
from warpfit.data.operands.frame import Frame
from warpfit.estimators.base import as_samples
from warpfit.estimators.base.on_device import (
    DeviceTransformer,
    Prepare,
    prediction_dtype,
    require_shapes,
)
from warpfit.ops.clusters import squared_errors
from warpfit.ops.distances import nearest, pairwise
from warpfit.ops.distances.points import Points
from warpfit.ops.sparse_rows import Rows, stacked
from warpfit.runtime.memory import require

# A function of samples, centres, and the factor by which their `Frame` has scaled distances.
Measure = Callable[[Points, Points, float], Tensor]
_CELLS_AT_ONCE, _CELLS_IN_CACHE = 1 << 26, 1 << 21


def nearest_labels(x: Points, centres: Points, scale: float) -> Tensor:
    return nearest(x, centres)


def nearest_distances(x: Points, centres: Points, scale: float) -> Tensor:
    """Each sample's distance to its centre."""
    return squared_errors(x.values, centres.values, nearest(x, centres)).sqrt_().div_(scale)


def _distances(x: Points, centres: Points, scale: float) -> Tensor:
    """The least of a row is taken again from differences, since it is the one that may cancel."""
    labels = (squares := pairwise(x, centres)).argmin(1, keepdim=True)
    least = squared_errors(x.values, centres.values, labels[:, 0].int())
    return squares.scatter_(1, labels, least[:, None]).sqrt_().div_(scale)


class VectorQuantiser(DeviceTransformer):
    """Represents each sample by the nearest row of `cluster_centers_`."""

    cluster_centers_: np.ndarray
    labels_: np.ndarray
    _keeps_sparse, _widens_blocks = True, False
    _working_copies = 2  # in its frame, and in parts or by feature

    @property
    def _fitted_dtype(self) -> torch.dtype:
        return checks.solver_dtype(self.cluster_centers_, None)

    @property
    def _n_features_out(self) -> int:
        return len(self.cluster_centers_)

    def _given_start(self, init: Any, count: int, x: Rows) -> Tensor:
        self._check_column_order(init, "init")
        start = Samples(as_samples(init, "init"), "init").place(x.dtype, x.device)
        if start.shape != (count, x.shape[1]):
            raise ValueError(
                f"init must have shape {(count, x.shape[1])}, not {tuple(start.shape)}"
            )
        return start

    def _frame_for(self, x: Rows, count: int, start: Rows | None = None) -> Frame:
        """For a fit of so many centres. A sparse one has the features of their `start` too."""
        if isinstance(x, Tensor):
            return Frame.around(x)
        require(
            16 * count * x.shape[1], x.device, "Centres are dense. Use fewer, or fewer features"
        )
        return Frame.around(x if start is None else stacked([x, start]))

    def _prepare_measure(self, measure: Measure) -> Prepare:
        def prepare(template: Rows) -> Callable[[Rows], Tensor]:
            values = to_tensor(self.cluster_centers_, template.dtype, template.device)
            frame = Frame.around(values, like=template)
            centres = frame.points(values, self.precision)

            def function(x: Rows) -> Tensor:
                cells = _CELLS_IN_CACHE if x.is_cpu else _CELLS_AT_ONCE
                blocks = x.split(cells // x.shape[1] + 1) if isinstance(x, Tensor) else [x]
                found = [
                    measure(frame.points(b, self.precision), centres, frame.scale) for b in blocks
                ]
                return torch.cat(found) if len(found) > 1 else found[0]

            return function

        return prepare

    def _measure_training_data(self, x: Rows, measure: Measure) -> Tensor:
        """`measure` of the training data, bit for bit as it would be of new data."""
        return self._prepare_measure(measure)(x[:1].to(prediction_dtype(x.dtype, x.device)))(x)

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
        check_is_fitted(self)
        samples = Samples(as_samples(X))
        needed = 2 * samples.shape[0] * len(self.cluster_centers_) * self.cluster_centers_.itemsize
        remedy = "Transform fewer samples at once, or use predict"
        require(needed, samples.home or torch.device("cpu"), remedy)
        return like(self._map_blocks(X, self._prepare_measure(_distances)), X)

    def _check_fitted_shapes(self) -> None:
        centres = self.cluster_centers_
        require_shapes("cluster_centers_", [centres], [(len(centres), self.n_features_in_)])
        if self.labels_.max() >= len(centres):
            raise ValueError(f"labels_ go beyond the {len(centres)} centres")
