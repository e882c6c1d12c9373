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

_SMALLER = "Compute the result in parts"


def _in_order(matrix: Any, axis: int, x: Any, mode: int, name: str) -> Any:
    """If it has labels of `x` in another order. Any other labels are ignored."""
    if (own := labels_along(matrix, axis)) is None or not first_swap(
        own, wanted := labels_along(x, mode)
    ):
        return matrix
    return aligned_factor(matrix, wanted, axis, name)


def ttm(x: Any, matrix: Any, mode: int | str, *, precision: Precision = "highest") -> Any:
    """Multiply the tensor `x` along `mode` by `matrix`, of shape `(new size, x.shape[mode])`.

    Runs where its inputs are, and returns the kind of array that `x` is. `precision` is
    "highest", "high" or "fast", and matters only for float32 on a GPU.
    """
    check_precision(precision)
    array = checks.as_tensor_of_order_2_or_more(x)
    mode = mode_of(mode, names_of(x, array.ndim), "mode")
    matrix = checks.as_matrix(_in_order(matrix, 1, x, mode, "matrix"), "matrix")
    if matrix.shape[1] != array.shape[mode]:
        raise ValueError(
            f"matrix must have shape (new size, {array.shape[mode]}) to match mode {mode} of x, "
            f"not {tuple(matrix.shape)}"
        )
    dtype, device = common_dtype([array, matrix]), common_device([array, matrix])
    modes = memory_order(array)
    axis, shape = modes.index(mode), [array.shape[m] for m in modes]
    view = around(shape, axis, axis + 1)
    shape[axis] = len(matrix)
    require(math.prod(shape) * dtype.itemsize, device, _SMALLER)
    with working_on(device):
        stored = to_tensor(transposed(array, modes), dtype, device)
        product = TTM.apply(stored.view(view), to_tensor(matrix, dtype, device), precision)
    result = product.view(shape).permute([modes.index(m) for m in range(array.ndim)])
    return labelled_like(like(result, x), x, [None if m == mode else m for m in range(array.ndim)])


def mttkrp(
    x: Any, factors: Sequence[Any], mode: int | str, *, precision: Precision = "highest"
) -> Any:
    """The unfolding of `x` along `mode` times the Khatri-Rao product of the other factors.

    `factors` has a matrix `(x.shape[m], rank)` for each mode m; that of `mode` is ignored and
    may be None. The result is `(x.shape[mode], rank)`, the kind of array that `x` is; it is dense
    for a sparse `x`.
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
        {m: _in_order(f, 0, x, m, f"factors[{m}]") for m, f in enumerate(factors) if m != mode},
        "factors",
    )
    for m, factor in others.items():
        if len(factor) != array.shape[m]:
            raise ValueError(
                f"factors[{m}] must have {array.shape[m]} rows to match mode {m} of x, "
                f"not {len(factor)}"
            )
    if isinstance(array, Coordinates):
        return like(_sparse_mttkrp(x, array, others, mode), x)
    inputs = [array, *others.values()]
    dtype, device = common_dtype(inputs), common_device(inputs)
    rank, modes = inputs[1].shape[1], memory_order(array)
    require(array.shape[mode] * rank * dtype.itemsize, device, _SMALLER)
    with working_on(device):
        result = torch.zeros(rank, array.shape[mode], dtype=dtype, device=device)
        if rank and all(array.shape):
            rows = [result if m == mode else to_tensor(others[m].T, dtype, device) for m in modes]
            stored = to_tensor(transposed(array, modes), dtype, device)
            result = MTTKRP.apply(modes.index(mode), precision, stored, *rows)
        return labelled_like(like(result.T.contiguous(), x), x, [mode, "component"])


def _sparse_mttkrp(
    x: Any, entries: Coordinates, others: dict[int, Array], mode: int
) -> torch.Tensor:
    given = [x, *others.values()]
    if torch.is_grad_enabled() and any(getattr(part, "requires_grad", False) for part in given):
        raise TypeError("the product of a sparse x has no gradient. Detach x and the factors")
    inputs = [entries.values, *others.values()]
    dtype, device = common_dtype(inputs), common_device(inputs)
    require(entries.shape[mode] * inputs[1].shape[1] * dtype.itemsize, device, _SMALLER)
    with working_on(device):
        indices, values = entries.place("x", dtype, device)
        rise = bool((indices[mode][1:] >= indices[mode][:-1]).all())
        if not rise and torch.are_deterministic_algorithms_enabled():
            order, rise = indices[mode].argsort(stable=True), True
            indices, values = [index[order] for index in indices], values[order]
        factors = [to_tensor(factor, dtype, device).detach() for factor in others.values()]
        places, size = [indices[m] for m in others], entries.shape[mode]
        product = sparse_mttkrp(indices[mode], places, values, factors, size, rows_rise=rise)
        return product.contiguous()


def khatri_rao(matrices: Sequence[Any]) -> Any:
    """The column-wise Kronecker product of `matrices`; the first one's row varies slowest.

    Runs where its inputs are, and returns the kind of array that the first matrix is.
    """
    matrices = _as_list(matrices, "matrices")
    if not matrices:
        raise ValueError("matrices is empty, but must have at least one matrix")
    arrays = list(_same_width(dict(enumerate(matrices)), "matrices").values())
    dtype, device = common_dtype(arrays), common_device(arrays)
    require(math.prod(map(len, arrays)) * arrays[0].shape[1] * dtype.itemsize, device, _SMALLER)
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
