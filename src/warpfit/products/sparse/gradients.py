"""A sparse product as an autograd function. Each gradient is sparse, on its factor's pattern."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable

from warpfit.data.inputs.sparse import as_sparse, sparse_like, to_csr, to_entries
from warpfit.ops import csr, spgemm
from warpfit.ops.csr import Csr
from warpfit.ops.spgemm.selection import Selection
from warpfit.products.sparse.arithmetic import working_type
from warpfit.products.sparse.factors import Factors
from warpfit.runtime.memory import working_on


def _within(grad: Tensor, c: Csr) -> Csr:
    """A gradient of any layout, at the places of `c`. Those that were not kept have no effect."""
    dtype, device = c.values.dtype, c.values.device
    if grad.layout == torch.strided:
        rows = csr.expand_pointers(c.pointers, len(c.columns))
        values = grad[rows.to(grad.device), c.columns.to(grad.device)]
        return c._replace(values=values.to(device, dtype))
    given = to_csr(as_sparse(grad, "grad"), "grad", dtype, c.pointers.dtype, device)
    if csr.same_pattern(given, c):
        return given
    return spgemm.multiply(csr.identity(given), given, None, Selection(mask=c))


def _laid_out_like(x: Tensor, pattern: Csr, values: Tensor | None) -> Tensor | None:
    if values is None:
        return None
    values = (values if x.is_complex() else values.real).to(x.dtype).contiguous()
    if x.layout == torch.sparse_coo:
        grad: Tensor = sparse_like(pattern._replace(values=values), x)
        return grad.to_sparse_coo()
    # PyTorch hands compressed values on by position, so they must lie just as those of x do.
    stored, device = as_sparse(x, "x"), values.device
    if stored.format != "csr" or not pattern.columns.equal(x.col_indices().to(device)):
        rows, columns, _ = to_entries(stored, "x", x.dtype, stored.index_type, device)
        _, _, order, is_new = csr.sort_places(rows, columns)
        values = values.new_empty(len(order)).index_put_((order,), values[is_new.cumsum(0) - 1])
    first, second = (torch.as_tensor(index).clone() for index in stored.indices)
    values = values.view(stored.values.shape)
    return torch.sparse_compressed_tensor(
        first, second, values, x.shape, layout=x.layout, device=x.device, check_invariants=False
    )


class Product(Function):
    @staticmethod
    def forward(
        ctx: Any,
        a: Tensor,
        b: Any,
        multiply: Callable[[], Tensor],
        device: torch.device,
        budget: int | None,
    ) -> Tensor:
        c = multiply()
        ctx.save_for_backward(a, b if isinstance(b, Tensor) else None, c)
        ctx.b = None if isinstance(b, Tensor) else deepcopy(b)  # no change in it would be noticed
        ctx.device, ctx.budget, ctx.is_square = device, budget, b is a
        ctx.set_materialize_grads(False)
        return c

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 5
        a, b, c = ctx.saved_tensors
        dtype, index = working_type(c.dtype), c.crow_indices().dtype
        with working_on(ctx.device):
            factors = Factors(a, ctx.b if b is None else b, ctx.device, is_chosen=True)
            x, y = (csr.ordered(each).indexed_by(index) for each in factors.as_csr(dtype)[:2])
            x, y = (each._replace(values=each.values.conj_physical()) for each in (x, y))
            weights = _within(grad, to_csr(as_sparse(c, "c"), "c", dtype, index, ctx.device))
            by_a, by_b = (
                spgemm.derivative(x, y, weights, name, ctx.budget) if needed else None
                for name, needed in zip("ab", ctx.needs_input_grad[:2], strict=True)
            )
            if ctx.is_square and by_a is not None and by_b is not None:
                by_a, by_b = by_a + by_b, None  # PyTorch cannot add tensors of every layout
            return _laid_out_like(a, x, by_a), _laid_out_like(b, y, by_b), None, None, None


def with_gradients(
    multiply: Callable[[], Any],
    a: Any,
    b: Any,
    dtype: torch.dtype,
    device: torch.device,
    budget: int | None,
) -> Any:
    """What `multiply` returns, which is the product of `a` and `b` in `dtype`."""
    needed = getattr(a, "requires_grad", False) or getattr(b, "requires_grad", False)
    if not (needed and torch.is_grad_enabled() and (dtype.is_floating_point or dtype.is_complex)):
        return multiply()
    if not isinstance(a, Tensor):
        raise TypeError(
            "b requires a gradient, but the product is of the kind of a, which is not a tensor. "
            "Pass a as a sparse tensor, or b.detach()"
        )
    return Product.apply(a, b, multiply, device, budget)
