"""A matrix model's products and loss under a beta-divergence, with no whole copy of the model.

`x` is a contiguous matrix, and the contiguous `factors (models, rank, size)` follow its axes.
"""

from collections.abc import Sequence

from torch import Tensor

from warpfit.ops.beta_divergence import config, reference
from warpfit.ops.dispatch import spec_for
from warpfit.ops.divergence import Divergence
from warpfit.ops.observed import Observed
from warpfit.ops.tiling import alignment
from warpfit.runtime.precision import Precision


def _on_gpu(
    x: Tensor,
    factors: Sequence[Tensor],
    axis: int,
    outputs: int,
    loss: Divergence,
    observed: Observed | None,
    coarse: bool,
) -> tuple[Tensor, ...] | None:
    """None where the kernel does not apply."""
    spec = spec_for("beta_divergence", x)
    if spec is None or (observed is not None and observed.mask is not None):
        return None
    plan = config.plan(x.shape, axis, factors[0].shape[:2], outputs, x.itemsize, alignment(x), spec)
    if plan is None:
        return None
    from warpfit.ops.beta_divergence import gpu

    own, other = factors[axis], factors[1 - axis]
    return gpu.contract(x, own, other, loss, observed is not None, coarse, plan, spec)


def gradient_parts(
    x: Tensor,
    factors: Sequence[Tensor],
    axis: int,
    loss: Divergence,
    precision: Precision,
    observed: Observed | None = None,
) -> tuple[Tensor, Tensor]:
    """The numerator and denominator of the multiplicative update of the factor along `axis`.

    Each is `(parts, models, rank, size)`, and the update adds up the parts, which spares a launch.
    A denominator that is the same for all slices has one part, of size 1.
    """
    outputs = 1 if loss.beta == 1 and observed is None else 2
    sums = _on_gpu(x, factors, axis, outputs, loss, observed, precision == "fast")
    numerator, denominator = sums or reference.gradient_parts(x, factors, axis, loss, observed)
    return numerator, denominator


def divergence(
    x: Tensor, factors: Sequence[Tensor], loss: Divergence, observed: Observed | None = None
) -> Tensor:
    """Each model's, in float64."""
    totals = _on_gpu(x, factors, 0, 0, loss, observed, coarse=False)
    return totals[0] if totals else reference.divergence(x, factors, loss, observed)
