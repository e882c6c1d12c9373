"""Products of two sparse matrices."""

from typing import Any

import torch

from warpfit.data.inputs.sparse import Stored, as_sparse, sparse_like, to_csr
from warpfit.ops.csr import Csr
from warpfit.ops.spgemm import multiply
from warpfit.ops.spgemm.plan import Plan
from warpfit.products.inputs import common_device, common_dtype
from warpfit.runtime.device import choose_device
from warpfit.runtime.memory import parse_budget, working_on

_HALVES = (torch.float16, torch.bfloat16)


def _stored(a: Any, b: Any) -> tuple[Stored, Stored]:
    x = as_sparse(a, "a")
    y = x if b is a else as_sparse(b, "b")
    if x.shape[1] != y.shape[0]:
        raise ValueError(
            f"a has {x.shape[1]} columns, but b has {y.shape[0]} rows: the shapes {x.shape} and "
            f"{y.shape} cannot be multiplied"
        )
    if max(x.shape) >= 2**31:
        raise ValueError(f"a must have fewer than 2**31 rows and columns, but has shape {x.shape}")
    return x, y


def _device(requested: str | torch.device | None, x: Stored, y: Stored) -> torch.device:
    if requested is not None and requested != "auto":
        return choose_device(requested)
    home = common_device([x.values, y.values])
    placed = isinstance(x.values, torch.Tensor) or isinstance(y.values, torch.Tensor)
    return home if requested is None else choose_device("auto", home if placed else None)


def _operands(x: Stored, y: Stored, device: torch.device) -> tuple[Csr, Csr, torch.dtype]:
    """Both as CSR of one type, and the type of their product."""
    dtype = common_dtype([x.values, y.values])
    working = torch.float32 if dtype in _HALVES else dtype
    index = torch.promote_types(x.index_type, y.index_type)
    a = to_csr(x, "a", working, index, device)
    b = a if y is x else to_csr(y, "b", working, index, device)
    if a.pointers.dtype != b.pointers.dtype:  # one had more entries than its indices could count
        a, b = a.indexed_by(torch.int64), b.indexed_by(torch.int64)
    return a, b, dtype


def _result(c: Csr, dtype: torch.dtype, template: Any) -> Any:
    if dtype in _HALVES and isinstance(template, torch.Tensor):
        c = c._replace(values=c.values.to(dtype))
    return sparse_like(c, template)


def spgemm(
    a: Any,
    b: Any,
    *,
    device: str | torch.device | None = None,
    max_memory: float | str | None = None,
) -> Any:
    """Multiply two sparse matrices, and give a sparse result.

    The pattern of the result depends only on the patterns of `a` and `b`. Stored zeros count as
    entries, and entries that cancel stay as stored zeros. SciPy's `@` drops those, and so does
    `eliminate_zeros()` on the result.

    Parameters
    ----------
    a : SciPy, torch or CuPy sparse matrix of shape (m, k)
        The left factor, in any format. CSR is used with no copy. Entries may be out of order, and
        repeated ones add up. Both `m` and `k` must be below 2³¹.
    b : SciPy, torch or CuPy sparse matrix of shape (k, n)
        The right factor, which may be of another library and format than `a`. `n` may be 2³¹ or
        more, if fewer than 2³¹ columns have entries. On a GPU, unsorted columns cost a sort.
    device : str or torch.device, default=None
        Where to compute: `"cpu"`, `"cuda"`, `"cuda:N"` or `"auto"`. `None` is where the inputs
        are. `"auto"` is the same, except that it sends SciPy input to a GPU if there is one. Data
        that is already on the GPU gains most, since a large result takes longer to copy to the
        host than to compute.
    max_memory : int or str, default=None
        The most workspace, in bytes or as a size such as `"1GB"`. The result is not counted, nor
        are copies that convert, sort or move an input. To stay within it, a GPU works through
        blocks of rows, for which 20 KB is enough, and a CPU uses fewer threads.

    Returns
    -------
    c : sparse matrix of shape (m, n)
        `a @ b` in CSR format, with sorted, unique columns. It is of the library of `a`, and on
        its device. A SciPy array gives an array, and a SciPy matrix gives a matrix.

    Raises
    ------
    ValueError
        If the shapes do not match, or if a matrix is malformed, as with an index out of range.
    TypeError
        If an input is not sparse, or is a tensor that requires a gradient.
    MemoryError
        If `max_memory` is too small, or the result does not fit. It gives the size needed.

    See Also
    --------
    SpGEMMPlan : The same product, faster where the patterns stay and the values change.

    Notes
    -----
    The values have the common type of the inputs: float32, float64, complex64 or complex128.
    Integers, booleans and long doubles are first converted to float64, so `True` stored twice is
    2. torch's half types are summed in float32. The indices have 64 bits if those of either input
    do, or from 2³¹ entries on, though SciPy's `csr_matrix` narrows them where it can. Zeros in the
    DIA format are not entries. No input is changed.

    NVIDIA GPUs from Ampere on and AMD's run warpfit's kernels, and a CPU runs compiled loops on
    `torch.get_num_threads()` threads. The first call for each type compiles them, which takes some
    seconds, and they are kept on disk. Other GPUs expand and sort all products in plain PyTorch.

    The workspace is 16 bytes for each row of `a` on a GPU, and a dense row of the result for each
    thread on a CPU. Plain PyTorch takes up to 1 GB of products, and a second copy of the result.

    On a GPU the order of a sum can vary, so the last bits may differ from run to run. A call waits
    for the GPU, so a CUDA graph cannot record it. One block of threads computes each row, so a
    product whose work lies in a few rows does not fill the GPU.

    References
    ----------
    Guo et al. (2024). Optimizing sparse general matrix–matrix multiplication for DCUs.

    Examples
    --------
    Count the paths of two edges between the nodes of a directed graph.

    >>> import scipy.sparse
    >>> import warpfit as wf
    >>> edges = scipy.sparse.csr_array([[0, 1, 1, 0], [0, 0, 0, 1], [0, 0, 0, 1], [1, 0, 0, 0]])
    >>> wf.spgemm(edges, edges).toarray()
    array([[0., 0., 0., 2.],
           [1., 0., 0., 0.],
           [1., 0., 0., 0.],
           [0., 1., 1., 0.]])
    """
    budget = parse_budget(max_memory)
    x, y = _stored(a, b)
    chosen = _device(device, x, y)
    with working_on(chosen):
        left, right, dtype = _operands(x, y, chosen)
        return _result(multiply(left, right, budget), dtype, a)


class SpGEMMPlan:
    """A sparse product that is prepared once, for matrices that change only in their values.

    The plan computes `a @ b`, and keeps copies of the patterns of `a`, `b` and the result. Then
    `plan(a2, b2)` returns what `spgemm(a2, b2)` would, but sooner, since it need not work out the
    result's pattern again.

    Parameters
    ----------
    a : SciPy, torch or CuPy sparse matrix of shape (m, k)
        A left factor with the pattern that later calls will have. It is read as in `spgemm`.
    b : SciPy, torch or CuPy sparse matrix of shape (k, n)
        The same for the right factor.
    device : str or torch.device, default=None
        Where to compute, for every call: `"cpu"`, `"cuda"`, `"cuda:N"` or `"auto"`. `None` is
        where `a` and `b` are. `"auto"` is the same, except that it sends SciPy input to a GPU if
        there is one.

    See Also
    --------
    spgemm : A single product, with the rules for types and formats.

    Notes
    -----
    The width of the indices, and on a CPU the number of threads, stay as they were when the plan
    was made.

    A plan saves nothing if `b` has over 2²² columns and fewer entries than a quarter of them.
    Each call then sorts the columns of `b` to renumber them.

    Examples
    --------
    >>> import scipy.sparse
    >>> import warpfit as wf
    >>> a = scipy.sparse.csr_array([[1.0, 2.0], [0.0, 3.0]])
    >>> plan = wf.SpGEMMPlan(a, a)
    >>> plan(2 * a, a).toarray()
    array([[ 2., 16.],
           [ 0., 18.]])
    """

    def __init__(self, a: Any, b: Any, *, device: str | torch.device | None = None) -> None:
        x, y = _stored(a, b)
        self._device = _device(device, x, y)
        with working_on(self._device):
            self._plan = Plan(*_operands(x, y, self._device)[:2])

    def __call__(self, a: Any, b: Any) -> Any:
        """Multiply two matrices that have the plan's patterns.

        Their values may be of another type than the plan's, and they may be in another format or
        order. Sorted CSR is the fastest.

        Parameters
        ----------
        a : SciPy, torch or CuPy sparse matrix of shape (m, k)
            The left factor. It must store the same places as the plan's, even where it is zero.
        b : SciPy, torch or CuPy sparse matrix of shape (k, n)
            The same for the right factor.

        Returns
        -------
        c : sparse matrix of shape (m, n)
            `a @ b` in CSR format, as `spgemm` returns it.

        Raises
        ------
        ValueError
            If a pattern is not the plan's. Every call compares them.
        """
        x, y = _stored(a, b)
        with working_on(self._device):
            left, right, dtype = _operands(x, y, self._device)
            return _result(self._plan(left, right), dtype, a)
