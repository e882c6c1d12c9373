"""Arrays of labels as JSON."""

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
