"""Bring a product's inputs to one type and one device."""

from collections.abc import Callable, Sequence
from functools import reduce
from numbers import Complex, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from warpfit.data.inputs.arrays import Array, as_array, float_type, home_of, like, shared, to_tensor
from warpfit.data.inputs.wrappers import is_instance
from warpfit.runtime.memory import working_on

PRODUCT_DTYPES = {
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
    torch.complex64,
    torch.complex128,
}


def common_dtype(arrays: Sequence[Array]) -> torch.dtype:
    """Integers and booleans count as float64."""
    dtypes = {float_type(array) or torch.float64 for array in arrays}
    if unknown := dtypes - PRODUCT_DTYPES:
        raise TypeError(f"products do not support {unknown.pop()}. Convert to a wider type")
    return reduce(torch.promote_types, dtypes)


def common_device(arrays: Sequence[Array]) -> torch.device:
    """Where the torch and CuPy inputs are. Other inputs follow them."""
    homes = {home for array in arrays if (home := home_of(array)) is not None}
    if len(homes) > 1:
        names = " and ".join(sorted(map(str, homes)))
        raise ValueError(f"the inputs are on different devices, {names}. Move them to one")
    return homes.pop() if homes else torch.device("cpu")


def scalar(value: Any, name: str, dtype: torch.dtype) -> complex:
    if type(value) is float or type(value) is int:
        return value
    if isinstance(value, Real):
        return float(value)
    if isinstance(value, Complex) and dtype.is_complex:
        return complex(value)
    kind = (
        "real number, since the arrays are real" if isinstance(value, Complex) else "plain number"
    )
    raise TypeError(f"{name} must be a {kind}, not {value!r}")


def call_on_tensors(
    product: Callable[..., Any], inputs: dict[str, Any], target: str, *, cast: bool = False
) -> Any:
    """Call `product(**inputs)` on tensors of one type and device, keeping strides where possible.

    `inputs[target]`, if given, is written in place and returned. It must have the result's type,
    or with `cast` it decides that type. Otherwise the result is the kind of the first input.
    """
    given = inputs.get(target)
    writable = isinstance(given, (np.ndarray, Tensor)) or is_instance(given, "cupy", "ndarray")
    if given is not None and not writable:
        raise TypeError(
            f"{target} must be a NumPy, torch or CuPy array, not {type(given).__name__}"
        )
    if isinstance(given, np.ndarray) and not given.flags.writeable:
        raise ValueError(f"{target} is read-only, but the result goes there")
    absent = [name for name in ("out", "bias") if inputs.get(name) is None]
    arrays = {name: as_array(x, name) for name, x in inputs.items() if name not in absent}
    dtype = common_dtype([array for name, array in arrays.items() if name != target])
    device = common_device(list(arrays.values()))
    if given is not None:
        own = float_type(arrays[target])
        if cast and own is not None and torch.can_cast(dtype, own):
            dtype = common_dtype([arrays[target]])
        if own != dtype:
            raise TypeError(f"{target} has type {given.dtype}, but the result has type {dtype}")

    with working_on(device):
        tensors = {name: strided(array, dtype, device) for name, array in arrays.items()}
        result = product(**tensors)
    if given is None:
        return like(result, next(iter(inputs.values())))
    # Usually the product has written to the target's own memory, and this copy is skipped.
    if not _is_view(result, given):
        given[...] = like(result, given)
    return given


def strided(array: Array, dtype: torch.dtype, device: torch.device) -> Tensor:
    """With its own strides, unless it must move."""
    view = shared(array)
    if isinstance(view, Tensor) and view.device == device:
        return view.to(dtype).resolve_neg()
    return to_tensor(view, dtype, device)


def _is_view(result: Tensor, given: Any) -> bool:
    if isinstance(given, Tensor):
        return result is given
    if isinstance(given, np.ndarray):
        return result.data_ptr() == given.ctypes.data
    return like(result, given).data.ptr == given.data.ptr  # CuPy's stream now waits for ours
