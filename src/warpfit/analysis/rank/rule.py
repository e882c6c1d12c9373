"""From the evidence on each rank to a recommendation, and the doubts about it."""

from typing import NamedTuple

import numpy as np
import pandas as pd

MARGIN = 0.01
STABLE = 0.75  # the share of the starts that must find each component
EXACT = 1e-4  # errors under this differ by how far a fit went, not by its rank
_HOPELESS = 0.5  # a share that more starts would hardly lift to STABLE
_FIRM = 0.9
_MUCH_MORE = 0.02  # of the data's sum of squares


class Evidence(NamedTuple):
    table: pd.DataFrame
    by_fold: dict[int, np.ndarray]  # each rank's `errors`, or their squares, in each fold
    flaws: dict[int, str]  # of the ranks whose best fit cannot be interpreted
    can_rotate: bool  # as a matrix's components can, so that starts need not agree
    margin: float = MARGIN  # within which a smaller rank's error is as good as the lowest

    @property
    def errors(self) -> pd.Series:
        return self.table.get("typical_error", self.table["held_out_error"])

    def sound(self, least: float) -> pd.Series:
        """The errors of the ranks whose weakest component recurs so often."""
        recurs = (self.table["recurrence"] >= least) | self.can_rotate
        return self.errors[recurs & ~self.table.index.isin(self.flaws)]


class Advice(NamedTuple):
    rank: int
    reason: str
    doubts: list[str]


def _smallest_good(errors: pd.Series, margin: float) -> int:
    return int(errors.index[errors <= max(errors.min() * (1 + margin), EXACT)][0])


def in_doubt(evidence: Evidence) -> list[int]:
    """The ranks that more starts could move past STABLE, and so change the advice."""
    sure, possible = evidence.sound(1), evidence.sound(_HOPELESS)
    others = possible.drop(sure.index)
    return [
        rank
        for rank in others.index
        if _smallest_good(possible[[*sure.index.union([rank])]], evidence.margin) == rank
    ]


def _doubts(evidence: Evidence, rank: int) -> list[str]:
    table, errors, doubts = evidence.table, evidence.errors, []
    share = table["recurrence"][rank]
    if rank not in evidence.sound(STABLE):
        doubts.append("No rank is stable across the starts, so do not interpret the components.")
    elif share < _FIRM and not evidence.can_rotate:
        doubts.append(f"Only {share:.0%} of the starts find the weakest component of rank {rank}.")
    if errors[rank] >= 1:
        return [
            *doubts,
            "It predicts no better than zero, or the mean: the data may have no low rank.",
        ]
    if errors[rank] <= EXACT:
        return doubts
    for lower in table.index[table.index < rank][-1:]:
        if (evidence.by_fold[rank] >= evidence.by_fold[lower]).any():
            doubts.append(f"In some folds rank {rank} predicts no better than rank {lower}.")
    if (more := errors[rank] ** 2 - errors.min() ** 2) > _MUCH_MORE:
        doubts.append(f"Another rank predicts {more:.0%} more of the variance.")
    if rank == table.index[-1] and len(table) > 1:
        doubts.append(f"Rank {rank} is the largest that was tried, so try larger ones.")
    return doubts


def recommended(evidence: Evidence) -> Advice:
    stable, name = evidence.sound(STABLE), "held-out error"
    errors = stable if len(stable) else evidence.errors
    rank, best = _smallest_good(errors, evidence.margin), evidence.errors.idxmin()
    name += " for a typical sample" * ("typical_error" in evidence.table)
    among = " among the stable ranks" * (len(stable) > 0 and not evidence.can_rotate)
    if rank == errors.idxmin():
        reason = f"Rank {rank} has the lowest {name}{among}, {errors[rank]:.4g}."
    elif errors[rank] <= EXACT:
        reason = (
            f"Rank {rank} is the smallest that fits exactly, with an error of {errors[rank]:.2g}."
        )
    else:
        reason = (
            f"Rank {rank} is the smallest whose {name}, {errors[rank]:.4g}, is within "
            f"{MARGIN:.0%} of the lowest{among}."
        )
    if errors[rank] > max(evidence.errors[best] * (1 + evidence.margin), EXACT):
        share = evidence.table["recurrence"][best]
        fault = f"only {share:.0%} of the starts find its weakest component"
        if best not in errors:
            reason += f" Rank {best} predicts better, but {evidence.flaws.get(best, fault)}."
    return Advice(rank, reason, _doubts(evidence, rank))
