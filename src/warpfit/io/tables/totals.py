"""Rows and columns that only sum up the others."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from warpfit.runtime.warning import warn

_NAME = re.compile(r"(grand |row |column )?(totals?|sum|average|mean):?", re.I)
_LEAST_TERMS = 3  # fewer often have that sum by chance
_ROUNDING = 1e-3


def _warn(subject: str) -> None:
    warn(f"{subject} seems to sum up the others, but is taken as data. If so, remove it")


def _is_total(values: np.ndarray, place: int, is_named: bool) -> bool:
    if not (own := np.nan_to_num(values[place])).any():
        return False
    with np.errstate(all="ignore"):
        sums, counts = np.nansum(values, 0) - own, np.isfinite(values).sum(0) - 1
        known = np.isfinite(values[place])
        is_sum, is_mean = (
            np.isclose(own, x, _ROUNDING, 0)[known].all() for x in (sums, sums / counts)
        )
    if is_named:
        return bool(is_sum or is_mean)
    return bool(is_sum and ((np.nan_to_num(values) != 0).sum(0) > _LEAST_TERMS).mean() > 0.5)


def warn_of_totals(values: np.ndarray, kind: str, labels: Sequence[Any]) -> None:
    """Look at the first and last row of `values`. `kind` is "row" or "column" in the file."""
    for place in {0, len(values) - 1}:
        if _is_total(values, place, bool(_NAME.fullmatch(label := str(labels[place])))):
            _warn(f"{kind} {label!r}")


def warn_of_named_totals(mode: str, labels: Sequence[str]) -> None:
    """Look at the labels of a mode of a long table."""
    for label in labels:
        if _NAME.fullmatch(label) and label.lower() not in ("mean", "average"):
            _warn(f"the {mode} {label!r}")
