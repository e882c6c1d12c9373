"""Tell the user why a first run waits."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TextIO

logger = logging.getLogger("warpfit")


@cache
def compiling() -> None:
    """Once in a process. It goes to standard error, unless logging is set up otherwise."""
    logger.warning("warpfit: compiling kernels, which later runs will reuse")


@contextmanager
def shown_on(stream: TextIO) -> Iterator[None]:
    logger.addHandler(handler := logging.StreamHandler(stream))
    try:
        yield
    finally:
        logger.removeHandler(handler)
