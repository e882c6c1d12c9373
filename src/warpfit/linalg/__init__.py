"""Solves and factorisations of many small matrices at once, as in `numpy.linalg`.

Each function takes a stack of matrices from NumPy, torch, CuPy, xarray or pandas, with any strides,
and returns the same kind of array. It runs where its torch or CuPy inputs are, and otherwise on the
CPU. Integers count as float64, and 16-bit floats as float32.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from warpfit.data.inputs.arrays import as_array, like
from warpfit.data.inputs.labels import labelled_like
from warpfit.data.inputs.wrappers import is_instance
from warpfit.linalg._autograd import call
from warpfit.ops.small_linalg.jobs import Job
from warpfit.products.dispatch import is_watched, metadata
from warpfit.products.inputs import common_device, common_dtype, strided

__all__ = ["cholesky", "det", "eigh", "inv", "slogdet", "solve", "svd"]

_DTYPES = torch.float32, torch.float64, torch.complex64, torch.complex128
_SOLVES: dict[str, Job] = {"gen": "solve", "pos": "solve_positive"}


class SlogdetResult(NamedTuple):
    sign: Any
    logabsdet: Any


class EighResult(NamedTuple):
    eigenvalues: Any
    eigenvectors: Any


class SVDResult(NamedTuple):
    U: Any
    S: Any
    Vh: Any


def _is_ready(x: Any) -> bool:
    return (
        isinstance(x, Tensor)
        and x.dtype in _DTYPES
        and (torch.compiler.is_compiling() or bool(metadata(x)))
    )


def _tensors(*inputs: Any) -> Sequence[Tensor]:
    a, b = inputs[0], inputs[-1]
    if all(map(_is_ready, inputs)) and a.dtype == b.dtype and a.device == b.device:
        return inputs
    arrays = [as_array(x, name) for x, name in zip(inputs, "ab", strict=False)]
    dtype = torch.promote_types(common_dtype(arrays), torch.float32)
    return [strided(array, dtype, common_device(arrays)) for array in arrays]


def _like(result: Tensor, a: Any, *matrix_axes: int | str | None) -> Any:
    """With the labels of a's leading axes, and of its last two that `matrix_axes` count from the
    end. A name is that of a new axis.
    """
    if isinstance(a, Tensor) or is_watched(result):  # only a tensor can carry the gradient of b
        return result
    found, leading = like(result, a), result.ndim - len(matrix_axes)
    if result.ndim == 0 and isinstance(found, np.ndarray):
        return found[()]
    is_labelled = is_instance(a, "xarray", "DataArray") or is_instance(a, "pandas", "DataFrame")
    if is_labelled and a.shape[:-2] == result.shape[:leading]:
        taken = getattr(a, "dims", ())
        new = (
            f"new_{axis}" if isinstance(axis, str) and axis in taken else axis
            for axis in matrix_axes
        )
        return labelled_like(found, a, [*range(leading), *new])
    return found


def solve(a: Any, b: Any, *, assume_a: Literal["gen", "pos"] = "gen", check: bool = True) -> Any:
    """Solve `a @ x = b` for each matrix, by Gaussian elimination.

    Parameters
    ----------
    a : array
        Real or complex matrices, of shape `(..., n, n)`.
    b : array
        Of shape `(..., n, k)`, whose leading axes broadcast with those of `a`; or one vector of
        shape `(n,)` for all. To give each matrix its own vector, pass `b[..., None]`.
    assume_a : {"gen", "pos"}, default="gen"
        "gen" takes any matrix, and pivots by rows. "pos" is faster, and is for symmetric or
        Hermitian positive definite ones, of which it reads only the lower triangle.
    check : bool, default=True
        Whether to raise if a matrix fails, which waits for the GPU. With False, it gives NaN.

    Returns
    -------
    x : array
        Of shape `(..., n, k)`, or `(..., n)` for one vector.

    Raises
    ------
    numpy.linalg.LinAlgError
        With the index of the first matrix that is singular, or under "pos" not positive definite.

    Examples
    --------
    >>> import numpy as np
    >>> import warpfit as wf
    >>> wf.linalg.solve(np.array([[[2, 0], [0, 4]], [[0, 1], [1, 0]]]), [2, 8]).tolist()
    [[1.0, 2.0], [8.0, 2.0]]
    """
    if assume_a not in _SOLVES:
        raise ValueError(f"assume_a must be 'gen' or 'pos', not {assume_a!r}")
    left, right = _tensors(a, b)
    if is_vector := right.shape == left.shape[-1:]:
        right = right[..., None]
    (x,) = call(_SOLVES[assume_a], left, right, check=check)
    return _like(x[..., 0], a, -1) if is_vector else _like(x, a, -1, "column")


def inv(a: Any, *, check: bool = True) -> Any:
    """Invert each matrix, by Gaussian elimination with pivoting.

    Parameters
    ----------
    a : array
        Real or complex matrices, of shape `(..., n, n)`.
    check : bool, default=True
        Whether to raise if a matrix fails, which waits for the GPU. With False, it gives NaN.

    Returns
    -------
    array
        The inverses, of the shape of `a`.

    Raises
    ------
    numpy.linalg.LinAlgError
        With the index of the first matrix that is singular.

    See Also
    --------
    solve : Faster and more accurate than a product with the inverse.

    Examples
    --------
    >>> import warpfit as wf
    >>> wf.linalg.inv([[[2, 0], [0, 4]], [[1, 2], [2, 4]]], check=False).tolist()
    [[[0.5, 0.0], [0.0, 0.25]], [[nan, nan], [nan, nan]]]
    """
    return _like(call("inv", *_tensors(a), check=check)[0], a, -1, -2)


def det(a: Any, *, check: bool = True) -> Any:
    """The determinant of each matrix. It is 0 for a singular one.

    Parameters
    ----------
    a : array
        Real or complex matrices, of shape `(..., n, n)`.
    check : bool, default=True
        It has no effect, since no matrix fails. The call never waits for the GPU.

    Returns
    -------
    array
        Of shape `(...)`.

    See Also
    --------
    slogdet : For determinants that are too large or too small for the type.

    Examples
    --------
    >>> import warpfit as wf
    >>> wf.linalg.det([[[2, 0], [0, 4]], [[0, 1], [1, 0]]]).tolist()
    [8.0, -1.0]
    """
    return _like(call("det", *_tensors(a))[0], a)


def slogdet(a: Any, *, check: bool = True) -> SlogdetResult:
    """The sign of each matrix's determinant, and the natural logarithm of its magnitude.

    Parameters
    ----------
    a : array
        Real or complex matrices, of shape `(..., n, n)`.
    check : bool, default=True
        It has no effect, since no matrix fails. The call never waits for the GPU.

    Returns
    -------
    sign : array
        Of shape `(...)`: ±1, or a complex number of magnitude 1. It is 0 for a singular matrix.
    logabsdet : array
        Real, of the same shape. It is −∞ for a singular matrix.

    Examples
    --------
    >>> import numpy as np
    >>> import warpfit as wf
    >>> sign, logarithm = wf.linalg.slogdet(-1e200 * np.eye(3))
    >>> float(sign), round(logarithm / np.log(10))
    (-1.0, 600)
    """
    return SlogdetResult(*[_like(part, a) for part in call("slogdet", *_tensors(a))])


def cholesky(a: Any, *, check: bool = True) -> Any:
    """The lower triangular `L` with `a = L @ L.conj().mT`, for each matrix.

    Parameters
    ----------
    a : array
        Symmetric or Hermitian positive definite matrices, of shape `(..., n, n)`. Only the lower
        triangle is read.
    check : bool, default=True
        Whether to raise if a matrix fails, which waits for the GPU. With False, it gives NaN.

    Returns
    -------
    array
        The factors, of the shape of `a`, with zeros above the diagonal.

    Raises
    ------
    numpy.linalg.LinAlgError
        With the index of the first matrix that is not positive definite.

    Examples
    --------
    >>> import warpfit as wf
    >>> wf.linalg.cholesky([[4, 2], [2, 10]]).tolist()
    [[2.0, 0.0], [1.0, 3.0]]
    """
    return _like(call("cholesky", *_tensors(a), check=check)[0], a, -2, -1)


def eigh(a: Any, *, check: bool = True) -> EighResult:
    """The eigenvalues and eigenvectors of each symmetric matrix, by Jacobi's method.

    Parameters
    ----------
    a : array
        Symmetric matrices, of shape `(..., n, n)`. Only the lower triangle is read. Hermitian ones
        go to PyTorch.
    check : bool, default=True
        Whether to raise if a matrix fails, which waits for the GPU. With False, it gives NaN.

    Returns
    -------
    eigenvalues : array
        Of shape `(..., n)`, in rising order.
    eigenvectors : array
        Of the shape of `a`. Column j belongs to eigenvalue j, and has length 1 and either sign.

    Raises
    ------
    numpy.linalg.LinAlgError
        With the index of the first matrix that has NaN or infinity.

    Examples
    --------
    >>> import warpfit as wf
    >>> wf.linalg.eigh([[2, 1], [1, 2]]).eigenvalues.round(12).tolist()
    [1.0, 3.0]
    """
    values, vectors = call("eigh", *_tensors(a), check=check)
    return EighResult(_like(values, a, "component"), _like(vectors, a, -2, "component"))


def svd(a: Any, *, check: bool = True) -> SVDResult:
    """The thin singular value decomposition of each matrix, `a = (U * S[..., None, :]) @ Vh`.

    It is NumPy's with `full_matrices=False`, by the one-sided Jacobi method.

    Parameters
    ----------
    a : array
        Matrices of shape `(..., m, n)`. Complex ones go to PyTorch.
    check : bool, default=True
        Whether to raise if a matrix fails, which waits for the GPU. With False, it gives NaN.

    Returns
    -------
    U : array
        Of shape `(..., m, k)` with `k = min(m, n)`. Its columns are orthonormal at any rank.
    S : array
        Of shape `(..., k)`, in falling order.
    Vh : array
        Of shape `(..., k, n)`, with orthonormal rows. Each pair of vectors may have either sign.

    Raises
    ------
    numpy.linalg.LinAlgError
        With the index of the first matrix that has NaN or infinity.

    Examples
    --------
    >>> import warpfit as wf
    >>> u, s, vh = wf.linalg.svd([[0, 3], [4, 0], [0, 0]])
    >>> u.shape, s.tolist(), vh.shape
    ((3, 2), [4.0, 3.0], (2, 2))
    """
    u, s, vh = call("svd", *_tensors(a), check=check)
    new = "component"
    return SVDResult(_like(u, a, -2, new), _like(s, a, new), _like(vh, a, new, -1))
