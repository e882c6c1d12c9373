"""Where a tensor's elements are. Ops that take any strides plan from this, once for each layout."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    conjugated: bool = False

    @classmethod
    def of(cls, x: Tensor) -> "Layout":
        return cls(tuple(x.shape), x.stride(), x.is_conj())

    @property
    def transposed(self) -> "Layout":
        """With the last two axes swapped."""
        shape, strides = ((*axes[:-2], axes[-1], axes[-2]) for axes in (self.shape, self.strides))
        return Layout(shape, strides, self.conjugated)

    @property
    def span(self) -> int:
        """The elements from the first to the last."""
        steps = zip(self.shape, self.strides, strict=True)
        return 0 if 0 in self.shape else 1 + sum((size - 1) * stride for size, stride in steps)

    def view(self, start: Tensor) -> Tensor:
        """The tensor of this layout that begins where `start` does."""
        view = start.as_strided(self.shape, self.strides)
        return view if view.is_conj() == self.conjugated else view.conj()

    def buffer(self, start: Tensor) -> np.ndarray:
        """Its span on the host, for a compiled loop. A complex element is two real ones."""
        flat = (start.conj() if start.is_conj() else start).detach().as_strided((self.span,), (1,))
        return (torch.view_as_real(flat).flatten() if flat.is_complex() else flat).numpy()


def merge_batch_axes(matrices: Sequence[Layout]) -> list[Layout]:
    """The same matrices on as few batch axes as can be, at least one, broadcast to the last's."""
    batch = matrices[-1].shape[:-2]

    def stride(matrix: Layout, axis: int) -> int:
        axis -= len(batch) + 2  # broadcasting counts from the end
        broadcast = -axis > len(matrix.shape) or matrix.shape[axis] == 1
        return 0 if broadcast else matrix.strides[axis]

    axes = [(size, [stride(m, axis) for m in matrices]) for axis, size in enumerate(batch)]
    merged: list[tuple[int, list[int]]] = []
    for size, strides in sorted(axes, key=lambda axis: -axis[1][-1]):
        if merged and merged[-1][1] == [size * step for step in strides]:
            size *= merged.pop()[0]
        if size > 1:
            merged.append((size, strides))
    sizes, steps = zip(*merged or [(1, [0] * len(matrices))], strict=True)
    return [
        Layout((*sizes, *m.shape[-2:]), (*(s[i] for s in steps), *m.strides[-2:]), m.conjugated)
        for i, m in enumerate(matrices)
    ]


class Lines(NamedTuple):
    """A matrix as lines along its nearest elements."""

    number: int
    length: int
    stride: int  # from line to line
    step: int  # from element to element
    are_rows: bool

    def vector(self, itemsize: int, address_bits: int) -> int:
        """Elements in the widest aligned access, given the low bits of the addresses."""
        widest = max(math.gcd(address_bits, 16) // itemsize, 1)
        return math.gcd(widest, self.length, self.stride) if self.step == 1 else 1


def lines_of(matrix: Layout, *, rows: bool | None = None) -> Lines:
    """For the last two axes. `rows` overrules the choice. Unused strides are made contiguous."""
    (count, length), (stride, step) = matrix.shape[-2:], matrix.strides[-2:]
    if rows is None:
        rows = count == 1 or (length > 1 and step <= stride)
    if not rows:
        count, length, stride, step = length, count, step, stride
    step = 1 if length == 1 else step
    return Lines(count, length, length * step if count == 1 else stride, step, rows)


def contiguous(shape: tuple[int, ...]) -> Layout:
    return Layout(shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))
