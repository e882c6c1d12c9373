"""Bring a product's inputs to one type and one device."""

from collections.abc import Callable, Sequence
from functools import reduce
from numbers import Complex, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from warpfit.data.arrays import (
    Array,
    as_array,
    float_type,
    home_of,
    is_instance,
    like,
    shared,
    to_tensor,
)
from warpfit.ops.layout import Layout
from warpfit.runtime.memory import working_on

# A dense tensor's layout, type and device; () for any other array, and None for None.
Description = tuple[Any, ...] | None

_TYPES = {
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
    torch.complex64,
    torch.complex128,
}
_OPTIONAL = ("out", "bias")


def common_dtype(arrays: Sequence[Array]) -> torch.dtype:
    """Integers and booleans count as float64."""
    dtypes = [float_type(array) or torch.float64 for array in arrays]
    if unknown := set(dtypes) - _TYPES:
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


def describe(x: Any) -> Description:
    """All that a product's plan depends on, as a key that is quick to make and to hash.

    Calls are judged and planned once for each set of descriptions, which keeps them quick.
    """
    if isinstance(x, Tensor) and x.layout is torch.strided and not x.is_neg():
        return x.shape, x.stride(), x.is_conj(), x.dtype, x.device
    return None if x is None else ()


def ready(
    required: Sequence[Description], optional: Sequence[Description] = ()
) -> tuple[torch.dtype, torch.device] | None:
    """The one floating type and device of these tensors, or None if they need `through_tensors`."""
    given = [*required, *(x for x in optional if x is not None)]
    kinds = {x[3:] if x else None for x in given}
    return kind if len(kinds) == 1 and (kind := kinds.pop()) and kind[0] in _TYPES else None


def layout_of(x: Description) -> Layout:
    assert x
    return Layout(tuple(x[0]), x[1], x[2])


def needs_graph(*tensors: Tensor | None) -> bool:
    """Whether autograd or a tracer must see the call, which a bare launch would hide."""
    if forward_ad._current_level >= 0 and any(
        x is not None and forward_ad.unpack_dual(x).tangent is not None for x in tensors
    ):
        raise TypeError("forward-mode differentiation is not supported. Use backward()")
    if torch.is_grad_enabled():
        for x in tensors:
            if x is not None and x.requires_grad:
                return True
    return torch._C._len_torch_dispatch_stack() > 0


def can_trace(arrays: Sequence[Any], scalars: Sequence[Any] = ()) -> bool:
    """Whether torch.compile can keep a call in its graph. Other calls run eagerly."""
    tensors = all(x is None or isinstance(x, Tensor) for x in arrays)
    return tensors and all(isinstance(value, (int, float, complex)) for value in scalars)


def through_tensors(
    product: Callable[..., Any], inputs: dict[str, Any], target: str, *, cast: bool = False
) -> Any:
    """Call `product(**inputs)` on tensors that are ready, keeping strides where possible.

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
    arrays = {
        name: as_array(x, name)
        for name, x in inputs.items()
        if x is not None or name not in _OPTIONAL
    }
    dtype = common_dtype([array for name, array in arrays.items() if name != target])
    device = common_device(list(arrays.values()))
    if given is not None:
        own = float_type(arrays[target])
        if cast and own is not None and torch.can_cast(dtype, own):
            dtype = common_dtype([arrays[target]])
        if own != dtype:
            raise TypeError(f"{target} has type {given.dtype}, but the result has type {dtype}")

    with working_on(device):
        tensors = {name: _strided(array, dtype, device) for name, array in arrays.items()}
        result = product(**tensors)
    if given is None:
        return like(result, next(iter(inputs.values())))
    # Usually the product has written to the target's own memory, and this copy is skipped.
    if not _is_view(result, given):
        given[...] = like(result, given)
    return given


def _strided(array: Array, dtype: torch.dtype, device: torch.device) -> Tensor:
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
