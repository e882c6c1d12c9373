"""A factor's multiplicative update under the Poisson loss, with momentum, for many models at once.

    plain = factor · numerator / denominator,    factor ← plain · (plain / previous) ^ momentum

`previous` is the last sweep's `plain`. Extrapolating the logarithm keeps loadings positive. One
that is nearly zero would take many sweeps to grow back, so where the ratio says that it should, it
is first raised to `lift` times the mean of its slice's loadings.
"""

from torch import Tensor

from warpfit.ops.count_step import reference
from warpfit.ops.dispatch import spec_for


def count_step(
    factor: Tensor, previous: Tensor, numerator: Tensor, denominator: Tensor, controls: Tensor
) -> None:
    """In place. All are contiguous `(models, rank, size)`, but the denominator's size may be 1.

    `controls (models, 2)` are the momentum and the lift.
    """
    if (spec := spec_for("count_step", factor)) is None:
        return reference.count_step(factor, previous, numerator, denominator, controls)
    from warpfit.ops.count_step import gpu

    return gpu.count_step(factor, previous, numerator, denominator, controls, spec)
