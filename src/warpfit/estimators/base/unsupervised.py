"""What `RBM`, `DBN` and `DenoisingAutoencoder` share: their visible units and their options."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from warpfit.data.inputs import checks
from warpfit.data.inputs.arrays import like
from warpfit.estimators.base.dense import DenseTransformer, auto_or, on_host, require_shapes
from warpfit.estimators.base.network import BaseNetwork
from warpfit.ops.layers.passes import OptimiserSettings
from warpfit.runtime.warning import warn
from warpfit.solvers.networks.layer import Layer, propagate
from warpfit.solvers.networks.unsupervised import ADAM, Scaling, TrainingSettings, in_unit_range


class UnsupervisedNetwork(DenseTransformer, BaseNetwork):
    """A network that learns features from Bernoulli or Gaussian visible units."""

    _fitted_attributes: ClassVar[tuple[str, ...]] = (
        *("n_features_in_", "visible_", "mean_", "scale_", "loss_curve_", "n_iter_"),
    )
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

    def _visible_units(self, x: Tensor, *, fresh: bool = True) -> Tensor:
        """The training data as the first layer sees it."""
        kind = checks.one_of(self.visible, "visible", ["auto", "bernoulli", "gaussian"])
        bounded = in_unit_range(x)
        if fresh:
            self.visible_ = kind if kind != "auto" else "bernoulli" if bounded else "gaussian"
            unit = Scaling(torch.zeros_like(x[0]), torch.ones_like(x[0]))
            self.mean_, self.scale_ = map(on_host, Scaling.of(x) if self._gaussian else unit)
        elif kind not in ("auto", self.visible_):
            raise ValueError("visible cannot change once the model is fitted. Fit afresh")
        if not (self._gaussian or bounded):
            raise ValueError(
                f"Bernoulli visible units need values from 0 to 1, but X runs from {x.min():.6g} "
                f"to {x.max():.6g}. Scale X to that range, or fit with visible='gaussian'"
            )
        return self._standardised(x)

    def _scaling(self, template: Tensor) -> Scaling:
        return Scaling(template.new_tensor(self.mean_), template.new_tensor(self.scale_))

    def _standardised(self, x: Tensor) -> Tensor:
        if self._gaussian:
            return self._scaling(x).transform(x)
        if not in_unit_range(x, slack=1):  # a scaler may leave new samples a little outside
            warn(
                f"X runs from {x.min():.6g} to {x.max():.6g}, but the model learnt from 0 to 1. "
                "Scale X as the training data was scaled"
            )
        return x

    def _unstandardised(self, visible: Tensor) -> Tensor:
        return self._scaling(visible).inverse_transform(visible) if self._gaussian else visible

    def _encoders(self, template: Tensor) -> list[Layer]:
        raise NotImplementedError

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

        def prepare(template: Tensor) -> Callable[[Tensor], Tensor]:
            layers = self._encoders(template)
            return lambda x: propagate(layers, self._standardised(x))

        return like(self._map_blocks(X, prepare), X)

    def _check_fitted_shapes(self) -> None:
        super()._check_fitted_shapes()
        scaling: list[np.ndarray] = [self.mean_, self.scale_]
        require_shapes("mean_ and scale_", scaling, [(self.n_features_in_,)] * 2)
