"""Kohonen's rule for a self-organising map: one sample at a time."""

from torch import Tensor

from warpfit.ops.online_map import reference
from warpfit.runtime.device import spec_for


def online_map(units: Tensor, places: Tensor, x: Tensor, schedule: Tensor) -> None:
    """Each sample in turn pulls `units` by rate · exp(−sharpness · grid distance² to its best).

    `places` is `(units, 2)`, and `schedule` has a rate and a sharpness for each sample. All is
    contiguous and of one type.
    """
    if (spec := spec_for(x)) is not None:
        from warpfit.ops.online_map import gpu

        gpu.online_map(units, places, x, schedule, spec)
    elif x.is_cpu:
        from warpfit.ops.online_map import cpu

        cpu.online_map(*(part.numpy() for part in (units, places, x, schedule)))
    else:
        reference.online_map(units, places, x, schedule)
