"""Runs of sweeps on operands of any kind. On a GPU they are replayed as a graph."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, repeat
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from warpfit.data.operands.protocols import MttkrpOperand
from warpfit.ops.als_update.models import Models
from warpfit.runtime.cuda.graph import Graphs, in_branches
from warpfit.solvers.als.settings import Settings
from warpfit.solvers.als.state import State
from warpfit.solvers.als.updates import Equations


class Sweeper(Protocol):
    """Updates the modes of a state in turn, in place."""

    def run(self, controls: np.ndarray) -> np.ndarray:
        """From `(sweeps, models, 2)` relaxations and dampings, to as many gains and penalties.

        The controls may change only after a whole `run_length`.
        """


def run_length(modes: Sequence[int]) -> int:
    """After how many sweeps the dimension tree's passes repeat."""
    return 3 if len(modes) == 4 else 2


def bytes_needed(
    operand: MttkrpOperand, rank: int, models: int, settings: Settings, *, by_rows: bool = True
) -> int:
    """An upper estimate of what a state and its sweeps allocate.

    Unless `by_rows`, missing cells give no slice a normal matrix of its own.
    """
    schedule = list(settings.modes) * run_length(settings.modes)
    masked = by_rows and bool(operand.missing)
    state = 8 * models * rank * (2 * sum(operand.shape) + 2 * len(operand.shape) * rank)
    products = operand.mttkrp_workspace(models * rank, schedule)
    if operand.missing and masked:
        products += operand.missing.row_grams_workspace(models, rank, schedule)
    sizes = zip(settings.updates, operand.shape, strict=True)
    updates = (update.workspace(models, rank, n, masked, operand.device) for update, n in sizes)
    return state + products + max(updates)


class OperandSweeper(Sweeper):
    """Each model has its operand. Neighbours with the same one share its passes over the data."""

    def __init__(
        self, operands: list[MttkrpOperand], state: State, settings: Settings, graphs: Graphs
    ) -> None:
        (count, rank), modes, first = state.weights.shape, settings.modes, operands[0]
        self._operands, self._modes, self._updates = operands, list(modes), settings.updates
        self._length, self._shards, self._controls = run_length(modes), first.shards, np.empty(0)
        self._factors = state.factors
        if state.grams is None:
            state.grams = torch.stack([*map(self._gram, range(len(state.factors)))])
        self._models = Models(
            factors=state.factors,
            weights=state.weights,
            grams=state.grams,
            controls=state.weights.new_empty(count, 2),
            ridge=settings.ridge,
            penalties=settings.penalties(state.factors),
        )
        # For each sweep of a run and each model: every update's gain, then the penalty.
        self._log = state.weights.new_zeros(self._length, len(modes) + 1, count)
        masked, updates = bool(first.missing), [settings.updates[mode] for mode in modes]
        self._by_rows = masked and any(update.needs_row_grams for update in updates)
        self._replay = graphs.replay(
            lambda: self._sweep(self._length),
            first.device,
            capture=first.capturable
            and all(update.capturable(rank, masked, first.device) for update in updates),
            workspace=self._workspace(settings),
        )

    def _workspace(self, settings: Settings) -> int:
        count, rank = self._models.weights.shape
        return bytes_needed(self._operands[0], rank, count, settings, by_rows=self._by_rows)

    def _gram(self, mode: int) -> Tensor:
        rows = self._factors[mode].double()
        return self._shards.all_reduce(rows @ rows.mT, mode)

    def _join_update(self, mode: int, gain: Tensor) -> None:
        """Each process has updated its own slices as if they were the whole factor."""
        models = self._models
        squares = self._shards.all_reduce(torch.cat([models.weights.square(), gain[:, None]], 1))
        weights = squares[:, :-1].sqrt()
        models.factors[mode].mul_((models.weights / weights).where(weights > 0, 1)[..., None])
        models.weights[:], models.grams[mode], gain[:] = weights, self._gram(mode), squares[:, -1]

    def _from_each(
        self, serve: Callable[[MttkrpOperand, list[Tensor], Tensor], Iterator[Tensor]]
    ) -> Iterator[Tensor]:
        """What `serve` yields for each operand's factors and Gram matrices, side by side."""
        streams, first = [], 0
        for operand, sharing in groupby(self._operands):
            own = slice(first, first := first + len([*sharing]))
            factors = [factor[own] for factor in self._factors]
            streams.append(serve(operand, factors, self._models.grams[:, own]))
        if len(streams) == 1:
            return streams[0]
        return map(_side_by_side, in_branches(streams, self._log.device))

    def _sweep(self, sweeps: int) -> None:
        models, schedule = self._models, self._modes * sweeps

        def row_grams_of(
            data: MttkrpOperand, factors: list[Tensor], grams: Tensor
        ) -> Iterator[Tensor]:
            assert data.missing is not None
            return data.missing.row_grams(factors, schedule, grams)

        products = self._from_each(lambda data, factors, _: data.mttkrps(factors, schedule))
        row_grams: Iterator[Tensor | None] = repeat(None)
        if self._by_rows:
            row_grams = self._from_each(row_grams_of)
        for log in self._log[:sweeps]:
            for mode, gain in zip(self._modes, log, strict=False):
                self._updates[mode](models, Equations(mode, next(products), next(row_grams)), gain)
                if mode == self._shards.mode:
                    self._join_update(mode, gain)
            self._log_penalty(log[-1])

    def _log_penalty(self, out: Tensor) -> None:
        ridge, penalties, weights = self._models.ridge, self._models.penalties, self._models.weights
        if penalties is not None:
            terms = penalties + ridge / len(penalties) if ridge else penalties
            torch.sum(terms * weights.square(), (0, 2), out=out)
        elif ridge:
            torch.sum(ridge * weights.square(), 1, out=out)

    def run(self, controls: np.ndarray) -> np.ndarray:
        sweeps, logs = len(controls), []
        for done in range(0, sweeps, self._length):
            if not np.array_equal(controls[done], self._controls):
                self._controls = controls[done]
                self._models.controls.copy_(torch.from_numpy(self._controls), non_blocking=True)
            if sweeps - done >= self._length:
                self._replay()
            else:
                self._sweep(sweeps - done)
            logs.append(self._log.clone())
        log = self._shards.group.agreed(torch.cat(logs)).numpy(force=True)[:sweeps]
        return np.stack([log[:, :-1].sum(1), log[:, -1]], 2)


def _side_by_side(parts: Sequence[Tensor]) -> Tensor:
    """The slices of one operand may share a Gram matrix where those of another do not."""
    size = max(part.shape[1] for part in parts)
    return torch.cat([part.expand(-1, size, *part.shape[2:]) for part in parts])
