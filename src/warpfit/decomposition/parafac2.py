"""`parafac2`: check the arguments, fit the restarts, return the best."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from warpfit.data.inputs import checks
from warpfit.data.inputs.alignment import order_of
from warpfit.data.inputs.slices import Slices, as_slices
from warpfit.data.inputs.work import likely_sweeps
from warpfit.decomposition.cp_result import warn_if_cancelling
from warpfit.decomposition.options import init_array, init_parts
from warpfit.decomposition.parafac2_fit import Problem
from warpfit.decomposition.parafac2_model import Parafac2Model
from warpfit.ops.ragged.runs import Runs
from warpfit.runtime.memory import working_on
from warpfit.runtime.precision import Precision
from warpfit.solvers.als.start import Start
from warpfit.solvers.driver import Driver, warn_of_no_convergence
from warpfit.solvers.parafac2.fit import search
from warpfit.solvers.parafac2.slices import Projected


def _given_start(init: Any, slices: Slices, rank: int) -> Start | None:
    """Its projections are not needed: they follow from the rest."""
    if (parts := init_parts(init, "weights")) is None:
        return None
    has_weights = len(parts) > 1 and isinstance(parts[1], (list, tuple)) and len(parts[1]) == 3
    weights, factors = parts[:2] if has_weights else (None, parts)
    if len(factors) != 3:
        raise ValueError(f"init must have the three factors a, b and c, not {len(factors)}")
    sizes, rows = (len(slices.sizes), rank, slices.matrix.shape[1]), []
    for mode, (name, factor) in enumerate(zip("abc", factors, strict=True)):
        own = init_array(factor, f"init's factor {name}", (sizes[mode], rank))
        labels = None if mode == 1 else getattr(init, "labels", [None] * 3)[mode]
        order = order_of(labels, slices.labels[mode], f"init's factor {name}", may_be_new=True)
        rows.append((own if order is None else own[order]).T)
    return Start(
        init_array([1] * rank if weights is None else weights, "init's weights", (rank,)), rows
    )


def parafac2(
    slices: Any,
    rank: int,
    *,
    groups: Any = None,
    n_init: int = 1,
    ridge: float = 0,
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
    random_state: int | np.random.Generator | np.random.RandomState | None = None,
    progress: bool | None = None,
    callback: Callable[[int, float], bool | None] | None = None,
) -> Parafac2Model:
    """Decompose matrices that share their columns, but not their rows.

    Each slice, such as a patient's visits or a sample's cells, is fitted as
    `projections[k] @ b @ diag(weights * a[k]) @ c.T`. So `a` says how much of each component a
    slice has, and `c` what the component is. Its profile along the rows may differ from slice to
    slice, as long as the profiles keep the same angles between them. The fit finds a local
    minimum, so use several starts (`n_init`) on real data.

    Parameters
    ----------
    slices : list or dict of matrices, one matrix, or an array of three modes
        Matrices of real numbers with the same columns, and at least `rank` rows each. They may be
        dense or sparse, and of any kind that `cp` takes. A dict's keys label the slices, and
        labelled columns may come in any order. One matrix or AnnData needs `groups`. Of an array
        of slices × rows × columns, rows that are all NaN are padding. No other cell may be missing.
    rank : int
        The number of components. `select_rank` helps to choose it.
    groups : array or str, default=None
        For one matrix, the slice that each row belongs to; or the name of a column of a DataFrame
        or of an AnnData's `obs` that says so. If each slice's rows lie together, the slices keep
        their order. Otherwise they are sorted, and the matrix is copied.
    n_init : int, default=1
        The number of starts. They are fitted side by side, sharing each pass over the data, and
        the best is returned.
    ridge : float, default=0
        Adds `ridge * sum(weights**2)` to the squared error. It has no unit: 1e-3 is mild.
    nonnegative : bool or sequence of int or str, default=False
        True keeps `a` and `c` non-negative. A list bounds only some: "a" or 0, and "c" or 2.
        Bounding `a` is advised where a slice cannot have less than none of a component.
    center : int or str, default=None
        2, or the name of the columns' mode, subtracts each column's mean over all slices. It
        copies dense data that is not streamed.
    scale : int or str, default=None
        The same then divides each column by its root mean square.
    init : {"svd", "random"}, model, tuple or list, default="svd"
        The first start; any others are random. "svd" is the best of a few fits within the span of
        the columns' leading singular vectors, which need no pass over the data. A start of your
        own is a PARAFAC2 model from warpfit or TensorLy, or the list `[a, b, c]`.
    max_iter : int, default=1000
        The most sweeps. A sweep updates `a`, `b`, `c` and the projections once.
    tol : float, default=1e-6
        Every six sweeps, the fit stops if its error fell by less than `tol` times itself per
        sweep, or is down to rounding. With 0, exactly `max_iter` sweeps run.
    dtype : {"float32", "float64"}, default=None
        The type of the products with the data, and of the result, as in `cp`. The projections are
        always found in float64.
    precision : {"highest", "high", "fast"}, default="highest"
        The accuracy of float32 products on a GPU, as in `cp`.
    device : str or torch.device, default="auto"
        "cpu", "cuda" or "cuda:N". "auto" is the device of a torch or CuPy input. Other input
        goes to the GPU if there is one, unless the job is small.
    max_memory : int or str, default=None
        The most memory to allocate on the device: bytes, or a string such as "4GB". Data that does
        not fit is streamed, and starts that do not fit together run in groups. A list of slices is
        first copied end to end where it lies, which this does not count.
    random_state : int, numpy.random.Generator or numpy.random.RandomState, default=None
        One seed gives the same starts on every device, and the same result on the same device.
    progress : bool, default=None
        Whether to show a progress bar. None shows one after two seconds, at a terminal or in a
        notebook.
    callback : callable, default=None
        Called as `callback(n_iter, rel_error)` at each test of convergence. If it returns True,
        the fit ends.

    Returns
    -------
    model : Parafac2Model
        The best fit. It unpacks as `weights, (a, b, c), projections = model`.

    Raises
    ------
    MemoryError
        If even one start does not fit in memory. The message gives the size that is needed.

    Warns
    -----
    ConvergenceWarning
        If `max_iter` is reached and `tol` is above 0.
    UserWarning
        If the model is degenerate, with large components that cancel each other.

    See Also
    --------
    Parafac2Model : The result, with `loadings`, `to_dense` and `transform`.
    cp : The stricter model, for slices whose rows are the same.

    Notes
    -----
    A sweep reads the data twice. Beside it, each start holds a few numbers for every row and
    component. Above rank 32, a GPU takes a slower path. There are no checkpoints or shards.

    With fewer than four slices, different components can fit equally well. Compare starts, and
    bound `a` and `c` if the data allows it.

    References
    ----------
    Kiers, H. A. L., ten Berge, J. M. F. and Bro, R. (1999). PARAFAC2, part I. A direct fitting
    algorithm for the PARAFAC2 model. Journal of Chemometrics 13(3-4), 275-294.

    Examples
    --------
    Eight samples have the same two components, but from 10 to 17 rows:

    >>> import numpy as np
    >>> import warpfit as wf
    >>> rng = np.random.default_rng(0)
    >>> a, c = rng.uniform(0.2, 1, (8, 2)), rng.normal(size=(15, 2))
    >>> profiles = [np.linalg.qr(rng.normal(size=(rows, 2)))[0] for rows in range(10, 18)]
    >>> slices = [profile * own @ c.T for profile, own in zip(profiles, a)]
    >>> model = wf.parafac2(slices, 2, n_init=4, random_state=0)
    >>> round(model.rel_error, 3), model.shape
    (0.0, (8, 108, 15))
    >>> round(wf.match(model, [a, np.eye(2), c], modes=[0, 2]).score, 3)
    1.0
    """
    rank, n_init = checks.at_least(rank, "rank", 1), checks.starts(n_init)
    (found := as_slices(slices, groups)).require_rank(rank)
    problem = Problem.of(found, nonnegative, center, scale, ridge, max_iter, tol)
    start, rng = _given_start(init, found, rank) or init, checks.generator(random_state)
    chosen = found.matrix.device_for(device, rank, n_init * likely_sweeps(max_iter, tol))
    placement, driver = (
        found.matrix.placement(dtype, chosen, precision, max_memory),
        Driver(progress, callback),
    )
    settings = replace(problem.settings, has_callback=driver.has_callback)
    with working_on(chosen):
        data = Projected(problem.matrix(placement, rank, start), Runs(found.sizes, chosen), rank)
        fits = search(data, n_init, start, settings, rng, driver)
        model = problem.model(data, fits)
        warn_if_cancelling(data, fits[0], "PARAFAC2")
    if tol > 0 and not (model.converged or driver.interrupted):
        warn_of_no_convergence("PARAFAC2", max_iter)
    return model
