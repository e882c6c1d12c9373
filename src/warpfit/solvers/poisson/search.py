"""The starts of a Poisson fit, and all the fits of one call."""

import math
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
_RANDOM_LEVEL = 20  # at 200, a fit of faint components can stall before they part
_LEAST_CONTRAST = 1e-7


def least_workspace(operand: CountOperand, rank: int, init: Start | str, settings: Settings) -> int:
    return max(bytes_needed(operand, rank, 1), bytes_to_start(operand, rank, init, settings))


def _flattened(factors: Sequence[Tensor], level: float) -> Start:
    """Every loading is raised by `level` times the mean of its component."""
    rows = [normalize(each + level * each.mean(1, keepdim=True)) for each in factors]
    return Start(rows[0].new_zeros(len(rows[0])), rows)


def random_start(shape: Sequence[int], rank: int, rng: np.random.Generator) -> Start:
    """Components that begin alike part as the data asks, which more often ends well."""
    return _flattened([torch.from_numpy(rng.random((rank, size))) for size in shape], _RANDOM_LEVEL)


def _svd_start(counts: Counts, rank: int, modes: Sequence[int], rng: np.random.Generator) -> Start:
    """With no more contrast than the data, or faint components on a high mean would be lost."""
    factors = svd_start(counts.operand, rank, modes, rng).factors
    contrast = math.sqrt(max(counts.null_deviance() / (counts.total or 1), _LEAST_CONTRAST**2))
    return _flattened([*map(positive_parts, factors)], max(1 / contrast - 1, 0))


def _starts(
    counts: Counts,
    rank: int,
    init: Start | str,
    settings: Settings,
    rng: np.random.Generator,
) -> Iterator[Start]:
    """The start that `init` asks for, then random ones without end. They share its fixed modes."""
    operand, modes = counts.operand, settings.modes
    if isinstance(init, Start):
        first = admissible(operand, given_start(operand, init, rng), settings)
    elif init == "svd":
        first = _svd_start(counts, rank, modes, rng)
    else:
        first = random_start(operand.shape, rank, rng)
    yield first
    while True:
        yield random_start(operand.shape, rank, rng).with_fixed_modes_of(first, modes)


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
    method = Poisson(counts, rank, settings, _starts(counts, rank, init, settings, rng), n_init)
    operand.budget.require(bytes_to_start(operand, rank, init, settings), "Use init='random'")
    return driver.fit(method, driver.checkpoint.resumed(operand))


def loadings_of(operand: CountOperand, factors: Sequence[Tensor], mode: int) -> Tensor:
    """As `cp_loadings`, under the Poisson loss."""
    rows = [torch.ones_like(f) if m == mode else f for m, f in enumerate(factors)]
    start = Start(rows[0].new_zeros(len(rows[0])), rows)
    settings = Settings([mode], _MOST_STEPS, _SETTLED, 0, [])
    (fit,) = Driver().fit(Poisson(Counts(operand), len(rows[0]), settings, iter([start]), 1))
    return fit.factors[mode][0].T.double() * fit.weights[0]
