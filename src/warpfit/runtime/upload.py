"""Copy host arrays to a GPU at the speed of the bus."""

from itertools import cycle

import numpy as np
import torch
from torch import Tensor

from warpfit.runtime.slabs import slabs

_BUFFER_BYTES = 16 << 20
_BUFFERS = 3


def upload(host: Tensor | np.ndarray, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A contiguous copy of `host`. Prefer a tensor: NumPy converts on one thread only.

    Pageable memory crosses the bus at a tenth of its speed. So slabs are converted into pinned
    buffers in turn, each while the others are in flight.
    """
    result = torch.empty(host.shape, dtype=dtype, device=device)
    capacity = max(min(_BUFFER_BYTES // dtype.itemsize, result.numel()), 1)
    pieces = list(slabs(host.shape, capacity))
    ring = [
        (torch.empty(capacity, dtype=dtype, device="cpu", pin_memory=True), torch.cuda.Event())
        for _ in pieces[:_BUFFERS]
    ]
    for piece, (buffer, sent) in zip(pieces, cycle(ring)):
        source, target = host[piece], result[piece]
        staged = buffer[: target.numel()].view(target.shape)
        sent.synchronize()
        if isinstance(source, Tensor):
            staged.copy_(source)
        else:
            np.copyto(staged.numpy(), source, casting="unsafe")
        target.copy_(staged, non_blocking=True)
        sent.record(torch.cuda.current_stream(device))
    return result
