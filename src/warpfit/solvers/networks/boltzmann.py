"""A restricted Boltzmann machine: training, sampling and the pseudo-likelihood."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, softplus

from warpfit.ops.layers.sparse import Loadable
from warpfit.ops.tiling import ceil_div
from warpfit.runtime.device import is_gpu
from warpfit.solvers.networks.layer import Layer
from warpfit.solvers.networks.memory import require_network_memory
from warpfit.solvers.networks.steps import Optimiser, contrastive_divergence, new_chains
from warpfit.solvers.networks.unsupervised import (
    TrainingSettings,
    column_means,
    logit_of_mean,
    train,
)

_MONITORED_ROWS = 512
_CPU_TERMS, _GPU_TERMS = 1 << 19, 1 << 25  # at once
_TAIL, _WIDEST_SPAN = 7, 1000  # standard deviations


@dataclass
class BoltzmannMachine:
    """Gaussian visible units have variance 1."""

    layer: Layer
    gaussian: bool
    optimiser: Optimiser | None = None

    def __post_init__(self) -> None:
        self.chains = self.layer.matrix.new_zeros(0, len(self.layer.weights))  # of persistent CD

    @classmethod
    def start(
        cls, x: Loadable, width: int, gaussian: bool, generator: np.random.RandomState
    ) -> "BoltzmannMachine":
        require_network_memory([x.shape[1], width], 0, x)
        weights = generator.normal(0, 0.01, (x.shape[1], width))
        layer = Layer.of(weights, np.zeros(width), "logistic", x)
        if not gaussian:
            layer.input_bias.copy_(logit_of_mean(x))
        return cls(layer, gaussian)

    def _default_rate(self, settings: TrainingSettings, persistent: bool) -> float:
        if settings.rule.kind == "adam":
            return 1e-3
        # The curvature of a Gaussian layer's loss grows with the number of hidden units.
        rate = min(0.02, 2 / len(self.layer.weights)) if self.gaussian else 0.2
        if persistent:  # the chains must keep up with the model
            rate /= 2
        return rate * (1 - settings.rule.momentum)

    def train(
        self,
        title: str,
        x: Loadable,
        settings: TrainingSettings,
        generator: np.random.RandomState,
        gibbs_steps: int = 1,
        persistent: bool = False,
    ) -> list[float]:
        """Carries on from an earlier call. Returns the reconstruction error after each epoch."""
        batch = settings.batch_for(len(x))
        rate = settings.rate or self._default_rate(settings, persistent)
        require_network_memory(self.layer.weights.shape, batch, x)
        optimiser = self.optimiser = self.optimiser or Optimiser(settings.rule, rate)
        optimiser.rate, optimiser.alpha = rate, settings.alpha
        chains = self._resume_chains(x, batch) if persistent else None
        phases = contrastive_divergence(
            self.layer, x, self.gaussian, batch, optimiser, gibbs_steps, chains
        )
        monitored = torch.arange(0, len(x), ceil_div(len(x), _MONITORED_ROWS), device=x.device)
        error = partial(self._reconstruction_error, x[monitored])
        return train(title, phases, optimiser, len(x), settings, generator, error)

    def _resume_chains(self, x: Loadable, count: int) -> Tensor:
        """The first `count` persistent chains, padded for the kernels. New ones start at `x`."""
        chains = new_chains(max(count, len(self.chains)), self.layer)
        chains[:count, :-1] = self.layer(x[:count]) > 0.5
        chains[: len(self.chains), :-1] = self.chains
        self.chains = chains[:, :-1]
        return chains[:count]

    def _reconstruction_error(self, x: Loadable) -> float:
        errors = column_means(x, lambda v: (self.visible_means(self.layer(v)) - v).square_())
        return float(errors.mean())

    def visible_means(self, hidden: Tensor) -> Tensor:
        scores = torch.addmm(self.layer.input_bias, hidden, self.layer.weights)
        return scores if self.gaussian else scores.sigmoid_()

    def draw_hidden(self, visible: Tensor, generator: torch.Generator) -> Tensor:
        return self.layer(visible).bernoulli(generator=generator)

    def draw_visible(self, hidden: Tensor, generator: torch.Generator) -> Tensor:
        means = self.visible_means(hidden)
        if self.gaussian:
            return torch.normal(means, 1.0, generator=generator)
        return means.bernoulli(generator=generator)

    def gibbs(self, visible: Tensor, steps: int, generator: torch.Generator) -> Tensor:
        for _ in range(steps):
            visible = self.draw_visible(self.draw_hidden(visible, generator), generator)
        return visible

    def pseudo_likelihood(self, x: Tensor) -> Tensor:
        """The sum over the features of log p(feature | all the others), for each row."""
        terms = _GPU_TERMS if is_gpu(x.device) else _CPU_TERMS
        rows = max(terms // self.layer.weights.numel(), 1)
        return torch.cat([self._conditionals(block).sum(1) for block in x.split(rows)])

    def _conditionals(self, x: Tensor) -> Tensor:
        weights, bias = self.layer.weights, self.layer.input_bias
        scores = self.layer.scores(x)[:, :, None]
        now = softplus(scores)

        def gain(others: Tensor) -> Tensor:
            """In log probability, when one feature at a time takes its value in `others`."""
            change = others - x
            hidden = softplus(torch.addcmul(scores, weights, change[:, None])).sub_(now).sum(1)
            return hidden + change * (bias - (others + x) / 2 if self.gaussian else bias)

        if not self.gaussian:
            return logsigmoid(-gain(1 - x))
        # Each conditional is a mixture of unit Gaussians, for which a sum at unit spacing is the
        # integral to within 1e-8.
        lowest = bias + weights.clamp(max=0).sum(0) - _TAIL
        total = torch.full_like(x, -math.inf)
        if (span := float(weights.abs().sum(0).max())) > _WIDEST_SPAN:
            raise ValueError("the weights are too large to score. Fit with a lower learning_rate")
        for node in range(int(span) + 2 * _TAIL + 2):
            total = total.logaddexp(gain(lowest + node))
        return -total
