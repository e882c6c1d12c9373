"""Greedy layer-wise pre-training: each hidden layer learns from the last, without labels."""

from collections.abc import Sequence

import numpy as np

from warpfit.ops.layers.passes import Noise, OptimiserSettings
from warpfit.ops.layers.sparse import Loadable
from warpfit.runtime.precision import Precision
from warpfit.solvers.networks.autoencoder import train_layer
from warpfit.solvers.networks.boltzmann import BoltzmannMachine
from warpfit.solvers.networks.layer import Layer, propagate
from warpfit.solvers.networks.unsupervised import (
    ADAM,
    Scaling,
    TrainingSettings,
    column_means,
    column_ranges,
    in_unit_range,
)

STRATEGIES = (None, "rbm", "autoencoder")

_RULES = {"rbm": OptimiserSettings("sgd", 0.5), "autoencoder": ADAM}
_MASKED = 0.3
# An RBM's scores times these suit other units: tanh(z / 2) is 2 logistic(z) - 1.
_RBM_GAINS = {"logistic": 1.0, "tanh": 0.5, "relu": 0.25, "identity": 0.25}


def _looks_binary(x: Loadable) -> bool:
    """Bernoulli units learn little from values that vary much less than bits of that mean."""
    if not in_unit_range(x):
        return False
    mean = column_means(x)
    variance = column_means(x, lambda block: (block - mean).square_())
    return bool(variance.sum() > (mean * (1 - mean)).sum() / 4)


def _train(
    title: str,
    layer: Layer,
    strategy: str,
    x: Loadable,
    settings: TrainingSettings,
    generator: np.random.RandomState,
) -> None:
    scaling = None
    if not _looks_binary(x):
        # One scale for all inputs: a rarely active unit's own would blow up its weights.
        scaling = Scaling.of(x)
        least, most = column_ranges(x)
        varying = scaling.scale.where(most > least, 0)
        scaling = scaling._replace(scale=varying.mean() if varying.any() else scaling.scale)
        x = scaling.transform(x)
    if strategy == "rbm":
        machine = BoltzmannMachine.start(x, len(layer.weights), scaling is not None, generator)
        machine.train(title, x, settings, generator)
        layer.matrix.copy_(machine.layer.matrix * _RBM_GAINS[layer.activation])
    else:
        output = "identity" if scaling else "logistic"
        noise = Noise("drop", 0, _MASKED, 1 / (1 - _MASKED))
        train_layer(title, layer, x, output, noise, settings, generator, tied=True)
    if scaling:
        layer.weights.div_(scaling.scale)
        layer.bias.sub_(layer.weights @ scaling.mean)


def pretrain(
    layers: Sequence[Layer],
    strategies: Sequence[str | None],
    x: Loadable,
    epochs: int | None,
    generator: np.random.RandomState,
    precision: Precision,
    progress: bool | None,
) -> None:
    """A layer with no strategy stays as it is."""
    for i, (layer, strategy) in enumerate(zip(layers, strategies, strict=True)):
        if strategy:
            settings = TrainingSettings(_RULES[strategy], epochs, precision, progress)
            _train(f"layer {i + 1}, {strategy}", layer, strategy, x, settings, generator)
        if any(strategies[i + 1 :]):
            x = propagate([layer], x)
