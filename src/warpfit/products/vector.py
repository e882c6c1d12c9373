"""`gemv` and `ger`."""

from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from warpfit.data.inputs.labels import labelled_like
from warpfit.ops import gemv as gemv_op
from warpfit.ops import ger as ger_op
from warpfit.ops.layout import Layout, contiguous
from warpfit.products import dispatch
from warpfit.products.dispatch import Metadata, layout_of, metadata, needs_dispatcher
from warpfit.products.inputs import call_on_tensors, common_dtype, scalar
from warpfit.products.outputs import OverlapCheck, check_no_self_overlap, checked_copy
from warpfit.runtime.memory import allocate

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
    """Multiply a matrix by a vector: `activation(a @ x + bias)`, in one pass over `a`.

    Parameters
    ----------
    a : array
        A matrix of shape `(m, n)`, from NumPy, torch, CuPy, xarray or pandas. Any strides that
        PyTorch can describe are used in place.
    x : array
        A vector of length n, or m with `transpose`. It is matched by position, not by label.
    transpose : bool, default=False
        Whether to use `a.T`, with no conjugation, in place of `a`.
    bias : array, default=None
        A vector to add, as long as the result.
    activation : {None, "identity", "relu", "sigmoid", "logistic", "tanh"}, default=None
        Applied to each entry. `"logistic"` is `"sigmoid"`, and `"relu"` needs real arrays.
    out : NumPy, torch or CuPy array, default=None
        Where to write the result. It must have the result's shape and type.

    Returns
    -------
    array
        A vector of length m, or n with `transpose`. It is `out` if that is given, and otherwise the
        same kind of array as `a`, with the labels that still apply.

    Raises
    ------
    ValueError
        Before anything is written, if the shapes do not match, entries of `out` share memory, or
        `out` shares an element with an input.

    Notes
    -----
    The product runs where its torch or CuPy inputs are, and other inputs follow them. With none, it
    runs on the CPU. It does not wait for the GPU, and checks no values. Types are promoted as in
    PyTorch, and integers and booleans count as float64.

    On a GPU, float32 and float64 run on warpfit's kernels, and results repeat bit for bit. Other
    types, and the CPU, use PyTorch.

    Torch inputs get gradients, of second order too, but forward-mode differentiation and
    `torch.func` transforms are not supported. Kernels go to the current stream, so a CUDA graph can
    capture them with no warm-up. It traces under `torch.compile(fullgraph=True)`. There, and under
    autograd, it is the op `torch.ops.warpfit.gemv`, and `out` costs a copy.

    See Also
    --------
    ger : The rank-1 update of a matrix.
    batched_gemm : Products of many small matrices.

    References
    ----------
    Zhang and Zhang (2013). Optimized deep learning architectures with fast matrix operation kernels
    on parallel platform.

    Examples
    --------
    >>> import numpy as np
    >>> import warpfit as wf
    >>> a, x = np.array([[1.0, 2], [-3, 1]]), np.array([2.0, 1])
    >>> wf.gemv(a, x).tolist()
    [4.0, -5.0]
    >>> wf.gemv(a, x, bias=np.ones(2), activation="relu").tolist()
    [5.0, 0.0]
    """
    if not (activation is None or isinstance(activation, str)) or activation not in _ACTIVATIONS:
        raise ValueError(
            f"activation must be None, 'relu', 'sigmoid' or 'tanh', not {activation!r}"
        )
    activation = _ACTIVATIONS[activation]
    if torch.compiler.is_compiling():
        if dispatch.can_trace([a, x, bias, out]):
            return _registered_op(a.T if transpose else a, x, bias, activation, out)
        options = {"transpose": transpose, "bias": bias, "activation": activation, "out": out}
        return torch.compiler.disable(gemv)(a, x, **options)
    call = _prepare_gemv(
        metadata(a), metadata(x), metadata(bias), metadata(out), bool(transpose), activation
    )
    if call is None:
        product = partial(gemv, transpose=transpose, activation=activation)
        result = call_on_tensors(product, {"a": a, "x": x, "bias": bias, "out": out}, "out")
        return result if out is not None else labelled_like(result, a, [int(bool(transpose))])
    length, overlap, run = call
    if out is not None:
        overlap.check(out, a, x, bias)
    if needs_dispatcher(a, x, bias, out):
        return _registered_op(a.T if transpose else a, x, bias, activation, out)
    direct = out is not None and out.is_contiguous() and not out.is_conj()
    result = out if direct else allocate((length,), a)
    run(a, x.contiguous(), None if bias is None else bias.contiguous(), result)
    if direct:
        torch.autograd.graph.increment_version(out)
    return result if direct or out is None else out.copy_(result)


def ger(a: Any, x: Any, y: Any, *, alpha: complex = 1) -> Any:
    """Add an outer product to a matrix, in place: `a += alpha * outer(x, y)`.

    This is the rank-1 update of BLAS. Complex vectors are not conjugated.

    Parameters
    ----------
    a : NumPy, torch or CuPy array
        The matrix to update, of shape `(m, n)` and a floating type. Any strides that PyTorch can
        describe are used in place.
    x : array
        A vector of length m. It is converted to the type of `a`.
    y : array
        A vector of length n. It is converted to the type of `a`.
    alpha : number, default=1
        The scale of the outer product. It may be complex only if `a` is.

    Returns
    -------
    array
        `a` itself.

    Raises
    ------
    ValueError
        Before anything is written, if the shapes do not match, entries of `a` share memory, or `a`
        shares an element with `x` or `y`.

    Notes
    -----
    The update runs where its torch or CuPy inputs are, or else on the CPU. It does not wait for the
    GPU, and checks no values.

    On a GPU, float32 and float64 run on warpfit's kernels, and results repeat bit for bit. Other
    types, and the CPU, use PyTorch.

    Torch inputs get gradients, of second order too, but forward-mode differentiation and
    `torch.func` transforms are not supported. Kernels go to the current stream, so a CUDA graph can
    capture them with no warm-up. It breaks the graph of `torch.compile`.

    See Also
    --------
    gemv : The product of a matrix and a vector.

    References
    ----------
    Zhang and Zhang (2013). Optimized deep learning architectures with fast matrix operation kernels
    on parallel platform.

    Examples
    --------
    >>> import numpy as np
    >>> import warpfit as wf
    >>> a = np.ones((2, 3))
    >>> _ = wf.ger(a, np.array([1.0, 2]), np.array([2.0, 4, 6]), alpha=0.5)
    >>> a.tolist()
    [[2.0, 3.0, 4.0], [3.0, 5.0, 7.0]]
    """
    if torch.compiler.is_compiling():
        return torch.compiler.disable(ger)(a, x, y, alpha=alpha)
    if (call := _prepare_ger(metadata(a), metadata(x), metadata(y))) is None:
        return call_on_tensors(partial(ger, alpha=alpha), {"a": a, "x": x, "y": y}, "a", cast=True)
    dtype, overlap, run = call
    alpha = scalar(alpha, "alpha", dtype)
    overlap.check(a, x, y)
    if needs_dispatcher(a, x, y):
        return a.addr_(x, y, alpha=alpha)
    if alpha != 0:
        run(a, x.contiguous(), y.contiguous(), alpha)
        torch.autograd.graph.increment_version(a)
    return a


def _matrix(matrix: Metadata) -> Layout:
    if len((a := layout_of(matrix)).shape) != 2:
        raise ValueError(f"a must be a matrix, but has shape {a.shape}")
    return a


def _vector(vector: Metadata, name: str, length: int, matrix: str) -> Layout:
    layout = contiguous((length,)) if vector is None else layout_of(vector)
    if layout.shape != (length,):
        raise ValueError(
            f"{name} must have shape ({length},) to match {matrix}, not {layout.shape}"
        )
    return layout


@lru_cache(maxsize=4096)
def _prepare_gemv(
    matrix: Metadata,
    x: Metadata,
    bias: Metadata,
    out: Metadata,
    transpose: bool,
    activation: str,
) -> tuple[int, OverlapCheck, gemv_op.Product] | None:
    if (kind := dispatch.uniform_kind([matrix, x], [bias, out])) is None:
        return None
    (dtype, device), a = kind, _matrix(matrix).transposed if transpose else _matrix(matrix)
    (rows, columns), about = a.shape, f"{'a.T' if transpose else 'a'} of shape {a.shape}"
    if dtype.is_complex and activation == "relu":
        raise TypeError("activation 'relu' needs real arrays")
    inputs = {"x": _vector(x, "x", columns, about), "bias": _vector(bias, "bias", rows, about)}
    result = _vector(out, "out", rows, about)
    check_no_self_overlap(result, "out")
    overlap = OverlapCheck(dtype.itemsize, "out", result, a=a, **inputs)
    return rows, overlap, gemv_op.prepare(a, activation, dtype, device)


@lru_cache(maxsize=4096)
def _prepare_ger(
    matrix: Metadata, x: Metadata, y: Metadata
) -> tuple[torch.dtype, OverlapCheck, ger_op.Update] | None:
    if (kind := dispatch.uniform_kind([matrix, x, y])) is None:
        return None
    (dtype, device), a = kind, _matrix(matrix)
    about = f"a of shape {a.shape}"
    inputs = {"x": _vector(x, "x", a.shape[0], about), "y": _vector(y, "y", a.shape[1], about)}
    check_no_self_overlap(a, "a")
    return dtype, OverlapCheck(dtype.itemsize, "a", a, **inputs), ger_op.prepare(a, dtype, device)


# As in gemm.py, autograd and torch.compile see a registered op.
def _registered_op(
    a: Tensor, x: Tensor, bias: Tensor | None, activation: str, out: Tensor | None
) -> Tensor:
    dtype = common_dtype([a, x] if bias is None else [a, x, bias])
    bias = None if bias is None else bias.to(dtype)
    return checked_copy(torch.ops.warpfit.gemv(a.to(dtype), x.to(dtype), bias, activation), out)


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
