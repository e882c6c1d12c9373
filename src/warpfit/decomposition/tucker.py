"""`tucker`: check the arguments, choose a start, sweep."""

from collections.abc import Callable, Sequence
from functools import partial
from os import PathLike
from typing import Any

import numpy as np
import torch

from warpfit.data.inputs import checks
from warpfit.data.inputs.checked import CheckedInput
from warpfit.data.inputs.work import likely_sweeps
from warpfit.data.operands.make import make_operand
from warpfit.data.operands.protocols import TtmOperand
from warpfit.data.operands.sparse import NO_TUCKER
from warpfit.data.storage.checkpoint import checkpoint_for
from warpfit.decomposition import options
from warpfit.decomposition.tucker_init import begin, check_init, check_ranks, resume
from warpfit.decomposition.tucker_model import TuckerModel
from warpfit.decomposition.tucker_result import as_model
from warpfit.runtime.memory import require, working_on
from warpfit.runtime.precision import Precision
from warpfit.solvers.driver import Driver, warn_of_no_convergence
from warpfit.solvers.mixed_precision import FINISHING_STEPS, rough_copy, rough_limits
from warpfit.solvers.tucker.fit import Tucker
from warpfit.solvers.tucker.hooi import Hooi
from warpfit.solvers.tucker.ranks import bases_within
from warpfit.solvers.tucker.start import Ranks
from warpfit.solvers.tucker.sweeps import Sweeper, bytes_needed

_ROUGH_ERROR = 1e-3  # for a smaller rel_error, float32 might choose other ranks
_LEAST_ERROR = 20  # times the rounding error of the products
_USUAL_SWEEPS, _SLOWER = 20, 10  # a bound, or missing cells, take so many times as long


def tucker(
    x: Any,
    rank: int | Sequence[int | None] | None = None,
    *,
    rel_error: float | None = None,
    mask: Any = None,
    nonnegative: bool | Sequence[int | str] = False,
    center: int | str | None = None,
    scale: int | str | None = None,
    init: Any = "svd",
    max_iter: int = 1000,
    tol: float = 1e-6,
    dtype: Any = None,
    precision: Precision = "highest",
    device: str | torch.device = "auto",
    max_memory: int | str | None = None,
    checkpoint: str | PathLike[str] | None = None,
    random_state: int | np.random.Generator | np.random.RandomState | None = None,
    progress: bool | None = None,
    callback: Callable[[int, float], bool | None] | None = None,
) -> TuckerModel:
    """Decompose a tensor into a small core times a factor matrix along each mode.

    The fit starts from the sequentially truncated higher-order SVD (HOSVD), and goes on by
    higher-order orthogonal iteration (HOOI). Give either the size of the core (`rank`) or the
    error that you accept (`rel_error`).

    Parameters
    ----------
    x : array or sparse tensor
        Real numbers with two or more modes. It may come from NumPy, pandas, xarray, AnnData,
        pyttb, torch or CuPy, or be a COO tensor from SciPy, torch or pydata's `sparse`, or a
        sparse matrix in any format. A memory map, an HDF5 data set or a `DTensor` that is
        sharded along one mode serves for data that is larger than the device. NaN and the
        masked cells of a `numpy.ma` array are missing; infinity is refused. The model keeps
        the mode names and labels. A sparse tensor's repeated entries add up. `x` is never
        changed.
    rank : int or sequence of int or None, default=None
        The size of the core: one number for every mode, or one for each, at most the mode's
        length. None in the sequence leaves that mode uncompressed.
    rel_error : float, default=None
        In place of `rank`: choose the ranks so that the model's relative error is at most
        this, between 0 and 1. The ranks are small, but not always the smallest that would do.
        It cannot go with missing cells, `nonnegative` or `init`.
    mask : array of the shape of `x`, default=None
        False or 0 where a cell is missing. What `x` holds there changes nothing. A mask with
        labels is put in the order of the labels of `x`. Missing cells are filled from the
        model after each sweep, so the more are missing, the more sweeps it takes. The absent
        cells of a sparse tensor count as zeros: `mask="stored"` is only for `cp`.
    nonnegative : bool or sequence of int or str, default=False
        True keeps the core and every factor non-negative. A list of modes, by number or name,
        bounds only their factors, and the core too if it has every mode. `x` itself may have
        negative values. Such a fit converges slowly and has local minima: `tol=1e-4` is often
        enough, and `init="random"` gives other starts.
    center : int or str, default=None
        A mode, by number or name. Each slice along it, such as a gene, has the mean of its
        observed cells subtracted before the fit. It cannot go with a model that is
        non-negative in every mode. It copies dense data that is not streamed.
    scale : int or str, default=None
        A mode, by number or name. Each slice along it is divided by its root mean square,
        after any centring. With the same mode for both, every slice has mean 0 and standard
        deviation 1, and a constant slice stays at zero. It copies the data as `center` does.
    init : {"svd", "random"}, model, tuple or list, default="svd"
        The start. "svd" is the truncated HOSVD. A start of your own is a Tucker model from
        warpfit, TensorLy or pyttb, a pair `(core, factors)`, or a list of factors of shape
        `(size, rank)`. Rows are matched to `x` by label where both have labels, and otherwise
        by position.
    max_iter : int, default=1000
        The most sweeps. A sweep updates each mode's factor once.
    tol : float, default=1e-6
        The fit stops when a sweep lowers the error by less than `tol` times itself, or the
        error is down to rounding. With 0, exactly `max_iter` sweeps run.
    dtype : {"float32", "float64"}, default=None
        The type of the arithmetic and of the result. None takes float64 for float64 data and
        for integers beyond 65,536, and otherwise float32. That is about twice as fast on a CPU
        or a data-centre GPU, and gains far more on an RTX card.
    precision : {"highest", "high", "fast"}, default="highest"
        The accuracy of float32 products on a GPU. "highest" is that of float32, and "high" is
        the same here. "fast" rounds products to about 1e-3, so the error stalls near that.
    device : str or torch.device, default="auto"
        "cpu", "cuda" or "cuda:N". "auto" is the device of a torch or CuPy input. Other input
        goes to the GPU if there is one, unless a CPU core would finish in the two seconds or
        so that it takes to start the GPU.
    max_memory : int or str, default=None
        The most memory to allocate, for any copy of `x` and the workspace: bytes, or a string
        such as "4GB" or "4GiB". None goes by what the device has free. Data that does
        not fit is streamed.
    checkpoint : str or path, default=None
        A file in which the fit saves its state at intervals. If it exists, the same call
        resumes from it; one of other data or settings is refused. The file stays after the
        fit. It is not a model, so `load` does not open it.
    random_state : int, numpy.random.Generator or numpy.random.RandomState, default=None
        Only `init="random"` uses it. One seed gives the same start on every device, and the
        same result on the same device.
    progress : bool, default=None
        Whether to show a progress bar. None shows one after two seconds, at a terminal or in a
        notebook.
    callback : callable, default=None
        Called as `callback(n_iter, rel_error)` after each sweep. If it returns True, the fit
        ends.

    Returns
    -------
    model : TuckerModel
        The fit. It unpacks as `core, factors = model`. These are torch or CuPy, on the device
        of `x`, for such input, and otherwise NumPy.

    Raises
    ------
    MemoryError
        If the workspace does not fit in memory. The message gives the size that is needed.

    Warns
    -----
    ConvergenceWarning
        If `max_iter` is reached and `tol` is above 0. Raise it, or go on with `init=model`.
        The class is scikit-learn's.
    UserWarning
        If a slice has no observed cell, and so gets zero loadings.

    See Also
    --------
    TuckerModel : The result, with `to_dense` and `transform`.
    cp : A decomposition into components that can be read one by one.

    Notes
    -----
    `rel_error` must be at least 2.4e-6 in float32 and 4.4e-15 in float64. Under about 1e-2 in
    float32 or 1e-6 in float64, choosing the ranks takes more time and a copy of the tensor,
    and a sparse tensor of over 4 million cells is refused. Along a mode longer than 1,024,
    only ranks up to 2,048 are tried.

    The workspace is about `rank / length` of the tensor, for the mode where that ratio is the
    second smallest. It includes a copy of the tensor if only one mode is compressed, or if a
    dense tensor has missing cells. An uncompressed mode costs its length squared, for its
    identity matrix.

    References
    ----------
    De Lathauwer, L., De Moor, B. and Vandewalle, J. (2000). On the best rank-1 and
    rank-(R1, R2, ..., RN) approximation of higher-order tensors. SIAM Journal on Matrix
    Analysis and Applications 21(4), 1324-1342. https://doi.org/10.1137/S0895479898346995

    Vannieuwenhoven, N., Vandebril, R. and Meerbergen, K. (2012). A new truncation strategy for
    the higher-order singular value decomposition. SIAM Journal on Scientific Computing 34(2),
    A1027-A1052. https://doi.org/10.1137/110836067

    Examples
    --------
    Compress a smooth tensor of 48,000 cells:

    >>> import numpy as np
    >>> import warpfit as wf
    >>> x = 1 / (1 + np.indices((40, 40, 30)).sum(0))
    >>> model = wf.tucker(x, (5, 5, 4))
    >>> core, factors = model
    >>> core.shape, [factor.shape for factor in factors]
    ((5, 5, 4), [(40, 5), (40, 5), (30, 4)])
    >>> round(model.rel_error, 3)
    0.002

    Or let it choose the ranks for an error of at most 5 %:

    >>> model = wf.tucker(x, rel_error=0.05)
    >>> model.rank, round(model.rel_error, 3)
    ((3, 3, 3), 0.017)
    """
    source = CheckedInput(x, mask)
    shape, order, group = source.shape, len(source.shape), source.shards.group
    bounded = options.nonnegative_modes(nonnegative, source.names)
    if source.stored_only:
        raise ValueError(NO_TUCKER)
    if (rank is None) == (rel_error is None):
        raise ValueError("give either rank or rel_error, and not both")
    if rel_error is None:
        ranks = check_ranks(rank, shape)
        start = check_init(init, source, ranks) or init
    else:
        rel_error = _check_bound(rel_error, bounded, init)
    max_iter, tol = checks.at_least(max_iter, "max_iter", 1), checks.non_negative(tol, "tol")
    # Ranks that are yet to be chosen are taken to be an eighth of the sizes.
    guess = [size // 8 + 1 for size in shape] if rel_error else ranks
    sweeps = likely_sweeps(max_iter, tol, _USUAL_SWEEPS * (_SLOWER if bounded else 1))
    device = source.device_for(device, max(rank or 0 for rank in guess), sweeps, _SLOWER)
    placement = source.placement(dtype, device, precision, max_memory)
    rng = group.broadcast(checks.generator(random_state))
    standard = options.standard_for(center, scale, source.names, bounded)
    saving = checkpoint_for(
        checkpoint,
        group,
        random_state,
        method="Tucker",
        shape=shape,
        rank=None if rel_error else ranks,
        rel_error=rel_error,
        nonnegative=bounded,
        center=standard.center_mode,
        scale=standard.scale_mode,
        init=init if rel_error else start,
        max_iter=max_iter,
        tol=tol,
        dtype=placement.dtype,
        precision=precision,
    )
    driver = Driver(progress, callback, saving, group)

    with working_on(device), saving.resuming():
        workspace = partial(bytes_needed, ranks=guess)
        operand = make_operand(source, saving.adopt(placement, dtype), standard, workspace)
        options.warn_of_unseen_slices(operand, source, range(order))
        if rel_error is None:
            _require_room(operand, ranks, source.home)
        rough = None
        if isinstance(init, str) and not driver.has_checkpoint and (rel_error or 1) > _ROUGH_ERROR:
            rough = rough_copy(operand, partial(workspace, operand), max_iter)
        swept, limits = (
            (rough, rough_limits(max_iter, tol)) if rough else (operand, (max_iter, tol))
        )
        sweeper: Sweeper
        if saved := saving.resumed(operand):
            sweeper, filled = resume(operand, saved["core"], saved["factors"], bounded)
        elif rel_error is None:
            sweeper, filled = begin(swept, ranks, start, bounded, rng)
        else:
            sweeper, filled = _begin_within(swept, rel_error), swept
        if rel_error is not None:
            ranks = [None if factor is None else len(factor) for factor in sweeper.factors]
            _require_room(operand, ranks, source.home)
        (history,) = driver.fit(Tucker(swept, filled, sweeper, *limits, driver.has_callback), saved)
        if rough:
            del rough, swept, filled
            sweeper, filled = resume(operand, sweeper.core, sweeper.factors, bounded)
            method = Tucker(operand, filled, sweeper, max_iter, tol, driver.has_callback)
            method.take_up(history)
            history = driver.go_on(method, FINISHING_STEPS)
        model = as_model(source, operand, sweeper, history, standard, bounded, rel_error)
    if tol > 0 and not (history.converged or driver.interrupted):
        warn_of_no_convergence("Tucker", max_iter)
    return model


def _check_bound(rel_error: Any, bounded: Sequence[int], init: Any) -> float:
    if not 0 < (bound := checks.non_negative(rel_error, "rel_error")) < 1:
        raise ValueError(f"rel_error must be between 0 and 1, not {rel_error}")
    if bounded or not (isinstance(init, str) and init == "svd"):
        raise ValueError("rel_error cannot go with nonnegative or init. Give a rank")
    return bound


def _begin_within(operand: TtmOperand, rel_error: float) -> Hooi:
    """Sweeps only lower the error from there."""
    if operand.missing:
        raise ValueError("rel_error cannot go with missing cells. Give a rank")
    if rel_error < (least := float(f"{_LEAST_ERROR * operand.noise:.1e}")):
        raise ValueError(f"rel_error must be at least {least:.1e} at this dtype and precision")
    allowed = (0.999 * rel_error - least / 2) ** 2 * operand.squared_norm
    reserve = partial(operand.budget.require, remedy="Raise rel_error, or use dtype='float32'")
    return Hooi(bases_within(operand, allowed, reserve), operand.squared_norm)


def _require_room(operand: TtmOperand, ranks: Ranks, home: torch.device | None) -> None:
    operand.budget.require(bytes_needed(operand, ranks), "Lower the ranks, or use dtype='float32'")
    cells = sum(size**2 for size, rank in zip(operand.shape, ranks, strict=True) if rank is None)
    remedy = "A mode that is left alone gets an identity matrix: give long modes a rank"
    with operand.shards.group.sharing_errors():
        require(cells * operand.dtype.itemsize, home or torch.device("cpu"), remedy)
