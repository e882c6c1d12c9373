"""The host's side of ALS: checks between runs of sweeps."""

from collections.abc import Callable, Iterator
from contextlib import closing

from warpfit.data.operand import Operand
from warpfit.solvers.als.settings import Settings
from warpfit.solvers.als.state import State
from warpfit.solvers.als.sweeps import Sweeper
from warpfit.solvers.als.trace import Trace

CHECK_INTERVAL = 6


def fit(
    operand: Operand,
    state: State,
    settings: Settings,
    observe: Callable[[list[Trace]], bool],
    sweeping: Callable[[State], Sweeper] | None = None,
) -> Iterator[State]:
    """Iterate, and yield each model as it finishes, with its loss taken from the cells.

    `observe` sees the running models at each check, and stops them by returning True. `sweeping`
    makes a sweeper whose models each see their own part of `operand`.
    """
    while True:
        sweeper = sweeping(state) if sweeping else Sweeper(operand, state, settings)
        with closing(sweeper):
            running = list(range(len(state.traces)))
            # Dropping finished models costs a new graph, so it waits until they are half.
            while 2 * len(running) > len(state.traces):
                sweeps = min(CHECK_INTERVAL, settings.max_iter - state.sweeps)
                sweeper.advance(sweeps)
                for model in running:
                    _check(sweeper.operands[model], state, model, settings, sweeps)
                stopped = observe([state.traces[model] for model in running])
                for model in list(running):
                    trace = state.traces[model]
                    if trace.converged or stopped or state.sweeps == settings.max_iter:
                        if trace.measured_after < state.sweeps:
                            own = sweeper.operands[model]
                            trace.anchor(state.measure(own, model, settings.ridge))
                        running.remove(model)
                        yield state.select([model])
        if not running:
            return
        state = state.select(running)


def _check(operand: Operand, state: State, model: int, settings: Settings, sweeps: int) -> None:
    trace, measured = state.traces[model], None
    if (settings.tol > 0 or settings.watched) and trace.is_uncertain(sweeps, operand.noise):
        measured = state.measure(operand, model, settings.ridge)
    trace.check(sweeps, settings.tol, operand.noise, measured)
    trace.adapt(operand.noise)
