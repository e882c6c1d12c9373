"""The steps of `parafac2` that `select_rank` and `split_half` take too."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from warpfit.data.inputs import checks
from warpfit.data.inputs.arrays import like
from warpfit.data.inputs.checked import Placement
from warpfit.data.inputs.slices import Slices
from warpfit.data.operands.make import make_operand
from warpfit.data.operands.make.standardisation import Standardisation
from warpfit.data.operands.protocols import FullOperand
from warpfit.decomposition import options
from warpfit.decomposition.congruence import recurrence
from warpfit.decomposition.cp_result import component_variance, standard_form
from warpfit.decomposition.parafac2_model import Parafac2Model, refuse_missing, split_rows
from warpfit.ops.ragged.runs import Runs
from warpfit.solvers.als.settings import Settings
from warpfit.solvers.als.start import Start
from warpfit.solvers.als.state import State
from warpfit.solvers.als.updates import updates_for
from warpfit.solvers.parafac2.fit import least_workspace
from warpfit.solvers.parafac2.slices import Projected

_LETTERS = ("a", "b", "c")


def _bounded(nonnegative: Any, slices: Slices) -> tuple[int, ...]:
    if isinstance(nonnegative, (bool, np.bool_)):
        return (0, 2) * bool(nonnegative)
    if isinstance(nonnegative, (list, tuple, set)):
        nonnegative = [_LETTERS.index(m) if m in _LETTERS else m for m in nonnegative]
    if 1 in (modes := options.nonnegative_modes(nonnegative, slices.names)):
        raise ValueError(
            "nonnegative cannot bound b or the rows, which the projections turn at will. Bound a "
            "and c: nonnegative=[0, 2]"
        )
    return modes


@dataclass
class Problem:
    slices: Slices
    settings: Settings
    standard: Standardisation

    @classmethod
    def of(
        cls,
        slices: Slices,
        nonnegative: Any,
        center: Any,
        scale: Any,
        ridge: Any,
        max_iter: Any,
        tol: Any,
    ) -> "Problem":
        given = options.standard_for(center, scale, slices.names, ())
        if {given.center_mode, given.scale_mode} - {None, 2}:
            raise ValueError("PARAFAC2 can centre and scale only the columns, which are mode 2")
        settings = Settings(
            modes=range(3),
            max_iter=checks.at_least(max_iter, "max_iter", 1),
            tol=checks.non_negative(tol, "tol"),
            ridge=checks.non_negative(ridge, "ridge"),
            updates=updates_for(3, _bounded(nonnegative, slices)),
        )
        return cls(
            slices, settings, Standardisation(given.center_mode and 1, given.scale_mode and 1)
        )

    def matrix(self, placement: Placement, rank: int, init: Start | str | None) -> FullOperand:
        """It is streamed if a fit from `init` would not have room. With none, it is held whole."""
        runs = Runs(self.slices.sizes, placement.device)

        def workspace(matrix: FullOperand) -> int:
            return least_workspace(Projected(matrix, runs, rank), init or "random")

        source = self.slices.matrix
        found = make_operand(source, placement, self.standard, None if init is None else workspace)
        refuse_missing(self.slices, found)
        return found

    def model(self, data: Projected, fits: Sequence[State]) -> Parafac2Model:
        """From the first of `fits`."""
        slices, (trace,), best = self.slices, fits[0].traces, _upright(fits[0])
        signs_in_b = replace(self.settings, updates=updates_for(3, {0, *self.settings.nonnegative}))
        weights, factors = standard_form(data, best, signs_in_b, None)
        placed = [factor.T.to(data.device) for factor in factors]
        rows = data.projections(weights.to(data.device, torch.float64), placed).T.to(data.dtype)
        x, shared = slices.matrix.original, [factors[0].abs(), factors[2]]
        return Parafac2Model(
            weights=like(weights, x),
            factors=[like(factor, x) for factor in factors],
            projections=split_rows(rows, slices.sizes, x),
            rel_error=trace.rel_error,
            history=trace.history(),
            n_iter=best.sweeps,
            converged=trace.converged,
            mode_names=slices.names,
            labels=slices.labels,
            coords=slices.coords if any(slices.coords) else (),
            groups=slices.groups,
            nonnegative=self.settings.nonnegative,
            center=self.standard.center,
            scale=self.standard.scale,
            ridge=self.settings.ridge,
            recurrence=recurrence(shared, [*map(comparable, fits)]) if fits[1:] else None,
            component_variance=component_variance(data, weights, factors),
        )


def comparable(fit: State) -> State:
    """Without what two fits of one model may differ in: b, and each slice's sign."""
    return fit.with_factors([fit.factors[0].abs(), fit.factors[2]])


def _upright(fit: State) -> State:
    """With a mostly positive. The projections take the slices' signs, and b the components'."""
    a, b, c = fit.factors
    for _ in range(2):
        flips = torch.ones_like(a[..., :1]).copysign(a.sum(2, keepdim=True))
        a, b = a * flips, b * flips
        a = a * torch.ones_like(a[:, :1]).copysign(
            (a * fit.weights[..., None]).sum(1, keepdim=True).to(a)
        )
    return fit.with_factors([a, b, c])
