"""Samples dealt into folds."""

from typing import Any

import numpy as np

from warpfit.runtime.cpu.jit import compiled


@compiled()
def deal(lengths: Any, words: Any, count: int) -> Any:
    """A row for each length, padded with −1: a shuffle by random 32-bit `words`, cut in folds."""
    folds, order = np.full((len(lengths), len(words)), -1, np.int8), np.empty(len(words), np.int64)
    for row, length in enumerate(lengths):
        for i in range(length):
            order[i] = i
        for i in range(length):
            j = i + (words[i] * (length - i) >> 32)
            order[i], order[j] = order[j], order[i]
        for fold in range(count):
            for i in range(fold * length // count, (fold + 1) * length // count):
                folds[row, order[i]] = fold
    return folds
