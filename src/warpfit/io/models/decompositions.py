"""CP, Tucker and PARAFAC2 models in a file."""

from typing import Any

import numpy as np

from warpfit.constraints import L1, Smooth, Unimodal
from warpfit.data.inputs.arrays import to_numpy
from warpfit.decomposition.cp_model import CPModel
from warpfit.decomposition.model import Decomposition
from warpfit.decomposition.parafac2_model import Parafac2Model
from warpfit.decomposition.tucker_model import TuckerModel
from warpfit.io.models import labels

_KINDS: dict[str, tuple[type[Decomposition], str, str]] = {
    # Each kind's class, the name of its weights or core, and the attribute that only it has.
    "CPModel": (CPModel, "weights", "ridge"),
    "TuckerModel": (TuckerModel, "core", "whole_modes"),
    "Parafac2Model": (Parafac2Model, "weights", "ridge"),
}
_CONSTRAINTS = {kind.__name__: kind for kind in (Unimodal, L1, Smooth)}
_OPTIONAL = ("center", "scale", "recurrence", "component_variance")


def _own_details(model: Decomposition, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    """What only some models have. It adds to `arrays`."""
    details: dict[str, Any] = {}
    if isinstance(model, CPModel) and model.deviance is not None:
        details |= {"loss": model.loss, "deviance": model.deviance}
    if isinstance(model, CPModel) and model.constraints:
        details["constraints"] = [
            [m, type(c).__name__, vars(c)] for m, c in model.constraints.items()
        ]
    if isinstance(model, Parafac2Model):
        arrays["projections"] = np.concatenate([*map(to_numpy, model.projections)])
        arrays |= {"sizes": model._sizes} | (
            {} if model.groups is None else {"groups": model.groups}
        )
    return details


def _own_fields(kind: str, arrays: dict[str, Any], details: dict[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {key: details[key] for key in ("loss", "deviance") if key in details}
    if "constraints" in details:
        fields["constraints"] = {
            m: _CONSTRAINTS[name](**own) for m, name, own in details["constraints"]
        }
    if kind == "Parafac2Model":
        rows, sizes, a = arrays["projections"], arrays["sizes"], arrays["factors.0"]
        if (len(sizes), rows.shape) != (len(a), (sizes.sum(), a.shape[1])):
            raise ValueError("its projections do not match its slices")
        fields["projections"] = np.split(rows, np.cumsum(sizes)[:-1])
        fields["groups"] = arrays.get("groups")
    return fields


def serialise(kind: str, model: Decomposition) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    _, scales, own = _KINDS[kind]
    arrays = {scales: to_numpy(model[0]), "history": model.history}
    whole = getattr(model, "whole_modes", ())  # their identity matrices are left out
    arrays |= {f"factors.{m}": to_numpy(f) for m, f in enumerate(model.factors) if m not in whole}
    arrays |= {name: a for name in _OPTIONAL if (a := vars(model).get(name)) is not None}
    names = ("rel_error", "n_iter", "converged", "mode_names", "nonnegative", own)
    details = {name: getattr(model, name) for name in names}
    details |= _own_details(model, arrays)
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
    ranks = scales.shape * order if name == "weights" else scales.shape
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
    fields |= _own_fields(kind, arrays, details)
    shape = [*map(len, factors)]
    if cls is Parafac2Model:
        shape[1] = len(arrays["projections"])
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
