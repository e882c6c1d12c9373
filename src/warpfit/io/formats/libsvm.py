"""libsvm's text, through scikit-learn: each line has a target, and then index:value pairs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
from sklearn.datasets import load_svmlight_file

from warpfit.data.inputs.wrappers import Labelled
from warpfit.io.checks import require_memory
from warpfit.io.paths import ReadOptions, open_file, parsing_as
from warpfit.io.tables.table import Table

TARGET = "y"


def _parse(path: Path) -> tuple[Any, np.ndarray, np.ndarray]:
    """The matrix, each column's index in the file, and the targets."""
    with open_file(path) as file, parsing_as("libsvm's text"):
        x, y = load_svmlight_file(file, zero_based=True)
    if not len(y):
        raise ValueError("it has no entries")
    require_memory(x.shape[1:], 8, ". Check its largest index")
    first = int(x.nnz > 0 and x.indices.min() > 0)
    return scipy.sparse.csr_array(x[:, first:]), np.arange(first, x.shape[1]), y


def load(path: Path, options: ReadOptions, lazy: bool) -> Labelled:
    """Samples × features, or with the key "y" their targets."""
    if options.key not in (None, "X", TARGET):
        raise ValueError(f"it has no array {options.key!r}. Its keys are 'X' and {TARGET!r}")
    x, indices, y = _parse(path)
    if options.key == TARGET:
        return Labelled.plain(y)
    return Labelled(x, ("sample", "feature"), (None, indices))


def table(path: Path, options: ReadOptions, expected: Sequence[str]) -> Table:
    """Its columns are the target and the indices. Those `expected` and absent hold zeros."""
    options.refuse_key()
    x, indices, y = _parse(path)
    require_memory(x.shape, 24, ". A table is held dense")
    names = [*dict.fromkeys([*map(str, indices), *filter(str.isdecimal, expected)])]
    x.resize(len(y), len(names))
    targets = np.array([repr(value).removesuffix(".0") for value in y.tolist()], object)
    return Table([TARGET, *names], [targets, *x.toarray().T], lambda row: row + 1)
