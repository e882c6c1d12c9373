"""Ranks, restarts and folds side by side. A lower rank is padded with components at zero."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from warpfit.data.operands.held_out import training_bytes
from warpfit.data.operands.protocols import MttkrpOperand, Operand
from warpfit.ops import fold_update
from warpfit.ops.als_update.models import Models
from warpfit.ops.fold_update.layout import Blocks
from warpfit.ops.observed import LARGEST_SLAB
from warpfit.solvers.als import compiled, polish
from warpfit.solvers.als.fit import Als
from warpfit.solvers.als.folds import Folds, classes_for
from warpfit.solvers.als.settings import Settings
from warpfit.solvers.als.state import State
from warpfit.solvers.als.sweeps import bytes_needed
from warpfit.solvers.als.trace import Trace
from warpfit.solvers.als.updates import Equations, Update
from warpfit.solvers.driver import Driver

_LARGEST_WAVE = 2048


class Trial(NamedTuple):
    fold: int  # or −1, to fit all the data
    rank: int
    seed: int


def _in_blocks(whole: Operand, classes: int, rank: int, settings: Settings) -> bool:
    is_plain = whole.missing is None and not settings.is_constrained
    return is_plain and fold_update.applies(rank, classes, whole.device)


@dataclass
class _AroundBlocks(Update):
    """For complete data, where the only missing cells are those that a fold holds out."""

    blocks: Blocks
    nonnegative: bool
    needs_row_grams = False

    def __call__(self, models: Models, equations: Equations, gain: Tensor) -> None:
        mode, product, _ = equations
        fold_update.fold_update(models, self.blocks, mode, product, gain, self.nonnegative)

    def capturable(self, rank: int, masked: bool, device: torch.device) -> bool:
        return True


def random_wave(
    operands: Sequence[MttkrpOperand], trials: Sequence[Trial], settings: Settings
) -> State:
    """Each trial has its operand. Its start depends only on its seed, whatever is beside it."""
    first, width = operands[0], max(trial.rank for trial in trials)
    values = np.zeros((len(trials), width, sum(first.shape)))
    for own, trial in zip(values, trials, strict=True):
        np.random.default_rng(trial.seed).standard_normal(out=own[: trial.rank])
    factors, gaps = [], [operand.missing for operand in operands if operand.missing]
    for mode, part in enumerate(torch.from_numpy(values).split(list(first.shape), 2)):
        rows = part.to(first.device, first.dtype)
        if gaps and mode not in settings.interpolated:
            rows = rows * torch.stack([gap.seen[mode] for gap in gaps])[:, None]
        factors.append(normalize(rows.abs() if mode in settings.nonnegative else rows, dim=2))
    losses = [float(operand.squared_norm > 0) for operand in operands]
    return State(
        torch.zeros(len(trials), width, dtype=torch.float64, device=first.device),
        [factor.contiguous() for factor in factors],
        [Trace(loss, loss, number=number) for number, loss in enumerate(losses)],
    )


class Trials(Als):
    """All trials have a fold, or none has. A wave is as wide as its highest rank.

    A fold that has one of the `sketches` is fitted to that.
    """

    def __init__(
        self,
        folds: Folds,
        trials: Iterable[Trial],
        settings: Settings,
        sketches: Mapping[int, MttkrpOperand] | None = None,
    ) -> None:
        self._folds, self._trials = folds, sorted(trials, key=lambda trial: -trial.rank)
        super().__init__(folds.whole, settings, iter(()), len(self._trials))
        self._sketches, self.wave_size = sketches or {}, _LARGEST_WAVE

    def _data(self, trial: Trial) -> MttkrpOperand:
        return self._sketches.get(trial.fold) or self._folds.data(trial.fold)

    def start(self, numbers: range) -> None:
        vars(self).pop("_wave", None)  # its memory is needed for the next
        folds, first = self._folds, self._trials[numbers.start]
        in_blocks = _in_blocks(folds.whole, folds.classes, first.rank, self._settings)
        needed = partial(
            _bytes_needed, self._data(first), first.rank, folds.classes, self._settings, in_blocks
        )
        count = folds.budget.reserve_wave(len(numbers), needed, "Lower the ranks")
        self._wave_trials = sorted(self._trials[numbers.start :][:count])
        self._begin(self._wave_trials)

    def _begin(self, trials: list[Trial]) -> None:
        self._begin_wave(random_wave([*map(self._data, trials)], trials, self._settings))

    def _assignment(self) -> tuple[list[MttkrpOperand], Settings]:
        folds, settings, rank = self._folds, self._settings, self._wave.weights.shape[1]
        trials = [self._wave_trials[trace.number] for trace in self._wave.traces]
        operands = [*map(self._data, trials)]
        in_blocks = _in_blocks(folds.whole, folds.classes, rank, settings)
        if compiled.applies(operands, rank, settings) or not in_blocks:
            return operands, settings
        chosen, ranks, _ = map(list, zip(*trials, strict=True))
        blocks = folds.blocks(chosen, ranks, self._wave.factors)
        updates = [_AroundBlocks(blocks, update.nonnegative) for update in settings.updates]
        return operands, replace(settings, updates=updates)

    def results(self, driver: Driver) -> Iterator[tuple[Trial, State]]:
        """Yield each trial with its model, without the padding, as it ends."""
        for state in driver.each(self):
            trial = self._wave_trials[state.traces[0].number]
            factors = [factor[:, : trial.rank] for factor in state.factors]
            yield trial, replace(state, weights=state.weights[:, : trial.rank], factors=factors)


class PolishedTrials(Trials):
    """They go on with the true data, from their `fits` to sketches."""

    def __init__(self, folds: Folds, fits: Mapping[Trial, State], settings: Settings) -> None:
        super().__init__(folds, fits, settings)
        self._fits = fits

    def _begin(self, trials: list[Trial]) -> None:
        fits, width = [self._fits[trial] for trial in trials], max(trial.rank for trial in trials)

        def padded(parts: Iterable[Tensor]) -> Tensor:
            return torch.cat([pad(p.movedim(1, -1), (0, width - p.shape[1])) for p in parts])

        by_mode = zip(*(fit.factors for fit in fits), strict=True)
        factors = [padded(own).mT.contiguous() for own in by_mode]
        test = self.check_interval, self._settings.tol
        traces = [replace(fit.traces[0].off_sketch(*test), number=n) for n, fit in enumerate(fits)]
        self._begin_wave(State(padded(fit.weights for fit in fits), factors, traces))
        self.early_check = self.n_iter + polish.SWEEPS


def _bytes_needed(
    sample: MttkrpOperand, rank: int, classes: int, settings: Settings, in_blocks: bool, count: int
) -> int:
    grams = 16 * count * classes * len(sample.shape) * rank**2
    sweeps = bytes_needed(sample, rank, count, settings, by_rows=not in_blocks)
    return 2 * sweeps + grams + 32 * count * rank * max(sample.shape)


def least_workspace(whole: MttkrpOperand, rank: int, folds: int, settings: Settings) -> int:
    """For the training sets, and one trial of a fold."""
    classes, order, pairs = classes_for(folds), len(whole.shape), rank * (rank + 1) // 2
    needed = _bytes_needed(whole, rank, classes, settings, True, 1)
    masking = min(math.prod(whole.shape), whole.nnz or LARGEST_SLAB) * (whole.dtype.itemsize + 1)
    if not _in_blocks(whole, classes, rank, settings):  # each slice has a normal matrix
        masking += masking + whole.mttkrp_workspace(pairs, [*range(order)] * 2)
        masking += 96 * rank**2 * sum(whole.shape)
    return training_bytes(whole, folds) + needed + 2 * masking
