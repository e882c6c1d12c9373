"""All the fits of one call: its starts, and once more under a ridge if the best runs away."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import chain, islice

import numpy as np
import torch

from warpfit.data.operands.protocols import CPOperand, FullOperand
from warpfit.solvers import subspace
from warpfit.solvers.als.fit import Als
from warpfit.solvers.als.polish import by_sketch
from warpfit.solvers.als.runaway import ridge_start
from warpfit.solvers.als.settings import Settings
from warpfit.solvers.als.start import Start, admissible, given_start, random_start, svd_start
from warpfit.solvers.als.state import State
from warpfit.solvers.als.sweeps import bytes_needed
from warpfit.solvers.als.warm_up import warmed_up
from warpfit.solvers.driver import Driver
from warpfit.solvers.mixed_precision import FINISHING_STEPS, LEAST_ERROR, checking_type, rough_copy

_EXACT = 1e-12  # a relative error that no other start could much improve on


def bytes_to_start(operand: CPOperand, rank: int, init: Start | str, settings: Settings) -> int:
    solved = settings.modes[1:] if init == "svd" else []
    return max((subspace.bytes_needed(operand, mode, rank) for mode in solved), default=0)


def least_workspace(operand: CPOperand, rank: int, init: Start | str, settings: Settings) -> int:
    to_start = bytes_to_start(operand, rank, init, settings)
    return max(bytes_needed(operand, rank, 1, settings), to_start)


def _starts(
    operand: CPOperand,
    rank: int,
    init: Start | str,
    settings: Settings,
    rng: np.random.Generator,
) -> Iterator[Start]:
    """The start that `init` asks for, then random ones without end. They share its fixed modes."""
    modes = settings.modes
    admit = partial(admissible, operand, settings=settings)
    if isinstance(init, Start):
        first = admit(given_start(operand, init, rng))
    elif init == "svd":
        first = warmed_up(operand, admit(svd_start(operand, rank, modes, rng)), settings)
    else:
        first = admit(random_start(operand.shape, rank, rng))
    yield first
    while True:
        yield admit(random_start(operand.shape, rank, rng).with_fixed_modes_of(first, modes))


def completed(
    operand: CPOperand, fits: list[State], settings: Settings, driver: Driver
) -> list[State]:
    """The best of `fits`, which is the first, gets what float32 has left undone."""
    best, *others = fits
    if best.factors[0].dtype != operand.dtype:
        (method := Als(operand, settings, iter(()), 1)).take_up(best)
        return [driver.go_on(method, FINISHING_STEPS), *map(State.in_float64, others)]
    if operand.shards.group.any(checking_type(operand) != torch.float64):  # their GPUs may differ
        best.measure_in_float64(operand)
    return fits


def _is_in_doubt(rough_error: float, fit: State) -> bool:
    """Whether components were too faint for float32, and float64 could not make up for that."""
    return rough_error < LEAST_ERROR and fit.traces[0].rel_error > _EXACT


def search(
    operand: FullOperand,
    rank: int,
    n_init: int,
    init: Start | str,
    settings: Settings,
    rng: np.random.Generator,
    driver: Driver,
) -> tuple[list[State], float]:
    """The fits with the best first, and the ridge that they were fitted under."""
    is_given, unused = isinstance(init, Start), deepcopy(rng)
    saved = driver.checkpoint.resumed(operand)
    # A checkpoint with no ridge in it is of a release that never chose one.
    keeps_ridge = is_given or not settings.tol or (saved and "ridge" not in saved)

    def fitted(swept: CPOperand, stage: Settings, starts: Iterator[Start]) -> list[State]:
        method = Als(swept, stage, starts, n_init)
        method.plan(rank)
        swept.budget.require(bytes_to_start(swept, rank, init, settings), "Use init='random'")
        return driver.fit(method, saved)

    def guarded(
        swept: FullOperand, stage: Settings, rng: np.random.Generator
    ) -> tuple[list[State], float]:
        """The fits, or those under a ridge if the best runs away."""
        if isinstance(init, str) and (
            fits := by_sketch(swept, rank, n_init, init, stage, rng, driver, saved)
        ):
            return fits, stage.ridge
        starts = partial(_starts, swept, rank, init, settings)
        ridge = saved.get("ridge", stage.ridge)
        fits = fitted(swept, replace(stage, ridge=ridge), starts(rng))
        if not (keeps_ridge or ridge or driver.interrupted) and (
            safer := ridge_start(swept, fits[0], settings)
        ):
            start, ridge = safer
            del fits  # their memory may be needed
            others = islice(starts(deepcopy(unused)), 1, None)
            fits = fitted(swept, replace(stage, ridge=ridge), chain([start], others))
        return fits, ridge

    workspace = partial(least_workspace, operand, rank, init, settings)
    if not (is_given or driver.has_checkpoint) and (
        rough := rough_copy(operand, workspace, settings.max_iter)
    ):
        fits, ridge = guarded(rough, settings.rough, rng)
        rough_error = fits[0].traces[0].rel_error
        fits = completed(operand, fits, replace(settings, ridge=ridge), driver)
        if driver.interrupted or not _is_in_doubt(rough_error, fits[0]):
            return fits, ridge
        del fits, rough
        rng = deepcopy(unused)
    fits, ridge = guarded(operand, settings, rng)
    return completed(operand, fits, replace(settings, ridge=ridge), driver), ridge
