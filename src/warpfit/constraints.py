"""Constraints on the factors of `cp`, given by mode: `constraints={"time": Smooth(10)}`.

A mode takes one of them, and may be `nonnegative` too. Cells may be missing. Strengths have no
unit, so scaling the data changes only the weights. A penalty is on the whole component, so the
other modes cannot dodge it by taking over its size.
"""

from dataclasses import dataclass

from warpfit.data.inputs import checks

__all__ = ["L1", "Smooth", "Unimodal"]

_MOST_STRENGTH = 1e9  # beyond this, float64 loses the data beside the penalty


@dataclass(frozen=True)
class Unimodal:
    """Each column rises to one peak and then falls, as an elution profile does.

    This holds exactly. A column may be flat in parts, and its peak may be at either end. It may go
    below zero unless the mode is `nonnegative` too. The slices count in the order of the data.

    See Also
    --------
    Smooth : A penalty on roughness.

    Examples
    --------
    >>> import numpy as np
    >>> import warpfit as wf
    >>> x = np.outer([1.0, 3.0, 2.0, 5.0, 1.0], [0.6, 0.8])
    >>> model = wf.cp(x, 1, constraints={0: wf.constraints.Unimodal()})
    >>> (model.weights * model.factors[0]).ravel().round(2).tolist()
    [1.0, 2.5, 2.5, 5.0, 1.0]
    """


@dataclass(frozen=True)
class _Penalty:
    strength: float

    def __post_init__(self) -> None:
        if (strength := checks.non_negative(self.strength, "strength")) > _MOST_STRENGTH:
            raise ValueError(f"strength must be at most {_MOST_STRENGTH:g}, not {strength:g}")
        object.__setattr__(self, "strength", strength)


@dataclass(frozen=True)
class L1(_Penalty):
    """Small loadings become exactly zero, so that each component names a few slices.

    Each loading is moved towards zero by `strength` times the mean absolute loading of its
    column. So a weak component is thinned as much as a strong one, and none is switched off. The
    weights shrink too, by a factor of at most `1 + strength`.

    Parameters
    ----------
    strength : float
        From 0 to 1e9. 0.1 removes loadings that are mere noise, and 1 is strong.

    Notes
    -----
    A component of weight `w` and column `a` adds `strength * (w * sum(abs(a)))**2 / len(a)` to
    the squared error.

    See Also
    --------
    Smooth : A penalty on roughness.

    Examples
    --------
    >>> import numpy as np
    >>> import warpfit as wf
    >>> x = np.outer([4.0, 0.1, -0.1, 0.0], [0.6, 0.8])
    >>> model = wf.cp(x, 1, constraints={0: wf.constraints.L1(0.2)})
    >>> abs(model.factors[0]).ravel().round(2).tolist()
    [1.0, 0.0, 0.0, 0.0]
    """


@dataclass(frozen=True)
class Smooth(_Penalty):
    """Neighbouring slices get similar loadings, as along time or a spectrum.

    The slices count as evenly spaced, in the order of the data. One with no observed cell gets its
    loadings from its neighbours.

    Parameters
    ----------
    strength : float
        From 0 to 1e9. It averages over about `sqrt(strength)` neighbours on each side.

    Notes
    -----
    A component of weight `w` and column `a` adds `strength * w**2 * sum(diff(a)**2)` to the
    squared error.

    See Also
    --------
    Unimodal : One peak in each column.

    Examples
    --------
    >>> import numpy as np
    >>> import warpfit as wf
    >>> x = np.outer([0.0, 4.0, 0.0], [0.6, 0.8])
    >>> model = wf.cp(x, 1, constraints={0: wf.constraints.Smooth(1)})
    >>> (model.weights * model.factors[0]).ravel().round(2).tolist()
    [1.0, 2.0, 1.0]
    """


Constraint = Unimodal | L1 | Smooth
