"""The result of `warpfit train` in a file."""

from typing import Any

import numpy as np
from sklearn.base import is_regressor

from warpfit.estimators.table import TableModel
from warpfit.io.models import estimators

KINDS = (
    "MLPClassifier",
    "MLPRegressor",
    "MBPClassifier",
    "MBPRegressor",
    "RBFClassifier",
    "RBFRegressor",
    "SVC",
)
_PREFIX = "estimator."


def taken_apart(kind: str, model: TableModel) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    inner = type(model.estimator).__name__
    arrays, about = estimators.taken_apart(inner, model.estimator)
    arrays = {_PREFIX + name: array for name, array in arrays.items()}
    details = {name: getattr(model, name) for name in ("target", "numeric", "categories")}
    return arrays | {"means": model.means, "scales": model.scales}, details | {
        "kind": inner,
        "estimator": about,
    }


def assembled(kind: str, arrays: dict[str, Any], details: dict[str, Any]) -> TableModel:
    if details["kind"] not in KINDS:
        raise ValueError(f"it holds a {details['kind']!r}")
    inner = {
        name.removeprefix(_PREFIX): a for name, a in arrays.items() if name.startswith(_PREFIX)
    }
    estimator = estimators.assembled(details["kind"], inner, details["estimator"])
    numeric, means, scales = details["numeric"], arrays["means"], arrays["scales"]
    if {means.shape, scales.shape} != {(len(numeric) + is_regressor(estimator),)}:
        raise ValueError("its means and scales do not match its columns")
    return TableModel(estimator, details["target"], numeric, details["categories"], means, scales)
