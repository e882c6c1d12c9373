from dataclasses import replace
from os import PathLike
from typing import Any, Self

import torch
from torch import Tensor

from warpfit.data.inputs import checks
from warpfit.data.inputs.alignment import aligned_factor
from warpfit.data.inputs.arrays import like
from warpfit.data.inputs.source import Source
from warpfit.data.storage.checkpoint import checkpoint_for
from warpfit.decomposition.options import warn_of_unseen_slices
from warpfit.estimators.base import legacy_generator
from warpfit.estimators.nmf.base import NMFBase
from warpfit.estimators.nmf.options import (
    INITS,
    as_result,
    init_for,
    nonnegative_factor,
    operand_of,
    settings_of,
    warn_unless,
)
from warpfit.runtime.memory import working_on
from warpfit.runtime.precision import Precision
from warpfit.runtime.warning import warn
from warpfit.solvers.driver import Driver
from warpfit.solvers.nmf.encode import polished
from warpfit.solvers.nmf.fit import Nmf
from warpfit.solvers.nmf.problem import Problem, Settings


def _custom_start(W: Any, H: Any, rank: int | None, source: Source) -> list[Tensor]:
    if W is None or H is None:
        raise ValueError("init='custom' needs both W and H, as in fit_transform(X, W=W, H=H)")
    rank, shape = rank or len(checks.as_matrix(H, "H")), source.shape
    W, H = aligned_factor(W, source.labels[0], 0, "W"), aligned_factor(H, source.labels[1], 1, "H")
    w, h = (
        nonnegative_factor(W, "W", (shape[0], rank)),
        nonnegative_factor(H, "H", (rank, shape[1])),
    )
    if not (w.any() and h.any()):
        raise ValueError("W and H must each have a value above zero")
    return [w.T, h]


class NMF(NMFBase):
    """Non-negative matrix factorisation, X ≈ W @ components_, on a GPU or a CPU.

    It takes the parameters of `sklearn.decomposition.NMF`. X may be dense or sparse, and NaN is a
    missing cell. See docs/nmf.md.

    Args:
        solver: "cd" (HALS), "mu" (multiplicative) or "additive".
        step: The length of an additive update, from 0 to 2. At 1 it is the multiplicative one.
        n_init: Starts to fit side by side. The first follows `init`, and the best is kept.
        dtype: "float32" or "float64". None keeps float64, takes it for integers beyond 65,536,
            and makes all else float32.
        precision: "fast" gives up half of float32's digits on a GPU.
        device: "auto", "cpu", "cuda" or "cuda:N".
        max_memory: The most to allocate, such as "4GB". Dense data that does not fit is streamed.
        checkpoint: A file to save the fit in at intervals. If it exists, the fit goes on from it.
    """

    _fitted = ("components_", "n_components_", "n_features_in_", "n_iter_", "reconstruction_err_")

    def __init__(
        self,
        n_components: int | str | None = "auto",
        *,
        init: str | None = None,
        solver: str = "cd",
        beta_loss: str | float = "frobenius",
        tol: float = 1e-4,
        max_iter: int = 200,
        random_state: Any = None,
        alpha_W: float = 0.0,
        alpha_H: float | str = "same",
        l1_ratio: float = 0.0,
        verbose: int = 0,
        shuffle: bool = False,
        step: float = 1.5,
        n_init: int = 1,
        dtype: Any = None,
        precision: Precision = "highest",
        device: str | torch.device = "auto",
        max_memory: int | str | None = None,
        checkpoint: str | PathLike[str] | None = None,
    ) -> None:
        self.n_components, self.init, self.n_init = n_components, init, n_init
        self.solver, self.beta_loss, self.step, self.shuffle = solver, beta_loss, step, shuffle
        self.tol, self.max_iter, self.random_state = tol, max_iter, random_state
        self.alpha_W, self.alpha_H, self.l1_ratio = alpha_W, alpha_H, l1_ratio
        self.dtype, self.precision, self.device, self.verbose = dtype, precision, device, verbose
        self.max_memory, self.checkpoint = max_memory, checkpoint

    def _settings(self) -> Settings:
        alpha_W = checks.non_negative(self.alpha_W, "alpha_W")
        same = isinstance(self.alpha_H, str) and checks.one_of(
            self.alpha_H, "alpha_H", ["same"], "a number"
        )
        alpha_H = alpha_W if same else checks.non_negative(self.alpha_H, "alpha_H")
        if checks.non_negative(self.l1_ratio, "l1_ratio") > 1:
            raise ValueError(f"l1_ratio must be from 0 to 1, not {self.l1_ratio}")
        return replace(
            settings_of(self.solver, self.beta_loss, self.tol, self.max_iter, self.step),
            alphas=(alpha_W, alpha_H),
            l1_ratio=float(self.l1_ratio),
            shuffle=checks.flag(self.shuffle, "shuffle"),
        )

    def _start(self, W: Any, H: Any, source: Source) -> tuple[int, str | list[Tensor]]:
        """The rank, and a method or the user's factors."""
        shape = source.shape
        rank = None if self.n_components == "auto" else shape[1]
        if self.n_components not in ("auto", None):
            rank = checks.at_least(self.n_components, "n_components", 1)
        if checks.one_of(self.init, "init", [*INITS, "custom"]) == "custom":
            start = _custom_start(W, H, rank, source)
            return len(start[1]), start
        if W is not None or H is not None:
            warn("W and H are ignored unless init='custom'", RuntimeWarning)
        if self.init == "nndsvd" and self.solver != "cd":
            warn(f"solver {self.solver!r} cannot move the zeros of init='nndsvd'. Use 'nndsvda'")
        rank = rank or shape[1]
        return rank, init_for(self.init, rank, shape)

    def fit(self, X: Any, y: Any = None, W: Any = None, H: Any = None) -> Self:
        """Learn the components of `X (samples, features)`. `W` and `H` are for `init="custom"`."""
        self._fit(X, W, H)
        return self

    def fit_transform(self, X: Any, y: Any = None, W: Any = None, H: Any = None) -> Any:
        """The same, and return W: torch or CuPy for such input, and otherwise NumPy."""
        return like(self._fit(X, W, H), X)

    def _fit(self, X: Any, W: Any, H: Any) -> Tensor:
        settings, n_init, source = self._settings(), checks.starts(self.n_init), self._source(X)
        (rank, init), group = self._start(W, H, source), source.shards.group
        rng = group.broadcast(legacy_generator(self.random_state))
        device = source.device_for(self.device, rank, n_init * settings.likely_sweeps)
        placement = source.placement(self.dtype, device, self.precision, self.max_memory)
        saving = checkpoint_for(
            self.checkpoint,
            group,
            self.random_state,
            method="NMF",
            shape=source.shape,
            n_components=rank,
            init=init,
            n_init=n_init,
            **vars(settings),
            dtype=placement.dtype,
            precision=self.precision,
        )
        with working_on(device), saving.resuming():
            operand = operand_of(source, saving.adopt(placement, self.dtype), rank, settings)
            warn_of_unseen_slices(operand, source, [0, 1])
            problem = Problem(operand, settings, None if isinstance(init, str) else init[1])
            method, driver = (
                Nmf(problem, rank, n_init, init, rng),
                Driver(self._progress, None, saving, group),
            )
            (best,) = driver.fit(method, saving.resumed(operand))
            (w, h), divergence = polished(problem, best, self._progress)
            w = as_result(problem.in_users_units(w, 0).T, operand.dtype)
            h = as_result(problem.in_users_units(h, 1), operand.dtype)
        self._note_features(X, source, reset=True)
        self.components_, self.n_components_ = h.numpy(force=True), rank
        self.n_iter_, self.reconstruction_err_ = best.n_iter, problem.error(divergence)
        if any(settings.alphas) and operand.squared_norm and not w.any():
            warn("the penalties made every component zero. Lower alpha_W and alpha_H")
        else:
            warn_unless(best.converged, settings)
        return w
