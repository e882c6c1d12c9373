from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from triton.language import constexpr

from warpfit.ops.distances import config, kernels, search
from warpfit.ops.distances.points import NOISE, SQUARED, Function, Points
from warpfit.ops.distances.tiles import Formula, Method, Operand
from warpfit.ops.tiling import ceil_div, smallest_tile, vector_width
from warpfit.runtime.device import DeviceSpec
from warpfit.runtime.precision import Precision

_SPLIT_CELLS = 2048
_BLOCKS_EACH = 16
_FAR = 1e38


def prepare(values: Tensor, precision: Precision) -> Points:
    count, width = values.shape
    depth, step = 8 * ceil_div(width, 8), smallest_tile(width, (16, 64, 256))
    high = values.new_empty(count, depth, dtype=torch.float16)
    low = high.new_empty(count, depth) if values.itemsize == 4 and precision != "fast" else None
    norms, units = values.new_empty(count), values.new_empty(count, dtype=torch.float32)
    kernels.split[(ceil_div(count * step, _SPLIT_CELLS),)](
        *(values, norms, high, low, units, count, width, depth),
        VECTOR=16 // values.itemsize,
        ROWS=_SPLIT_CELLS // step,
        DEPTH=step,
    )
    return Points(values, norms, precision, high, low, units)


def _operand(x: Points, rough: bool = False) -> Operand:
    """If `rough`, the high parts alone."""
    if rough or x.norms.itemsize == 4:
        return Operand(x.high, None if rough else x.low, x.norms, x.units)
    return Operand(x.values, None, x.norms, None)


def _function(function: Function, x: Points) -> Formula:
    noise = NOISE * torch.finfo(x.norms.dtype).eps
    return Formula(constexpr(function.kind), constexpr(noise), function.gamma, function.constants)


def _method(x: Operand, step: int, careful: bool) -> Method:
    parts = (x.units is not None) + (x.low is not None)
    return Method(*map(constexpr, (parts, parts == 2 and careful, step, x.cells.shape[1] <= step)))


def _settings(
    job: config.Job, x: Points, rows: int, columns: int, spec: DeviceSpec
) -> dict[str, Any]:
    operand = _operand(x, job == "screen")
    depth = operand.cells.shape[1]
    plan = config.plan(job, rows, columns, depth, max(operand.cells.itemsize, 4), spec)
    return {
        "rows": rows,
        "columns": columns,
        "depth": depth,
        "how": _method(operand, plan.depth, x.precision == "highest"),
        "ROWS": plan.rows,
        "COLUMNS": plan.columns,
        "num_warps": plan.warps,
        "num_stages": plan.stages,
    }


def _is_rough(x: Points) -> bool:
    return x.norms.itemsize == 4 and x.low is None


def _in_whole_tiles(y: Points, tile: int) -> tuple[Operand, Tensor]:
    """The high parts with far rows after them, so that no load needs a mask; and their lengths."""
    high, _, norms, units = _operand(y, rough=True)
    parts = high, None, norms.float(), units
    if spare := -len(y) % tile:
        parts = (
            pad(high, (0, 0, 0, spare)),
            None,
            pad(parts[2], (0, spare), value=_FAR),
            pad(units, (0, spare)),
        )
    return Operand(*parts), parts[2].sqrt()


def nearest(x: Points, y: Points, excluded: Tensor | None, spec: DeviceSpec) -> Tensor:
    labels, doubtful, count = x.norms.new_empty(len(x), dtype=torch.int32), None, None
    worthwhile = config.screens(len(x), len(y), x.values.shape[1], x.norms.itemsize)
    if worthwhile and excluded is None and not _is_rough(x):
        doubtful = labels.new_empty(len(x), dtype=torch.int64)
        count, settings = doubtful.new_zeros(1), _settings("screen", x, len(x), len(y), spec)
        search.screen[(ceil_div(len(x), settings["ROWS"]),)](
            _operand(x, rough=True),
            *_in_whole_tiles(y, settings["COLUMNS"]),
            labels,
            doubtful,
            count,
            **settings,
        )
    settings = _settings("nearest", x, len(x), len(y), spec)
    tiles = ceil_div(len(x), settings["ROWS"])
    # The host does not know how many are doubtful, and most blocks would find nothing to do.
    blocks = tiles if count is None else min(tiles, _BLOCKS_EACH * spec.multiprocessors)
    search.nearest[(blocks,)](
        _operand(x), _operand(y), excluded, doubtful, count, labels, **settings
    )
    return labels


def closer(x: Points, rows: Tensor, closest: Tensor, spec: DeviceSpec) -> Tensor:
    out, rough = closest.new_empty(len(rows), len(x)), _operand(x, rough=True)
    settings, depth = _settings("pairwise", x, len(rows), len(x), spec), rough.cells.shape[1]
    settings |= config.CLOSER
    search.closer[ceil_div(len(x), settings["COLUMNS"]), ceil_div(len(rows), settings["ROWS"])](
        *(_operand(x), rough, _function(SQUARED, x), rows, closest, out),
        rough_depth=depth,
        roughly=_method(rough, smallest_tile(depth, config.CLOSER_STEPS), careful=False),
        **settings,
    )
    return out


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
