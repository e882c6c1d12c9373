"""A DataFrame's cells as numbers or as texts, whatever types pandas gave them."""

import numpy as np
import pandas as pd

from warpfit.data.inputs.spelling import places_among, tidy

# pandas.read_csv turns these into NaN, unless it is told not to.
LOST = {"None", "NA", "N/A", "n/a", "NULL", "null", "NaN", "nan", "#N/A", "#NA", "<NA>"}


def select(table: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """The named columns, under those names, though the table may spell them otherwise."""
    if not isinstance(table, pd.DataFrame):
        raise TypeError(f"table must be a DataFrame, not {type(table).__name__}")
    places = places_among(names, [tidy(str(name)) for name in table.columns])
    if absent := [name for name, place in zip(names, places, strict=True) if place < 0]:
        raise ValueError(f"the table lacks the columns {absent[:10]}")
    if repeated := {*table.columns[places]} & {*table.columns[table.columns.duplicated()]}:
        raise ValueError(f"the table has several columns named {min(repeated)!r}")
    return table.iloc[:, places].set_axis(names, axis=1)


def numbers(table: pd.DataFrame) -> np.ndarray:
    """A column with gaps may have come as text."""
    for name in table.select_dtypes(exclude=["number", "bool"]):
        try:
            cells = table[name].astype(object)
            table = table.assign(**{name: cells.mask(cells.isin({"", *LOST})).astype(float)})
        except (ValueError, TypeError) as error:
            raise ValueError(f"column {name!r} must hold numbers: {error}") from None
    return table.to_numpy(float, na_value=np.nan)


def distinct_texts(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Each row's code, which is -1 for NaN, and the texts that the codes number."""
    codes, values = pd.factorize(column)
    return codes, [tidy(str(value)) for value in values]


def texts(column: pd.Series) -> np.ndarray:
    """Empty where a cell is missing."""
    codes, distinct = distinct_texts(column)
    return np.array([*distinct, ""], object)[codes]


def counts_of(column: pd.Series) -> pd.Series:
    """The rows of each text that is not empty, the commonest first."""
    counts = pd.Series(texts(column)).value_counts(sort=False).drop("", errors="ignore")
    return counts.sort_values(ascending=False, kind="stable")
