"""Call a function in another process, where a crash does no harm.

`multiprocessing` would run the user's script again there, or fork a process that has threads.
"""

import atexit
import os
import pickle
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

# Starting one takes far longer than reading a small file. A forked process needs its own.
_IDLE: dict[int, list[Any]] = defaultdict(list)


def _worker() -> Any:
    with suppress(IndexError):
        while (worker := _IDLE[os.getpid()].pop()).poll() is not None:
            _end(worker)
        return worker
    paths = os.pathsep.join(filter(None, sys.path))
    return subprocess.Popen(
        [sys.executable, "-P", "-W", "ignore", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
    )


def _end(worker: Any) -> None:
    with suppress(OSError), worker:
        worker.kill()


@atexit.register
def _end_all() -> None:
    for worker in _IDLE.pop(os.getpid(), []):
        _end(worker)


def call_in_subprocess(function: Callable[..., Any], *arguments: Any) -> Any:
    """Its result or its error. A crash raises `ChildProcessError`. Give it absolute paths."""
    worker = _worker()
    try:
        try:
            pickle.dump((function, arguments), worker.stdin)
            worker.stdin.flush()
            result, error = pickle.load(worker.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise ChildProcessError(f"crashed or got stuck (status {worker.wait()})") from None
        if error is not None:
            raise error
    except BaseException:
        _end(worker)
        raise
    _IDLE[os.getpid()].append(worker)
    return result


def _serve(function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    outcome: tuple[Any, Exception | None]
    try:
        outcome = function(*arguments), None
    except Exception as error:
        outcome = None, error
    pickle.dump(outcome, sys.stdout.buffer, pickle.HIGHEST_PROTOCOL)
    sys.stdout.flush()


if __name__ == "__main__":
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        _serve(*pickle.load(sys.stdin.buffer))
