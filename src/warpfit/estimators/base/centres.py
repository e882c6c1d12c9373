"""What `KMeans` and `SOM` share: each sample belongs to its nearest centre."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from torch import Tensor

from warpfit.data.inputs import checks
from warpfit.data.inputs.arrays import like
from warpfit.data.inputs.samples import Samples
from warpfit.data.operands.frame import Frame
from warpfit.estimators.base import as_samples
from warpfit.estimators.base.dense import Dense, Prepare, require_shapes, working_type
from warpfit.ops.clusters import squared_errors
from warpfit.ops.distances import nearest, pairwise
from warpfit.ops.distances.points import Points
from warpfit.runtime.memory import require

# Of samples and centres, and what their frame scales a distance by.
Measure = Callable[[Points, Points, float], Tensor]
_TIE = 4e-15
_CELLS_AT_ONCE = 1 << 26


def labels_of(x: Points, centres: Points, scale: float) -> Tensor:
    if x.values.is_cpu:  # its rounding depends on the batch, so the index parts equal centres
        handicap = 1 + _TIE * torch.arange(len(centres), dtype=torch.float64)
        centres = replace(centres, norms=centres.norms * handicap)
    return nearest(x, centres)


def errors_of(x: Points, centres: Points, scale: float) -> Tensor:
    """Each sample's distance to its centre."""
    return squared_errors(x.values, centres.values, nearest(x, centres)).sqrt_().div_(scale)


def _distances(x: Points, centres: Points, scale: float) -> Tensor:
    remedy = "Transform fewer samples at once, or use predict"
    require(len(x) * len(centres) * x.values.itemsize, x.values.device, remedy)
    return pairwise(x, centres).sqrt_().div_(scale)


class Centres(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Dense):
    cluster_centers_: np.ndarray
    labels_: np.ndarray
    init: Any

    def __sklearn_tags__(self) -> Tags:
        return self._note_kept_types(super().__sklearn_tags__())

    @property
    def _fitted_dtype(self) -> torch.dtype:
        return checks.solver_dtype(self.cluster_centers_, None)

    @property
    def _n_features_out(self) -> int:
        return len(self.cluster_centers_)

    def _given_start(self, init: Any, count: int, x: Tensor) -> Tensor:
        self._refuse_another_order(init, "init")
        start = Samples(as_samples(init, "init"), "init").place(x.dtype, x.device)
        if start.shape != (count, x.shape[1]):
            raise ValueError(
                f"init must have shape {(count, x.shape[1])}, not {tuple(start.shape)}"
            )
        return start

    def _measuring(self, measure: Measure) -> Prepare:
        def prepare(template: Tensor) -> Callable[[Tensor], Tensor]:
            frame = Frame.around(values := template.new_tensor(self.cluster_centers_))
            centres = frame.points(values, self.precision)
            return lambda x: measure(frame.points(x, self.precision), centres, frame.scale)

        return prepare

    def _measured(self, x: Tensor, measure: Measure) -> Tensor:
        """Of the training data, to the bit as for new data."""
        wide = working_type(x.dtype, x.device)
        function = self._measuring(measure)(x.new_empty(0, dtype=wide))
        blocks = x.split(max(_CELLS_AT_ONCE // x.shape[1], 1))
        return torch.cat([function(block.to(wide)) for block in blocks])

    def predict(self, X: Any) -> np.ndarray:
        """The row of `cluster_centers_` that is nearest to each sample."""
        return self._mapped(X, self._measuring(labels_of)).numpy(force=True)

    def transform(self, X: Any) -> Any:
        """The distance from each sample to each centre: torch or CuPy for such input."""
        return like(self._mapped(X, self._measuring(_distances)), X)

    def _check_fitted_shapes(self) -> None:
        centres = self.cluster_centers_
        require_shapes("cluster_centers_", [centres], [(len(centres), self.n_features_in_)])
        if self.labels_.max() >= len(centres):
            raise ValueError(f"labels_ go beyond the {len(centres)} centres")
