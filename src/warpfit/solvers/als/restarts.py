"""Fit many starts, as many at once as the memory allows, and rank them."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

from warpfit.data.operand import Operand
from warpfit.runtime.memory import most_at_once, require
from warpfit.runtime.progress import progress_bar
from warpfit.solvers.als.fit import fit
from warpfit.solvers.als.settings import Settings
from warpfit.solvers.als.start import Start
from warpfit.solvers.als.state import State
from warpfit.solvers.als.sweeps import bytes_needed
from warpfit.solvers.als.trace import Trace


class Restarts:
    """Plans `count` fits on creation, so that a job too large fails before any work."""

    def __init__(
        self, operand: Operand, rank: int, count: int, settings: Settings, budget: int | None
    ) -> None:
        self._operand, self._count, self._settings = operand, count, settings
        self.interrupted = False  # by the callback
        needed = partial(bytes_needed, operand, rank, settings=settings)
        spare = None if budget is None else budget - operand.allocated
        self._at_once = most_at_once(count, needed, operand.device, spare)
        remedy = "Lower the rank, or use dtype='float32'"
        require(needed(self._at_once), operand.device, remedy, budget, held=operand.allocated)

    def fit(
        self,
        starts: Iterator[Start],
        progress: bool | None,
        callback: Callable[[int, float], bool | None] | None,
    ) -> list[State]:
        """The best comes first. The others may be on the host."""
        settings = self._settings
        best: list[State] = []  # none yet, or one
        others: list[State] = []
        waves = range(0, self._count, self._at_once)

        def observe(traces: list[Trace]) -> bool:
            sweeps = len(traces[0].gains)
            error = min(trace.rel_error for trace in traces + [s.traces[0] for s in best])
            update(wave * settings.max_iter + sweeps, f"error {error:.6g}")
            self.interrupted = callback is not None and bool(callback(sweeps, error))
            return self.interrupted

        with progress_bar("CP sweeps", len(waves) * settings.max_iter, progress) as update:
            for wave, first in enumerate(waves):  # noqa: B007 (`observe` reads it)
                chosen = list(islice(starts, min(self._at_once, self._count - first)))
                state = State.begin(self._operand, chosen, settings.ridge)
                for finished in fit(self._operand, state, settings, observe):
                    better, *worse = sorted([*best, finished], key=lambda s: s.traces[0].loss)
                    best = [better]
                    others += [state.on_host() if len(waves) > 1 else state for state in worse]
                if self.interrupted:
                    break
        return best + others
