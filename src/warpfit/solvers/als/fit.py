"""The host's side of ALS: checks between runs of sweeps."""

from collections.abc import Callable, Iterator
from contextlib import closing

import numpy as np

from warpfit.data.operands.protocols import Operand
from warpfit.solvers.als import compiled
from warpfit.solvers.als.settings import Settings
from warpfit.solvers.als.state import State
from warpfit.solvers.als.sweeps import OperandSweeper, Sweeper, run_length

CHECK_INTERVAL = 6
Assign = Callable[[State], tuple[list[Operand], Settings]]


def fit(
    operand: Operand,
    state: State,
    settings: Settings,
    observe: Callable[[State], bool],
    assign: Assign | None = None,
) -> Iterator[State]:
    """Iterate, and yield each model as it finishes, with its loss taken from the cells.

    `observe` sees the models at each check, and stops them by returning True. A fit can go on from
    the state that it sees. `assign` gives each model its own part of `operand`, with the settings
    for those.
    """
    shards, stopped = operand.shards, False
    state = state.with_factors(shards.owned(state.factors))
    while True:
        operands, own = assign(state) if assign else ([operand.local] * len(state.traces), settings)
        small = compiled.applies(operands, state.weights.shape[1], own)
        kind = compiled.CompiledSweeper if small else OperandSweeper
        with closing(kind(operands, state, own)) as sweeper:
            while True:
                over = stopped or state.sweeps == settings.max_iter
                for finished in _ending(operands, state, settings, over=over):
                    yield finished.with_factors(shards.joined(finished.factors))
                running = [model for model, trace in enumerate(state.traces) if not trace.ended]
                # Dropping finished models costs a new graph, so it waits until they are half.
                if 2 * len(running) <= len(state.traces):
                    break
                sweeps = min(CHECK_INTERVAL, settings.max_iter - state.sweeps)
                _advance(sweeper, operands, state, settings, sweeps)
                _check(operands, state, settings, sweeps)
                stopped = observe(state)
        if not running:
            return
        state = state.select(running)


def _advance(
    sweeper: Sweeper, operands: list[Operand], state: State, settings: Settings, sweeps: int
) -> None:
    """Run more sweeps, wait for them, and extend the traces."""
    traces, first, rank = state.traces, operands[0], state.weights.shape[1]
    # With missing cells the normal matrices are products too, and have their noise.
    least = max(4 * first.noise * (rank if first.missing else 1), 1e-12 * rank)
    controls = np.empty((sweeps, len(traces), 2))
    controls[:] = [(trace.relaxation, trace.damping(first.noise, least)) for trace in traces]
    if state.sweeps == 0:  # a start has no direction worth extrapolating
        controls[: run_length(settings.modes), :, 0] = 1
    log = sweeper.run(controls).T / np.array([[data.squared_norm or 1] for data in operands])
    for trace, gains, penalties in zip(traces, *log.tolist(), strict=True):
        trace.advance(gains, penalties)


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
