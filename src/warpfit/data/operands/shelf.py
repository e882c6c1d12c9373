"""Where the entries of a streamed sparse tensor wait between passes."""

import tempfile
import weakref
from collections.abc import Callable
from functools import partial
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from warpfit.data.inputs.arrays import to_tensor
from warpfit.runtime.cuda.conveyor import Conveyor

Shelved = Callable[[], list[Tensor]]  # which puts them on the device again


class Shelf:
    """In the host's memory, or in a temporary file, which the system caches as far as it can."""

    def __init__(self, device: torch.device, place: Literal["pinned", "memory", "disk"]) -> None:
        self._device, self._file = device, None
        self._conveyor = Conveyor(device, "entries") if place == "pinned" else None
        if place == "disk":
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)

    def put(self, *arrays: Tensor) -> Shelved:
        if self._conveyor is not None:
            return partial(self._conveyor.fetch, *map(self._conveyor.pinned_copy, arrays))
        readers = [self._reader(array.contiguous().cpu()) for array in arrays]
        return lambda: [to_tensor(host := read(), host.dtype, self._device) for read in readers]

    def _reader(self, host: Tensor) -> Callable[[], Tensor]:
        if (file := self._file) is None:
            return lambda: host
        try:
            place = file.seek(0, 2)
            file.write(host.numpy().data)
            file.flush()
        except OSError as error:
            remedy = (
                f"{error.strerror}. Streaming keeps sparse entries here; set TMPDIR to move them"
            )
            raise OSError(error.errno, remedy, tempfile.gettempdir()) from None
        shape, kind = tuple(host.shape), host.numpy().dtype

        def read() -> Tensor:
            file.seek(place)
            file.readinto((out := np.empty(shape, kind)).data)
            return torch.from_numpy(out)

        return read
