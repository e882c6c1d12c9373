"""Walk an array in pieces of bounded size."""

import math
from collections.abc import Iterator, Sequence
from itertools import product


def slabs(shape: Sequence[int], limit: int) -> Iterator[tuple[slice, ...]]:
    """Indices of pieces of at most `limit` elements, each contiguous in a C-ordered array."""
    cut = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= limit)
    step = limit // max(math.prod(shape[cut + 1 :]), 1)
    whole = (slice(None),) * (len(shape) - cut - 1)
    for *outer, start in product(*map(range, shape[:cut]), range(0, shape[cut], step)):
        yield (*(slice(i, i + 1) for i in outer), slice(start, start + step), *whole)
