"""Replay a step of a solver as a CUDA graph."""

import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import islice

import torch

from warpfit.runtime.device import is_gpu

# PyTorch cannot free a pool while any thread is capturing.
_capturing = threading.Lock()
_POOL_ROUNDING = 64 << 20


@cache
def _capture_stream(device: torch.device, branch: int = 0) -> torch.cuda.Stream:
    """Not from PyTorch's shared pool, where another thread's work could join the graph."""
    from warpfit.runtime.cuda.nvidia import checked, driver

    flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
    stream = checked(driver.cuStreamCreate(flags), "create a stream")
    return torch.cuda.ExternalStream(int(stream), device)


@contextmanager
def _no_collection() -> Iterator[None]:
    """Garbage may hold an old graph, whose pool would be freed."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def is_capturing(device: torch.device) -> bool:
    return is_gpu(device) and torch.cuda.is_current_stream_capturing()


def in_branches(
    sources: Sequence[Iterator[torch.Tensor]], device: torch.device
) -> Iterator[Sequence[torch.Tensor]]:
    """`zip`, for sources whose kernels are independent. In a graph they then run at once.

    A branch starts after all earlier work, so it can safely reuse the memory that it has freed.
    """
    if not is_capturing(device):
        yield from zip(*sources, strict=True)
        return
    trunk = torch.cuda.current_stream(device)
    branches = [_capture_stream(device, 1 + number) for number in range(len(sources))]
    while True:
        items: list[torch.Tensor] = []
        for source, branch in zip(sources, branches, strict=True):
            branch.wait_stream(trunk)
            with torch.cuda.stream(branch):
                items += islice(source, 1)
        for branch in branches:
            trunk.wait_stream(branch)
        if not items:
            return
        yield items


class Replay:
    """Calls `step` plainly once, which compiles its kernels, and from then on replays it.

    `step` must work in place on tensors that outlive it, and never wait for the device. It
    allocates at most `workspace` bytes.
    """

    def __init__(
        self, step: Callable[[], None], device: torch.device, *, capture: bool, workspace: int = 0
    ) -> None:
        self._step = step
        self._device = device
        self._capture = capture
        self._workspace = workspace
        self._warm = self._whole = False
        self._graph: torch.cuda.CUDAGraph | None = None
        self._pool: torch.cuda.MemPool | None = None

    def __call__(self) -> None:
        if not (self._capture and self._warm):
            self._step()
            self._warm = True
        else:
            # Ctrl-C may have cut a recording short.
            (self._graph if self._graph and self._whole else self._record()).replay()

    def _record(self) -> torch.cuda.CUDAGraph:
        self.close()
        # Not `torch.cuda.graph`, which waits for the device and empties the user's cache.
        with _capturing, _no_collection(), torch.cuda.stream(_capture_stream(self._device)):
            # A graph can neither use PyTorch's cached memory nor free it while it is recorded.
            if torch.cuda.mem_get_info(self._device)[0] < 2 * self._workspace + _POOL_ROUNDING:
                torch.cuda.empty_cache()
            self._pool = torch.cuda.MemPool()
            self._graph = graph = torch.cuda.CUDAGraph()
            pool = torch.cuda._POOL_HANDLE(self._pool.id)
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                self._step()
            finally:
                graph.capture_end()
        self._whole = True
        return graph

    def close(self) -> None:
        """Give the graph's memory back to the driver."""
        if self._graph is not None:
            torch.cuda.current_stream(self._device).synchronize()
            with _capturing:
                self._graph.reset()
                self._graph = self._pool = None
                self._whole = False


class Graphs(ExitStack):
    """Makes replays that end with it."""

    def replay(
        self, step: Callable[[], None], device: torch.device, *, capture: bool, workspace: int = 0
    ) -> Replay:
        replay = Replay(step, device, capture=capture, workspace=workspace)
        # The step's owner holds the replay too, and that cycle would keep the data alive.
        self.callback(delattr, replay, "_step")
        self.callback(replay.close)
        return replay


class Readback:
    """A number that the host can read while the rest of its graph still runs."""

    def __init__(self, dtype: torch.dtype, *, capture: bool) -> None:
        self._value = torch.zeros((), dtype=dtype, device="cpu", pin_memory=capture)
        self._sent = torch.cuda.Event(external=True) if capture else None

    def send(self, value: torch.Tensor) -> None:
        self._value.copy_(value, non_blocking=self._sent is not None)
        if self._sent is not None:
            self._sent.record()

    def read(self) -> float:
        if self._sent is not None:
            self._sent.synchronize()
        return self._value.item()
