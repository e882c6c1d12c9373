"""All that a fit needs to go on, for models side by side."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from warpfit.data.operand import Operand
from warpfit.solvers.als.start import Start
from warpfit.solvers.als.trace import Trace


@dataclass(frozen=True)
class State:
    weights: Tensor  # (models, rank), float64
    factors: list[Tensor]  # (models, rank, size); rows have length 1, or 0 with their weight
    traces: list[Trace]

    @classmethod
    def begin(cls, operand: Operand, starts: Sequence[Start], ridge: float) -> "State":
        weights = torch.stack([start.weights for start in starts])
        factors = [torch.stack(rows) for rows in zip(*(s.factors for s in starts), strict=True)]
        state = cls(weights, factors, [])
        for model, given in enumerate(weights.any(1).tolist()):
            loss = (
                state.measure(operand, model, ridge) if given else float(operand.squared_norm > 0)
            )
            state.traces.append(Trace(loss, loss))
        return state

    @property
    def sweeps(self) -> int:
        return len(self.traces[0].gains)

    def select(self, models: list[int]) -> "State":
        factors = [factor[models] for factor in self.factors]
        return State(self.weights[models], factors, [self.traces[model] for model in models])

    def measure(self, operand: Operand, model: int, ridge: float) -> float:
        """The loss of one model, from the cells."""
        weights = self.weights[model]
        loss = operand.squared_residual(weights, [factor[model] for factor in self.factors])
        if ridge:
            loss += ridge * float(weights.square().sum())
        return loss / (operand.squared_norm or 1)
