"""All that a fit needs to go on, for models side by side."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from warpfit.data.operands.protocols import MttkrpOperand
from warpfit.solvers.als.settings import Settings
from warpfit.solvers.als.start import Start
from warpfit.solvers.als.trace import Trace
from warpfit.solvers.mixed_precision import checking_type


@dataclass
class State:
    weights: Tensor  # (models, rank), float64
    factors: list[Tensor]  # (models, rank, size); rows have length 1, or 0 with their weight
    traces: list[Trace]
    grams: Tensor | None = None  # as in `Models`, once there have been sweeps

    @classmethod
    def begin(cls, operand: MttkrpOperand, starts: Sequence[Start], settings: Settings) -> "State":
        weights = torch.stack([start.weights for start in starts]).to(operand.device)
        by_mode = zip(*(start.factors for start in starts), strict=True)
        factors = [torch.stack(rows).to(operand.device, operand.dtype) for rows in by_mode]
        state = cls(weights, factors, [])
        weighted = [model for model, start in enumerate(starts) if start.weights.any()]
        given = state.measure([operand] * len(starts), weighted, settings)
        for model in range(len(starts)):
            loss = float(operand.squared_norm > 0)
            if model in given:
                # A start that is worse than nothing has the wrong scale, which would drown the
                # gains. The first update finds the weights anyway.
                if given[model] < loss:
                    loss = given[model]
                else:
                    weights[model] = 0
            state.traces.append(Trace(loss, loss))
        return state

    @property
    def sweeps(self) -> int:
        return len(self.traces[0].gains)

    @property
    def loss(self) -> float:
        """Of the first model."""
        return self.traces[0].loss

    def select(self, models: list[int]) -> "State":
        """A copy of some of the models, or this state if they are all."""
        if len(models) == len(self.traces):
            return self
        index = torch.tensor(models, dtype=torch.long, device=self.weights.device)
        factors = [factor[index] for factor in self.factors]
        return State(self.weights[index], factors, [self.traces[model].copy() for model in models])

    def as_start(self) -> Start:
        """Of the first model."""
        return Start(self.weights[0].cpu(), [rows[0].cpu().double() for rows in self.factors])

    def cosines(self) -> Tensor:
        """Between the first model's components, on the host."""
        rows = [factor[0].double() for factor in self.factors]
        return torch.stack([r @ r.T for r in rows]).cpu().prod(0)

    def unique_squares(self) -> Tensor:
        """What each of the first model's components fits that the others could not, on the host."""
        inverse = torch.linalg.pinv(self.cosines(), hermitian=True)
        return self.weights[0].cpu().square() / inverse.diagonal().clamp(min=1)

    def with_factors(self, factors: list[Tensor]) -> "State":
        return replace(self, factors=factors)

    def record(self) -> dict[str, Any]:
        return vars(self) | {"traces": [vars(trace) for trace in self.traces]}

    @classmethod
    def of(cls, record: dict[str, Any]) -> "State":
        return replace(cls(**record), traces=[Trace(**trace) for trace in record["traces"]])

    def on(self, device: torch.device | str) -> "State":
        return State(self.weights.to(device), [f.to(device) for f in self.factors], self.traces)

    def in_float64(self) -> "State":
        return self.with_factors([factor.double().contiguous() for factor in self.factors])

    def measure_in_float64(self, operand: MttkrpOperand) -> None:
        """Anchor the first model's loss, which may have been taken in float32."""
        residual = operand.squared_residual(self.weights[0], [f[0] for f in self.factors])
        self.traces[0].anchor(residual / (operand.squared_norm or 1) + self.traces[0].penalties[-1])

    def measure(
        self, operands: list[MttkrpOperand], models: list[int], settings: Settings
    ) -> dict[int, float]:
        """The losses of some models, from the cells. Those of one operand share a pass over it."""
        losses = {}
        penalties = settings.penalties(self.factors) if models else None
        ridges = settings.ridge + (0 if penalties is None else penalties.sum(0))
        for operand, sharing in groupby(models, operands.__getitem__):
            weights = self.weights.to(checking_type(operand))
            parts = {m: (weights[m], [factor[m] for factor in self.factors]) for m in sharing}
            for model, loss in zip(
                parts, operand.squared_residuals([*parts.values()]), strict=True
            ):
                if settings.ridge or penalties is not None:
                    loss += float((ridges * self.weights.square())[model].sum())
                losses[model] = loss / (operand.squared_norm or 1)
        return losses
