"""Write files whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


def check_destination(path: Path, *inputs: Path) -> None:
    if path.exists() and not path.is_file():
        raise ValueError(f"cannot write {path}: it is a folder or a device. Give a file name")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {path.parent} does not exist")
    if not os.access(path.parent, os.W_OK):
        raise PermissionError(f"cannot write {path}: the folder {path.parent} is read-only")
    if path.exists() and any(map(path.samefile, inputs)):
        raise ValueError(f"the output {path} is the input file. Give another name")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole. An earlier one survives a failure."""
    check_destination(path)
    path = path.resolve()  # keep a symbolic link, and replace what it points to
    temporary = path.with_name(f".warpfit-{secrets.token_hex(8)}.tmp")
    try:
        with temporary.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
