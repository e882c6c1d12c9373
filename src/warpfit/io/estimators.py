"""Estimators in a file: their parameters, and the attributes that a fit sets."""

from typing import Any

import numpy as np
import torch
from sklearn.utils.validation import check_is_fitted

import warpfit
from warpfit.data import checks
from warpfit.estimators.base import Estimator
from warpfit.io import labels

_LABELS = ("classes_", "feature_names_in_")


def _parameter(name: str, value: Any) -> Any:
    if name == "dtype" and value is not None:
        return str(checks.solver_dtype(np.empty(0), value)).removeprefix("torch.")
    if isinstance(value, (np.random.RandomState, np.random.Generator)):
        return None
    if isinstance(value, torch.device):
        return str(value)
    return value.item() if isinstance(value, np.generic) else value


def taken_apart(kind: str, model: Estimator) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    check_is_fitted(model, model._fitted)
    fitted = {name: getattr(model, name) for name in model._fitted if name not in _LABELS}
    arrays = {name: value for name, value in fitted.items() if isinstance(value, np.ndarray)}
    names = getattr(warpfit, kind)._get_param_names()
    return arrays, {
        "parameters": {name: _parameter(name, getattr(model, name)) for name in names},
        "attributes": {name: value for name, value in fitted.items() if name not in arrays},
        "labels": {n: labels.encode(getattr(model, n)) for n in _LABELS if hasattr(model, n)},
    }


def assembled(kind: str, arrays: dict[str, Any], details: dict[str, Any]) -> Estimator:
    model = getattr(warpfit, kind)(**details["parameters"])
    found = arrays | details["attributes"]
    found |= {name: labels.decode(entry) for name, entry in details["labels"].items()}
    for name in model._fitted:
        setattr(model, name, found[name])
    if "feature_names_in_" in found:
        model.feature_names_in_ = found["feature_names_in_"].astype(object)
    model._check_fitted_shapes()
    return model
