"""Fit many starts, as many at once as the memory allows, and rank them."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

from warpfit.data.operands.protocols import Operand
from warpfit.data.storage.checkpoint import Checkpoint
from warpfit.ops.tiling import ceil_div
from warpfit.runtime.memory import halved
from warpfit.runtime.progress import progress_bar
from warpfit.solvers.als.fit import fit
from warpfit.solvers.als.settings import Settings
from warpfit.solvers.als.start import Start
from warpfit.solvers.als.state import State
from warpfit.solvers.als.sweeps import bytes_needed

_REMEDY = "Lower the rank, or use dtype='float32'"


class Restarts:
    """Plans `count` fits on creation, so that a job too large fails before any work."""

    def __init__(self, operand: Operand, rank: int, count: int, settings: Settings) -> None:
        self._operand, self._count, self._settings = operand, count, settings
        self.interrupted = False  # by the callback
        self._needed = partial(bytes_needed, operand, rank, settings=settings)
        self._at_once = halved(count, lambda models: operand.make_room(self._needed(models)))
        operand.require(self._needed(self._at_once), _REMEDY)
        self._begun = 0
        self._ended: list[State] = []  # the best first

    def _waves(self, starts: Iterator[Start], saved: Any) -> Iterator[State]:
        if saved:
            self._begun = saved["begun"]
            for record in saved["ended"]:
                self._rank(State.of(record))
            self._operand.require(self._needed(len(saved["wave"]["traces"])), _REMEDY)
            yield State.of(saved.pop("wave"))
        starts = islice(starts, self._begun, self._count)
        while self._begun < self._count and not self.interrupted:
            chosen = [*islice(starts, self._at_once)]
            self._begun += len(chosen)
            yield State.begin(self._operand, chosen, self._settings.ridge)

    def _rank(self, finished: State) -> None:
        better, *worse = sorted([*self._ended[:1], finished], key=lambda s: s.traces[0].loss)
        self._ended[:1] = [better]
        self._ended += [s.on_host() if self._at_once < self._count else s for s in worse]

    def fit(
        self,
        starts: Iterator[Start],
        progress: bool | None,
        callback: Callable[[int, float], bool | None] | None,
        checkpoint: Checkpoint,
        saved: Any,
    ) -> list[State]:
        """The best comes first, and the others may be on the host. It goes on from any `saved`."""
        operand, settings = self._operand, self._settings

        def record(wave: State) -> dict[str, Any]:
            ended = [state.record() for state in self._ended]
            wave = wave.with_factors(operand.shards.joined(wave.factors))
            begun, ridge = self._begun, settings.ridge
            return {"begun": begun, "ended": ended, "wave": wave.record(), "ridge": ridge}

        def observe(wave: State) -> bool:
            traces = [trace for trace in wave.traces if not trace.ended]
            error = min(
                trace.rel_error for trace in traces + [s.traces[0] for s in self._ended[:1]]
            )
            earlier = (self._begun - 1) // self._at_once
            update(earlier * settings.max_iter + wave.sweeps, f"error {error:.6g}")
            checkpoint.offer(partial(record, wave))
            self.interrupted = callback is not None and bool(callback(wave.sweeps, error))
            if self.interrupted:
                checkpoint.offer(partial(record, wave), now=True)
            return self.interrupted

        total = ceil_div(self._count, self._at_once) * settings.max_iter
        with progress_bar("CP sweeps", total, progress) as update:
            for wave in self._waves(starts, saved):
                for finished in fit(operand, wave, settings, observe):
                    self._rank(finished)
        return self._ended
