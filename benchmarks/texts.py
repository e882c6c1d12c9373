"""Made-up documents, whose words follow Zipf's law as real ones do."""

import numpy as np
import scipy.sparse as sp
from sklearn.feature_extraction.text import TfidfTransformer


def tfidf(rows, columns, classes=4, words=150, seed=0):
    """A TF-IDF matrix and its rows' classes. A tenth of the `words` are on its class's topic."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(classes, size=rows)
    document = np.repeat(
        np.arange(rows), np.ceil(words * rng.lognormal(-0.2, 0.6, rows)).astype(int)
    )
    odds = 1 / (np.arange(columns) + 2.7)
    ranks = rng.choice(columns, len(document), p=odds / odds.sum())
    on_topic = rng.random(len(document)) < 0.1
    ranks += on_topic * (labels[document] + 1) * (columns // (classes + 1))
    places = document, rng.permutation(columns)[ranks % columns]
    counts = sp.csr_array((np.ones(len(document)), np.int32(places)), (rows, columns))
    return sp.csr_array(TfidfTransformer().fit_transform(counts)), labels
