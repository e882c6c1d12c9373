"""`tucker`: check the arguments, choose a start, sweep."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from os import PathLike
from typing import Any

import numpy as np
import torch

from warpfit.data.inputs import checks
from warpfit.data.inputs.arrays import like, times_power_of_two
from warpfit.data.inputs.source import Source
from warpfit.data.inputs.work import likely_sweeps
from warpfit.data.operands.make import make_operand
from warpfit.data.operands.protocols import TtmOperand
from warpfit.data.operands.sparse import NO_TUCKER
from warpfit.data.storage.checkpoint import checkpoint_for
from warpfit.decomposition import options
from warpfit.decomposition.tucker_init import begin, check_init, check_ranks, resume
from warpfit.decomposition.tucker_model import TuckerModel
from warpfit.decomposition.tucker_result import standard_form, without_idle_slices
from warpfit.ops.multilinear import converted, transposes
from warpfit.runtime.memory import require, working_on
from warpfit.runtime.precision import Precision
from warpfit.solvers.driver import Driver, warn_of_no_convergence
from warpfit.solvers.history import error_history
from warpfit.solvers.tucker.fit import Tucker
from warpfit.solvers.tucker.hooi import Hooi
from warpfit.solvers.tucker.ranks import bases_within
from warpfit.solvers.tucker.start import Ranks
from warpfit.solvers.tucker.sweeps import Sweeper, bytes_needed

_LEAST_ERROR = 20  # times the rounding error of the products
_USUAL_SWEEPS, _SLOWER = 20, 10  # a bound, or missing cells, take so many times as long


def tucker(
    x: Any,
    rank: int | Sequence[int | None] | None = None,
    *,
    rel_error: float | None = None,
    mask: Any = None,
    nonnegative: bool | Sequence[int | str] = False,
    center: int | str | None = None,
    scale: int | str | None = None,
    init: Any = "svd",
    max_iter: int = 1000,
    tol: float = 1e-6,
    dtype: Any = None,
    precision: Precision = "highest",
    device: str | torch.device = "auto",
    max_memory: int | str | None = None,
    checkpoint: str | PathLike[str] | None = None,
    random_state: int | np.random.Generator | np.random.RandomState | None = None,
    progress: bool | None = None,
    callback: Callable[[int, float], bool | None] | None = None,
) -> TuckerModel:
    """Decompose the tensor `x` into a small core times a factor along each mode.

    Args:
        x: dense or sparse, as for `cp`.
        rank: the core's size along every mode, or along each. None there leaves a mode alone.
        rel_error: in place of `rank`: choose ranks whose relative error is at most this.
        nonnegative: True for a non-negative core and factors, or the modes whose factors are.
        init: "svd", "random", a model, `(core, factors)` or a list of factors.

    The other arguments are those of `cp`, except that `mask` cannot be "stored".
    """
    source = Source(x, mask)
    shape, order, group = source.shape, len(source.shape), source.shards.group
    bounded = options.nonnegative_modes(nonnegative, source.names)
    if source.stored_only:
        raise ValueError(NO_TUCKER)
    if (rank is None) == (rel_error is None):
        raise ValueError("give either rank or rel_error, and not both")
    if rel_error is None:
        ranks = check_ranks(rank, shape)
        start = check_init(init, source, ranks) or init
    else:
        rel_error = _check_bound(rel_error, bounded, init)
    max_iter, tol = checks.at_least(max_iter, "max_iter", 1), checks.non_negative(tol, "tol")
    # Ranks that are yet to be chosen are taken to be an eighth of the sizes.
    guess = [size // 8 + 1 for size in shape] if rel_error else ranks
    sweeps = likely_sweeps(max_iter, tol, _USUAL_SWEEPS * (_SLOWER if bounded else 1))
    device = source.device_for(device, max(rank or 0 for rank in guess), sweeps, _SLOWER)
    placement = source.placement(dtype, device, precision, max_memory)
    rng = group.broadcast(checks.generator(random_state))
    standard = options.standard_for(center, scale, source.names, bounded)
    saving = checkpoint_for(
        checkpoint,
        group,
        random_state,
        method="Tucker",
        shape=shape,
        rank=None if rel_error else ranks,
        rel_error=rel_error,
        nonnegative=bounded,
        center=standard.center_mode,
        scale=standard.scale_mode,
        init=init if rel_error else start,
        max_iter=max_iter,
        tol=tol,
        dtype=placement.dtype,
        precision=precision,
    )
    driver = Driver(progress, callback, saving, group)

    with working_on(device), saving.resuming():
        workspace = partial(bytes_needed, ranks=guess)
        operand = make_operand(source, saving.adopt(placement, dtype), standard, workspace)
        options.warn_of_unseen_slices(operand, source, range(order))
        if rel_error is None:
            _require_room(operand, ranks, source.home)
        sweeper: Sweeper
        if saved := saving.resumed(operand):
            sweeper, filled = resume(operand, saved["core"], saved["factors"], bounded)
        elif rel_error is None:
            sweeper, filled = begin(operand, ranks, start, bounded, rng)
        else:
            sweeper, filled = _begin_within(operand, rel_error), operand
        if rel_error is not None:
            ranks = [None if factor is None else len(factor) for factor in sweeper.factors]
            _require_room(operand, ranks, source.home)
        method = Tucker(operand, filled, sweeper, max_iter, tol, driver.has_callback)
        (history,) = driver.fit(method, saved)

        core, factors = standard_form(operand, sweeper)
        if rel_error is not None:
            core, factors = without_idle_slices(core, factors)
        model = sweeper.core, sweeper.factors
        if history.loss < 1e4 * operand.noise:  # then rounding the model may show in its error
            wide = (device, torch.float64)
            model = core.to(*wide), transposes(converted(factors, *wide))
        loss = operand.tucker_residual(*model) / (operand.squared_norm or 1)
        if rel_error is not None and loss > rel_error**2:
            raise ValueError(
                f"rounding kept the error at {math.sqrt(loss):.3g}, above rel_error. Raise it, or "
                "use float64"
            )
        if operand.exponent and not times_power_of_two(core, operand.exponent).isfinite().all():
            raise ValueError("the core is too large for the dtype. Scale x down, or use float64")

    if tol > 0 and not (history.converged or driver.interrupted):
        warn_of_no_convergence("Tucker", max_iter)
    columns = [
        torch.eye(size, dtype=core.dtype, device=source.home) if factor is None else factor
        for factor, size in zip(factors, shape, strict=True)
    ]
    return TuckerModel(
        core=like(core, x),
        factors=[like(factor, x) for factor in columns],
        rel_error=math.sqrt(loss),
        history=error_history(loss, history.falls),
        n_iter=len(history.falls),
        converged=history.converged,
        mode_names=source.names,
        labels=source.labels,
        nonnegative=bounded,
        center=standard.center,
        scale=standard.scale,
        whole_modes=tuple(mode for mode in range(order) if ranks[mode] is None),
    )


def _check_bound(rel_error: Any, bounded: Sequence[int], init: Any) -> float:
    if not 0 < (bound := checks.non_negative(rel_error, "rel_error")) < 1:
        raise ValueError(f"rel_error must be between 0 and 1, not {rel_error}")
    if bounded or not (isinstance(init, str) and init == "svd"):
        raise ValueError("rel_error cannot go with nonnegative or init. Give a rank")
    return bound


def _begin_within(operand: TtmOperand, rel_error: float) -> Hooi:
    """Sweeps only lower the error from there."""
    if operand.missing:
        raise ValueError("rel_error cannot go with missing cells. Give a rank")
    if rel_error < (least := float(f"{_LEAST_ERROR * operand.noise:.1e}")):
        raise ValueError(f"rel_error must be at least {least:.1e} at this dtype and precision")
    allowed = (0.999 * rel_error - least / 2) ** 2 * operand.squared_norm
    reserve = partial(operand.budget.require, remedy="Raise rel_error, or use dtype='float32'")
    return Hooi(bases_within(operand, allowed, reserve), operand.squared_norm)


def _require_room(operand: TtmOperand, ranks: Ranks, home: torch.device | None) -> None:
    operand.budget.require(bytes_needed(operand, ranks), "Lower the ranks, or use dtype='float32'")
    cells = sum(size**2 for size, rank in zip(operand.shape, ranks, strict=True) if rank is None)
    remedy = "A mode that is left alone gets an identity matrix: give long modes a rank"
    with operand.shards.group.sharing_errors():
        require(cells * operand.dtype.itemsize, home or torch.device("cpu"), remedy)
