"""`cp`: check the arguments, fit the restarts, return the best."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any

import numpy as np
import torch

from warpfit.constraints import Constraint
from warpfit.data.inputs import checks
from warpfit.data.inputs.checked import CheckedInput
from warpfit.data.inputs.labels import mode_set
from warpfit.data.operands.make import make_operand
from warpfit.data.storage.checkpoint import checkpoint_for
from warpfit.decomposition.cp_init import check_fixed, check_init, update_order
from warpfit.decomposition.cp_model import CPModel
from warpfit.decomposition.cp_result import as_model, warn_if_degenerate
from warpfit.decomposition.objective import Objective, is_poisson
from warpfit.runtime.memory import working_on
from warpfit.runtime.precision import Precision
from warpfit.solvers.als.search import least_workspace, search
from warpfit.solvers.driver import Driver, warn_of_no_convergence
from warpfit.solvers.poisson import search as poisson
from warpfit.solvers.poisson.counts import Counts


def cp(
    x: Any,
    rank: int,
    *,
    loss: str = "squared",
    constraints: Mapping[Any, Constraint] | None = None,
    n_init: int = 1,
    ridge: float = 0,
    fixed_modes: Sequence[int | str] = (),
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
) -> CPModel:
    """Decompose a tensor into a sum of weighted outer products.

    This is the CP (CANDECOMP/PARAFAC) decomposition, fitted by alternating least squares
    (ALS). For three modes it is `x[i, j, k] ≈ sum(weights * a[i] * b[j] * c[k])`, where the
    factors `a`, `b` and `c` have a column for each component. ALS finds a local minimum, so
    use several starts (`n_init`) on real data.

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
    rank : int
        The number of components. `select_rank` helps to choose it.
    loss : {"squared", "poisson"}, default="squared"
        "poisson" is for counts, above all low ones: it finds the model under which they are
        likeliest. `x` must not be negative, and every factor is non-negative. It takes no
        `constraints`, `ridge`, `center` or `scale`.
    constraints : dict, default=None
        For a mode's number or name, one of `Unimodal()`, `L1(strength)` and `Smooth(strength)`
        from `warpfit.constraints`. The mode may be `nonnegative` too, but not fixed or sharded.
    n_init : int, default=1
        The number of starts, up to 1,000,000. They are fitted side by side, sharing each pass
        over `x`, and the best is returned.
    ridge : float, default=0
        The fit minimises `‖x - model‖² + ridge * sum(weights**2)`. The penalty has no unit:
        1e-3 is mild, and 1 halves the weights. With missing cells it is multiplied by the
        share of the cells that are observed. With 0, the fit may still choose one: see Notes.
    fixed_modes : sequence of int or str, default=()
        Modes, by number or name, whose factors stay exactly as `init` has them. The components
        then keep their order, and the first free mode takes the signs.
    mask : array of the shape of `x`, or "stored", default=None
        False or 0 where a cell is missing. What `x` holds there changes nothing. A mask with
        labels is put in the order of the labels of `x`. The absent cells of a sparse tensor
        count as zeros, unless `mask="stored"`, which makes them missing.
    nonnegative : bool or sequence of int or str, default=False
        True keeps every factor non-negative. A list of modes, by number or name, bounds only
        their factors. `x` itself may have negative values. A column of a start that has both
        signs is replaced by its larger one-signed part.
    center : int or str, default=None
        A mode, by number or name. Each slice along it, such as a gene, has the mean of its
        observed cells subtracted before the fit. It cannot go with a model that is
        non-negative in every mode. It copies dense data that is not streamed.
    scale : int or str, default=None
        A mode, by number or name. Each slice along it is divided by its root mean square,
        after any centring. With the same mode for both, every slice has mean 0 and standard
        deviation 1, and a constant slice stays at zero. It copies the data as `center` does.
    init : {"svd", "random"}, model, tuple or list, default="svd"
        The first start; any others are random. "svd" takes each mode's leading singular
        vectors. A start of your own is a CP model from warpfit, TensorLy or pyttb, a pair
        `(weights, factors)`, or a list of factors of shape `(size, rank)`. Rows are matched to
        `x` by label where both have labels, and otherwise by position. Pass `tuple(model)` to
        ignore a model's labels.
    max_iter : int, default=1000
        The most sweeps, on a sketch (see Notes) and on `x` together. A sweep updates each mode's
        factor once.
    tol : float, default=1e-6
        Every six sweeps, the fit stops if its error fell by less than `tol` times itself per
        sweep, or is down to rounding. With `ridge`, the test is on the root of the penalised
        loss, and so it is under `L1` and `Smooth`. A Poisson fit tests the root of its
        deviance, every ten sweeps. With 0, exactly `max_iter` sweeps run, all on `x`.
    dtype : {"float32", "float64"}, default=None
        The type of the arithmetic and of the result. None takes float64 for float64 data and
        for integers beyond 65,536, and otherwise float32. That is about twice as fast on a CPU
        or a data-centre GPU, and gains far more on an RTX card.
    precision : {"highest", "high", "fast"}, default="highest"
        The accuracy of float32 products on a GPU. "highest" is that of float32, and "high" is
        the same here. "fast" rounds products to about 1e-3, so the error stalls near that.
        It gains little unless `rank * n_init` is above about 64.
    device : str or torch.device, default="auto"
        "cpu", "cuda" or "cuda:N". "auto" is the device of a torch or CuPy input. Other input
        goes to the GPU if there is one, unless a CPU core would finish in the two seconds or
        so that it takes to start the GPU.
    max_memory : int or str, default=None
        The most memory to allocate, for any copy of `x` and the workspace: bytes, or a string
        such as "4GB" or "4GiB". None goes by what the device has free. Data that does
        not fit is streamed, and starts that do not fit together run in groups.
    checkpoint : str or path, default=None
        A file in which the fit saves its state at intervals. If it exists, the same call
        resumes from it; one of other data or settings is refused. The file stays after the
        fit. It is not a model, so `load` does not open it.
    random_state : int, numpy.random.Generator or numpy.random.RandomState, default=None
        One seed gives the same starts on every device, and the same result on the same device.
        `init="svd"` uses it only to pad a mode that has fewer than `rank` singular vectors.
    progress : bool, default=None
        Whether to show a progress bar. None shows one after two seconds, at a terminal or in a
        notebook.
    callback : callable, default=None
        Called as `callback(n_iter, rel_error)` at each test of convergence, with the lowest
        error so far, or for a Poisson fit the lowest deviance. If it returns True, the fit ends.

    Returns
    -------
    model : CPModel
        The best fit. It unpacks as `weights, factors = model`. These are torch or CuPy, on the
        device of `x`, for such input, and otherwise NumPy.

    Raises
    ------
    MemoryError
        If even one start does not fit in memory. The message gives the size that is needed.

    Warns
    -----
    ConvergenceWarning
        If `max_iter` is reached and `tol` is above 0. Raise it, or go on with `init=model`.
        The class is scikit-learn's.
    UserWarning
        If the model is degenerate, with large components that cancel each other: set `ridge`
        or `nonnegative`, or lower the rank. Also if it is over twice as large in the missing
        cells as the data, and if a slice has no observed cell and so gets zero loadings.

    See Also
    --------
    CPModel : The result, with `to_dense` and `transform`.
    select_rank : Compare ranks by held-out error and stability.
    tucker : A decomposition with a core and a rank for each mode.
    parafac2 : The same for slices that differ in their rows.

    Notes
    -----
    A large dense tensor is first compressed to a sketch, if that should save time and loses only
    noise. All starts are fitted to the sketch, and the best is polished on `x` until it converges
    there. This is not done with missing cells, constraints, a start of your own, or `tol=0`.

    Where most cells are missing, a component can grow without bound in them. So if the model's
    root mean square over all cells is more than 1.1 times that of the observed data, a ridge
    in proportion to the noise is tried. If it shrinks the model by a quarter or more, the fit
    is repeated under a ridge, which `model.ridge` reports. This is not done if you give
    `ridge`, a start of your own, or `tol=0`.

    A contiguous array of the working type is used in place on its own device, and other arrays
    are copied once. The workspace is about `rank * n_init / (length of a mode)` of the tensor,
    plus a few copies of the factors. With missing cells, a GPU takes a slower path above
    rank 64.

    A Poisson fit makes multiplicative updates with momentum. A sweep reads the data once for each
    mode; of sparse data, only the entries. On a GPU, dense data with a `mask` is copied once more
    if there is room, and otherwise takes a slower path.

    Unlike TensorLy's `parafac`, the factors are always normalised and sorted by weight, `tol`
    is relative to the error, and `ridge` is not on the scale of `l2_reg`.

    References
    ----------
    Kolda, T. G. and Bader, B. W. (2009). Tensor decompositions and applications. SIAM Review
    51(3), 455-500. https://doi.org/10.1137/07070111X

    Chi, E. C. and Kolda, T. G. (2012). On tensors, sparsity, and nonnegative factorizations. SIAM
    Journal on Matrix Analysis and Applications 33(4), 1272-1299. https://doi.org/10.1137/110859063

    Examples
    --------
    Recover a tensor of rank 3 from data with 10 % noise:

    >>> import numpy as np
    >>> import warpfit as wf
    >>> rng = np.random.default_rng(0)
    >>> clean = np.einsum("ir,jr,kr->ijk", *rng.normal(size=(3, 20, 3)))
    >>> x = clean + rng.normal(0, 0.1 * clean.std(), clean.shape)
    >>> model = wf.cp(x, 3, n_init=4, random_state=0)
    >>> weights, factors = model
    >>> [factor.shape for factor in factors]
    [(20, 3), (20, 3), (20, 3)]
    >>> round(model.rel_error, 2)
    0.1

    Hide a third of the cells, and predict them from the others:

    >>> observed = rng.random(clean.shape) > 1 / 3
    >>> model = wf.cp(clean, 3, mask=observed, random_state=0)
    >>> np.allclose(model.to_dense()[~observed], clean[~observed], atol=1e-3)
    True
    """
    source = CheckedInput(x, mask, signed=not is_poisson(loss))
    shape, group = source.shape, source.shards.group
    rank, n_init = checks.at_least(rank, "rank", 1), checks.starts(n_init)
    objective = Objective.of(source, loss, nonnegative, constraints, ridge, center, scale)
    fixed = mode_set(fixed_modes, source.names, "fixed_modes")
    max_iter, tol = checks.at_least(max_iter, "max_iter", 1), checks.non_negative(tol, "tol")
    rng, standard = group.broadcast(checks.generator(random_state)), objective.standard
    device = source.device_for(device, rank, n_init * objective.likely_sweeps(max_iter, tol))
    placement = source.placement(dtype, device, precision, max_memory)

    with working_on(device):
        given = check_init(init, source, rank, fixed)
        start, modes = given or init, update_order(shape, fixed, given)
        check_fixed(given, fixed, objective)
        saving = checkpoint_for(
            checkpoint,
            group,
            random_state,
            method="Poisson CP" if objective.poisson else "CP",
            shape=shape,
            rank=rank,
            n_init=n_init,
            ridge=objective.ridge,
            fixed_modes=sorted(fixed),
            nonnegative=objective.bounded,
            constraints=objective.constraints or None,
            center=standard.center_mode,
            scale=standard.scale_mode,
            init=start,
            max_iter=max_iter,
            tol=tol,
            dtype=placement.dtype,
            precision=precision,
        )
        driver = Driver(progress, callback, saving, group)
        settings = objective.settings(modes, max_iter, tol, driver.has_callback)
        least = poisson.least_workspace if objective.poisson else least_workspace
        workspace = partial(least, rank=rank, init=start, settings=settings)
        operand = make_operand(source, saving.adopt(placement, dtype), standard, workspace)
        settings = objective.for_data(operand, source, settings)
        with saving.resuming():
            if objective.poisson:
                fits = poisson.search(Counts(operand), rank, n_init, start, settings, rng, driver)
            else:
                fits, used = search(operand, rank, n_init, start, settings, rng, driver)
                settings = replace(settings, ridge=used)
        model = as_model(source, operand, fits, settings, given, objective)
        warn_if_degenerate(operand, fits[0], objective)
    if tol > 0 and not (model.converged or driver.interrupted):
        warn_of_no_convergence("CP", max_iter)
    return model
