"""A column of free text as the TF-IDF of its words."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import pandas as pd
import scipy.sparse
from sklearn.feature_extraction.text import TfidfVectorizer

from warpfit.estimators.table.categories import MOST_ONE_HOT
from warpfit.estimators.table.cells import texts
from warpfit.runtime.warning import keeping_filters

_MOST_WORDS = 2000
_PHRASE, _SENTENCE = 3, 6  # words
_LEAST_TEXTS, _SAMPLE = 10, 1000
_vectoriser = partial(TfidfVectorizer, min_df=2, max_features=_MOST_WORDS, sublinear_tf=True)


def is_free_text(values: Sequence[str], rows: int) -> bool:
    """Whether the distinct texts of so many rows share words, and seldom repeat or are long."""
    if len(values) < _LEAST_TEXTS:
        return False
    sample, words_of = values[:: len(values) // _SAMPLE + 1], _vectoriser().build_analyzer()
    length = np.mean([len(text.split()) for text in sample])
    uses = Counter(word for text in sample for word in {*words_of(text)})
    are_phrases = length >= _PHRASE and 2 * len(values) > rows
    are_sentences = length >= _SENTENCE and len(values) > MOST_ONE_HOT
    return bool(are_phrases or are_sentences) and max(uses.values(), default=0) > 1


@dataclass(eq=False)
class Words:
    """The commonest words of those that were in two rows or more. Others are ignored."""

    vocabulary: list[str]
    idf: np.ndarray

    def __post_init__(self) -> None:
        if self.idf.shape != (len(self.vocabulary),):
            raise ValueError("a column's weights do not match its words")

    @classmethod
    @keeping_filters()
    def fitted(cls, column: pd.Series) -> Self:
        vectoriser = _vectoriser().fit(texts(column))
        return cls(vectoriser.get_feature_names_out().tolist(), vectoriser.idf_)

    def __str__(self) -> str:
        return f"the TF-IDF of {len(self.vocabulary)} words"

    @keeping_filters()
    def transform(self, column: pd.Series) -> scipy.sparse.csr_array:
        vectoriser = _vectoriser(vocabulary=self.vocabulary)
        vectoriser.idf_ = self.idf
        return scipy.sparse.csr_array(vectoriser.transform(texts(column)))
