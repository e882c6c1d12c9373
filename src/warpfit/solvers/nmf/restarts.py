"""Fit many starts, as many at once as the memory allows."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from warpfit.data.storage.checkpoint import NO_CHECKPOINT, Checkpoint
from warpfit.ops.tiling import ceil_div
from warpfit.runtime.memory import halved
from warpfit.runtime.progress import progress_bar
from warpfit.solvers.nmf.fit import Batch, Fitted, fit
from warpfit.solvers.nmf.problem import Problem
from warpfit.solvers.nmf.start import nndsvd, random_start, random_starts
from warpfit.solvers.nmf.steps import bytes_needed

_MOST_AT_ONCE = 1024
_REMEDY = "Lower n_components, or use dtype='float32'"


class Restarts:
    """The first of `count` fits starts from `init`, and the rest at random."""

    def __init__(
        self,
        problem: Problem,
        rank: int,
        count: int,
        init: str | list[Tensor],
        rng: np.random.RandomState,
    ) -> None:
        self._problem, self._rank, self._count = problem, rank, count
        self._init, self._rng, operand = init, rng, problem.operand
        self._needed = partial(bytes_needed, operand, rank, settings=problem.settings)
        self._at_once = halved(
            min(count, _MOST_AT_ONCE), lambda models: operand.make_room(self._needed(models))
        )
        operand.require(self._needed(self._at_once), _REMEDY)
        self._begun = 0
        self._seeds: list[int] = []
        self._first_shuffle: Any = None  # the generator's state

    def _first_start(self) -> list[Tensor]:
        problem, init = self._problem, self._init
        if init == "random":
            return random_start(problem, self._rank, self._rng)
        if isinstance(init, str):
            return nndsvd(problem, self._rank, init, self._rng)
        return [problem.in_own_units(factor, mode) for mode, factor in enumerate(init)]

    def _next_batch(self) -> Batch:
        if (first := self._begun) == 0:
            init = self._first_start()
            self._seeds = self._rng.randint(2**31, size=self._count - 1).tolist()
            self._first_shuffle = self._rng.get_state(legacy=False)
        elif self._problem.settings.shuffle:  # so that a start's course is the same in any batch
            self._rng.set_state(self._first_shuffle)
        self._begun = min(first + self._at_once, self._count)
        seeds = self._seeds[max(first - 1, 0) : self._begun - 1]
        values = random_starts(self._problem, self._rank, seeds)
        if first == 0:
            pairs = zip(init, values, strict=True)
            values = [torch.cat([f[None].to(v), v]).contiguous() for f, v in pairs]
        return Batch.begin(self._problem, values, first)

    def each(
        self,
        progress: bool | None,
        batch: Batch | None = None,
        checked: Callable[[Batch], None] = lambda batch: None,
    ) -> Iterator[Fitted]:
        """Yield the fits as they end, those of a `batch` that is under way first."""
        max_iter, group = self._problem.settings.max_iter, self._problem.operand.shards.group

        def report(batch: Batch) -> None:
            update((self._begun - 1) // self._at_once * max_iter + batch.done, "")
            checked(batch)

        total = ceil_div(self._count, self._at_once) * max_iter
        with progress_bar("NMF iterations", total, False if group.rank else progress) as update:
            while batch or self._begun < self._count:
                for fitted in fit(self._problem, batch or self._next_batch(), report, self._rng):
                    if not all(factor.isfinite().all() for factor in fitted.factors):
                        raise ValueError(
                            "the fit overflowed. Use dtype='float64', a beta_loss nearer to 1, or "
                            "a start nearer to the data"
                        )
                    yield fitted
                batch = None

    def best(self, progress: bool | None, checkpoint: Checkpoint = NO_CHECKPOINT) -> Fitted:
        problem, operand = self._problem, self._problem.operand
        best, least, batch = None, np.inf, None
        if saved := checkpoint.resumed(operand):
            best, least = saved["best"] and Fitted(*saved["best"]), saved["least"]
            batch, self._begun = Batch(**saved["batch"]), saved["begun"]
            self._seeds, self._first_shuffle = saved["seeds"], saved["first_shuffle"]
            operand.require(self._needed(len(batch.running)), _REMEDY)
            if problem.settings.shuffle:
                self._rng = deepcopy(self._rng)  # it may be NumPy's global one
                self._rng.set_state(saved["rng"])
            del saved

        def record(batch: Batch) -> dict[str, Any]:
            return {
                "batch": vars(batch) | {"values": operand.shards.joined(batch.values)},
                "begun": self._begun,
                "seeds": self._seeds,
                "first_shuffle": self._first_shuffle,
                "rng": self._rng.get_state(legacy=False),
                "best": best,
                "least": least,
            }

        for fitted in self.each(progress, batch, lambda b: checkpoint.offer(partial(record, b))):
            objective = 0.0  # one fit alone is spared a pass over the data
            if self._count > 1:
                objective = problem.objective(fitted.factors, problem.divergence(fitted.factors))
            if best is None or objective < least:
                best, least = fitted, objective
        assert best is not None
        return best
