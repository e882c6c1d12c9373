"""Where compiled kernels are kept. Everything works with no such place, and compiles each time."""

import atexit
import os
import shutil
import tempfile
from pathlib import Path


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))


def is_writable(folder: str) -> bool:
    """Only trying tells, on a read-only mount."""
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True


def folder_until_exit() -> str:
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp(prefix="warpfit-"), True)
    return folder
