"""The starts of a Poisson fit, and all the fits of one call."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from warpfit.data.operands.protocols import CountOperand
from warpfit.solvers.als.search import bytes_to_start
from warpfit.solvers.als.settings import Settings
from warpfit.solvers.als.start import Start, admissible, given_start, svd_start
from warpfit.solvers.als.state import State
from warpfit.solvers.driver import Driver
from warpfit.solvers.poisson.counts import Counts
from warpfit.solvers.poisson.fit import Poisson, bytes_needed
from warpfit.solvers.subspace import positive_parts

_MOST_STEPS, _SETTLED = 2000, 1e-12  # for the loadings of new slices
_FLOOR = 0.01  # of a random loading, since one near zero is slow to grow


def least_workspace(operand: CountOperand, rank: int, init: Start | str, settings: Settings) -> int:
    return max(bytes_needed(operand, rank, 1), bytes_to_start(operand, rank, init, settings))


def random_start(shape: Sequence[int], rank: int, rng: np.random.Generator) -> Start:
    factors = [normalize(torch.from_numpy(rng.random((rank, size)) + _FLOOR)) for size in shape]
    return Start(factors[0].new_zeros(rank), factors)


def _starts(
    operand: CountOperand,
    rank: int,
    init: Start | str,
    settings: Settings,
    rng: np.random.Generator,
) -> Iterator[Start]:
    """The start that `init` asks for, then random ones without end. They share its fixed modes."""
    modes = settings.modes
    if isinstance(init, Start):
        first = admissible(operand, given_start(operand, init, rng), settings)
    elif init == "svd":
        weights, factors = svd_start(operand, rank, modes, rng)
        first = Start(weights, [*map(positive_parts, factors)])
    else:
        first = random_start(operand.shape, rank, rng)
    yield first
    while True:
        weights, factors = random_start(operand.shape, rank, rng)
        yield Start(weights, [f if m in modes else first.factors[m] for m, f in enumerate(factors)])


def search(
    counts: Counts,
    rank: int,
    n_init: int,
    init: Start | str,
    settings: Settings,
    rng: np.random.Generator,
    driver: Driver,
) -> list[State]:
    """The fits, with the best first."""
    operand = counts.operand
    method = Poisson(counts, rank, settings, _starts(operand, rank, init, settings, rng), n_init)
    operand.budget.require(bytes_to_start(operand, rank, init, settings), "Use init='random'")
    return driver.fit(method, driver.checkpoint.resumed(operand))


def loadings_of(operand: CountOperand, factors: Sequence[Tensor], mode: int) -> Tensor:
    """As `cp_loadings`, under the Poisson loss."""
    rows = [torch.ones_like(f) if m == mode else f for m, f in enumerate(factors)]
    start = Start(rows[0].new_zeros(len(rows[0])), rows)
    settings = Settings([mode], _MOST_STEPS, _SETTLED, 0, [])
    (fit,) = Driver().fit(Poisson(Counts(operand), len(rows[0]), settings, iter([start]), 1))
    return fit.factors[mode][0].T.double() * fit.weights[0]
