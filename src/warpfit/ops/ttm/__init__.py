"""Tensor times matrix: the one op that reads the whole tensor in a sweep."""

import torch
from torch import Tensor

from warpfit.ops.dispatch import spec_for
from warpfit.ops.observed import Observed
from warpfit.ops.tiling import add_splits, alignment, ceil_div
from warpfit.ops.ttm import config, reference
from warpfit.runtime.device import DeviceSpec
from warpfit.runtime.precision import Precision


def spec_of_ttm(x: Tensor) -> DeviceSpec | None:
    return spec_for("ttm_float32" if x.itemsize == 4 else "ttm_float64", x)


def ttm(
    x: Tensor,
    matrix: Tensor,
    precision: Precision,
    *,
    columns_first: bool = False,
    peak: float | None = None,
    observed: Observed | None = None,
) -> Tensor:
    """Contract a contiguous `x (before, depth, after)` with `matrix (columns, depth)`.

    The result is `(before, columns, after)`, or `(columns, before, after)` with `columns_first`.
    Passing `peak` promises |x| ≤ peak and |matrix| ≤ 1, which halves the tensor cores' work.
    With `observed`, x is read as that says.
    """
    spec = spec_of_ttm(x)
    if observed is not None and spec is None:
        return _in_slabs(x, matrix, precision, columns_first, observed)
    if spec is None or x.numel() == 0 or matrix.numel() == 0:
        return reference.ttm(x, matrix, columns_first)
    (before, _, after), columns = x.shape, len(matrix)
    layout = (1, columns, before * after) if columns_first else (before, columns, after)
    out = _launch(x, matrix, layout, precision, peak, observed, spec, around=False)
    return out.view(columns, before, after) if columns_first else out


def ttm_around(
    x: Tensor,
    matrix: Tensor,
    precision: Precision,
    *,
    peak: float | None = None,
    observed: Observed | None = None,
) -> Tensor:
    """Contract the outer axes of `x (before, rows, after)` with `matrix (columns, before × after)`.

    The result is `(columns, rows)`. The options are those of `ttm`.
    """
    if (spec := spec_of_ttm(x)) is None:
        return reference.ttm_around(x, matrix, observed)
    layout = (1, len(matrix), x.shape[1])
    return _launch(x, matrix, layout, precision, peak, observed, spec, around=True)[0]


def _launch(
    x: Tensor,
    matrix: Tensor,
    layout: tuple[int, int, int],
    precision: Precision,
    peak: float | None,
    observed: Observed | None,
    spec: DeviceSpec,
    *,
    around: bool,
) -> Tensor:
    columns, depth = matrix.shape

    def parts(plan: config.Tiles) -> Tensor:
        return x.new_empty(ceil_div(depth, plan.depth * plan.steps), *layout)

    if x.dtype == torch.float32:
        from warpfit.ops.ttm import float32

        mask = observed.mask if observed else None
        aligned = alignment(x) if mask is None else min(alignment(x), 4 * alignment(mask))
        plan = config.plan_float32(
            x.shape, columns, aligned, precision, bool(peak), spec, mask is not None, around
        )
        return float32.ttm(x, matrix, parts(plan), peak or 0, plan, observed)
    from warpfit.ops.ttm import float64

    wide_plan = config.plan_float64(x.shape, columns, spec, around)
    float64.ttm(x, matrix, splits := parts(wide_plan), wide_plan, observed)
    return add_splits(splits)


def _in_slabs(
    x: Tensor, matrix: Tensor, precision: Precision, columns_first: bool, observed: Observed
) -> Tensor:
    axis, sizes = int(not columns_first), x.shape[::2]
    out = x.new_empty(*sizes[:axis], len(matrix), *sizes[axis:])
    for before, after, cells in observed.slabs(x):
        out.movedim(axis, 0)[:, before, after] = ttm(cells, matrix, precision, columns_first=True)
    return out
