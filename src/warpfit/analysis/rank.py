"""`select_rank`: check the arguments, compare the ranks, return the choice and the models."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch

from warpfit.analysis.rank_rule import recommended
from warpfit.analysis.rank_table import compared
from warpfit.data.inputs import checks
from warpfit.data.inputs.checked import CheckedInput
from warpfit.data.inputs.work import likely_sweeps
from warpfit.data.operands.dense import DenseOperand
from warpfit.data.operands.make import make_operand
from warpfit.data.operands.make.sparse import densified
from warpfit.decomposition import options
from warpfit.decomposition.cp_init import update_order
from warpfit.decomposition.cp_model import CPModel
from warpfit.decomposition.cp_result import as_model, warn_if_degenerate
from warpfit.runtime.memory import working_on
from warpfit.runtime.precision import Precision
from warpfit.solvers.als.folds import Folds
from warpfit.solvers.als.search import completed, least_workspace
from warpfit.solvers.als.settings import Settings
from warpfit.solvers.als.state import State
from warpfit.solvers.als.updates import updates_for
from warpfit.solvers.driver import Driver, warn_of_no_convergence
from warpfit.solvers.mixed_precision import LEAST_ERROR, rough_copy

_MOST_FOLDS = 100
_Comparison = tuple[pd.DataFrame, dict[int, list[State]]]


@dataclass(eq=False, repr=False)
class RankChoice:
    """The result of `select_rank`: a recommended rank, its evidence, and the models.

    Printing it shows the table and the reason.

    Attributes
    ----------
    rank : int
        The recommended rank.
    reason : str
        Why it is recommended, and any doubt about it, in a few sentences.
    table : pandas.DataFrame
        A row for each rank, indexed by the rank, with these columns:

        - `train_error`: the relative error of that rank's model in `models`.
        - `held_out_error`: the relative error over all cells, each predicted by the best start
          of the fold that held it out.
        - `stability`: the median congruence of the other starts with the best one, at most 1.
          The congruence of two components is the absolute product of their cosines in each
          mode. That of two fits is the mean over their matched components.
        - `core_consistency`: Bro and Kiers's diagnostic, up to 100. It takes no part in the
          recommendation. It is NaN for a matrix, and is absent for NMF.
    models : dict of int to CPModel or NMF
        For each rank, the best of the starts that were fitted to all the data.

    See Also
    --------
    select_rank : Make one.
    plot.rank_choice : Draw the table.

    Examples
    --------
    >>> import numpy as np
    >>> import warpfit as wf
    >>> rng = np.random.default_rng(0)
    >>> x = np.einsum("ir,jr,kr->ijk", *rng.normal(size=(3, 12, 2)))
    >>> x += rng.normal(0, 0.1, x.shape)
    >>> choice = wf.select_rank(x, [1, 2], n_init=4, random_state=0)
    >>> choice.table["held_out_error"].round(2).to_dict()
    {1: 0.65, 2: 0.09}
    >>> choice.models[choice.rank].shape
    (12, 12, 12)
    """

    rank: int
    reason: str
    table: pd.DataFrame
    models: dict[int, Any]

    def __repr__(self) -> str:
        return f"{self.table.to_string(float_format='{:.4g}'.format)}\n{self.reason}"


def _cross_validated(
    whole: DenseOperand,
    ranks: list[int],
    n_init: int,
    n_folds: int,
    settings: Settings,
    rng: np.random.Generator,
    progress: bool | None,
) -> _Comparison:
    """On a rough copy, if that pays and fits, and its rounding hides no component."""

    def on(swept: DenseOperand, stage: Settings, rng: np.random.Generator) -> _Comparison:
        folds = Folds(swept, n_folds, rng)
        return compared(folds, ranks, rng.integers(2**63, size=n_init).tolist(), stage, progress)

    workspace = partial(least_workspace, whole, ranks[-1], "random", settings)
    if rough := rough_copy(whole, workspace, settings.max_iter):
        unused = deepcopy(rng)
        with suppress(MemoryError):
            table, fits = on(rough, settings.rough, rng)
            if table["train_error"].min() >= LEAST_ERROR:
                return table, fits
            del fits
        del rough
        rng = unused
    return on(whole, settings, rng)


def select_rank(
    x: Any,
    ranks: Iterable[int],
    *,
    model: str = "cp",
    n_init: int = 10,
    n_folds: int = 3,
    mask: Any = None,
    nonnegative: bool | Sequence[int | str] = False,
    center: int | str | None = None,
    scale: int | str | None = None,
    ridge: float = 0,
    max_iter: int = 1000,
    tol: float = 1e-6,
    dtype: Any = None,
    precision: Precision = "highest",
    device: str | torch.device = "auto",
    max_memory: int | str | None = None,
    random_state: Any = None,
    progress: bool | None = None,
) -> RankChoice:
    """Compare ranks by cross-validation and by stability, and recommend one.

    Every rank is fitted from `n_init` random starts, to all the data and to each of `n_folds`
    training sets. The fits run side by side. The result has the recommendation, the table that
    it rests on, and the best model of each rank.

    Parameters
    ----------
    x : array or sparse tensor
        Real numbers with two or more modes longer than 1, from NumPy, SciPy, pandas, xarray,
        AnnData, pyttb, torch or CuPy. NaN and the masked cells of a `numpy.ma` array are
        missing. It is held dense and whole: it is neither streamed nor sharded.
    ranks : iterable of int
        The ranks to compare, such as `range(1, 9)`; at most 1,000 of them. For a matrix, those
        above its shorter side are left out.
    model : {"cp", "nmf"}, default="cp"
        The kind of model. "nmf" is for a non-negative matrix of samples × features, under the
        squared error. It takes no `mask`, `center`, `scale` or `ridge`.
    n_init : int, default=10
        The number of random starts for each rank and fold; at least 2.
    n_folds : int, default=3
        The number of parts, from 2 to 100, that are held out in turn. A part consists of whole
        fibres along the shortest mode, or of single cells for a matrix.
    mask : array of the shape of `x`, or "stored", default=None
        False or 0 where a cell is missing. The absent cells of a sparse tensor count as zeros,
        unless `mask="stored"`, which makes them missing.
    nonnegative : bool or sequence of int or str, default=False
        True keeps every CP factor non-negative. A list of modes, by number or name, bounds
        only their factors.
    center : int or str, default=None
        A mode, by number or name. Each slice along it has the mean of its observed cells
        subtracted. That takes off a term of rank 1, so if the means were part of the
        components, the centred data needs one component more.
    scale : int or str, default=None
        A mode, by number or name. Each slice along it is divided by its root mean square,
        after any centring.
    ridge : float, default=0
        Adds `ridge * sum(weights**2)` to the squared error. It has no unit: 1e-3 is mild. The
        fits to the folds always have at least a ridge in proportion to the noise, so that a
        loading that few cells determine cannot grow without bound.
    max_iter : int, default=1000
        The most sweeps of a fit to all the data. The fits to the folds get a fifth as many,
        since only their error counts.
    tol : float, default=1e-6
        A fit to all the data stops when its error falls by less than `tol` times itself per
        sweep. The fits to the folds use five times `tol`.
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
        The most memory to allocate: bytes, or a string such as "4GB". None goes by what the
        device has free. The data must fit, with a byte for each cell and fold. Fits that do
        not fit together run in groups.
    random_state : int, numpy.random.Generator or numpy.random.RandomState, default=None
        Decides the folds and the starts. One seed gives the same ones on every device.
    progress : bool, default=None
        Whether to show a progress bar. None shows one after two seconds, at a terminal or in a
        notebook.

    Returns
    -------
    choice : RankChoice
        The recommended `rank`, the `reason` for it, the `table` of all ranks and their
        `models`.

    Warns
    -----
    ConvergenceWarning
        If the model of the recommended rank reached `max_iter`. The other ranks do not warn.
    UserWarning
        If the recommended CP model is degenerate or far larger in the missing cells than the
        data, or if a slice has no observed cell.

    See Also
    --------
    RankChoice : The result, and the meaning of the table's columns.
    plot.rank_choice : Draw the table.
    cp : Fit one rank.

    Notes
    -----
    For CP, the ranks with a stability of 0.9 or more compete. The smallest whose held-out
    error is within 1 % of their lowest is recommended. Held-out error alone often goes on
    falling, as spare components pick up small effects that no two starts describe alike. If no
    rank is stable, all compete, and the reason says so. A matrix's components can be rotated,
    so stability is ignored there. For NMF, the lowest held-out error wins. Errors under 1e-4
    count as equal.

    Starts also disagree when they stop early. If a rank that predicts better is called
    unstable, try `tol=1e-8, max_iter=3000`, or `ridge=0.01`. A held-out error far above the
    training error means that a fibre cannot be predicted from the others. A low rank is then
    recommended, though a higher one may still summarise the data well.

    Complete data is quickest, up to rank 64 and 16 folds. Missing cells make a sweep about
    `rank / 2` times as costly.

    References
    ----------
    Williams, A. H. et al. (2018). Unsupervised discovery of demixed, low-dimensional neural
    dynamics across multiple timescales through tensor component analysis. Neuron 98(6),
    1099-1115. https://doi.org/10.1016/j.neuron.2018.05.015

    Bro, R. and Kiers, H. A. L. (2003). A new efficient method for determining the number of
    components in PARAFAC models. Journal of Chemometrics 17(5), 274-286.
    https://doi.org/10.1002/cem.801

    Examples
    --------
    Find the rank of a noisy tensor that has two components:

    >>> import numpy as np
    >>> import warpfit as wf
    >>> rng = np.random.default_rng(0)
    >>> x = np.einsum("ir,jr,kr->ijk", *rng.normal(size=(3, 12, 2)))
    >>> x += rng.normal(0, 0.1, x.shape)
    >>> choice = wf.select_rank(x, [1, 2, 3], n_init=4, max_iter=100, random_state=0)
    >>> choice.rank
    2
    >>> model = choice.models[choice.rank]
    >>> round(model.rel_error, 2)
    0.08
    """
    is_nmf = checks.one_of(model, "model", ["cp", "nmf"]) == "nmf"
    source, ranks = CheckedInput(x, mask, signed=not is_nmf), checks.ranks(ranks, "ranks")
    if source.shards.mode is not None:
        raise ValueError("ranks cannot be compared on sharded data. Give one rank, or use a sample")
    shape, n_init = source.shape, checks.starts(n_init, 2)
    if checks.at_least(n_folds, "n_folds", 2) > _MOST_FOLDS:
        raise ValueError(f"n_folds must be at most {_MOST_FOLDS}, not {n_folds}")
    if len(sizes := [size for size in shape if size > 1]) < 2:
        raise ValueError(f"x must have at least two modes longer than 1, but has shape {shape}")
    if len(sizes) == 2:  # a higher rank adds nothing to a matrix
        ranks = [rank for rank in ranks if rank <= min(sizes)] or ranks[:1]
    bounded = options.nonnegative_modes(is_nmf or nonnegative, source.names)
    standard = options.standard_for(center, scale, source.names, bounded)
    if is_nmf and (len(shape) != 2 or standard or ridge or mask is not None):
        raise ValueError(
            "model='nmf' takes a matrix, with NaN in missing cells, and no mask, center, scale or "
            "ridge. Otherwise use model='cp' with nonnegative=True"
        )
    settings = Settings(
        modes=update_order(shape, (), None),
        max_iter=checks.at_least(max_iter, "max_iter", 1),
        tol=checks.non_negative(tol, "tol"),
        ridge=checks.non_negative(ridge, "ridge"),
        updates=updates_for(len(shape), bounded),
    )
    count = len(ranks) * n_init * (n_folds + 1)
    sweeps = count * likely_sweeps(settings.max_iter, settings.tol)
    chosen = source.device_for(device, sum(ranks) // len(ranks), sweeps)
    placement = source.placement(dtype, chosen, precision, max_memory)
    rng = checks.generator(random_state)

    with working_on(chosen):
        whole = make_operand(densified(source, placement), placement, standard)
        assert isinstance(whole, DenseOperand)
        if whole.missing:
            options.warn_of_unseen_slices(whole, source, range(len(shape)))
            settings = replace(settings, ridge=settings.ridge * whole.missing.observed_share)
        table, fits = _cross_validated(whole, ranks, n_init, n_folds, settings, rng, progress)
        fits = {r: completed(whole, fits[r], settings, Driver()) for r in ranks}
        table["train_error"] = [fits[r][0].traces[0].rel_error for r in table.index]
        rank, reason = recommended(table, by_stability=len(sizes) > 2, lowest=is_nmf)
        if not is_nmf:
            warn_if_degenerate(whole, fits[rank][0])
        models = {
            r: as_model(source, whole, fits[r], settings, None, standard, ridge) for r in ranks
        }
    if tol and not models[rank].converged:
        warn_of_no_convergence(model.upper(), max_iter)
    if is_nmf:
        given = {"dtype": dtype, "precision": precision, "device": device}
        table = table.drop(columns="core_consistency")
        return RankChoice(rank, reason, table, {r: _as_nmf(x, models[r], given) for r in ranks})
    return RankChoice(rank, reason, table, models)


def _as_nmf(x: Any, model: CPModel, given: dict[str, Any]) -> Any:
    """The estimator takes the fit over in one iteration. Its parameters are then the usual ones."""
    from warpfit.estimators.nmf import NMF

    roots, (w, h) = model.weights**0.5, model.factors
    if not roots.any():
        raise ValueError("x is all zeros, which leaves NMF nothing to fit")
    estimator = NMF(model.rank, init="custom", max_iter=1, tol=0, **given)
    estimator.fit(x, W=w * roots, H=(h * roots).T).n_iter_ += model.n_iter
    return estimator.set_params(**NMF(model.rank, **given).get_params())
