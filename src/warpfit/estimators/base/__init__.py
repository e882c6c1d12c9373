"""What every estimator does with its input and its device."""

from collections.abc import Callable
from numbers import Integral
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import scipy.sparse
import torch
from sklearn.base import BaseEstimator
from sklearn.utils import check_array, check_random_state
from sklearn.utils.validation import validate_data

from warpfit.data.inputs import checks
from warpfit.data.inputs.alignment import first_swap, order_of
from warpfit.data.inputs.arrays import as_array
from warpfit.data.inputs.labels import default_axes, labels_along
from warpfit.data.inputs.sparse import is_sparse
from warpfit.data.inputs.wrappers import is_instance, unwrapped
from warpfit.runtime.device import is_present
from warpfit.runtime.warning import keeping_filters


def is_plain(x: Any) -> bool:
    """Whether `check_array`, which is slow on small arrays, would leave it as it is."""
    return type(x) is np.ndarray and x.dtype.kind in "biuf" and x.size > 0


def as_samples(x: Any, name: str = "X") -> Any:
    """A matrix of samples × features, uncopied where it can be. Masked cells become NaN."""
    if is_plain(x) and x.ndim == 2:
        return x
    if np.ma.isMaskedArray(x := unwrapped(x, name)) and np.ma.is_masked(x):
        x = np.ma.filled(x.astype(np.result_type(x, np.float32)), np.nan)
    if is_instance(x, "pandas", "DataFrame") and not all(t.kind == "O" for t in x.dtypes):
        x = as_array(x, name)  # whose error names a column of text
    if isinstance(x, torch.Tensor) and not is_sparse(x):
        x = as_array(x, name)  # which refuses a DTensor
    if not (is_sparse(x) or isinstance(x, torch.Tensor) or is_instance(x, "cupy", "ndarray")):
        with keeping_filters():
            x = check_array(x, ensure_all_finite=False, input_name=name)
    if len(x.shape) != 2:
        raise ValueError(f"{name} must be samples x features, but has shape {tuple(x.shape)}")
    return x


def check_seed(random_state: Any) -> None:
    """Refuse what `wf.cp` refuses, in its words, and draw nothing."""
    is_usual = random_state is None or (type(random_state) is int and random_state >= 0)
    if not (is_usual or isinstance(random_state, np.random.RandomState)):
        checks.generator(random_state)


class _Unseeded(np.random.bit_generator.ISeedSequence):
    """`RandomState(seed)` first draws a state from entropy, which is two thirds of its time."""

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> np.ndarray:
        return np.zeros(n_words, dtype)


def legacy_generator(random_state: Any) -> np.random.RandomState:
    """The generator that scikit-learn would use, so that a seed means the same here."""
    check_seed(random_state)
    if isinstance(random_state, np.random.Generator):
        return np.random.RandomState(random_state.bit_generator)
    if isinstance(random_state, Integral) and int(random_state) >= 2**32:  # too wide for it
        return np.random.RandomState(np.random.MT19937(int(random_state)))
    if not isinstance(random_state, Integral):
        return check_random_state(random_state)
    generator = np.random.RandomState(np.random.MT19937(_Unseeded()))  # type: ignore[arg-type]
    generator.seed(int(random_state))
    return generator


class Estimator(BaseEstimator):
    """The base of every estimator: feature names, progress, and what `wf.save` asks for."""

    device: str | torch.device
    verbose: int
    # What a fit always sets, and a saved file must hold.
    _fitted_attributes: ClassVar[tuple[str, ...]]
    # The features' labels, if scikit-learn ignores them, as it does numbers and dates.
    _feature_labels: np.ndarray | None = None
    # Set by a model that prepares this one's input. It sees X, and X as samples, until a new fit.
    _input_check: Callable[[Any, Any], None] | None = None

    @property
    def _progress(self) -> bool | None:
        if not isinstance(self.verbose, (Integral, np.bool_)):
            raise TypeError(f"verbose must be a whole number, not {self.verbose!r}")
        return bool(self.verbose > 0) if self.verbose else None

    def _check_fitted_shapes(self) -> None:
        """Raise ValueError if loaded attributes do not belong together."""
        raise NotImplementedError

    def _check_savable(self) -> None:
        """Raise TypeError if a file could not hold the model."""

    def _check_features(self, X: Any, samples: Any, *, reset: bool) -> None:
        """Record the number and names of the features, or compare them with those of the fit."""
        if self._input_check and reset:
            del self._input_check
        elif self._input_check:
            self._input_check(X, samples)
        has_no_names = is_plain(X) or scipy.sparse.issparse(X)
        if has_no_names and not reset and self._is_unnamed(X.shape[1]):
            return None
        if has_no_names and reset:
            self.__dict__.pop("feature_names_in_", None)
            self.n_features_in_, self._feature_labels = X.shape[1], None
            return None
        named, labels = X, labels_along(X, 1)
        if not hasattr(X, "columns"):
            named = np.empty((0, samples.shape[1]))
            if labels is not None and labels.dtype.kind == "U" and not pd.Index(labels).is_unique:
                return self._note_repeated_names(labels, reset=reset)
            if labels is not None:
                named = pd.DataFrame(named, columns=labels)
        with keeping_filters():
            validate_data(self, named, reset=reset, skip_check_array=True)
        if reset:
            self._feature_labels = None if hasattr(self, "feature_names_in_") else labels
        elif self._feature_labels is not None:
            self._check_column_order(X, "X")

    def _is_unnamed(self, features: int) -> bool:
        """Whether the fit had so many features, with no names."""
        known = getattr(self, "n_features_in_", None)
        return features == known and not hasattr(self, "feature_names_in_")

    def _note_repeated_names(self, names: np.ndarray, *, reset: bool) -> None:
        """Gene symbols often repeat, which scikit-learn refuses."""
        if reset:
            self.n_features_in_, self.feature_names_in_ = len(names), names.astype(object)
            self._feature_labels = None
        elif hasattr(self, "feature_names_in_"):
            order_of(names, self.feature_names_in_.astype(str), "along its features, X")
        if len(names) != self.n_features_in_:
            raise ValueError(f"X has {len(names)} features, but the fit had {self.n_features_in_}")

    def _check_column_order(self, x: Any, name: str) -> None:
        """Refuse the fit's labels in another order. Unrelated labels are matched by position."""
        known = getattr(self, "feature_names_in_", self._feature_labels)
        if 1 not in default_axes(x) and (swap := first_swap(labels_along(x, 1), known)):
            raise ValueError(
                f"{name} has the fit's columns in another order: {swap[1]} stands before "
                f"{swap[0]}. Put them in the order of the fit"
            )

    @property
    def _device_after_fit(self) -> str | torch.device:
        """A fitted model also works on a machine that lacks its GPU."""
        return self.device if is_present(self.device) else "auto"
