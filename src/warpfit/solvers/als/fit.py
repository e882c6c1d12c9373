"""The host's side of ALS: checks between runs of sweeps."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

from warpfit.data.operand import Operand
from warpfit.solvers.als.state import State
from warpfit.solvers.als.sweeps import Sweeper, run_length

CHECK_INTERVAL = 6


@dataclass(frozen=True)
class Settings:
    modes: Sequence[int]  # those that are updated, in order
    max_iter: int
    tol: float
    ridge: float
    watched: bool = False  # whether the error must be right at every check, even with tol=0


def bytes_needed(operand: Operand, rank: int, models: int, modes: Sequence[int]) -> int:
    """An upper estimate of what `fit` allocates."""
    products = operand.workspace(models * rank, list(modes) * run_length(modes))
    factors = 4 * sum(operand.shape) + (len(operand.shape) + 4) * rank
    return products + 8 * models * rank * factors


def fit(
    operand: Operand, state: State, settings: Settings, observe: Callable[[State], bool]
) -> Iterator[State]:
    """Iterate, and yield each model as it finishes, with its loss taken from the cells.

    `observe` sees the running models at each check, and stops them by returning True.
    """
    while state.traces:
        stopped = False
        with closing(Sweeper(operand, state, settings.modes, settings.ridge)) as sweeper:
            # Dropping models costs a new graph, so it waits until half have converged.
            while not stopped and 2 * sum(t.converged for t in state.traces) < len(state.traces):
                sweeps = min(CHECK_INTERVAL, settings.max_iter - state.sweeps)
                sweeper.advance(sweeps)
                _check(operand, state, settings, sweeps)
                stopped = observe(state) or state.sweeps == settings.max_iter
        running = []
        for model, trace in enumerate(state.traces):
            if not (stopped or trace.converged):
                running.append(model)
                continue
            if trace.measured_after < state.sweeps:
                trace.anchor(state.measure(operand, model, settings.ridge))
            yield state.select([model])
        state = state.select(running)


def _check(operand: Operand, state: State, settings: Settings, sweeps: int) -> None:
    for model, trace in enumerate(state.traces):
        needed = settings.watched or (settings.tol > 0 and not trace.converged)
        measured = None
        if needed and trace.is_uncertain(sweeps, operand.noise):
            measured = state.measure(operand, model, settings.ridge)
        trace.check(sweeps, settings.tol, operand.noise, measured)
        trace.adapt(operand.noise)
