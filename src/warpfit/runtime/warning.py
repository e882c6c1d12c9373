"""Warn at the user's line, and leave the filters, which all threads share, as they were."""

import os
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

# Besides warpfit itself, those whose wrappers and pipelines stand between it and its caller.
_NOT_CALLERS = {"warpfit", "numpy", "sklearn", "joblib", "torch", "contextlib", "functools"}
_TURNS: dict[int, threading.RLock] = {}  # by process: a forked one must not wait for its parent


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    frames = traceback.walk_stack(sys._getframe())
    packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames)
    level = next((n for n, package in enumerate(packages, 1) if package not in _NOT_CALLERS), 1)
    warnings.warn(message, category, stacklevel=level)


@contextmanager
def keeping_filters(*ignored: str) -> Iterator[None]:
    """For code that changes them for a while, as pandas and scikit-learn do within.

    Threads take turns, or the last to leave would put another's filters back for good. Warnings
    that start with one of the `ignored` patterns are not shown meanwhile.
    """
    with _TURNS.setdefault(os.getpid(), threading.RLock()):
        if not ignored:
            yield
            return
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "|".join(ignored))
            yield
