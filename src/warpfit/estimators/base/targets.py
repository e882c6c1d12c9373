"""The `y` and `sample_weight` of supervised estimators, on the host."""

from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
import torch
from sklearn.exceptions import DataConversionWarning
from sklearn.utils import check_array
from sklearn.utils.multiclass import check_classification_targets

from warpfit.data.inputs.arrays import to_numpy
from warpfit.data.inputs.wrappers import is_instance
from warpfit.estimators.base import is_plain
from warpfit.runtime.warning import keeping_filters, warn


def _to_host(values: Any) -> Any:
    if isinstance(values, torch.Tensor) or is_instance(values, "cupy", "ndarray"):
        return to_numpy(values)
    if np.ma.is_masked(values):
        raise ValueError("y and sample_weight must have no masked value. Drop those samples")
    return values.toarray() if scipy.sparse.issparse(values) else values


@keeping_filters()
def as_targets(y: Any, count: int, *, numeric: bool, single: bool = False) -> np.ndarray:
    """`y`, checked. It has one axis unless it has several columns, which a `single` may not."""
    if y is None:  # scikit-learn's checks look for these words
        raise ValueError("this estimator requires y to be passed, but the target y is None")
    dtype = np.float64 if numeric else None
    if is_plain(y) and y.ndim == 1 and np.isfinite(y).all():
        y = np.asarray(y, dtype)
    else:
        y = check_array(_to_host(y), ensure_2d=False, dtype=dtype, input_name="y")
    if y.dtype.kind in "OmM" and (absent := pd.isna(y)).any():
        raise ValueError(f"y has a missing label in row {absent.nonzero()[0][0]}. Drop that sample")
    if len(y) != count:
        raise ValueError(f"X and y have inconsistent numbers of samples: {count} and {len(y)}")
    if y.shape[1:] == (1,) and (
        single or not numeric
    ):  # scikit-learn's checks look for these words too
        message = "A column-vector y was passed when a 1d array was expected. Pass y.ravel()"
        warn(message, DataConversionWarning)
    elif single and y.ndim > 1:
        what = "value" if numeric else "class"
        raise ValueError(f"y must have one {what} for each sample, but has shape {y.shape}")
    return y.ravel() if y.shape[1:] == (1,) else y


def is_indicator(y: np.ndarray) -> bool:
    """Whether class labels have a column for each class."""
    if y.ndim == 2 and not np.isin(y, [0, 1]).all():
        raise ValueError("y has several columns, so it must hold only 0 and 1: a column a label")
    return y.ndim == 2


@keeping_filters()
def classes_of(y: np.ndarray, given: Any = None) -> np.ndarray:
    if is_indicator(y):
        return np.arange(y.shape[1])
    if given is not None:
        return np.unique(np.array([*_to_host(given)]))  # so that objects get their own type
    if y.dtype.kind in "biu" and 2 * len(classes := np.unique(y)) <= len(y):
        return classes
    check_classification_targets(y)
    return np.unique(y)


def as_class_labels(y: Any, count: int) -> np.ndarray:
    return as_targets(y, count, numeric=False, single=True)


def two_or_more_classes(y: np.ndarray, given: Any = None) -> np.ndarray:
    if len(classes := classes_of(y, given)) < 2:
        raise ValueError(f"y has only 1 class, {classes[0]}, but needs at least 2")
    return classes


def is_first_partial_fit(model: Any, classes: Any) -> bool:
    """Whether the classifier is not yet fitted, in which case it needs `classes`."""
    if (fresh := not hasattr(model, "classes_")) and classes is None:
        raise ValueError("classes must be passed on the first call to partial_fit")
    return fresh


def require_same_classes(y: np.ndarray, given: Any, known: np.ndarray) -> None:
    if given is not None and not np.array_equal(classes_of(y, given), known):
        raise ValueError(f"classes={given!r} is not the same as on last call: {known}")


def encode_labels(y: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """The index in `classes` of each label."""
    present, inverse = np.unique(y, return_inverse=True)
    known = {label: i for i, label in enumerate(classes.tolist())}
    if unknown := [label for label in present.tolist() if label not in known]:
        raise ValueError(f"y has {unknown[:5]}, which are not among the classes {classes}")
    return np.array([known[label] for label in present.tolist()])[inverse]


def encode_classes(y: Any, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The classes of `count` samples, and each sample's index among them."""
    classes = two_or_more_classes(y := as_class_labels(y, count))
    return classes, classes.searchsorted(y)


def predicted_classes(scores: torch.Tensor) -> torch.Tensor:
    """Two classes have one column, which is positive for the second."""
    return scores.argmax(1) if scores.shape[1] > 1 else (scores[:, 0] > 0).long()


def stratified_holdout(
    strata: np.ndarray, share: float, generator: np.random.RandomState | np.random.Generator
) -> np.ndarray:
    """A mask with that share of each stratum. Each keeps a sample to train on."""
    order, held = generator.permutation(len(strata)), np.zeros(len(strata), bool)
    order = order[strata[order].argsort(kind="stable")]
    for rows in np.split(order, np.flatnonzero(np.diff(strata[order])) + 1):
        held[rows[: min(round(share * len(rows)), len(rows) - 1)]] = True
    return held


@keeping_filters()
def as_sample_weight(sample_weight: Any, count: int) -> np.ndarray | None:
    if sample_weight is None:
        return None
    given = np.full(count, sample_weight) if np.isscalar(sample_weight) else _to_host(sample_weight)
    weights = check_array(given, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weights.shape != (count,):
        raise ValueError(f"sample_weight must have shape ({count},), not {weights.shape}")
    if weights.min() < 0 or weights.max() < 1e-30:
        raise ValueError(
            "sample_weight must have no negative weight, and not be all zero or nearly so"
        )
    return weights
