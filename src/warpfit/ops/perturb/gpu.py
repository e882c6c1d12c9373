from typing import Any

from torch import Tensor

from warpfit.ops.dispatch import spec_for
from warpfit.ops.multilinear import mode_product
from warpfit.ops.perturb import config, kernels
from warpfit.ops.perturb.noise import Noise
from warpfit.ops.tiling import ceil_div, smallest_tile
from warpfit.runtime.device import DeviceSpec

_CELLS = 1024  # for one program


def _spec(x: Tensor) -> DeviceSpec:
    spec = spec_for("perturb", x)
    assert spec is not None
    return spec


def _head(noise: Noise) -> tuple[Any, ...]:
    return noise.key, noise.sigma, noise.pairs.start, len(noise.pairs), noise.start


def _tiling(plan: config.Tiles) -> dict[str, Any]:
    tiles = {"ROWS": plan.rows, "COLUMNS": plan.columns, "DEPTH": plan.depth}
    return tiles | {"num_warps": plan.warps, "num_stages": plan.stages}


def spread(centre: Tensor, noise: Noise, activation: str) -> Tensor:
    pairs, cells = len(noise.pairs), len(centre)
    out = centre.new_empty(2, pairs, cells)
    kernels.spread[(pairs * ceil_div(cells, _CELLS),)](
        *(*_head(noise), centre, out, cells),
        ONE_SIGMA=noise.sigma.ndim == 0,
        ACTIVATION=activation,
        CELLS=_CELLS,
    )
    return out


def correlate(weights: Tensor, width: int, noise: Noise, squared: bool) -> Tensor:
    rows, cells = weights.shape[1], smallest_tile(width, (16, 32, 64, 128))
    out = weights.new_empty(rows, width)
    kernels.correlate[(rows * ceil_div(width, cells),)](
        *(*_head(noise), weights, out, rows, width),
        SQUARED=squared,
        PAIRS=_CELLS // cells,
        CELLS=cells,
    )
    return out


def through(
    centre: Tensor, noise: Noise, activation: str, weight: Tensor, bias: Tensor | None
) -> Tensor:
    pairs, (outputs, inputs) = len(noise.pairs), weight.shape
    rows, plan = len(centre) // inputs, config.plan_through(outputs, centre.itemsize, _spec(centre))
    out = centre.new_empty(2, pairs, rows * outputs)
    kernels.through[(ceil_div(pairs * rows, plan.rows),)](
        *(*_head(noise), centre, weight, bias, out, rows),
        INPUTS=inputs,
        OUTPUTS=outputs,
        ACTIVATION=activation,
        **_tiling(plan),
    )
    return out


def product(
    x: Tensor, matrix: Tensor, after: int, noise: Noise, bias: Tensor | None, activation: str
) -> Tensor:
    pairs, (outputs, inputs) = len(noise.pairs), matrix.shape
    rows = x.shape[-1] // inputs
    plan = config.plan_product(rows, outputs, inputs, x.itemsize, _spec(x))
    clean = mode_product(x.view(-1, inputs, after), matrix, 1) if x.ndim == 1 else None
    out = x.new_empty(2, pairs, rows * outputs)
    own = noise._replace(sigma=noise.sigma[noise.start :])
    kernels.product[(pairs * ceil_div(rows, plan.rows) * ceil_div(outputs, plan.columns),)](
        *(*_head(own), x, matrix, clean, bias, out, rows // after),
        INPUTS=inputs,
        OUTPUTS=outputs,
        AFTER=after,
        TRANSPOSED=not matrix.is_contiguous(),
        BIASES=0 if bias is None else bias.shape[-1],
        ACTIVATION=activation,
        **_tiling(plan),
    )
    return out
