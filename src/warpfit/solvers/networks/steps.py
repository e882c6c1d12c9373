"""The three kinds of training step, as phases of passes."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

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
from warpfit.ops.layers.sparse import Inputs, Loadable, SparseBatch
from warpfit.ops.sparse_rows import SparseRows
from warpfit.solvers.networks.layer import Layer


@dataclass
class Optimiser:
    """An optimiser's state. The weight decay is `alpha` over a batch's total sample weight."""

    rule: OptimiserSettings
    rate: float
    alpha: float = 0.0
    steps: int = 0
    moments: dict[int, Tensor] = field(default_factory=dict)  # by the layer's index in its stack

    def moments_for(self, index: int, layer: Layer, rows: int) -> Tensor:
        """Those of the layer's first `rows`. They lie as its weights do, and start at zero."""
        if index not in self.moments:
            count, columns = MOMENTS[self.rule.kind], layer.matrix.shape[1]
            shape = (columns, rows) if layer.by_inputs else (rows, columns)
            zeros = padded(count, *shape, like=layer.matrix)
            self.moments[index] = zeros.mT if layer.by_inputs else zeros
        return self.moments[index]

    def update(
        self, index: int, layer: Layer, deltas: Tensor, inputs: Tensor | SparseBatch
    ) -> Update:
        """The layer's last row is trained only if `deltas` has a column for it."""
        weights = layer.matrix[: deltas.shape[1]]
        moments = self.moments_for(index, layer, len(weights))
        (outputs, width) = layer.weights.shape
        if isinstance(inputs, SparseBatch):
            return Update(inputs.T, deltas, weights.T, self.rule, moments.mT, width)
        return Update(deltas.T, inputs, weights, self.rule, moments, outputs)


class Targets(NamedTuple):
    values: Any  # a row for each sample: a tensor, or for an autoencoder any `Loadable`
    labels: bool = False  # whether a row is the number of the one output that should be 1
    scale: float = 1.0  # of the loss that is reported


def _with_ones(rows: int, width: int, like: Inputs) -> Tensor:
    """A buffer for units, with a last column of ones for the biases."""
    units = padded(rows, width + 1, like=like)
    units[:, -1] = 1
    return units


def _first_inputs(
    x: Inputs, batch: int, corruption: Noise
) -> tuple[Tensor | SparseBatch, Tensor | SparseBatch, list[Load]]:
    """The batch for the first layer's product, the same for its update, and the load of each.

    The first is loaded a step ahead, and the update comes last, so they cannot share a buffer.
    """
    if isinstance(x, SparseRows):
        entries = SparseBatch.of(x, batch)
        return entries, entries, []
    first, second = (_with_ones(batch, x.shape[1], x) for _ in range(2))
    loads = [Load(x, first[:, :-1], corruption, ahead=True), Load(x, second[:, :-1], corruption)]
    return first, second, loads


def backpropagation(
    layers: list[Layer],
    x: Inputs,
    targets: Targets,
    batch: int,
    optimiser: Optimiser,
    *,
    dropout: float = 0.0,
    corruption: Noise = CLEAN,
) -> Phases:
    """For `SparseRows`, which take no `corruption`, the first layer must lie by inputs."""
    *hidden, top = layers
    inputs, again, loads = _first_inputs(x, batch, corruption)
    units = [_with_ones(batch, len(layer.weights), x) for layer in hidden]
    deltas = [padded(batch, len(layer.weights), like=x) for layer in layers]
    expected = padded(*deltas[-1].shape, like=x)
    below = [inputs, *units]
    noises = [
        Noise("drop", 1 + i, dropout, 1 / (1 - dropout)) if dropout else CLEAN
        for i in range(len(hidden))
    ]

    phases: Phases = [
        [Activate(below[i], layer.up, units[i][:, :-1], layer.activation, noises[i])]
        for i, layer in enumerate(hidden)
    ]
    compare = Compare(below[-1], top.up, deltas[-1], top.activation, expected, targets.scale)
    phases.append([compare, *loads[1:]])
    for i in reversed(range(len(hidden))):
        backward = hidden[i].activation, noises[i], units[i][:, :-1]
        phases.append([Differentiate(deltas[i + 1], layers[i + 1].weights, deltas[i], *backward)])
    phases.append([])
    # A layer changes in the phase after the gradient has gone back through it.
    for i, layer in reversed(list(enumerate(layers))):
        phases[-max(i, 1)].append(optimiser.update(i, layer, deltas[i], below[i] if i else again))
    phases[len(layers)] += [
        *loads[:1],
        Load(targets.values, expected, ahead=True, labels=targets.labels),
    ]
    return phases


def tied_denoising(
    layer: Layer, x: Loadable, output: str, batch: int, optimiser: Optimiser, corruption: Noise
) -> Phases:
    """The gradient has a term for each direction. Stacked, they are one product."""
    outputs, width = layer.weights.shape
    inputs, expected = _with_ones(batch, width, x), padded(batch, width, like=x)
    upper, lower = (padded(2 * batch, size + 1, like=x) for size in (outputs, width))
    (deltas, code), (noisy, errors) = upper.split(batch), lower.split(batch)
    code[:, -1] = noisy[:, -1] = 1
    deltas, errors = deltas[:, :-1], errors[:, :-1]
    return [
        [Activate(inputs, layer.up, code[:, :-1], layer.activation)],
        [Compare(code, layer.down, errors, output, expected)],
        [
            Differentiate(errors, layer.weights.T, deltas, layer.activation, CLEAN, code[:, :-1]),
            Load(x, noisy[:, :-1], corruption),
        ],
        [
            optimiser.update(0, layer, upper, lower),
            Load(x, inputs[:, :-1], corruption, ahead=True),
            Load(x, expected, ahead=True),
        ],
    ]


def new_chains(count: int, layer: Layer) -> Tensor:
    """The hidden states of Gibbs chains, with a last column of ones."""
    return _with_ones(count, len(layer.weights), layer.matrix)


def contrastive_divergence(
    layer: Layer,
    x: Loadable,
    gaussian: bool,
    batch: int,
    optimiser: Optimiser,
    gibbs_steps: int,
    chains: Tensor | None,
) -> Phases:
    """CD-k, or persistent CD if it is given `chains` to carry on.

    The positive phase (the data's statistics) and the negative phase (the model's) are stacked, so
    that their difference is one product.
    """
    width = layer.weights.shape[1]
    inputs, drawn = _with_ones(batch, width, x), new_chains(batch, layer)
    hidden, visible = padded(2 * batch, drawn.shape[1], like=x), _with_ones(2 * batch, width, x)
    positive_hidden, negative_hidden = hidden.split(batch)
    positive, negative = visible.split(batch)
    state = drawn if chains is None else chains

    def up(
        source: Tensor, out: Tensor, stream: int, weighted: Tensor | None, sign: int
    ) -> Activate:
        sampling = Noise("bernoulli", stream)
        return Activate(source, layer.up, out[:, :-1], "logistic", sampling, weighted, sign)

    phases: Phases = [[up(inputs, drawn, 0, positive_hidden, -1)]]
    for step in range(1, gibbs_steps + 1):
        noise = Noise("gaussian" if gaussian else "bernoulli", 2 * step - 1, 1.0)
        downward = "identity" if gaussian else "logistic", CLEAN if chains is None else noise
        phases.append([Activate(state, layer.down, negative[:, :-1], *downward)])
        statistics = negative_hidden if step == gibbs_steps else None
        phases.append([up(negative, state, 2 * step, statistics, 1)])
    if chains is not None:  # they need not wait for the data
        phases[:2] = [phases[0] + phases[1]]
    phases[-1].append(Load(x, positive[:, :-1]))
    return [
        *phases,
        [optimiser.update(0, layer, hidden, visible), Load(x, inputs[:, :-1], ahead=True)],
    ]
