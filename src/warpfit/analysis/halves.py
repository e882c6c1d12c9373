"""`split_half`: whether two halves of the data give the same components."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from warpfit.analysis.matching import match
from warpfit.constraints import Constraint
from warpfit.data.inputs import checks
from warpfit.data.inputs.checked import CheckedInput, Placement
from warpfit.data.inputs.labels import mode_of, mode_title
from warpfit.data.inputs.slices import as_slices
from warpfit.data.inputs.work import likely_sweeps
from warpfit.data.operands.centred import CentredOperand
from warpfit.data.operands.dense import DenseOperand
from warpfit.data.operands.make import make_operand
from warpfit.data.operands.protocols import FullOperand
from warpfit.data.operands.sparse import SparseOperand
from warpfit.decomposition.cp_init import update_order
from warpfit.decomposition.cp_model import CPModel
from warpfit.decomposition.cp_result import as_model, warn_if_cancelling, warn_if_degenerate
from warpfit.decomposition.objective import Objective, is_poisson, refuse_other_models_options
from warpfit.decomposition.parafac2_fit import Problem
from warpfit.ops.ragged.runs import Runs
from warpfit.runtime.memory import working_on
from warpfit.runtime.precision import Precision
from warpfit.runtime.warning import warn
from warpfit.solvers.als.halves import fits_to_each
from warpfit.solvers.driver import Driver, warn_of_no_convergence
from warpfit.solvers.parafac2 import fit as parafac2
from warpfit.solvers.parafac2.slices import Projected
from warpfit.solvers.poisson import search as poisson
from warpfit.solvers.poisson.counts import Counts

AGREES = 0.95  # a congruence from which two components are the same for most purposes
IDENTIFYING = 4  # slices, which make a PARAFAC2 model unique


@dataclass(frozen=True, eq=False, repr=False)
class SplitHalf:
    """The result of `split_half`.

    Attributes
    ----------
    score : float
        The factor match score of the two models, over the modes that were not split. From 0.95
        they are the same for most purposes, and under 0.85 they are not.
    congruence : ndarray of shape (rank,)
        That of each pair of components. The score is their mean, so look at the lowest too.
    models : tuple of two CPModel or Parafac2Model
        The best fit to each half. The second's components are in the order of the first's.
    halves : tuple of two ndarray
        The positions of each half's slices.
    mode : int
        The mode that was split.

    See Also
    --------
    split_half : Make one.
    plot.split_half : Draw the two models over each other.

    Examples
    --------
    >>> import numpy as np
    >>> import warpfit as wf
    >>> x = np.einsum("ir,jr,kr->ijk", *np.random.default_rng(0).normal(size=(3, 9, 2)))
    >>> [model.shape for model in wf.split_half(x, 2, random_state=0).models]
    [(5, 9, 9), (4, 9, 9)]
    """

    score: float
    congruence: np.ndarray
    models: tuple[Any, Any]
    halves: tuple[np.ndarray, np.ndarray]
    mode: int

    def __repr__(self) -> str:
        return f"SplitHalf(score={self.score:.4f}, least congruence={self.congruence.min():.4f})"


def _operands(
    whole: FullOperand, mode: int, halves: Sequence[np.ndarray], *, padded: bool
) -> list[FullOperand]:
    """If `padded`, they have one shape: the smaller gets a slice of zeros, which changes no fit."""
    assert isinstance(whole, (DenseOperand, SparseOperand, CentredOperand))
    budget = whole.budget.after(whole.copy_bytes, "It holds the data twice. Use less of it")
    found: list[FullOperand] = []
    for slices in halves:
        size = len(halves[0] if padded else slices)
        half = whole.taken(mode, torch.from_numpy(slices).to(whole.device), size)
        half.exponent, half.extremes, half.budget = whole.exponent, whole.extremes, budget
        if half.missing and not half.missing.seen[mode][: len(slices)].any():
            raise ValueError("a half has no observed cell. Leave out the slices that have none")
        found.append(half)
    return found


def _of_slices(model: CPModel, mode: int, slices: np.ndarray) -> CPModel:
    """With only its own slices' labels, and no padding."""

    def own(values: np.ndarray | None) -> np.ndarray | None:
        return values if values is None or values.shape[mode] == 1 else values.take(slices, mode)

    factors, labels, coords = [*model.factors], [*model.labels], [*model.coords]
    factors[mode] = factors[mode][: len(slices)]
    labels[mode] = slices if (known := labels[mode]) is None else known[slices]
    if coords:
        coords[mode] = {name: values[slices] for name, values in coords[mode].items()}
    standard: dict[str, Any] = {"center": own(model.center), "scale": own(model.scale)}
    return replace(model, factors=factors, labels=tuple(labels), coords=tuple(coords), **standard)


def _in_order(model: Any, order: list[int]) -> Any:
    figures = {
        name: getattr(model, name) for name in ("weights", "recurrence", "component_variance")
    }
    moved = {name: values[order] for name, values in figures.items() if values is not None}
    return replace(model, factors=[factor[:, order] for factor in model.factors], **moved)


def _halves(count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    first, second = map(np.sort, np.array_split(rng.permutation(count), 2))
    return first, second


def _compared(
    models: Sequence[Any], halves: tuple[np.ndarray, np.ndarray], mode: int, shared: list[int]
) -> SplitHalf:
    pairs = match(models[0], models[1], modes=shared)
    both = models[0], _in_order(models[1], pairs.order.tolist())
    return SplitHalf(pairs.score, pairs.congruence, both, halves, mode)


def _of_parafac2(
    problem: Problem,
    rank: int,
    n_init: int,
    placement: Placement,
    rng: np.random.Generator,
    driver: Driver,
) -> SplitHalf:
    halves, models = _halves(len(problem.slices.sizes), rng), []
    if len(halves[1]) < IDENTIFYING:
        warn(f"a half has under {IDENTIFYING} slices, so other components may fit it as well")
    rows = [problem.slices.rows_of(half) for half in halves]
    with working_on(placement.device):
        operands = _operands(problem.matrix(placement, rank, None), 0, rows, padded=False)
        for matrix, half in zip(operands, halves, strict=True):
            own = replace(problem, slices=problem.slices.described_as(half))
            data = Projected(matrix, Runs(own.slices.sizes, placement.device), rank)
            fits = parafac2.search(data, n_init, "random", problem.settings, rng, driver)
            models.append(own.model(data, fits))
            warn_if_cancelling(data, fits[0], "PARAFAC2")
    if problem.settings.tol and not all(model.converged for model in models):
        warn_of_no_convergence("PARAFAC2 of a half", problem.settings.max_iter)
    return _compared(models, halves, 0, [2])


def split_half(
    x: Any,
    rank: int,
    *,
    mode: int | str = 0,
    model: str = "cp",
    loss: str = "squared",
    constraints: Mapping[Any, Constraint] | None = None,
    groups: Any = None,
    n_init: int = 10,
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
) -> SplitHalf:
    """Fit a model to two random halves of the samples, and match the components.

    Real components are in both halves. Those of noise, or of a few odd samples, are not. All
    starts are fitted side by side, and under CP's squared error so are both halves.

    Parameters
    ----------
    x : array or sparse tensor
        As for `cp`. It is held on the device twice: it is neither streamed nor sharded.
    rank : int
        The number of components.
    mode : int or str, default=0
        The mode to split, by number or name. Each half should have more slices than `rank`.
    model : {"cp", "parafac2"}, default="cp"
        The kind of model. For "parafac2", `x` is the `slices` of `parafac2`, and takes no `mask`.
        The slices are split, and the halves are matched by `c`.
    loss : {"squared", "poisson"}, default="squared"
        That of a CP model, as in `cp`.
    constraints : dict, default=None
        Those of a CP model, as in `cp`. The mode that is split cannot be unimodal or smooth.
    groups : array or str, default=None
        For PARAFAC2 of one matrix, each row's slice, as in `parafac2`.
    n_init : int, default=10
        The number of random starts for each half.
    mask : array of the shape of `x`, or "stored", default=None
        False or 0 where a cell is missing, as NaN is. "stored" makes a sparse tensor's absent
        cells missing.
    nonnegative : bool or sequence of int or str, default=False
        True keeps every factor non-negative. A list of modes bounds only their factors.
    center : int or str, default=None
        A mode, each of whose slices has its mean subtracted before the data is split.
    scale : int or str, default=None
        A mode, each of whose slices is then divided by its root mean square.
    ridge : float, default=0
        Adds `ridge * sum(weights**2)` to the squared error. It has no unit: 1e-3 is mild.
    max_iter : int, default=1000
        The most sweeps of each fit.
    tol : float, default=1e-6
        A fit stops when its error falls by less than `tol` times itself per sweep.
    dtype : {"float32", "float64"}, default=None
        The type of the arithmetic and of the models, as in `cp`.
    precision : {"highest", "high", "fast"}, default="highest"
        The accuracy of float32 products on a GPU, as in `cp`.
    device : str or torch.device, default="auto"
        "cpu", "cuda" or "cuda:N". "auto" is the device of a torch or CuPy input. Other input
        goes to the GPU if there is one, unless the job is small.
    max_memory : int or str, default=None
        The most memory to allocate: bytes, or a string such as "4GB". Starts that do not fit
        together run in groups.
    random_state : int, numpy.random.Generator or numpy.random.RandomState, default=None
        Decides the halves and the starts. One seed gives the same ones on every device.
    progress : bool, default=None
        Whether to show a progress bar. None shows one after two seconds, at a terminal or in a
        notebook.

    Returns
    -------
    result : SplitHalf
        The `score`, each component's `congruence`, and the two `models`.

    Warns
    -----
    ConvergenceWarning
        If the best fit to a half reached `max_iter`.
    UserWarning
        If a half has fewer slices than `rank`, or its model is degenerate. Also for an
        unconstrained matrix, whose components can be rotated.

    See Also
    --------
    match : Compare any two models, such as those of two experiments.
    select_rank : Compare ranks.

    Notes
    -----
    Replicates of one sample in both halves make the score too high. Fit halves of your own with
    `cp` then, and give them to `match`.

    Examples
    --------
    The data has two components, so a third is not found twice:

    >>> import numpy as np
    >>> import warpfit as wf
    >>> rng = np.random.default_rng(0)
    >>> x = np.einsum("ir,jr,kr->ijk", *rng.normal(size=(3, 20, 2)))
    >>> x += rng.normal(0, 0.1, x.shape)
    >>> [wf.split_half(x, r, ridge=1e-3, random_state=0).score > 0.95 for r in (2, 3)]
    [True, False]
    """
    refuse_other_models_options(
        checks.one_of(model, "model", ["cp", "parafac2"]), loss, constraints, groups, mask
    )
    slices = as_slices(x, groups, "x") if model == "parafac2" else None
    source = slices.matrix if slices else CheckedInput(x, mask, signed=not is_poisson(loss))
    if source.shards.mode is not None:
        raise ValueError("sharded data cannot be split in half. Use one process, or a sample")
    shape, names = ((len(slices.sizes),), slices.names) if slices else (source.shape, source.names)
    mode, rng = mode_of(mode, names, "mode"), checks.generator(random_state)
    rank, n_init = checks.at_least(rank, "rank", 1), checks.starts(n_init)
    if slices and mode:
        raise ValueError("PARAFAC2 can be split only along its slices, which are mode 0")
    if shape[mode] < 2:
        raise ValueError(f"x has one slice along {mode_title(mode, names)}. Split another")
    limits = checks.at_least(max_iter, "max_iter", 1), checks.non_negative(tol, "tol")
    chosen = source.device_for(device, rank, n_init * likely_sweeps(*limits))
    placement, driver = source.placement(dtype, chosen, precision, max_memory), Driver(progress)
    if slices:
        slices.require_rank(rank)
        problem = Problem.of(slices, nonnegative, center, scale, ridge, *limits)
        return _of_parafac2(problem, rank, n_init, placement, rng, driver)

    objective = Objective.of(source, loss, nonnegative, constraints, ridge, center, scale)
    settings = objective.settings(update_order(shape, (), None), *limits)
    if mode in settings.interpolated:
        raise ValueError(
            f"constraints tie the slices of {mode_title(mode, names)} to their neighbours. "
            "Split another mode"
        )
    halves, models = _halves(shape[mode], rng), []
    if len(halves[1]) < rank:
        warn(f"a half has fewer slices than the {rank} components, so it may not tell them apart")
    elif rank > 1 and not objective.bounded and sum(size > 1 for size in shape) < 3:
        warn("a matrix's components can be rotated, so halves need not agree. Set nonnegative")

    with working_on(chosen):
        whole = make_operand(source, placement, objective.standard)
        settings = objective.for_data(whole, source, settings)
        operands = _operands(whole, mode, halves, padded=not objective.poisson)
        del whole
        if objective.poisson:
            fit = partial(
                poisson.search, rank=rank, n_init=n_init, init="random", settings=settings
            )
            found = [(fit(Counts(each), rng=rng, driver=driver), 0.0) for each in operands]
        else:
            found = fits_to_each(operands, rank, n_init, settings, rng, driver)
        for operand, own, (fits, used) in zip(operands, halves, found, strict=True):
            fitted = as_model(source, operand, fits, replace(settings, ridge=used), None, objective)
            models.append(_of_slices(fitted, mode, own))
            warn_if_degenerate(operand, fits[0], objective)
    if tol and not all(each.converged for each in models):
        warn_of_no_convergence("CP of a half", max_iter)
    return _compared(models, halves, mode, [other for other in range(len(shape)) if other != mode])
