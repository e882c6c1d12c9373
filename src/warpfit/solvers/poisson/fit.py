"""Poisson CP as a method for the driver.

Momentum can raise the loss, so each check keeps the best model so far. One that has got worse goes
back to that, and builds up its momentum anew.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from warpfit.data.operands.protocols import CountOperand
from warpfit.ops.count_step import count_step
from warpfit.ops.count_step.config import LEAST
from warpfit.ops.tiling import add_splits
from warpfit.runtime.cuda.graph import Graphs, Replay
from warpfit.solvers.als.fit import REMEDY
from warpfit.solvers.als.settings import Settings
from warpfit.solvers.als.start import Start
from warpfit.solvers.als.state import State
from warpfit.solvers.als.trace import Trace
from warpfit.solvers.driver import Method, Status, Step
from warpfit.solvers.poisson.counts import Counts

_MOST_MOMENTUM = 0.99
_LIFT, _LESS_LIFT = 1e-2, 0.1  # at first, and times as much after each setback
_EXACT = 1e-12  # a loss, at which the counts are fitted to about a millionth
_SETBACKS_TO_PLAIN = 2  # in a row. Plain sweeps never raise the loss, unless by rounding
_WRONG_SCALE = 1e3  # of a given start


@dataclass(kw_only=True)
class Progress(Status):
    losses: list[float]  # the lowest so far, at the start and after each sweep
    since: int = 0  # the sweep from which its momentum has built up
    setbacks: int = 0
    in_a_row: int = 0
    most_gained: float = 0  # at one check. The first does not count, since it fits the margins

    def controls(self, sweep: int) -> tuple[float, float]:
        if self.in_a_row >= _SETBACKS_TO_PLAIN:
            return 0, 0
        run = sweep - self.since
        return min(run / (run + 3), _MOST_MOMENTUM), _LIFT * _LESS_LIFT**self.setbacks

    def check(self, sweeps: int, loss: float, tol: float) -> bool:
        """Whether the last sweeps, which have led to `loss`, are to be kept."""
        best = self.losses[-1]
        is_kept, was_plain = loss <= best, self.in_a_row >= _SETBACKS_TO_PLAIN
        # Components that are still alike gain little, but more at each check.
        is_settled = best - loss <= self.most_gained and best <= loss * (1 + tol * sweeps) ** 2
        if is_kept and len(self.losses) > 1:
            self.most_gained = max(self.most_gained, best - loss)
        stalled = (is_settled or best <= _EXACT) if is_kept else was_plain
        self.losses += [best] * (sweeps - 1) + [loss if is_kept else best]
        self.converged, self.in_a_row = tol > 0 and stalled, 0 if is_kept else self.in_a_row + 1
        if not is_kept:
            self.since, self.setbacks = len(self.losses) - 1, self.setbacks + 1
        return is_kept


def bytes_needed(operand: CountOperand, rank: int, models: int) -> int:
    state = 8 * models * rank * (6 * sum(operand.shape) + 6 * max(operand.shape))
    return state + operand.divergence_workspace(models * rank)


class Poisson(Method[State]):
    """A result is as ALS gives it, but its loss is the deviance over twice the sum of the data."""

    title, check_interval = "Poisson CP sweeps", 10

    def __init__(
        self, counts: Counts, rank: int, settings: Settings, starts: Iterator[Start], n_init: int
    ) -> None:
        self._counts, self._operand, self._starts = counts, counts.operand, starts
        self._settings, self.max_iter, self.n_init = settings, settings.max_iter, n_init
        self._needed = partial(bytes_needed, self._operand, rank)
        self.wave_size = self._operand.budget.reserve_wave(n_init, self._needed, REMEDY)

    def start(self, numbers: range) -> None:
        starts, device = [*islice(self._starts, len(numbers))], self._operand.device
        by_mode = zip(*(start.factors for start in starts), strict=True)
        rows = [torch.stack(each).to(device) for each in by_mode]
        means = reduce(Tensor.mul, (each.mean(2) for each in rows))
        weights = torch.stack([start.weights for start in starts]).to(device)
        # Each component of a start that has no weights, or absurd ones, gets an equal share.
        level = (weights * means).sum(1, keepdim=True) * self._counts.loss.scale
        even = (1 / (means * means.shape[1] * self._counts.loss.scale)).nan_to_num_(0, 0)
        is_sound = (level > 1 / _WRONG_SCALE) & (level < _WRONG_SCALE)
        weights = weights.maximum(even / _WRONG_SCALE**2).where(is_sound, even)
        self._factors = self._counts.spread(weights, rows)
        for mode in self._settings.modes:
            self._factors[mode].clamp_(min=LEAST[self._operand.dtype])
        self._previous, self._best = ([f.clone() for f in self._factors] for _ in range(2))
        self.n_iter = 0
        self.statuses: list[Progress] = [Progress(losses=[loss]) for loss in self._losses()]

    def _losses(self) -> list[float]:
        found = self._operand.divergence(self._factors, self._counts.loss) / self._counts.cells
        return self._operand.shards.group.agreed(found).tolist()

    def _sweep(self, controls: Tensor) -> None:
        for mode in self._settings.modes:
            parts = self._operand.gradient_parts(self._factors, mode, self._counts.loss)
            above, below = (add_splits(terms).contiguous() for terms in parts)
            count_step(self._factors[mode], self._previous[mode], above, below, controls)

    def stepper(self, graphs: Graphs) -> Step:
        operand, count = self._operand, len(self.statuses)
        controls, needed = self._factors[0].new_zeros(count, 2), self._needed(count)
        sweep = partial(self._sweep, controls)
        replay = graphs.replay(sweep, operand.device, capture=operand.capturable, workspace=needed)
        return partial(self._step, replay, controls)

    def _step(self, sweep: Replay, controls: Tensor, sweeps: int) -> None:
        numbers = range(self.n_iter, self.n_iter + sweeps)
        schedule = [[each.controls(number) for each in self.statuses] for number in numbers]
        for own in controls.new_tensor(schedule):
            controls.copy_(own)
            sweep()
        tol, pairs = self._settings.tol, zip(self.statuses, self._losses(), strict=True)
        kept = [not each.ended and each.check(sweeps, loss, tol) for each, loss in pairs]
        is_kept = torch.tensor(kept, device=controls.device)[:, None, None]
        for factor, previous, best in zip(self._factors, self._previous, self._best, strict=True):
            torch.where(is_kept, factor, best, out=best)
            if not all(kept):
                torch.where(is_kept, previous, best, out=previous)
                factor.copy_(best)

    def finish(self, models: list[int]) -> Iterator[State]:
        """Empty slices get exact zeros, and the model the very sum of the data."""
        counts, factors = self._counts, []
        weights = torch.as_tensor(1 / counts.loss.scale, dtype=torch.float64)
        for mode, best in enumerate(self._best):
            is_free = mode in self._settings.modes
            rows = best[models].double() * (counts.has_counts[mode] if is_free else 1)
            weights = weights * (lengths := rows.norm(dim=2))
            factors.append((rows / lengths[..., None]).nan_to_num_(0).to(best.dtype))
        if len(self._settings.modes) == len(factors):  # or some counts may be beyond its reach
            weights *= (counts.total / counts.totals(weights, factors)).nan_to_num_(0, 0)[:, None]
        for place, model in enumerate(models):
            (*_, loss), own = (losses := self.statuses[model].losses), slice(place, place + 1)
            trace = Trace(loss, loss, converged=self.statuses[model].converged)
            trace.gains, trace.penalties = (-np.diff(losses)).tolist(), [0] * (len(losses) - 1)
            yield State(weights[own], [rows[own] for rows in factors], [trace])

    def loss(self, model: State) -> float:
        return model.loss

    def runner_up(self, model: State) -> State:
        return model.on("cpu") if self.wave_size < self.n_init else model

    def keep(self, models: list[int]) -> None:
        for tensors in (self._factors, self._previous, self._best):
            tensors[:] = [each[models] for each in tensors]
        self.statuses = [self.statuses[model] for model in models]

    def rel_error(self, results: Sequence[State]) -> float:
        """The deviance stands in for it."""
        losses = [each.losses[-1] for each in self.statuses] + [r.loss for r in results[:1]]
        return float(np.ldexp(2 * self._counts.total * min(losses), self._operand.exponent))

    def state(self, results: Sequence[State]) -> dict[str, Any]:
        wave = {"best": self._best, "previous": self._previous}
        statuses = [vars(each) for each in self.statuses]
        ended = [result.record() for result in results]
        return wave | {"statuses": statuses, "n_iter": self.n_iter, "ended": ended}

    def resume(self, saved: dict[str, Any]) -> list[State]:
        self._operand.budget.require(self._needed(len(saved["statuses"])), REMEDY)
        self._best, self._previous, self.n_iter = saved["best"], saved["previous"], saved["n_iter"]
        self._factors = [best.clone() for best in self._best]
        self.statuses = [Progress(**each) for each in saved["statuses"]]
        self._starts = islice(self._starts, saved["begun"], None)
        results = [*map(State.of, saved["ended"])]
        return [*results[:1], *map(self.runner_up, results[1:])]
