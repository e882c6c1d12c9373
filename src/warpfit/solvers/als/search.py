"""All the fits of one call: its starts, and once more under a ridge if the best runs away."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from warpfit.data.operands.protocols import Operand
from warpfit.data.storage.checkpoint import Checkpoint
from warpfit.solvers import subspace
from warpfit.solvers.als.restarts import Restarts
from warpfit.solvers.als.runaway import held_back
from warpfit.solvers.als.settings import Settings
from warpfit.solvers.als.start import Start, admissible, given_start, random_start, svd_start
from warpfit.solvers.als.state import State
from warpfit.solvers.als.warm_up import warmed_up


class Found(NamedTuple):
    fits: list[State]  # the best first
    ridge: float  # that they were fitted under
    interrupted: bool


def bytes_to_start(operand: Operand, rank: int, init: Start | str, settings: Settings) -> int:
    solved = settings.modes[1:] if init == "svd" else []
    return max((subspace.bytes_needed(operand, mode, rank) for mode in solved), default=0)


def _starts(
    operand: Operand, rank: int, init: Start | str, settings: Settings, rng: np.random.Generator
) -> Iterator[Start]:
    """The start that `init` asks for, then random ones without end. They share its fixed modes."""
    modes = settings.modes
    admit = partial(admissible, operand, free=modes, nonnegative=settings.nonnegative)
    if isinstance(init, Start):
        first = admit(given_start(operand, init, rng))
    elif init == "svd":
        first = warmed_up(operand, admit(svd_start(operand, rank, modes, rng)), settings)
    else:
        first = admit(random_start(operand.shape, rank, rng))
    yield first
    while True:
        weights, factors = random_start(operand.shape, rank, rng)
        factors = [f if m in modes else first.factors[m] for m, f in enumerate(factors)]
        yield admit(Start(weights, factors))


def search(
    operand: Operand,
    rank: int,
    count: int,
    init: Start | str,
    settings: Settings,
    rng: np.random.Generator,
    progress: bool | None,
    callback: Callable[[int, float], bool | None] | None,
    checkpoint: Checkpoint,
) -> Found:
    starts, unused = partial(_starts, operand, rank, init, settings), deepcopy(rng)

    def fitted(starts: Iterator[Start], ridge: float, saved: object) -> Found:
        restarts = Restarts(operand, rank, count, replace(settings, ridge=ridge))
        operand.require(bytes_to_start(operand, rank, init, settings), "Use init='random'")
        fits = restarts.fit(starts, progress, callback, checkpoint, saved)
        return Found(fits, ridge, restarts.interrupted)

    saved = checkpoint.resumed(operand) or {}
    # A checkpoint with no ridge in it is of a release that never chose one.
    steered = isinstance(init, Start) or not settings.tol or (saved and "ridge" not in saved)
    found = fitted(starts(rng), saved.get("ridge", settings.ridge), saved)
    if steered or found.ridge or found.interrupted:
        return found
    if (held := held_back(operand, found.fits[0], settings)) is None:
        return found
    del found  # its memory may be needed
    return fitted(chain(held[:1], islice(starts(unused), 1, None)), held[1], None)
