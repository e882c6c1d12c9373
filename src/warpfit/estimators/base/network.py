"""What the neural estimators share: their options, and layers to and from NumPy."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from warpfit.data.inputs import checks
from warpfit.data.inputs.integers import EXACT
from warpfit.estimators.base.on_device import DeviceEstimator, on_host, require_shapes
from warpfit.ops.layers.passes import MOMENTS
from warpfit.ops.layers.sparse import Inputs
from warpfit.ops.sparse_rows import SparseRows
from warpfit.solvers.networks.layer import Layer, copy_to
from warpfit.solvers.networks.steps import Optimiser

HIDDEN_ACTIVATIONS = ("identity", "logistic", "tanh", "relu")


def _is_list(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str)


def hidden_widths(sizes: Any, least: int = 0) -> list[int]:
    sizes = list(sizes) if _is_list(sizes) else [sizes]
    if len(sizes) < least:
        raise ValueError("hidden_layer_sizes must have at least one layer")
    return [checks.at_least(size, "each of hidden_layer_sizes", 1) for size in sizes]


def for_each_layer(value: Any, name: str, choices: Sequence[Any], count: int) -> list[Any]:
    """A choice for each hidden layer, from one for all or from a list."""
    if not _is_list(value):
        return [
            checks.one_of(value, name, choices, "a list with one for each hidden layer")
        ] * count
    if len(values := list(value)) != count:
        raise ValueError(f"{name} has {len(values)} choices, but there are {count} hidden layers")
    return [checks.one_of(choice, f"each of {name}", choices) for choice in values]


def restore_moments(
    optimiser: Optimiser, moments: list[np.ndarray], steps: int, layers: list[Layer]
) -> None:
    """Resume the optimiser from saved moments, unless they are another solver's."""
    if moments and len(moments[0]) == MOMENTS[optimiser.rule.kind]:
        optimiser.steps = steps
        for i, (layer, values) in enumerate(zip(layers, moments, strict=True)):
            copy_to(optimiser.moments_for(i, layer, values.shape[1]), values)


def moments_on_host(moments: Tensor) -> np.ndarray:
    """In the order in which they lie, since transposing many is slow."""
    return on_host(moments) if moments.stride(2) == 1 else on_host(moments.mT).swapaxes(1, 2)


class BaseNetwork(DeviceEstimator):
    coefs_: list[np.ndarray]
    intercepts_: list[np.ndarray]
    _integer_limit = EXACT

    def _weights_and_biases(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Each layer's weights and biases."""
        return self.coefs_, self.intercepts_

    @property
    def _fitted_dtype(self) -> torch.dtype:
        return checks.solver_dtype(self._weights_and_biases()[0][0], None)

    def _layers(self, activations: Sequence[str], template: Inputs) -> list[Layer]:
        """The first layers on the device of `template`: as many as there are `activations`."""
        parts = zip(self.coefs_, self.intercepts_, activations, strict=False)
        sparse = isinstance(template, SparseRows)
        return [
            Layer.of(*part, template, by_inputs=sparse and not i) for i, part in enumerate(parts)
        ]

    def _store_layers(self, layers: list[Layer]) -> None:
        self.coefs_ = [on_host(layer.weights.T) for layer in layers]
        self.intercepts_ = [on_host(layer.bias) for layer in layers]

    def _check_fitted_shapes(self) -> None:
        weights, biases = self._weights_and_biases()
        require_shapes("the weights", weights, pairwise([self.n_features_in_, *map(len, biases)]))
