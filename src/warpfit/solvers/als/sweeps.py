"""The device's side of ALS: runs of sweeps, replayed as a graph."""

import math
from collections.abc import Sequence

import torch

from warpfit.data.operand import Operand
from warpfit.ops.als_update import als_update, is_fused, workspace
from warpfit.ops.als_update.models import Models
from warpfit.runtime.graph import Replay
from warpfit.solvers.als.state import State
from warpfit.solvers.als.trace import Trace

_MOST_DAMPING = 1e-2


def run_length(modes: Sequence[int]) -> int:
    """After how many sweeps the dimension tree's passes repeat."""
    return 3 if len(modes) == 4 else 2


def bytes_needed(operand: Operand, rank: int, models: int, modes: Sequence[int]) -> int:
    """An upper estimate of what a state and its sweeps allocate."""
    state = 8 * models * rank * (2 * sum(operand.shape) + 2 * len(operand.shape) * rank)
    products = operand.workspace(models * rank, list(modes) * run_length(modes))
    return state + products + workspace(models, rank, max(operand.shape), operand.device)


class Sweeper:
    """Updates `modes` of `state` in turn, in place."""

    def __init__(self, operand: Operand, state: State, modes: Sequence[int], ridge: float) -> None:
        count, rank = state.weights.shape
        self._operand, self._state, self._modes = operand, state, list(modes)
        self._length = run_length(modes)
        self._controls: list[tuple[float, float]] = []
        self._models = Models(
            factors=state.factors,
            weights=state.weights,
            grams=torch.stack([rows @ rows.mT for rows in map(torch.Tensor.double, state.factors)]),
            controls=state.weights.new_empty(count, 2),
            ridge=ridge,
        )
        # For each sweep of a run and each model: every update's gain, then the penalty.
        self._log = state.weights.new_zeros(self._length, len(modes) + 1, count)
        self._replay = Replay(
            lambda: self._run(self._length),
            operand.device,
            capture=operand.capturable and is_fused(rank, operand.device),
            workspace=bytes_needed(operand, rank, count, modes),
        )

    def _run(self, sweeps: int) -> None:
        models = self._models
        products = self._operand.mttkrps(models.factors, self._modes * sweeps)
        for log in self._log[:sweeps]:
            for mode, gain in zip(self._modes, log, strict=False):
                als_update(models, mode, next(products), gain)
            if models.ridge:
                torch.sum(models.ridge * models.weights.square(), 1, out=log[-1])

    def advance(self, sweeps: int) -> None:
        """Run `sweeps` more sweeps, wait for them, and extend the traces."""
        traces, logs = self._state.traces, []
        for done in range(0, sweeps, self._length):
            # A start has no direction worth extrapolating: the first run is plain ALS.
            plain = self._state.sweeps + done == 0
            self._set_controls([(1 if plain else t.relaxation, self._damping(t)) for t in traces])
            if sweeps - done >= self._length:
                self._replay()
            else:
                self._run(sweeps - done)
            logs.append(self._log.clone())
        log = torch.cat(logs).numpy(force=True)[:sweeps].T / (self._operand.squared_norm or 1)
        for trace, gains, penalties in zip(
            traces, log[:, :-1].sum(1).tolist(), log[:, -1].tolist(), strict=True
        ):
            trace.advance(gains, penalties)

    def _damping(self, trace: Trace) -> float:
        """Enough that a singular solve cannot blow rounding errors up.

        Those of the products add up to noise² / damping to the loss, which must stay well under
        the loss itself. Those of the inverse grow with the rank.
        """
        noise, rank = self._operand.noise, self._state.weights.shape[1]
        if not trace.gains:  # the first sweeps may take the loss anywhere
            return math.sqrt(noise)
        wanted = min(30 * noise**2 / max(trace.loss, noise**2), _MOST_DAMPING)
        return max(wanted, 4 * noise, 1e-12 * rank)

    def _set_controls(self, controls: list[tuple[float, float]]) -> None:
        if controls != self._controls:
            self._controls = controls
            host = torch.tensor(controls, dtype=torch.float64, device="cpu")
            self._models.controls.copy_(host, non_blocking=True)

    def close(self) -> None:
        self._replay.close()
        del self._replay  # it refers back to us, and the cycle would keep the data alive
