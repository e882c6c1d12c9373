"""Check the `init` and `fixed_modes` of `cp`."""

from collections.abc import Collection
from typing import Any

from warpfit.data.inputs.arrays import as_array
from warpfit.data.inputs.checked import CheckedInput
from warpfit.decomposition.objective import Objective
from warpfit.decomposition.options import init_arrangement, init_array, init_factor, init_parts
from warpfit.solvers.als.start import Start

_LONG, _LONG_BESIDE = 4096, 16  # slices, and times those of the next longest mode


def check_init(init: Any, source: CheckedInput, rank: int, fixed: Collection[int]) -> Start | None:
    """The model that the user gave, or None for the name of a method."""
    if (factors := init_parts(init, "weights")) is None:
        return None
    weights, shape = None, source.shape
    if len(factors) == 2 and (factors[0] is None or as_array(factors[0], "init").ndim == 1):
        weights, factors = factors
    if len(factors) != len(shape):
        raise ValueError(f"init has {len(factors)} factors, but x has {len(shape)} modes")
    arrangement = init_arrangement(init, source, fixed)
    return Start(
        init_array([1] * rank if weights is None else weights, "init's weights", (rank,)),
        [
            init_factor(factors, arrangement, source, m, rank, is_fixed=m in fixed)
            for m in range(len(shape))
        ],
    )


def check_fixed(given: Start | None, fixed: Collection[int], objective: Objective) -> None:
    for mode in fixed if given else ():
        if mode in objective.constraints:
            raise ValueError(f"mode {mode} is in both fixed_modes and constraints. Choose one")
        if given and objective.poisson and (given.factors[mode] < 0).any():
            raise ValueError(
                f"init's factor {mode} is fixed, so loss='poisson' needs it non-negative"
            )


def update_order(shape: tuple[int, ...], fixed: Collection[int], given: Start | None) -> list[int]:
    """The modes that a sweep updates, in order."""
    order = len(shape)
    if given is None:
        if fixed:
            raise ValueError("fixed_modes needs the factors to keep: pass a model as init")
        # The shortest mode has the fewest singular vectors to offer, so it is solved first.
        first = shape.index(min(shape))
        return _long_mode_last([(first + step) % order for step in range(order)], shape)
    if len(fixed) == order:
        raise ValueError("fixed_modes has every mode, which leaves nothing to fit")
    for mode in fixed:
        if not given.factors[mode].any(1).all():
            raise ValueError(f"init's factor {mode} is fixed, so it must have no all-zero column")
    return _long_mode_last([mode for mode in range(order) if mode not in fixed], shape)


def _long_mode_last(modes: list[int], shape: tuple[int, ...]) -> list[int]:
    """One pass serves all the short modes, if their updates follow each other."""
    second, longest = sorted(shape)[-2:]
    is_long = longest >= max(_LONG, _LONG_BESIDE * second)
    return sorted(modes, key=lambda mode: is_long and mode != modes[0] and shape[mode] == longest)
