"""A column of dates or times as a trend and cycles."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from warpfit.data.inputs.dates import is_day_first, parse_dates
from warpfit.estimators.table.cells import LOST, distinct_texts
from warpfit.runtime.warning import warn

_DAYS_A_YEAR = 365.2425
_MOST_SPANS = 1.5  # of the training dates, from their middle


def holds_dates(column: pd.Series) -> bool:
    return pd.api.types.infer_dtype(column) in ("datetime64", "datetime", "date")


def _times(column: pd.Series, day_first: bool | None) -> pd.DatetimeIndex:
    if column.dtype.kind == "M":
        return pd.DatetimeIndex(column)
    codes, texts = distinct_texts(column)
    texts = ["" if text in LOST else text for text in texts]

    def error_at(place: int, cause: str) -> ValueError:
        return ValueError(f"column {column.name!r} has {texts[place][:40]!r}, which {cause}")

    day_first = is_day_first(texts, error_at) if day_first is None else day_first
    return parse_dates([*texts, ""], day_first, error_at)[codes]


def _days(times: pd.DatetimeIndex) -> np.ndarray:
    """Since 1970, in UTC. A missing time gives NaN."""
    return (times.to_numpy("datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "D")


def _waves(*turns: np.ndarray) -> np.ndarray:
    """Sines and cosines, so that the end of a cycle is beside its start."""
    angles = 2 * np.pi * np.column_stack(turns)
    return np.c_[np.sin(angles), np.cos(angles)]


_CYCLES = {
    "season": lambda days: _waves(days / _DAYS_A_YEAR),
    "weekday": lambda days: np.floor(days)[:, None] % 7 == np.arange(7),
    "time of day": lambda days: _waves(days, 2 * days),  # a day often has two peaks
}


@dataclass(eq=False)
class Dates:
    """A trend, and the `cycles` that varied in training. A missing date gives zeros."""

    first: float  # the training dates' range, in days
    last: float
    cycles: list[str]
    has_zone: bool
    day_first: bool | None = None  # how training read 03/04/2024, if it met that form

    @classmethod
    def fitted(cls, column: pd.Series) -> Self:
        times = _times(column, None).dropna()
        if times.empty:
            return cls(0.0, 0.0, [], has_zone=False)
        is_monthly = times.day.nunique() == 1 or times.is_month_end.all()
        varies = {
            "season": times.month.nunique() > 1,
            "weekday": times.weekday.nunique() > 1 and not is_monthly,
            "time of day": (times - times.normalize()).nunique() > 1,
        }
        cycles = [cycle for cycle in _CYCLES if varies[cycle]]
        days = _days(times)
        return cls(float(days.min()), float(days.max()), cycles, times.tz is not None)

    def __post_init__(self) -> None:
        if unknown := {*self.cycles} - {*_CYCLES}:
            raise ValueError(f"a column of dates has the unknown cycle {min(unknown)!r}")

    def __str__(self) -> str:
        order = {None: "", True: " (day first)", False: " (month first)"}[self.day_first]
        return ", ".join(["trend", *self.cycles]) + order

    def _trend(self, days: np.ndarray, column: pd.Series) -> np.ndarray:
        """With a variance of 1, if the training dates were evenly spread."""
        if self.first == self.last:
            return np.zeros(len(days))
        spans = (days - (self.first + self.last) / 2) / (self.last - self.first)
        if (is_far := abs(spans) > _MOST_SPANS).any():
            warn(
                f"column {column.name!r} has {column.iloc[is_far.argmax()]}, far outside the dates "
                "of training, so its prediction is doubtful"
            )
        return np.sqrt(12) * spans

    def transform(self, column: pd.Series) -> np.ndarray:
        times = _times(column, self.day_first)
        if (times.tz is not None) != self.has_zone and times.notna().any():
            now, then = ("no", "one") if self.has_zone else ("a", "none")
            warn(
                f"column {column.name!r} has {now} time zone, but had {then} in training. Times "
                "without one are taken as UTC"
            )
        days = _days(times)
        cycles = (_CYCLES[cycle](days) for cycle in self.cycles)
        return np.nan_to_num(np.column_stack([self._trend(days, column), *cycles]))
