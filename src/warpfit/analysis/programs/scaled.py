"""The matrix that NMF is fitted to: the chosen genes' counts, each over its deviation."""

from collections.abc import Iterator
from tempfile import TemporaryFile
from typing import Any

import numpy as np
import scipy.sparse

from warpfit.analysis.programs.counts import Counts
from warpfit.analysis.programs.selection import Statistics
from warpfit.data.inputs.shards import Shard
from warpfit.runtime.group import Group


def _mapped(parts: Iterator[Any], columns: int, index: type, dtype: str) -> Any:
    """The rows of all parts, in temporary files."""
    lengths = [[0]]
    with TemporaryFile() as indices, TemporaryFile() as values:
        for part in parts:
            indices.write(part.indices.astype(index))
            values.write(part.data)
            lengths.append(np.diff(part.indptr))
        indices.flush()
        values.flush()
        pointers: np.ndarray = np.concatenate(lengths).cumsum().astype(index)
        arrays = np.memmap(values, dtype, "r"), np.memmap(indices, index, "r"), pointers
    return scipy.sparse.csr_array(arrays, (len(pointers) - 1, columns))


def scaled_matrix(
    counts: Counts, statistics: Statistics, places: np.ndarray, dtype: str, group: Group, room: int
) -> Any:
    """CSR of the cells that have counts, or this process's shard of it.

    It is mapped from the disk if it might take more than `room` bytes.
    """
    cells, std = np.flatnonzero(statistics.totals), statistics.count_std[places]
    is_own = np.zeros(len(counts.cells), bool)
    is_own[np.array_split(cells, group.size)[group.rank]] = True

    def scaled(rows: slice, block: Any) -> Any:
        part = block[is_own[rows]][:, places]
        part.data /= std[part.indices]
        return part.astype(dtype)

    most = min(counts.entries, int(is_own.sum()) * len(places))
    if 2 * most * (np.dtype(dtype).itemsize + 4) <= room:
        own = scipy.sparse.vstack([*counts.map(scaled)], "csr")
    else:
        own = _mapped(
            counts.map(scaled), len(places), np.int32 if most < 2**31 else np.int64, dtype
        )
    return own if group.size == 1 else Shard(own, 0, (len(cells), len(places)), group)
