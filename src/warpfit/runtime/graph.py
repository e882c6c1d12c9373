"""Replay a step of a solver as a CUDA graph."""

import threading
from collections.abc import Callable
from functools import cache

import torch

# PyTorch cannot free a pool while any thread is capturing.
_capturing = threading.Lock()


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Replay:
    """Calls `step` plainly once, which compiles its kernels, and from then on replays it.

    `step` must work in place on tensors that outlive it, and never wait for the device.
    """

    def __init__(self, step: Callable[[], None], device: torch.device, *, capture: bool) -> None:
        self._step = step
        self._device = device
        self._capture = capture
        self._warm = False
        self._graph: torch.cuda.CUDAGraph | None = None
        self._pool: torch.cuda.MemPool | None = None

    def __call__(self) -> None:
        if not (self._capture and self._warm):
            self._step()
            self._warm = True
        else:
            (self._graph or self._record()).replay()

    def _record(self) -> torch.cuda.CUDAGraph:
        # Not `torch.cuda.graph`, which waits for the device and empties the user's cache.
        with _capturing, torch.cuda.stream(_capture_stream(self._device)):
            self._pool = torch.cuda.MemPool()
            self._graph = torch.cuda.CUDAGraph()
            pool = torch.cuda._POOL_HANDLE(self._pool.id)
            self._graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                self._step()
            finally:
                self._graph.capture_end()
        return self._graph

    def close(self) -> None:
        """Give the graph's memory back to the driver."""
        if self._graph is not None:
            torch.cuda.current_stream(self._device).synchronize()
            with _capturing:
                self._graph.reset()
                self._graph = self._pool = None
