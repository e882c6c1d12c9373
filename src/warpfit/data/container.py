"""The file of a saved model: safetensors, with JSON in its metadata. See docs/files.md."""

import json
import os
import secrets
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from warpfit import __version__

FORMAT_VERSION = 1


def write(path: Path, kind: str, arrays: dict[str, np.ndarray], details: dict[str, Any]) -> None:
    """Write the file whole or not at all: an earlier file at `path` survives any failure."""
    metadata = {
        "format_version": str(FORMAT_VERSION),
        "kind": kind,
        "warpfit_version": __version__,
        "details": json.dumps(details),
    }
    contiguous = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    content = safetensors.numpy.save(contiguous, metadata)
    check_destination(path)
    path = path.resolve()  # keep a symbolic link, and replace what it points to
    temporary = path.with_name(f".warpfit-{secrets.token_hex(8)}.tmp")
    try:
        with temporary.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def check_destination(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise ValueError(f"cannot write {path}: it is a folder or a device. Give a file name")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {path.parent} does not exist")
    if not os.access(path.parent, os.W_OK):
        raise PermissionError(f"cannot write {path}: the folder {path.parent} is read-only")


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
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise ValueError(f"{path} is not a warpfit model, or is damaged ({error!r})") from None
    raise ValueError(
        f"{path} has format version {version}, but warpfit {__version__} reads up to "
        f"{FORMAT_VERSION}. Upgrade warpfit"
    )
