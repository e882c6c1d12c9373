"""The data and the options of a fit, in units where the data is near 1."""

import math
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from warpfit.data.inputs.arrays import times_power_of_two
from warpfit.data.inputs.work import likely_sweeps
from warpfit.data.operands.protocols import MttkrpOperand, NmfOperand
from warpfit.ops.divergence import Divergence
from warpfit.solvers.mixed_precision import rough_copy, rough_limits

_LEAST_ROUGH_FALL = 1e-7  # of the error, that float32 can tell from rounding
_ROUGH_ROUNDINGS = 16  # a gradient may never fall below 5 or 6, and float32 must give way
_MOST_PENALTY = 1e20  # in these units it leaves nothing, and is still far from overflow


@dataclass(frozen=True)
class Settings:
    """As `NMF` has them. `alphas` are those of W and H."""

    solver: str
    beta: float
    tol: float
    max_iter: int
    step: float = 1.0
    alphas: tuple[float, float] = (0.0, 0.0)
    l1_ratio: float = 0.0
    shuffle: bool = False

    @property
    def likely_sweeps(self) -> int:
        """In the time of a sweep of least squares. Other losses rebuild the model as they go."""
        return likely_sweeps(self.max_iter, self.tol) * (1 if self.beta == 2 else 4)


def _power_of_two(exponent: float) -> float:
    return 2.0**exponent if exponent < 1024 else math.inf


def product(operand: MttkrpOperand, units: Tensor, mode: int) -> Tensor:
    """`(columns, size)` for `mode`, from the other mode's `units (columns, its size)`."""
    factors = [units[None]] * 2
    factors[mode] = units[:1, :1].expand(1, len(units), operand.shape[mode])  # only its shape
    return next(operand.mttkrps(factors, [mode]))[0]


class Problem:
    """The user's data is 2**`exponent` times what is fitted, and likewise for each factor.

    So floors and the range of float32 suit data of any scale. A given `h` sets the unit of H.
    """

    roundings = 4  # of its terms, at which a gradient counts as zero

    def __init__(self, operand: NmfOperand, settings: Settings, h: Tensor | None = None) -> None:
        self.operand, self.settings = operand, settings
        if settings.beta <= 0 and operand.extremes[0] == 0:
            raise ValueError(
                f"the data contains zeros, where beta_loss={settings.beta:g} is infinite. Add a "
                "small value to it, or use a positive beta_loss"
            )
        self.observed_share = operand.missing.observed_share if operand.missing else 1.0
        self._cells = math.prod(operand.shape) * self.observed_share
        # Normalised data may be at a power of two, where the order of a sum would pick the unit.
        own = math.frexp(1.0001 * math.sqrt(operand.squared_norm / self._cells))[1]
        own += (operand.exponent + own) % 2  # so that W and H can have the same unit
        self.loss = Divergence(settings.beta, 2.0**-own)
        self.exponent = operand.exponent + own
        h_exponent = self.exponent // 2 if h is None else math.frexp(float(h.max()))[1]
        self.exponents = (self.exponent - h_exponent, h_exponent)

    def rough(self, workspace: Callable[[], int]) -> "Problem | None":
        """The same in float32, as `rough_copy` allows. Other losses need float64's range."""
        settings = self.settings
        if not 1 <= settings.beta <= 2:
            return None
        if (operand := rough_copy(self.operand, workspace, settings.max_iter)) is None:
            return None
        max_iter, tol = rough_limits(settings.max_iter, settings.tol)
        tol = tol if settings.solver == "cd" else max(tol, _LEAST_ROUGH_FALL)
        problem = copy(self)
        problem.roundings = _ROUGH_ROUNDINGS
        problem.operand, problem.settings = operand, replace(settings, max_iter=max_iter, tol=tol)
        return problem

    def in_own_units(self, factor: Tensor, mode: int) -> Tensor:
        scaled = times_power_of_two(factor.to(torch.float64, copy=True), -self.exponents[mode])
        return scaled.to(self.operand.device, self.operand.dtype).contiguous()

    def in_users_units(self, factor: Tensor, mode: int) -> Tensor:
        """In float64."""
        return times_power_of_two(factor.to(torch.float64, copy=True), self.exponents[mode])

    def product(self, rows: Tensor, mode: int) -> Tensor:
        """The data times `rows (count, size)` of length at most 1, along the mode but `mode`."""
        units = rows.to(self.operand.device, self.operand.dtype).contiguous()
        return product(self.operand, units, mode).double() * self.loss.scale

    @cached_property
    def slice_sums(self) -> Tensor:
        """Of each sample's observed cells."""
        root = math.sqrt(size := self.operand.shape[1])
        return self.product(torch.full((1, size), 1 / root, dtype=torch.float64), 0)[0] * root

    @cached_property
    def mean(self) -> float:
        return float(self.slice_sums.sum()) / self._cells

    def penalties(self, mode: int) -> tuple[float, float]:
        """The weights of a factor's sum and half its squares, as scikit-learn scales them."""
        settings, exponent = self.settings, self.exponents[mode]
        alpha = settings.alphas[mode] * self.operand.shape[1 - mode]

        def weight(share: float, degree: int) -> float:
            units = _power_of_two(degree * exponent - settings.beta * self.exponent)
            return min(alpha * share * units, _MOST_PENALTY) if alpha * share else 0.0

        return weight(settings.l1_ratio, 1), weight(1 - settings.l1_ratio, 2)

    def errors(self, values: list[Tensor]) -> np.ndarray:
        """The root of twice the divergence of each model `(models, rank, size)`."""
        return np.sqrt(2 * self.operand.divergence(values, self.loss).numpy(force=True).clip(0))

    def _squared_residual(self, factors: list[Tensor], dtype: torch.dtype = torch.float64) -> float:
        """In the operand's units."""
        weight = 1 / self.loss.scale
        weights = factors[0].new_full(factors[0].shape[:1], weight, dtype=dtype)
        return self.operand.squared_residual(weights, factors)

    def rel_error(self, factors: list[Tensor]) -> float:
        return math.sqrt(self._squared_residual(factors) / (self.operand.squared_norm or 1))

    def divergence(self, factors: list[Tensor], dtype: torch.dtype = torch.float64) -> float:
        """`dtype` is that of `squared_residual`."""
        if self.loss.beta == 2:
            return self._squared_residual(factors, dtype) * self.loss.scale**2 / 2
        return max(float(self.operand.divergence([f[None] for f in factors], self.loss)), 0)

    def error(self, divergence: float) -> float:
        """The root of twice a divergence, in the user's units: for β = 2, the residual's norm."""
        unit = _power_of_two(self.exponent * self.loss.beta / 2)
        return math.sqrt(2 * divergence) * unit

    def objective(self, factors: list[Tensor], divergence: float) -> float:
        """What the solver lowers: their divergence and the penalties."""
        total = divergence
        for mode, factor in enumerate(factors):
            if any(weights := self.penalties(mode)):
                total += float((factor.double() * (weights[0] + weights[1] / 2 * factor)).sum())
        return total
