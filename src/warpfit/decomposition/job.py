"""What the processes of a fit must agree on, and its checkpoint with them."""

import hashlib
from collections.abc import Callable
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any

from torch import Tensor

from warpfit.data.checkpoint import NO_CHECKPOINT, Checkpoint
from warpfit.runtime.group import Group

Callback = Callable[[int, float], bool | None]


def _described(value: Any) -> str:
    if isinstance(value, Tensor):
        digest = hashlib.sha256(value.numpy(force=True).tobytes())
        return f"array {digest.hexdigest()[:12]}"
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(_described, value))}]"
    return str(value).removeprefix("torch.")


def checkpoint_for(path: Any, group: Group, random_state: Any, **settings: Any) -> Checkpoint:
    """`settings` are all that shapes the result. They must be the same in every process."""
    if not (path is None or isinstance(path, (str, PathLike))):
        raise TypeError(f"checkpoint must be a path, not {path!r}")
    if path is None and group.size == 1:
        return NO_CHECKPOINT
    described = {name: _described(value) for name, value in settings.items()}
    group.require_same(described)
    seed = str(random_state if isinstance(random_state, Integral) else None)
    path = group.of_first(None if path is None else Path(path))
    return Checkpoint(path, described | {"random_state": seed}, group)


def shared_callback(callback: Any, group: Group) -> Callback | None:
    """Any process may have one, and stops them all."""
    if not (callback is None or callable(callback)):
        raise TypeError(f"callback must be a function of (n_iter, rel_error), not {callback!r}")
    if not group.any(callback is not None):
        return None
    return lambda *news: group.any(callback is not None and bool(callback(*news)))
