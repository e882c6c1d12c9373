"""CP and Tucker models in a file."""

from typing import Any

import numpy as np

from warpfit.data.inputs.arrays import to_numpy
from warpfit.decomposition.cp_model import CPModel
from warpfit.decomposition.model import Decomposition
from warpfit.decomposition.tucker_model import TuckerModel
from warpfit.io.models import labels

_KINDS: dict[str, tuple[type[Decomposition], str, str]] = {
    # Each kind's class, the name of its weights or core, and the attribute that only it has.
    "CPModel": (CPModel, "weights", "ridge"),
    "TuckerModel": (TuckerModel, "core", "whole_modes"),
}
_OPTIONAL = ("center", "scale", "recurrence", "component_variance")


def serialise(kind: str, model: Decomposition) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    _, scales, own = _KINDS[kind]
    arrays = {scales: to_numpy(model[0]), "history": model.history}
    whole = getattr(model, "whole_modes", ())  # their identity matrices are left out
    arrays |= {f"factors.{m}": to_numpy(f) for m, f in enumerate(model.factors) if m not in whole}
    arrays |= {name: a for name in _OPTIONAL if (a := vars(model).get(name)) is not None}
    names = ("rel_error", "n_iter", "converged", "mode_names", "nonnegative", own)
    details = {name: getattr(model, name) for name in names}
    if model.coords:
        details["coords"] = [
            {
                name: labels.store(c, arrays, f"coords.{m}.{n}")
                for n, (name, c) in enumerate(own.items())
            }
            for m, own in enumerate(model.coords)
        ]
    return arrays, details | {"labels": [*map(labels.encode, model.labels)]}


def deserialise(kind: str, arrays: dict[str, Any], details: dict[str, Any]) -> Decomposition:
    cls, name, own = _KINDS[kind]
    scales, order = arrays[name], len(details["labels"])
    ranks = scales.shape * order if cls is CPModel else scales.shape
    factors = [
        np.eye(ranks[mode], dtype=scales.dtype)
        if mode in details.get("whole_modes", ())
        else arrays[f"factors.{mode}"]
        for mode in range(order)
    ]
    if [factor.shape[1:] for factor in factors] != [(rank,) for rank in ranks]:
        raise ValueError(f"its factors and {name} differ in rank")
    fields = {key: details[key] for key in ("rel_error", "n_iter", "converged", "mode_names")}
    fields |= {key: details[key] for key in ("nonnegative", own) if key in details}
    fields = {key: tuple(v) if isinstance(v, list) else v for key, v in fields.items()}
    fields |= {key: arrays[key] for key in _OPTIONAL if key in arrays}
    shape = tuple(map(len, factors))
    for key in fields.keys() & _OPTIONAL:
        np.broadcast_to(fields[key], shape if key in ("center", "scale") else scales.shape)
    coords = tuple(
        {name: labels.restore(entry, arrays).reshape(size) for name, entry in own.items()}
        for own, size in zip(details.get("coords", ()), shape, strict=False)
    )
    return cls(
        **fields | {name: scales},
        factors=factors,
        history=arrays["history"],
        labels=tuple(map(labels.decode, details["labels"])),
        coords=coords,
    )
