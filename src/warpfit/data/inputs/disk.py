"""Arrays that stay on the disk until a part of them is read."""

import math
import mmap
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from warpfit.data.inputs.arrays import Array
from warpfit.data.inputs.wrappers import is_instance
from warpfit.ops.tiling import ceil_div
from warpfit.runtime.warning import warn

_MOST_READS = 4  # of one chunk in a pass, without a warning


def unreadable(dataset: Any, error: Exception) -> ValueError:
    return ValueError(
        f"cannot read {dataset.file.filename}: it is damaged, or needs a filter that h5py lacks "
        f"({error})"
    )


@dataclass(frozen=True)
class DiskArray:
    """A view of an HDF5 data set. Slicing and transposing read nothing."""

    dataset: Any
    window: tuple[range, ...]  # along the data set's axes
    axes: tuple[int, ...]  # which of them each axis of the view is

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(self.window[axis]) for axis in self.axes)

    @property
    def ndim(self) -> int:
        return len(self.axes)

    @property
    def dtype(self) -> np.dtype:
        return self.dataset.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def strides(self) -> tuple[int, ...]:
        """Only their order has a meaning."""
        return tuple(self.ndim - axis for axis in self.axes)

    @property
    def chunks(self) -> tuple[int, ...]:
        """The shape of the blocks that can only be read whole."""
        return tuple((self.dataset.chunks or [1] * self.ndim)[axis] for axis in self.axes)

    def slices_to_read(self, axis: int, wanted: int, most: int) -> int:
        """At a time: whole chunks, or else as large a part of one as is allowed."""
        chunk = min(self.chunks[axis], self.shape[axis])
        if wanted >= chunk:
            return wanted - wanted % chunk
        reads = ceil_div(chunk, max(most, wanted))
        if reads > _MOST_READS:
            warn(
                f"each chunk of {self.dataset.name} is read {reads} times in a pass, which is "
                f"slow. Raise max_memory, or save it in chunks smaller than {self.dataset.chunks}"
            )
        return ceil_div(chunk, reads)

    def transpose(self, axes: list[int]) -> Self:
        return replace(self, axes=tuple(self.axes[axis] for axis in axes))

    @property
    def T(self) -> Self:
        return replace(self, axes=self.axes[::-1])

    def __getitem__(self, index: tuple[slice, ...]) -> Self:
        window = [*self.window]
        for axis, part in zip(self.axes, index, strict=False):
            window[axis] = window[axis][part]
        return replace(self, window=tuple(window))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        try:
            values = self.dataset[*(slice(part.start, part.stop) for part in self.window)]
        except OSError as error:
            raise unreadable(self.dataset, error) from None
        return np.asarray(values, dtype).transpose(self.axes)


Stored = Array | DiskArray


def in_memory(array: Stored) -> Array:
    return np.asarray(array) if isinstance(array, DiskArray) else array


def left_on_disk(x: Any) -> Any:
    """A numeric HDF5 data set as a `DiskArray`, or as a memory map. All else is left as it is."""
    if not is_instance(x, "h5py", "Dataset"):
        return x
    if not x:
        raise ValueError("the HDF5 data set's file is closed. Keep it open during the call")
    if x.dtype.kind not in "biufc" or not x.size or x.ndim < 2:
        return x
    # A map is read by all threads at once, and h5py by one. A file open for writing may lag.
    file, offset = x.file, x.id.get_offset()
    is_plain = x.id.get_storage_size() == x.nbytes and x.id.get_type() == _type_of(x.dtype)
    if offset is not None and is_plain and (file.mode, file.driver) == ("r", "sec2"):
        with open(file.id.get_vfd_handle(), "rb", closefd=False) as opened:
            return np.memmap(opened, x.dtype, "r", offset, x.shape)
    return DiskArray(x, tuple(map(range, x.shape)), tuple(range(x.ndim)))


def _type_of(dtype: np.dtype) -> Any:
    from h5py import h5t

    return h5t.py_create(dtype)


def is_on_disk(array: Any) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, (DiskArray, mmap.mmap))
