"""Turn users' arrays into tensors, and results back into the kind that came in."""

import sys
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from warpfit.data.inputs.wrappers import is_instance, unwrapped
from warpfit.runtime.cuda.upload import upload
from warpfit.runtime.device import is_gpu, widest_float

# An input that has been checked but not copied. Host data stays NumPy until it is placed.
Array = np.ndarray | Tensor

_FLOATS = {
    "float16": torch.float16,
    "float32": torch.float32,
    "float64": torch.float64,
    "complex64": torch.complex64,
    "complex128": torch.complex128,
}


def is_sparse_of(x: Any, module: str) -> bool:
    """The `issparse` of SciPy or CuPy, which likewise imports nothing."""
    return module in sys.modules and sys.modules[module].issparse(x)


def as_array(x: Any, name: str) -> Array:
    """A dense numeric view of `x`. `name` is the argument's, for errors."""
    if is_instance(x := unwrapped(x, name), "cupy", "ndarray"):
        # DLPack cannot hand PyTorch a negative stride.
        x = torch.from_dlpack(x.copy() if min(x.strides, default=0) < 0 else x)
    if isinstance(x, Tensor):
        if is_instance(x, "torch.distributed.tensor", "DTensor"):
            raise TypeError(
                f"{name} is a DTensor, which only cp, tucker, NMF and select_rank take, as their "
                f"data. Pass {name}.full_tensor()"
            )
        if x.layout != torch.strided:
            raise TypeError(f"{name} is sparse, but must be dense. Pass {name}.to_dense()")
        return x
    if is_sparse_of(x, "scipy.sparse"):
        raise TypeError(f"{name} is sparse, but must be dense. Pass {name}.toarray()")
    if is_instance(x, "pandas", "DataFrame"):
        x = _table_values(x, name)
    parts = x if isinstance(x, (list, tuple)) else [x]
    if any(np.ma.isMaskedArray(part) and np.ma.is_masked(part) for part in parts):
        raise ValueError(f"{name} has masked cells, but must be complete. Fill or drop them")
    try:
        array = np.asarray(x)
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
    if array.dtype.kind not in "biufc":
        found = type(x).__name__ if array.ndim == 0 else f"values of type {array.dtype}"
        raise TypeError(f"{name} must be an array of numbers, not {found}")
    return array


def _table_values(table: Any, name: str) -> np.ndarray:
    for column, dtype in table.dtypes.items():
        if dtype.kind not in "biufc":
            raise TypeError(
                f"column {column!r} of {name} has type {dtype}, not numbers. Drop or convert it, "
                "or make it the index"
            )
    values = table.to_numpy()
    # Nullable columns, and a mix with booleans, come as objects.
    return table.to_numpy(float, na_value=np.nan) if values.dtype == object else values


def float_type(array: Any) -> torch.dtype | None:
    """The floating or complex type of `array`, or None for integers and booleans."""
    if isinstance(array, Tensor):
        return array.dtype if array.is_floating_point() or array.is_complex() else None
    return _numpy_float_type(array.dtype)


@cache
def _numpy_float_type(dtype: np.dtype) -> torch.dtype | None:
    widest = {"f": torch.float64, "c": torch.complex128}  # for long doubles
    return _FLOATS.get(dtype.name, widest.get(dtype.kind))


def home_of(array: Any) -> torch.device | None:
    return array.device if isinstance(array, Tensor) else None


def memory_order(array: Any) -> list[int]:
    """The axes from the slowest in memory to the fastest."""
    strides = array.stride() if isinstance(array, Tensor) else array.strides
    return sorted(range(array.ndim), key=lambda axis: -abs(strides[axis]))


def transposed(array: Any, axes: list[int]) -> Any:
    return array.permute(axes) if isinstance(array, Tensor) else array.transpose(axes)


def shared(array: Array) -> Array:
    """`array` as a tensor on the same memory, unless PyTorch cannot describe it."""
    if isinstance(array, Tensor):
        return array
    view = array
    if not array.flags.writeable:  # PyTorch would warn, though nothing writes to it
        layout = array.__array_interface__ | {"data": (array.ctypes.data, False)}
        view = np.asarray(SimpleNamespace(__array_interface__=layout, base=array))
    try:
        return torch.from_numpy(view) if array.flags.aligned else array
    except (TypeError, ValueError):  # negative strides, another byte order, long doubles
        return array


def needs_copy(array: Array, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether `to_tensor` allocates."""
    array = shared(array)
    usable = isinstance(array, Tensor) and array.is_contiguous()
    return not (usable and (array.dtype, array.device) == (dtype, device))


def to_tensor(array: Array, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A contiguous tensor, which shares the memory of `array` where it can. Do not write to it."""
    array = shared(array)
    if isinstance(array, Tensor):
        if array.is_cpu and is_gpu(device) and not array.requires_grad:
            return upload(array, dtype, device)
        placed = array.to(device, dtype, memory_format=torch.contiguous_format)
        return placed.contiguous().resolve_neg()
    with np.errstate(over="ignore"):  # callers that check values report the infinity
        if is_gpu(device):
            return upload(array, dtype, device)
        copy = np.array(array, str(dtype).removeprefix("torch."), order="C")
        return torch.from_numpy(copy).to(device)


def like(result: Tensor, template: Any) -> Any:
    """`result` as torch or CuPy, on the template's device, for such a template; else NumPy."""
    if isinstance(template, Tensor):
        wide = result.dtype == torch.float64
        return (result.to(widest_float(template.device)) if wide else result).to(template.device)
    if is_instance(template, "cupyx.scipy.sparse", "spmatrix"):
        template = template.data
    if is_instance(template, "cupy", "ndarray"):
        on_gpu = result.detach().to(torch.device("cuda", template.device.id))
        return sys.modules["cupy"].from_dlpack(on_gpu)
    return result.numpy(force=True)


def to_numpy(x: Any) -> np.ndarray:
    array = as_array(x, "x")
    return array.numpy(force=True) if isinstance(array, Tensor) else array


def times_power_of_two(values: Tensor, exponent: int) -> Tensor:
    """Scale `values` in place and exactly, in two steps since the power may be out of range."""
    half = exponent // 2
    return values.mul_(2.0**half).mul_(2.0 ** (exponent - half))
