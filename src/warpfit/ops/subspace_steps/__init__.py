"""Steps of subspace iteration towards the leading singular vectors of some fibres, in float64."""

from torch import Tensor

from warpfit.ops.dispatch import spec_on
from warpfit.ops.subspace_steps import reference
from warpfit.ops.subspace_steps.reference import Subspace
from warpfit.ops.tiling import MOST_THREADS

# One block does all for a problem this small, whose dozen launches would be the whole cost.
_MOST_SIZE, _MOST_FIBRES = 256, 1024


def subspace_steps(fibres: Tensor, basis: Tensor, steps: int, scale: float) -> Subspace:
    """From `fibres (..., size)` of any strides, and `basis (count, size)`.

    `scale` brings the fibres to a norm of about 1, so that their fourth powers stay in range.
    """
    (count, size), spec = basis.shape, spec_on("subspace_steps", basis.device)
    small = size <= _MOST_SIZE and fibres.numel() <= _MOST_FIBRES * size
    if spec is None or not small or count * spec.warp > MOST_THREADS:  # a warp for each row
        return reference.subspace_steps(fibres, basis, steps, scale)
    from warpfit.ops.subspace_steps import gpu

    return gpu.subspace_steps(fibres.contiguous(), basis.contiguous(), steps, scale, spec)
