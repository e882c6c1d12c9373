import math
from dataclasses import dataclass
from itertools import product

import torch

from warpfit.ops.layout import Layout, lines_of
from warpfit.ops.staging import LARGEST, MOST_BATCH_AXES, Staging, stage
from warpfit.ops.tiling import WARP, ceil_div
from warpfit.runtime.device import KERNEL_DTYPES, DeviceSpec

LEAST_CPU_BATCH = 4096
_BLOCK_BYTES = 20_000


@dataclass(frozen=True)
class Plan:
    spec: DeviceSpec
    swapped: bool  # whether the kernel forms cᵀ = bᵀ aᵀ
    batch: tuple[int, ...]
    tile: tuple[int, int]  # the entries of c that one thread sums
    group: int  # matrices a block
    threads: int
    operands: tuple[Staging, Staging, Staging]
    reads: tuple[int, int, int]  # elements of each in one access to shared memory


def _sizes(a: Layout, b: Layout) -> tuple[int, int, int]:
    return a.shape[-2], b.shape[-1], a.shape[-1]


def _vendor_is_faster(
    a: Layout, b: Layout, c: Layout, dtype: torch.dtype, spec: DeviceSpec
) -> bool:
    """cuBLAS has the float64 tensor cores of data-centre GPUs, if it needs no copy."""
    plain = len(c.shape) == 3 and all(lines_of(x).step == 1 for x in (a, b, c))
    wide = (
        dtype in (torch.float64, torch.complex128) and spec.tensor_cores and spec.slowdown(8) == 1
    )
    return plain and wide and math.prod(_sizes(a, b)) >= 28**3


def suits_kernel(a: Layout, b: Layout, c: Layout, dtype: torch.dtype, spec: DeviceSpec) -> bool:
    return (
        max(_sizes(a, b)) <= LARGEST
        and len(c.shape) - 2 <= MOST_BATCH_AXES
        and not _vendor_is_faster(a, b, c, dtype, spec)
    )


def suits_loop(a: Layout, b: Layout, c: Layout, dtype: torch.dtype) -> bool:
    """Whether a compiled loop beats PyTorch on a CPU by enough to be worth compiling."""
    # Strides within a matrix are compiled in, so they must not grow with the batch.
    compact = max(stride for x in (a, b, c) for stride in x.strides[-2:]) <= 2 * LARGEST
    small = max(_sizes(a, b)) <= LARGEST
    return (
        small
        and compact
        and len(c.shape) == 3
        and c.shape[0] >= LEAST_CPU_BATCH
        and dtype in KERNEL_DTYPES
    )


def _tile(a: Layout, b: Layout, dtype: torch.dtype) -> tuple[int, int]:
    """The tile with the fewest instructions, of those that leave enough threads to hide latency."""
    (m, n, k), itemsize = _sizes(a, b), dtype.itemsize
    widest = min(16 // itemsize, 4)
    matrix_bytes = max(m * k, k * n, m * n) * itemsize
    most = min(
        (72 if matrix_bytes <= 1024 else 144 if matrix_bytes <= 9216 else 288) // itemsize, 32
    )

    def reads(x: Layout, tile: int) -> float:
        lines = lines_of(x)
        return tile / math.gcd(widest, lines.length, lines.length if lines.are_rows else tile)

    def instructions(tile: tuple[int, int]) -> float:
        products = math.prod(tile) * (4 if dtype.is_complex else 1)
        loads = reads(a, tile[0]) + reads(b.transposed, tile[1]) + sum(tile) * itemsize / 4
        team = ceil_div(m, tile[0]) * ceil_div(n, tile[1])
        # A warp that straddles matrices unevenly meets more bank conflicts.
        return team * (products + 2 * loads) * (1.1 if team % WARP and WARP % team else 1)

    tiles = product(range(1, min(m, 8) + 1), range(1, min(n, 8) + 1))
    return min(((i, j) for i, j in tiles if i * j <= most), key=instructions)


def _stage(
    x: Layout, tile: int, is_output: bool, itemsize: int, alignment: int
) -> tuple[Staging, int]:
    """And its read. `x` is (batch…, outer, depth), and a thread takes `tile` of the outer axis."""
    lines, widest = lines_of(x, rows=is_output or None), 16 // itemsize
    count, length, along_depth = lines.number, lines.length, lines.are_rows and not is_output

    # Lines that threads read side by side, and matrices, are spread over the banks by 16 bytes
    # of padding. Short ones are not: copies into them lose more than the conflicts cost.
    conflicts = along_depth and count > 1 and length * itemsize % 64 == 0
    pitch = length + widest * (conflicts and length * itemsize >= 128)
    spacing = count * pitch + widest * (count * pitch * itemsize % 128 == 0)
    is_shared = not (is_output or any(x.strides[:-2]))
    read = math.gcd(min(widest, 4), length, length if along_depth else tile)
    return stage(x, lines, pitch, 0 if is_shared else spacing, alignment // itemsize), read


def plan(
    a: Layout, b: Layout, c: Layout, dtype: torch.dtype, address_bits: int, spec: DeviceSpec
) -> Plan:
    """`address_bits` are the low bits that are set in any operand's address."""
    swapped = not lines_of(c).are_rows
    if swapped:
        a, b, c = b.transposed, a.transposed, c.transposed
    m, n, _ = _sizes(a, b)
    itemsize, alignment = dtype.itemsize, math.gcd(address_bits, 16)
    tile, warp = _tile(a, b, dtype), spec.warp
    left, a_read = _stage(a, tile[0], False, itemsize, alignment)
    right, b_read = _stage(b.transposed, tile[1], False, itemsize, alignment)
    out, c_read = _stage(c, 1 if right.by_rows else b_read, True, itemsize, alignment)
    operands = (left, right, out)

    # A block's share of a packed batch must start on a whole copy.
    unit = max(s.copy // math.gcd(s.copy, s.lines * s.length) for s in operands)
    team = ceil_div(m, tile[0]) * ceil_div(n, tile[1])
    triple = itemsize * sum(s.spacing for s in operands)
    most = max(_BLOCK_BYTES // triple, min(ceil_div(2 * warp, team), 2 * _BLOCK_BYTES // triple))
    most = min(most, 512) if len(c.shape) > 3 else most  # each then needs its address kept
    groups = range(unit * max(round(most / unit), 1), most // 2, -unit) or [unit]
    group = max(groups, key=lambda g: round(g * team / (warp * ceil_div(g * team, warp)), 1))
    warps = ceil_div(group * team, warp)
    threads = warp * ceil_div(warps, ceil_div(warps, 8))  # equal rounds of at most 8 warps
    return Plan(
        spec, swapped, c.shape[:-2], tile, group, threads, operands, (a_read, b_read, c_read)
    )
