"""Warn at the user's line, and leave the filters, which all threads share, as they were."""

import os
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
_TURNS: dict[int, threading.RLock] = {}  # by process: a forked one must not wait for its parent


def warn(message: str) -> None:
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    level = next((n for n, file in enumerate(files, 1) if not file.startswith(_PACKAGE)), 1)
    warnings.warn(message, stacklevel=level)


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
