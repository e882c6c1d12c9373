"""The use of fitted components, which both NMF estimators share."""

from copy import copy
from typing import Any

import numpy as np
import scipy.sparse
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from warpfit.data.inputs import checks
from warpfit.data.inputs.arrays import as_array, float_type, like, to_tensor
from warpfit.data.inputs.checked import CheckedInput
from warpfit.data.storage.checkpoint import require_same
from warpfit.decomposition.options import warn_of_unseen_slices
from warpfit.estimators.base import Estimator
from warpfit.estimators.nmf.options import (
    as_result,
    nonnegative_factor,
    operand_of,
    source_of,
    warn_unless,
)
from warpfit.runtime.memory import require, working_on
from warpfit.runtime.precision import Precision
from warpfit.solvers.nmf.encode import encode
from warpfit.solvers.nmf.problem import Settings


class BaseNMF(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator):
    components_: np.ndarray
    n_components_: int
    dtype: Any
    precision: Precision
    verbose: int
    max_memory: int | str | None = None

    def _settings(self) -> Settings:
        raise NotImplementedError

    def _source(self, X: Any) -> CheckedInput:
        """Of a fit, which records the features only once it has succeeded."""
        source = source_of(X)
        copy(self)._check_features(X, source, reset=True)
        return source

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def _check_fitted_shapes(self) -> None:
        if self.components_.shape != (self.n_components_, self.n_features_in_):
            raise ValueError("its components do not match its sizes")

    def transform(self, X: Any) -> Any:
        """Find W for new samples, with the components fixed.

        It minimises the loss of the fit over each sample's observed cells. To project onto known
        components, assign them to the `components_` of a fitted estimator.

        Parameters
        ----------
        X : array or sparse matrix of shape (n_samples, n_features)
            Non-negative data from NumPy, SciPy, pandas, xarray, AnnData, torch or CuPy. NaN and
            the masked cells of a `numpy.ma` array are missing. The absent cells of a sparse matrix
            are zeros. The features are those of the fit, in the same order.

        Returns
        -------
        W : array of shape (n_samples, n_components)
            How much of each component each sample uses. It is dense: torch or CuPy, on the device
            of `X`, for such input, and otherwise NumPy.
        """
        check_is_fitted(self)
        self._check_features(X, source := source_of(X), reset=False)
        settings, rank = self._settings(), len(self.components_)
        sweeps = rank if settings.solver == "cd" else settings.likely_sweeps
        device = source.device_for(self._device_after_fit, rank, sweeps)
        # Users also set the components themselves, to project onto known ones.
        shape = (rank, source.shape[1])
        h = nonnegative_factor(self.components_, "components_", shape)
        dtype = self.dtype
        if (
            dtype is None
            and float_type(source.values) is None
            and as_array(self.components_, "components_").itemsize == 4
        ):
            dtype = "float32"  # however large the integers are
        require_same(source.shards.group, components_=h, dtype=self.dtype, **vars(settings))
        with working_on(device):
            placement = source.placement(dtype, device, self.precision, self.max_memory)
            operand = operand_of(source, placement, rank, settings)
            warn_of_unseen_slices(operand, source, [0])
            problem, fitted = encode(operand, settings, h.to(device), self._progress)
            warn_unless(fitted.converged, settings)
            return like(as_result(problem.in_users_units(fitted.factors[0], 0).T, operand.dtype), X)

    def inverse_transform(self, X: Any) -> Any:
        """Rebuild the data from W, as `X @ components_`.

        Parameters
        ----------
        X : array or sparse matrix of shape (n_samples, n_components)
            W, as `transform` returns it.

        Returns
        -------
        data : array of shape (n_samples, n_features)
            The model's value in every cell, the missing ones included. It is torch or CuPy for
            such input, and otherwise NumPy.
        """
        check_is_fitted(self)
        w = as_array(X.toarray() if scipy.sparse.issparse(X) else X, "X")
        rank, features = self.components_.shape
        if w.shape[-1:] != (rank,):
            raise ValueError(
                f"X must have {rank} columns, one a component, not shape {tuple(w.shape)}"
            )
        if isinstance(w, np.ndarray):
            return w @ self.components_
        dtype = checks.solver_dtype(w, None)
        require(
            w.numel() // rank * features * dtype.itemsize, w.device, "Take fewer samples at a time"
        )
        return like(w.to(dtype) @ to_tensor(self.components_, dtype, w.device), X)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = tags.input_tags.sparse = tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"] if self.dtype is None else []
        return tags
