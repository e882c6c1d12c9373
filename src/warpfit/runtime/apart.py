"""Call a function in a process of its own, where a crash does no harm.

`multiprocessing` would run the user's script again there, or fork a process that has threads.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from typing import Any


def called_apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """Its result or its error. A crash raises `ChildProcessError`."""
    command = [sys.executable, "-P", "-W", "ignore", "-m", __name__]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    pipe, unseen = subprocess.PIPE, subprocess.DEVNULL
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=unseen, env=env) as child:
        assert child.stdin is not None
        assert child.stdout is not None
        try:
            with child.stdin:
                pickle.dump((function, arguments), child.stdin)
            result, error = pickle.load(child.stdout)
        except (EOFError, pickle.UnpicklingError):
            raise ChildProcessError(f"crashed with status {child.wait()}") from None
        finally:
            child.kill()
    if error is not None:
        raise error
    return result


if __name__ == "__main__":
    called, given = pickle.load(sys.stdin.buffer)
    outcome: tuple[Any, Exception | None]
    try:
        outcome = called(*given), None
    except Exception as raised:
        outcome = None, raised
    pickle.dump(outcome, sys.stdout.buffer, pickle.HIGHEST_PROTOCOL)
