"""The HDF5 library can crash or spin for ever on damaged texts, so another process tries first."""

import signal
from contextlib import suppress
from pathlib import Path
from typing import Any

import h5py

from warpfit.runtime.apart import called_apart

_SECONDS_A_NODE, _SECONDS_A_TEXT = 5, 1e-5  # of processor time, which a slow disk does not add to


def _allow(seconds: float) -> None:
    if hasattr(signal, "setitimer"):  # its signal ends the process
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds)


def _try_node(name: str, node: Any) -> None:
    has_texts = isinstance(node, h5py.Dataset) and node.dtype.hasobject
    _allow(_SECONDS_A_NODE + (_SECONDS_A_TEXT * (node.size or 0) if has_texts else 0))
    for attribute in node.attrs:
        with suppress(Exception):
            node.attrs[attribute]
    with suppress(Exception):
        if has_texts:
            node[()]


def _try_file(path: Path) -> None:
    """Errors are left for the real reading, which may not meet them."""
    _allow(_SECONDS_A_NODE)
    with suppress(Exception), h5py.File(path, "r") as file:
        _try_node("/", file)
        file.visititems(_try_node)
    _allow(0)


def refuse_if_fatal(path: Path) -> None:
    try:
        if h5py.is_hdf5(path):
            called_apart(_try_file, path.absolute())
    except ChildProcessError as error:
        raise ValueError(f"it is damaged: HDF5's reader {error}") from None
