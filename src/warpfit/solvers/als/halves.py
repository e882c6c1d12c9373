"""The starts of several operands of one shape, side by side."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from warpfit.data.operands.protocols import CPOperand
from warpfit.solvers.als.fit import Als
from warpfit.solvers.als.runaway import has_run_away
from warpfit.solvers.als.search import completed, least_workspace, search
from warpfit.solvers.als.settings import Settings
from warpfit.solvers.als.start import Start, admissible, random_start
from warpfit.solvers.als.state import State
from warpfit.solvers.driver import Driver
from warpfit.solvers.mixed_precision import rough_copy


class _SideBySide(Als):
    """Start n belongs to operand `n // each`."""

    def __init__(
        self, operands: Sequence[CPOperand], settings: Settings, starts: Iterator[Start], each: int
    ) -> None:
        super().__init__(operands[0], settings, starts, len(operands) * each)
        self._owners = [operand for operand in operands for _ in range(each)]

    def start(self, numbers: range) -> None:
        super().start(numbers)
        for trace, number in zip(self._wave.traces, numbers, strict=True):
            trace.number = number
            trace.anchor(float(self._owners[number].squared_norm > 0))

    def _assignment(self) -> tuple[list[CPOperand], Settings]:
        return [self._owners[trace.number] for trace in self._wave.traces], self._settings


def fits_to_each(
    operands: Sequence[CPOperand],
    rank: int,
    n_init: int,
    settings: Settings,
    rng: np.random.Generator,
    driver: Driver,
) -> list[tuple[list[State], float]]:
    """For each operand, what `search` gives from random starts."""
    workspace = partial(least_workspace, operands[0], rank, "random", settings)
    rough = [*filter(None, (rough_copy(each, workspace, settings.max_iter) for each in operands))]
    swept, stage = (rough, settings.rough) if len(rough) == len(operands) else (operands, settings)
    starts = (
        admissible(each, random_start(each.shape, rank, rng), stage.modes, stage.nonnegative)
        for each in swept
        for _ in range(n_init)
    )
    (method := _SideBySide(swept, stage, starts, n_init)).plan(rank)
    ended = sorted(map(method.runner_up, driver.each(method)), key=lambda state: state.loss)
    found = []
    for number, operand in enumerate(operands):
        fits = [state for state in ended if state.traces[0].number // n_init == number]
        fits[0] = fits[0].on(operand.device)
        fits = completed(operand, fits, settings, driver)
        if settings.tol and not settings.ridge and has_run_away(operand, fits[0], settings):
            found.append(search(operand, rank, n_init, "random", settings, rng, driver))
        else:
            found.append((fits, settings.ridge))
    return found
