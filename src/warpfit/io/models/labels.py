"""Arrays of labels, and other coordinates, as JSON."""

from typing import Any

import numpy as np


def encode(labels: Any) -> dict[str, Any] | None:
    if labels is None:
        return None
    labels = np.asarray(labels)
    if labels.dtype.kind not in "biufmM":
        labels = labels.astype(str)
    values = labels.astype(np.int64) if labels.dtype.kind in "mM" else labels
    return {"dtype": labels.dtype.str, "values": values.tolist()}


def decode(entry: dict[str, Any] | None) -> np.ndarray | None:
    return None if entry is None else np.array(entry["values"], dtype=entry["dtype"])


def store(values: np.ndarray, arrays: dict[str, np.ndarray], key: str) -> dict[str, Any]:
    """For what may be too long for JSON: it goes in `arrays`, and text as numbers of its texts."""
    entry = {"key": key, "dtype": values.dtype.str}
    if values.dtype.kind in "biuf":
        arrays[key] = values
    elif values.dtype.kind in "mM":
        arrays[key] = values.astype(np.int64)
    else:
        texts, arrays[key] = np.unique(values.astype(str), return_inverse=True)
        return {"key": key, "texts": texts.tolist()}
    return entry


def restore(entry: dict[str, Any], arrays: dict[str, np.ndarray]) -> np.ndarray:
    stored = arrays[entry["key"]]
    return np.array(entry["texts"])[stored] if "texts" in entry else stored.astype(entry["dtype"])
