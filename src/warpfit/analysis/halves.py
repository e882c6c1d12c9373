"""`split_half`: whether two halves of the data give the same components."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from warpfit.analysis.matching import match
from warpfit.data.inputs import checks
from warpfit.data.inputs.checked import CheckedInput
from warpfit.data.inputs.labels import mode_of, mode_title
from warpfit.data.inputs.work import likely_sweeps
from warpfit.data.operands.dense import DenseOperand
from warpfit.data.operands.make import make_operand
from warpfit.data.operands.protocols import FullOperand
from warpfit.data.operands.sparse import SparseOperand
from warpfit.decomposition import options
from warpfit.decomposition.cp_init import update_order
from warpfit.decomposition.cp_model import CPModel
from warpfit.decomposition.cp_result import as_model, warn_if_degenerate
from warpfit.runtime.memory import working_on
from warpfit.runtime.precision import Precision
from warpfit.runtime.warning import warn
from warpfit.solvers.als.halves import fits_to_each
from warpfit.solvers.als.settings import Settings
from warpfit.solvers.als.updates import updates_for
from warpfit.solvers.driver import Driver, warn_of_no_convergence

AGREES = 0.95  # a congruence from which two components are the same for most purposes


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
    models : tuple of two CPModel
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
    models: tuple[CPModel, CPModel]
    halves: tuple[np.ndarray, np.ndarray]
    mode: int

    def __repr__(self) -> str:
        return f"SplitHalf(score={self.score:.4f}, least congruence={self.congruence.min():.4f})"


def _operands(whole: FullOperand, mode: int, halves: Sequence[np.ndarray]) -> list[FullOperand]:
    """Of one shape, so the smaller gets a slice of zeros, which changes no fit."""
    assert isinstance(whole, (DenseOperand, SparseOperand))
    size = (
        whole.budget.held
        if whole.nnz is not None
        else np.prod(whole.shape) * (whole.dtype.itemsize + 1)
    )
    budget = whole.budget.after(int(size), "It holds the data twice. Use less of it")
    found: list[FullOperand] = []
    for slices in halves:
        half = whole.taken(mode, torch.from_numpy(slices).to(whole.device), len(halves[0]))
        half.exponent, half.extremes, half.budget = whole.exponent, whole.extremes, budget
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


def _in_order(model: CPModel, order: list[int]) -> CPModel:
    figures = {
        name: getattr(model, name) for name in ("weights", "recurrence", "component_variance")
    }
    moved = {name: values[order] for name, values in figures.items() if values is not None}
    return replace(model, factors=[factor[:, order] for factor in model.factors], **moved)


def split_half(
    x: Any,
    rank: int,
    *,
    mode: int | str = 0,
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
    """Fit CP to two random halves of the samples, and match the components.

    Real components are in both halves. Those of noise, or of a few odd samples, are not. Both
    halves and all their starts are fitted side by side.

    Parameters
    ----------
    x : array or sparse tensor
        As for `cp`. It is held on the device twice: it is neither streamed nor sharded.
    rank : int
        The number of components.
    mode : int or str, default=0
        The mode to split, by number or name. Each half should have more slices than `rank`.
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
    source = CheckedInput(x, mask)
    if source.shards.mode is not None:
        raise ValueError("sharded data cannot be split in half. Use one process, or a sample")
    shape, mode = source.shape, mode_of(mode, source.names, "mode")
    rank, n_init = checks.at_least(rank, "rank", 1), checks.starts(n_init)
    if shape[mode] < 2:
        raise ValueError(f"x has one slice along {mode_title(mode, source.names)}. Split another")
    bounded = options.nonnegative_modes(nonnegative, source.names)
    standard = options.standard_for(center, scale, source.names, bounded)
    settings = Settings(
        modes=update_order(shape, (), None),
        max_iter=checks.at_least(max_iter, "max_iter", 1),
        tol=checks.non_negative(tol, "tol"),
        ridge=checks.non_negative(ridge, "ridge"),
        updates=updates_for(len(shape), bounded),
    )
    chosen = source.device_for(device, rank, n_init * likely_sweeps(settings.max_iter, tol))
    placement, rng = (
        source.placement(dtype, chosen, precision, max_memory),
        checks.generator(random_state),
    )
    first, second = map(np.sort, np.array_split(rng.permutation(shape[mode]), 2))
    if len(second) < rank:
        warn(f"a half has fewer slices than the {rank} components, so it may not tell them apart")
    elif rank > 1 and not bounded and sum(size > 1 for size in shape) < 3:
        warn("a matrix's components can be rotated, so halves need not agree. Set nonnegative")

    models = []
    with working_on(chosen):
        whole = make_operand(source, placement, standard)
        options.warn_of_unseen_slices(whole, source, range(len(shape)))
        share = whole.missing.observed_share if whole.missing else 1
        operands, settings = (
            _operands(whole, mode, (first, second)),
            replace(settings, ridge=ridge * share),
        )
        del whole
        found = fits_to_each(operands, rank, n_init, settings, rng, Driver(progress))
        for operand, slices, (fits, used) in zip(operands, (first, second), found, strict=True):
            model = as_model(source, operand, fits, settings, None, standard, ridge or used / share)
            models.append(_of_slices(model, mode, slices))
            warn_if_degenerate(operand, fits[0])
    if tol and not all(model.converged for model in models):
        warn_of_no_convergence("CP of a half", max_iter)
    pairs = match(*models, modes=[other for other in range(len(shape)) if other != mode])
    both = models[0], _in_order(models[1], pairs.order.tolist())
    return SplitHalf(pairs.score, pairs.congruence, both, (first, second), mode)
