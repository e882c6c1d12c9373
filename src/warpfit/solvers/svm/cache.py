"""Rows of the kernel matrix, which all the problems share."""

import numpy as np
import torch
from torch import Tensor

from warpfit.ops.distances import among
from warpfit.ops.smo import update_gradients
from warpfit.ops.smo.duals import Duals, SetMatrices
from warpfit.runtime.memory import empty
from warpfit.solvers.svm.matrix import Computed, KernelMatrix
from warpfit.solvers.svm.plan import Plan, Settings


class RowCache:
    """Evicts the least recently used rows. The host decides which, and tells the device."""

    def __init__(self, matrix: KernelMatrix, plan: Plan) -> None:
        self._matrix, self._plan = matrix, plan
        self._is_set_up = False

    def _set_up(self) -> None:
        matrix, plan, samples = self._matrix, self._plan, len(self._matrix.like)
        self._is_set_up = True
        self._rows = empty((plan.cache_rows, samples), matrix.like)
        if plan.fills_cache:
            self._slots = torch.arange(samples, device=self._rows.device)
            matrix.fill(self._slots, self._rows, self._slots)
            return
        # One more sample, the last, owns the unused slots and stands for none.
        self._slot_of, self._owner = np.full(samples + 1, -1), np.full(plan.cache_rows, -1)
        self._slots = torch.tensor(self._slot_of, device=self._rows.device)
        self._last_use, self._clock = np.arange(-plan.cache_rows, 0), 0

    def try_without(self, duals: Duals, settings: Settings) -> bool:
        """Whether first steps that need no cache have solved all the problems."""
        if not (rows := self._plan.opening_rows) or not isinstance(self._matrix, Computed):
            return False
        from warpfit.ops.smo.opening import first_steps

        return first_steps(duals, *self._matrix, settings.tol, settings.most_steps, rows)

    def _distinct(self, samples: Tensor) -> np.ndarray:
        occurs = torch.zeros_like(self._slots, dtype=torch.bool)
        return np.flatnonzero(occurs.index_fill_(0, samples.flatten(), True).numpy(force=True)[:-1])

    def _fetch(self, samples: np.ndarray) -> None:
        self._clock += 1
        slots = self._slot_of[samples]
        self._last_use[slots[slots >= 0]] = self._clock
        if not len(absent := samples[slots < 0]):
            return
        freed = np.sort(np.argpartition(self._last_use, len(absent) - 1)[: len(absent)])
        news = torch.from_numpy(np.stack([self._owner[freed], absent, freed]))
        self._slot_of[self._owner[freed]] = -1
        self._slot_of[absent], self._owner[freed] = freed, absent
        self._last_use[freed] = self._clock
        evicted, fetched, places = news.to(self._rows.device, non_blocking=True)
        self._slots.index_fill_(0, evicted, -1).index_copy_(0, fetched, places)
        self._matrix.fill(fetched, self._rows, places)

    def among(self, sets: Tensor) -> SetMatrices:
        """Within each set of samples."""
        if not self._is_set_up:
            self._set_up()
        if self._plan.fills_cache:
            return SetMatrices(self._rows, sets, sets)
        if self._plan.multiplies_sets and isinstance(self._matrix, Computed):
            return SetMatrices(among(*self._matrix, sets).flatten(0, 1))
        self._fetch(self._distinct(sets))
        return SetMatrices(self._rows, self._slots[sets], sets)

    def apply(self, duals: Duals, samples: Tensor, changes: Tensor) -> np.ndarray:
        """Update the gradients for the `changes` of these `samples`. Which problems had any?"""
        has_moved = changes != 0
        moved, going = samples.where(has_moved, -1), has_moved.any(1).numpy(force=True)
        if self._plan.fills_cache:
            update_gradients(duals, self._rows, moved, changes)
            return going
        wanted, capacity = self._distinct(moved), len(self._rows)
        # Cached rows go first, before the others evict them.
        wanted = wanted[np.argsort(self._slot_of[wanted] < 0, kind="stable")]
        for first in range(0, len(wanted), capacity):
            if first:
                moved.masked_fill_(self._slots[moved] >= 0, -1)
            self._fetch(wanted[first : first + capacity])
            update_gradients(duals, self._rows, self._slots[moved], changes)
        return going
