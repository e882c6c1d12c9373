"""What `warpfit train` saves: an estimator, and how a table's columns become its input."""

import warnings
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import is_classifier
from sklearn.utils import get_tags


@dataclass(eq=False)
class TableModel:
    """Numbers are standardised, and missing ones take the mean unless the estimator allows NaN.

    A column of text becomes an input for each of its values.
    """

    estimator: Any
    target: str
    numeric: list[str]
    categories: dict[str, list[str]]
    means: np.ndarray  # of the numeric columns, then of a numeric target
    scales: np.ndarray

    @classmethod
    def fitted(cls, estimator: Any, table: pd.DataFrame, y: pd.Series) -> Self:
        numeric = table.select_dtypes("number")
        categories = {
            name: sorted(table[name].dropna().unique()) for name in table if name not in numeric
        }
        values = numeric.to_numpy(float) if is_classifier(estimator) else np.c_[numeric, y]
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # an empty column
            means, spreads = np.nan_to_num([np.nanmean(values, 0), np.nanstd(values, 0)])
        scales = np.where(spreads > 1e-14 * abs(means), spreads, np.maximum(abs(means), 1))
        model = cls(estimator, str(y.name), [*numeric], categories, means, scales)
        wanted = (
            y.to_numpy(str) if is_classifier(estimator) else (y.to_numpy() - means[-1]) / scales[-1]
        )
        estimator.fit(model._inputs(table), wanted)
        return model

    def _inputs(self, table: pd.DataFrame) -> np.ndarray:
        if absent := [name for name in (*self.numeric, *self.categories) if name not in table]:
            raise ValueError(f"the table lacks the columns {absent[:10]}")
        count = len(self.numeric)
        values = (table[self.numeric].to_numpy(float) - self.means[:count]) / self.scales[:count]
        parts = [
            values
            if get_tags(self.estimator).input_tags.allow_nan
            else np.where(np.isnan(values), 0, values)
        ]
        for name, known in self.categories.items():
            text = table[name].astype("string")
            parts.append(pd.Index(known).get_indexer(text)[:, None] == np.arange(len(known)))
            if len(new := text[text.notna() & ~text.isin(known)]):
                message = f"column {name!r} has {new.iloc[0]!r}, which training did not see"
                warnings.warn(f"{message}. It counts as missing", stacklevel=3)
        return np.hstack(parts)

    def predict(self, table: pd.DataFrame) -> np.ndarray:
        """For each row. Columns are matched by name, and others are ignored."""
        found = self.estimator.predict(self._inputs(table))
        return found if is_classifier(self.estimator) else found * self.scales[-1] + self.means[-1]
