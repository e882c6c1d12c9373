"""Rows and columns that only sum up the others."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from warpfit.runtime.warning import warn

_NAME = re.compile(r"(grand |row |column )?(totals?|sum|average|mean):?", re.I)
_LEAST_OTHERS = 3  # of fewer, a small example often has the sum by chance
_ROUNDING = 1e-3


def _warn(subject: str) -> None:
    warn(f"{subject} seems to sum up the others, but is taken as data. If so, remove it")


def _sums_up(values: np.ndarray, place: int, is_named: bool) -> bool:
    own = values[place]
    if not np.isfinite(own).any() or not np.nan_to_num(own).any():
        return False
    with np.errstate(all="ignore"):
        sums = np.nansum(values, 0) - np.nan_to_num(own)
        means = sums / (np.isfinite(values).sum(0) - 1)
        return any(
            np.isclose(own, expected, _ROUNDING, 0)[np.isfinite(own)].all()
            for expected in [sums] * (is_named or len(values) > _LEAST_OTHERS) + [means] * is_named
        )


def warn_of_totals(values: np.ndarray, kind: str, labels: Sequence[Any]) -> None:
    """In the first or last row of `values`, which is a `kind` of the file."""
    for place in {0, len(values) - 1}:
        if _sums_up(values, place, bool(_NAME.fullmatch(label := str(labels[place])))):
            _warn(f"{kind} {label!r}")


def warn_of_named_totals(mode: str, labels: Sequence[str]) -> None:
    """Among the slices of a long table."""
    for label in labels:
        if _NAME.fullmatch(label) and label.lower() not in ("mean", "average"):
            _warn(f"the {mode} {label!r}")
