"""Pinned memory that a kernel writes its findings to, which spares the host a copy."""

from collections import defaultdict
from struct import Struct
from typing import Any

import torch

from warpfit.runtime.device import is_gpu

_BYTES = 4096
_spare: defaultdict[torch.device, list["Mailbox"]] = defaultdict(list)
_made: list["Mailbox"] = []  # none is freed: after an exception, a kernel may yet write to it


class Mailbox:
    """Take one, launch kernels that write to its `address`, and collect."""

    def __init__(self, device: torch.device) -> None:
        memory = torch.zeros(_BYTES, dtype=torch.uint8, device="cpu", pin_memory=is_gpu(device))
        self.address, self._bytes, self._device = memory.data_ptr(), memory.numpy().data, device
        _made.append(self)

    @staticmethod
    def take(device: torch.device) -> "Mailbox":
        try:
            return _spare[device].pop()
        except IndexError:
            return Mailbox(device)

    def collect(self, layout: Struct) -> tuple[Any, ...]:
        """Wait for the current stream. The mailbox then serves another call."""
        if is_gpu(self._device):
            torch.cuda.current_stream(self._device).synchronize()
        findings = layout.unpack_from(self._bytes)
        self._bytes[: layout.size] = bytes(layout.size)
        _spare[self._device].append(self)
        return findings
