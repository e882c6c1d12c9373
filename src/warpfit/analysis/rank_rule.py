"""From a table of ranks to a recommendation."""

import pandas as pd

from warpfit.decomposition.congruence import ALIKE

MARGIN = 0.01
_EXACT = 1e-4  # errors under this differ by how far a fit went, not by its rank


def recommended(table: pd.DataFrame, *, by_stability: bool, lowest: bool) -> tuple[int, str]:
    """A rank and the reason. With `lowest`, a smaller rank gets no margin."""
    stable = table[table["stability"] >= ALIKE] if by_stability else table
    errors = (stable if len(stable) else table)["held_out_error"]
    bar = max(errors.min() * (1 if lowest else 1 + MARGIN), _EXACT)
    rank = int(errors[errors <= bar].index[0])
    among = " of the stable ranks" if by_stability and len(stable) else ""
    if rank == errors.idxmin():
        reason = f"Rank {rank} has the lowest held-out error{among}, {errors[rank]:.4g}."
    elif bar == _EXACT:
        reason = (
            f"Rank {rank} is the smallest that fits exactly, with an error of {errors[rank]:.2g}."
        )
    else:
        reason = (
            f"Rank {rank} is the smallest whose held-out error, {errors[rank]:.4g}, is within "
            f"{MARGIN:.0%} of the lowest{among}."
        )
    better = table.index[table["held_out_error"] * (1 + MARGIN) < errors[rank]]
    if not len(stable):
        reason += " But no rank is stable across the starts, so do not interpret the components."
    elif len(better) and bar > _EXACT:
        reason += (
            f" Rank {table['held_out_error'].idxmin()} predicts better, but its components differ "
            "from start to start."
        )
    if errors[rank] >= 1:
        reason += " It predicts no better than zero does: the data may have no low-rank structure."
    elif rank == table.index[-1] and len(table) > 1 and bar > _EXACT:
        reason += " It is the largest that was tried, so try larger ones."
    return rank, reason
