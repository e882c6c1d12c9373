"""What RBMs and autoencoders share: their visible units, and a fixed number of epochs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from warpfit.ops.layers import Program
from warpfit.ops.layers.passes import OptimiserSettings, Phases
from warpfit.runtime.memory import require
from warpfit.runtime.precision import Precision
from warpfit.runtime.progress import progress_bar
from warpfit.solvers.networks.epochs import EpochRunner
from warpfit.solvers.networks.loss_checks import require_finite, warn_if_diverged
from warpfit.solvers.networks.steps import Optimiser

ADAM = OptimiserSettings("adam", 0.9, 0.999, 1e-8)
_STEPS = 3000  # that n_iter="auto" aims at
_ROWS_AT_ONCE = 1 << 14


@dataclass(frozen=True)
class TrainingSettings:
    rule: OptimiserSettings
    epochs: int | None
    precision: Precision
    progress: bool | None
    rate: float | None = None  # None leaves it to the model
    alpha: float = 0.0
    batch: int | None = None

    def batch_for(self, count: int) -> int:
        """By default, small data gets small batches, so that an epoch has enough steps."""
        return min(self.batch or min(max(count // 100, 10), 128), count)

    def epochs_for(self, count: int) -> int:
        """By default, enough for the weights to grow from their small start."""
        return self.epochs or min(max(_STEPS * self.batch_for(count) // count, 10), 300)


class Scaling(NamedTuple):
    """A shift and a scale for each feature, from the data's units to a network's."""

    mean: Tensor
    scale: Tensor

    @classmethod
    def of(cls, x: Tensor) -> "Scaling":
        blocks = x.split(_ROWS_AT_ONCE)
        peak = torch.maximum(x.amax(0), -x.amin(0)).double()
        peak = peak.where(peak > 0, 1)  # keeps the squares in range
        mean = torch.stack([(block / peak).sum(0) for block in blocks]).sum(0) / len(x)
        squares = torch.stack([(block / peak - mean).square().sum(0) for block in blocks]).sum(0)
        spread = (squares / len(x)).sqrt()
        scale = (spread * peak).where(spread > torch.finfo(x.dtype).eps, 1)
        return cls((mean * peak).to(x.dtype), scale.to(x.dtype))

    def transform(self, x: Tensor) -> Tensor:
        require(x.nbytes, x.device, "Use less data")
        return (x - self.mean).div_(self.scale)

    def inverse_transform(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.mean, x, self.scale)


def in_unit_range(x: Tensor, slack: float = 1e-5) -> bool:
    """Whether `x` is from 0 to 1. The default `slack` allows for a scaler's rounding."""
    least, most = x.aminmax()
    return bool((least > -slack) & (most < 1 + slack))


def logit_of_mean(x: Tensor) -> Tensor:
    return x.mean(0).logit(1e-3)


def train(
    title: str,
    phases: Phases,
    optimiser: Optimiser,
    count: int,
    settings: TrainingSettings,
    generator: np.random.RandomState,
    error: Callable[[], float] | None = None,
) -> list[float]:
    """Each epoch's mean loss or, for a step that has none, the `error` after it."""
    program, fresh = Program(phases, settings.precision), optimiser.steps == 0
    batch, seed = len(phases[0][0].out), int(generator.randint(2**31))
    epochs = EpochRunner(program, optimiser, np.arange(count), batch, generator.permutation, seed)
    remedy = f"Use a learning_rate below {optimiser.rate:.3g}"
    measure = error or epochs.probe
    before, curve, limit = measure(), [], settings.epochs_for(count)
    with progress_bar(title, limit, settings.progress) as report:
        for epoch in range(1, limit + 1):
            loss = epochs.run(last=epoch == limit)
            curve.append(require_finite(error() if error else loss, epoch, remedy))
            report(epoch, f"loss {curve[-1]:.5g}")
    after = require_finite(measure(), limit, remedy)
    if fresh and before > 0:
        warn_if_diverged(before, after, curve, remedy)
    return curve
