"""Copy host arrays to a GPU at the speed of the bus."""

from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import numpy as np
import torch

from warpfit.runtime.slabs import slabs

_BUFFER_BYTES = 8 << 20
_MOST_WORKERS = 8


def upload(array: np.ndarray, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A C-ordered copy of `array`, whatever its strides, type or byte order.

    Pageable memory crosses the bus at a tenth of its speed. So threads each convert a slab
    into a pinned buffer while the other threads' buffers are in flight.
    """
    result = torch.empty(array.shape, dtype=dtype, device=device)
    capacity = max(min(_BUFFER_BYTES // dtype.itemsize, array.size), 1)
    pieces = list(slabs(array.shape, capacity))
    workers = min(_MOST_WORKERS, torch.get_num_threads(), len(pieces))
    buffers: SimpleQueue[torch.Tensor] = SimpleQueue()
    for _ in range(workers):
        buffers.put(torch.empty(capacity, dtype=dtype, device="cpu", pin_memory=True))
    stream = torch.cuda.current_stream(device)
    inference = torch.is_inference_mode_enabled()

    def send(piece: tuple[slice, ...]) -> None:
        source, buffer = array[piece], buffers.get()
        try:
            # These three settings belong to a thread, so a worker does not inherit them.
            with (
                torch.cuda.stream(stream),
                torch.inference_mode(inference),
                np.errstate(all="ignore"),
            ):
                staged = buffer[: source.size].view(source.shape)
                np.copyto(staged.numpy(), source, casting="unsafe")
                result[piece].copy_(staged)
        finally:
            buffers.put(buffer)

    if workers <= 1:
        list(map(send, pieces))
    else:
        with ThreadPoolExecutor(workers) as pool:
            list(pool.map(send, pieces))
    return result
