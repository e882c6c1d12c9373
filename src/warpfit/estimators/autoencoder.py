from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from warpfit.data.inputs import checks
from warpfit.data.inputs.arrays import like
from warpfit.estimators.base import legacy_generator
from warpfit.estimators.base.network import HIDDEN_ACTIVATIONS, for_each_layer, widths_of
from warpfit.estimators.base.unsupervised import Encoder
from warpfit.ops.layers.passes import Noise
from warpfit.runtime.precision import Precision
from warpfit.solvers.networks.autoencoder import train_layer, train_stack
from warpfit.solvers.networks.health import require_room
from warpfit.solvers.networks.layer import Layer, propagate


class DenoisingAutoencoder(Encoder):
    """Layers that learn to rebuild their input from a corrupted copy, on a GPU or a CPU.

    Each is trained on the output of the last, and a stack of several then as a whole. See
    docs/pretraining.md.

    Args:
        activation: "relu", "tanh", "logistic" or "identity", or a list with one for each layer.
        visible: "bernoulli" for values from 0 to 1, "gaussian" for any, or "auto".
        noise: "mask", "gaussian", or "auto" to mask Bernoulli inputs and add noise to others.
        noise_level: The share of inputs that are masked, or the noise's standard deviation.
        tied: Whether a layer decodes with its own weights, while it is trained alone.
        solver: "adam", or "sgd" with momentum.
        alpha: The L2 penalty, scaled as in `MLPClassifier`.
        n_iter: Epochs for each layer, and for the whole.
        verbose, dtype, precision, device: As for `MLPClassifier`.
    """

    _fitted = (*Encoder._fitted, "coefs_", "intercepts_", "activations_")

    def __init__(
        self,
        hidden_layer_sizes: Any = (256,),
        *,
        activation: Any = "relu",
        visible: str = "auto",
        noise: str = "auto",
        noise_level: float = 0.3,
        tied: bool = True,
        solver: str = "adam",
        learning_rate: float | str = "auto",
        momentum: float = 0.9,
        alpha: float = 0.0,
        batch_size: int | str = "auto",
        n_iter: int | str = "auto",
        random_state: Any = None,
        verbose: int = 0,
        dtype: Any = "float32",
        precision: Precision = "highest",
        device: str | torch.device = "auto",
    ) -> None:
        self._keep_parameters(locals())

    @property
    def _n_features_out(self) -> int:
        return len(self.coefs_[len(self.coefs_) // 2])

    def _encoders(self, template: Tensor) -> list[Layer]:
        return self._layers(self.activations_[: len(self.coefs_) // 2], template)

    def _corruption(self) -> Noise:
        kind = checks.one_of(self.noise, "noise", ["auto", "mask", "gaussian"])
        if kind == "gaussian" or (kind == "auto" and self._gaussian):
            return Noise("gaussian", 0, checks.non_negative(self.noise_level, "noise_level"))
        return Noise("drop", 0, checks.below_one(self.noise_level, "noise_level"))

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn to rebuild `X (samples, features)`."""
        widths, tied = widths_of(self.hidden_layer_sizes, least=1), checks.flag(self.tied, "tied")
        activations = for_each_layer(self.activation, "activation", HIDDEN_ACTIVATIONS, len(widths))
        with self._fitting(X, fresh=True) as x:
            settings = self._settings(["adam", "sgd"])
            generator = legacy_generator(self.random_state)
            require_room([x.shape[1], *widths], 0, x)
            inputs = x = self._visible_units(x)
            noise, output = self._corruption(), "identity" if self._gaussian else "logistic"
            encoders, decoders, self.loss_curve_ = list[Layer](), list[Layer](), []
            for i, (width, activation) in enumerate(zip(widths, activations, strict=True)):
                inputs = propagate(encoders[-1:], inputs) if encoders else x
                encoders.append(Layer.random(inputs.shape[1], width, activation, generator, x))
                setting = encoders[-1], inputs, output, noise, settings, generator
                decoder, curve = train_layer(f"autoencoder, layer {i + 1}", *setting, tied=tied)
                if i and activations[i - 1] == "relu":  # what it rebuilds is never negative
                    decoder.activation = "relu"
                decoders.insert(0, decoder)
                self.loss_curve_ += curve
                output = "logistic" if activation == "logistic" else "identity"
            layers = encoders + decoders
            if len(widths) > 1:
                self.loss_curve_ += train_stack(
                    "autoencoder", layers, x, noise, settings, generator
                )
            self._keep_layers(layers)
            self.activations_ = [layer.activation for layer in layers]
            self.n_iter_ = settings.epochs_for(len(x))
        return self

    def reconstruct(self, X: Any) -> Any:
        """`X`, encoded and decoded: torch or CuPy for such input, and otherwise NumPy."""

        def prepare(template: Tensor) -> Callable[[Tensor], Tensor]:
            layers = self._layers(self.activations_, template)
            return lambda x: self._in_users_units(propagate(layers, self._standardised(x)))

        return like(self._mapped(X, prepare), X)

    def _check_fitted_shapes(self) -> None:
        super()._check_fitted_shapes()
        if (len(self.activations_), self.n_features_in_) != (
            len(self.coefs_),
            len(self.intercepts_[-1]),
        ):
            raise ValueError("the activations or the outputs do not match the layers")
