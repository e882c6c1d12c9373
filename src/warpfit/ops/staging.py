"""How a batch of small matrices lies in shared memory. `include/staging.cuh` makes the copies."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from warpfit.ops.layout import Layout, Lines
from warpfit.ops.tiling import ceil_div

LARGEST = 32
MOST_BATCH_AXES = 3
ELEMENTS = {
    torch.float32: "float",
    torch.float64: "double",
    torch.complex64: "Complex<float>",
    torch.complex128: "Complex<double>",
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
}


@dataclass(frozen=True)
class Staging:
    """One operand, as lines along its nearest elements."""

    lines: int
    length: int
    pitch: int  # from line to line
    spacing: int  # from matrix to matrix; 0 if one matrix serves the whole batch
    copy: int  # elements in one copy from or to global memory
    packed: bool  # whether the batch is one unbroken run in global memory
    by_rows: bool
    conjugated: bool
    strides: tuple[int, ...]  # in global memory: batch axes, line, element

    @property
    def template(self) -> str:
        sizes = (self.lines, self.length, self.pitch, self.spacing, self.copy)
        return ",".join(str(int(n)) for n in (*sizes, self.packed, self.by_rows, self.conjugated))


def stage(x: Layout, lines: Lines, pitch: int, spacing: int, aligned: int) -> Staging:
    """Its address is a multiple of `aligned` elements, and so is any padding."""
    count, length, line_stride, step, by_rows = lines
    batch, size = list(x.strides[:-2]), count * length
    whole = (line_stride, step) == (length, 1)
    packed = whole and batch == [size]
    runs = [] if packed else [size, *batch] if whole else [length, line_stride, *batch]
    copy = math.gcd(max(aligned, 1), *runs) if step == 1 else 1
    strides = (*batch, line_stride, step)
    return Staging(count, length, pitch, spacing, copy, packed, by_rows, x.conjugated, strides)


def staged_bytes(operands: Iterable[Staging], group: int, itemsize: int) -> int:
    sizes = (group * s.spacing or s.lines * s.pitch for s in operands)
    return sum(16 * ceil_div(size * itemsize, 16) for size in sizes)


def stride_arguments(batch: Sequence[int], operands: Iterable[Staging]) -> tuple[int, ...]:
    """A kernel's last arguments: those of `own_batch`, and each operand's `STRIDES`."""
    unused = MOST_BATCH_AXES - len(batch)
    strides = (n for s in operands for n in (0,) * unused + s.strides)
    return math.prod(batch), *(*(1,) * unused, *batch)[1:], *strides
