"""A population of opposite pairs about a centre, whose noise is drawn where it is used.

Tensors are contiguous. A centre is `(cells,)`, and the members' values are `(2, pairs, cells)`.
"""

from types import ModuleType

from torch import Tensor

from warpfit.ops.dispatch import spec_for
from warpfit.ops.perturb import config, reference
from warpfit.ops.perturb.noise import Noise


def has_kernels(x: Tensor) -> bool:
    return spec_for("perturb", x) is not None


def _path(x: Tensor) -> ModuleType:
    if not has_kernels(x):
        return reference
    from warpfit.ops.perturb import gpu

    return gpu


def spread(centre: Tensor, noise: Noise, activation: str = "identity") -> Tensor:
    """`activation(centre ± sigma * z)`."""
    return _path(centre).spread(centre, noise, activation)


def correlate(weights: Tensor, width: int, noise: Noise, *, squared: bool = False) -> Tensor:
    """The sum over the pairs of `weights (pairs, rows)` times z `(rows, width)`, or z² - 1."""
    return _path(weights).correlate(weights, width, noise, squared)


def fuses(weight: Tensor) -> bool:
    """Whether `through` keeps the noisy inputs of this weight out of memory."""
    return len(weight) <= config.NARROW and has_kernels(weight)


def through(
    centre: Tensor, noise: Noise, activation: str, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """A linear layer on the rows of `spread`, for a scalar sigma and a weight that `fuses`."""
    return _path(centre).through(centre, noise, activation, weight, bias)


def product(
    x: Tensor, matrix: Tensor, after: int, noise: Noise, bias: Tensor | None, activation: str
) -> Tensor:
    """Each member's `matrix ± sigma * z` on the middle axis of its `(-1, depth, after)` cells.

    `x` is a centre if all members share it.
    `matrix` may be the transpose of a contiguous one, which its noise and sigma then follow.
    `bias`, which is `(2, pairs, units)`, repeats along the result.
    """
    return _path(x).product(x, matrix, after, noise, bias, activation)
