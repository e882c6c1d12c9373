"""The arguments and warnings that `NMF`, `SemiSupervisedNMF` and `consensus_nmf` share."""

import math
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from warpfit.data.inputs import checks
from warpfit.data.inputs.checked import CheckedInput, Placement
from warpfit.data.inputs.disk import DiskArray
from warpfit.data.inputs.disk_matrix import DiskMatrix, contents_of
from warpfit.data.inputs.labels import labels_of
from warpfit.data.inputs.shards import is_sharded
from warpfit.data.inputs.wrappers import Labelled
from warpfit.data.operands.make import make_operand
from warpfit.data.operands.protocols import NmfOperand
from warpfit.decomposition.options import init_array
from warpfit.estimators.base import as_samples
from warpfit.solvers.driver import warn_of_no_convergence
from warpfit.solvers.nmf.problem import Settings
from warpfit.solvers.nmf.steps import bytes_needed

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


def source_of(x: Any, name: str = "X") -> CheckedInput:
    """As scikit-learn takes samples, but an HDF5 data set or a shard is left where it is."""
    named = labels_of(x, 2)
    if not (is_sharded(x := contents_of(x, name)) or isinstance(x, (DiskArray, DiskMatrix))):
        x = as_samples(x, name)
    elif x.ndim != 2:
        raise ValueError(f"{name} must be samples x features, but has shape {tuple(x.shape)}")
    return CheckedInput(Labelled(x, *named), None, name, signed=False)


def operand_of(
    source: CheckedInput, placement: Placement, rank: int, settings: Settings, columns: int = 0
) -> NmfOperand:
    """`columns` are the components of all the starts, if there are many."""
    workspace = partial(bytes_needed, rank=rank, models=1, settings=settings)
    return make_operand(source, placement, None, workspace, columns if settings.beta == 2 else 0)


def warn_unless(converged: bool, settings: Settings) -> None:
    if settings.tol and not converged:
        warn_of_no_convergence("NMF", settings.max_iter, "iterations")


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
