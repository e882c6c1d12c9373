"""A fit's state in a file: saved at intervals, and resumed for the same data and settings."""

import hashlib
import json
import math
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from copy import deepcopy
from os import PathLike
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np
import torch
from torch import Tensor

from warpfit.data.inputs.checked import Placement
from warpfit.data.operands.protocols import MttkrpOperand
from warpfit.data.storage import container
from warpfit.data.storage.files import try_destination
from warpfit.runtime.group import ALONE, Group

_LAYOUT = 1  # of the solvers' states
_LONGEST_WAIT = 60  # seconds
_AT_RISK = 0.1  # the share of the work so far that may be unsaved
_MOST_COST = 0.05  # the share of the time that saving may take
_SAME_DATA = 1e-11  # sums in float64 differ by less, however they are split


def _taken_apart(state: Any, arrays: dict[str, np.ndarray]) -> Any:
    """Nested lists and dicts for JSON, with their arrays moved to `arrays`."""
    if isinstance(state, (Tensor, np.ndarray)):
        name, is_tensor = str(len(arrays)), isinstance(state, Tensor)
        arrays[name] = state.numpy(force=True) if isinstance(state, Tensor) else state
        return {"@": name, "tensor": is_tensor}
    if isinstance(state, dict):
        return {name: _taken_apart(part, arrays) for name, part in state.items()}
    if isinstance(state, (list, tuple)):
        return [_taken_apart(part, arrays) for part in state]
    return state


def _assembled(state: Any, arrays: dict[str, np.ndarray], device: torch.device) -> Any:
    if isinstance(state, dict) and "@" in state:
        array = arrays[state["@"]]
        return torch.tensor(array, device=device) if state["tensor"] else array
    if isinstance(state, dict):
        return {name: _assembled(part, arrays, device) for name, part in state.items()}
    if isinstance(state, list):
        return [_assembled(part, arrays, device) for part in state]
    return state


def _checksum(arrays: dict[str, np.ndarray], details: dict[str, Any]) -> int:
    rest = {name: part for name, part in details.items() if name != "checksum"}
    total = zlib.crc32(json.dumps(rest).encode())
    for name in sorted(arrays):
        array = np.ascontiguousarray(arrays[name])
        total = zlib.crc32(array.data, zlib.crc32(f"{array.dtype}{array.shape}".encode(), total))
    return total


def _fingerprint(operand: MttkrpOperand) -> list[float]:
    """The norm, and the distance to a fixed random tensor, which depends on every cell's place."""
    rng = np.random.RandomState(0)  # whose numbers NumPy never changes
    rows = [torch.from_numpy(rng.randn(1, size) / math.sqrt(size)) for size in operand.shape]
    weight = torch.tensor([math.sqrt(operand.squared_norm)], dtype=torch.float64)
    distance = operand.squared_residual(
        weight.to(operand.device), [row.to(operand.device, operand.dtype) for row in rows]
    )
    return [operand.exponent, operand.squared_norm, distance]


def _is_same_data(saved: list[float], found: list[float], operand: MttkrpOperand) -> bool:
    """To within the operand's leeway, of which a random direction sees only a small part."""
    if np.allclose(saved, found, _SAME_DATA, 0):
        return True
    (exponent, norm, distance), leeway = saved, operand.leeway
    along = max(leeway / math.sqrt(math.prod(operand.shape)), _SAME_DATA)
    return (
        exponent == found[0]
        and math.isclose(norm, found[1], rel_tol=leeway)
        and math.isclose(distance * found[1], found[2] * norm, rel_tol=along)
    )


class Checkpoint:
    """With no `path` it does nothing. Only the first process of a group touches the file."""

    def __init__(self, path: Path | None, settings: dict[str, Any], group: Group) -> None:
        self._path, self._settings, self._group = path, settings, group
        self._content, self._data, self._is_unproven = None, [0.0], False
        self._began = self._due = monotonic()
        if path is not None:
            with group.sharing_errors():
                content = None if group.rank else self._read(path)
            self._content = group.broadcast(content)

    def _refusal(self, cause: str) -> ValueError:
        return ValueError(
            f"the checkpoint {self._path} {cause}. Delete it to start afresh, or give another path"
        )

    def _read(self, path: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]] | None:
        try_destination(path, is_checkpoint=True)
        if not path.exists():
            return None
        try:
            kind, arrays, details = container.read(path)
        except ValueError:
            kind = None
        if kind != container.CHECKPOINT:
            raise ValueError(f"{path} is not a checkpoint, or is damaged. Give another path")
        is_whole = isinstance(details, dict) and isinstance(details.get("settings"), dict)
        if not (is_whole and details.keys() >= {"layout", "state", "data"}):
            raise self._refusal("is damaged")
        if details["layout"] != _LAYOUT:
            raise self._refusal("is from another release of warpfit")
        if "checksum" in details and details["checksum"] != _checksum(arrays, details):
            raise self._refusal("is damaged")
        self._require_same(details, self._settings.keys() - {"dtype"})
        return arrays, details

    def _require_same(self, details: dict[str, Any], names: Collection[str]) -> None:
        for name, value in self._settings.items():
            # A setting that an earlier release did not have is None by default.
            if name in names and (saved := details["settings"].get(name, "None")) != value:
                raise self._refusal(f"has other settings: its {name} is {saved}, not {value}")

    def adopt(self, placement: Placement, requested_dtype: Any) -> Placement:
        """A fit that began in float32 by default goes on in it."""
        if self._content is not None:
            if requested_dtype is None and self._content[1]["settings"].get("dtype") == "float32":
                placement, self._settings["dtype"] = (
                    placement._replace(dtype=torch.float32),
                    "float32",
                )
            self._require_same(self._content[1], ["dtype"])
        return placement

    @contextmanager
    def resuming(self) -> Iterator[None]:
        """Around the fit. Without a checksum, damage shows only once the solver uses the state."""
        try:
            yield
        except (LookupError, TypeError, AttributeError, RuntimeError) as error:
            if not self._is_unproven or isinstance(error, torch.OutOfMemoryError):
                raise
            raise self._refusal(f"is damaged ({error!r})") from error

    def resumed(self, operand: MttkrpOperand) -> dict[str, Any]:
        """The state that was saved, if any, with its tensors on the operand's device."""
        if self._path is None:
            return {}
        self._data, content, self._content = _fingerprint(operand), self._content, None
        if content is None:
            return {}
        arrays, details = content
        self._is_unproven = "checksum" not in details
        if not _is_same_data(details["data"], self._data, operand):
            raise self._refusal("is of other data")
        return _assembled(details["state"], arrays, operand.device)

    def offer(self, state: Callable[[], Any], *, now: bool = False) -> None:
        """Save `state()` if it is time."""
        if self._path is None or not self._group.any(now or monotonic() >= self._due):
            return
        arrays: dict[str, np.ndarray] = {}
        before, details = monotonic(), {"state": _taken_apart(state(), arrays)}
        details |= {"layout": _LAYOUT, "settings": self._settings, "data": self._data}
        details["checksum"] = _checksum(arrays, details)
        with self._group.sharing_errors():
            if not self._group.rank:
                container.write(self._path, container.CHECKPOINT, arrays, details)
        after = monotonic()
        wanted = min(_AT_RISK * (after - self._began), _LONGEST_WAIT)
        self._due = after + max(wanted, (after - before) / _MOST_COST)


NO_CHECKPOINT = Checkpoint(None, {}, ALONE)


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
    if (path := group.broadcast(path)) is None:
        return NO_CHECKPOINT
    settings["random_state"] = random_state  # of which only the first process's is used
    return Checkpoint(Path(path), {name: _described(v) for name, v in settings.items()}, group)
