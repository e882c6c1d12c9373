"""Checks of arguments that the public functions share."""

import math
from collections.abc import Hashable, Iterable, Sequence
from itertools import islice
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch

from warpfit.data.inputs.arrays import Array, as_array, float_type

_MOST_STARTS = 1_000_000
_MOST_RANKS = 1000


def _whole(value: Any, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    return int(value)


def at_least(value: Any, name: str, least: int) -> int:
    if _whole(value, name) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return int(value)


def starts(value: Any, least: int = 1) -> int:
    if at_least(value, "n_init", least) > _MOST_STARTS:
        raise ValueError(f"n_init must be at most {_MOST_STARTS:,}, not {value:,}")
    return int(value)


def ranks(values: Any, name: str) -> list[int]:
    """Sorted, with no repeats."""
    if not isinstance(values, Iterable) or isinstance(values, str):
        raise TypeError(f"{name} must be a list or a range, such as range(1, 9), not {values!r}")
    found = {at_least(rank, f"each of {name}", 1) for rank in islice(values, _MOST_RANKS + 1)}
    if not 0 < len(found) <= _MOST_RANKS:
        raise ValueError(f"{name} must have from 1 to {_MOST_RANKS} ranks")
    return sorted(found)


def non_negative(value: Any, name: str) -> float:
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be finite and not negative, not {value}")
    return float(value)


def positive(value: Any, name: str) -> float:
    if non_negative(value, name) == 0:
        raise ValueError(f"{name} must be above 0")
    return float(value)


def below_one(value: Any, name: str) -> float:
    if non_negative(value, name) >= 1:
        raise ValueError(f"{name} must be from 0 to below 1, not {value}")
    return float(value)


def flag(value: Any, name: str) -> bool:
    return bool(one_of(value, name, [False, True]))


def one_of(value: Any, name: str, choices: Sequence[Any], otherwise: str = "") -> Any:
    """`otherwise` describes what else the caller has allowed."""
    if not (isinstance(value, Hashable) and value in choices):
        *others, last = [*map(repr, choices), *filter(None, [otherwise])]
        raise ValueError(f"{name} must be {', '.join(others)} or {last}, not {value!r}")
    return value


def mode_index(mode: Any, order: int, name: str = "mode") -> int:
    """`mode` counted from 0. Negative modes count from the end."""
    if not -order <= _whole(mode, name) < order:
        raise ValueError(f"{name} must be from 0 to {order - 1} for {order} modes, not {mode}")
    return int(mode) % order


def as_matrix(x: Any, name: str) -> Array:
    matrix = as_array(x, name)
    if matrix.ndim != 2:
        raise ValueError(f"{name} must be a matrix, but has shape {tuple(matrix.shape)}")
    return matrix


def as_tensor_of_order_2_or_more(x: Any, name: str = "x") -> Array:
    array = as_array(x, name)
    if array.ndim < 2:
        raise ValueError(f"{name} must have at least 2 modes, but has shape {tuple(array.shape)}")
    return array


def refuse_complex(array: Any, name: str) -> None:
    if (dtype := float_type(array)) is not None and dtype.is_complex:
        raise TypeError(f"{name} is complex, but must be real. Pass its real part or its modulus")


def solver_dtype(array: Any, dtype: Any) -> torch.dtype:
    """Resolve a solver's `dtype=`. None keeps float64 and makes all else float32."""
    if dtype is None:
        return torch.float64 if float_type(array) == torch.float64 else torch.float32
    return named_dtype(dtype, ("float32", "float64"))


def named_dtype(dtype: Any, names: Sequence[str]) -> torch.dtype:
    """The type that `dtype=` gives by name, or as NumPy's or PyTorch's."""
    for name in names:
        choice: torch.dtype = getattr(torch, name)
        if dtype is choice or np.dtype(name) == _numpy_dtype(dtype):
            return choice
    raise ValueError(f"dtype must be {', '.join(map(repr, names))} or None, not {dtype!r}")


def _numpy_dtype(dtype: Any) -> np.dtype:
    try:
        return np.dtype(dtype)
    except TypeError:
        return np.dtype(object)


def generator(random_state: Any) -> np.random.Generator:
    """Random numbers come from the host, so that every device gets the same ones."""
    if isinstance(random_state, np.random.RandomState):
        random_state = random_state.randint(2**31)
    if not (random_state is None or isinstance(random_state, np.random.Generator)):
        if not isinstance(random_state, Integral):
            kinds = "None, a whole number, or NumPy's Generator or RandomState"
            raise TypeError(f"random_state must be {kinds}, not {random_state!r}")
        at_least(random_state, "random_state", 0)
    return np.random.default_rng(random_state)
