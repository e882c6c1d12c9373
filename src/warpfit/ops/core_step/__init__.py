"""A step of a non-negative Tucker core, by accelerated projected gradient."""

from torch import Tensor

from warpfit.ops.core_step import config, reference
from warpfit.ops.dispatch import spec_on
from warpfit.ops.multilinear import Matrices


def core_step(core: Tensor, gradient: Tensor, normals: Matrices) -> Tensor:
    """A step d ≥ −core that raises 2 gradient·d − d·(d times `normals`). All is float64.

    The normal matrices have no negative entry.
    """
    spec = spec_on("core_step", core.device)
    if spec is None or not config.suits_one_block(core.shape):
        return reference.core_step(core, gradient, normals)
    from warpfit.ops.core_step import gpu

    return gpu.core_step(core, gradient, normals, spec)
