from typing import Any

import torch
from torch import Tensor
from triton.language import constexpr

from warpfit.ops.distances import config, kernels, screen, search
from warpfit.ops.distances.points import NOISE, SQUARED, Function, Points
from warpfit.ops.distances.tiles import Formula, Method, Operand
from warpfit.ops.tiling import ceil_div, smallest_tile, vector_width
from warpfit.runtime.device import DeviceSpec
from warpfit.runtime.precision import Precision

_SPLIT_CELLS = 2048
_BLOCKS_EACH = 16
_AUGMENTED_ROWS = 16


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


def _settings(
    job: config.Job, x: Points, rows: int, columns: int, spec: DeviceSpec
) -> dict[str, Any]:
    operand = _operand(x, job in ("screen", "candidates"))
    depth = operand.cells.shape[1]
    plan = config.plan(job, rows, columns, depth, max(operand.cells.itemsize, 4), spec)
    parts = (operand.units is not None) + (operand.low is not None)
    how = (parts, parts == 2 and x.precision == "highest", plan.depth, depth <= plan.depth)
    return {
        "rows": rows,
        "columns": columns,
        "depth": depth,
        "how": Method(*map(constexpr, how)),
        "ROWS": plan.rows,
        "COLUMNS": plan.columns,
        "num_warps": plan.warps,
        "num_stages": plan.stages,
    }


def _is_rough(x: Points) -> bool:
    return x.norms.itemsize == 4 and x.low is None


def _new_list(x: Points) -> tuple[Tensor, Tensor]:
    """For some of the samples, and their count."""
    return x.norms.new_empty(len(x), dtype=torch.int64), x.norms.new_zeros(1, dtype=torch.int64)


def _screen(x: Points, y: Points, labels: Tensor, spec: DeviceSpec) -> tuple[Tensor, Tensor]:
    settings = _settings("screen", x, len(x), len(y), spec)
    listed = _new_list(x)
    largest = y.norms.max()
    count = len(y) + -len(y) % settings["COLUMNS"]
    depth = settings["depth"]
    rough = _operand(y, True)
    cells, extra = (rough.cells.new_empty(count, size) for size in (depth, screen.EXTRA.value))
    screen.augment[(count // _AUGMENTED_ROWS,)](
        rough, largest, cells, extra, len(y), depth, ROWS=_AUGMENTED_ROWS, DEPTH=128
    )
    screen.nearest[(ceil_div(len(x), settings["ROWS"]),)](
        *(_operand(x, rough=True), Operand(cells, None, None, None), extra, largest),
        *(labels, *listed),
        **settings,
    )
    return listed


def nearest(x: Points, y: Points, excluded: Tensor | None, spec: DeviceSpec) -> Tensor:
    labels, listed = x.norms.new_empty(len(x), dtype=torch.int32), (None, None)
    worthwhile = config.screens(len(x), len(y), x.values.shape[1])
    if is_screened := worthwhile and excluded is None and not _is_rough(x):
        listed = _screen(x, y, labels, spec)  # type: ignore[assignment]
    settings = _settings("nearest", x, len(x), len(y), spec)
    blocks = ceil_div(len(x), settings["ROWS"])
    if is_screened:  # the host does not know how many are left, and most blocks would find none
        blocks = min(blocks, _BLOCKS_EACH * spec.multiprocessors)
    search.nearest[(blocks,)](_operand(x), _operand(y), excluded, *listed, labels, **settings)
    return labels


def closer(x: Points, rows: Tensor, closest: Tensor, spec: DeviceSpec) -> Tensor:
    listed, settings = _new_list(x), _settings("candidates", x, len(x), len(rows), spec)
    out = closest.new_empty(len(rows), len(x))
    screen.closer[(ceil_div(len(x), settings["ROWS"]),)](
        _operand(x, rough=True), rows, closest, out, *listed, **settings
    )
    settings = _settings("pairwise", x, len(rows), len(x), spec)
    blocks = min(ceil_div(len(x), settings["COLUMNS"]), _BLOCKS_EACH * spec.multiprocessors)
    search.closer[blocks, ceil_div(len(rows), settings["ROWS"])](
        _operand(x), _function(SQUARED, x), rows, *listed, out, **settings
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
