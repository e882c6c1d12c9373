"""`cp`: check the arguments, fit the restarts, return the best."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any

import numpy as np
import torch

from warpfit.data.inputs import checks
from warpfit.data.inputs.labels import mode_set
from warpfit.data.inputs.source import Source
from warpfit.data.inputs.work import likely_sweeps
from warpfit.data.operands.make import make_operand
from warpfit.data.storage.checkpoint import checkpoint_for
from warpfit.decomposition import options
from warpfit.decomposition.cp_init import check_init, update_order
from warpfit.decomposition.cp_model import CPModel
from warpfit.decomposition.cp_result import as_model, warn_if_degenerate
from warpfit.runtime.memory import working_on
from warpfit.runtime.precision import Precision
from warpfit.solvers.als.search import least_workspace, search
from warpfit.solvers.als.settings import Settings
from warpfit.solvers.als.updates import updates_for
from warpfit.solvers.driver import Driver, warn_of_no_convergence


def cp(
    x: Any,
    rank: int,
    *,
    n_init: int = 1,
    ridge: float = 0,
    fixed_modes: Sequence[int | str] = (),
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
) -> CPModel:
    """Decompose the tensor `x` into `rank` weighted outer products.

    Args:
        x: NumPy, pandas, xarray, AnnData, pyttb, torch or CuPy, dense or sparse, with at least 2
            modes. NaN and the masked cells of `numpy.ma` are missing. It may also be a memory map,
            an HDF5 data set or a sharded DTensor: see docs/large.md.
        rank: the number of components.
        n_init: how many starts are fitted side by side. The best is returned.
        ridge: adds `ridge * sum(weights**2)` to the squared error. It has no unit. With 0, a model
            that runs away in missing cells is fitted again under a ridge, which it then reports.
        fixed_modes: modes, by number or name, whose factors stay as `init` has them.
        mask: False where a cell is missing; or "stored" if a sparse tensor's absent cells are. A
            mask or an `init` with labels is put in the order of the labels of `x`.
        nonnegative: True, or the modes whose factors must not be negative.
        center, scale: a mode's number or name. Each slice along it, such as a gene, has its mean
            taken off, or is divided by its root mean square.
        init: the first start: "svd", "random", a model, `(weights, factors)` or a list of
            factors. Further starts are random.
        max_iter: the most sweeps. Reaching it gives scikit-learn's `ConvergenceWarning`.
        tol: stop when the error falls by less than `tol` times itself a sweep. With 0, exactly
            `max_iter` sweeps run.
        dtype: "float32" or "float64". None keeps float64, takes it for integers beyond 65,536, and
            makes all else float32.
        precision: "highest", "high" or "fast", for float32 on a GPU.
        device: "cpu", "cuda" or "cuda:N". "auto" is where a torch or CuPy input lives; for
            other input, the GPU if there is one, unless the job is too small to repay waking it.
        max_memory: the most to allocate, in bytes or as a string such as "4GB". Dense data that
            does not fit is streamed. None is what the device has free.
        checkpoint: a file to save the fit in at intervals. If it exists, the fit goes on from it.
        random_state: gives the same starts on every device.
        progress: whether to show a bar. None shows it for long fits at a terminal.
        callback: called as `callback(n_iter, rel_error)` every few sweeps, with the lowest
            error so far. Returning True stops the fit.
    """
    source = Source(x, mask)
    shape, group = source.shape, source.shards.group
    rank, n_init = checks.at_least(rank, "rank", 1), checks.starts(n_init)
    bounded = options.nonnegative_modes(nonnegative, source.names)
    fixed = mode_set(fixed_modes, source.names, "fixed_modes")
    max_iter, tol = checks.at_least(max_iter, "max_iter", 1), checks.non_negative(tol, "tol")
    ridge, rng = (
        checks.non_negative(ridge, "ridge"),
        group.broadcast(checks.generator(random_state)),
    )
    device = source.device_for(device, rank, n_init * likely_sweeps(max_iter, tol))
    placement = source.placement(dtype, device, precision, max_memory)
    standard = options.standard_for(center, scale, source.names, bounded)

    with working_on(device):
        given = check_init(init, source, rank, fixed)
        start, modes = given or init, update_order(shape, fixed, given)
        saving = checkpoint_for(
            checkpoint,
            group,
            random_state,
            method="CP",
            shape=shape,
            rank=rank,
            n_init=n_init,
            ridge=ridge,
            fixed_modes=sorted(fixed),
            nonnegative=bounded,
            center=standard.center_mode,
            scale=standard.scale_mode,
            init=start,
            max_iter=max_iter,
            tol=tol,
            dtype=placement.dtype,
            precision=precision,
        )
        driver, updates = (
            Driver(progress, callback, saving, group),
            updates_for(len(shape), bounded),
        )
        settings = Settings(modes, max_iter, tol, ridge, updates, driver.has_callback)

        workspace = partial(least_workspace, rank=rank, init=start, settings=settings)
        operand = make_operand(source, saving.adopt(placement, dtype), standard, workspace)
        options.warn_of_unseen_slices(operand, source, sorted(modes))

        # With missing cells the squared error has fewer terms, so the penalty shrinks with it.
        share = operand.missing.observed_share if operand.missing else 1
        settings = replace(settings, ridge=ridge * share)
        with saving.resuming():
            fits, used_ridge = search(operand, rank, n_init, start, settings, rng, driver)

        model = as_model(
            source, operand, fits, settings, given, standard, ridge or used_ridge / share
        )
        warn_if_degenerate(operand, fits[0])
    if tol > 0 and not (model.converged or driver.interrupted):
        warn_of_no_convergence("CP", max_iter)
    return model
