from dataclasses import dataclass
from functools import lru_cache

from warpfit.ops.tiling import ceil_div, smallest_tile, steps_per_split, vector_width
from warpfit.runtime.device import DeviceSpec
from warpfit.runtime.precision import Precision

# The format of a value's parts, and their number, where its range is unknown.
_ARITHMETIC = {"highest": ("tf32", 2), "high": ("bf16", 2), "fast": ("tf32", 1)}
_MOST_STEPS = 128


@dataclass(frozen=True)
class Tiles:
    rows: int  # a tile's extent over (before, after)
    columns: int
    depth: int
    vector: int
    steps: int  # tiles of depth that one block sums
    stages: int
    around: bool  # whether the outer axes are contracted, and not the middle one


@dataclass(frozen=True)
class Float64Plan(Tiles):
    warps: int


@dataclass(frozen=True)
class Float32Plan(Tiles):
    spec: DeviceSpec
    wgmma: bool
    format: str
    parts: int
    prefetch: int
    masked: bool

    @property
    def packed_bytes(self) -> int:
        return self.parts * self.columns * self.depth * (4 if self.format == "tf32" else 2)

    @property
    def shared_memory(self) -> int:
        return self.stages * ((4 + self.masked) * self.rows * self.depth + self.packed_bytes)


def _steps(
    shape: tuple[int, ...], columns: int, tile: tuple[int, int, int], spec: DeviceSpec, around: bool
) -> int:
    rows, depth = shape[0] * shape[2], shape[1]
    rows, depth = (depth, rows) if around else (rows, depth)
    blocks = ceil_div(rows, tile[0]) * ceil_div(columns, tile[1])
    steps, width = ceil_div(depth, tile[2]), spec.multiprocessors
    splits = ceil_div(steps, steps_per_split(steps, blocks, spec, 6 if blocks <= width // 2 else 4))
    if blocks <= width // 2:  # many short blocks even out a few that have fewer rows
        splits = max(splits, steps // _MOST_STEPS)
    if width < blocks * splits < 1.5 * width:  # the few with a second block would hold up the rest
        splits = max(width // blocks, 1)
    return ceil_div(steps, splits)


@lru_cache(maxsize=1024)
def plan_float64(
    shape: tuple[int, ...], columns: int, spec: DeviceSpec, around: bool = False
) -> Float64Plan:
    _, depth, after = shape
    slow = spec.slowdown(8) > 1  # with no tensor cores for float64, a thread needs more registers
    tile = (64, smallest_tile(columns, (16, 32, 64)), 16 if slow else 32)
    return Float64Plan(
        *tile,
        vector=vector_width(depth if after == 1 and not around else after, 8),
        steps=_steps(shape, columns, tile, spec, around),
        stages=3,
        around=around,
        warps=8 if slow else 4,
    )


@lru_cache(maxsize=1024)
def plan_float32(
    shape: tuple[int, ...],
    columns: int,
    alignment: int,
    precision: Precision,
    bounded: bool,
    spec: DeviceSpec,
    masked: bool = False,
    around: bool = False,
) -> Float32Plan:
    is_depth_last = around or shape[2] == 1
    run = shape[1] if shape[2] == 1 and not around else shape[2]  # of neighbouring cells
    part_format, parts = _ARITHMETIC[precision]
    if bounded:  # f16 is as precise as tf32 at twice the speed, but has little range
        part_format = "f16"
    wgmma = spec.capability == 90

    def within(widest: int) -> Float32Plan:
        tile = (128, 8 * ceil_div(columns, 8 * ceil_div(columns, widest)), 32)
        return Float32Plan(
            *tile,
            vector=min(vector_width(run, 4), alignment // 4),
            steps=_steps(shape, columns, tile, spec, around),
            stages=4 if wgmma and run < 64 and run % 4 else 3,  # such short runs arrive later
            around=around,
            spec=spec,
            wgmma=wgmma,
            format=part_format,
            parts=parts,
            # Where a tile's rows straddle cache lines, the next step needs the rest of them.
            prefetch=256 if is_depth_last and run % tile[2] else 128,
            masked=masked,
        )

    # The widest tile whose sums and operands fit a thread's registers, and a block's memory.
    plan = within(128 if wgmma and part_format != "tf32" else 64)
    return plan if plan.shared_memory <= spec.shared_memory else within(48)
