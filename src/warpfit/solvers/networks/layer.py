"""One layer's weights, as the kernels want them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from warpfit.ops.layers.passes import padded
from warpfit.ops.layers.reference import ACTIVATE
from warpfit.runtime.memory import require

_CELLS_AT_ONCE = 1 << 24  # of a layer's output, when many rows go through a stack
_COPIES = 6  # of the weights: they, the moments, the best so far and a gradient


def require_network_memory(widths: Sequence[int], batch: int, like: Tensor) -> None:
    cells = _COPIES * sum(a * b for a, b in pairwise(widths)) + 4 * batch * sum(widths)
    require(cells * like.itemsize, like.device, "Use narrower layers or a smaller batch_size")


@dataclass
class Layer:
    """`matrix` is (outputs + 1, inputs + 1), with the outputs' biases in its last column.

    Its last row has the inputs' biases, for an RBM or a tied autoencoder.
    """

    matrix: Tensor
    activation: str

    @classmethod
    def of(
        cls,
        weights: np.ndarray,
        bias: np.ndarray,
        activation: str,
        like: Tensor,
        input_bias: np.ndarray | None = None,
    ) -> "Layer":
        """`weights` is (inputs, outputs), as in scikit-learn."""
        inputs, outputs = weights.shape
        layer = cls(padded(outputs + 1, inputs + 1, like=like), activation)
        parts = (layer.weights.T, weights), (layer.bias, bias), (layer.input_bias, input_bias)
        for place, values in parts:
            if values is not None:
                place.copy_(torch.tensor(values, dtype=like.dtype).to(like.device))
        return layer

    @classmethod
    def random(
        cls,
        inputs: int,
        outputs: int,
        activation: str,
        generator: np.random.RandomState,
        like: Tensor,
        gain: float = 6,
    ) -> "Layer":
        """Glorot's initialisation, with the draws that scikit-learn makes."""
        bound = np.sqrt(gain / (inputs + outputs))
        weights = generator.uniform(-bound, bound, (inputs, outputs))
        return cls.of(weights, generator.uniform(-bound, bound, outputs), activation, like)

    @property
    def weights(self) -> Tensor:
        return self.matrix[:-1, :-1]

    @property
    def bias(self) -> Tensor:
        return self.matrix[:-1, -1]

    @property
    def input_bias(self) -> Tensor:
        return self.matrix[-1, :-1]

    @property
    def up(self) -> Tensor:
        """Inputs and a 1, times this, are the outputs' scores."""
        return self.matrix[:-1].T

    @property
    def down(self) -> Tensor:
        """Outputs and a 1, times this, are the inputs' scores."""
        return self.matrix[:, :-1]

    def scores(self, inputs: Tensor) -> Tensor:
        return torch.addmm(self.bias, inputs, self.weights.T)

    def __call__(self, inputs: Tensor) -> Tensor:
        return ACTIVATE[self.activation](self.scores(inputs))

    def reversed(self, activation: str) -> "Layer":
        """A copy that leads from the outputs to the inputs."""
        transposed = self.matrix.T
        return Layer(padded(*transposed.shape, like=transposed).copy_(transposed), activation)


def propagate(layers: Sequence[Layer], x: Tensor) -> Tensor:
    """The last layer's output. Rows go in blocks, so that the others' take little memory."""
    result = x.new_empty(len(x), len(layers[-1].weights))
    rows = max(_CELLS_AT_ONCE // max(len(layer.weights) for layer in layers), 1)
    for block, place in zip(x.split(rows), result.split(rows), strict=True):
        for layer in layers:
            block = layer(block)
        place.copy_(block)
    return result
