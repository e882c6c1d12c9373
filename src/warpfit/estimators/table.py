"""What `warpfit train` saves: an estimator, and how a table's columns become its input."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import is_classifier
from sklearn.utils import get_tags

from warpfit.data.inputs.spelling import places_among, tidy, twins
from warpfit.runtime.warning import keeping_filters, warn

# pandas.read_csv turns these into NaN, unless it is told not to.
_LOST = {"None", "NA", "N/A", "n/a", "NULL", "null", "NaN", "nan", "#N/A", "#NA", "<NA>"}


def _numbers(table: pd.DataFrame) -> np.ndarray:
    """A column with gaps may have come as text."""
    for name in table.select_dtypes(exclude=["number", "bool"]):
        try:
            cells = table[name].astype(object)
            table = table.assign(**{name: cells.mask(cells.isin({"", *_LOST})).astype(float)})
        except (ValueError, TypeError) as error:
            raise ValueError(f"column {name!r} must hold numbers: {error}") from None
    return table.to_numpy(float, na_value=np.nan)


def _one_hot(column: pd.Series, name: str, known: list[str]) -> np.ndarray:
    """An empty text is missing. True is found as TRUE, and 7.0 as 007."""
    codes, values = pd.factorize(column)
    texts = [tidy(str(value)) for value in values]
    were_text = column.dtype.kind not in "iuf"
    places = np.array([*places_among(texts, known, are_codes=were_text), -1])
    if not were_text and (alike := twins(known)):
        warn(f"column {name!r} holds numbers, so {alike[0]} are alike. Read it with dtype=str")
    if new := [text for text, place in zip(texts, places, strict=False) if text and place < 0]:
        message = f"column {name!r} has {new[0]!r}, which training did not see"
        warn(f"{message}. It counts as missing")
    if (codes < 0).any() and (lost := sorted(_LOST & {*known})):
        warn(
            f"column {name!r} has NaN, which counts as missing, but {lost[0]!r} was one of its "
            "values in training. Read the table with keep_default_na=False"
        )
    return places[codes][:, None] == np.arange(len(known))


@dataclass(eq=False)
class TableModel:
    """An estimator with the encoding of a table's columns, as `warpfit train` saves it.

    `wf.load` returns one for such a file, and there is no need to build one by hand. Numeric
    columns are standardised. A missing number takes the column's mean, unless the estimator accepts
    NaN. A column of text is one-hot encoded: it becomes an input for each of its values.

    Parameters
    ----------
    estimator : estimator
        The fitted classifier or regressor. Its inputs are the numeric columns, then the encoded
        ones.
    target : str
        The name of the column that it predicts.
    numeric : list of str
        The names of the numeric columns.
    categories : dict of str to list of str
        The name of each column of text, with the values that it had in training.
    means : ndarray
        The mean of each numeric column, followed by that of a numeric target.
    scales : ndarray
        What each of those is divided by: its standard deviation, unless it is constant.

    Attributes
    ----------
    estimator, target, numeric, categories, means, scales
        The parameters, as they were given.

    See Also
    --------
    load : Opens a saved model.

    Examples
    --------
    >>> import pandas as pd
    >>> import warpfit as wf
    >>> from warpfit.estimators.table import TableModel
    >>> table = pd.DataFrame({"grams": [5, 7, 150, 170], "skin": ["red", "red", "red", "green"]})
    >>> fruit = pd.Series(["cherry", "cherry", "apple", "apple"], name="fruit")
    >>> wf.save(TableModel.fitted(wf.SVC(), table, fruit), "fruit.safetensors")
    >>> model = wf.load("fruit.safetensors")
    >>> model.numeric, model.categories
    (['grams'], {'skin': ['green', 'red']})
    >>> model.predict(pd.DataFrame({"skin": ["red", "red"], "grams": [160, 6]})).tolist()
    ['apple', 'cherry']
    """

    estimator: Any
    target: str
    numeric: list[str]
    categories: dict[str, list[str]]
    means: np.ndarray  # of the numeric columns, then of a numeric target
    scales: np.ndarray

    @classmethod
    def fitted(cls, estimator: Any, table: pd.DataFrame, y: pd.Series) -> Self:
        """Learn the encoding of a table, and fit an estimator to the encoded rows.

        Parameters
        ----------
        estimator : estimator
            A classifier or a regressor, which is fitted in place.
        table : pandas.DataFrame
            The features: columns of numbers, and columns of text.
        y : pandas.Series
            The target, with its name. Classes become text, and numbers are standardised.

        Returns
        -------
        TableModel
            The fitted model.
        """
        numeric = table.select_dtypes("number")
        categories = {
            name: sorted({*table[name].dropna()} - {""}) for name in table if name not in numeric
        }
        values = numeric.to_numpy(float) if is_classifier(estimator) else np.c_[numeric, y]
        with keeping_filters("Mean of empty slice", "Degrees of freedom"):  # an empty column
            means, spreads = np.nan_to_num([np.nanmean(values, 0), np.nanstd(values, 0)])
        scales = np.where(spreads > 1e-14 * abs(means), spreads, np.maximum(abs(means), 1))
        model = cls(estimator, str(y.name), [*numeric], categories, means, scales)
        wanted = (
            y.to_numpy(str) if is_classifier(estimator) else (y.to_numpy() - means[-1]) / scales[-1]
        )
        estimator.fit(model._inputs(table), wanted)
        return model

    def _inputs(self, table: pd.DataFrame) -> np.ndarray:
        if not isinstance(table, pd.DataFrame):
            raise TypeError(f"table must be a DataFrame, not {type(table).__name__}")
        names = [*self.numeric, *self.categories]
        places = places_among(names, [tidy(str(name)) for name in table.columns])
        if absent := [name for name, place in zip(names, places, strict=True) if place < 0]:
            raise ValueError(f"the table lacks the columns {absent[:10]}")
        if repeated := {*table.columns[places]} & {*table.columns[table.columns.duplicated()]}:
            raise ValueError(f"the table has several columns named {min(repeated)!r}")
        table = table.iloc[:, places].set_axis(names, axis=1)
        count = len(self.numeric)
        values = (_numbers(table[self.numeric]) - self.means[:count]) / self.scales[:count]
        parts = [
            values
            if get_tags(self.estimator).input_tags.allow_nan
            else np.where(np.isnan(values), 0, values)
        ]
        for name, known in self.categories.items():
            parts.append(_one_hot(table[name], name, known))
        return np.hstack(parts)

    def predict(self, table: pd.DataFrame) -> np.ndarray:
        """Predict the target for each row of a table.

        Parameters
        ----------
        table : pandas.DataFrame
            It must have the columns of the training table. They are matched by name, and others are
            ignored.

        Returns
        -------
        ndarray of shape (n_rows,)
            A class as text, or a number in the target's own units, for each row.

        Warns
        -----
        UserWarning
            If a column has a text that training did not see, which counts as missing, or if pandas
            seems to have read a text as NaN or as a number.
        """
        found = self.estimator.predict(self._inputs(table))
        return found if is_classifier(self.estimator) else found * self.scales[-1] + self.means[-1]
