"""The three kinds of training step, as phases of passes."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from warpfit.ops.layers.passes import (
    CLEAN,
    MOMENTS,
    Activate,
    Compare,
    Differentiate,
    Load,
    Noise,
    OptimiserSettings,
    Phases,
    Update,
    padded,
)
from warpfit.solvers.networks.layer import Layer


@dataclass
class Optimiser:
    """All that it remembers. `alpha` over a batch's weight is the decay, as in scikit-learn."""

    rule: OptimiserSettings
    rate: float
    alpha: float = 0.0
    steps: int = 0
    moments: dict[int, Tensor] = field(default_factory=dict)  # by the layer's place in its stack

    def update(self, place: int, layer: Layer, deltas: Tensor, inputs: Tensor) -> Update:
        """The layer's last row is trained only if `deltas` has a column for it."""
        weights = layer.matrix[: deltas.shape[1]]
        if place not in self.moments:
            self.moments[place] = padded(MOMENTS[self.rule.kind], *weights.shape, like=weights)
        return Update(deltas.T, inputs, weights, self.rule, self.moments[place], len(layer.weights))


class Targets(NamedTuple):
    values: Tensor  # a row for each sample
    labels: bool = False  # whether a row is the number of the one output that should be 1
    scale: float = 1.0  # of the loss that is reported


def _with_ones(rows: int, width: int, like: Tensor) -> Tensor:
    """Room for units, and the constant input of the biases."""
    units = padded(rows, width + 1, like=like)
    units[:, -1] = 1
    return units


def backpropagation(
    layers: list[Layer],
    x: Tensor,
    targets: Targets,
    batch: int,
    optimiser: Optimiser,
    *,
    dropout: float = 0.0,
    corruption: Noise = CLEAN,
) -> Phases:
    *hidden, top = layers
    # The batch is loaded a step ahead, and again for the first layer's update, which comes last.
    inputs = _with_ones(batch, x.shape[1], x)
    units = [_with_ones(batch, layer.weights.shape[1], x) for layer in layers]
    deltas = [padded(batch, len(layer.weights), like=x) for layer in layers]
    wanted = padded(*deltas[-1].shape, like=x)
    below = [inputs, *units[1:]]
    noises = [
        Noise("drop", 1 + i, dropout, 1 / (1 - dropout)) if dropout else CLEAN
        for i in range(len(hidden))
    ]

    phases: Phases = [
        [Activate(below[i], layer.up, units[i + 1][:, :-1], layer.activation, noises[i])]
        for i, layer in enumerate(hidden)
    ]
    compare = Compare(below[-1], top.up, deltas[-1], top.activation, wanted, targets.scale)
    phases.append([compare, Load(x, units[0][:, :-1], corruption)])
    for i in reversed(range(len(hidden))):
        way_back = hidden[i].activation, noises[i], units[i + 1][:, :-1]
        phases.append([Differentiate(deltas[i + 1], layers[i + 1].weights, deltas[i], *way_back)])
    phases.append([])
    # A layer changes in the phase after the gradient has gone back through it.
    for i, layer in reversed(list(enumerate(layers))):
        phases[-max(i, 1)].append(optimiser.update(i, layer, deltas[i], units[i]))
    phases[len(layers)] += [
        Load(x, inputs[:, :-1], corruption, ahead=True),
        Load(targets.values, wanted, ahead=True, labels=targets.labels),
    ]
    return phases


def tied_denoising(
    layer: Layer, x: Tensor, output: str, batch: int, optimiser: Optimiser, corruption: Noise
) -> Phases:
    """The gradient has a term for each direction. Stacked, they are one product."""
    outputs, width = layer.weights.shape
    inputs, wanted = _with_ones(batch, width, x), padded(batch, width, like=x)
    upper, lower = (padded(2 * batch, size + 1, like=x) for size in (outputs, width))
    (deltas, code), (noisy, errors) = upper.split(batch), lower.split(batch)
    code[:, -1] = noisy[:, -1] = 1
    deltas, errors = deltas[:, :-1], errors[:, :-1]
    return [
        [Activate(inputs, layer.up, code[:, :-1], layer.activation)],
        [Compare(code, layer.down, errors, output, wanted)],
        [
            Differentiate(errors, layer.weights.T, deltas, layer.activation, CLEAN, code[:, :-1]),
            Load(x, noisy[:, :-1], corruption),
        ],
        [
            optimiser.update(0, layer, upper, lower),
            Load(x, inputs[:, :-1], corruption, ahead=True),
            Load(x, wanted, ahead=True),
        ],
    ]


def new_chains(count: int, layer: Layer) -> Tensor:
    """The hidden states of Gibbs chains, with a last column of ones."""
    return _with_ones(count, len(layer.weights), layer.matrix)


def contrastive_divergence(
    layer: Layer,
    x: Tensor,
    gaussian: bool,
    batch: int,
    optimiser: Optimiser,
    gibbs_steps: int,
    chains: Tensor | None,
) -> Phases:
    """With `chains`, which it carries on, it is persistent.

    The data's statistics and the model's are stacked, so that their difference is one product.
    """
    width = layer.weights.shape[1]
    inputs, drawn = _with_ones(batch, width, x), new_chains(batch, layer)
    hidden, visible = padded(2 * batch, drawn.shape[1], like=x), _with_ones(2 * batch, width, x)
    (seen, dreamt), (data, dream) = hidden.split(batch), visible.split(batch)
    state = drawn if chains is None else chains

    def up(
        source: Tensor, out: Tensor, stream: int, weighted: Tensor | None, sign: int
    ) -> Activate:
        coin = Noise("bernoulli", stream)
        return Activate(source, layer.up, out[:, :-1], "logistic", coin, weighted, sign)

    phases: Phases = [[up(inputs, drawn, 0, seen, -1)]]
    for step in range(1, gibbs_steps + 1):
        noise = Noise("gaussian" if gaussian else "bernoulli", 2 * step - 1, 1.0)
        way_down = "identity" if gaussian else "logistic", CLEAN if chains is None else noise
        phases.append([Activate(state, layer.down, dream[:, :-1], *way_down)])
        phases.append([up(dream, state, 2 * step, dreamt if step == gibbs_steps else None, 1)])
    if chains is not None:  # they need not wait for the data
        phases[:2] = [phases[0] + phases[1]]
    phases[-1].append(Load(x, data[:, :-1]))
    return [
        *phases,
        [optimiser.update(0, layer, hidden, visible), Load(x, inputs[:, :-1], ahead=True)],
    ]
