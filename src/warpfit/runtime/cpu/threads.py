"""Threads for compiled loops that release the GIL.

Numba's own pool is not used: it fights PyTorch's, and dies in a fork.
"""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache
from typing import TypeVar

import torch

Piece = TypeVar("Piece")
Result = TypeVar("Result")
_WORK_A_THREAD = 1 << 21  # multiplications that repay waking one
_VECTOR_WORK_A_THREAD, _WORK_A_PIECE = 1 << 23, 1 << 28  # where they go in whole vectors
CELL_COST = 32  # such multiplications take as long as a cell from memory
_WHOLE_ITEMS = 32  # fill the widest vectors


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(os.cpu_count())


def threads_for(multiplications: int) -> int:
    return min(torch.get_num_threads(), multiplications // _WORK_A_THREAD)


def share(work: Callable[[Iterator[Piece]], None], pieces: Iterable[Piece], threads: int) -> None:
    """Run `work` on this thread and others. Each iterates over the pieces that it gets to first."""
    queue = deque(pieces)

    def take() -> Iterator[Piece]:
        with suppress(IndexError):
            while True:
                yield queue.popleft()

    jobs = []
    with suppress(RuntimeError):  # a pool takes no work once the main thread has ended
        for _ in range(min(threads, len(queue)) - 1):
            jobs.append(_pool(os.getpid()).submit(work, take()))
    try:
        work(take())
    finally:
        queue.clear()  # after Ctrl-C, the others only finish the piece in hand
        jobs = [job for job in jobs if not job.cancel()]
        wait(jobs)
    for job in jobs:
        job.result()


def for_each(work: Callable[[Piece], object], pieces: Iterable[Piece], threads: int) -> None:
    """`share`, for work that keeps nothing from one piece to the next."""

    def loop(taken: Iterator[Piece]) -> None:
        for piece in taken:
            work(piece)

    share(loop, pieces, threads)


def in_ranges(loop: Callable[[int, int], Result], count: int, most_threads: int) -> list[Result]:
    """What a compiled `loop(first, stop)` returns for each thread's range of `count` items."""
    threads = min(torch.get_num_threads(), most_threads)
    if threads <= 1:
        return [loop(0, count)]
    loop(0, 0)  # compile here, where Ctrl-C is heard
    cuts = [count * part // threads for part in range(threads + 1)]
    return [*in_order(lambda part: loop(*cuts[part : part + 2]), range(threads))]


def in_pieces(loop: Callable[[int, int], object], count: int, cost: int) -> None:
    """Run a compiled `loop(first, stop)` over `count` items of `cost` multiplications each.

    The pieces are short, so that a slow thread holds nothing up and Ctrl-C is soon heard.
    """
    if count * cost < _VECTOR_WORK_A_THREAD:
        loop(0, count)
        return
    loop(0, 0)  # compile here, where Ctrl-C is heard
    threads = min(torch.get_num_threads(), 2 * count * cost // _VECTOR_WORK_A_THREAD)
    step = min((count - 1) // (2 * threads), _WORK_A_PIECE // cost) + 1
    step += -step % _WHOLE_ITEMS if step > _WHOLE_ITEMS // 4 else 0
    for_each(lambda first: loop(first, min(first + step, count)), range(0, count, step), threads)


def in_order(work: Callable[[Piece], Result], pieces: Sequence[Piece]) -> Iterator[Result]:
    """`map` on threads, a few pieces at a time. It raises the earliest piece's error."""
    threads = torch.get_num_threads()
    outcomes: dict[int, Future[Result]] = {}

    def attempt(number: int) -> None:
        try:
            outcomes.setdefault(number, Future()).set_result(work(pieces[number]))
        except Exception as error:
            outcomes[number].set_exception(error)

    for first in range(0, len(pieces), 2 * threads):
        for_each(attempt, numbers := range(len(pieces))[first : first + 2 * threads], threads)
        yield from (outcomes.pop(number).result() for number in numbers)
