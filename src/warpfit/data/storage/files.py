"""Write files whole or not at all."""

import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_TEMPORARY = ".warpfit-{}.tmp"


def check_destination(path: Path, *inputs: Path) -> None:
    if path.exists() and not path.is_file():
        raise ValueError(f"cannot write {path}: it is a folder or a device. Give a file name")
    target = Path(os.path.realpath(path)) if path.is_symlink() else path
    if target.is_symlink():
        raise ValueError(f"cannot write {path}: it is a link that leads back to itself")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {target.parent} does not exist")
    if not os.access(target.parent, os.W_OK):
        raise PermissionError(f"cannot write {path}: the folder {target.parent} is read-only")
    if path.exists() and any(source.exists() and path.samefile(source) for source in inputs):
        raise ValueError(f"the output {path} is the input file. Give another name")


def refuse_read_only(path: Path) -> None:
    """Renaming would replace it anyway, and so may an administrator."""
    if path.is_file() and not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):
        raise PermissionError(f"cannot write {path}: it is read-only. Give another name")


def _hold(file: BinaryIO) -> None:
    """Until it is closed, or its process dies. Windows deletes no open file anyway."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _tidy(folder: Path) -> None:
    """Remove what killed processes left. An empty file may be one that is not yet held."""
    for path in folder.glob(_TEMPORARY.format("?" * 16)):
        with suppress(OSError):
            if path.is_file() and path.stat().st_size:
                with path.open("r+b") as file:
                    _hold(file)
                path.unlink()


@contextmanager
def _temporary_beside(path: Path) -> Iterator[BinaryIO]:
    """Errors name `path`."""
    check_destination(path)
    _tidy(folder := path.resolve().parent)
    temporary = folder / _TEMPORARY.format(secrets.token_hex(8))
    try:
        with temporary.open("xb") as file:
            with suppress(OSError):  # where there are no locks, nothing is tidied either
                _hold(file)
            yield file
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None
    finally:
        with suppress(OSError):
            temporary.unlink()


def try_destination(path: Path, *inputs: Path, is_checkpoint: bool = False) -> None:
    """Before the work. Only writing shows a full disk or a quota."""
    check_destination(path, *inputs)
    if not is_checkpoint:  # which a fit is given in order to replace it
        refuse_read_only(path)
    with _temporary_beside(path) as file:
        file.write(b"\0")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole. An earlier one survives a failure."""
    with _temporary_beside(path) as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, file.name)
        if sys.platform == "win32":
            file.close()
        os.replace(file.name, path.resolve())  # keep a symbolic link, and replace what it points to
