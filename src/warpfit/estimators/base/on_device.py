"""Estimators that hold their training data on one device, and predict in blocks."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from warpfit.data.inputs import checks
from warpfit.data.inputs.integers import IN_SQUARES
from warpfit.data.inputs.samples import Samples
from warpfit.estimators.base import Estimator, as_samples, check_seed
from warpfit.runtime.device import choose_device
from warpfit.runtime.memory import empty, working_on
from warpfit.runtime.precision import check_precision

# Puts a model on the device, and in the type, of a template tensor. Returns its function of a
# block of rows. The template is the first row, so it is `SparseRows` where they are.
Prepare = Callable[[Any], Callable[[Any], Tensor]]
_ON_HOST = torch.empty(0, device="cpu")


def auto_or(check: Callable[..., Any], value: Any, name: str, *limits: Any) -> Any:
    """None for "auto", and otherwise what `check` returns."""
    if isinstance(value, str):
        checks.one_of(value, name, ["auto"], "a number")
        return None
    return check(value, name, *limits)


def on_host(values: Tensor) -> np.ndarray:
    """A contiguous copy."""
    return empty(values.shape, _ON_HOST, values.dtype).copy_(values).numpy()


def require_shapes(
    name: str, arrays: Iterable[np.ndarray], shapes: Iterable[tuple[int, ...]]
) -> None:
    if (found := [array.shape for array in arrays]) != (expected := list(shapes)):
        raise ValueError(f"the shapes of {name} are {found}, not {expected}")


def prediction_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Float64 on a CPU, where a row's place in a SIMD loop would show in float32's rounding."""
    return torch.float64 if device.type == "cpu" else dtype


class DeviceEstimator(Estimator):
    """Fits within `_fitting`, and predicts through `_map_blocks`.

    A subclass is a dataclass whose fields are its parameters. That gives it the constructor that
    scikit-learn asks for, which names each parameter and only stores it.
    """

    _allows_nan = False
    _keeps_sparse = False  # whether its methods take `SparseRows` as well as tensors
    _widens_blocks = True  # for `prediction_dtype`, unless its frame does that on the way in
    _working_copies = 0  # of the training data, beside the one that is placed
    _integer_limit = IN_SQUARES  # beyond it, `dtype=None` is float64

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse, tags.input_tags.allow_nan = True, self._allows_nan
        return tags

    @property
    def _fitted_dtype(self) -> torch.dtype:
        raise NotImplementedError

    def _check_size(self, nbytes: int, device: torch.device) -> None:
        """A chance to refuse the data before it is copied."""

    def _samples(self, given: Any) -> Samples:
        return Samples(given, allow_nan=self._allows_nan, keep_sparse=self._keeps_sparse)

    @contextmanager
    def _fitting(self, X: Any, *, fresh: bool) -> Iterator[Any]:
        """Yields the data on its device. If the fit fails, the model is as it was before."""
        before = dict(vars(self))
        try:
            check_precision(self.precision)
            check_seed(self.random_state)  # also where this fit draws nothing
            samples = self._samples(given := as_samples(X))
            self._check_features(X, given, reset=fresh)
            dtype = (
                samples.dtype_for(self.dtype, self._integer_limit) if fresh else self._fitted_dtype
            )
            device = choose_device(self.device if fresh else self._device_after_fit, samples.home)
            self._check_size(samples.nbytes(dtype), device)
            with working_on(device):
                yield samples.rows(dtype, device, self._working_copies)
        except BaseException:
            self.__dict__ = before
            raise

    def _map_blocks(self, X: Any, prepare: Prepare, dtype: torch.dtype | None = None) -> Tensor:
        """Apply the model to `X` in blocks of rows. The result is on the device where `X` is."""
        check_is_fitted(self)
        self._check_features(X, given := as_samples(X), reset=False)
        samples = self._samples(given)
        dtype = dtype or self._fitted_dtype
        device = choose_device(self._device_after_fit, samples.home)
        wide = prediction_dtype(dtype, device)
        with working_on(device):
            function, parts = None, []
            for x in samples.blocks(dtype, device):
                function = function or prepare(x[:1].to(wide))
                part = function(x.to(wide) if self._widens_blocks else x)
                parts.append(
                    part.to(samples.home or "cpu", dtype if part.is_floating_point() else None)
                )
        result = torch.cat(parts) if len(parts) > 1 else parts[0]
        if result.is_floating_point() and not all(map(math.isfinite, result.aminmax())):
            raise ValueError("the model overflows on X. Scale X as the training data was scaled")
        return result


class DeviceTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, DeviceEstimator):
    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = [
            name for name in ("float64", "float32") if self.dtype is None or name in str(self.dtype)
        ]
        return tags
