"""The device's side of ALS: runs of sweeps, replayed as a graph."""

import math
from collections.abc import Callable, Sequence
from itertools import repeat

import numpy as np
import torch
from torch import Tensor

from warpfit.data.operand import Operand, row_grams
from warpfit.ops.als_update import als_update, by_rows, is_fused, workspace
from warpfit.ops.als_update.models import Models
from warpfit.runtime.graph import Replay
from warpfit.solvers.als.settings import Settings
from warpfit.solvers.als.state import State
from warpfit.solvers.als.trace import Trace

_MOST_DAMPING = 1e-2


def run_length(modes: Sequence[int]) -> int:
    """After how many sweeps the dimension tree's passes repeat."""
    return 3 if len(modes) == 4 else 2


def bytes_needed(operand: Operand, rank: int, models: int, settings: Settings) -> int:
    """An upper estimate of what a state and its sweeps allocate."""
    schedule, longest = list(settings.modes) * run_length(settings.modes), max(operand.shape)
    state = 8 * models * rank * (2 * sum(operand.shape) + 2 * len(operand.shape) * rank)
    products = operand.workspace(models * rank, schedule)
    if operand.missing:
        pairs = models * rank * (rank + 1) // 2
        products += operand.workspace(pairs, schedule) + 16 * pairs * sum(operand.shape)
    if operand.missing or settings.nonnegative:
        return state + products + by_rows.workspace(models, rank, longest, bool(operand.missing))
    return state + products + workspace(models, rank, longest, operand.device)


class Sweeper:
    """Updates the modes of `state` in turn, in place."""

    def __init__(self, operand: Operand, state: State, settings: Settings) -> None:
        self.operands = [operand.local] * len(state.traces)  # one for each model
        self._by_rows = bool(operand.missing or settings.nonnegative)
        fused = not self._by_rows and is_fused(state.weights.shape[1], operand.device)
        self._set_up(state, settings, capture=operand.capturable and fused)

    def _set_up(self, state: State, settings: Settings, *, capture: bool) -> None:
        (count, rank), modes = state.weights.shape, settings.modes
        self._state, self._modes, self._nonnegative = state, list(modes), settings.nonnegative
        self._length = run_length(modes)
        self._norms = np.array([operand.squared_norm or 1 for operand in self.operands])
        self._controls: list[tuple[float, float]] = []
        self._shards = self.operands[0].shards
        if state.grams is None:
            state.grams = torch.stack([*map(self._gram, range(len(state.factors)))])
        self._models = Models(
            factors=state.factors,
            weights=state.weights,
            grams=state.grams,
            controls=state.weights.new_empty(count, 2),
            ridge=settings.ridge,
        )
        # For each sweep of a run and each model: every update's gain, then the penalty.
        self._log = state.weights.new_zeros(self._length, len(modes) + 1, count)
        self._replay = Replay(
            lambda: self._run(self._length),
            state.weights.device,
            capture=capture,
            workspace=bytes_needed(self.operands[0], rank, count, settings),
        )

    def _gram(self, mode: int) -> Tensor:
        rows = self._state.factors[mode].double()
        return self._shards.total(rows @ rows.mT, mode)

    def _join_update(self, mode: int, gain: Tensor) -> None:
        """Each process has updated its own slices as if they were the whole factor."""
        models = self._models
        squares = self._shards.total(torch.cat([models.weights.square(), gain[:, None]], 1))
        weights = squares[:, :-1].sqrt()
        models.factors[mode].mul_((models.weights / weights).where(weights > 0, 1)[..., None])
        models.weights[:], models.grams[mode], gain[:] = weights, self._gram(mode), squares[:, -1]

    def _updater(self, schedule: list[int]) -> Callable[[int, Tensor], None]:
        """A function that updates the next mode of `schedule`, and writes the gains."""
        models, operand = self._models, self.operands[0]
        products, missing = operand.mttkrps(models.factors, schedule), operand.missing
        normals = row_grams(missing, models.factors, schedule) if missing else repeat(None)

        def update(mode: int, gain: Tensor) -> None:
            if self._by_rows:
                bounded = mode in self._nonnegative
                by_rows.als_update(models, mode, next(products), gain, next(normals), bounded)
            else:
                als_update(models, mode, next(products), gain)

        return update

    def _run(self, sweeps: int) -> None:
        models, update = self._models, self._updater(self._modes * sweeps)
        for log in self._log[:sweeps]:
            for mode, gain in zip(self._modes, log, strict=False):
                update(mode, gain)
                if mode == self._shards.mode:
                    self._join_update(mode, gain)
            if models.ridge:
                torch.sum(models.ridge * models.weights.square(), 1, out=log[-1])

    def advance(self, sweeps: int) -> None:
        """Run `sweeps` more sweeps, wait for them, and extend the traces."""
        traces, logs = self._state.traces, []
        controls = [(trace.relaxation, self._damping(trace)) for trace in traces]
        for done in range(0, sweeps, self._length):
            # A start has no direction worth extrapolating: the first run is plain ALS.
            plain = self._state.sweeps + done == 0
            self._set_controls([(1, damping) for _, damping in controls] if plain else controls)
            if sweeps - done >= self._length:
                self._replay()
            else:
                self._run(sweeps - done)
            logs.append(self._log.clone())
        log = (
            self._shards.group.agreed(torch.cat(logs)).numpy(force=True)[:sweeps] / self._norms
        ).T
        for trace, gains, penalties in zip(
            traces, log[:, :-1].sum(1).tolist(), log[:, -1].tolist(), strict=True
        ):
            trace.advance(gains, penalties)

    def _damping(self, trace: Trace) -> float:
        """Enough that a singular solve cannot blow rounding errors up.

        Those of the products add up to noise² / damping to the loss, which must stay well under
        the loss itself. Those of the inverse grow with the rank.
        """
        noise, rank = self.operands[0].noise, self._state.weights.shape[1]
        if not trace.gains:  # the first sweeps may take the loss anywhere
            return math.sqrt(noise)
        wanted = min(30 * noise**2 / max(trace.loss, noise**2), _MOST_DAMPING)
        # With missing cells the normal matrices are products too, and have their noise.
        return max(wanted, 4 * noise * (rank if self.operands[0].missing else 1), 1e-12 * rank)

    def _set_controls(self, controls: list[tuple[float, float]]) -> None:
        if controls != self._controls:
            self._controls = controls
            host = torch.tensor(controls, dtype=torch.float64, device="cpu")
            self._models.controls.copy_(host, non_blocking=True)

    def close(self) -> None:
        self._replay.close()
        del self._replay  # it refers back to us, and the cycle would keep the data alive
