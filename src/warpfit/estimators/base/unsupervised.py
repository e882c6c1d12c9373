"""What `RBM`, `DBN` and `DenoisingAutoencoder` share: their visible units and their options."""

from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from typing import Any, ClassVar, overload

import numpy as np
import torch
from torch import Tensor

from warpfit.data.inputs import checks
from warpfit.data.inputs.arrays import like
from warpfit.estimators.base.network import BaseNetwork
from warpfit.estimators.base.on_device import (
    DeviceTransformer,
    Prepare,
    auto_or,
    on_host,
    require_shapes,
)
from warpfit.ops.layers.passes import OptimiserSettings
from warpfit.ops.layers.sparse import FilledRows, Inputs, Loadable
from warpfit.ops.sparse_rows import Rows
from warpfit.runtime.warning import warn
from warpfit.solvers.networks.layer import Layer, propagate
from warpfit.solvers.networks.unsupervised import (
    ADAM,
    Scaling,
    TrainingSettings,
    in_unit_range,
    loadable,
    value_range,
)


def _range_of(x: Loadable) -> str:
    least, most = value_range(x)
    return f"X runs from {least:.6g} to {most:.6g}"


class UnsupervisedNetwork(DeviceTransformer, BaseNetwork):
    """A network that learns features from Bernoulli or Gaussian visible units."""

    _fitted_attributes: ClassVar[tuple[str, ...]] = (
        *("n_features_in_", "visible_", "mean_", "scale_", "loss_curve_", "n_iter_"),
    )
    _keeps_sparse = True
    loss_curve_: list[float]

    def _settings(self, solvers: Sequence[str]) -> TrainingSettings:
        solver = checks.one_of(self.solver, "solver", solvers)
        momentum = checks.below_one(self.momentum, "momentum")
        return TrainingSettings(
            ADAM if solver == "adam" else OptimiserSettings(solver, momentum),
            rate=auto_or(checks.positive, self.learning_rate, "learning_rate"),
            alpha=checks.non_negative(self.alpha, "alpha"),
            batch=auto_or(checks.at_least, self.batch_size, "batch_size", 1),
            epochs=auto_or(checks.at_least, self.n_iter, "n_iter", 1),
            precision=self.precision,
            progress=self._progress,
        )

    @property
    def _gaussian(self) -> bool:
        return self.visible_ == "gaussian"

    def _visible_units(self, rows: Rows, *, fresh: bool = True) -> Loadable:
        """The training data as the first layer sees it."""
        kind = checks.one_of(self.visible, "visible", ["auto", "bernoulli", "gaussian"])
        bounded = in_unit_range(x := loadable(rows))
        if fresh:
            self.visible_ = kind if kind != "auto" else "bernoulli" if bounded else "gaussian"
            unit = Scaling(zeros := torch.zeros(x.shape[1], dtype=x.dtype), zeros + 1)
            self.mean_, self.scale_ = map(on_host, Scaling.of(x) if self._gaussian else unit)
        elif kind not in ("auto", self.visible_):
            raise ValueError("visible cannot change once the model is fitted. Fit afresh")
        if not (self._gaussian or bounded):
            raise ValueError(
                f"Bernoulli visible units need values from 0 to 1, but {_range_of(x)}. "
                "Scale X to that range, or fit with visible='gaussian'"
            )
        return self._standardised(x)

    def _scaling(self, template: Loadable) -> Scaling:
        place = partial(torch.tensor, dtype=template.dtype, device=template.device)
        return Scaling(place(self.mean_), place(self.scale_))

    @overload
    def _standardised(self, x: Tensor) -> Tensor: ...
    @overload
    def _standardised(self, x: FilledRows) -> FilledRows: ...
    def _standardised(self, x: Loadable) -> Loadable:
        if self._gaussian:
            return self._scaling(x).transform(x)
        if not in_unit_range(x, slack=1):  # a scaler may leave new samples a little outside
            warn(
                f"{_range_of(x)}, but the model learnt from 0 to 1. "
                "Scale X as the training data was scaled"
            )
        return x

    def _unstandardised(self, visible: Tensor) -> Tensor:
        return self._scaling(visible).inverse_transform(visible) if self._gaussian else visible

    def _encoders(self, template: Inputs) -> list[Layer]:
        raise NotImplementedError

    def _map_dense_blocks(
        self, X: Any, prepare: Prepare, dtype: torch.dtype | None = None
    ) -> Tensor:
        """`_map_blocks`, for a function that needs every cell."""
        twin = copy(self)
        twin._keeps_sparse = False
        return twin._map_blocks(X, prepare, dtype)

    def transform(self, X: Any) -> Any:
        """Compute the learnt features of each sample.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Samples with the features of the training data.

        Returns
        -------
        array of shape (n_samples, n_units)
            The units of the last hidden layer. In an `RBM` or a `DBN`, each is the probability that
            the unit is on. A torch or CuPy array for such input, and otherwise NumPy.
        """

        def prepare(template: Rows) -> Callable[[Rows], Tensor]:
            layers = self._encoders(template)
            return lambda x: propagate(layers, self._standardised(loadable(x)))

        return like(self._map_blocks(X, prepare), X)

    def _check_fitted_shapes(self) -> None:
        super()._check_fitted_shapes()
        scaling: list[np.ndarray] = [self.mean_, self.scale_]
        require_shapes("mean_ and scale_", scaling, [(self.n_features_in_,)] * 2)
