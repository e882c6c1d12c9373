"""Bring arrays from the host to a GPU and back, beside the kernels that work on the last ones."""

import mmap
from collections import deque
from functools import cache

import torch
from torch import Tensor

from warpfit.runtime.cuda.pinning import pinned
from warpfit.runtime.device import has_bindings, is_gpu

IN_FLIGHT = 2  # the fetches whose arrays are on the device at once


@cache
def _streams(device: torch.device, purpose: str) -> tuple[torch.cuda.Stream, torch.cuda.Stream]:
    """PyTorch keeps freed memory for the stream that had it, so new ones would take more."""
    return torch.cuda.Stream(device), torch.cuda.Stream(device)


class Conveyor:
    """What is on the device already passes as it is. Each `purpose` has streams of its own."""

    def __init__(self, device: torch.device, purpose: str) -> None:
        self._device = device
        self._turns: deque[torch.cuda.Event] = deque()  # the end of the work before each fetch
        if is_gpu(device):
            self._up, self._down = _streams(device, purpose)

    def pinned_copy(self, values: Tensor) -> Tensor:
        """On the host, pinned while the conveyor lasts. PyTorch's pinned memory is never freed."""
        if not (has_bindings(self._device) and values.numel()):
            return values.contiguous().cpu()
        host = torch.frombuffer(mmap.mmap(-1, values.nbytes, mmap.MAP_PRIVATE), dtype=values.dtype)
        pinned(host, self._device, self, writable=True)
        return host.view(values.shape).copy_(values)

    def fetch(self, *arrays: Tensor) -> list[Tensor]:
        """The host first waits for the work on earlier fetches, which bounds their memory."""
        if all(array.device == self._device for array in arrays):
            return [*arrays]
        working = torch.cuda.current_stream(self._device)
        self._down.wait_stream(working)
        self._turns.append(self._down.record_event())
        if len(self._turns) == IN_FLIGHT:
            self._turns.popleft().synchronize()
        with torch.cuda.stream(self._up):
            placed = [array.to(self._device, non_blocking=True) for array in arrays]
        working.wait_stream(self._up)
        for array in placed:
            array.record_stream(working)
        return placed

    def send(self, values: Tensor, host: Tensor) -> None:
        """Copy back. `host` is good after `finish`."""
        if values.device == host.device:
            host.copy_(values)  # which does nothing if they are one
            return
        self._down.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._down):
            host.copy_(values, non_blocking=True)
        values.record_stream(self._down)

    def finish(self) -> None:
        if is_gpu(self._device):
            self._down.synchronize()
