"""A column of categories: one-hot encoded, or target encoded if it has many."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from sklearn.model_selection import KFold
from sklearn.preprocessing import OneHotEncoder, TargetEncoder

from warpfit.data.inputs.spelling import places_among, twins
from warpfit.estimators.table.cells import LOST, counts_of, distinct_texts
from warpfit.runtime.warning import keeping_filters, warn

MOST_ONE_HOT = 100  # inputs from one column
_MOST_VALUES = 100_000  # which bounds the model's file
_MOST_FREQUENT = 20
_FREQUENT_SHARE, _FREQUENT_ROWS = 0.01, 10
_PRIOR_ROWS = 5.0  # the weight of the overall mean in each value's mean
_FOLDS = 5


def _places(column: pd.Series, known: list[str], usual_new_share: float = 0) -> np.ndarray:
    """Of each row's text in `known`, or -1. True is found as TRUE, and 7.0 as 007."""
    (codes, texts), name = distinct_texts(column), column.name
    were_text = column.dtype.kind not in "iuf"
    places = np.array([*places_among(texts, known, are_codes=were_text), -1])
    if not were_text and (alike := twins(known)):
        warn(f"column {name!r} holds numbers, so {alike[0]} are alike. Read it with dtype=str")
    is_new = np.array([*map(bool, texts), False]) & (places < 0)
    if is_new[codes].sum() > usual_new_share * len(codes):
        message = f"column {name!r} has {texts[is_new.argmax()]!r}, which training did not see"
        others = f", as do {is_new.sum() - 1} other new texts" * bool(is_new.sum() > 2)
        warn(f"{message}. It counts as missing{others}")
    if (codes < 0).any() and (lost := sorted(LOST & {*known})):
        warn(
            f"column {name!r} has NaN, which counts as missing, but {lost[0]!r} was one of its "
            "values in training. Read the table with keep_default_na=False"
        )
    return places[codes]


def one_hot(column: pd.Series, known: list[str]) -> np.ndarray:
    return _places(column, known)[:, None] == np.arange(len(known))


def _target_columns(y: np.ndarray) -> np.ndarray:
    """A numeric target, or an indicator of each class. Many classes share one for the rarest."""
    if y.dtype.kind == "f":
        return y[:, None]
    encoder = OneHotEncoder(drop="if_binary", max_categories=MOST_ONE_HOT, sparse_output=False)
    indicators = encoder.set_output(transform="default").fit_transform(y[:, None])
    return indicators / np.sqrt(indicators.var(0).sum() or 1)  # together they weigh as one column


def _effects(places: np.ndarray, targets: np.ndarray, count: int) -> np.ndarray:
    """How far each value's shrunk mean of each target is from the overall mean. The last is 0."""
    encoder = TargetEncoder([np.arange(-1, count)], target_type="continuous", smooth=_PRIOR_ROWS)
    effects = np.zeros((count + 1, targets.shape[1]))
    for effect, target in zip(effects.T, targets.T, strict=True):
        encoder.fit(places[:, None], target)
        effect[:-1] = encoder.encodings_[0][1:] - encoder.target_mean_
    return effects


@dataclass(eq=False)
class TargetMeans:
    """Each value's mean of the target, and an indicator for each of the first `frequent` values."""

    values: list[str]
    frequent: int
    effects: np.ndarray  # a row for each value, then one for a missing or new value

    def __post_init__(self) -> None:
        if self.effects.ndim != 2 or len(self.effects) != len(self.values) + 1:
            raise ValueError("a column's target means do not match its values")

    @classmethod
    @keeping_filters()
    def cross_fitted(cls, column: pd.Series, y: np.ndarray) -> tuple[Self, np.ndarray]:
        """Also the training rows' inputs, each from other folds, so that its target cannot leak."""
        counts = counts_of(column)[:_MOST_VALUES]
        is_frequent = counts >= max(_FREQUENT_SHARE * len(column), _FREQUENT_ROWS)
        values, frequent = [*counts.index], min(int(is_frequent.sum()), _MOST_FREQUENT)
        places, targets = _places(column, values, usual_new_share=1), _target_columns(y)
        encoder = cls(values, frequent, _effects(places, targets, len(values)))
        inputs = encoder._inputs(places)
        # TargetEncoder.fit_transform takes its seed differently from release to release.
        for others, rows in KFold(_FOLDS, shuffle=True, random_state=0).split(places):
            effects = _effects(places[others], targets[others], len(values))
            inputs[rows, frequent:] = effects[places[rows]]
        return encoder, inputs

    def __str__(self) -> str:
        return f"the target's mean for each of {len(self.values)} values"

    def _inputs(self, places: np.ndarray) -> np.ndarray:
        return np.c_[places[:, None] == np.arange(self.frequent), self.effects[places]]

    def transform(self, column: pd.Series) -> np.ndarray:
        return self._inputs(_places(column, self.values, usual_new_share=0.5))
