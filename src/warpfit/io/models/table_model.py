"""The result of `warpfit train` in a file."""

from typing import Any

import numpy as np
from sklearn.base import is_classifier, is_regressor

from warpfit.estimators.table import Encoder, TableModel
from warpfit.estimators.table.categories import TargetMeans
from warpfit.estimators.table.dates import Dates
from warpfit.estimators.table.words import Words
from warpfit.io.models import estimators

_ENCODERS: dict[str, type[Encoder]] = {"dates": Dates, "target": TargetMeans, "words": Words}
_KINDS = {cls: kind for kind, cls in _ENCODERS.items()}


def serialise(kind: str, model: TableModel) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    inner_kind = type(model.estimator).__name__
    inner, inner_details = estimators.serialise(inner_kind, model.estimator)
    arrays = {f"estimator.{name}": array for name, array in inner.items()}
    arrays |= {"means": model.means, "scales": model.scales}
    details = {name: getattr(model, name) for name in ("target", "numeric", "categories")}
    details["encoders"] = []
    for i, (column, encoder) in enumerate(model.encoders.items()):
        plain = {
            n: value for n, value in vars(encoder).items() if not isinstance(value, np.ndarray)
        }
        arrays |= {f"encoders.{i}.{n}": v for n, v in vars(encoder).items() if n not in plain}
        details["encoders"].append(
            {"column": column, "kind": _KINDS[type(encoder)], "state": plain}
        )
    return arrays, details | {"kind": inner_kind, "estimator": inner_details}


def deserialise(kind: str, arrays: dict[str, Any], details: dict[str, Any]) -> TableModel:
    inner_kind, inner = details["kind"], estimators.arrays_of("estimator", arrays)
    if not estimators.is_estimator(inner_kind):
        raise ValueError(f"it holds a {inner_kind!r}")
    estimator = estimators.deserialise(inner_kind, inner, details["estimator"])
    if not (is_classifier(estimator) or is_regressor(estimator)):
        raise ValueError(f"its {inner_kind} predicts no target")
    numeric, means, scales = details["numeric"], arrays["means"], arrays["scales"]
    if {means.shape, scales.shape} != {(len(numeric) + is_regressor(estimator),)}:
        raise ValueError("its means and scales do not match its columns")
    encoders = {
        entry["column"]: _ENCODERS[entry["kind"]](
            **entry["state"], **estimators.arrays_of(f"encoders.{i}", arrays)
        )
        for i, entry in enumerate(details.get("encoders", []))
    }
    categories = details["categories"]
    return TableModel(estimator, details["target"], numeric, categories, means, scales, encoders)
