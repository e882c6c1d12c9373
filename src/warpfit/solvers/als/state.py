"""All that a fit needs to go on, for models side by side."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from warpfit.data.operand import Operand
from warpfit.solvers.als.start import Start
from warpfit.solvers.als.trace import Trace


@dataclass
class State:
    weights: Tensor  # (models, rank), float64
    factors: list[Tensor]  # (models, rank, size); rows have length 1, or 0 with their weight
    traces: list[Trace]
    grams: Tensor | None = None  # as in `Models`, once there have been sweeps

    @classmethod
    def begin(cls, operand: Operand, starts: Sequence[Start], ridge: float) -> "State":
        weights = torch.stack([start.weights for start in starts]).to(operand.device)
        by_mode = zip(*(start.factors for start in starts), strict=True)
        factors = [torch.stack(rows).to(operand.device, operand.dtype) for rows in by_mode]
        state = cls(weights, factors, [])
        for model, start in enumerate(starts):
            loss = float(operand.squared_norm > 0)
            if start.weights.any():
                given = state.measure(operand, model, ridge)
                # A start that is worse than nothing has the wrong scale, which would drown the
                # gains. The first update finds the weights anyway.
                if given < loss:
                    loss = given
                else:
                    weights[model] = 0
            state.traces.append(Trace(loss, loss))
        return state

    @property
    def sweeps(self) -> int:
        return len(self.traces[0].gains)

    def select(self, models: list[int]) -> "State":
        """A copy of some of the models, or this state if they are all."""
        if len(models) == len(self.traces):
            return self
        index = torch.tensor(models, dtype=torch.long, device=self.weights.device)
        factors = [factor[index] for factor in self.factors]
        return State(self.weights[index], factors, [self.traces[model].copy() for model in models])

    def with_factors(self, factors: list[Tensor]) -> "State":
        return replace(self, factors=factors)

    def record(self) -> dict[str, Any]:
        return vars(self) | {"traces": [vars(trace) for trace in self.traces]}

    @classmethod
    def of(cls, record: dict[str, Any]) -> "State":
        return replace(cls(**record), traces=[Trace(**trace) for trace in record["traces"]])

    def on_host(self) -> "State":
        return State(self.weights.cpu(), [factor.cpu() for factor in self.factors], self.traces)

    def measure(self, operand: Operand, model: int, ridge: float) -> float:
        """The loss of one model, from the cells."""
        weights = self.weights[model]
        loss = operand.squared_residual(weights, [factor[model] for factor in self.factors])
        if ridge:
            loss += ridge * float(weights.square().sum())
        return loss / (operand.squared_norm or 1)
