"""The result of `consensus_nmf` in a file."""

from typing import Any

import numpy as np

from warpfit.analysis.consensus import Consensus
from warpfit.data.inputs.arrays import to_numpy
from warpfit.io.models import labels

_ARRAYS = ("components", "usages", "stability", "labels")
_NAMES = ("sample_names", "feature_names")


def serialise(kind: str, result: Consensus) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    arrays = {name: to_numpy(getattr(result, name)) for name in _ARRAYS}
    details = {name: labels.encode(getattr(result, name)) for name in _NAMES}
    return arrays, details | {"rel_error": result.rel_error}


def deserialise(kind: str, arrays: dict[str, Any], details: dict[str, Any]) -> Consensus:
    fields = {name: arrays[name] for name in _ARRAYS}
    if fields["usages"].shape != (len(fields["labels"]), len(fields["components"])):
        raise ValueError("its usages do not match its labels and components")
    fields |= {name: labels.decode(details[name]) for name in _NAMES}
    return Consensus(**fields, rel_error=details["rel_error"])
