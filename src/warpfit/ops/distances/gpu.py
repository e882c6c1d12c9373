from typing import Any

import torch
from torch import Tensor
from triton.language import constexpr

from warpfit.ops.distances import config, kernels
from warpfit.ops.distances.points import NOISE, Function, Points
from warpfit.ops.tiling import ceil_div, smallest_tile, vector_width
from warpfit.runtime.device import DeviceSpec
from warpfit.runtime.precision import Precision

_SPLIT_CELLS = 2048


def prepare(values: Tensor, precision: Precision) -> Points:
    count, width = values.shape
    depth, parts, units = 8 * ceil_div(width, 8), None, None
    if values.dtype == torch.float32:
        parts = values.new_empty(count, 1 if precision == "fast" else 2, depth, dtype=torch.float16)
        units = values.new_empty(count)
    norms, step = values.new_empty(count), smallest_tile(width, (16, 64, 256))
    kernels.split[(ceil_div(count * step, _SPLIT_CELLS),)](
        *(values, norms, parts, units, count, width, depth),
        PARTS=0 if parts is None else parts.shape[1],
        ROWS=_SPLIT_CELLS // step,
        DEPTH=step,
    )
    return Points(values, norms, precision, parts, units)


def _operand(points: Points) -> kernels.Operand:
    cells = points.values if points.parts is None else points.parts
    return kernels.Operand(cells, points.norms, points.units)


def _function(function: Function, x: Points) -> kernels.Formula:
    noise = NOISE * torch.finfo(x.norms.dtype).eps
    return kernels.Formula(
        constexpr(function.kind), constexpr(noise), function.gamma, function.constants
    )


def _settings(
    job: config.Job, x: Points, rows: int, columns: int, spec: DeviceSpec
) -> dict[str, Any]:
    depth = _operand(x).cells.shape[-1]
    plan = config.plan(job, rows, columns, depth, x.norms.itemsize, spec)
    parts = 0 if x.parts is None else x.parts.shape[1]
    how = (parts, parts > 0 and x.precision == "highest", plan.depth, depth <= plan.depth)
    return {
        "rows": rows,
        "columns": columns,
        "depth": depth,
        "how": kernels.Method(*map(constexpr, how)),
        "ROWS": plan.rows,
        "COLUMNS": plan.columns,
        "num_warps": plan.warps,
        "num_stages": plan.stages,
    }


def nearest(x: Points, y: Points, excluded: Tensor | None, spec: DeviceSpec) -> Tensor:
    labels = x.norms.new_empty(len(x), dtype=torch.int32)
    settings = _settings("nearest", x, len(x), len(y), spec)
    kernels.nearest[(ceil_div(len(x), settings["ROWS"]),)](
        _operand(x), _operand(y), excluded, labels, **settings
    )
    return labels


def pairwise(
    x: Points,
    y: Points,
    function: Function,
    choices: tuple[Tensor | None, ...],
    out: Tensor,
    spec: DeviceSpec,
) -> None:
    rows, columns = len(x) if choices[0] is None else choices[0].shape[-1], out.shape[-1]
    settings = _settings("pairwise", x, rows, columns, spec)
    tiles = ceil_div(rows, settings["ROWS"]) * ceil_div(columns, settings["COLUMNS"])
    kernels.pairwise[tiles, len(out) if out.ndim == 3 else 1](
        *(_operand(x), _operand(y), _function(function, x), choices, out),
        VECTOR=vector_width(columns, out.itemsize),
        **settings,
    )


def combine(x: Points, y: Points, function: Function, weights: Tensor, spec: DeviceSpec) -> Tensor:
    outputs = weights.shape[1]
    out, width = weights.new_empty(len(x), outputs), smallest_tile(outputs, (16, 32))
    settings = _settings("combine", x, len(x), len(y), spec)
    kernels.combine[ceil_div(len(x), settings["ROWS"]), ceil_div(outputs, width)](
        *(_operand(x), _operand(y), _function(function, x), weights, out),
        outputs=outputs,
        OUTPUTS=width,
        **settings,
    )
    return out
