"""The file of a saved model: safetensors, with JSON in its metadata. See docs/files.md."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from warpfit import __version__
from warpfit.data.storage.files import replacing
from warpfit.runtime.host import format_bytes

FORMAT_VERSION = 1
CHECKPOINT = "checkpoint"  # the kind that is no model
_LARGEST_DETAILS = 99_900_000  # which leaves room in the header for the arrays


def check_room(path: Path, details: str) -> None:
    """For JSON, which is quoted once more in the file's header."""
    if (size := len(json.dumps(details))) > _LARGEST_DETAILS:
        raise ValueError(
            f"cannot write {path}: its labels take {format_bytes(size)}, but safetensors allows "
            "100 MB. Shorten them, or leave them out"
        )


def is_ours(path: Path) -> bool:
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            return "warpfit_version" in (file.metadata() or {})
    except safetensors.SafetensorError:
        return False


def write(path: Path, kind: str, arrays: dict[str, np.ndarray], details: dict[str, Any]) -> None:
    metadata = {
        "format_version": str(FORMAT_VERSION),
        "kind": kind,
        "warpfit_version": __version__,
        "details": json.dumps(details),
    }
    contiguous = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    check_room(path, metadata["details"])
    content = safetensors.numpy.save(contiguous, metadata)
    with replacing(path) as file:
        file.write(content)


def read(path: Path) -> tuple[str, dict[str, np.ndarray], dict[str, Any]]:
    """The kind, arrays and details that `write` was given."""
    path.open("rb").close()  # Python's own errors name the file
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
            version = int(metadata["format_version"])
            if version <= FORMAT_VERSION:
                arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
                return metadata["kind"], arrays, json.loads(metadata["details"])
    except (safetensors.SafetensorError, KeyError, ValueError, TypeError) as error:
        raise ValueError(f"{path} is not a warpfit model, or is damaged ({error!r})") from None
    raise ValueError(
        f"{path} has format version {version}, but warpfit {__version__} reads up to "
        f"{FORMAT_VERSION}. Upgrade warpfit"
    )
