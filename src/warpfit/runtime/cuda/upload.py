"""Copy host arrays to a GPU at the speed of the bus."""

from collections import deque

import numpy as np
import torch
from torch import Tensor

from warpfit.runtime.slabs import slabs

_BUFFER_BYTES = 16 << 20
_BUFFERS = 3


def copy_into(target: Tensor, source: Tensor | np.ndarray) -> None:
    """Prefer a tensor: NumPy converts on one thread only."""
    if isinstance(source, Tensor):
        target.copy_(source)
    else:
        with np.errstate(over="ignore"):  # callers that check values report the infinity
            np.copyto(target.numpy(), source, casting="unsafe")


def _send(target: Tensor, pinned: Tensor) -> None:
    """The GPU converts, since PyTorch would do so on the host."""
    same = pinned.dtype == target.dtype
    target.copy_(pinned if same else pinned.to(target.device, non_blocking=True), True)


class Uploader:
    """Pageable memory crosses the bus at a tenth of its speed.

    So pieces are copied into pinned buffers in turn, each while the others are in flight.
    """

    def __init__(self, most_bytes: int) -> None:
        self._bytes = max(min(_BUFFER_BYTES, most_bytes), 16)
        self._ring: deque[tuple[Tensor, torch.cuda.Event]] = deque()

    def _next_buffer(self) -> tuple[Tensor, torch.cuda.Event]:
        if len(self._ring) < _BUFFERS:
            pinned = torch.empty(self._bytes, dtype=torch.uint8, device="cpu", pin_memory=True)
            self._ring.append((pinned, torch.cuda.Event()))
        else:
            self._ring.rotate(-1)
            self._ring[-1][1].synchronize()
        return self._ring[-1]

    def fill(self, target: Tensor, host: Tensor | np.ndarray) -> None:
        """On the current stream. `target` is contiguous."""
        # Narrow values cross as they are, and the GPU widens them.
        narrow = isinstance(host, Tensor) and host.itemsize < target.itemsize
        dtype = host.dtype if isinstance(host, Tensor) and narrow else target.dtype
        for piece in slabs(host.shape, self._bytes // dtype.itemsize):
            (buffer, sent), part = self._next_buffer(), target[piece]
            staged = buffer[: part.numel() * dtype.itemsize].view(dtype).view(part.shape)
            copy_into(staged, host[piece])
            _send(part, staged)
            sent.record(torch.cuda.current_stream(part.device))

    def fill_from_pinned(self, target: Tensor, host: Tensor, run: int) -> None:
        """As `fill`, with no copy on the host. `host` is contiguous in runs of so many cells."""
        for piece in slabs(host.shape, min(run, self._bytes // host.itemsize)):
            _send(target[piece], host[piece])


def upload(host: Tensor | np.ndarray, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A contiguous copy of `host`."""
    result = torch.empty(host.shape, dtype=dtype, device=device)
    Uploader(result.nbytes).fill(result, host)
    return result
