from dataclasses import dataclass

import torch

from warpfit.ops.tiling import ceil_div, smallest_tile, steps_per_split, vector_width
from warpfit.runtime.device import DeviceSpec
from warpfit.runtime.precision import Precision, dot_precision


@dataclass(frozen=True)
class Plan:
    arithmetic: str  # an `input_precision` of Triton's dot
    rows: int
    columns: int
    depth: int  # a tile's extent over (before, after)
    vector: int
    steps: int  # tiles of depth that one program sums
    warps: int
    stages: int = 3


def plan(
    shape: tuple[int, ...], columns: int, dtype: torch.dtype, precision: Precision, spec: DeviceSpec
) -> Plan:
    before, rows, after = shape
    if max(rows, columns) <= 32:  # a short mode: one warp holds the whole result
        tile_rows = tile_columns = smallest_tile(max(rows, columns), (16, 32))
        warps = 1
    else:
        roomy = spec.capability == 90 and dtype == torch.float32  # elsewhere 128 rows spill
        tile_rows = 128 if roomy and rows > 64 and after > 1 else 64
        tile_columns, warps = smallest_tile(columns, (32, 64)), 4
    tile_depth = 128 // dtype.itemsize
    programs = ceil_div(rows, tile_rows) * ceil_div(columns, tile_columns)
    return Plan(
        arithmetic=dot_precision(precision, dtype),
        rows=tile_rows,
        columns=tile_columns,
        depth=tile_depth,
        vector=vector_width(rows if after == 1 else after, dtype.itemsize),
        steps=steps_per_split(
            ceil_div(before * after, tile_depth), programs, spec, resident=32 if warps == 1 else 4
        ),
        warps=warps,
    )
