"""The host's side of ALS: checks between runs of sweeps."""

from collections.abc import Callable, Iterator
from contextlib import closing

from warpfit.data.operand import Operand
from warpfit.solvers.als.settings import Settings
from warpfit.solvers.als.state import State
from warpfit.solvers.als.sweeps import Sweeper

CHECK_INTERVAL = 6


def fit(
    operand: Operand,
    state: State,
    settings: Settings,
    observe: Callable[[State], bool],
    sweeping: Callable[[State], Sweeper] | None = None,
) -> Iterator[State]:
    """Iterate, and yield each model as it finishes, with its loss taken from the cells.

    `observe` sees the models at each check, and stops them by returning True. A fit can go on from
    the state that it sees. `sweeping` makes a sweeper whose models each see their own part of
    `operand`.
    """
    shards, stopped = operand.shards, False
    state = state.with_factors(shards.owned(state.factors))
    while True:
        sweeper = sweeping(state) if sweeping else Sweeper(operand, state, settings)
        with closing(sweeper):
            while True:
                over = stopped or state.sweeps == settings.max_iter
                for model, trace in enumerate(state.traces):
                    if (over or trace.converged) and not trace.ended:
                        if trace.measured_after < state.sweeps:
                            own = sweeper.operands[model]
                            trace.anchor(state.measure(own, model, settings.ridge))
                        trace.ended, finished = True, state.select([model])
                        yield finished.with_factors(shards.joined(finished.factors))
                running = [model for model, trace in enumerate(state.traces) if not trace.ended]
                # Dropping finished models costs a new graph, so it waits until they are half.
                if 2 * len(running) <= len(state.traces):
                    break
                sweeps = min(CHECK_INTERVAL, settings.max_iter - state.sweeps)
                sweeper.advance(sweeps)
                for model in running:
                    _check(sweeper.operands[model], state, model, settings, sweeps)
                stopped = observe(state)
        if not running:
            return
        state = state.select(running)


def _check(operand: Operand, state: State, model: int, settings: Settings, sweeps: int) -> None:
    trace, measured = state.traces[model], None
    if (settings.tol > 0 or settings.watched) and trace.is_uncertain(sweeps, operand.noise):
        measured = state.measure(operand, model, settings.ridge)
    trace.check(sweeps, settings.tol, operand.noise, measured)
    trace.adapt(operand.noise)
