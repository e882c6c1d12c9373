"""`diagnose`: the slices that a model fits badly, or that shape it on their own."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.special import betainccinv, chdtri, ndtri

from warpfit.analysis.modes import as_cp, modes_of
from warpfit.data.inputs import checks
from warpfit.data.inputs.arrays import times_power_of_two, to_numpy
from warpfit.data.inputs.checked import CheckedInput
from warpfit.data.inputs.labels import labels_along, mode_of
from warpfit.data.operands.make import make_operand
from warpfit.data.operands.make.standardisation import Standardisation
from warpfit.decomposition.mode import Mode, over_peaks
from warpfit.decomposition.model import Decomposition, workspace_bytes
from warpfit.decomposition.parafac2_model import Parafac2Model
from warpfit.runtime.memory import working_on
from warpfit.solvers.mixed_precision import checking_type
from warpfit.solvers.poisson.counts import Counts

_FALSE_ALARM = 0.01  # the chance that well-behaved data has a slice beyond a limit
_LEAST_EXCESS = 3  # of an outlier's mean square over the median slice's
_MAD_TO_DEVIATION = 1.4826
_EXACT = 1e-4  # a relative error that tells how far the fit went, and nothing of a slice


def decomposition_of(model: Any, x: Any) -> Decomposition:
    """An NMF, which keeps no W, gets that of `x`."""
    if isinstance(model, Decomposition):
        return model
    modes = modes_of(model)
    if hasattr(model, "spectra"):
        raise TypeError("model cannot be gene programmes, whose scores do not rebuild the counts")
    if len(modes) == 1:
        modes.insert(0, Mode(0, "sample", labels_along(x, 0), to_numpy(model.transform(x))))
    return as_cp(modes)


def data_of(model: Decomposition, x: Any, mask: Any) -> CheckedInput:
    if (source := model._checked(x, mask, "x")).shape != model.shape:
        raise ValueError(f"x must have the model's shape, {model.shape}, not {source.shape}")
    return source


def rows_of(model: Parafac2Model, x: Any, mask: Any) -> CheckedInput:
    """The slices end to end. One matrix is taken to be grouped as it was for the fit."""
    if mask is not None:
        raise ValueError("PARAFAC2 takes no mask. Leave it out")
    groups = None
    if len(getattr(x, "shape", getattr(getattr(x, "values", None), "shape", ()))) == 2:
        own = (
            model.groups
            if model.groups is not None
            else np.arange(model.shape[0]).repeat(model._sizes)
        )
        has_column = model.mode_names[0] in getattr(x, "columns", ())
        groups = model.mode_names[0] if has_column else own
    slices = model._slices(x, groups, "x")
    if not np.array_equal(slices.sizes, model._sizes):
        raise ValueError(
            "x must have the model's slices in their order, but their rows differ in number"
        )
    for mode in (0, 1) if groups is None else (1,):
        given, fitted = slices.labels[mode], model.labels[mode]
        if given is None or fitted is None or np.array_equal(given, fitted):
            continue
        if np.array_equal(np.sort(given), np.sort(fitted)):
            raise ValueError(
                f"along {model.mode_names[mode]!r}, x is in another order than the fit's data"
            )
    return slices.matrix


def _slice_sums(
    model: Decomposition, source: CheckedInput, mode: int, device: Any, max_memory: Any
) -> tuple[np.ndarray, int]:
    """Those of `FullOperand.slice_sums`, for the data over 2 to the power that is returned too.

    For a Poisson model, a fourth row has the deviances.
    """
    chosen = source.device_for(device, max(model[0].shape), sweeps=1)
    # The data is read as it lies, unless centring in its own type would blur it.
    standard = Standardisation(None, None, model.center, model.scale)
    dtype = checks.solver_dtype(model._arrays()[0], None) if standard else None
    with working_on(chosen):
        placement = source.placement(dtype, chosen, "highest", max_memory)
        operand = make_operand(source, placement, standard, workspace_bytes)
        scales = times_power_of_two(model._float64(model[0], chosen).clone(), -operand.exponent)
        whole = getattr(model, "whole_modes", ())
        factors = [
            None if m in whole else model._float64(factor, chosen).T
            for m, factor in enumerate(model.factors)
        ]
        sums = operand.slice_sums(scales.to(checking_type(operand)), factors, mode)
        if getattr(model, "deviance", None) is not None:
            counts, rows = Counts(operand), [own[None] for own in factors if own is not None]
            halves = operand.slice_divergences(counts.spread(scales[None], rows), mode, counts.loss)
            sums = torch.cat([sums, 2 * halves / counts.loss.scale])
    return sums.numpy(force=True), operand.exponent


def _sums_by_rows(
    model: Parafac2Model, source: CheckedInput, mode: int, device: Any, max_memory: Any
) -> tuple[np.ndarray, int]:
    sums, exponent = _slice_sums(model._as_matrix(), source, int(mode == 2), device, max_memory)
    firsts = np.cumsum(model._sizes) - model._sizes
    return sums if mode else np.add.reduceat(sums, firsts, 1), exponent


def _leverages(loadings: np.ndarray) -> tuple[np.ndarray, float]:
    """And the limit on them, which normal loadings would keep: their leverages have a beta law."""
    basis, values, _ = np.linalg.svd(over_peaks(loadings), full_matrices=False)
    basis = basis[:, values > 8 * np.finfo(loadings.dtype).eps * values.max(initial=0)]
    rank, count = basis.shape[1], np.count_nonzero(loadings.any(1))
    limit = (
        betainccinv(rank / 2, (count - rank) / 2, _FALSE_ALARM / count)
        if 0 < rank < count - 1
        else 1
    )
    return (basis**2).sum(1).clip(max=1), float(limit)


def _usual_mean_square(errors: np.ndarray, counts: np.ndarray) -> tuple[float, float]:
    """The median of the slices' mean squares, and the limit that their robust spread gives."""
    if not len(logs := np.log(errors[errors > 0] / counts[errors > 0])):
        return 0.0, 0.0
    spread = _MAD_TO_DEVIATION * np.median(abs(logs - (middle := np.median(logs))))
    excess = max(np.exp(-ndtri(_FALSE_ALARM / len(logs)) * spread), _LEAST_EXCESS)
    return np.exp(middle), np.exp(middle) * excess


def diagnose(
    model: Any,
    x: Any,
    *,
    mode: int | str,
    mask: Any = None,
    device: str | torch.device = "auto",
    max_memory: int | str | None = None,
) -> pd.DataFrame:
    """Find the slices, such as samples, that a model fits badly or that shape it on their own.

    A slice with a large residual holds something that the model lacks. One with a high leverage
    is fitted well because the model has bent to it, perhaps with a component of its own. Look at
    a flagged slice before you drop it: it may be a fault, or the finding.

    Parameters
    ----------
    model : CPModel, TuckerModel, Parafac2Model, Consensus or NMF
        A fitted model. An NMF's W is that which its `transform` gives.
    x : array or sparse tensor
        The data that the model was fitted to, in its own units and in any form that a fit takes.
        Labelled data may come in any order. It gets the fit's `center` and `scale`. PARAFAC2's
        slices and rows must come as they did for the fit, and need no `groups`.
    mode : int or str
        The mode of the slices, by number or name.
    mask : array of the shape of `x`, or "stored", default=None
        The fit's mask. Missing cells are left out of every sum.
    device : str or torch.device, default="auto"
        "cpu", "cuda" or "cuda:N". "auto" is the device of a torch or CuPy input. Other input
        goes to the GPU if there is one, unless the job is small.
    max_memory : int or str, default=None
        The most memory to allocate: bytes, or a string such as "4GB". Data that does not fit is
        streamed.

    Returns
    -------
    table : pandas.DataFrame
        A row for each slice, indexed by its label, with these columns and then the mode's other
        coordinates:

        - `leverage`: from 0 to 1, the diagonal of `A @ pinv(A)` for the mode's factor `A`.
        - `residual`: the root mean square of data minus model; NaN if no cell is observed. For a
          Poisson model it is the root of the mean deviance, which allows for the size of a count.
        - `rel_error`: that root mean square over the slice's own.
        - `observed`: the number of the slice's observed cells.
        - `outlier`: whether the leverage or the residual is beyond its limit.

        The limits are `table.attrs["leverage_limit"]` and `table.attrs["residual_limit"]`.
        `table.attrs["explained_variance"]` is that of the whole model on `x`.

    See Also
    --------
    plot.outliers : Draw the table.
    plot.residuals : Draw one slice, its model and their difference.

    Notes
    -----
    Each limit is set so that one well-behaved data set in a hundred has a slice beyond it. That on
    leverage assumes normal loadings, so skewed ones, and the genes of a module, pass it often. That
    on the residual comes from the median and the robust spread of its logarithm, and is at least
    √3 times the median. A slice with few observed cells must also be beyond what chance gives it.

    It reads the data twice: once to check it, and once for the sums. If the model is centred or
    scaled, data that is not streamed is copied and checked once more.

    References
    ----------
    Bro, R. (1997). PARAFAC. Tutorial and applications. Chemometrics and Intelligent Laboratory
    Systems 38(2), 149-171. https://doi.org/10.1016/S0169-7439(97)00032-4

    Examples
    --------
    Sample 7 is noisier than the others:

    >>> import numpy as np
    >>> import warpfit as wf
    >>> rng = np.random.default_rng(0)
    >>> x = np.einsum("ir,jr,kr->ijk", *rng.normal(size=(3, 20, 2)))
    >>> x += rng.normal(0, 0.1, x.shape)
    >>> x[7] += rng.normal(0, 0.5, (20, 20))
    >>> table = wf.diagnose(wf.cp(x, 2, random_state=0), x, mode=0)
    >>> table.index[table["outlier"]].tolist()
    [7]
    """
    model = decomposition_of(model, x)
    mode = mode_of(mode, model.mode_names, "mode")
    if isinstance(model, Parafac2Model):
        sums, exponent = _sums_by_rows(model, rows_of(model, x, mask), mode, device, max_memory)
    else:
        sums, exponent = _slice_sums(model, data_of(model, x, mask), mode, device, max_memory)
    (errors, squares, counts, *deviances), own = sums, model._mode(mode)
    # A large count has a large squared error by its nature, so counts are judged by deviance.
    misfits, unit = (
        (deviances[0], 2 ** (exponent / 2)) if deviances else (errors, np.ldexp(1.0, exponent))
    )
    loadings = own.loadings
    if mode in getattr(model, "whole_modes", ()):  # its slices of the core are its loadings
        loadings = np.moveaxis(to_numpy(model[0]), mode, 0).reshape(len(errors), -1)
    leverage, leverage_limit = _leverages(loadings)
    usual, limit = _usual_mean_square(misfits, counts)
    limit = max(limit, _EXACT**2 * (squares.sum() / counts.sum()) ** (0.5 if deviances else 1))
    by_chance = usual * chdtri(counts.clip(min=1), _FALSE_ALARM / len(counts))
    with np.errstate(divide="ignore", invalid="ignore"):
        columns = {
            "leverage": leverage,
            "residual": np.sqrt(misfits / counts) * unit,
            "rel_error": np.sqrt(errors / squares),
            "observed": counts.round().astype(np.int64),
            "outlier": (leverage > leverage_limit)
            | (misfits > np.maximum(limit * counts, by_chance)),
        }
    table = own.table(columns)
    table.attrs = {
        "leverage_limit": leverage_limit,
        "residual_limit": float(limit**0.5 * unit),
        "explained_variance": float(1 - errors.sum() / (squares.sum() or 1)),
    }
    return table
