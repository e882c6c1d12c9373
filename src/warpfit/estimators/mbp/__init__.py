from typing import Any, Self

import numpy as np
import torch
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import Tags
from torch import Tensor
from torch.nn.functional import logsigmoid, one_hot

from warpfit.data.inputs.arrays import like
from warpfit.estimators.base.dense import on_host, require_shapes
from warpfit.estimators.base.targets import (
    as_targets,
    chosen_classes,
    positions,
    several_classes,
    single_labels,
)
from warpfit.estimators.mbp.base import Selective, to_unit_range
from warpfit.runtime.memory import require
from warpfit.runtime.precision import Precision


class _Trainable(Selective):
    def __init__(
        self,
        hidden_layer_sizes: Any = (16,),
        *,
        selective: Any = True,
        n_init: int = 1,
        max_iter: int = 2000,
        early_stopping: bool = True,
        validation_fraction: float = 0.2,
        n_iter_no_change: int = 50,
        tol: float = 5e-4,
        random_state: Any = None,
        verbose: int = 0,
        dtype: Any = "float32",
        precision: Precision = "highest",
        device: str | torch.device = "auto",
    ) -> None:
        self._keep_parameters(locals())


class MBPClassifier(ClassifierMixin, _Trainable):
    """Multiple Back-Propagation for classes, on a GPU or a CPU. NaN is a missing value.

    It needs no learning rate and no scaling. See docs/mbp.md.

    Args:
        selective: Whether a space network weighs the first hidden layer's units for each sample,
            or a list with a choice for each hidden layer. False is plain back-propagation.
        n_init: Networks to train side by side. The best is kept.
        max_iter: The most epochs.
        early_stopping: Whether to hold out `validation_fraction` of the samples, and stop once
            their RMS error has not fallen by `tol` for `n_iter_no_change` epochs.
        verbose, dtype, precision, device: As for `MLPClassifier`.
    """

    _fitted = (*Selective._fitted, "classes_")

    def _targets(self, y: Any, x: Tensor) -> tuple[Tensor, np.ndarray]:
        """The outputs that are wanted, and each sample's class. It sets `classes_`."""
        self.classes_ = several_classes(y := single_labels(y, len(x)))
        count = len(self.classes_)
        require(16 * len(x) * count, x.device, "Use fewer classes")
        labels = torch.from_numpy(strata := positions(y, self.classes_)).to(x.device)
        return (one_hot(labels, count) if count > 2 else labels[:, None]).to(x.dtype), strata

    def fit(self, X: Any, y: Any) -> Self:
        """Train on `X (samples, features)` and a class for each sample."""
        with self._fitting(X, fresh=True) as x:
            self._fit(x, *self._targets(y, x))
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest class of each sample."""
        chosen = chosen_classes(self._mapped(X, self._network))
        return self.classes_[chosen.numpy(force=True)]

    def predict_proba(self, X: Any) -> Any:
        """The outputs, scaled to a sum of 1: torch or CuPy for such input, and otherwise NumPy."""
        scores = self._mapped(X, self._network)
        scores = scores if scores.shape[1] > 1 else torch.cat([-scores, scores], 1)
        return like(logsigmoid(scores).softmax(1), X)

    def _check_fitted_shapes(self) -> None:
        super()._check_fitted_shapes()
        if len(self.classes_) != max(outputs := len(self.intercepts_[-1]), 2):
            raise ValueError(f"there are {len(self.classes_)} classes for {outputs} outputs")


class MBPRegressor(RegressorMixin, _Trainable):
    """Multiple Back-Propagation for numbers, on a GPU or a CPU. NaN in X is a missing value.

    It takes the parameters of `MBPClassifier`. See docs/mbp.md.
    """

    _fitted = (*Selective._fitted, "target_center_", "target_scale_")
    _linear = True

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any) -> Self:
        """Train on `X (samples, features)` and a value, or a row of them, for each sample."""
        with self._fitting(X, fresh=True) as x:
            values = torch.tensor(np.ascontiguousarray(as_targets(y, len(x), numeric=True)))
            scaling = to_unit_range(values := values.view(len(x), -1))
            varies = (values != values[0]).any(0)
            self.target_center_, scale = map(on_host, scaling)
            self.target_scale_ = scale * on_host(varies)
            self._fit(x, scaling.applied(values).to(x), np.zeros(len(x)))
        return self

    def predict(self, X: Any) -> np.ndarray:
        """A float64 for each sample, or a row of them after a fit to several."""
        outputs = self._mapped(X, self._network, torch.float64).squeeze(1).numpy(force=True)
        return self.target_center_ + self.target_scale_ * outputs

    def _check_fitted_shapes(self) -> None:
        super()._check_fitted_shapes()
        scaling = [self.target_center_, self.target_scale_]
        require_shapes("the targets' scaling", scaling, [self.intercepts_[-1].shape] * 2)
