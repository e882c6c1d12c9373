"""Where the entries of a streamed sparse tensor wait between passes."""

import tempfile
import weakref
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from warpfit.data.inputs.arrays import to_tensor

Shelved = Callable[[], Tensor]  # which puts it on the device again


class Shelf:
    """In the host's memory, or in a temporary file, which the system caches as far as it can."""

    def __init__(self, device: torch.device, *, on_disk: bool) -> None:
        self._device, self._file = device, None
        if on_disk:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)

    def put(self, values: Tensor) -> Shelved:
        host, device = values.contiguous().cpu(), self._device
        if self._file is None:
            return lambda: to_tensor(host, host.dtype, device)
        try:
            place = self._file.seek(0, 2)
            self._file.write(host.numpy().data)
            self._file.flush()
        except OSError as error:
            remedy = (
                f"{error.strerror}. Streaming keeps sparse entries here; set TMPDIR to move them"
            )
            raise OSError(error.errno, remedy, tempfile.gettempdir()) from None
        shape, kind, dtype = tuple(host.shape), host.numpy().dtype, host.dtype
        return lambda: to_tensor(self._read(place, np.empty(shape, kind)), dtype, device)

    def _read(self, place: int, out: np.ndarray) -> np.ndarray:
        assert self._file
        self._file.seek(place)
        self._file.readinto(out.data)
        return out
