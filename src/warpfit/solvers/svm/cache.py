"""Rows of the kernel matrix, which all pairs of classes share."""

import numpy as np
import torch
from torch import Tensor

from warpfit.ops.distances import pairwise
from warpfit.ops.smo import update_gradients
from warpfit.ops.smo.duals import Duals
from warpfit.runtime.memory import empty
from warpfit.solvers.kernel_space import KernelSpace


class RowCache:
    """Evicts the least recently used rows. Its index is on the host."""

    def __init__(self, space: KernelSpace, capacity: int) -> None:
        self._space, samples = space, len(space.centres)
        self._rows = empty((capacity, samples), space.centres.values)
        # One more sample, the last, owns the unused slots.
        self._slot_of, self._owner = np.full(samples + 1, -1), np.full(capacity, -1)
        self._last_use, self._clock = np.arange(-capacity, 0), 0

    def _placed(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self._rows.device, non_blocking=True)

    def _fetch(self, samples: np.ndarray) -> None:
        self._clock += 1
        slots = self._slot_of[samples]
        self._last_use[slots[slots >= 0]] = self._clock
        if len(absent := samples[slots < 0]):
            freed = np.sort(np.argpartition(self._last_use, len(absent) - 1)[: len(absent)])
            self._slot_of[self._owner[freed]] = -1
            self._slot_of[absent], self._owner[freed] = freed, absent
            self._last_use[freed] = self._clock
            x, into = self._space.centres, (self._rows, self._placed(freed))
            pairwise(x, x, self._space.function, self._placed(absent), into)

    def apply(self, duals: Duals, moved: np.ndarray, changes: Tensor) -> None:
        """Bring the gradients up to date. `moved` has each change's sample, or −1 for no change."""
        wanted = np.unique(moved[moved >= 0])
        # Cached rows go first, before the others evict them.
        wanted = wanted[np.argsort(self._slot_of[wanted] < 0, kind="stable")]
        for first in range(0, len(wanted), len(self._rows)):
            self._fetch(wanted[first : first + len(self._rows)])
            slots = self._slot_of[moved]
            slots[self._last_use[slots] != self._clock] = -1
            update_gradients(duals, self._rows, self._placed(slots), changes)
