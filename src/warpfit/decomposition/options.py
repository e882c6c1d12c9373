"""The arguments that `cp` and `tucker` share."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from warpfit.data.inputs import checks
from warpfit.data.inputs.alignment import Arrangement, aligned_factor, arrangement_of
from warpfit.data.inputs.arrays import as_array, to_tensor
from warpfit.data.inputs.checked import CheckedInput
from warpfit.data.inputs.labels import mode_of, mode_set
from warpfit.data.inputs.wrappers import Names, is_instance, unwrapped
from warpfit.data.operands.make.standardisation import Standardisation
from warpfit.data.operands.protocols import Operand
from warpfit.runtime.warning import warn

_MOST_NAMED = 10


def nonnegative_modes(nonnegative: Any, names: Names) -> tuple[int, ...]:
    if isinstance(nonnegative, (bool, np.bool_)):
        return tuple(range(len(names) * bool(nonnegative)))
    return tuple(sorted(mode_set(nonnegative, names, "nonnegative")))


def standard_for(
    center: Any, scale: Any, names: Names, nonnegative: Sequence[int]
) -> Standardisation:
    def mode(given: Any, argument: str) -> int | None:
        if given is True:
            raise TypeError(
                f"{argument} must be a mode's number or name, such as the genes', not True"
            )
        return None if given is None or given is False else mode_of(given, names, argument)

    standard = Standardisation(mode(center, "center"), mode(scale, "scale"))
    if standard.center_mode is not None and len(nonnegative) == len(names):
        raise ValueError(
            "centred data has negative values, which a non-negative model cannot fit. Leave out "
            "center, or bound only some modes"
        )
    return standard


def init_parts(init: Any, scales: str) -> list[Any] | None:
    """What the user's model holds, or None for the name of a method."""
    choices = f"init must be 'svd', 'random', a model, ({scales}, factors) or a list of factors"
    if isinstance(init, str):
        if init not in ("svd", "random"):
            raise ValueError(f"{choices}, not {init!r}")
        return None
    if is_instance(init, "pyttb", "ktensor") or is_instance(init, "pyttb", "ttensor"):
        return [unwrapped(getattr(init, scales, None), "init"), [*init.factor_matrices]]
    if not isinstance(init, Iterable):
        raise TypeError(f"{choices}, not {type(init).__name__}")
    return list(init)


def init_arrangement(init: Any, source: CheckedInput, fixed: Collection[int] = ()) -> Arrangement:
    """Of a model's modes and labels. It may be of other samples, in a mode that is not fixed."""
    modes = range(len(source.shape))
    if len(getattr(init, "mode_names", ())) != len(modes):
        return Arrangement([*modes], [None] * len(modes))
    own, wanted = (init.mode_names, init.labels), (source.names, source.labels)
    return arrangement_of(own, wanted, "init", may_be_new={*modes} - {*fixed})


def init_factor(
    factors: Sequence[Any],
    arrangement: Arrangement,
    source: CheckedInput,
    mode: int,
    rank: int,
    *,
    is_fixed: bool = False,
) -> Tensor:
    """`(rank, size)`, in the order of the data."""
    own, order = arrangement.modes[mode], arrangement.orders[mode]
    name = f"init's factor {own}"
    factor = aligned_factor(factors[own], source.labels[mode], 0, name, may_be_new=not is_fixed)
    rows = init_array(factor, name, (source.shape[mode], rank))
    return (rows if order is None else rows[order]).T


def init_array(part: Any, name: str, wanted: tuple[int, ...]) -> Tensor:
    """In float64 on the host. Do not write to it."""
    array = as_array(part, name)
    checks.refuse_complex(array, name)
    if array.shape != wanted:
        raise ValueError(
            f"{name} must have shape {wanted} for this data and rank, not {tuple(array.shape)}"
        )
    tensor = to_tensor(array, torch.float64, torch.device("cpu")).detach()
    if not tensor.isfinite().all():
        raise ValueError(f"{name} must be finite, but has NaN or infinity")
    return tensor


def warn_of_unseen_slices(operand: Operand, source: CheckedInput, modes: Iterable[int]) -> None:
    if operand.missing is None:
        return
    for mode in modes:
        if unseen := (~operand.missing.seen[mode]).nonzero()[:, 0].tolist():
            shown, known = unseen[:_MOST_NAMED], source.labels[mode]
            names = ", ".join(map(str, shown if known is None else known[shown]))
            more = f" and {len(unseen) - len(shown):,} more" if len(unseen) > len(shown) else ""
            warn(
                f"along mode {mode}, {source.name} has no observed cell in slice {names}{more}. "
                "Such a slice gets zero loadings"
            )
