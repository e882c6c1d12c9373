"""Turn the solver's Tucker model into the user's: order, signs and units."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from warpfit.data.inputs.arrays import like, times_power_of_two
from warpfit.data.inputs.checked import CheckedInput
from warpfit.data.operands.make.standardisation import Standardisation
from warpfit.data.operands.protocols import TtmOperand
from warpfit.decomposition.tucker_model import TuckerModel
from warpfit.ops.multilinear import Matrices, converted, transposes
from warpfit.solvers.history import error_history
from warpfit.solvers.tucker.fit import LossHistory
from warpfit.solvers.tucker.hooi import Hooi
from warpfit.solvers.tucker.sweeps import Sweeper

# With so few numbers the calls are the cost, and NumPy's are much cheaper.
_SMALL_MODEL = 1 << 13
_SMALL_RANK = 128  # whose eigenvectors the host finds sooner than a GPU


def _eigenvectors(symmetric: Any) -> Any:
    if isinstance(symmetric, np.ndarray):
        return np.linalg.eigh(symmetric)[1]
    placed = symmetric.cpu() if len(symmetric) <= _SMALL_RANK else symmetric
    return torch.linalg.eigh(placed).eigenvectors.to(symmetric.device)


def _standard_form(operand: TtmOperand, sweeper: Sweeper) -> tuple[Tensor, list[Tensor | None]]:
    """The core and `(size, rank)` factors, rounded to the operand's type, in its units.

    Along each mode the slices of the core fall in norm. For orthonormal factors they are also
    orthogonal. The largest entry of a factor's column is positive.
    """
    numbers = sum(part.numel() for part in (sweeper.core, *sweeper.factors) if part is not None)
    library: Any = np if numbers <= _SMALL_MODEL else torch

    def taken(part: Tensor) -> Any:
        return part.numpy(force=True) if library is np else part

    def given(part: Any) -> Tensor:
        return torch.as_tensor(part).to(operand.dtype).contiguous()

    core, factors = taken(sweeper.core), [*sweeper.factors]
    for mode, factor in enumerate(factors):
        if factor is None:
            continue
        rows = taken(factor * operand.missing.seen[mode] if operand.missing else factor)
        slices = core.swapaxes(mode, 0).reshape(len(rows), -1)
        places = library.arange(len(rows), device=rows.device)
        if isinstance(sweeper, Hooi):
            turn = _eigenvectors(-(slices @ slices.T)).T
        else:
            turn = places == library.argsort(-(slices**2).sum(1))[:, None]
            turn = library.asarray(turn, dtype=rows.dtype)
        rows = turn @ rows
        signs = 1 - 2 * (rows[places, abs(rows).argmax(1)] < 0)[:, None]
        core = (signs * turn @ slices).reshape(core.swapaxes(mode, 0).shape).swapaxes(0, mode)
        factors[mode] = given((signs * rows).T)
    return given(core), factors


def _without_idle_slices(core: Tensor, factors: Matrices) -> tuple[Tensor, list[Tensor | None]]:
    """In standard form, no more slices can be orthogonal than each has cells: the rest are zero."""
    ranks = [min(rank, core.numel() // rank) for rank in core.shape]
    columns = [
        f if f is None else f[:, :r].contiguous() for f, r in zip(factors, ranks, strict=True)
    ]
    return core[tuple(map(slice, ranks))].contiguous(), columns


def as_model(
    source: CheckedInput,
    operand: TtmOperand,
    sweeper: Sweeper,
    history: LossHistory,
    standard: Standardisation,
    nonnegative: tuple[int, ...],
    rel_error: float | None,
) -> TuckerModel:
    """`rel_error` is the user's bound, if that chose the ranks."""
    core, factors = _standard_form(operand, sweeper)
    if rel_error is not None:
        core, factors = _without_idle_slices(core, factors)
    model = sweeper.core, sweeper.factors
    if history.loss < 1e4 * operand.noise:  # then rounding the model may show in its error
        wide = (operand.device, torch.float64)
        model = core.to(*wide), transposes(converted(factors, *wide))
    loss = operand.tucker_residual(*model) / (operand.squared_norm or 1)
    if rel_error is not None and loss > rel_error**2:
        raise ValueError(
            f"rounding kept the error at {math.sqrt(loss):.3g}, above rel_error. Raise it, or use "
            "float64"
        )
    if operand.exponent and not times_power_of_two(core, operand.exponent).isfinite().all():
        raise ValueError("the core is too large for the dtype. Scale x down, or use float64")
    columns = [
        torch.eye(size, dtype=core.dtype, device=source.home) if factor is None else factor
        for factor, size in zip(factors, source.shape, strict=True)
    ]
    return TuckerModel(
        core=like(core, source.original),
        factors=[like(factor, source.original) for factor in columns],
        rel_error=math.sqrt(loss),
        history=error_history(loss, history.falls),
        n_iter=len(history.falls),
        converged=history.converged,
        mode_names=source.names,
        labels=source.labels,
        coords=source.coords,
        nonnegative=nonnegative,
        center=standard.center,
        scale=standard.scale,
        whole_modes=tuple(mode for mode, factor in enumerate(factors) if factor is None),
    )
