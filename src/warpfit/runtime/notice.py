"""Tell the user why a first run waits."""

import logging
from functools import cache


@cache
def compiling() -> None:
    """Once in a process. It goes to standard error, unless logging is set up otherwise."""
    logging.getLogger("warpfit").warning("warpfit: compiling kernels, which later runs will reuse")
