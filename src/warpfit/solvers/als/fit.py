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
                for finished in _ending(sweeper.operands, state, settings, over=over):
                    yield finished.with_factors(shards.joined(finished.factors))
                running = [model for model, trace in enumerate(state.traces) if not trace.ended]
                # Dropping finished models costs a new graph, so it waits until they are half.
                if 2 * len(running) <= len(state.traces):
                    break
                sweeps = min(CHECK_INTERVAL, settings.max_iter - state.sweeps)
                sweeper.advance(sweeps)
                _check(sweeper.operands, state, settings, sweeps)
                stopped = observe(state)
        if not running:
            return
        state = state.select(running)


def _ending(
    operands: list[Operand], state: State, settings: Settings, *, over: bool
) -> Iterator[State]:
    """The models that end now, one by one."""
    due = {m: t for m, t in enumerate(state.traces) if (over or t.converged) and not t.ended}
    stale = [model for model, trace in due.items() if trace.measured_after < state.sweeps]
    for model, loss in state.measure(operands, stale, settings.ridge).items():
        due[model].anchor(loss)
    for model, trace in due.items():
        trace.ended = True
        yield state.select([model])


def _check(operands: list[Operand], state: State, settings: Settings, sweeps: int) -> None:
    running = {model: trace for model, trace in enumerate(state.traces) if not trace.ended}
    matters = settings.tol > 0 or settings.watched
    unsure = [
        m for m, t in running.items() if matters and t.is_uncertain(sweeps, operands[m].noise)
    ]
    measured = state.measure(operands, unsure, settings.ridge)
    for model, trace in running.items():
        trace.check(sweeps, settings.tol, operands[model].noise, measured.get(model))
        trace.adapt(operands[model].noise)
