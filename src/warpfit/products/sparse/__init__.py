"""Products of two sparse matrices."""

from typing import Any

import torch

from warpfit.data.inputs.checks import at_least
from warpfit.data.inputs.sparse import sparse_like
from warpfit.ops.csr import Csr
from warpfit.ops.spgemm import blocks, multiply
from warpfit.ops.spgemm.plan import Plan
from warpfit.ops.spgemm.selection import KEEP_ALL, Selection
from warpfit.products.sparse import arithmetic
from warpfit.products.sparse.factors import Factors, as_they_are
from warpfit.products.sparse.gradients import with_gradients
from warpfit.runtime.memory import parse_budget, working_on


def _ranking(top_k: Any, threshold: Any, dtype: torch.dtype, width: int) -> Selection:
    if top_k is None and threshold is None:
        return KEEP_ALL
    if dtype.is_complex or dtype == torch.bool:
        kind = "complex" if dtype.is_complex else "boolean"
        raise TypeError(f"top_k and threshold compare real numbers, but the product is {kind}")
    if top_k is not None:
        top_k = at_least(top_k, "top_k", 1)
    if threshold is not None:
        threshold = arithmetic.threshold_in(arithmetic.working_type(dtype), threshold)
    return Selection(None, top_k if top_k and top_k < min(width, 2**31) else None, threshold)


def _product(factors: Factors, working: torch.dtype, ranking: Selection, budget: int | None) -> Csr:
    # The pattern of the blocks is a workspace whose size is not known beforehand.
    is_plain = budget is None and factors.mask is None and not ranking.compares
    if is_plain and (pair := factors.as_blocks(working)):
        return blocks.multiply(*pair)
    a, b, mask = factors.as_csr(working)
    return multiply(a, b, budget, ranking.within(mask))


def _result(c: Csr, dtype: torch.dtype, template: Any) -> Any:
    return sparse_like(
        c if c.values.dtype == dtype else c._replace(values=c.values.to(dtype)), template
    )


def spgemm(
    a: Any,
    b: Any,
    *,
    mask: Any = None,
    top_k: int | None = None,
    threshold: float | None = None,
    dtype: Any = None,
    device: str | torch.device | None = None,
    max_memory: float | str | None = None,
) -> Any:
    """Multiply two sparse matrices, and give a sparse result.

    The pattern of the product depends only on the patterns of `a` and `b`. Stored zeros count as
    entries, and entries that cancel stay as stored zeros. SciPy's `@` drops those, and so does
    `eliminate_zeros()` on the result.

    `mask`, `top_k` and `threshold` keep only some entries, and the full product is then never
    held. Together they keep, of the places in the mask, each row's `top_k` largest values that are
    above the threshold.

    Parameters
    ----------
    a : SciPy, torch or CuPy sparse matrix of shape (m, k)
        The left factor, in any format. CSR is used with no copy. Entries may be out of order, and
        repeated ones add up. Both `m` and `k` must be below 2³¹.
    b : SciPy, torch or CuPy sparse matrix of shape (k, n)
        The right factor, which may be of another library and format than `a`. `n` may be 2³¹ or
        more, if fewer than 2³¹ columns have entries. On a GPU, unsorted columns cost a sort.
    mask : SciPy, torch or CuPy sparse matrix of shape (m, n), default=None
        Keep only the entries of the product at places that `mask` stores. Its values are not read,
        so a stored zero counts: pass `mask != 0` to leave those out. An empty mask gives an empty
        result.
    top_k : int, default=None
        Keep the `top_k` largest entries of each row, or all of a shorter row. They go by value,
        not by size, so negative ones come last, and places with no entry do not compete. Ties go
        to the lower column. NaN counts as the largest value.
    threshold : float, default=None
        Keep the entries that are greater than this, and NaN. They are compared in the type that
        they are summed in.
    dtype : str, NumPy or torch type, default=None
        The type of the sums and of the result: `"float32"`, `"float64"`, `"complex64"`,
        `"complex128"`, `"int64"` or `"bool"`. `"int64"` is exact, and takes any whole numbers.
        With `"bool"`, an entry is `True` if any of its terms has two factors that are not zero.
        `None` is the common type of the inputs, where integers and booleans count as float64.
    device : str or torch.device, default=None
        Where to compute: `"cpu"`, `"cuda"`, `"cuda:N"` or `"auto"`. `None` is where the inputs
        are. `"auto"` is the same, except that it sends SciPy input to a GPU if there is one. Data
        that is already on the GPU gains most, since a large result takes longer to copy to the
        host than to compute.
    max_memory : int or str, default=None
        The most workspace, for the backward pass too, in bytes or as a size such as `"1GB"`.
        The result is not counted, nor are copies that convert, sort or move an input. To stay
        within it, a GPU works through blocks of rows, and a CPU uses fewer threads.

    Returns
    -------
    c : sparse matrix of shape (m, n)
        `a @ b` in CSR format, with sorted, unique columns. It is of the library of `a`, and on
        its device. A SciPy array gives an array, and a SciPy matrix gives a matrix. A tensor has
        gradients, which are sparse, on the pattern of each factor.

    Warns
    -----
    RuntimeWarning
        If `dtype` is `None`, and a product of integers has lost digits in float64.

    Raises
    ------
    ValueError
        If the shapes do not match, or if a matrix is malformed, as with an index out of range.
    TypeError
        If an input is not sparse, or if `top_k` or `threshold` is given for a complex or boolean
        product.
    OverflowError
        With `dtype="int64"`, if the sizes of an entry's terms add up to about 2⁶³ or more.
    MemoryError
        If `max_memory` is too small, or the result does not fit. It gives the size needed.

    See Also
    --------
    SpGEMMPlan : The same product, faster where the patterns stay and the values change.

    Notes
    -----
    By default, integers, booleans and long doubles are first converted to float64, so `True` stored
    twice is 2. torch's half types are summed in float32. The indices have 64 bits if those of any
    input do, or from 2³¹ entries on, though SciPy's `csr_matrix` narrows them where it can. Zeros
    in the DIA format are not entries. No input is changed.

    NVIDIA GPUs from Ampere on and AMD's run warpfit's kernels, and a CPU runs compiled loops on
    `torch.get_num_threads()` threads. The first call for each type compiles them, which takes some
    seconds, and they are kept on disk. Other GPUs expand and sort all products in plain PyTorch.

    Two BSR matrices whose blocks fit each other are multiplied block by block, unless `mask`,
    `top_k`, `threshold` or `max_memory` is given.

    On a GPU the order of a sum can vary, so the last bits may differ from run to run, and with them
    the choice between values that nearly tie. A call waits for the GPU, so a CUDA graph cannot
    record it.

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

    Keep one best entry of each row, as an exact integer.

    >>> wf.spgemm(edges, edges, top_k=1, dtype="int64").toarray()
    array([[0, 0, 0, 2],
           [1, 0, 0, 0],
           [1, 0, 0, 0],
           [0, 1, 0, 0]])
    """
    budget = parse_budget(max_memory)
    if dtype is None and device is None and (ready := as_they_are(a, b, mask)):
        x, y, places = ready
        ranking = _ranking(top_k, threshold, x.values.dtype, y.shape[1])
        with working_on(x.values.device):
            return sparse_like(multiply(x, y, budget, ranking.within(places)), a)

    factors = Factors(a, b, device, mask)
    kind = arithmetic.result_type(factors, dtype, a)
    ranking = _ranking(top_k, threshold, kind, factors.b.shape[1])

    def product() -> Any:
        with working_on(factors.device):
            if kind == torch.int64:
                arithmetic.check_int64(factors, budget)
            terms = factors.mapped(lambda values: values != 0) if kind == torch.bool else factors
            c = _product(terms, arithmetic.working_type(kind), ranking, budget)
            if dtype is None:
                arithmetic.warn_of_lost_digits(factors, c, ranking, budget)
            return _result(c, kind, a)

    return with_gradients(product, a, b, kind, factors.device, budget)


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
    Each call then sorts the columns of `b` to renumber them. Nor does it on a GPU if the work lies
    in a few rows, which need no preparing.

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

    _by_blocks: blocks.BlockPlan | None = None

    def __init__(self, a: Any, b: Any, *, device: str | torch.device | None = None) -> None:
        factors = Factors(a, b, device)
        working = arithmetic.working_type(arithmetic.result_type(factors, None, a))
        self._device = factors.device
        with working_on(self._device):
            self._plan = Plan(*factors.as_csr(working)[:2])
            if pair := factors.as_blocks(working):
                self._by_blocks = blocks.BlockPlan(*pair)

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
            `a @ b` in CSR format, as `spgemm` returns it, with gradients for tensors.

        Raises
        ------
        ValueError
            If a pattern is not the plan's. Every call compares them.
        """
        if (ready := as_they_are(a, b)) and a.device == self._device:
            with working_on(self._device):
                return sparse_like(self._plan(*ready[:2]), a)

        factors = Factors(a, b, self._device, is_chosen=True)
        kind = arithmetic.result_type(factors, None, a)

        def product() -> Any:
            working, c = arithmetic.working_type(kind), None
            with working_on(self._device):
                if self._by_blocks and (pair := factors.as_blocks(working)):
                    c = self._by_blocks(*pair)
                c = c or self._plan(*factors.as_csr(working)[:2])
                arithmetic.warn_of_lost_digits(factors, c, KEEP_ALL, None)
                return _result(c, kind, a)

        return with_gradients(product, a, b, kind, self._device, None)
