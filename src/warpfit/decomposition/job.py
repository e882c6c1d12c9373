"""What the processes of a fit must agree on, and its checkpoint with them."""

import hashlib
from collections.abc import Callable
from copy import deepcopy
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from warpfit.data.storage.checkpoint import NO_CHECKPOINT, Checkpoint
from warpfit.runtime.group import Group

Callback = Callable[[int, float], bool | None]


def _described(value: Any) -> str:
    if isinstance(value, Tensor):
        value = value.numpy(force=True)
    if isinstance(value, np.ndarray):
        return f"array {hashlib.sha256(value.tobytes()).hexdigest()[:12]}"
    if isinstance(value, (np.random.Generator, np.random.RandomState)):
        return f"generator {deepcopy(value).bytes(6).hex()}"
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(_described, value))}]"
    return str(value).removeprefix("torch.")


def require_same(group: Group, **settings: Any) -> None:
    if group.size > 1:
        group.require_same({name: _described(value) for name, value in settings.items()})


def checkpoint_for(path: Any, group: Group, random_state: Any, **settings: Any) -> Checkpoint:
    """`settings` are all that shapes the result. They must be the same in every process."""
    if not (path is None or isinstance(path, (str, PathLike))):
        raise TypeError(f"checkpoint must be a path, not {path!r}")
    require_same(group, **settings)
    if (path := group.of_first(path)) is None:
        return NO_CHECKPOINT
    settings["random_state"] = random_state  # of which only the first process's is used
    return Checkpoint(Path(path), {name: _described(v) for name, v in settings.items()}, group)


def shared_callback(callback: Any, group: Group) -> Callback | None:
    """Any process may have one, and stops them all."""
    if not (callback is None or callable(callback)):
        raise TypeError(f"callback must be a function of (n_iter, rel_error), not {callback!r}")

    def shared(n_iter: int, rel_error: float) -> bool:
        with group.together():
            stop = callback is not None and bool(callback(n_iter, rel_error))
        return group.any(stop)

    return shared if group.any(callback is not None) else None
