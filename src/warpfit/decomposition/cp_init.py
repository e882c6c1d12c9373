"""Check the `init` and `fixed_modes` of `cp`."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from warpfit.data import checks
from warpfit.data.arrays import as_array, to_tensor
from warpfit.solvers.als.start import Start


def check_init(init: Any, shape: tuple[int, ...], rank: int) -> Start | None:
    """The model that the user gave, or None for the name of a method."""
    choices = "init must be 'svd', 'random', a model, (weights, factors) or a list of factors"
    if isinstance(init, str):
        if init not in ("svd", "random"):
            raise ValueError(f"{choices}, not {init!r}")
        return None
    if not isinstance(init, Iterable):
        raise TypeError(f"{choices}, not {type(init).__name__}")
    weights, factors = None, list(init)
    if len(factors) == 2 and (factors[0] is None or as_array(factors[0], "init").ndim == 1):
        weights, factors = factors
    if len(factors) != len(shape):
        raise ValueError(f"init has {len(factors)} factors, but x has {len(shape)} modes")

    def checked(part: Any, name: str, wanted: tuple[int, ...]) -> Tensor:
        array = as_array(part, name)
        checks.refuse_complex(array, name)
        if array.shape != wanted:
            raise ValueError(
                f"{name} must have shape {wanted} to match x and rank, not {tuple(array.shape)}"
            )
        tensor = to_tensor(array, torch.float64, torch.device("cpu")).detach()
        if not tensor.isfinite().all():
            raise ValueError(f"{name} must be finite, but has NaN or infinity")
        return tensor

    return Start(
        checked([1] * rank if weights is None else weights, "init's weights", (rank,)),
        [checked(factors[m], f"init's factor {m}", (size, rank)).T for m, size in enumerate(shape)],
    )


def update_order(shape: tuple[int, ...], fixed_modes: Any, given: Start | None) -> list[int]:
    """The modes that a sweep updates, in order."""
    order = len(shape)
    if not isinstance(fixed_modes, Iterable):
        raise TypeError(f"fixed_modes must be a list of modes, such as [0], not {fixed_modes!r}")
    fixed = {checks.mode_index(mode, order, "each of fixed_modes") for mode in fixed_modes}
    if given is None:
        if fixed:
            raise ValueError("fixed_modes needs the factors to keep: pass a model as init")
        # The shortest mode has the fewest singular vectors to offer, so it is solved first.
        first = shape.index(min(shape))
        return [(first + step) % order for step in range(order)]
    if len(fixed) == order:
        raise ValueError("fixed_modes has every mode, which leaves nothing to fit")
    for mode in fixed:
        if not given.factors[mode].any(1).all():
            raise ValueError(f"init's factor {mode} is fixed, so it must have no all-zero column")
    return [mode for mode in range(order) if mode not in fixed]
