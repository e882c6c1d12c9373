"""What the neural estimators share: their options, their data, and layers to and from NumPy."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from sklearn.utils import Tags
from torch import Tensor

from warpfit.data import checks
from warpfit.data.samples import Samples
from warpfit.estimators.base import Estimator, as_samples
from warpfit.nn.layer import Layer
from warpfit.nn.steps import Optimiser
from warpfit.ops.layers.passes import MOMENTS, padded
from warpfit.runtime.device import choose_device
from warpfit.runtime.memory import working_on
from warpfit.runtime.precision import Precision, check_precision

HIDDEN_ACTIVATIONS = ("identity", "logistic", "tanh", "relu")
# Gives a function of a block of rows, for tensors like its argument.
Prepare = Callable[[Tensor], Callable[[Tensor], Tensor]]


def _is_list(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str)


def widths_of(sizes: Any, least: int = 0) -> list[int]:
    sizes = list(sizes) if _is_list(sizes) else [sizes]
    if len(sizes) < least:
        raise ValueError("hidden_layer_sizes must have at least one layer")
    return [checks.at_least(size, "each of hidden_layer_sizes", 1) for size in sizes]


def for_each_layer(value: Any, name: str, choices: Sequence[Any], count: int) -> list[Any]:
    """From one choice for all hidden layers, or a list."""
    if not _is_list(value):
        return [
            checks.one_of(value, name, choices, "a list with one for each hidden layer")
        ] * count
    if len(values := list(value)) != count:
        raise ValueError(f"{name} has {len(values)} choices, but there are {count} hidden layers")
    return [checks.one_of(choice, f"each of {name}", choices) for choice in values]


def auto_or(check: Callable[..., Any], value: Any, name: str, *limits: Any) -> Any:
    """None for "auto"."""
    if isinstance(value, str):
        checks.one_of(value, name, ["auto"], "a number")
        return None
    return check(value, name, *limits)


def on_host(values: Tensor) -> np.ndarray:
    return values.to("cpu", copy=True, memory_format=torch.contiguous_format).numpy()


def restore_moments(optimiser: Optimiser, moments: list[np.ndarray], steps: int, x: Tensor) -> None:
    """Those of another solver are of no use."""
    if moments and len(moments[0]) == MOMENTS[optimiser.rule.kind]:
        optimiser.steps = steps
        for place, values in enumerate(moments):
            optimiser.moments[place] = padded(*values.shape, like=x).copy_(torch.tensor(values))


def require_shapes(
    name: str, arrays: Iterable[np.ndarray], shapes: Iterable[tuple[int, ...]]
) -> None:
    if (found := [array.shape for array in arrays]) != (expected := list(shapes)):
        raise ValueError(f"the shapes of {name} are {found}, not {expected}")


class Network(Estimator):
    coefs_: list[np.ndarray]
    intercepts_: list[np.ndarray]
    n_features_in_: int
    dtype: Any
    precision: Precision
    random_state: Any
    _allows_nan = False

    def _keep_parameters(self, arguments: dict[str, Any]) -> None:
        """From the `locals()` of a constructor."""
        for name in arguments.keys() - {"self"}:
            setattr(self, name, arguments[name])

    def _stack(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Each layer's weights and biases."""
        return self.coefs_, self.intercepts_

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse, tags.input_tags.allow_nan = True, self._allows_nan
        return tags

    @property
    def _fitted_dtype(self) -> torch.dtype:
        return checks.solver_dtype(self._stack()[0][0], None)

    @contextmanager
    def _fitting(self, X: Any, *, fresh: bool) -> Iterator[Tensor]:
        """Yields the data on its device. If the fit fails, the model is as it was before."""
        before = dict(vars(self))
        try:
            check_precision(self.precision)
            samples = Samples(given := as_samples(X), allow_nan=self._allows_nan)
            self._note_features(X, given, reset=fresh)
            dtype = checks.solver_dtype(samples.values, self.dtype) if fresh else self._fitted_dtype
            home = samples.home
            device = choose_device(self.device, home) if fresh else self._device_after_fit(home)
            with working_on(device):
                yield samples.place(dtype, device)
        except BaseException:
            self.__dict__ = before
            raise

    def _mapped(self, X: Any, prepare: Prepare, dtype: torch.dtype | None = None) -> Tensor:
        """On the device where `X` is."""
        samples = Samples(self._new_samples(X), allow_nan=self._allows_nan)
        dtype, device = dtype or self._fitted_dtype, self._device_after_fit(samples.home)
        # A CPU rounds differently at the end of a vector loop, so a row's place would show.
        wide = torch.float64 if device.type == "cpu" else dtype
        with working_on(device):
            function = prepare(torch.empty(0, dtype=wide, device=device))
            blocks = samples.blocks(dtype, device)
            parts = [function(x.to(wide)).to(samples.home or "cpu", dtype) for x in blocks]
        result = torch.cat(parts) if len(parts) > 1 else parts[0]
        if not torch.stack(result.aminmax()).isfinite().all():
            raise ValueError("the network overflows on X. Scale X as the training data was scaled")
        return result

    def _layers(self, activations: Sequence[str], template: Tensor) -> list[Layer]:
        """As many as there are `activations`."""
        parts = zip(self.coefs_, self.intercepts_, activations, strict=False)
        return [Layer.of(*part, template) for part in parts]

    def _keep_layers(self, layers: list[Layer]) -> None:
        self.coefs_ = [on_host(layer.weights.T) for layer in layers]
        self.intercepts_ = [on_host(layer.bias) for layer in layers]

    def _check_fitted_shapes(self) -> None:
        weights, biases = self._stack()
        require_shapes("the weights", weights, pairwise([self.n_features_in_, *map(len, biases)]))
