"""Where a call goes: straight to its kernel, through conversion, or to a registered op."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from warpfit.ops.layout import Layout
from warpfit.products.inputs import PRODUCT_DTYPES

# A dense tensor's layout, type and device; () for any other array, and None for None.
Metadata = tuple[Any, ...] | None


def metadata(x: Any) -> Metadata:
    """All that a product's plan depends on, as a key that is quick to make and to hash.

    Calls are checked and planned once for each set of keys, which keeps them quick.
    """
    if isinstance(x, Tensor) and x.layout is torch.strided and not x.is_neg():
        return x.shape, x.stride(), x.is_conj(), x.dtype, x.device
    return None if x is None else ()


def uniform_kind(
    required: Sequence[Metadata], optional: Sequence[Metadata] = ()
) -> tuple[torch.dtype, torch.device] | None:
    """The one floating type and device of these tensors, or None if they need `call_on_tensors`."""
    given = [*required, *(x for x in optional if x is not None)]
    kinds = {x[3:] if x else None for x in given}
    return kind if len(kinds) == 1 and (kind := kinds.pop()) and kind[0] in PRODUCT_DTYPES else None


def layout_of(x: Metadata) -> Layout:
    assert x
    return Layout(tuple(x[0]), x[1], x[2])


def _has_tangent(tensors: Sequence[Tensor | None]) -> bool:
    return forward_ad._current_level >= 0 and any(
        x is not None and forward_ad.unpack_dual(x).tangent is not None for x in tensors
    )


def is_watched(*tensors: Tensor | None) -> bool:
    """Whether autograd, `torch.func` or a tracer must see a call, which a launch would hide."""
    if torch.is_grad_enabled():
        for x in tensors:
            if x is not None and x.requires_grad:
                return True
    return (
        torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or _has_tangent(tensors)
    )


def needs_dispatcher(*tensors: Tensor | None) -> bool:
    """`is_watched`, for a product that has no forward mode."""
    if _has_tangent(tensors):
        raise TypeError("forward-mode differentiation is not supported. Use backward()")
    return is_watched(*tensors)


def traces_as_op() -> bool:
    """Whether torch.compile is tracing, and a registered op would do. It has no forward mode."""
    return torch.compiler.is_compiling() and forward_ad._current_level < 0


@contextmanager
def primals_of(saved: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """For a `jvp`. PyTorch turns forward mode off there, so an outer one would get zeros."""
    with forward_ad._set_fwd_grad_enabled(True):
        yield [forward_ad.unpack_dual(x).primal for x in saved]


def with_mapped_axis_first(stacks: Sequence[Tensor], axes: Sequence[int | None]) -> list[Tensor]:
    """Stacks of matrices under `vmap`, as stacks with one more axis that still broadcast."""
    pairs = zip(stacks, axes, strict=True)
    moved = [x[None] if axis is None else x.movedim(axis, 0) for x, axis in pairs]
    most = max(x.ndim for x in moved)
    return [x[(slice(None), *[None] * (most - x.ndim))] for x in moved]


def can_trace(arrays: Sequence[Any], scalars: Sequence[Any] = ()) -> bool:
    """Whether torch.compile can keep a call in its graph. Other calls run eagerly."""
    tensors = all(x is None or isinstance(x, Tensor) for x in arrays)
    return (
        traces_as_op()
        and tensors
        and all(isinstance(value, (int, float, complex)) for value in scalars)
    )


def can_bypass_dispatcher(tensors: Sequence[Tensor]) -> bool:
    """Whether these have one type and device, and PyTorch would neither record nor alter a call."""
    if (
        torch.compiler.is_compiling()
        or forward_ad._current_level >= 0
        or torch._C._is_any_autocast_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or torch.overrides.has_torch_function(tensors)
    ):
        return False
    recording, dtype, device = torch.is_grad_enabled(), tensors[0].dtype, tensors[0].get_device()
    for x in tensors:
        if x.dtype is not dtype or x.get_device() != device or (recording and x.requires_grad):
            return False
    return True
