"""Kohonen's rule for a self-organising map: one sample at a time."""

from torch import Tensor

from warpfit.ops.dispatch import runs_loops, spec_for
from warpfit.ops.online_map import reference


def online_map(units: Tensor, places: Tensor, x: Tensor, schedule: Tensor) -> None:
    """Each sample in turn pulls `units` by rate · exp(−sharpness · grid distance² to its best).

    `places` is `(units, 2)`, and `schedule` has a rate and a sharpness for each sample. All is
    contiguous and of one type.
    """
    if (spec := spec_for("online_map", x)) is not None:
        from warpfit.ops.online_map import gpu

        gpu.online_map(units, places, x, schedule, spec)
    elif runs_loops(x.device):
        from warpfit.ops.online_map import cpu

        cpu.online_map(*(part.numpy() for part in (units, places, x, schedule)))
    else:
        reference.online_map(units, places, x, schedule)
