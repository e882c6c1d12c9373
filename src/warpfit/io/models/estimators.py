"""Estimators in a file: their parameters, and the attributes that a fit sets."""

from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Any

import numpy as np
import scipy.sparse
import torch
from sklearn.utils.validation import check_is_fitted

import warpfit
from warpfit.data.inputs import checks
from warpfit.data.inputs.arrays import to_numpy
from warpfit.estimators.base import Estimator
from warpfit.io.models import labels

_LABELS = ("classes_", "feature_names_in_", "_feature_labels")
_CSR_PARTS = ("data", "indices", "indptr")
_INNER_KINDS = {"MBPSearch": "MBPClassifier"}  # of an attribute that is an estimator


def is_estimator(kind: str) -> bool:
    """Whether it names a public estimator. `load` calls it, so nothing else may pass."""
    public = warpfit.__all__  # type: ignore[attr-defined]
    return kind in public and hasattr(getattr(warpfit, kind), "fit")


def arrays_of(attribute: str, arrays: dict[str, Any]) -> dict[str, Any]:
    """Those of the estimator in that attribute, without the prefix."""
    prefix = f"{attribute}."
    return {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)}


def _to_json(name: str, value: Any) -> Any:
    if name == "dtype" and value is not None:
        return str(checks.solver_dtype(np.empty(0), value)).removeprefix("torch.")
    if isinstance(value, (np.random.RandomState, np.random.Generator)):
        return None
    if isinstance(value, (torch.device, PathLike)):
        return str(value)
    if isinstance(value, Mapping):  # as pairs, since JSON would turn its keys into text
        value = value.items()
    if hasattr(value, "toarray"):
        value = value.toarray()
    if hasattr(value, "ndim") and value.ndim > 0:
        return (to_numpy(value) if value.ndim > 1 else value).tolist()
    if isinstance(value, Iterable) and not isinstance(value, str):
        return [_to_json(name, item) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def serialise(kind: str, model: Estimator) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    check_is_fitted(model, [name for name in model._fitted_attributes if name not in vars(model)])
    model._check_savable()
    parameters = {name: getattr(model, name) for name in getattr(warpfit, kind)._get_param_names()}
    # A function is left to its default. Not a class, which names a type.
    parameters = {n: v for n, v in parameters.items() if isinstance(v, type) or not callable(v)}
    arrays: dict[str, np.ndarray] = {}
    details: dict[str, Any] = {
        "parameters": {name: _to_json(name, value) for name, value in parameters.items()},
        "tuples": [name for name, value in parameters.items() if isinstance(value, tuple)],
        "dicts": [name for name, value in parameters.items() if isinstance(value, Mapping)],
        "labels": {
            n: labels.encode(v) for n in _LABELS if (v := getattr(model, n, None)) is not None
        },
        "attributes": {},
        "lists": {},
        "models": {},
        "sparse": {},
    }
    for name in model._fitted_attributes:
        if name in _LABELS:
            continue
        # As it is stored, where a property would make it dense.
        value = vars(model)[name] if name in vars(model) else getattr(model, name)
        if isinstance(value, np.ndarray):
            arrays[name] = value
        elif scipy.sparse.issparse(value):
            arrays |= {f"{name}.{part}": getattr(value, part) for part in _CSR_PARTS}
            details["sparse"][name] = value.shape
        elif isinstance(value, list) and any(isinstance(item, np.ndarray) for item in value):
            arrays |= {f"{name}.{i}": array for i, array in enumerate(value)}
            details["lists"][name] = len(value)
        elif isinstance(value, Estimator):
            inner, inner_details = serialise(type(value).__name__, value)
            arrays |= {f"{name}.{part}": array for part, array in inner.items()}
            details["models"][name] = inner_details
        else:
            details["attributes"][name] = value
    return arrays, details


def deserialise(kind: str, arrays: dict[str, Any], details: dict[str, Any]) -> Estimator:
    tuples = {name: tuple(details["parameters"][name]) for name in details.get("tuples", [])}
    dicts = {name: dict(details["parameters"][name]) for name in details.get("dicts", [])}
    model = getattr(warpfit, kind)(**details["parameters"] | tuples | dicts)
    found = arrays | details["attributes"]
    found |= {name: labels.decode(entry) for name, entry in details["labels"].items()}
    for name, length in details.get("lists", {}).items():
        found[name] = [arrays[f"{name}.{i}"] for i in range(length)]
    for name, inner_details in details.get("models", {}).items():
        found[name] = deserialise(_INNER_KINDS[kind], arrays_of(name, arrays), inner_details)
    for name, shape in details.get("sparse", {}).items():
        parts = tuple(arrays[f"{name}.{part}"] for part in _CSR_PARTS)
        found[name] = scipy.sparse.csr_array(parts, tuple(shape))
        found[name].check_format()
    for name in model._fitted_attributes:
        if name in found or not hasattr(model, name):  # what a release adds has a default
            setattr(model, name, found[name])
    if "feature_names_in_" in found:
        model.feature_names_in_ = found["feature_names_in_"].astype(object)
    model._feature_labels = found.get("_feature_labels")
    model._check_fitted_shapes()
    return model
