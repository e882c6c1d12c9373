"""`gemv` and `ger`."""

from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from warpfit.data.inputs.labels import labelled_like
from warpfit.ops import gemv as gemv_op
from warpfit.ops import ger as ger_op
from warpfit.ops.layout import Layout, contiguous
from warpfit.products.inputs import common_dtype, scalar, through_tensors
from warpfit.products.outputs import Separation, allocate, check_distinct_cells, store
from warpfit.products.routes import Description, can_trace, describe, layout_of, needs_graph, ready

_ACTIVATIONS = {name: name for name in gemv_op.reference.ACTIVATIONS} | {
    None: "identity",
    "logistic": "sigmoid",  # scikit-learn's name
}


def gemv(
    a: Any,
    x: Any,
    *,
    transpose: bool = False,
    bias: Any = None,
    activation: str | None = None,
    out: Any = None,
) -> Any:
    """`activation(a @ x + bias)` in one pass over `a`, or the same with `a.T` if `transpose`.

    `activation` is None, "relu", "sigmoid" or "tanh". `out` is overwritten and returned. Without
    it, the result is the kind of array that `a` is.
    """
    if not (activation is None or isinstance(activation, str)) or activation not in _ACTIVATIONS:
        raise ValueError(
            f"activation must be None, 'relu', 'sigmoid' or 'tanh', not {activation!r}"
        )
    activation = _ACTIVATIONS[activation]
    if torch.compiler.is_compiling():
        if can_trace([a, x, bias, out]):
            return _traceable(a.T if transpose else a, x, bias, activation, out)
        options = {"transpose": transpose, "bias": bias, "activation": activation, "out": out}
        return torch.compiler.disable(gemv)(a, x, **options)
    call = _prepare_gemv(
        describe(a), describe(x), describe(bias), describe(out), bool(transpose), activation
    )
    if call is None:
        product = partial(gemv, transpose=transpose, activation=activation)
        result = through_tensors(product, {"a": a, "x": x, "bias": bias, "out": out}, "out")
        return result if out is not None else labelled_like(result, a, [int(bool(transpose))])
    length, separation, run = call
    if out is not None:
        separation.check(out, a, x, bias)
    if needs_graph(a, x, bias, out):
        return _traceable(a.T if transpose else a, x, bias, activation, out)
    direct = out is not None and out.is_contiguous() and not out.is_conj()
    result = out if direct else allocate((length,), a)
    run(a, x.contiguous(), None if bias is None else bias.contiguous(), result)
    if direct:
        torch.autograd.graph.increment_version(out)
    return result if direct or out is None else out.copy_(result)


def ger(a: Any, x: Any, y: Any, *, alpha: complex = 1) -> Any:
    """`a += alpha * outer(x, y)` in place, with no conjugation. Returns `a`."""
    if torch.compiler.is_compiling():
        return torch.compiler.disable(ger)(a, x, y, alpha=alpha)
    if (call := _prepare_ger(describe(a), describe(x), describe(y))) is None:
        return through_tensors(partial(ger, alpha=alpha), {"a": a, "x": x, "y": y}, "a", cast=True)
    dtype, separation, run = call
    alpha = scalar(alpha, "alpha", dtype)
    separation.check(a, x, y)
    if needs_graph(a, x, y):
        return a.addr_(x, y, alpha=alpha)
    if alpha != 0:
        run(a, x.contiguous(), y.contiguous(), alpha)
        torch.autograd.graph.increment_version(a)
    return a


def _matrix(matrix: Description) -> Layout:
    if len((a := layout_of(matrix)).shape) != 2:
        raise ValueError(f"a must be a matrix, but has shape {a.shape}")
    return a


def _vector(vector: Description, name: str, length: int, matrix: str) -> Layout:
    layout = contiguous((length,)) if vector is None else layout_of(vector)
    if layout.shape != (length,):
        raise ValueError(
            f"{name} must have shape ({length},) to match {matrix}, not {layout.shape}"
        )
    return layout


@lru_cache(maxsize=4096)
def _prepare_gemv(
    matrix: Description,
    x: Description,
    bias: Description,
    out: Description,
    transpose: bool,
    activation: str,
) -> tuple[int, Separation, gemv_op.Product] | None:
    if (kind := ready([matrix, x], [bias, out])) is None:
        return None
    (dtype, device), a = kind, _matrix(matrix).transposed if transpose else _matrix(matrix)
    (rows, columns), about = a.shape, f"{'a.T' if transpose else 'a'} of shape {a.shape}"
    if dtype.is_complex and activation == "relu":
        raise TypeError("activation 'relu' needs real arrays")
    inputs = {"x": _vector(x, "x", columns, about), "bias": _vector(bias, "bias", rows, about)}
    result = _vector(out, "out", rows, about)
    check_distinct_cells(result, "out")
    separation = Separation(dtype.itemsize, "out", result, a=a, **inputs)
    return rows, separation, gemv_op.prepare(a, activation, dtype, device)


@lru_cache(maxsize=4096)
def _prepare_ger(
    matrix: Description, x: Description, y: Description
) -> tuple[torch.dtype, Separation, ger_op.Update] | None:
    if (kind := ready([matrix, x, y])) is None:
        return None
    (dtype, device), a = kind, _matrix(matrix)
    about = f"a of shape {a.shape}"
    inputs = {"x": _vector(x, "x", a.shape[0], about), "y": _vector(y, "y", a.shape[1], about)}
    check_distinct_cells(a, "a")
    return dtype, Separation(dtype.itemsize, "a", a, **inputs), ger_op.prepare(a, dtype, device)


# As in gemm.py, autograd and torch.compile see a registered op.
def _traceable(
    a: Tensor, x: Tensor, bias: Tensor | None, activation: str, out: Tensor | None
) -> Tensor:
    dtype = common_dtype([a, x] if bias is None else [a, x, bias])
    bias = None if bias is None else bias.to(dtype)
    result = torch.ops.warpfit.gemv(a.to(dtype), x.to(dtype), bias, activation)
    return result if out is None else store(result, out)


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    a, x, _, ctx.activation = inputs
    ctx.save_for_backward(a, x, None if ctx.activation == "identity" else output)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    a, x, y = ctx.saved_tensors
    if ctx.activation == "relu":
        grad = grad * (y > 0)
    elif ctx.activation != "identity":
        grad = grad * (y * (1 - y) if ctx.activation == "sigmoid" else 1 - y * y).conj()
    wanted = ctx.needs_input_grad
    return (
        torch.outer(grad, x.conj()) if wanted[0] else None,
        torch.ops.warpfit.gemv(a.mH, grad, None, "identity") if wanted[1] else None,
        grad if wanted[2] else None,
        None,
    )


_OP = "warpfit::gemv"
torch.library.define(_OP, "(Tensor a, Tensor x, Tensor? bias, str activation) -> Tensor")
torch.library.impl(_OP, "default", lambda a, x, bias, name: gemv(a, x, bias=bias, activation=name))
torch.library.register_fake(_OP, lambda a, x, bias, name: a.new_empty(a.shape[:1]))
torch.library.register_autograd(_OP, _backward, setup_context=_save)
