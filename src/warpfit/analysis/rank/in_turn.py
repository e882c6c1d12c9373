"""The evidence on models whose ranks are fitted in turn, each with its starts together."""

import math
from abc import ABC, abstractmethod

import numpy as np
import pandas as pd

from warpfit.analysis.rank.rule import MARGIN, Evidence, in_doubt
from warpfit.analysis.rank.table import FAR, MORE_STARTS, flaw_of, matched, weakest_recurrence
from warpfit.data.operands.protocols import Operand
from warpfit.runtime.progress import progress_bar
from warpfit.solvers.als.state import State


class Family(ABC):
    """A kind of model on some data. Losses are shares of that of having no component."""

    margin, far = MARGIN, FAR

    @abstractmethod
    def fits(self, rank: int, count: int) -> list[State]:
        """To all the data, from new random starts."""

    @abstractmethod
    def held_out(self, rank: int, count: int) -> np.ndarray:
        """Each fold's part of the loss on the cells that it holds out, for its best start."""

    @abstractmethod
    def operand(self, rank: int) -> Operand: ...

    def loss(self, fit: State) -> float:
        return fit.traces[0].rel_error ** 2

    def comparable(self, fit: State) -> State:
        return fit


def _evidence(
    family: Family, fits: dict[int, list[State]], by_fold: dict[int, np.ndarray]
) -> Evidence:
    rows, flaws, lower, lower_loss = {}, {}, 0, 1.0
    for rank, states in fits.items():
        losses, found = [*map(family.loss, states)], matched([*map(family.comparable, states)])
        stuck_from = max((lower_loss - losses[0]) / (rank - lower) / 2, family.far * losses[0])
        rows[rank] = {
            "train_error": math.sqrt(losses[0]),
            "held_out_error": math.sqrt(by_fold[rank].sum()),
            "stability": np.median(found[1:].mean(1)),
            "recurrence": weakest_recurrence(losses, found, stuck_from),
        }
        if flaw := flaw_of(family.operand(rank), states[0]):
            flaws[rank] = flaw
        lower, lower_loss = rank, losses[0]
    table = pd.DataFrame.from_dict(rows, "index").rename_axis("rank")
    return Evidence(table, by_fold, flaws, False, family.margin)


def compared_in_turn(
    family: Family, ranks: list[int], n_init: int, progress: bool | None
) -> tuple[Evidence, dict[int, list[State]]]:
    """And each rank's fits to all the data, with the best first."""
    fits, by_fold = {}, {}
    with progress_bar("ranks", len(ranks), progress) as update:
        for done, rank in enumerate(ranks, 1):
            fits[rank] = sorted(family.fits(rank, n_init), key=lambda fit: fit.loss)
            by_fold[rank] = family.held_out(rank, n_init)
            update(done, "")
        for rank in in_doubt(_evidence(family, fits, by_fold)):
            fits[rank] += family.fits(rank, MORE_STARTS * n_init)
            fits[rank].sort(key=lambda fit: fit.loss)
    for rank, (best, *others) in fits.items():
        fits[rank] = [best.on(family.operand(rank).device), *others]
    return _evidence(family, fits, by_fold), fits
