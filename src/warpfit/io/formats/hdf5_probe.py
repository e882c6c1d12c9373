"""The HDF5 library can crash or hang on damaged strings, so a subprocess reads them first."""

import signal
from contextlib import suppress
from pathlib import Path
from typing import Any

import h5py

from warpfit.runtime.subprocesses import call_in_subprocess

_NODE_SECONDS, _STRING_SECONDS = 5, 1e-5  # of processor time, which a slow disk does not add to


def _set_time_limit(seconds: float) -> None:
    if hasattr(signal, "setitimer"):  # its signal ends the process
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds)


def _probe_node(name: str, node: Any) -> None:
    has_strings = isinstance(node, h5py.Dataset) and node.dtype.hasobject
    _set_time_limit(_NODE_SECONDS + (_STRING_SECONDS * (node.size or 0) if has_strings else 0))
    for attribute in node.attrs:
        with suppress(Exception):
            node.attrs[attribute]
    with suppress(Exception):
        if has_strings:
            node[()]


def _probe_file(path: Path) -> None:
    """Errors are left for the real reading, which may not meet them."""
    _set_time_limit(_NODE_SECONDS)
    with suppress(Exception), h5py.File(path, "r") as file:
        _probe_node("/", file)
        file.visititems(_probe_node)
    _set_time_limit(0)


def refuse_if_it_crashes(path: Path) -> None:
    try:
        if h5py.is_hdf5(path):
            call_in_subprocess(_probe_file, path.absolute())
    except ChildProcessError as error:
        raise ValueError(f"it is damaged: HDF5's reader {error}") from None
