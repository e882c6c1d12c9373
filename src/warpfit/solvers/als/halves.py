"""The starts of several operands of one shape, side by side."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from warpfit.data.operands.protocols import FullOperand, MttkrpOperand
from warpfit.solvers.als.fit import Als
from warpfit.solvers.als.runaway import has_run_away
from warpfit.solvers.als.search import completed, least_workspace, search
from warpfit.solvers.als.settings import Settings
from warpfit.solvers.als.state import State
from warpfit.solvers.als.trials import Trial, random_wave
from warpfit.solvers.driver import Driver
from warpfit.solvers.mixed_precision import rough_copy


class _SideBySide(Als):
    """A trial's fold is the number of its operand, and a result's `number` that of its trial."""

    def __init__(
        self, operands: Sequence[MttkrpOperand], trials: list[Trial], settings: Settings
    ) -> None:
        super().__init__(operands[0], settings, iter(()), len(trials))
        self._owners, self._trials = [operands[trial.fold] for trial in trials], trials

    def start(self, numbers: range) -> None:
        own = slice(numbers.start, numbers.stop)
        self._begin_wave(random_wave(self._owners[own], self._trials[own], self._settings))
        for trace, number in zip(self._wave.traces, numbers, strict=True):
            trace.number = number

    def _assignment(self) -> tuple[list[MttkrpOperand], Settings]:
        return [self._owners[trace.number] for trace in self._wave.traces], self._settings

    def finish(self, models: list[int]) -> Iterator[State]:
        """The running losses are good enough to rank them, which spares a pass for each."""
        return (self.runner_up(self._wave.select([model])) for model in models)


def fits_to_each(
    operands: Sequence[FullOperand],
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
    seeds = rng.integers(2**63, size=(len(operands), n_init)).tolist()
    trials = [Trial(number, rank, seed) for number, own in enumerate(seeds) for seed in own]
    (method := _SideBySide(swept, trials, stage)).plan(rank)
    ended, found = sorted(driver.each(method), key=lambda state: state.loss), []
    for number, operand in enumerate(operands):
        fits = [state for state in ended if trials[state.traces[0].number].fold == number]
        fits[0] = fits[0].on(operand.device)
        fits[0].measure_in_float64(swept[number])
        fits = completed(operand, fits, settings, driver)
        if settings.tol and not settings.ridge and has_run_away(operand, fits[0], settings):
            found.append(search(operand, rank, n_init, "random", settings, rng, driver))
        else:
            found.append((fits, settings.ridge))
    return found
