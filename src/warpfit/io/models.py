"""`save` and `load`. Every later release must open what this one writes."""

from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from warpfit.data import container
from warpfit.data.arrays import to_numpy
from warpfit.decomposition.cp_model import CPModel


def save(model: Any, path: str | PathLike[str]) -> None:
    """Write `model` to one safetensors file. A file at `path` is replaced whole or not at all."""
    if not isinstance(model, CPModel):
        raise TypeError(f"model must be a warpfit model, not {type(model).__name__}")
    arrays = {"weights": to_numpy(model.weights), "history": model.history}
    arrays |= {f"factors.{mode}": to_numpy(factor) for mode, factor in enumerate(model.factors)}
    details = {
        "rel_error": model.rel_error,
        "n_iter": model.n_iter,
        "converged": model.converged,
        "mode_names": model.mode_names,
        "labels": [None if labels is None else _encode(labels) for labels in model.labels],
    }
    container.write(Path(path), "CPModel", arrays, details)


def load(path: str | PathLike[str]) -> Any:
    """The model in a file that `save` wrote, with NumPy arrays. No code from the file runs."""
    kind, arrays, details = container.read(Path(path))
    if kind != "CPModel":
        raise ValueError(f"{path} holds a {kind!r}, which this warpfit does not know. Upgrade it")
    try:
        model = CPModel(
            weights=arrays["weights"],
            factors=[arrays[f"factors.{mode}"] for mode in range(len(details["labels"]))],
            rel_error=details["rel_error"],
            history=arrays["history"],
            n_iter=details["n_iter"],
            converged=details["converged"],
            mode_names=tuple(details["mode_names"]),
            labels=tuple(None if entry is None else _decode(entry) for entry in details["labels"]),
        )
        if any(factor.shape[1:] != model.weights.shape for factor in model.factors):
            raise ValueError("its factors and weights differ in rank")
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged ({error!r})") from None
    return model


def _encode(labels: Any) -> dict[str, Any]:
    labels = np.asarray(labels)
    if labels.dtype.kind not in "biufmM":
        labels = labels.astype(str)
    values = labels.astype(np.int64) if labels.dtype.kind in "mM" else labels
    return {"dtype": labels.dtype.str, "values": values.tolist()}


def _decode(entry: dict[str, Any]) -> np.ndarray:
    return np.array(entry["values"], dtype=entry["dtype"])
