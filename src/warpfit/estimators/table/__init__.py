"""What `warpfit train` saves: an estimator, and how a table's columns become its input."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pandas as pd
import scipy.sparse
from sklearn.base import is_classifier
from sklearn.utils import get_tags

from warpfit.estimators.table import cells
from warpfit.estimators.table.categories import MOST_ONE_HOT, TargetMeans, one_hot
from warpfit.estimators.table.dates import Dates, holds_dates
from warpfit.estimators.table.raw_input import RawTableCheck
from warpfit.estimators.table.words import Words, is_free_text
from warpfit.runtime.warning import keeping_filters

Encoder = Dates | TargetMeans | Words


@dataclass(eq=False)
class TableModel:
    """An estimator with the encoding of a table's columns, as `warpfit train` saves it.

    `wf.load` returns one for such a file, and there is no need to build one by hand. Numeric
    columns are standardised. A missing number takes the column's mean, unless the estimator accepts
    NaN. A column of text is one-hot encoded: it becomes an input for each of its values. One with
    over 100 values is target encoded, free text becomes the TF-IDF of its words, and a date becomes
    a trend, a season, a weekday and a time of day.

    Parameters
    ----------
    estimator : estimator
        The fitted classifier or regressor. Its inputs are the standardised numeric columns, then
        those of `categories`, then those of `encoders`. It warns if it is given the raw table.
    target : str
        The name of the column that it predicts.
    numeric : list of str
        The names of the numeric columns.
    categories : dict of str to list of str
        The name of each one-hot encoded column, with the values that it had in training.
    means : ndarray
        The mean of each numeric column, followed by that of a numeric target.
    scales : ndarray
        What each of those is divided by: its standard deviation, unless it is constant.
    encoders : dict, optional
        What was learnt of each column of dates, of many values or of free text, by its name.

    Attributes
    ----------
    estimator, target, numeric, categories, means, scales, encoders
        The parameters, as they were given.
    classes_ : ndarray of shape (n_classes,)
        A classifier's classes, as text, in the order of the columns of `predict_proba`.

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
    encoders: dict[str, Encoder] = field(default_factory=dict)

    def __post_init__(self) -> None:
        count = len(self.numeric)
        self.estimator._input_check = RawTableCheck(
            self._names, self.means[:count], self.scales[:count]
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"encoders": {}} | state)  # which early pickles lack
        self.__post_init__()

    @property
    def _names(self) -> list[str]:
        return [*self.numeric, *self.categories, *self.encoders]

    @property
    def classes_(self) -> np.ndarray:
        return self.estimator.classes_

    @classmethod
    def fitted(cls, estimator: Any, table: pd.DataFrame, y: pd.Series) -> Self:
        """Learn the encoding of a table, and fit an estimator to the encoded rows.

        Parameters
        ----------
        estimator : estimator
            A classifier or a regressor, which is fitted in place.
        table : pandas.DataFrame
            The features: columns of numbers, of text, and of dates as `datetime64`.
        y : pandas.Series
            The target, with its name. Classes become text, and numbers are standardised.

        Returns
        -------
        TableModel
            The fitted model.
        """
        numeric = table.select_dtypes("number")
        values = numeric.to_numpy(float) if is_classifier(estimator) else np.c_[numeric, y]
        with keeping_filters("Mean of empty slice", "Degrees of freedom"):  # an empty column
            means, spreads = np.nan_to_num([np.nanmean(values, 0), np.nanstd(values, 0)])
        scales = np.where(spreads > 1e-14 * abs(means), spreads, np.maximum(abs(means), 1))
        wanted = (
            y.to_numpy(str) if is_classifier(estimator) else (y.to_numpy() - means[-1]) / scales[-1]
        )
        model, cross_fitted = cls(estimator, str(y.name), [*numeric], {}, means, scales), {}
        for name, column in table.drop(columns=model.numeric).items():
            if holds_dates(column):
                model.encoders[name] = Dates.fitted(column)
            elif is_free_text([*(counts := cells.counts_of(column)).index], counts.sum()):
                model.encoders[name] = Words.fitted(column)
            elif len(counts) > MOST_ONE_HOT:
                model.encoders[name], cross_fitted[name] = TargetMeans.cross_fitted(column, wanted)
            else:
                model.categories[name] = sorted(counts.index)
        estimator.fit(model._inputs(table, cross_fitted), wanted)
        model.__post_init__()  # since a fit removes the check
        return model

    def _inputs(self, table: pd.DataFrame, encoded: dict[str, Any] | None = None) -> Any:
        """Sparse if there is free text. `encoded` has the inputs of columns that are done."""
        table, count, encoded = cells.select(table, self._names), len(self.numeric), encoded or {}
        values = (cells.numbers(table[self.numeric]) - self.means[:count]) / self.scales[:count]
        parts = [
            values
            if get_tags(self.estimator).input_tags.allow_nan
            else np.where(np.isnan(values), 0, values)
        ]
        for name, known in self.categories.items():
            parts.append(one_hot(table[name], known))
        for name, encoder in self.encoders.items():
            parts.append(encoded[name] if name in encoded else encoder.transform(table[name]))
        if any(map(scipy.sparse.issparse, parts)):
            return scipy.sparse.hstack([*map(scipy.sparse.csr_array, parts)], "csr", float)
        return np.hstack(parts)

    def _require_probabilities(self) -> None:
        if not is_classifier(self.estimator):
            raise ValueError(
                f"the model predicts {self.target} as a number, so it has no probabilities. If "
                "those numbers are classes, train it again with --task classify"
            )
        if not hasattr(self.estimator, "predict_proba"):
            raise ValueError(
                f"the model's {type(self.estimator).__name__} gives no probabilities. Train it "
                "again with --model mlp, mbp or svm, and without --set probability=False"
            )

    def predict(self, table: pd.DataFrame) -> np.ndarray:
        """Predict the target for each row of a table.

        Parameters
        ----------
        table : pandas.DataFrame
            It must have the columns of the training table. They are matched by name, and others are
            ignored. Dates may be `datetime64` or text.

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

    def predict_proba(self, table: pd.DataFrame) -> np.ndarray:
        """Estimate the probability of each class for each row of a table.

        Parameters
        ----------
        table : pandas.DataFrame
            As for `predict`.

        Returns
        -------
        ndarray of shape (n_rows, n_classes)
            A column for each of `classes_`. Near a boundary, an SVM's most probable class may not
            be the one that `predict` gives.

        Raises
        ------
        ValueError
            If the model predicts a number, is an RBF network, or is an SVM that was fitted without
            `probability=True`.
        """
        self._require_probabilities()
        return self.estimator.predict_proba(self._inputs(table))
