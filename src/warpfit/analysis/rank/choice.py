"""What `select_rank` returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd


@dataclass(eq=False, repr=False)
class RankChoice:
    """The result of `select_rank`: a recommended rank, its evidence, and the models.

    Printing it shows the table and the reason.

    Attributes
    ----------
    rank : int or tuple of int
        The recommended rank. For Tucker, it has one for each mode.
    reason : str
        Why it is recommended, and then the `doubts`, in a few sentences.
    table : pandas.DataFrame
        A row for each rank, indexed by the rank, with these columns:

        - `train_error`: the relative error of that rank's model in `models`.
        - `held_out_error`: the relative error over all cells, each predicted by the best start
          of the fold that held it out.
        - `stability`: the median congruence of the other starts with the best one, at most 1.
          The congruence of two components is the absolute product of their cosines in each
          mode. That of two fits is the mean over their matched components.
        - `core_consistency`: Bro and Kiers's diagnostic, from -100, which stands for anything
          lower too, to 100. It takes no part in the recommendation. It is NaN for a matrix, and
          absent for PARAFAC2 and the Poisson loss.
        - `typical_error`, for NMF in place of that: the geometric mean of the samples' own
          held-out errors.
        - `recurrence`: the share of the starts that find the weakest component of the best one,
          with a congruence of 0.9 or more. Starts stuck at a far higher error are left out.

        For Tucker it has `size`, the numbers in the model; `train_error`; and `elbow`, how many
        times more a number gains up to that model than after it.
    models : dict of CPModel, TuckerModel, Parafac2Model or NMF
        For each rank, the best of the starts that were fitted to all the data.
    doubts : tuple of str
        A sentence for each way in which the evidence is weak. It is empty if there is none.
    hold_out : {"cells", "fibers"} or None
        What the folds held out.

    See Also
    --------
    select_rank : Make one.
    plot.rank_choice : Draw the table.

    Examples
    --------
    >>> import numpy as np
    >>> import warpfit as wf
    >>> rng = np.random.default_rng(0)
    >>> x = np.einsum("ir,jr,kr->ijk", *rng.normal(size=(3, 12, 2)))
    >>> x += rng.normal(0, 0.1, x.shape)
    >>> choice = wf.select_rank(x, [1, 2], n_init=4, random_state=0)
    >>> choice.table["held_out_error"].round(2).to_dict()
    {1: 0.61, 2: 0.09}
    >>> choice.models[choice.rank].shape
    (12, 12, 12)
    """

    rank: Any
    reason: str
    table: pd.DataFrame
    models: dict[Any, Any]
    doubts: tuple[str, ...] = ()
    hold_out: str | None = None

    def __repr__(self) -> str:
        return f"{self.table.to_string(float_format='{:.4g}'.format)}\n{self.reason}"


def with_doubts(reason: str, doubts: Sequence[str]) -> str:
    return " ".join([reason, *["The evidence is weak."] * bool(doubts), *doubts])
