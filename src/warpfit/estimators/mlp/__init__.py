from functools import partial
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if
from torch import Tensor
from torch.nn.functional import logsigmoid

from warpfit.data.inputs import checks
from warpfit.data.inputs.arrays import like
from warpfit.data.inputs.samples import Samples
from warpfit.estimators.base.targets import (
    as_targets,
    classes_of,
    first_call,
    is_indicator,
    positions,
    require_same_classes,
)
from warpfit.estimators.mlp.base import Perceptron
from warpfit.runtime.precision import Precision
from warpfit.solvers.networks.steps import Targets

_OUTPUTS = {"squared_error": "identity", "poisson": "exp"}


def _takes_steps(model: Any) -> bool:
    if model.solver == "lbfgs":
        raise AttributeError("partial_fit needs solver='adam' or 'sgd', not 'lbfgs'")
    return True


class MLPClassifier(ClassifierMixin, Perceptron):
    """A multi-layer perceptron for classes, on a GPU or a CPU.

    It takes the parameters of `sklearn.neural_network.MLPClassifier`. See docs/networks.md.

    Args:
        activation: "relu", "tanh", "logistic" or "identity", or a list with one for each layer.
        dropout: The share of hidden units that each sample goes without in training.
        pretrain: None, "rbm" or "autoencoder", or a list with one for each hidden layer.
        pretrain_iter: Epochs of pre-training for each layer.
        verbose: 1 for a progress bar, 0 for one in a long fit at a terminal, -1 for none.
        dtype: "float32", "float64", or None to keep float64 and make all else float32.
        precision: "fast" gives up half of float32's digits on a GPU.
        device: "auto", "cpu", "cuda" or "cuda:N".
    """

    _fitted = (*Perceptron._fitted, "classes_")

    def __init__(
        self,
        hidden_layer_sizes: Any = (100,),
        *,
        activation: Any = "relu",
        solver: str = "adam",
        alpha: float = 1e-4,
        batch_size: int | str = "auto",
        learning_rate: str = "constant",
        learning_rate_init: float = 1e-3,
        power_t: float = 0.5,
        max_iter: int = 200,
        shuffle: bool = True,
        tol: float = 1e-4,
        warm_start: bool = False,
        momentum: float = 0.9,
        nesterovs_momentum: bool = True,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        n_iter_no_change: float = 10,
        max_fun: int = 15000,
        dropout: float = 0.0,
        pretrain: Any = None,
        pretrain_iter: int | str = "auto",
        random_state: Any = None,
        verbose: int = 0,
        dtype: Any = "float32",
        precision: Precision = "highest",
        device: str | torch.device = "auto",
    ) -> None:
        self._keep_parameters(locals())

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    @property
    def _multilabel(self) -> bool:
        return self.out_activation_ == "logistic" and self.n_outputs_ > 1

    def _targets(self, y: Any, x: Tensor, *, fresh: bool, classes: Any = None) -> Targets:
        y = as_targets(y, len(x), numeric=False)
        if fresh:
            self.classes_ = classes_of(y, classes)
            exclusive = len(self.classes_) > 2 and y.ndim == 1
            self.n_outputs_ = len(self.classes_) if exclusive or y.ndim == 2 else 1
            self.out_activation_ = "softmax" if exclusive else "logistic"
        else:
            require_same_classes(y, classes, self.classes_)
        if is_indicator(y) != self._multilabel or y.shape[1:] not in [(), (self.n_outputs_,)]:
            raise ValueError(f"y has shape {y.shape}, which does not suit the fitted outputs")
        values = y if self._multilabel else positions(y, self.classes_)[:, None]
        return Targets(
            Samples(values, "y").place(x.dtype, x.device), self.out_activation_ == "softmax"
        )

    def _strata(self, targets: Targets) -> np.ndarray | None:
        return targets.values.numpy(force=True)[:, 0] if self.n_outputs_ == 1 else None

    def _chosen(self, outputs: Tensor, threshold: float) -> Tensor:
        """In the form of the targets."""
        if self.out_activation_ == "softmax":
            return outputs.argmax(1, keepdim=True)
        return ((outputs > threshold) & (len(self.classes_) > 1)).long()

    def _validation_score(
        self, outputs: Tensor, wanted: Tensor, weights: np.ndarray | None
    ) -> float:
        right = (self._chosen(outputs, 0.5) == wanted).all(1)
        return float(np.average(right.numpy(force=True), weights=weights))

    @available_if(_takes_steps)
    def partial_fit(
        self, X: Any, y: Any, classes: Any = None, *, sample_weight: Any = None
    ) -> Self:
        """Train for one epoch on these samples. The first call needs all the `classes`."""
        fresh = first_call(self, classes)
        with self._fitting(X, fresh=fresh) as x:
            targets = self._targets(y, x, fresh=fresh, classes=classes)
            self._fit(x, targets, sample_weight, fresh=fresh, once=True)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """A class for each sample, or a row of 0 and 1 after a fit to several labels a sample."""
        chosen = self._chosen(self._mapped(X, partial(self._network, "identity")), 0).numpy(
            force=True
        )
        return chosen if self._multilabel else self.classes_[chosen[:, 0]]

    def _log_probabilities(self, X: Any) -> Tensor:
        scores = self._mapped(X, partial(self._network, "identity"))
        if self.out_activation_ == "softmax":
            return scores.log_softmax(1)
        if len(self.classes_) == 1:
            return torch.zeros_like(scores)
        return logsigmoid(scores if self._multilabel else torch.cat([-scores, scores], 1))

    def predict_proba(self, X: Any) -> Any:
        """A column for each of `classes_`: torch or CuPy for such input, and otherwise NumPy."""
        return like(self._log_probabilities(X).exp_(), X)

    def predict_log_proba(self, X: Any) -> Any:
        """Finite even where the probability rounds to zero."""
        return like(self._log_probabilities(X), X)

    def _check_fitted_shapes(self) -> None:
        super()._check_fitted_shapes()
        if len(self.classes_) not in ((1, 2) if self.n_outputs_ == 1 else (self.n_outputs_,)):
            raise ValueError(
                f"there are {len(self.classes_)} classes for {self.n_outputs_} outputs"
            )


class MLPRegressor(RegressorMixin, Perceptron):
    """A multi-layer perceptron for numbers, on a GPU or a CPU.

    It takes the parameters of `sklearn.neural_network.MLPRegressor`, and the further ones of
    `MLPClassifier`. See docs/networks.md.
    """

    def __init__(
        self,
        hidden_layer_sizes: Any = (100,),
        *,
        loss: str = "squared_error",
        activation: Any = "relu",
        solver: str = "adam",
        alpha: float = 1e-4,
        batch_size: int | str = "auto",
        learning_rate: str = "constant",
        learning_rate_init: float = 1e-3,
        power_t: float = 0.5,
        max_iter: int = 200,
        shuffle: bool = True,
        tol: float = 1e-4,
        warm_start: bool = False,
        momentum: float = 0.9,
        nesterovs_momentum: bool = True,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        n_iter_no_change: float = 10,
        max_fun: int = 15000,
        dropout: float = 0.0,
        pretrain: Any = None,
        pretrain_iter: int | str = "auto",
        random_state: Any = None,
        verbose: int = 0,
        dtype: Any = "float32",
        precision: Precision = "highest",
        device: str | torch.device = "auto",
    ) -> None:
        self._keep_parameters(locals())

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _targets(self, y: Any, x: Tensor, *, fresh: bool) -> Targets:
        y = as_targets(y, len(x), numeric=True).reshape(len(x), -1)
        output = _OUTPUTS[checks.one_of(self.loss, "loss", [*_OUTPUTS])]
        if fresh:
            self.n_outputs_, self.out_activation_ = y.shape[1], output
        if y.shape[1] != self.n_outputs_:
            raise ValueError(f"y has {y.shape[1]} columns, but the model has {self.n_outputs_}")
        if output != self.out_activation_:
            raise ValueError("loss cannot change once the model is fitted. Fit afresh")
        if output == "exp" and y.min() < 0:
            raise ValueError(f"y must not be negative for loss='poisson', but has {y.min()}")
        scale = 1 if output == "exp" else 1 / self.n_outputs_
        return Targets(Samples(y, "y").place(x.dtype, x.device), scale=scale)

    def _validation_score(
        self, outputs: Tensor, wanted: Tensor, weights: np.ndarray | None
    ) -> float:
        if not outputs.isfinite().all():
            return -np.inf
        arrays = (values.double().numpy(force=True) for values in (wanted, outputs))
        return float(r2_score(*arrays, sample_weight=weights))

    @available_if(_takes_steps)
    def partial_fit(self, X: Any, y: Any, *, sample_weight: Any = None) -> Self:
        """Train for one epoch on these samples."""
        fresh = not hasattr(self, "coefs_")
        with self._fitting(X, fresh=fresh) as x:
            self._fit(x, self._targets(y, x, fresh=fresh), sample_weight, fresh=fresh, once=True)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """A float64 for each sample, or a row of them after a fit to several."""
        values = self._mapped(
            X, lambda template: self._network(self.out_activation_, template), torch.float64
        )
        return values.squeeze(1).numpy(force=True)
