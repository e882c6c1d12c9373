"""One layer's weights, as the kernels want them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from warpfit.ops.layers.passes import padded
from warpfit.ops.layers.reference import ACTIVATE
from warpfit.ops.layers.sparse import Inputs
from warpfit.runtime.memory import require

_CELLS_AT_ONCE = 1 << 24  # of a layer's output, when many rows go through a stack
_DRAWS_AT_ONCE = 1 << 20


def _zeros(inputs: int, outputs: int, like: Inputs, by_inputs: bool) -> Tensor:
    if by_inputs:
        return padded(inputs + 1, outputs + 1, like=like).T
    return padded(outputs + 1, inputs + 1, like=like)


def copy_to(place: Tensor, values: np.ndarray) -> None:
    """From an array that may be read-only, or of another type."""
    if place.is_cpu:
        with np.errstate(over="ignore"):  # the loss shows it
            place.numpy()[...] = values
    else:
        place.copy_(torch.tensor(values, dtype=place.dtype).to(place.device))


@dataclass
class Layer:
    """`matrix` is (outputs + 1, inputs + 1), with the outputs' biases in its last column.

    Its last row has the inputs' biases, for an RBM or a tied autoencoder. A layer for sparse
    inputs lies `by_inputs`: each input's weights are contiguous, since an entry needs them all.
    """

    matrix: Tensor
    activation: str

    @classmethod
    def of(
        cls,
        weights: np.ndarray,
        bias: np.ndarray,
        activation: str,
        like: Inputs,
        input_bias: np.ndarray | None = None,
        *,
        by_inputs: bool = False,
    ) -> "Layer":
        """`weights` is (inputs, outputs), as in scikit-learn."""
        layer = cls(_zeros(len(weights), len(bias), like, by_inputs), activation)
        parts = (layer.weights.T, weights), (layer.bias, bias), (layer.input_bias, input_bias)
        for place, values in parts:
            if values is not None:
                copy_to(place, values)
        return layer

    @classmethod
    def random(
        cls,
        inputs: int,
        outputs: int,
        activation: str,
        generator: np.random.RandomState,
        like: Inputs,
        gain: float = 6,
        *,
        by_inputs: bool = False,
    ) -> "Layer":
        """Glorot's initialisation, with the draws that scikit-learn makes."""
        layer = cls(_zeros(inputs, outputs, like, by_inputs), activation)
        bound = np.sqrt(gain / (inputs + outputs))
        for block in layer.up.split(max(_DRAWS_AT_ONCE // outputs, 1)):
            copy_to(block, generator.uniform(-bound, bound, block.shape))
        return layer

    @property
    def by_inputs(self) -> bool:
        return self.matrix.stride(0) == 1

    def arranged(self, *, by_inputs: bool) -> "Layer":
        """Itself if it lies so, or else a copy."""
        if by_inputs == self.by_inputs:
            return self
        outputs, inputs = self.weights.shape
        matrix = _zeros(inputs, outputs, self.matrix, by_inputs)
        return Layer(matrix.copy_(self.matrix), self.activation)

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

    def scores(self, inputs: Inputs) -> Tensor:
        if isinstance(inputs, Tensor):
            return torch.addmm(self.bias, inputs, self.weights.T)
        return (inputs @ self.weights.T).add_(self.bias)

    def __call__(self, inputs: Inputs) -> Tensor:
        return ACTIVATE[self.activation](self.scores(inputs))

    def reversed(self, activation: str) -> "Layer":
        """A copy that leads from the outputs to the inputs."""
        transposed = self.matrix.T
        return Layer(padded(*transposed.shape, like=transposed).copy_(transposed), activation)


def propagate(layers: Sequence[Layer], x: Inputs) -> Tensor:
    """The last layer's output. Rows go in blocks, so that the others' take little memory."""
    top, width = layers[-1].matrix, len(layers[-1].weights)
    require(len(x) * width * top.itemsize, x.device, "Use fewer samples at once")
    result = top.new_empty(len(x), width)
    rows = max(_CELLS_AT_ONCE // max(len(layer.weights) for layer in layers), 1)
    blocks: Sequence[Inputs] = x.split(rows)
    for block, place in zip(blocks, result.split(rows), strict=True):
        units = layers[0](block)
        for layer in layers[1:]:
            units = layer(units)
        place.copy_(units)
    return result
