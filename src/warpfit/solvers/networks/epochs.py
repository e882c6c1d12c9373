"""Run a training step over the data in mini-batches, an epoch at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from warpfit.ops.layers import Program
from warpfit.ops.layers.passes import Schedule
from warpfit.solvers.networks.steps import Optimiser

_PROBED_ROWS = 256


@dataclass
class EpochRunner:
    program: Program
    optimiser: Optimiser
    rows: np.ndarray  # the samples to train on
    batch: int
    shuffle: Callable[[np.ndarray], np.ndarray] | None
    seed: int = 0  # of the noise
    sample_weight: np.ndarray | None = None

    def __post_init__(self) -> None:
        self._next_schedule: Schedule | None = None
        rows, weights = self.rows, self.sample_weight
        counted = rows if weights is None else rows[weights[rows] > 0]
        self._probed = counted[:: len(counted) // _PROBED_ROWS + 1] if len(counted) else rows[:1]

    def _batches(self, rows: np.ndarray) -> Schedule:
        """A schedule whose rates and random keys are still zero."""
        steps = -(-len(rows) // self.batch)
        filled, shares = np.resize(rows, (steps, self.batch)), np.zeros((steps, self.batch))
        shares.ravel()[: len(rows)] = 1 if self.sample_weight is None else self.sample_weight[rows]
        totals = shares.sum(1)
        totals[totals == 0] = np.inf
        shares /= totals[:, None]
        counts = np.diff(np.minimum(np.arange(steps + 1) * self.batch, len(rows)))
        zeros = np.zeros(steps)
        return Schedule(filled, shares, zeros, self.optimiser.alpha / totals, counts, zeros)

    def _shuffled_batches(self) -> Schedule:
        if self.shuffle is None:
            return self._batches_in_order
        self.rows = self.shuffle(self.rows)
        return self._batches(self.rows)

    @cached_property
    def _batches_in_order(self) -> Schedule:
        return self._batches(self.rows)

    def _rates(self, steps: int) -> np.ndarray:
        optimiser, rule = self.optimiser, self.optimiser.rule
        if rule.kind != "adam":
            return np.full(steps, optimiser.rate)
        taken = optimiser.steps + 1 + np.arange(steps)
        return optimiser.rate * np.sqrt(1 - rule.beta_2**taken) / (1 - rule.momentum**taken)

    def _mean_loss(self, schedule: Schedule, prepare: bool = False) -> float:
        steps, most, total = len(schedule.rows), self.program.steps_at_once, 0.0
        if self.program.noises:
            generator = np.random.default_rng([self.seed, self.optimiser.steps])
            schedule = schedule._replace(keys=generator.integers(2**32, size=steps))
        for first in range(0, steps, most):
            parts = self.program.run(schedule.part(slice(first, first + most)))
            if prepare and self._next_schedule is None:  # while the device works
                self._next_schedule = self._shuffled_batches()
            total += sum(parts.tolist())
        return total / int(schedule.counts.sum())

    def run(self, *, last: bool) -> float:
        """The mean loss of the epoch's batches."""
        schedule, self._next_schedule = self._next_schedule or self._shuffled_batches(), None
        steps = len(schedule.rows)
        loss = self._mean_loss(schedule._replace(rates=self._rates(steps)), prepare=not last)
        self.optimiser.steps += steps
        return loss

    def probe(self) -> float:
        """The loss of a few samples, always the same ones, with no change to weights or moments."""
        moments = list(self.optimiser.moments.values())
        kept = [values.clone() for values in moments]
        torch._foreach_zero_(moments)  # so that at a rate of zero no weight moves
        loss = self._mean_loss(self._batches(self._probed))
        torch._foreach_copy_(moments, kept)
        return loss
