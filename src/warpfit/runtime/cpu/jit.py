"""Loops for the CPU, which Numba compiles once and keeps on disk."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
from numba.core import event

from warpfit.runtime.notice import compiling


class _Announcer(event.Listener):
    def on_start(self, started: Any) -> None:
        if started.data["dispatcher"].py_func.__module__.startswith("warpfit."):
            compiling()

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _Announcer())


def compiled(*fast_math: str) -> Callable[[Any], Any]:
    """A decorator for a loop that threads may share. `fast_math` names LLVM's flags."""

    def decorate(function: Any) -> Any:
        loop = numba.njit(function, nogil=True, fastmath={*fast_math}, error_model="numpy")
        with suppress(RuntimeError):  # Numba has found no folder to write in
            loop.enable_caching()
        return loop

    return decorate


def inner(*fast_math: str) -> Callable[[Any], Any]:
    """The same for a loop that only other loops call, which spares compiling a way in."""
    return numba.njit(
        fastmath={*fast_math}, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True
    )
