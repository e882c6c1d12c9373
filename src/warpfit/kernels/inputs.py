"""The type and the device of a product, from those of its inputs."""

from collections.abc import Sequence
from functools import reduce

import torch

from warpfit.data.arrays import Array, float_type, home_of


def common_dtype(arrays: Sequence[Array]) -> torch.dtype:
    """Integers and booleans count as float64."""
    return reduce(torch.promote_types, [float_type(array) or torch.float64 for array in arrays])


def common_device(arrays: Sequence[Array]) -> torch.device:
    """Where the torch and CuPy inputs are. Other inputs follow them."""
    homes = {home for array in arrays if (home := home_of(array)) is not None}
    if len(homes) > 1:
        names = " and ".join(sorted(map(str, homes)))
        raise ValueError(f"the inputs are on different devices, {names}. Move them to one")
    return homes.pop() if homes else torch.device("cpu")
