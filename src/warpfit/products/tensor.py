"""`ttm`, `mttkrp` and `khatri_rao`."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from warpfit.data.inputs import checks
from warpfit.data.inputs.alignment import aligned_factor, first_swap
from warpfit.data.inputs.arrays import Array, like, memory_order, to_tensor, transposed
from warpfit.data.inputs.coordinates import Coordinates, as_coordinates
from warpfit.data.inputs.labels import labelled_like, labels_along, mode_of, names_of
from warpfit.ops import khatri_rao as khatri_rao_op
from warpfit.ops.sparse_mttkrp import sparse_mttkrp
from warpfit.ops.tiling import around
from warpfit.products.gradients import MTTKRP, TTM
from warpfit.products.inputs import common_device, common_dtype
from warpfit.runtime.memory import require, working_on
from warpfit.runtime.precision import Precision, check_precision


def _result_kind(inputs: list[Array], size: int) -> tuple[torch.dtype, torch.device]:
    """The type and device of a result of `size` elements, which must fit there."""
    dtype, device = common_dtype(inputs), common_device(inputs)
    require(size * dtype.itemsize, device, "Compute the result in parts")
    return dtype, device


def _aligned(matrix: Any, axis: int, x: Any, mode: int, name: str) -> Any:
    """`matrix`, reordered if it has the labels of `x` in another order. Others are ignored."""
    own = labels_along(matrix, axis)
    wanted = None if own is None else labels_along(x, mode)
    return aligned_factor(matrix, wanted, axis, name) if first_swap(own, wanted) else matrix


def ttm(x: Any, matrix: Any, mode: int | str, *, precision: Precision = "highest") -> Any:
    """Multiply a tensor by a matrix along one mode: the n-mode product, or tensor times matrix.

    Each fibre of `x` along `mode` is multiplied by `matrix`. It agrees with TensorLy's `mode_dot`.

    Parameters
    ----------
    x : array
        A dense tensor of two or more modes, from NumPy, torch, CuPy, xarray or pandas.
    matrix : array
        Of shape `(new size, x.shape[mode])`. If its columns have the labels of that mode in another
        order, they are matched by label. Otherwise they go by position.
    mode : int or str
        The mode to multiply along. A negative number counts from the end. A string is the name of a
        dimension of a labelled `x`.
    precision : {"highest", "high", "fast"}, default="highest"
        How a GPU multiplies float32. `"highest"` is as accurate as float32 (three TF32 products of
        high and low parts), `"high"` has a relative error of about 1e-5 (three bfloat16 products),
        and `"fast"` about 1e-3 (one TF32 product). With the first two, an infinite input gives NaN
        where plain float32 may give infinity.

    Returns
    -------
    array
        The same kind of array as `x`, and of its shape but for the new size along `mode`. An xarray
        or pandas result keeps the labels of the other modes.

    Notes
    -----
    The product runs where its torch or CuPy inputs are, and other inputs follow them. With none, it
    runs on the CPU. It does not wait for the GPU, and checks no values. Types are promoted as in
    PyTorch, and integers and booleans count as float64. So a float64 matrix makes a float64 copy of
    a float32 `x`: give both one type.

    `x` is never unfolded, and may have more than 2³¹ elements. A contiguous array is used in place,
    in any order of axes, and a slice with gaps is copied once. On a GPU, float32 and float64 run on
    warpfit's kernels, and complex and 16-bit types on PyTorch's. Torch inputs get first-order
    gradients.

    See Also
    --------
    mttkrp : Multiply along all modes but one, a column at a time.
    tucker : The decomposition that is built from this product.

    References
    ----------
    Kolda, T. G. and Bader, B. W. (2009). Tensor decompositions and applications. SIAM Review 51(3),
    455-500. https://doi.org/10.1137/07070111X

    Examples
    --------
    >>> import numpy as np
    >>> import warpfit as wf
    >>> x = np.arange(12.0).reshape(2, 3, 2)
    >>> matrix = np.array([[1.0, 1, 1], [-1, 0, 1]])  # the sum, and the last minus the first
    >>> wf.ttm(x, matrix, mode=1).tolist()
    [[[6.0, 9.0], [4.0, 4.0]], [[24.0, 27.0], [4.0, 4.0]]]
    """
    check_precision(precision)
    array = checks.as_tensor_of_order_2_or_more(x)
    mode = mode_of(mode, names_of(x, array.ndim), "mode")
    matrix = checks.as_matrix(_aligned(matrix, 1, x, mode, "matrix"), "matrix")
    if matrix.shape[1] != array.shape[mode]:
        raise ValueError(
            f"matrix must have shape (new size, {array.shape[mode]}) to match mode {mode} of x, "
            f"not {tuple(matrix.shape)}"
        )
    modes = memory_order(array)
    axis, shape = modes.index(mode), [array.shape[m] for m in modes]
    view = around(shape, axis, axis + 1)
    shape[axis] = len(matrix)
    dtype, device = _result_kind([array, matrix], math.prod(shape))
    with working_on(device):
        stored = to_tensor(transposed(array, modes), dtype, device)
        product = TTM.apply(stored.view(view), to_tensor(matrix, dtype, device), precision)
    result = product.view(shape).permute([modes.index(m) for m in range(array.ndim)])
    return labelled_like(like(result, x), x, [None if m == mode else m for m in range(array.ndim)])


def mttkrp(
    x: Any, factors: Sequence[Any], mode: int | str, *, precision: Precision = "highest"
) -> Any:
    """Compute the matricised tensor times Khatri-Rao product (MTTKRP), the main step of CP.

    It is the unfolding of `x` along `mode` times the Khatri-Rao product of the other factors,
    though neither is built. It agrees with TensorLy's `unfolding_dot_khatri_rao`.

    Parameters
    ----------
    x : array or sparse tensor
        A tensor of two or more modes, from NumPy, torch, CuPy, xarray or pandas. It may also be a
        COO tensor from torch, SciPy, pydata's `sparse` or pyttb, or a sparse matrix in any format.
    factors : sequence of arrays
        A matrix of shape `(x.shape[m], rank)` for each mode m. That of `mode` is ignored, and may
        be None. If a factor's rows have the labels of its mode in another order, they are matched
        by label. Otherwise they go by position.
    mode : int or str
        The mode that remains. A negative number counts from the end. A string is the name of a
        dimension of a labelled `x`.
    precision : {"highest", "high", "fast"}, default="highest"
        How a GPU multiplies float32. `"highest"` is as accurate as float32 (three TF32 products of
        high and low parts), `"high"` has a relative error of about 1e-5 (three bfloat16 products),
        and `"fast"` about 1e-3 (one TF32 product). With the first two, an infinite input gives NaN
        where plain float32 may give infinity. It has no effect on a sparse `x`.

    Returns
    -------
    array
        Of shape `(x.shape[mode], rank)`, and the same kind of array as `x`, but always dense. An
        xarray or pandas result keeps the labels of `mode`.

    Notes
    -----
    The product runs where its torch or CuPy inputs are, and other inputs follow them. With none, it
    runs on the CPU. It does not wait for the GPU, and checks no values. Types are promoted as in
    PyTorch, and integers and booleans count as float64. So a float64 matrix makes a float64 copy of
    a float32 `x`: give both one type.

    `x` is never unfolded, and may have more than 2³¹ elements. A contiguous array is used in place,
    in any order of axes, and a slice with gaps is copied once. On a GPU, float32 and float64 run on
    warpfit's kernels, and complex and 16-bit types on PyTorch's. Torch inputs get first-order
    gradients.

    A sparse `x` has its indices checked, which waits for the GPU, and it gives no gradient. Unless
    its entries are sorted by `mode`, a GPU adds with atomics, and the last bits vary from run to
    run. Under `torch.use_deterministic_algorithms(True)` they are sorted first.

    See Also
    --------
    khatri_rao : The matrix that this product avoids.
    cp : The decomposition that is built from this product.

    References
    ----------
    Kolda, T. G. and Bader, B. W. (2009). Tensor decompositions and applications. SIAM Review 51(3),
    455-500. https://doi.org/10.1137/07070111X

    Examples
    --------
    >>> import numpy as np
    >>> import warpfit as wf
    >>> x = np.arange(12.0).reshape(2, 3, 2)
    >>> b, c = np.array([[1.0, 1], [1, 0], [1, 0]]), np.array([[1.0, 0], [1, 1]])
    >>> wf.mttkrp(x, [None, b, c], mode=0).tolist()
    [[15.0, 1.0], [51.0, 7.0]]
    >>> (x.reshape(2, 6) @ wf.khatri_rao([b, c])).tolist()
    [[15.0, 1.0], [51.0, 7.0]]
    """
    check_precision(precision)
    array = as_coordinates(x, "x") or checks.as_tensor_of_order_2_or_more(x)
    mode = mode_of(mode, names_of(x, len(array.shape)), "mode")
    factors = _as_list(factors, "factors")
    if len(factors) != len(array.shape):
        raise ValueError(
            f"factors must be a list with one matrix for each of {len(array.shape)} modes, "
            f"not {len(factors)} entries"
        )
    others = _same_width(
        {m: _aligned(f, 0, x, m, f"factors[{m}]") for m, f in enumerate(factors) if m != mode},
        "factors",
    )
    for m, factor in others.items():
        if len(factor) != array.shape[m]:
            raise ValueError(
                f"factors[{m}] must have {array.shape[m]} rows to match mode {m} of x, "
                f"not {len(factor)}"
            )
    rank = next(iter(others.values())).shape[1]
    if isinstance(array, Coordinates):
        return like(_sparse_mttkrp(x, array, others, mode, rank), x)
    dtype, device = _result_kind([array, *others.values()], array.shape[mode] * rank)
    modes = memory_order(array)
    with working_on(device):
        result = torch.zeros(rank, array.shape[mode], dtype=dtype, device=device)
        if rank and all(array.shape):
            rows = [result if m == mode else to_tensor(others[m].T, dtype, device) for m in modes]
            stored = to_tensor(transposed(array, modes), dtype, device)
            result = MTTKRP.apply(modes.index(mode), precision, stored, *rows)
        return labelled_like(like(result.T.contiguous(), x), x, [mode, "component"])


def _sparse_mttkrp(
    x: Any, entries: Coordinates, others: dict[int, Array], mode: int, rank: int
) -> torch.Tensor:
    given = [x, *others.values()]
    if torch.is_grad_enabled() and any(getattr(part, "requires_grad", False) for part in given):
        raise TypeError("the product of a sparse x has no gradient. Detach x and the factors")
    dtype, device = _result_kind([entries.values, *others.values()], entries.shape[mode] * rank)
    with working_on(device):
        indices, values = entries.place("x", dtype, device)
        is_sorted = bool((indices[mode][1:] >= indices[mode][:-1]).all())
        if not is_sorted and torch.are_deterministic_algorithms_enabled():
            order, is_sorted = indices[mode].argsort(stable=True), True
            indices, values = [index[order] for index in indices], values[order]
        factors = [to_tensor(factor, dtype, device).detach() for factor in others.values()]
        coords, size = [indices[m] for m in others], entries.shape[mode]
        product = sparse_mttkrp(indices[mode], coords, values, factors, size, rows_rise=is_sorted)
        return product.contiguous()


def khatri_rao(matrices: Sequence[Any]) -> Any:
    """Compute the Khatri-Rao product, which is the Kronecker product of matching columns.

    It agrees with TensorLy's `khatri_rao`.

    Parameters
    ----------
    matrices : sequence of arrays
        One or more matrices with the same number of columns, from NumPy, torch, CuPy, xarray or
        pandas. Columns are matched by position.

    Returns
    -------
    array
        With a row for each combination of the matrices' rows, where the first matrix's row varies
        slowest. It is the same kind of array as the first matrix, and keeps its column labels.

    Notes
    -----
    The product runs where its torch or CuPy inputs are, and other inputs follow them. With none, it
    runs on the CPU. It does not wait for the GPU, and checks no values. Types are promoted as in
    PyTorch, and integers and booleans count as float64. Torch inputs get gradients.

    See Also
    --------
    mttkrp : Multiply a tensor by this product without building it.

    References
    ----------
    Kolda, T. G. and Bader, B. W. (2009). Tensor decompositions and applications. SIAM Review 51(3),
    455-500. https://doi.org/10.1137/07070111X

    Examples
    --------
    >>> import numpy as np
    >>> import warpfit as wf
    >>> a, b = np.array([[1, 2], [3, 4]]), np.array([[1, 1], [10, 100]])
    >>> wf.khatri_rao([a, b]).tolist()
    [[1.0, 2.0], [10.0, 200.0], [3.0, 4.0], [30.0, 400.0]]
    """
    matrices = _as_list(matrices, "matrices")
    if not matrices:
        raise ValueError("matrices is empty, but must have at least one matrix")
    arrays = list(_same_width(dict(enumerate(matrices)), "matrices").values())
    dtype, device = _result_kind(arrays, math.prod(map(len, arrays)) * arrays[0].shape[1])
    with working_on(device):
        tensors = [to_tensor(array, dtype, device) for array in arrays]
        result = khatri_rao_op.khatri_rao(tensors, -2) if tensors[1:] else tensors[0].clone()
    return labelled_like(like(result, matrices[0]), matrices[0], [None, 1])


def _as_list(matrices: Any, name: str) -> list[Any]:
    if not isinstance(matrices, Iterable):
        raise TypeError(f"{name} must be a list of matrices, not {type(matrices).__name__}")
    return list(matrices)


def _same_width(matrices: dict[int, Any], name: str) -> dict[int, Array]:
    arrays = {i: checks.as_matrix(matrix, f"{name}[{i}]") for i, matrix in matrices.items()}
    widths = [array.shape[1] for array in arrays.values()]
    if len(set(widths)) > 1:
        raise ValueError(f"{name} must all have the same number of columns, not {widths}")
    return arrays
