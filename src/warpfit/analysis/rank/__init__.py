"""`select_rank`: check the arguments, compare the ranks, return the choice and the models."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from warpfit.analysis.rank.choice import RankChoice, with_doubts
from warpfit.analysis.rank.counts import PoissonFamily
from warpfit.analysis.rank.in_turn import compared_in_turn
from warpfit.analysis.rank.other_models import of_parafac2, of_tucker
from warpfit.analysis.rank.rule import recommended
from warpfit.analysis.rank.table import Comparison, compared
from warpfit.constraints import Constraint
from warpfit.data.inputs import checks
from warpfit.data.inputs.checked import CheckedInput
from warpfit.data.inputs.slices import as_slices
from warpfit.data.operands.make import make_operand
from warpfit.data.operands.make.sparse import in_smaller_form
from warpfit.data.operands.protocols import Held
from warpfit.data.storage.checkpoint import require_same
from warpfit.decomposition.cp_init import update_order
from warpfit.decomposition.cp_model import CPModel
from warpfit.decomposition.cp_result import as_model, warn_if_degenerate
from warpfit.decomposition.objective import Objective, is_poisson, refuse_other_models_options
from warpfit.decomposition.parafac2_fit import Problem
from warpfit.runtime.memory import working_on
from warpfit.runtime.precision import Precision
from warpfit.solvers.als import trials
from warpfit.solvers.als.folds import Folds
from warpfit.solvers.als.search import completed, least_workspace
from warpfit.solvers.als.settings import Settings
from warpfit.solvers.driver import Driver, warn_of_no_convergence
from warpfit.solvers.mixed_precision import LEAST_ERROR, rough_copy

__all__ = ["RankChoice", "select_rank"]  # stored pickles look for the class here

_MOST_FOLDS = 100
_AMPLE_FIBRES = 16  # in a slice, for its loadings to be found without some of them


def _held_out(hold_out: Any, shape: Sequence[int]) -> str:
    """Fibres, so that a fibre's cells cannot vouch for one another, unless a slice has too few."""
    spelt = "fibers" if hold_out == "fibres" else hold_out
    wanted, sizes = checks.one_of(spelt, "hold_out", ["auto", "cells", "fibers"]), sorted(shape)
    if wanted == "fibers" and len(shape) < 3:
        raise ValueError("a matrix's fibers are whole rows, which nothing predicts. Hold out cells")
    has_ample = len(shape) > 2 and math.prod(sizes[1:-1]) >= _AMPLE_FIBRES
    return wanted if wanted != "auto" else "fibers" if has_ample else "cells"


def _on_the_quicker_type(
    compare: Callable[[Held, Settings, np.random.Generator], Comparison],
    whole: Held,
    rank: int,
    settings: Settings,
    rng: np.random.Generator,
) -> Comparison:
    """On a rough copy, if that pays and fits, and its rounding hides no component."""
    workspace = partial(least_workspace, whole, rank, "random", settings)
    if rough := rough_copy(whole, workspace, settings.max_iter):
        unused = deepcopy(rng)
        with suppress(MemoryError):
            found = compare(rough, settings.rough, rng)
            if found.evidence.table["train_error"].min() >= LEAST_ERROR:
                return found
            del found
        del rough
        rng = unused
    return compare(whole, settings, rng)


def _fold_count(n_folds: Any) -> int:
    if checks.at_least(n_folds, "n_folds", 2) > _MOST_FOLDS:
        raise ValueError(f"n_folds must be at most {_MOST_FOLDS}, not {n_folds}")
    return int(n_folds)


def select_rank(
    x: Any,
    ranks: Iterable[int | Sequence[int]],
    *,
    model: str = "cp",
    loss: str = "squared",
    constraints: Mapping[Any, Constraint] | None = None,
    groups: Any = None,
    hold_out: str = "auto",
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
        missing. As in `cp`, it may be a memory map, an HDF5 data set or a sharded `DTensor`. For
        PARAFAC2 it is the `slices` of `parafac2`, which are neither streamed nor sharded.
    ranks : iterable of int
        The ranks to compare, such as `range(1, 9)`; at most 1,000 of them. For a matrix, those
        above its shorter side are left out. For Tucker, each mode may take any of them; or they
        are tuples with a rank for each mode.
    model : {"cp", "nmf", "tucker", "parafac2"}, default="cp"
        The kind of model. "nmf" is for a non-negative matrix of samples × features, under the
        squared error. It takes no `mask`, `center`, `scale` or `ridge`. "tucker" compares error
        with size, so it has no starts, folds or `ridge`.
        "parafac2" takes no `mask`, and holds out cells.
    loss : {"squared", "poisson"}, default="squared"
        That of a CP model, as in `cp`. Under "poisson", an error is the root of the deviance over
        that of the data's mean.
    constraints : dict, default=None
        Those of a CP model, by mode, as in `cp`.
    groups : array or str, default=None
        For PARAFAC2 of one matrix, each row's slice, as in `parafac2`.
    hold_out : {"auto", "cells", "fibers"}, default="auto"
        What the folds hold out: single cells, or whole fibres along the shortest mode. Fibres
        are the harder test, since noise that a fibre's cells share cannot pass it. "auto" takes
        them if every slice has at least 16.
    n_init : int, default=10
        The number of random starts for each rank and fold; at least 2. A rank whose
        stability they leave in doubt gets three times as many more.
    n_folds : int, default=3
        The number of parts, from 2 to 100, that are held out in turn.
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
        loading that few cells determine cannot grow without bound. So does a rank whose starts
        grow in the missing cells.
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
        device has free. Dense data is streamed unless it fits with a byte for each cell and
        fold. Fits that do not fit together run in groups.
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
    A rank is stable if three quarters of the starts find its weakest component, and it is not
    degenerate and has no two components that are nearly the same. Of the stable ranks, the smallest
    whose held-out error is within 1 % of their lowest is recommended. Held-out error alone often
    goes on falling, as spare components pick up small effects that the starts describe in different
    ways. If no rank is stable, all compete. A matrix's CP components can be rotated, so stability
    is ignored there. For NMF, the stable rank with the lowest `typical_error` wins. Errors under
    1e-4 count as equal.

    Starts also disagree when they stop early. If a rank that predicts better is called
    unstable, try `tol=1e-8, max_iter=3000`, or `ridge=0.01`.

    Under the Poisson loss, the stable rank with the lowest held-out error wins. Predictions get 1 %
    of the data's mean, so that one count in a cell that a model rules out does not decide. For
    PARAFAC2, a fold is fitted without some columns, whose loadings then come from some rows and
    predict the others. In both cases the ranks are fitted in turn.

    For Tucker, one fit at the highest ranks shows which combinations give the least error for
    their size. Up to 24 of those are fitted, and the sharpest elbow among them is recommended.

    Large dense data is fitted on sketches, as in `cp`, and a fold's is made without its held-out
    cells. The best fit of each rank and fold is polished and scored on the data itself.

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

    Ceulemans, E. and Kiers, H. A. L. (2006). Selecting among three-mode principal component
    models of different types and complexities: a numerical convex hull based method. British
    Journal of Mathematical and Statistical Psychology 59(1), 133-150.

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
    is_nmf = checks.one_of(model, "model", ["cp", "nmf", "tucker", "parafac2"]) == "nmf"
    refuse_other_models_options(model, loss, constraints, groups, mask)
    given = {"dtype": dtype, "precision": precision, "device": device}
    if model == "parafac2":
        if hold_out not in ("auto", "cells"):
            raise ValueError(
                f"model='parafac2' holds out cells, so hold_out cannot be {hold_out!r}"
            )
        problem = Problem.of(
            as_slices(x, groups, "x"), nonnegative, center, scale, ridge, max_iter, tol
        )
        counts = checks.starts(n_init, 2), _fold_count(n_folds)
        return of_parafac2(problem, ranks, *counts, max_memory, random_state, progress, **given)
    source = CheckedInput(x, mask, signed=not (is_nmf or is_poisson(loss)))
    if model == "tucker":
        if ridge or hold_out != "auto":
            raise ValueError(
                "model='tucker' compares error with size. Leave out hold_out and ridge"
            )
        given |= {"mask": mask, "nonnegative": nonnegative, "center": center, "scale": scale}
        given |= {"max_memory": max_memory, "random_state": random_state, "progress": progress}
        return of_tucker(source, ranks, max_iter=max_iter, tol=tol, **given)
    numbers, hold_out = checks.ranks(ranks, "ranks"), _held_out(hold_out, source.shape)
    shape, n_init, n_folds = source.shape, checks.starts(n_init, 2), _fold_count(n_folds)
    if len(sizes := [size for size in shape if size > 1]) < 2:
        raise ValueError(f"x must have at least two modes longer than 1, but has shape {shape}")
    if len(sizes) == 2:  # a higher rank adds nothing to a matrix
        numbers = [rank for rank in numbers if rank <= min(sizes)] or numbers[:1]
    objective = Objective.of(source, loss, is_nmf or nonnegative, constraints, ridge, center, scale)
    if is_nmf and (len(shape) != 2 or objective.standard or ridge or mask is not None):
        raise ValueError(
            "model='nmf' takes a matrix, with NaN in missing cells, and no mask, center, scale or "
            "ridge. Otherwise use model='cp' with nonnegative=True"
        )
    settings = objective.settings(update_order(shape, (), None), max_iter, tol)
    count = len(numbers) * n_init * (n_folds + 1)
    sweeps = count * objective.likely_sweeps(settings.max_iter, settings.tol)
    chosen = source.device_for(device, sum(numbers) // len(numbers), sweeps)
    placement = source.placement(dtype, chosen, precision, max_memory)
    group = source.shards.group
    alike = {"ranks": numbers, "n_init": n_init, "n_folds": n_folds, "hold_out": hold_out}
    alike |= {"max_iter": max_iter, "tol": tol, "dtype": placement.dtype, "precision": precision}
    require_same(group, **alike, **vars(objective))
    rng, progress = group.broadcast(checks.generator(random_state)), not group.rank and progress

    def compare(swept: Held, stage: Settings, rng: np.random.Generator) -> Comparison:
        folds = Folds(swept, n_folds, rng, fibres=hold_out == "fibers")
        if not objective.poisson:
            return compared(folds, numbers, n_init, rng, stage, progress, by_sample=is_nmf)
        found = compared_in_turn(PoissonFamily(folds, stage, rng), numbers, n_init, progress)
        return Comparison(*found, dict.fromkeys(numbers, 0))

    with working_on(chosen):
        workspace = partial(
            trials.least_workspace, rank=numbers[-1], folds=n_folds, settings=settings
        )
        whole = make_operand(
            in_smaller_form(source, placement), placement, objective.standard, workspace
        )
        whole = whole if objective.poisson else whole.replicated
        settings, models = objective.for_data(whole, source, settings), {}
        evidence, fits, ridges = (
            compare(whole, settings, rng)
            if objective.poisson
            else _on_the_quicker_type(compare, whole, numbers[-1], settings, rng)
        )
        for r, used in ridges.items():
            own = replace(settings, ridge=used)
            fits[r] = fits[r] if objective.poisson else completed(whole, fits[r], own, Driver())
            models[r] = as_model(source, whole, fits[r], own, None, objective)
        table = evidence.table
        if not objective.poisson:
            table["train_error"] = [models[r].rel_error for r in numbers]
        rank, reason, doubts = recommended(evidence)
        if len(numbers) > 1 and any(update.rule.strength for update in settings.updates):
            doubts.append(
                "Spare components can undo a penalty, so compare the ranks without it too."
            )
        if not is_nmf:
            warn_if_degenerate(whole, fits[rank][0], objective)
    if tol and not models[rank].converged:
        warn_of_no_convergence(model.upper(), max_iter)
    if is_nmf:
        models = {r: _as_nmf(x, models[r], given | {"max_memory": max_memory}) for r in numbers}
    return RankChoice(rank, with_doubts(reason, doubts), table, models, tuple(doubts), hold_out)


def _as_nmf(x: Any, model: CPModel, given: dict[str, Any]) -> Any:
    """The estimator takes the fit over in one iteration. Its parameters are then the usual ones."""
    from warpfit.estimators.nmf import NMF

    roots, (w, h) = model.weights**0.5, model.factors
    if not roots.any():
        raise ValueError("x is all zeros, which leaves NMF nothing to fit")
    estimator = NMF(model.rank, init="custom", max_iter=1, tol=0, **given)
    estimator.fit(x, W=w * roots, H=(h * roots).T).n_iter_ += model.n_iter
    return estimator.set_params(**NMF(model.rank, **given).get_params())
