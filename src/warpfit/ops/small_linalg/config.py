import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from warpfit.ops.layout import Layout, lines_of
from warpfit.ops.small_linalg.jobs import BY_ROTATIONS, Job
from warpfit.ops.staging import LARGEST, Staging, stage, staged_bytes
from warpfit.ops.tiling import ceil_div
from warpfit.runtime.device import DeviceSpec

MOST_COLUMNS = 64  # of b. Each launch factors a again, for as many as its registers hold.
# A lane's registers for the matrix: in a team; alone, where it does less work; and at most.
_TEAM_WORDS, _LONE_WORDS, _MOST_WORDS = 80, 135, 160
_LEAST_BYTES, _MOST_BYTES = 8_000, 40_000  # of a block: enough in flight, and room for others


@dataclass(frozen=True)
class Plan:
    spec: DeviceSpec
    batch: tuple[int, ...]
    team: int  # lanes for a matrix
    group: int  # matrices a block
    threads: int
    operands: tuple[Staging, ...]
    shared_memory: int


def is_small(job: Job, a: Layout, b: Layout | None, dtype: torch.dtype) -> bool:
    """Whether the kernels and the compiled loops take such matrices."""
    fits = max(a.shape[-2:]) <= LARGEST and (b is None or b.shape[-1] <= MOST_COLUMNS)
    return fits and not (dtype.is_complex and job in BY_ROTATIONS)


def columns_at_once(n: int, columns: int, dtype: torch.dtype) -> int:
    """Of b, shared evenly among as few launches as can be."""
    most = min(_MOST_WORDS * 4 // dtype.itemsize - n, LARGEST)
    return ceil_div(columns, ceil_div(columns, most))


def _stage(x: Layout, team: int, group: int, itemsize: int, address_bits: int) -> Staging:
    """Neighbouring lanes read neighbouring lines or matrices, so those are an odd number of
    16 bytes apart, which spreads them over the banks.
    """

    def padded(size: int) -> int:
        return size + 16 // itemsize * (size * itemsize % 32 == 0)

    lines = lines_of(x)
    pitch = padded(lines.length) if min(lines.number, team) > 1 else lines.length
    spacing = padded(lines.number * pitch) if any(x.strides[:-2]) else 0
    staging = stage(x, lines, pitch, spacing, math.gcd(address_bits, 16) // itemsize)
    # A block's share of a packed batch must start on a whole copy.
    return replace(staging, copy=math.gcd(staging.copy, group * lines.number * lines.length))


def _plan(
    staged: Sequence[Layout], team: int, rounds: int, itemsize: int, bits: int, spec: DeviceSpec
) -> Plan:
    """A team may take several matrices in `rounds`."""

    def of(group: int, warps: int) -> Plan:
        operands = tuple(_stage(x, team, group, itemsize, bits) for x in staged)
        size = staged_bytes(operands, group, itemsize)
        return Plan(spec, staged[0].shape[:-2], team, group, warps * spec.warp, operands, size)

    teams = spec.warp // team
    choices = [(warps * teams * rounds, warps) for warps in (128 // spec.warp, 2, 1)]
    choices += [(ceil_div(teams, 2), 1)]  # for wide warps, of which some lanes then idle
    plans = [of(*choice) for choice in choices]
    return next((plan for plan in plans if plan.shared_memory <= _MOST_BYTES), plans[-1])


def elimination_plan(
    staged: Sequence[Layout], columns: int, dtype: torch.dtype, address_bits: int, spec: DeviceSpec
) -> Plan:
    """`staged` are a, and b and x if the job has them. `columns` are those beside a's."""
    n, itemsize = staged[0].shape[-1], dtype.itemsize
    # A smaller team makes fewer shuffles, and repeats less of each pivot's arithmetic.
    row_words = (n + columns) * itemsize // 4
    fitting = (t for t in (2, 4, 8, 16) if t >= n or ceil_div(n, t) * row_words <= _TEAM_WORDS)
    team = 1 if n * row_words <= _LONE_WORDS else next(fitting, LARGEST)
    one_round = 128 // team * sum(math.prod(x.shape[-2:]) for x in staged) * itemsize
    rounds = min(ceil_div(_LEAST_BYTES, one_round), 8)
    return _plan(staged, team, rounds, itemsize, address_bits, spec)


def rotation_plan(
    staged: Sequence[Layout], dtype: torch.dtype, address_bits: int, spec: DeviceSpec
) -> Plan:
    """`staged` are a, which is not wide, and its vectors."""
    m, n = staged[0].shape[-2:]
    split = 1 if 2 * (m + n) * dtype.itemsize // 4 <= _MOST_WORDS else 2
    return _plan(staged, ceil_div(n, 2) * split, 1, dtype.itemsize, address_bits, spec)
