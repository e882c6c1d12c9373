"""`save` and `load`. Every later release must open what this one writes."""

from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from warpfit.data import container
from warpfit.data.arrays import to_numpy
from warpfit.decomposition.cp_model import CPModel
from warpfit.decomposition.model import Decomposition
from warpfit.decomposition.tucker_model import TuckerModel

_KINDS: dict[str, tuple[type[Decomposition], str, str]] = {
    # Each kind's class, the array that joins its factors, and its own detail.
    "CPModel": (CPModel, "weights", "ridge"),
    "TuckerModel": (TuckerModel, "core", "whole_modes"),
}


def save(model: Any, path: str | PathLike[str]) -> None:
    """Write `model` to one safetensors file. A file at `path` is replaced whole or not at all."""
    kind = next((kind for kind, about in _KINDS.items() if isinstance(model, about[0])), None)
    if kind is None:
        raise TypeError(f"model must be a warpfit model, not {type(model).__name__}")
    _, scales, own = _KINDS[kind]
    arrays = {scales: to_numpy(model[0]), "history": model.history}
    whole = getattr(model, "whole_modes", ())  # their identity matrices are left out
    arrays |= {f"factors.{m}": to_numpy(f) for m, f in enumerate(model.factors) if m not in whole}
    names = ("rel_error", "n_iter", "converged", "mode_names", "nonnegative", own)
    details = {name: getattr(model, name) for name in names}
    details["labels"] = [None if labels is None else _encode(labels) for labels in model.labels]
    container.write(Path(path), kind, arrays, details)


def load(path: str | PathLike[str]) -> Any:
    """The model in a file that `save` wrote, with NumPy arrays. No code from the file runs."""
    kind, arrays, details = container.read(Path(path))
    if kind not in _KINDS:
        raise ValueError(f"{path} holds a {kind!r}, which this warpfit does not know. Upgrade it")
    try:
        return _assemble(*_KINDS[kind], arrays, details)
    except (LookupError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged ({error!r})") from None


def _assemble(
    kind: type[Decomposition], name: str, own: str, arrays: dict[str, Any], details: dict[str, Any]
) -> Decomposition:
    scales, order = arrays[name], len(details["labels"])
    ranks = scales.shape * order if kind is CPModel else scales.shape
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
    return kind(
        **fields | {name: scales},
        factors=factors,
        history=arrays["history"],
        labels=tuple(None if entry is None else _decode(entry) for entry in details["labels"]),
    )


def _encode(labels: Any) -> dict[str, Any]:
    labels = np.asarray(labels)
    if labels.dtype.kind not in "biufmM":
        labels = labels.astype(str)
    values = labels.astype(np.int64) if labels.dtype.kind in "mM" else labels
    return {"dtype": labels.dtype.str, "values": values.tolist()}


def _decode(entry: dict[str, Any]) -> np.ndarray:
    return np.array(entry["values"], dtype=entry["dtype"])
