"""What `NMF`, `SemiSupervisedNMF` and `consensus_nmf` share: options, and the use of a fitted H."""

import math
import warnings
from numbers import Integral, Real
from typing import Any

import numpy as np
import scipy.sparse
import torch
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from warpfit.data import checks
from warpfit.data.arrays import as_array, like, to_tensor
from warpfit.data.labels import labels_of
from warpfit.data.operand import Operand
from warpfit.data.source import Source
from warpfit.decomposition.options import init_array, warn_of_unseen_slices
from warpfit.estimators.base import Estimator
from warpfit.runtime.memory import require, working_on
from warpfit.runtime.precision import Precision, check_precision
from warpfit.solvers.nmf.encode import encode
from warpfit.solvers.nmf.problem import Settings

INITS = (None, "random", "nndsvd", "nndsvda", "nndsvdar")
_BETAS = {"frobenius": 2.0, "kullback-leibler": 1.0, "itakura-saito": 0.0}


def beta_of(beta_loss: Any) -> float:
    if isinstance(beta_loss, Real) and math.isfinite(beta_loss):
        # The formula for any β divides by β(β − 1), and a grid of steps of 0.1 misses 1 narrowly.
        whole = round(beta := float(beta_loss))
        return float(whole) if abs(beta - whole) < 1e-5 else beta
    return _BETAS[checks.one_of(beta_loss, "beta_loss", [*_BETAS], "a number")]


def settings_of(solver: Any, beta_loss: Any, tol: Any, max_iter: Any, step: Any = 1) -> Settings:
    beta = beta_of(beta_loss)
    allowed = {"cd": beta == 2, "mu": True, "additive": beta in (1, 2)}
    if not allowed[checks.one_of(solver, "solver", [*allowed])]:
        raise ValueError(f"solver {solver!r} cannot take beta_loss={beta_loss!r}. Use solver='mu'")
    if not 0 < checks.non_negative(step, "step") < 2:
        raise ValueError(f"step must be above 0 and below 2, not {step}")
    tol, max_iter = checks.non_negative(tol, "tol"), checks.at_least(max_iter, "max_iter", 1)
    return Settings(solver, beta, tol, max_iter, float(step))


def init_for(init: str | None, rank: int, shape: tuple[int, ...]) -> str:
    if init is None:
        return "nndsvda" if rank <= min(shape) else "random"
    if init != "random" and rank > min(shape):
        raise ValueError(
            f"init={init!r} gives at most {min(shape)} components for data of shape {shape}, not "
            f"{rank}. Use fewer, or init='random'"
        )
    return init


def operand_of(source: Source, dtype: Any, device: torch.device, precision: Precision) -> Operand:
    check_precision(precision)
    return source.operand(checks.solver_dtype(source.values, dtype), device, precision, None)


def warn_of_no_convergence(settings: Settings) -> None:
    if settings.tol:
        message = f"NMF did not converge in {settings.max_iter} iterations. Raise max_iter or tol"
        warnings.warn(message, ConvergenceWarning, stacklevel=4)


def nonnegative_factor(factor: Any, name: str, shape: tuple[int, int]) -> Tensor:
    """In float64 on the host. Do not write to it."""
    if ((values := init_array(factor, name, shape)) < 0).any():
        raise ValueError(f"{name} must have no negative value")
    return values


def as_result(factor: Tensor, dtype: torch.dtype) -> Tensor:
    narrow = factor.to(dtype).contiguous()
    if not narrow.isfinite().all():
        raise ValueError("the result is too large for its type. Scale the data, or use float64")
    return narrow


class NMFBase(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator):
    components_: np.ndarray
    n_components_: int
    dtype: Any
    precision: Precision
    verbose: int

    def _settings(self) -> Settings:
        raise NotImplementedError

    @property
    def _progress(self) -> bool | None:
        if not isinstance(self.verbose, (Integral, np.bool_)):
            raise TypeError(f"verbose must be a whole number, not {self.verbose!r}")
        return bool(self.verbose > 0) if self.verbose else None

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def _check_fitted_shapes(self) -> None:
        if self.components_.shape != (self.n_components_, self.n_features_in_):
            raise ValueError("its components do not match its sizes")

    def transform(self, X: Any) -> Any:
        """W for new samples, with the components fixed. NaN is left out."""
        source = Source(self._new_samples(X), None, "X", signed=False)
        device, settings = self._device_after_fit(source.home), self._settings()
        with working_on(device):
            operand = operand_of(source, self.dtype, device, self.precision)
            warn_of_unseen_slices(operand, labels_of(X, 2)[1], [0], "X")
            # Users also set the components themselves, to project onto known ones.
            h = nonnegative_factor(
                self.components_, "components_", (len(self.components_), source.shape[1])
            ).to(device)
            problem, fitted = encode(operand, settings, h, self._progress)
            if not fitted.converged:
                warn_of_no_convergence(settings)
            return like(as_result(problem.in_users_units(fitted.factors[0], 0).T, operand.dtype), X)

    def inverse_transform(self, X: Any) -> Any:
        """The data that the usages `X` stand for: `X @ components_`."""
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
        tags.transformer_tags.preserves_dtype = [] if self.dtype else ["float64", "float32"]
        return tags
