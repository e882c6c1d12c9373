"""The two matrices of a sparse product as they came, and their conversions."""

from collections.abc import Callable
from copy import copy
from typing import Any

import torch
from torch import Tensor

from warpfit.data.inputs.arrays import Array
from warpfit.data.inputs.sparse import Stored, as_sparse, ready_csr, to_blocks, to_csr
from warpfit.ops.csr import Csr
from warpfit.ops.spgemm import blocks
from warpfit.products.inputs import common_device
from warpfit.runtime.device import choose_device


def _device(requested: str | torch.device | None, x: Stored, y: Stored) -> torch.device:
    if requested is not None and requested != "auto":
        return choose_device(requested)
    home = common_device([x.values, y.values])
    placed = isinstance(x.values, Tensor) or isinstance(y.values, Tensor)
    return home if requested is None else choose_device("auto", home if placed else None)


def _are_alike(x: Csr, y: Csr) -> bool:
    return x is y or (x.pointers.dtype is y.pointers.dtype and x.values.device == y.values.device)


def as_they_are(a: Any, b: Any, mask: Any = None) -> tuple[Csr, Csr, Csr | None] | None:
    """Tensors that fit each other with no conversion. A small product is quicker than `Factors`."""
    x = ready_csr(a)
    y = x if b is a else x and ready_csr(b)
    if not (x and y and _are_alike(x, y)) or x.shape[1] != y.shape[0] or a.dtype is not b.dtype:
        return None
    if mask is None:
        return x, y, None
    places = x if mask is a else ready_csr(mask)
    fits = places and _are_alike(x, places) and places.shape == (x.shape[0], y.shape[1])
    return (x, y, places) if fits else None


class Factors:
    """`a` and `b`, any `mask`, and the device that is to multiply them.

    `device` is the user's argument, unless it `is_chosen` already.
    """

    def __init__(
        self, a: Any, b: Any, device: Any, mask: Any = None, *, is_chosen: bool = False
    ) -> None:
        self.a = x = as_sparse(a, "a")
        self.b = y = x if b is a else as_sparse(b, "b")
        if x.shape[1] != y.shape[0]:
            raise ValueError(
                f"a has {x.shape[1]} columns, but b has {y.shape[0]} rows: the shapes {x.shape} "
                f"and {y.shape} cannot be multiplied"
            )
        if max(x.shape) >= 2**31:
            raise ValueError(
                f"a must have fewer than 2**31 rows and columns, but has shape {x.shape}"
            )
        self.device: torch.device = device if is_chosen else _device(device, x, y)
        self.index = torch.promote_types(x.index_type, y.index_type)
        self.mask = None if mask is None else x if mask is a else as_sparse(mask, "mask")
        if self.mask is not None:
            if self.mask.shape != (shape := (x.shape[0], y.shape[1])):
                raise ValueError(
                    f"mask must have the product's shape, {shape}, not {self.mask.shape}"
                )
            self.index = torch.promote_types(self.index, self.mask.index_type)

    def mapped(self, function: Callable[[Array], Array]) -> "Factors":
        """With a function of each stored value, taken before repeats are added up."""
        other = copy(self)
        other.a = self.a._replace(values=function(self.a.values))
        other.b = other.a if self.b is self.a else self.b._replace(values=function(self.b.values))
        return other

    def as_csr(self, dtype: torch.dtype) -> tuple[Csr, Csr, Csr | None]:
        """The factors and the mask, with one type of index."""
        a = to_csr(self.a, "a", dtype, self.index, self.device)
        b = a if self.b is self.a else to_csr(self.b, "b", dtype, self.index, self.device)
        mask = a if self.mask is self.a else None
        if self.mask and not mask:
            mask = to_csr(self.mask, "mask", torch.bool, self.index, self.device)
        if a.pointers.dtype == b.pointers.dtype == (mask or a).pointers.dtype:
            return a, b, mask
        wide = torch.int64  # one had more entries than its indices could count
        return a.indexed_by(wide), b.indexed_by(wide), mask and mask.indexed_by(wide)

    def as_blocks(self, dtype: torch.dtype) -> tuple[Csr, Csr] | None:
        """None unless both are BSR, with blocks that are worth multiplying."""
        if not self.a.format == self.b.format == "bsr":
            return None
        a = to_blocks(self.a, "a", dtype, self.index, self.device)
        b = a if self.b is self.a else to_blocks(self.b, "b", dtype, self.index, self.device)
        return (a, b) if blocks.suit(a, b) else None
