"""Checks of a file's contents that the readers share."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import scipy

from warpfit.runtime.host import format_bytes, free_memory

_MOST_LISTED = 12


def require_memory(shape: Sequence[int], itemsize: int, remedy: str = "") -> None:
    size = math.prod(shape) * itemsize
    if (free := free_memory()) < size:
        subject = f"an array of shape {tuple(shape)}" if shape[1:] else "it"
        raise MemoryError(
            f"{subject} needs {format_bytes(size)}, but only {format_bytes(free)} of memory is "
            f"free{remedy}"
        )


def sparse_tensor(indices: np.ndarray, values: np.ndarray, shape: Any) -> Any:
    """An n-D COO array, from `indices (entries, order)` that count from 1."""
    if len(shape) < 2:
        raise ValueError("its tensor must have at least 2 modes")
    for column, size in zip(indices.T, shape, strict=True):
        if (wrong := ~((column >= 1) & (column < 2**53) & (column == column.round()))).any():
            raise ValueError(
                f"entry {wrong.argmax() + 1} has the index {column[wrong.argmax()]:g}, but indices "
                "are whole numbers that count from 1"
            )
        if (wrong := column > size).any():
            raise ValueError(f"entry {wrong.argmax() + 1} lies outside its sizes, {shape}")
    index = scipy.sparse.get_index_dtype(maxval=int(max(shape)))
    places = tuple((column - 1).astype(index) for column in indices.T)
    return scipy.sparse.coo_array((values, places), tuple(map(int, shape)))


def choose_key(shapes: Mapping[str, Sequence[int]], key: str | None) -> str:
    """The array to read: `key`, or else the only matrix or tensor among `shapes`."""
    if key is not None and key in shapes:
        return key
    tensors = [name for name, shape in shapes.items() if sum(n > 1 for n in shape) > 1]
    if key is None and len(tensors) == 1:
        return tensors[0]
    if not shapes:
        raise ValueError("it holds no array of numbers")
    offered = tensors or [*shapes]
    listed = ", ".join(f"{name} {tuple(shapes[name])}" for name in offered[:_MOST_LISTED])
    problem = "it holds several arrays" if tensors else "it holds no matrix or tensor by itself"
    problem = problem if key is None else f"it has no array of numbers {key!r}"
    more = " and more" * (len(offered) > _MOST_LISTED)
    raise ValueError(f"{problem}. Choose with --key or key=: {listed}{more}")
