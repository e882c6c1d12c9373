"""What every consensus of one analysis shares: the starts' components, and facts of the data."""

import math
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
import torch

from warpfit.analysis.pool import Clusters, Pool
from warpfit.analysis.programs.counts import Counts, examples, places_among, unique_index
from warpfit.analysis.programs.selection import Statistics
from warpfit.runtime.warning import warn

STABLE = 0.9
_UNEVEN = 2  # noise gains up to so much more, since cells differ in their totals


def pool_of(components: np.ndarray) -> Pool:
    return Pool(torch.from_numpy(components))


def clusters_of(pool: Pool, threshold: float = math.inf) -> Clusters:
    """With one seed, so that a choice that is made again gives the same programmes."""
    return pool.clusters(threshold, np.random.RandomState(0))


@dataclass(frozen=True)
class Starts:
    components: dict[int, np.ndarray]  # for each k, float32 (n_init, k, chosen genes)
    table: pd.DataFrame
    cells: pd.Index
    symbols: pd.Index  # as in `Counts`
    places: np.ndarray  # of the chosen genes
    statistics: Statistics
    counts: Counts | None
    owns_counts: bool  # or they are the user's, and too large to copy or to save

    def __reduce__(self) -> tuple[Any, ...]:
        kept = self if self.owns_counts else replace(self, counts=None)
        return Starts, tuple(vars(kept).values())

    @property
    def genes(self) -> pd.Index:
        return unique_index(self.symbols)

    def places_in(self, new: Counts) -> np.ndarray:
        """Where other counts have each chosen gene, or -1."""
        if isinstance(new.genes, pd.RangeIndex) or isinstance(self.genes, pd.RangeIndex):
            if len(new.genes) != len(self.genes):
                raise ValueError(
                    f"new has {len(new.genes)} genes, but {len(self.genes)} were fitted. Genes can "
                    "be matched only if both have names, as an AnnData or a DataFrame does"
                )
            return self.places
        wanted = self.genes[self.places]
        absent = wanted[(places := places_among(new.symbols, self.symbols)[self.places]) < 0]
        problem = f"new lacks {len(absent)} of the {len(wanted)} fitted genes"
        if 2 * len(absent) > len(wanted):
            raise ValueError(f"{problem}: {examples(absent)}. It has {examples(new.genes)}")
        if len(absent):
            warn(f"{problem}, which are left out: {examples(absent)}")
        return places

    def _gains_more_than_noise(self, fewer: int, more: int) -> bool:
        """A component of pure noise takes its largest singular value (Marchenko and Pastur)."""
        by_noise = (
            np.count_nonzero(self.statistics.totals) ** -0.5 + len(self.places) ** -0.5
        ) ** 2
        before, after = self.table["error"][[fewer, more]] ** 2
        return bool(before - after > _UNEVEN * by_noise * (more - fewer) * before)

    def recommendation(self) -> tuple[int, str]:
        """A number of programmes, and the reason."""
        table = self.table
        if len(table) == 1:
            return int(table.index[0]), "Only one k was fitted."
        sound = table[table["doubtful"] == 0]
        if not (stable := sound.index[sound["stability"] >= STABLE].tolist()):
            k = int((sound if len(sound) else table)["stability"].idxmax())
            cause = f"reaches a stability of {STABLE}" if len(sound) else "is free of doubt"
            return k, f"No k {cause}, so take {k}, the most stable, with caution."
        k = reduce(lambda k, more: more if self._gains_more_than_noise(k, more) else k, stable)
        reason = f"k = {k} has a stability of {STABLE} or more, and no doubtful programme."
        if k == max(self.components):
            return k, f"{reason} It is the highest that was fitted, so try higher ones too."
        return k, f"{reason} Each higher k lacks that, or fits little better than noise would."
