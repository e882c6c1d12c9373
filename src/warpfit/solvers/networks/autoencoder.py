"""Denoising autoencoders: a layer at a time, then the whole stack."""

import numpy as np

from warpfit.ops.layers.passes import Noise
from warpfit.ops.layers.sparse import Loadable
from warpfit.solvers.networks.layer import Layer
from warpfit.solvers.networks.memory import require_network_memory
from warpfit.solvers.networks.steps import Optimiser, Targets, backpropagation, tied_denoising
from warpfit.solvers.networks.unsupervised import (
    TrainingSettings,
    column_means,
    logit_of_mean,
    train,
)

_START_SCORE = 0.2  # of the mean sample, so that no rectifier starts dead


def _optimiser(settings: TrainingSettings) -> Optimiser:
    return Optimiser(settings.rule, settings.rate or 1e-3, settings.alpha)


def train_stack(
    title: str,
    layers: list[Layer],
    x: Loadable,
    noise: Noise,
    settings: TrainingSettings,
    generator: np.random.RandomState,
) -> list[float]:
    """Encoders and decoders, each with weights of its own. Returns each epoch's loss."""
    batch, optimiser = settings.batch_for(len(x)), _optimiser(settings)
    require_network_memory([x.shape[1], *(len(layer.weights) for layer in layers)], batch, x)
    phases = backpropagation(layers, x, Targets(x), batch, optimiser, corruption=noise)
    return train(title, phases, optimiser, len(x), settings, generator)


def train_layer(
    title: str,
    encoder: Layer,
    x: Loadable,
    output: str,
    noise: Noise,
    settings: TrainingSettings,
    generator: np.random.RandomState,
    *,
    tied: bool,
) -> tuple[Layer, list[float]]:
    """The decoder, whose activation is `output`, and each epoch's loss."""
    mean = column_means(x)
    encoder.bias.copy_(_START_SCORE - encoder.weights @ mean)
    encoder.input_bias.copy_(logit_of_mean(x) if output == "logistic" else mean)
    if not tied:
        decoder = encoder.reversed(output)
        return decoder, train_stack(title, [encoder, decoder], x, noise, settings, generator)
    batch, optimiser = settings.batch_for(len(x)), _optimiser(settings)
    require_network_memory(encoder.weights.shape, batch, x)
    phases = tied_denoising(encoder, x, output, batch, optimiser, noise)
    curve = train(title, phases, optimiser, len(x), settings, generator)
    return encoder.reversed(output), curve
