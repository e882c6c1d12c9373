"""What RBMs and autoencoders share: their visible units, and a fixed number of epochs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple, overload

import numpy as np
import torch
from torch import Tensor

from warpfit.ops.layers import Program
from warpfit.ops.layers.passes import OptimiserSettings, Phases
from warpfit.ops.layers.sparse import FilledRows, Inputs, Loadable
from warpfit.ops.sparse_rows import SparseRows
from warpfit.runtime.memory import require
from warpfit.runtime.precision import Precision
from warpfit.runtime.progress import progress_bar
from warpfit.solvers.networks.epochs import EpochRunner
from warpfit.solvers.networks.loss_checks import require_finite, warn_if_diverged
from warpfit.solvers.networks.steps import Optimiser

ADAM = OptimiserSettings("adam", 0.9, 0.999, 1e-8)
_STEPS = 3000  # that n_iter="auto" aims at
_CELLS_AT_ONCE = 1 << 22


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


def loadable(x: Inputs) -> Loadable:
    return FilledRows.of(x) if isinstance(x, SparseRows) else x


def dense_blocks(x: Loadable) -> Iterator[Tensor]:
    """Some rows at a time."""
    return (block.to_dense() for block in x.split(max(_CELLS_AT_ONCE // x.shape[1], 1)))


def column_means(x: Loadable, term: Callable[[Tensor], Tensor] = lambda cells: cells) -> Tensor:
    """Of the cells, or of a `term` for each."""
    return reduce(torch.add, (term(block).sum(0) for block in dense_blocks(x))) / len(x)


def column_ranges(x: Loadable) -> tuple[Tensor, Tensor]:
    least = reduce(torch.minimum, (block.amin(0) for block in dense_blocks(x)))
    return least, reduce(torch.maximum, (block.amax(0) for block in dense_blocks(x)))


class Scaling(NamedTuple):
    """A shift and a scale for each feature, from the data's units to a network's."""

    mean: Tensor
    scale: Tensor

    @classmethod
    def of(cls, x: Loadable) -> "Scaling":
        least, most = column_ranges(x)
        peak = torch.maximum(most, -least).double()
        peak = peak.where(peak > 0, 1)  # keeps the squares in range
        mean = column_means(x, lambda block: block / peak)
        spread = column_means(x, lambda block: (block / peak - mean).square_()).sqrt()
        scale = (spread * peak).where(spread > torch.finfo(x.dtype).eps, 1)
        return cls((mean * peak).to(x.dtype), scale.to(x.dtype))

    @overload
    def transform(self, x: Tensor) -> Tensor: ...
    @overload
    def transform(self, x: FilledRows) -> FilledRows: ...
    def transform(self, x: Loadable) -> Loadable:
        if isinstance(x, FilledRows):
            require(x.sparse.nbytes, x.device, "Use less data")
            return x.standardised(*self)
        require(x.nbytes, x.device, "Use less data")
        return (x - self.mean).div_(self.scale)

    def inverse_transform(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.mean, x, self.scale)


def value_range(x: Loadable) -> tuple[Tensor, Tensor]:
    return (x if isinstance(x, Tensor) else torch.cat([x.sparse.values, x.fill])).aminmax()


def in_unit_range(x: Loadable, slack: float = 1e-5) -> bool:
    """Whether `x` is from 0 to 1. The default `slack` allows for a scaler's rounding."""
    least, most = value_range(x)
    return bool((least > -slack) & (most < 1 + slack))


def logit_of_mean(x: Loadable) -> Tensor:
    return column_means(x).logit(1e-3)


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
