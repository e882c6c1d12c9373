"""What the readers of binary files check before they trust them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import scipy
import torch

from warpfit.runtime.memory import format_bytes, room

_MOST_LISTED = 12


def require_memory(shape: Sequence[int], itemsize: int, remedy: str = "") -> None:
    size = math.prod(shape) * itemsize
    if (free := room(torch.device("cpu"), size)) < size:
        raise MemoryError(
            f"an array of shape {tuple(shape)} needs {format_bytes(size)}, but only "
            f"{format_bytes(free)} of memory is free{remedy}"
        )


def checked_sparse(matrix: Any) -> Any:
    if matrix.dtype.kind not in "biufc":
        raise ValueError("its values are not numbers")
    # SciPy would follow bad indices, and crash. Its own check skips a matrix with no entries.
    if hasattr(matrix, "indptr"):
        matrix.check_format(full_check=True)
        if (matrix.indptr[1:] < matrix.indptr[:-1]).any():
            raise ValueError("indptr must be a non-decreasing sequence")
    return getattr(scipy.sparse, f"{matrix.format}_array")(matrix)


def chosen_key(shapes: Mapping[str, Sequence[int]], key: str | None) -> str:
    """Of the numeric arrays in a file. Scalars and vectors need their key."""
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
