"""`match`: which components of two models are the same, and how nearly."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment

from warpfit.analysis.modes import modes_of
from warpfit.data.inputs.alignment import arrangement_of
from warpfit.data.inputs.arrays import to_numpy
from warpfit.data.inputs.labels import labels_along, mode_set
from warpfit.decomposition.mode import Mode, over_peaks
from warpfit.decomposition.model import Decomposition


@dataclass(frozen=True, eq=False)
class Match:
    """The result of `match`.

    Attributes
    ----------
    score : float
        The factor match score: the mean congruence of the matched components, from 0 to 1.
    order : ndarray of shape (rank,)
        For each component of the first model, the number of its match in the other; or -1 if
        the other has too few components.
    congruence : ndarray of shape (rank,)
        For each component of the first model, the absolute product of its cosines with its match
        in each mode; or NaN if it has no match.

    See Also
    --------
    match : Make one.

    Examples
    --------
    >>> import numpy as np
    >>> import warpfit as wf
    >>> found = wf.match([np.eye(2), np.eye(2)], [[[0], [3]], [[3], [4]]])
    >>> found.order.tolist(), found.congruence.tolist()
    ([-1, 0], [nan, 0.8])
    """

    score: float
    order: np.ndarray
    congruence: np.ndarray


def _is_parafac2(model: Any) -> bool:
    """As TensorLy has it."""
    if isinstance(model, Sequence):
        return len(model) == 3 and (model[0] is None or to_numpy(model[0]).ndim == 1)
    return hasattr(model, "projections") and not isinstance(model, Decomposition)


def _modes(model: Any, name: str) -> dict[int, Mode]:
    if hasattr(model, "core"):
        raise TypeError(f"{name} is a Tucker model, whose components can be rotated at will")
    if _is_parafac2(model):
        _, (a, b, c), projections = model
        rows = np.concatenate([to_numpy(projection) @ to_numpy(b) for projection in projections])
        model = [a, rows, c]
    if isinstance(model, Sequence) or hasattr(model, "cp_copy"):  # that is TensorLy's
        is_pair = len(model) == 2 and (model[0] is None or to_numpy(model[0]).ndim == 1)
        factors = enumerate(model[1] if is_pair else model)
        modes = [Mode(m, None, labels_along(f, 0), to_numpy(f)) for m, f in factors]
        shapes = [mode.loadings.shape for mode in modes]
        if {*map(len, shapes)} != {2} or len({shape[1] for shape in shapes}) > 1:
            raise ValueError(f"the factors of {name} must be matrices of one rank, not {shapes}")
    else:
        modes = modes_of(model)
    if not all(np.isfinite(mode.loadings).all() for mode in modes):
        raise ValueError(f"the factors of {name} must be finite, but have NaN or infinity")
    return {mode.number: mode for mode in modes}


def _unit_columns(loadings: np.ndarray) -> np.ndarray:
    columns = over_peaks(loadings)
    return columns / np.linalg.norm(columns, axis=0).clip(min=1e-300)


def match(model: Any, other: Any, *, modes: Sequence[int | str] | None = None) -> Match:
    """Pair the components of two models, and say how alike they are.

    The congruence of two components is the absolute product of their cosines in each mode, so
    neither their sizes nor their signs count. The pairing is that with the highest sum.

    Parameters
    ----------
    model : CPModel, Parafac2Model, Consensus, GenePrograms, NMF, tuple or list of factors
        A model, or what it unpacks as. TensorLy's CP and PARAFAC2 tensors serve too. An NMF has
        only its features' mode, and PARAFAC2's mode 1 has each slice's `projection @ b`.
    other : the same
        Its rank may differ. Its modes' names and its labels may come in any order.
    modes : sequence of int or str, default=None
        The modes of `model` to compare, by number or name. None takes all that both have. Leave
        out the samples' mode to compare fits to different samples.

    Returns
    -------
    found : Match
        The `score`, the `order` of the other's components, and each pair's `congruence`.

    See Also
    --------
    split_half : Match the fits to two halves of the data.

    Notes
    -----
    The score is TLViz's `factor_match_score` with `consider_weights=False`.

    Examples
    --------
    >>> import numpy as np
    >>> import warpfit as wf
    >>> planted = [*np.random.default_rng(0).normal(size=(3, 10, 2))]
    >>> model = wf.cp(np.einsum("ir,jr,kr->ijk", *planted), 2, random_state=0)
    >>> round(wf.match(model, planted).score, 3)
    1.0
    """
    sides = _modes(model, "model"), _modes(other, "other")
    order = max(sides[0]) + 1
    if max(sides[1]) + 1 != order:
        raise ValueError(f"model has {order} modes, but other has {max(sides[1]) + 1}")
    names = [tuple(side[m].name if m in side else None for m in range(order)) for side in sides]
    chosen = {*range(order)} if modes is None else mode_set(modes, names[0], "modes")
    labels = [
        tuple(side[m].labels if m in side and m in wanted else None for m in range(order))
        for side, wanted in zip(sides, (chosen, range(order)), strict=True)
    ]
    places, orders = arrangement_of((names[1], labels[1]), (names[0], labels[0]), "other")
    if not (shared := [m for m in sorted(chosen) if m in sides[0] and places[m] in sides[1]]):
        raise ValueError("modes must have a mode for which both models have a factor")
    congruences = np.ones(())
    for mode in shared:
        ours, theirs = sides[0][mode].loadings, sides[1][places[mode]].loadings
        if len(ours) != len(theirs):
            raise ValueError(
                f"along {sides[0][mode].title}, model has {len(ours)} slices, but other has "
                f"{len(theirs)}. Give the modes that they share, as in modes=[1, 2]"
            )
        theirs = theirs if orders[mode] is None else theirs[orders[mode]]
        congruences = congruences * abs(_unit_columns(ours).T @ _unit_columns(theirs)).clip(max=1)
    rows, columns = linear_sum_assignment(congruences, maximize=True)
    partners, congruence = np.full(len(congruences), -1), np.full(len(congruences), np.nan)
    partners[rows], congruence[rows] = columns, congruences[rows, columns]
    return Match(float(congruence[rows].mean()), partners, congruence)
